"""Defines the messages that pass between a model and an environment. Read this file first.

An episode begins with an `Opening`. The model then gives a `Reply` and the environment a `Step`, until the episode has
an `Ending` and is scored as a `FinalScore`. The functions at the end make and read a message's content.
"""

import itertools
from operator import attrgetter
from typing import Any, Literal, Self, TypeAlias, TypedDict, TypeVar

import msgspec
from msgspec import Struct

from tokengym.environments.core.images import (
    BASE64_IMAGE,
    Image,
    as_part,
    check_image_count,
    image_of,
    is_image_part,
    is_image_text,
    is_picture,
    read_image,
    source_of,
)
from tokengym.environments.core.values import plain
from tokengym.errors import UsageError

Task: TypeAlias = dict[str, Any]
"""One row of a task file."""

Message: TypeAlias = dict[str, Any]
"""An OpenAI chat message."""

Content: TypeAlias = str | list[dict[str, Any]]
"""The content of a message. It is text, or a list of parts if it has images."""

Tool: TypeAlias = dict[str, Any]
"""An OpenAI chat tool: `{"type": "function", "function": {"name", "description", "parameters"}}`."""

_ARGUMENTS = msgspec.json.Decoder(dict[str, Any])
_FLAT = frozenset((str, int, float, bool, type(None)))
_REASON_AND_COUNTS = attrgetter("stop_reason", "turns", "sampled_tokens", "context_tokens")
_TEXT_PARTS = (None, "text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")

T = TypeVar("T")


class PlainText(str):
    """A tool's result that may repeat the model's own text. Base64 in it is never taken for an image."""

    __slots__ = ()


class Opening(Struct, omit_defaults=True):
    """The messages and tools that the model sees first. Do not change them, since episodes may share them."""

    messages: list[Message]
    """The first messages, such as a system message and the user's prompt."""
    tools: list[Tool] = msgspec.field(default_factory=lambda: [])  # noqa: PIE807 - so that it is always sent
    """The tools that the model may call."""
    steps_on_cut_off: bool = False
    """Whether a reply that reaches `max_tokens` goes to `step`, with `cut_off` set, and does not end the episode."""

    @property
    def transcript(self) -> list[Message]:
        """The opening's messages without a last one from the assistant. Such a prefill is part of the first reply."""
        return self.messages[: -1 if self.messages and self.messages[-1].get("role") == "assistant" else None]


class ToolCall(Struct):
    """The model's request to run one tool."""

    name: str
    """The tool's name."""
    arguments: dict[str, Any] = {}
    """The arguments by name, decoded from JSON."""
    id: str = ""
    """The call's ID, which the message with its result repeats as `tool_call_id`."""

    def result(self, value: object) -> Message:
        """Return the message that answers this call. Text stays text, a picture is shown, and all else becomes JSON."""
        content = str(value) if type(value) is PlainText else content_of(value)
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": content}


class Reply(Struct, omit_defaults=True):
    """Everything that the model wrote in one turn: its text, its tool calls and its reasoning."""

    content: str = ""
    """The text, without the reasoning and the calls that were parsed."""
    calls: list[ToolCall] = []
    """The tool calls that could be parsed, in order."""
    reasoning: str = ""
    """The reasoning, without its tags. It is empty if there was none."""
    errors: list[str] = []
    """One explanation for each tool call that could not be parsed, written for the model to read."""
    cut_off: bool = False
    """Whether a token limit ended the reply, so that it may be incomplete."""
    turn_id: int | None = None
    """Identifies the turn that sampled this reply. A copy keeps it, so an edited reply is still credited to that turn.
    """

    def __eq__(self, other: object) -> bool:
        """Two replies are equal if they say the same, whichever turns they come from."""
        said = attrgetter("content", "calls", "reasoning", "errors")
        return said(self) == said(other) if isinstance(other, Reply) else NotImplemented

    def number_calls(self, turn: int) -> None:
        """Give an ID to each call that lacks one. It is repeatable, and has the nine characters that Mistral needs."""
        for index, call in enumerate(self.calls):
            call.id = call.id or f"c{turn:04x}{index:04x}"

    def to_message(self) -> Message:
        """Return this reply as an assistant message in OpenAI's chat format."""
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": as_text(c.arguments)}}
                for c in self.calls
            ]
        return message

    @classmethod
    def from_message(cls, message: Message) -> Self:
        """Make a reply from an assistant message. A call whose arguments are not a JSON object goes to `errors`."""
        reply = cls(
            content=text_of(message.get("content")),
            reasoning=message.get("reasoning_content") or message.get("reasoning") or "",
        )
        for call in message.get("tool_calls") or ():
            function = call.get("function", call)
            arguments = function.get("arguments") or {}
            try:
                checked = _ARGUMENTS.decode(as_text(arguments))
            except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
                reply.errors.append(f"The arguments must be a JSON object: {error}")
            else:
                reply.calls.append(ToolCall(function["name"], checked, call.get("id") or ""))
        return reply

    def error_messages(self) -> list[Message]:
        """Return a user message that tells the model about its malformed calls, or an empty list if there are none."""
        if not self.errors:
            return []
        return [{"role": "user", "content": "Your tool call could not be read. " + " ".join(self.errors)}]


