"""The one way to get off-policy data: episodes as a chat template renders them, for supervised training."""

import contextlib
import copy
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypedDict, Unpack, overload

import msgspec
from msgspec.structs import replace

from tokengym.environments.core.images import Image
from tokengym.environments.core.messages import Message, images_in, with_checked_images
from tokengym.errors import TemplateError, UsageError
from tokengym.sdk.pixels import image_processor_of
from tokengym.sdk.records.batch import Batch
from tokengym.sdk.records.branches import branch_to, conversation, with_tree
from tokengym.sdk.records.trajectory import RunSettings, Segment, Trajectory, format_of
from tokengym.sdk.templates import ChatFormat
from tokengym.sdk.templates.chat_format import hash_of, template_source
from tokengym.sdk.templates.conventions import DEFAULT_FORMAT
from tokengym.sdk.templates.inspection.tool_syntax import TEACH
from tokengym.sdk.templates.masking import masked_rendering
from tokengym.sdk.templates.tokenizer.loading import load_light_tokenizer, load_template
from tokengym.sdk.templates.tokenizer.processor import ImageExpander, load_processor
from tokengym.sdk.types import PromptImage

_EXAMPLE = '{"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi."}]}'


class _Keywords(TypedDict, total=False):
    chat_template: str | os.PathLike[str] | None
    tool_format: str | None
    thinking: bool | None
    processor_options: Mapping[str, Any] | None


@overload
def flatten(
    episodes: Trajectory | dict[str, Any], tokenizer: Any = None, **options: Unpack[_Keywords]
) -> Trajectory: ...
@overload
def flatten(episodes: Iterable[Any], tokenizer: Any = None, **options: Unpack[_Keywords]) -> Batch: ...
def flatten(
    episodes: Trajectory | Iterable[Any],
    tokenizer: Any = None,
    *,
    chat_template: str | os.PathLike[str] | None = None,
    tool_format: str | None = None,
    thinking: bool | None = None,
    processor_options: Mapping[str, Any] | None = None,
) -> Trajectory | Batch:
    """Return records whose segments are the template's rendering of each conversation, masked to the model's turns.

    No model sampled these tokens, so `on_policy` is false, every logprob is 0, and the turns have no spans. Example
    turns in the opening are not trained, and a trunk is trained in one of its branches. A record needs no tokens of its
    own, so a solver's will do.

    Args:
        episodes: One episode or plain conversation, or many. Pass them together: the template is examined once for
            each call. A plain conversation is a list of messages, or a dict with `messages` and perhaps `tools`. TRL's
            `prompt` and `completion` may stand for `messages`. It gets a reward of 0, and each assistant message is
            trained unless its `weight` is 0.
        tokenizer: A name, a folder, a tokenizer or a processor. By default, the one that each episode's run names.
        chat_template: A file, or the template's text. By default, the tokenizer's.
        tool_format: By default the run's if it used the same template, and otherwise detected.
        thinking: By default the run's if it used the same template.
        processor_options: Settings of the image processor. By default the run's, if it used the same tokenizer.
    """
    if isinstance(episodes, str | bytes | os.PathLike) or not isinstance(episodes, Trajectory | Iterable):
        raise UsageError(f"flatten takes episodes, or conversations such as {_EXAMPLE}, not {episodes!r:.60}.")
    formats: dict[tuple[Any, ...], ChatFormat] = {}
    expanders: dict[bytes, ImageExpander] = {}
    is_processor = hasattr(tokenizer, "image_processor")
    template = load_template(chat_template) or (tokenizer.chat_template if is_processor else None)

    def flattened(number: int, given: Any) -> Trajectory:
        episode = given if isinstance(given, Trajectory) else _record_of(given, number)
        run = episode.run
        key = (run.tokenizer, run.template_hash, run.tool_format, run.thinking)
        if key not in formats:
            is_ready = isinstance(tokenizer, ChatFormat)
            formats[key] = tokenizer if is_ready else _chat_format(run, tokenizer, template, tool_format, thinking)
        name = formats[key].tokenizer.name_or_path
        vision = episode.vision if name == run.tokenizer and not (is_processor or processor_options) else None
        if (images_key := msgspec.json.encode([name, vision])) not in expanders:
            source = tokenizer if is_processor else name
            if vision:
                source = load_processor(source)
                source.image_processor = copy.copy(image_processor_of(vision))
            expanders[images_key] = ImageExpander(source, processor_options)
        return _flattened(episode, formats[key], expanders[images_key])

    if isinstance(episodes, Trajectory | Mapping):
        return flattened(0, episodes)
    listed = list(map(without_nulls, episodes) if hasattr(episodes, "column_names") else episodes)
    if listed and isinstance(listed[0], Mapping) and "role" in listed[0] and "messages" not in listed[0]:
        return flattened(0, listed)
    return Batch(itertools.starmap(flattened, enumerate(listed)))


def without_nulls(row: Any) -> Any:
    """Return a row of an Arrow table without its null fields. Arrow gives each object the fields of all the others."""
    if isinstance(row, dict):
        return {name: without_nulls(value) for name, value in row.items() if value is not None}
    return list(map(without_nulls, row)) if isinstance(row, list) else row


