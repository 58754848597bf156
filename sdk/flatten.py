"""The one way to get off-policy data: an episode as its chat template renders it, for supervised training."""

import msgspec

from tokengym.environments.messages import Message
from tokengym.errors import TemplateError
from tokengym.sdk.tokens import ChatFormat, probes
from tokengym.sdk.tokens.chat_format import split_turns
from tokengym.sdk.tokens.seam import MARKER
from tokengym.sdk.tokens.template import Context
from tokengym.sdk.trajectory import Segment, Trajectory


def flatten(trajectory: Trajectory, chat_format: ChatFormat) -> Trajectory:
    """A copy with one segment: the template's rendering of the messages, with a loss mask over the model's turns.

    No model sampled these tokens, so `on_policy` is false, every logprob is 0, and the turns have no spans. Example
    turns in the opening are not trained. The record needs no tokens of its own, so a solver's will do.
    """
    return msgspec.structs.replace(
        trajectory,
        on_policy=False,
        segments=_segments(trajectory, chat_format),
        turns=[msgspec.structs.replace(turn, spans=[]) for turn in trajectory.turns],
        run=msgspec.structs.replace(
            trajectory.run,
            template_hash=chat_format.template_hash,
            tool_format=chat_format.tool_format,
            thinking=chat_format.thinking,
            history=None,
            logprob_mode=None,
        ),
    )


def _segments(trajectory: Trajectory, chat_format: ChatFormat) -> list[Segment]:
    opening, exchanges = split_turns(trajectory.messages)
    # A record with a run's settings counts its turns. In any other, every assistant turn is the model's.
    counted = trajectory.turns or trajectory.run.engine
    examples = max(0, len(exchanges) - len(trajectory.turns)) if counted else 0
    if examples == len(exchanges):
        return []
    seam, codec = chat_format.seam, chat_format.codec
    context = chat_format.context(opening + [m for turn in exchanges[:examples] for m in turn], trajectory.tools)
    first = len(context.messages)
    last_turn = exchanges[-1][0]
    if len(exchanges[-1]) == 1 and (seam.last_turn_is_prefill or seam.ends_with_role):
        # Such templates end a turn only when something follows it.
        results = [probes.result(id_=call.get("id", "")) for call in last_turn.get("tool_calls") or ()]
        exchanges[-1] += results or [probes.user()]
    for exchange in exchanges[examples:]:
        context = context.extended(chat_format.dialect.exchange(exchange))

    text = chat_format.template.render(context, prompt=False)
    ids = codec.encode(text)
    mask = [0] * len(ids)
    end = 0
    for index, message in enumerate(context.messages[first:], first):
        if message["role"] == "assistant":
            start_at = len(text) - _distance_from_end(chat_format, context, index)
            if not (ending := seam.end_of(message).search(text, start_at)):
                raise TemplateError(f"The chat template does not show message {index}, so it cannot be trained on.")
            start = len(probes.shared_start(ids, codec.encode(text[:start_at])))
            end = len(codec.encode(text[: ending.end()]))
            mask[start:end] = [1] * (end - start)
    return [Segment(ids[:end], mask[:end], [0.0] * end)]


def _distance_from_end(chat_format: ChatFormat, context: Context, index: int) -> int:
    """How many characters of the rendering lie from the start of this turn: where it parts from the turn's prompt."""
    template = chat_format.template
    before = [*context.messages[: index - 1], _marked(context.messages[index - 1])]
    prompt = probes.after(template.render(context.replaced(before)), MARKER)
    whole = probes.after(template.render(context.replaced(before + context.messages[index:]), prompt=False), MARKER)
    shared = probes.shared_start(prompt, whole)
    if shared != prompt:
        # The prompt ends with something that history lacks, such as `<think>`, which may begin like the turn.
        controls = [found.end() for found in chat_format.codec.controls.pattern.finditer(shared)]
        shared = shared[: max([shared.rfind("\n") + 1, *controls])]
    return len(whole) - len(shared)


def _marked(message: Message) -> Message:
    is_parts = isinstance(message["content"], list)
    return message | {"content": [{"type": "text", "text": MARKER}] if is_parts else MARKER}
