"""Defines `ToolEnvironment` and `@tool`, which are the usual way to write an environment."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar, overload

import docstring_parser
import msgspec

from tokengym.environments.core.deadline import TimedOut, call_tool
from tokengym.environments.core.environment import Environment, MaybeAsync
from tokengym.environments.core.images import is_image_part, is_image_text, is_picture
from tokengym.environments.core.messages import (
    Content,
    Message,
    Opening,
    PlainText,
    Reply,
    Step,
    Tool,
    ToolCall,
    content_of,
    may_hold_image,
    result_text,
    text_of,
)
from tokengym.environments.core.parameters import Parameters
from tokengym.environments.core.scores import checked_reward
from tokengym.environments.core.threads import call_hook
from tokengym.errors import EnvError, TokengymError, UsageError

F = TypeVar("F", bound=Callable[..., Any])

_MAY_BE_HIDDEN = ("add_note", "ending", "shared")  # only an environment itself uses them


class ToolError(Exception):
    """Raise this in a tool to tell the model of its mistake. Any other exception ends the episode as `error`."""


class ToolMark(NamedTuple):
    """The settings that `@tool` attaches to a method."""

    name: str
    ignore_unknown_arguments: bool = False
    timeout: float | None = None
    max_output: int | None = None


@overload
def tool(method: F, /) -> F: ...
@overload
def tool(
    *,
    name: str = "",
    ignore_unknown_arguments: bool = False,
    timeout: float | None = None,
    max_output: int | None = None,
) -> Callable[[F], F]: ...
def tool(
    method: F | None = None,
    /,
    *,
    name: str = "",
    ignore_unknown_arguments: bool = False,
    timeout: float | None = None,
    max_output: int | None = None,
) -> F | Callable[[F], F]:
    """Mark a method as a tool that the model may call.

    Its type annotations give the schema and check the arguments. Its docstring describes it to the model, and an
    `Args:` section there describes the parameters.

    Args:
        name: The name that the model sees. By default it is the method's.
        ignore_unknown_arguments: Drop arguments that the method does not take, instead of refusing the call.
        timeout: The seconds after which a call is stopped. The model is told of that.
        max_output: The most characters of a result that the model is shown. It is told of a cut.
    """
    check_limits(timeout, max_output)

    def mark(method: F) -> F:
        vars(method)["tool_mark"] = ToolMark(name or method.__name__, ignore_unknown_arguments, timeout, max_output)
        return method

    return mark if method is None else mark(method)


def check_limits(timeout: float | None, max_output: int | None) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError(f"A tool's time limit is a number of seconds above 0, not {timeout!r}.")
    if max_output is not None and not (isinstance(max_output, int) and max_output > 0):
        raise UsageError(f"A tool's output limit is a whole number of characters above 0, not {max_output!r}.")


class ToolMethod:
    """One tool of a class. It holds the schema, checks a call's arguments and limits the result."""

    def __init__(self, mark: ToolMark, attribute: str, method: Callable[..., Any], *, takes_self: bool = True) -> None:
        self.attribute, self.timeout, self._max_output = attribute, mark.timeout, mark.max_output
        self._parameters = Parameters(mark.name, method, skip=takes_self, ignore_unknown=mark.ignore_unknown_arguments)
        description, notes = _read_docstring(inspect.getdoc(method) or "")
        for parameter, schema in self._parameters.schema["properties"].items():
            if parameter in notes:
                schema["description"] = notes[parameter]
        function = {"name": mark.name, "description": description, "parameters": self._parameters.schema}
        self.schema: Tool = {"type": "function", "function": function}

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Convert the arguments to the method's types, or raise a ToolError that says what is wrong with them."""
        try:
            checked = msgspec.structs.asdict(msgspec.convert(arguments, self._parameters.struct))
            for name, parameter in self._parameters.by_pydantic.items():
                checked[name] = parameter.check(arguments)
        except ValueError as error:
            raise ToolError(f"Invalid arguments: {error}") from None
        return checked

    def shown(self, result: object) -> Content:
        """Return what the model is shown of a result."""
        return content_of(result) if self._max_output is None else cut_to(self._max_output, result)


