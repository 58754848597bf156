"""Turns a typed, documented function into a tool: its schema and its argument check both come from the signature."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

import docstring_parser

from tokengym.environments.core.messages import Content, Tool, content_of, text_of
from tokengym.environments.core.parameters import Parameters
from tokengym.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])


class ToolError(Exception):
    """Raise this in a tool to tell the model of its mistake. Any other exception ends the episode as `error`."""


class ToolMark(NamedTuple):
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
    """Offer a method to the model. Its docstring describes it, and an `Args:` section its parameters.

    A call is stopped after `timeout` seconds, and its result cut to `max_output` characters. The model is told of both.
    `name` names the tool apart from its method, and `ignore_unknown_arguments` lets extra arguments pass.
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
        """The arguments as the method's own types, or a ToolError that says what is wrong with them."""
        try:
            return self._parameters.check(arguments)
        except ValueError as error:
            raise ToolError(f"Invalid arguments: {error}") from None

    def shown(self, result: object) -> Content:
        """Return what the model is shown of a result."""
        return content_of(result) if self._max_output is None else cut_to(self._max_output, result)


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
    return {"error": f"The call was stopped at its time limit of {seconds:g} s."}


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """Google's, NumPy's and Sphinx's styles."""
    docstring = docstring_parser.parse("\n" + text)  # or the lines under a first `Args:` would lose their indent
    notes = {each.arg_name: " ".join(each.description.split()) for each in docstring.params if each.description}
    return " ".join((docstring.description or "").split()), notes
