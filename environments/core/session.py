"""Runs one episode of an environment, for the rollout loop or the server."""

import random
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import msgspec
from msgspec.structs import replace

from tokengym.environments.core.credentials import Credentials
from tokengym.environments.core.environment import Environment, progress_of
from tokengym.environments.core.messages import (
    Ending,
    FinalScore,
    Message,
    Opening,
    Reply,
    Step,
    Tool,
    check_media,
    images_in,
    sendable,
    text_of,
    with_checked_images,
)
from tokengym.environments.core.scores import MAX_REWARD, checked_metrics, checked_reward, is_unscored
from tokengym.environments.core.threads import call_hook, release_thread
from tokengym.errors import EnvError, TokengymError, UsageError

A = TypeVar("A", Opening, Step)


class Session(Protocol):
    """One episode, in this process or over HTTP. Call `start`, `step` for each reply, `finish`, and always `close`."""

    async def start(self) -> Opening: ...
    async def step(self, reply: Reply) -> Step: ...
    async def solve(self, seed: int) -> Reply: ...
    async def finish(self, transcript: list[Message], ending: Ending | None = None) -> FinalScore: ...
    async def close(self) -> None: ...


class LocalSession:
    """Runs an episode in this process. Whatever the environment raises or gets wrong becomes an EnvError.

    If a task's row gives `messages` or `tools`, they replace the environment's own. `place_images` puts the task's
    images into the opening.
    """

    def __init__(
        self,
        env: Environment,
        credentials: Credentials,
        messages: list[Message] | None = None,
        tools: list[Tool] | None = None,
        place_images: Callable[[list[Message]], list[Message]] | None = None,
    ) -> None:
        self.env, self.progress = env, progress_of(env)
        self._credentials = credentials
        self._messages = messages
        self._tools = tools
        self._place_images = place_images
        self._closed = False

    async def start(self) -> Opening:
        opening = self._playable(self.env.start, await self._call(self.env.start, returns=Opening))
        messages = opening.messages if not self._messages or self._shows_row(opening) else self._messages
        opening = Opening(messages, opening.tools if self._tools is None else self._tools, opening.steps_on_cut_off)
        self.progress.opened_with = len(opening.transcript)
        return opening

    async def step(self, reply: Reply) -> Step:
        progress = self.progress
        if progress.done:
            raise EnvError("The episode is over, so it takes no further step.")
        reply.number_calls(progress.turns)
        step: Step = await self._call(self.env.step, sendable(reply), returns=Step)
        step.reward, step.done = self._reward("The turn reward", step.reward), bool(step.done)
        step = self._playable(self.env.step, step)
        for index, message in enumerate(step.messages):
            if isinstance(text := message.get("content"), str) and text.startswith('{"error"'):
                step.messages[index] = message | {"content": self._credentials.hide(text)}
        progress.turns += 1
        progress.earned += step.reward
        progress.done = step.done
        return step

    async def solve(self, seed: int) -> Reply:
        reply: Reply = await self._call(self.env.solve, random.Random(seed), returns=Reply)
        reply.number_calls(self.progress.turns)
        return sendable(reply)

    async def finish(self, transcript: list[Message], ending: Ending | None = None) -> FinalScore:
        progress = self.progress
        progress.ending = ending or self._likely_ending(transcript)
        try:
            final = self._reward("The final reward", await self._call(self.env.reward, sendable(transcript)))
        except TokengymError as error:
            error.metrics, _ = await self._metrics()
            raise
        metrics, complaints = await self._metrics()
        total = self._reward("The sum of the rewards", progress.earned + progress.unpaid + final)
        notes = {name: self._credentials.hide(text) for name, text in progress.notes.items()}
        has_final_reward = type(self.env).reward is not Environment.reward
        return FinalScore(
            total, metrics, notes | complaints, not has_final_reward and is_unscored(progress.ending, total)
        )

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            await self._call(self.env.close)
        finally:
            release_thread(self.env)

    async def _metrics(self) -> tuple[dict[str, float], dict[str, str]]:
        """Return the scores of a rubric's parts with the environment's own metrics, and notes on any that failed."""
        try:
            given = await self._call(self.env.metrics)
        except TokengymError as error:
            given = error
        metrics, complaints = checked_metrics(given, type(self.env).__name__)
        parts, more = checked_metrics(self.progress.scores, type(self.env).__name__)
        return parts | metrics, more | complaints

    async def _call(self, method: Callable[..., Any], *args: Any, returns: type = object) -> Any:
        try:
            result = call_hook(self.env, method, *args) if self.env.blocking else method(*args)
            if hasattr(result, "__await__"):
                result = await result
        except (Exception, SystemExit) as error:
            with self._credentials.hidden_in_errors():
                if isinstance(error, TokengymError):
                    raise
                raise EnvError(f"{self._name(method)} raised {type(error).__name__}: {error}") from error
        if not isinstance(result, returns):
            raise EnvError(f"{self._name(method)} must return {returns.__name__}, not {type(result).__name__}.")
        return result

    def _playable(self, method: Callable[..., Any], answer: A) -> A:
        """Check an opening's or a step's text and images, so that an episode is the same in process and served."""
        try:
            if self._place_images and isinstance(answer, Opening):
                answer = replace(answer, messages=self._place_images(answer.messages))
            for message in answer.messages:
                if type(message.get("content")) is not str:
                    answer = replace(answer, messages=list(map(with_checked_images, answer.messages)))
                    break
            answer = sendable(answer)
            for message in answer.messages:
                check_media(message)
        except (AttributeError, TypeError, RecursionError, msgspec.ValidationError) as error:
            raise EnvError(f"What {self._name(method)} gave cannot be sent as messages: {error}.") from None
        except ValueError as error:
            kind = UsageError if isinstance(answer, Opening) else EnvError
            raise kind(f"What {self._name(method)} gave cannot be played: {error}") from None
        return answer

    def _shows_row(self, opening: Opening) -> bool:
        """Tell whether the environment has already built its opening from the messages in the row's `input`."""
        task = self.env.task
        if not isinstance(task, dict) or task.get("responses_create_params"):
            return False
        shown = "".join(text_of(message.get("content")) for message in opening.messages)
        asked = [text_of(message["content"]) for message in self._messages or () if message["role"] == "user"]
        has_images = set(images_in(self._messages or [])) <= set(images_in(opening.messages))
        return bool(asked) and has_images and all(text in shown for text in asked)

    def _name(self, method: Callable[..., Any]) -> str:
        return f"{type(self.env).__name__}.{method.__name__}"

    def _reward(self, what: str, value: Any) -> float:
        if type(value) is float and -MAX_REWARD <= value <= MAX_REWARD:  # spares every turn the message
            return value
        return checked_reward(value, f"{what} of {type(self.env).__name__}")

    def _likely_ending(self, transcript: list[Message]) -> Ending:
        """Work out the ending for a caller that gives none. A last reply that got no step must have been cut off."""
        turns = self.progress.turns
        if self.progress.done:
            return Ending("done", turns)
        if transcript and transcript[-1].get("role") == "assistant":
            return Ending("length", turns + 1)
        return Ending("max_steps", turns)
