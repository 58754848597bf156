"""The one way to get off-policy data: episodes as a chat template renders them, for supervised training."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any, overload

from msgspec.structs import replace

from tokengym.errors import TemplateError, UsageError
from tokengym.sdk.records.batch import Batch
from tokengym.sdk.records.lines import conversation, line_to, with_tree
from tokengym.sdk.records.trajectory import RunSettings, Segment, Trajectory
from tokengym.sdk.templates import ChatFormat
from tokengym.sdk.templates.chat_format import hash_of, template_source
from tokengym.sdk.templates.inspection.message_style import DEFAULT_FORMAT
from tokengym.sdk.templates.inspection.tool_syntax import TEACH
from tokengym.sdk.templates.masking import masked_rendering
from tokengym.sdk.templates.tokenizer.loading import load_light_tokenizer, load_template


@overload
def flatten(episodes: Trajectory, tokenizer: Any = None, **options: Any) -> Trajectory: ...
@overload
def flatten(episodes: Iterable[Trajectory], tokenizer: Any = None, **options: Any) -> Batch: ...
def flatten(  # type: ignore[misc]
    episodes: Trajectory | Iterable[Trajectory],
    tokenizer: Any = None,
    *,
    chat_template: str | os.PathLike[str] | None = None,
    tool_format: str | None = None,
    thinking: bool | None = None,
) -> Trajectory | Batch:
    """Copies whose segments are the template's rendering of each conversation, masked to the model's turns.

    No model sampled these tokens, so `on_policy` is false, every logprob is 0, and the turns have no spans. Example
    turns in the opening are not trained, and a trunk is trained in one of its branches. A record needs no tokens of its
    own, so a solver's will do.

    Args:
        episodes: One episode, or many. Pass them together: the template is examined once for each call.
        tokenizer: A name, a folder or a tokenizer. By default, the one that each episode's run names.
        chat_template: A file, or the template's text. By default, the tokenizer's.
        tool_format: By default the run's if it used the same template, and otherwise detected.
        thinking: By default the run's if it used the same template.
    """
    formats: dict[tuple[Any, ...], ChatFormat] = {}

    def flattened(episode: Trajectory) -> Trajectory:
        if isinstance(tokenizer, ChatFormat):
            return _flattened(episode, tokenizer)
        run = episode.run
        key = (run.tokenizer, run.template_hash, run.tool_format, run.thinking)
        if key not in formats:
            formats[key] = _chat_format(run, tokenizer, load_template(chat_template), tool_format, thinking)
        return _flattened(episode, formats[key])

    return flattened(episodes) if isinstance(episodes, Trajectory) else Batch(map(flattened, episodes))


def _chat_format(
    run: RunSettings, tokenizer: Any, chat_template: str | None, tool_format: str | None, thinking: bool | None
) -> ChatFormat:
    if tokenizer is None and run.tokenizer is None:
        raise UsageError("The episode does not name a tokenizer. Pass the one to flatten it with.")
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


def _flattened(episode: Trajectory, chat_format: ChatFormat) -> Trajectory:
    return replace(
        episode,
        on_policy=False,
        segments=list(_segments(with_tree(episode), chat_format)),
        turns=[replace(turn, spans=[]) for turn in episode.turns],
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


def _segments(episode: Trajectory, chat_format: ChatFormat) -> Iterator[Segment]:
    waiting = {number for number, turn in enumerate(episode.turns) if turn.train and turn.messages}
    while waiting:
        line = line_to(episode, episode.final if episode.final in waiting else max(waiting))
        messages, tools, replies = conversation(episode, line)
        yield masked_rendering(chat_format, messages, tools, {i for i, number in replies.items() if number in waiting})
        waiting -= set(line)
