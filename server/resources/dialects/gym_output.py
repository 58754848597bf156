"""Reads the model's output as NeMo Gym's agents send it, and writes what both of Gym's protocols send back."""

from typing import Any, TypedDict

from msgspec import Struct

from tokengym.environments.core.messages import Ending, FinalScore, Message, images_in, text_of
from tokengym.environments.core.responses_api import chat_messages
from tokengym.errors import EnvError, UsageError
from tokengym.serving.guards import Refusal

_READ = ("message", "reasoning", "function_call", "function_call_output")


class Text(TypedDict, total=False):
    type: str
    text: str | None
    image_url: str | None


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


class GymUsage(Struct):
    output_tokens: int | None = None


class ModelResponse(Struct):
    output: list[OutputItem] = []
    usage: GymUsage | None = None
    incomplete_details: dict[str, Any] | None = None

    @property
    def is_cut_off(self) -> bool:
        return (self.incomplete_details or {}).get("reason") == "max_output_tokens"

    def ending(self, turns: int, done: bool) -> Ending:
        """Work out how the episode stopped. This response must hold all its turns."""
        sampled = self.usage.output_tokens if self.usage else None
        return Ending("length" if self.is_cut_off else "done" if done else "max_steps", turns, sampled)

    def messages(self) -> list[Message]:
        items: list[Any] = [item for item in self.output if item.get("type", "message") in _READ]
        try:
            return chat_messages([{"role": "assistant", **item} for item in items])
        except KeyError as error:
            raise Refusal("bad_request", f"An item of `response.output` lacks {error}.") from None
        except ValueError as error:
            raise Refusal("bad_request", f"`response.output` cannot be scored: {error}") from None


def text_for_gym(message: Message) -> str:
    """Return a message's text. Refuse one with an image, since NeMo Gym's agents show the model an answer as text."""
    if images_in([message]):
        raise EnvError(
            "The environment answered with an image, and NeMo Gym's dialects carry only text. "
            "Play it with tokengym's own protocol, OpenEnv's or MCP."
        )
    return text_of(message.get("content"))


def check_images_were_shown(opening: list[Message], prompt: list[Message]) -> None:
    """Refuse an opening with an image that the row's `input` lacks, since that `input` is all that the model sees."""
    if len(images_in(opening)) > len(images_in(prompt)):
        raise UsageError(
            "The environment opens with an image that is not in `responses_create_params.input`, so the model does "
            "not see it. Put it there, as an `input_image` part with a data URL."
        )


def reported(outcome: FinalScore) -> dict[str, Any]:
    """Return the fields in which Gym's agents pass an outcome's metrics and notes on to their records."""
    return {**outcome.metrics, **({"episode_notes": outcome.notes} if outcome.notes else {})}
