"""A whole conversation as its template renders it, with a loss mask over the assistant's turns.

A turn starts where the rendering parts from that turn's prompt, and ends with its stop token. Both are found in the
rendering itself, so the mask is right also where the template alters earlier turns.
"""

from tokengym.environments.core.messages import Message, Tool
from tokengym.errors import TemplateError
from tokengym.sdk.records.trajectory import Segment
from tokengym.sdk.templates import probes
from tokengym.sdk.templates.chat_format import ChatFormat, split_turns
from tokengym.sdk.templates.template import MARKER, Conversation


def masked_rendering(chat_format: ChatFormat, messages: list[Message], tools: list[Tool], trained: set[int]) -> Segment:
    """`trained` has the indices of the assistant messages to train. The segment ends with the last of them."""
    opening, exchanges = split_turns(messages)
    is_trained = [index in trained for index, message in enumerate(messages) if message.get("role") == "assistant"]
    examples = is_trained.index(True)
    boundary, codec = chat_format.boundary, chat_format.codec
    context = chat_format.context(opening + [m for turn in exchanges[:examples] for m in turn], tools)
    wanted: list[int] = []
    last_turn = exchanges[-1][0]
    if len(exchanges[-1]) == 1 and (boundary.last_turn_is_prefill or boundary.ends_with_role):
        # Such templates end a turn only when something follows it.
        results = [probes.result(id_=call.get("id", "")) for call in last_turn.get("tool_calls") or ()]
        exchanges[-1] += results or [probes.user()]
    for exchange, is_wanted in zip(exchanges[examples:], is_trained[examples:], strict=True):
        first, context = len(context.messages), context.extended(chat_format.style.exchange(exchange))
        wanted += range(first, len(context.messages)) if is_wanted else ()

    text = chat_format.template.render(context, prompt=False)
    ids = codec.encode(text)
    mask = [0] * len(ids)
    end = 0
    for index in wanted:
        if (message := context.messages[index])["role"] == "assistant":
            start_at = len(text) - _distance_from_end(chat_format, context, index)
            ends = (
                boundary.any_stop
                if boundary.ends_with_role or message is context.messages[-1]
                else boundary.end_of(message)
            )
            if not (ending := ends.search(text, start_at)):
                raise TemplateError(f"The chat template does not show message {index}, so it cannot be trained on.")
            start = len(probes.shared_start(ids, codec.encode(text[:start_at])))
            end = len(codec.encode(text[: ending.end()]))
            mask[start:end] = [1] * (end - start)
    return Segment(ids[:end], mask[:end], [0.0] * end)


def _distance_from_end(chat_format: ChatFormat, context: Conversation, index: int) -> int:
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
