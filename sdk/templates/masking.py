"""Renders a whole conversation with its template, and makes a loss mask over the assistant's turns.

A turn starts where the rendering parts from that turn's prompt, and ends with its stop token. Both are found in the
rendering itself, so the mask is right also where the template alters earlier turns.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator

from tokengym.environments.core.messages import Message, Tool, text_of
from tokengym.errors import TemplateError
from tokengym.sdk.records.trajectory import Segment
from tokengym.sdk.templates import probes
from tokengym.sdk.templates.chat_format import ChatFormat, split_turns
from tokengym.sdk.templates.codec import FENCE
from tokengym.sdk.templates.template import MARKER, Conversation

_NUMBERED_MARKER = re.compile(rf"{MARKER}(\d+)x")


def masked_rendering(chat_format: ChatFormat, messages: list[Message], tools: list[Tool], trained: set[int]) -> Segment:
    """Return a segment that trains the assistant messages at the indices `trained`, and ends with the last of them."""
    opening, exchanges = split_turns(messages)
    is_trained = [index in trained for index, message in enumerate(messages) if message.get("role") == "assistant"]
    examples = is_trained.index(True)
    boundary, codec = chat_format.boundary, chat_format.codec
    context = chat_format.context(opening + [m for turn in exchanges[:examples] for m in turn], tools)
    last_turn = exchanges[-1][0]
    if len(exchanges[-1]) == 1 and (boundary.last_turn_is_prefill or boundary.ends_with_role):
        # Such templates end a turn only when something follows it.
        results = [probes.result(id_=call.get("id", "")) for call in last_turn.get("tool_calls") or ()]
        exchanges[-1] += results or [probes.user()]
    shown, wanted = list(context.messages), set()
    for exchange, is_wanted in zip(exchanges[examples:], is_trained[examples:], strict=True):
        for message in chat_format.style.exchange(exchange):
            if is_wanted and message["role"] == "assistant":
                wanted.add(len(shown))
            shown.append(message)
    context = context.replaced(shown)

    text = chat_format.template.render(context, prompt=False)
    ids = codec.encode(text)
    mask = [0] * len(ids)
    # A text's IDs from a control token on do not depend on what came before, so each turn is encoded from the last one.
    end = control_at = control = 0
    # Renderings differ in where they have fences, so they are compared without them.
    fences = [found.start() - number * len(FENCE) for number, found in enumerate(re.finditer(FENCE, text))]
    for index, place in _turn_starts(chat_format, context, text.replace(FENCE, ""), wanted):
        start_at = place + bisect_left(fences, place) * len(FENCE)
        is_last = index == len(shown) - 1
        ends = boundary.any_stop if boundary.ends_with_role or is_last else boundary.end_of(shown[index])
        if not (ending := ends.search(text, start_at)):
            raise TemplateError(f"The chat template does not show message {index}, so it cannot be trained on.")
        if start_at < control_at:
            control_at = control = 0
        before = codec.encode(text[control_at:start_at])
        start = control + len(probes.shared_start(ids[control : control + len(before)], before))
        end = control + len(codec.encode(text[control_at : ending.end()]))
        mask[start:end] = [1] * (end - start)
        if ending.group() in codec.ids:
            control_at, control = ending.start(), end - 1
    return Segment(ids[:end], mask[:end], [0.0] * end)


def _turn_starts(
    chat_format: ChatFormat, context: Conversation, text: str, wanted: set[int]
) -> Iterator[tuple[int, int]]:
    """Yield the index of each wanted message, and the place in `text` where it parts from its prompt."""
    template, messages = chat_format.template, context.messages

    def attempt(shown: list[Message], prompt: bool = True) -> str:
        return template.attempt(shown, context.tools, prompt=prompt, now=context.now).replace(FENCE, "")

    def render(shown: list[Message], prompt: bool = True) -> str:
        return template.render(context.replaced(shown), prompt=prompt).replace(FENCE, "")

    marked = [_with_marker(message, n + 1) if n + 1 in wanted else message for n, message in enumerate(messages)]
    places = _marker_places(attempt(marked, prompt=False), text)
    for index, earlier in _prompt_contexts(chat_format, messages, wanted):
        shown = attempt([*earlier, marked[index - 1]]) if index in places else ""
        if prompt := probes.after(shown, _marker(index)):
            place = places[index]
            yield index, place + _shared_length(chat_format, prompt, text[place : place + len(prompt)])
            continue
        # The template does not take that marker as plain text. Render it all again, with a marker for the message.
        before = [*messages[: index - 1], _replaced_by_marker(messages[index - 1])]
        prompt = probes.after(render(before), MARKER)
        whole = probes.after(render(before + messages[index:], prompt=False), MARKER)
        yield index, len(text) - len(whole) + _shared_length(chat_format, prompt, whole)


def _prompt_contexts(
    chat_format: ChatFormat, messages: list[Message], wanted: set[int]
) -> Iterator[tuple[int, list[Message]]]:
    """Yield each wanted index, and those messages before the one ahead of it that can change how its prompt ends.

    They are the opening, the latest exchange, and the last one with each string that the template looks for, such as
    `/no_think`. A template that looks further back gets them all.
    """
    boundary, needles = chat_format.boundary, chat_format.template.needles
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    has_user = any(message["role"] == "user" for message in messages[: turns[0]])
    needs_all = boundary.looks_back or boundary.refusal or not has_user
    switches: dict[str, range] = {}
    for previous, index in zip([0, *turns], turns, strict=False):
        latest = range(previous, index)
        if index in wanted:
            kept = range(index) if needs_all else sorted({*range(turns[0]), *latest}.union(*switches.values()))
            yield index, [messages[number] for number in kept[:-1]]
        said = [text_of(message.get("content")) for message in messages[previous:index] if message["role"] != "tool"]
        switches |= {needle: latest for needle in needles if any(needle in each for each in said)}


def _marker_places(marked: str, text: str) -> dict[int, int]:
    """Return the place in `text` of each numbered marker, or none if the markers changed the rendering."""
    parts = _NUMBERED_MARKER.split(marked)
    places, place = {}, 0
    for piece, number in zip(parts[::2], parts[1::2], strict=False):
        places[int(number)] = place = place + len(piece)
    return places if "".join(parts[::2]) == text else {}


def _shared_length(chat_format: ChatFormat, prompt: str, whole: str) -> int:
    """Return how many characters at the start of `whole` belong to the prompt."""
    shared = probes.shared_start(prompt, whole)
    if shared == prompt:
        return len(shared)
    # The prompt ends with something that history lacks, such as `<think>`, which may begin like the turn.
    controls = [found.end() for found in chat_format.codec.controls.pattern.finditer(shared)]
    return max([shared.rfind("\n") + 1, *controls])


def _marker(number: int) -> str:
    return f"{MARKER}{number}x"


def _with_marker(message: Message, number: int) -> Message:
    """Add a marker at the end of a message's text, ahead of any white space that the template may trim."""
    content = message["content"]
    if isinstance(content, list) and content and content[-1].get("type") == "text":
        last = _with_marker({"content": content[-1]["text"]}, number)["content"]
        return message | {"content": [*content[:-1], content[-1] | {"text": last}]}
    if not isinstance(content, str):
        return message
    end = len(content.rstrip())
    return message | {"content": type(content)(content[:end] + _marker(number) + content[end:])}


def _replaced_by_marker(message: Message) -> Message:
    is_parts = isinstance(message["content"], list)
    return message | {"content": [{"type": "text", "text": MARKER}] if is_parts else MARKER}
