"""The parts of NeMo Gym's requests that its dialects share: a task row, and the model's output items."""

from typing import Any, TypedDict

from msgspec import Struct

from tokengym.environments.messages import Message, Task
from tokengym.environments.responses_api import chat_messages
from tokengym.server.guards import Refusal


class Text(TypedDict, total=False):
    text: str | None


class OutputItem(TypedDict, total=False):
    """An item of an OpenAI Responses reply. Token IDs and other fields are skipped unread."""

    type: str
    role: str
    name: str
    arguments: str
    call_id: str
    output: str | list[Text]
    content: str | list[Text] | None
    summary: list[Text]


class ModelResponse(Struct):
    output: list[OutputItem] = []

    def messages(self) -> list[Message]:
        items: list[Any] = [item for item in self.output if item.get("type", "message") in _READ]
        try:
            return chat_messages([{"role": "assistant", **item} for item in items])
        except KeyError as error:
            raise Refusal("bad_request", f"An item of `response.output` lacks {error}.") from None


_READ = ("message", "reasoning", "function_call", "function_call_output")


def task_of(row: dict[str, Any]) -> Task:
    """A row as a task, with Gym's newer wrapping taken off."""
    wrapped = row.get("task_input")
    if isinstance(wrapped, dict) and isinstance(wrapped.get("task_data", {}), dict):
        return {**wrapped.get("task_data", {}), **{key: wrapped[key] for key in wrapped.keys() - {"task_data"}}}
    return row