class ToolEnvironment(Environment):
    """An environment whose `@tool` methods the model may call. A subclass must define `prompt`.

    Each call gets one result, in order. An unknown tool, bad arguments or a malformed call is reported to the model,
    and the episode goes on. A reply that calls no tool goes to `on_text`, which by default ends the episode.
    """

    def prompt(self) -> MaybeAsync[str | list[Any]]:
        """Set up the episode, and return its prompt: the user's text, a list of text and pictures, or messages."""
        raise NotImplementedError(f"{type(self).__name__} must define prompt()")

    def tools(self) -> list[Tool]:
        """Return this task's tools, by default every `@tool` method. To offer fewer, filter `super().tools()`."""
        return [*_tool_schemas(type(self))]

    def on_text(self, text: str) -> MaybeAsync[str | list[Any] | None]:
        """Answer a reply that calls no tool. Return the user's next text, with any pictures, or None to end."""
        return None

    def on_cut_off(self) -> MaybeAsync[str | None]:
        """Answer a reply that reached `max_tokens`, whose calls are not run. Return the user's text, or None to end.

        If you do not define this, the run's `on_length` option decides what happens to such a reply.
        """
        return None

    def add_reward(self, reward: float) -> None:
        """Add to this turn's reward. In `prompt` it adds to the first turn's, and in `reward` to the final reward."""
        self._tokengym_progress.unpaid += checked_reward(reward, f"A reward that {type(self).__name__} adds")

    def end_episode(self) -> None:
        """End the episode after this turn."""
        self._tokengym_progress.told_to_end = True

    async def start(self) -> Opening:
        """Return the opening, which is made of `prompt()` and `tools()`."""
        prompt = await call_hook(self, self.prompt)
        if not isinstance(prompt, str | list):
            raise EnvError(f"{type(self).__name__}.prompt must return text or a list, not {type(prompt).__name__}.")
        return Opening(as_messages(prompt), self.tools(), _answers_cut_off(self))

    async def step(self, reply: Reply) -> Step:
        """Run the reply's tool calls in order, and return their results with the rewards that were added."""
        progress, messages = self._tokengym_progress, []
        is_invalid = reply.cut_off and _answers_cut_off(self)
        for call in reply.calls:
            if is_invalid:
                result: object = {"error": "The reply was cut off."}
            elif progress.told_to_end:
                result = {"error": "The episode is over."}
            else:
                result = _refuse_unknown(call, self.tools()) or await self._tokengym_call(call)
            messages.append(call.result(result))
        if reply.errors and not is_invalid:
            messages += reply.error_messages()
        if is_invalid or not messages:
            answering = call_hook(self, self.on_cut_off) if is_invalid else call_hook(self, self.on_text, reply.content)
            if (answer := await answering) is None:
                self.end_episode()
            else:
                messages.append({"role": "user", "content": answer})
        reward, progress.unpaid = progress.unpaid, 0.0
        return Step(messages, reward, progress.told_to_end)

    async def _tokengym_call(self, call: ToolCall) -> object:
        """Run one call and return its result. The prefix keeps this name apart from a subclass's own."""
        method = tool_methods(type(self))[call.name]
        try:
            arguments = method.check(call.arguments)
            result = await call_tool(self, getattr(self, method.attribute), arguments, method.timeout)
        except TimedOut:
            return past_time_limit(method.timeout)
        except ToolError as error:
            return PlainText(result_text({"error": str(method.shown(PlainText(error)))}))
        except TokengymError:
            raise
        except Exception as error:
            raise EnvError(f"{_name(self, method)} raised {type(error).__name__}: {error}") from error
        # A model must not be able to turn its episode into an error, by having a damaged image echoed.
        may_be_echo = may_hold_image(str(call.arguments))
        try:
            if _has_picture(result):
                return await call_hook(self, method.shown, result)  # so that other episodes go on while it is saved
            if type(result) is PlainText or may_be_echo:
                return PlainText(method.shown(PlainText(result_text(result))))
            return method.shown(result)
        except Exception as error:
            if may_be_echo and _has_picture(result):
                return PlainText(result_text({"error": str(error)}))
            cause = f"What {_name(self, method)} returned cannot be shown to the model: {str(error).rstrip('.')}."
            raise EnvError(f"{cause} Return text, JSON or a picture.") from error