class Step(Struct, omit_defaults=True):
    """The environment's answer to one reply."""

    messages: list[Message] = []
    """What the model sees next, such as the results of its calls."""
    reward: float = 0.0
    """The reward for this turn."""
    done: bool = False
    """Whether the episode is over."""


class DecodedReply(TypedDict, total=False):
    """A reply's tokens as unparsed text without special tokens, as TRL's and verl's reward functions read it."""

    text: str
    """What the model sampled."""
    before: str
    """What the chat template put between the previous reply and this one, such as a tool's result."""


class Ending(Struct, frozen=True):
    """Says why an episode stopped, and how long it was. Token counts are None if they are unknown, as for a solver."""

    stop_reason: Literal["done", "max_steps", "length", "context"]
    """`length` means that a reply was cut off at `max_tokens`, and `context` that the context window was full."""
    turns: int
    """How many replies the model gave, including a last one that was cut off."""
    sampled_tokens: int | None = None
    """How many tokens the model sampled over all its turns."""
    context_tokens: int | None = None
    """How many tokens the last turn's prompt and reply have together."""
    decoded: tuple[DecodedReply, ...] = ()
    """The raw text of each reply in the transcript. It is empty if only the parsed messages are known."""

    def __eq__(self, other: object) -> bool:
        """Two endings are equal if they have the same reason and counts, whatever the replies said."""
        return _REASON_AND_COUNTS(self) == _REASON_AND_COUNTS(other) if isinstance(other, Ending) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(_REASON_AND_COUNTS(self))


class FinalScore(Struct, omit_defaults=True):
    """The score of a finished episode."""

    reward: float
    """The sum of the turn rewards and the final reward."""
    metrics: dict[str, float] = msgspec.field(default_factory=lambda: {})  # noqa: PIE807 - so that it is always sent
    notes: dict[str, str] = {}
    unscored: bool = False
    """Whether a limit stopped an episode that has no final reward. `reward` is then only what it had earned so far."""


def example_turn(number: int, call: ToolCall, result: object) -> list[Message]:
    """Return a call and its result, to show in an opening. The call's ID differs from those of real calls."""
    call = ToolCall(call.name, call.arguments, f"example{number:02d}")
    return [Reply(calls=[call]).to_message(), call.result(result)]


def sendable(value: T) -> T:
    """Return a struct or a list that JSON can hold. It is the same object unless something in it needs converting."""
    try:
        msgspec.json.encode(value)
    except (TypeError, UnicodeError):
        return msgspec.convert(plain(value), type(value))
    return value


def as_text(value: object) -> str:
    """Return a string as it is, and anything else as JSON with the spacing that models are trained on."""
    return value if isinstance(value, str) else msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def result_text(value: object) -> str:
    """Return a tool's result as the text that the model reads."""
    if type(value) is str and value.isascii():
        return value
    if type(value) is dict and _FLAT.issuperset(map(type, value.values())):  # most are, and need no walk
        try:
            return as_text(value)
        except (TypeError, ValueError):
            pass
    return as_text(plain(value))


def content_of(value: object) -> Content:
    """Return what a tool returned as a message's content. That is text, with any images as parts in their places."""
    if not (type(value) is str or (type(value) is dict and "type" not in value)):
        if type(value) is PlainText:
            return value
        if isinstance(value, list | tuple) and any(map(_is_image, value)):
            check_image_count(sum(map(_is_image, value)))
            return joined_parts([part for item in value for part in _parts_of(item)])
        if _is_image(value):
            return _parts_of(value)
    text = result_text(value)
    return _with_images_apart(text, is_json=not isinstance(value, str)) if may_hold_image(text) else text


