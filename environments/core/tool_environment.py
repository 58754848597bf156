"""The usual way to write an environment: one class whose `@tool` methods the model may call.

Every call gets one result, in order. An unknown tool, bad arguments or a malformed call go back to the model.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from tokengym.environments.core.environment import Environment, MaybeAsync, progress_of
from tokengym.environments.core.hooks import TimedOut, call_hook, call_tool
from tokengym.environments.core.images import is_image_part, is_image_text, is_picture
from tokengym.environments.core.messages import (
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
)
from tokengym.environments.core.scores import checked_reward
from tokengym.environments.core.tools import ToolError, ToolMethod, past_time_limit
from tokengym.errors import EnvError, TokengymError, UsageError

_MAY_BE_HIDDEN = ("add_note", "ending", "shared")  # only an environment itself uses them


class ToolEnvironment(Environment):
    def prompt(self) -> MaybeAsync[str | list[Any]]:
        """Set up, and give the opening: the user's text, a list of text and pictures, or whole messages."""
        raise NotImplementedError(f"{type(self).__name__} must define prompt()")

    def tools(self) -> list[Tool]:
        """The tools of this task: by default every `@tool` method. Filter `super().tools()` to offer fewer."""
        return [*_tool_schemas(type(self))]

    def on_text(self, text: str) -> MaybeAsync[str | list[Any] | None]:
        """Answer a reply that calls no tool, as the user, with text or a list of text and pictures.

        None ends the episode.
        """
        return None

    def on_cut_off(self) -> MaybeAsync[str | None]:
        """Define this to answer a reply that reached `max_tokens`, as an invalid move. None ends the episode.

        If you do not, the run's `on_length` decides what becomes of such a reply.
        """
        return None

    def add_reward(self, reward: float) -> None:
        """Add to this turn's reward. One added in `prompt` goes to the first turn, and in `reward` to the final one."""
        self._tokengym_progress.unpaid += checked_reward(reward, f"A reward that {type(self).__name__} adds")

    def end_episode(self) -> None:
        """End the episode after this turn."""
        self._tokengym_progress.told_to_end = True

    async def start(self) -> Opening:
        prompt = await call_hook(self, self.prompt)
        if not isinstance(prompt, str | list):
            raise EnvError(f"{type(self).__name__}.prompt must return text or a list, not {type(prompt).__name__}.")
        return Opening(as_messages(prompt), self.tools(), _answers_cut_off(self))

    async def step(self, reply: Reply) -> Step:
        progress, messages = self._tokengym_progress, []
        is_invalid = reply.cut_off and _answers_cut_off(self)
        for call in reply.calls:
            objection = {"error": "The reply was cut off."} if is_invalid else _objection(self, call)
            messages.append(call.result(objection or await self._tokengym_call(call)))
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
        try:
            # A model must not be able to turn its episode into an error, by having a damaged image echoed.
            if type(result) is PlainText or may_hold_image(str(call.arguments)):
                return PlainText(method.shown(PlainText(result_text(result))))
            if type(result) not in (str, dict) and any(map(is_picture, result if type(result) is list else [result])):
                return await call_hook(self, method.shown, result)  # so that other episodes go on while it is saved
            return method.shown(result)
        except Exception as error:
            cause = f"What {_name(self, method)} returned cannot be shown to the model: {str(error).rstrip('.')}."
            raise EnvError(f"{cause} Return text, JSON or a picture.") from error


def as_messages(prompt: str | list[Any]) -> list[Message]:
    """Return a prompt as messages. Text, or a list of text and pictures, is one message from the user."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    others = [item for item in prompt if not (isinstance(item, dict) and "role" in item)]
    has_images = bool(others) and any(is_picture(item) or is_image_part(item) or is_image_text(item) for item in others)
    return [{"role": "user", "content": content_of(prompt)}] if has_images else prompt


def _answers_cut_off(env: ToolEnvironment) -> bool:
    return type(env).on_cut_off is not ToolEnvironment.on_cut_off


def _objection(env: ToolEnvironment, call: ToolCall) -> dict[str, str] | None:
    if progress_of(env).told_to_end:
        return {"error": "The episode is over."}
    for tool in (offered := env.tools()):
        if tool["function"]["name"] == call.name:
            return None
    names = ", ".join(tool["function"]["name"] for tool in offered)
    return {"error": f"Unknown tool {call.name[:64]!r}. The tools are: {names or 'none'}."}


def _name(env: Environment, method: ToolMethod) -> str:
    return f"{type(env).__name__}.{method.attribute.removeprefix('_tool_')}"


def _find_tools(cls: type) -> dict[str, ToolMethod]:
    """A class's tools by name, in the order written. An override stays a tool."""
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


tool_methods: Callable[[type], dict[str, ToolMethod]] = cache(_find_tools)
_tool_schemas: Callable[[type], list[Tool]] = cache(lambda cls: [each.schema for each in tool_methods(cls).values()])