def _has_picture(result: object) -> bool:
    return type(result) not in (str, dict) and any(map(is_picture, result if type(result) is list else [result]))


def as_messages(prompt: str | list[Any]) -> list[Message]:
    """Return a prompt as messages. Text, or a list of text and pictures, is one message from the user."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    others = [item for item in prompt if not (isinstance(item, dict) and "role" in item)]
    has_images = bool(others) and any(is_picture(item) or is_image_part(item) or is_image_text(item) for item in others)
    return [{"role": "user", "content": content_of(prompt)}] if has_images else prompt


def _answers_cut_off(env: ToolEnvironment) -> bool:
    return type(env).on_cut_off is not ToolEnvironment.on_cut_off


def _refuse_unknown(call: ToolCall, offered: list[Tool]) -> dict[str, str] | None:
    for tool in offered:
        if tool["function"]["name"] == call.name:
            return None
    names = ", ".join(tool["function"]["name"] for tool in offered)
    return {"error": f"Unknown tool {call.name[:64]!r}. The tools are: {names or 'none'}."}


def _name(env: Environment, method: ToolMethod) -> str:
    return f"{type(env).__name__}.{method.attribute.removeprefix('_tool_')}"


def _find_tools(cls: type) -> dict[str, ToolMethod]:
    """Return a class's tools by name, in the order written. A method that overrides a tool is a tool too."""
    marks = {
        attribute: member.tool_mark
        for base in reversed(cls.__mro__)
        for attribute, member in vars(base).items()
        if hasattr(member, "tool_mark")
    }
    for attribute in marks:
        in_contract = hasattr(ToolEnvironment, attribute) or attribute in ("task", "options", "state")
        if in_contract and attribute not in _MAY_BE_HIDDEN:
            raise UsageError(
                f"{cls.__name__}.{attribute} hides a part of the contract. "
                f"Rename the method, and keep the tool's name with @tool(name={attribute!r})."
            )
    return {
        mark.name: ToolMethod(mark, attribute, getattr(cls, attribute), takes_self=_takes_self(cls, attribute))
        for attribute, mark in marks.items()
    }


def _takes_self(cls: type, attribute: str) -> bool:
    return not isinstance(inspect.getattr_static(cls, attribute), staticmethod | classmethod)


# These are annotated because mypy does not accept a class as the argument of a function under `@cache`.
tool_methods: Callable[[type], dict[str, ToolMethod]] = cache(_find_tools)
_tool_schemas: Callable[[type], list[Tool]] = cache(lambda cls: [each.schema for each in tool_methods(cls).values()])


def cut_to(most: int | None, result: object) -> Content:
    """Return a result as a message's content, with at most `most` characters of its text and all its images."""
    content = content_of(result)
    if most is None or len(text := text_of(content)) <= most:
        return content
    notice = f"\n[Cut off: these are the first {most} of {len(text)} characters.]"
    if isinstance(content, str):
        return content[:most] + notice
    kept = []
    for part in content:
        if "text" not in part:
            kept.append(part)
        elif most >= 0:
            kept.append(part | {"text": part["text"][:most] + (notice if len(part["text"]) > most else "")})
            most -= len(part["text"])
    return kept


def past_time_limit(seconds: float | None) -> dict[str, str]:
    """Return the result that tells the model that its call took too long."""
    return {"error": f"The call was stopped at its time limit of {seconds:g} s."}


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """Return a docstring's description, and those of its parameters. It may be in Google, NumPy or Sphinx style."""
    docstring = docstring_parser.parse("\n" + text)  # or the lines under a first `Args:` would lose their indent
    notes = {each.arg_name: " ".join(each.description.split()) for each in docstring.params if each.description}
    return " ".join((docstring.description or "").split()), notes