def may_hold_image(text: str) -> bool:
    """Tell quickly whether a text has the first letters of any image format's base64. Nearly none has."""
    return ("R" in text and ("iVBOR" in text or "R0lGOD" in text or "UklGR" in text)) or "/9j/" in text


def _is_image(item: Any) -> bool:
    if type(item) is not dict:
        return is_picture(item) or (isinstance(item, str) and BASE64_IMAGE.fullmatch(item) is not None)
    if not is_image_part(item):
        return False
    # A search's result may be `{"type": "image", "url": ...}`, which is only data.
    return item["type"] != "image" or is_picture(source := source_of(item)) or is_image_text(source)


def _parts_of(item: Any) -> list[dict[str, Any]]:
    if _is_image(item):
        return [(image_of(item) if isinstance(item, dict) else read_image(item)).part()]
    is_text_part = isinstance(item, dict) and item.get("type") in ("text", "input_text") and "text" in item
    return as_parts(content_of(item["text"] if is_text_part else item))


def _with_images_apart(text: str, is_json: bool) -> Content:
    """Turn the base64 in a result into images, where it is a whole value or most of the text.

    The rest stays text, such as an icon in a page's source, or a file that was printed in part.
    """
    found = list(BASE64_IMAGE.finditer(text))
    is_most = 2 * sum(len(match[0]) for match in found) > len(text)
    parts: list[dict[str, Any]] = []
    end = 0
    for match in found:
        is_value = is_json and text[match.start() - 1] == '"' and text.startswith('"', match.end())
        if not (is_value or is_most):
            continue
        try:
            image = read_image(match[0].replace("\\n", ""))
        except UsageError as error:
            if is_value or match[0].strip() == text.strip() or "damaged" not in str(error):
                raise
            continue
        parts += {"type": "text", "text": text[end : match.start()]}, image.part()
        end = match.end()
        check_image_count(len(parts) // 2)
    return joined_parts([*parts, {"type": "text", "text": text[end:]}])


def as_parts(content: Content | None) -> list[dict[str, Any]]:
    """Return a message's content as a list of parts."""
    return content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []


def joined_parts(parts: list[dict[str, Any]], separator: str = "\n") -> Content:
    """Join each run of text parts into one, as vLLM does. If there is no image, return the text alone."""
    joined: list[dict[str, Any]] = []
    for is_image, group in itertools.groupby(parts, is_image_part):
        run = list(group)
        joined += run if is_image else as_parts(separator.join(filter(None, (part.get("text") for part in run))))
    return joined if any(map(is_image_part, joined)) else text_of(joined)


def text_of(content: Content | None) -> str:
    """Return the text of a message's content, which may be null or a list of parts. Images are left out."""
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return content or ""


def images_in(messages: list[dict[str, Any]]) -> list[Image]:
    """Return the images of some messages, in the order in which a model sees them."""
    contents = [content for message in messages if isinstance(content := message.get("content"), list)]
    return [image_of(part) for content in contents for part in content if is_image_part(part)]


def with_checked_images(message: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a message, with each of its images checked and in the one form that messages hold.

    The content may also be a picture, or a list in which pictures and strings stand for their parts.
    """
    content = message.get("content")
    if type(content) is str or not (isinstance(content, list) or is_picture(content)):
        return dict(message)
    items = content if isinstance(content, list) else [content]
    check_image_count(sum(is_image_part(item) or is_picture(item) for item in items))
    return message | {"content": [as_part(item) for item in items]}


def check_media(message: Message) -> None:
    """Raise ValueError for audio, video or a file in a message or a Responses item. No model is shown those."""
    if type(message.get("content")) is str and "images" not in message and "audio" not in message:
        return
    kinds = [key for key in ("images", "audio") if message.get(key)]
    for content in (message.get("content"), message.get("output")):
        if isinstance(content, list):
            parts = [part for part in content if isinstance(part, dict) and not is_image_part(part)]
            kinds += [part["type"] for part in parts if part.get("type") not in _TEXT_PARTS]
            kinds += [key for part in parts for key in ("image", "image_url", "video", "audio") if part.get(key)]
    if kinds:
        raise ValueError(f"a message holds {kinds[0]!r:.40}, and only text and image parts can be played.")