def _record_of(given: Any, number: int) -> Trajectory:
    """Make a record of a plain conversation, which may be a row of a data set."""
    name = f"Conversation {number}"
    if isinstance(given, Mapping) and "messages" not in given and {"prompt", "completion"} <= given.keys():
        prompt, completion = _as_messages(given["prompt"], "user"), _as_messages(given["completion"], "assistant")
        given = {
            **given,
            "messages": [{**m, "weight": 0} if m.get("role") == "assistant" else m for m in prompt] + completion,
        }
    messages, tools = (given.get("messages"), given.get("tools")) if isinstance(given, Mapping) else (given, None)
    if not isinstance(messages, list | tuple) or not all(isinstance(m, Mapping) and "role" in m for m in messages):
        raise UsageError(f"{name} must be a list of messages, or a dict such as {_EXAMPLE}, not {given!r:.80}.")
    if any(message.get("function_call") for message in messages):
        raise UsageError(f"{name} has a `function_call`, which is OpenAI's older form. Give `tool_calls` and `tools`.")
    try:  # A data set often holds its tools as JSON text, since their shapes differ.
        tools = msgspec.json.decode(tools) if isinstance(tools, str) and tools else tools
        tools = msgspec.convert(tools or [], list[dict[str, Any]])
    except msgspec.MsgspecError as error:
        raise UsageError(f"{name} has `tools` that are no list of JSON objects: {error}") from None
    episode = with_tree(
        Trajectory(
            run_id="conversations",
            env="",
            task={},
            task_id=str(number),
            group=number,
            sample=0,
            reward=0.0,
            stop_reason="done",
            on_policy=False,
            messages=list(map(_plain_message, messages)),
            tools=tools,
        )
    )
    for turn in episode.turns:  # A greeting that opens a conversation has no prompt to be trained after.
        turn.train = turn.messages[-1].pop("weight", 1) != 0 and (turn.parent is not None or len(turn.messages) > 1)
    if not any(turn.train for turn in episode.turns):
        raise UsageError(f"{name} has no assistant message to train on.")
    return episode


def _as_messages(value: Any, role: str) -> list[Message]:
    """Read TRL's `prompt` or `completion`, which is a list of messages or the text of one."""
    is_list = isinstance(value, list) and all(isinstance(message, dict) for message in value)
    return value if is_list else [{"role": role, "content": value}]


def _plain_message(message: Mapping[str, Any]) -> Message:
    """Return a copy without the empty fields that a table gives each message, because another message has them."""
    plain = {name: value for name, value in message.items() if value is not None}
    if isinstance(content := plain.get("content"), list):
        plain["content"] = [
            {name: value for name, value in part.items() if value is not None} if isinstance(part, dict) else part
            for part in content
        ]
    return with_checked_images(plain)


def _chat_format(
    run: RunSettings, tokenizer: Any, chat_template: str | None, tool_format: str | None, thinking: bool | None
) -> ChatFormat:
    if tokenizer is None and run.tokenizer is None:
        raise UsageError("The episode or conversation does not name a tokenizer. Pass the one to flatten it with.")
    loaded = load_light_tokenizer(run.tokenizer if tokenizer is None else tokenizer)
    if hash_of(template_source(loaded, chat_template)) == run.template_hash:
        thinking = run.thinking if thinking is None else thinking
        if tool_format is None and run.tool_format == DEFAULT_FORMAT.name:
            with contextlib.suppress(TemplateError):
                return ChatFormat(loaded, chat_template=chat_template, tool_format=run.tool_format, thinking=thinking)
            tool_format = TEACH + run.tool_format  # the first release taught it wherever it could read no other
        tool_format = tool_format or run.tool_format
    elif tokenizer is None and chat_template is None:
        raise UsageError(f"The run did not use the chat template of {run.tokenizer}. Pass one as `chat_template`.")
    return ChatFormat(loaded, chat_template=chat_template, tool_format=tool_format, thinking=thinking)


def _flattened(episode: Trajectory, chat_format: ChatFormat, expander: ImageExpander) -> Trajectory:
    rows = list(_segments(with_tree(episode), chat_format, expander))
    flat = replace(
        episode,
        on_policy=False,
        segments=[segment for segment, _ in rows],
        turns=[replace(turn, spans=[], untrained_spans=[], kept=None, teacher=None) for turn in episode.turns],
        run=replace(
            episode.run,
            tokenizer=chat_format.tokenizer.name_or_path or None,
            template_hash=chat_format.template_hash,
            tool_format=chat_format.tool_format,
            thinking=chat_format.thinking,
            history=None,
            logprob_mode=None,
        ),
    )
    images = [list(shown) for _, shown in rows]
    flat.images, flat.vision = (images, expander.vision) if any(images) else ([], None)
    flat.format = format_of(flat)
    return flat


def _segments(
    episode: Trajectory, chat_format: ChatFormat, expander: ImageExpander
) -> Iterator[tuple[Segment, tuple[PromptImage, ...]]]:
    waiting = {number for number, turn in enumerate(episode.turns) if turn.train and turn.messages}
    while waiting:
        line = branch_to(episode, episode.final if episode.final in waiting else max(waiting))
        messages, tools, replies = conversation(episode, line)
        trained = {index for index, number in replies.items() if number in waiting}
        if images_in(messages):
            chat_format.style.placeholder = expander.placeholder
        segment = masked_rendering(chat_format, messages, tools, trained)
        images = images_in(messages[: max(trained) + 1])  # a segment ends with its last trained turn
        yield _with_images(segment, images, expander) if images else (segment, ())
        waiting -= set(line)


def _with_images(
    segment: Segment, images: list[Image], expander: ImageExpander
) -> tuple[Segment, tuple[PromptImage, ...]]:
    """Expand each placeholder into its image's tokens, none of which is trained."""
    ids, placed = expander.expand(segment.token_ids, images, 0)
    mask = list(segment.loss_mask)
    for shown in placed:
        mask[shown.start : shown.start + 1] = [0] * (shown.end - shown.start)
    return Segment(ids, mask, [0.0] * len(ids)), placed
