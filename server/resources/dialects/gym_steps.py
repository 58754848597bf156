"""Serves the reset-and-step protocol of NeMo Gym's `gymnasium_agent`. A step with a known ID is never played twice."""

import contextlib
import secrets
from typing import Any

import msgspec
from msgspec.json import encode

from tokengym.environments.core.environment import Environment
from tokengym.environments.core.messages import Ending, Message, Reply, Step, Task, as_text, images_in
from tokengym.environments.core.responses_api import chat_messages, unwrapped_row
from tokengym.environments.core.session import LocalSession
from tokengym.environments.core.threads import call_hook
from tokengym.server.resources.dialects.gym_output import ModelResponse, check_images_were_shown, reported, text_for_gym
from tokengym.server.resources.hosted import HostedSession, SessionRecord
from tokengym.server.resources.request import Route, RouteRequest
from tokengym.serving.guards import Refusal

_KIND = "steps"


class GymStep(msgspec.Struct):
    """The task's row, with this turn's `response`."""

    response: ModelResponse
    request_id: str | None = msgspec.field(default=None, name="_ng_step_request_id")


class GymObservation(msgspec.Struct):
    observation: str | None
    info: dict[str, Any]


class GymStepResult(GymObservation):
    reward: float
    terminated: bool
    truncated: bool = False


async def reset(request: RouteRequest) -> bytes:
    """Begin a session on a task row, and set its cookie. A row with no `input` gets the opening as an observation."""
    task = unwrapped_row(request.read(Task))
    params = task.get("responses_create_params")
    has_prompt = isinstance(params, dict) and params.get("input")

    async def begin(episode: HostedSession) -> bytes:
        opening = await episode.start()
        if params and has_prompt and images_in(opening.messages):
            check_images_were_shown(opening.messages, chat_messages(params["input"]))
        episode.record.transcript = list(opening.messages)
        episode.record.steps_on_cut_off = opening.steps_on_cut_off
        info = {"supports_explicit_close": True, "supports_step_idempotency": True}
        return encode(GymObservation(None if has_prompt else _joined(opening.messages), info))

    await close_episode(request)
    session = secrets.token_urlsafe(16)
    reply = await request.store.apply(request.key(_KIND, session), begin, SessionRecord(request.host.name, task))
    request.set_cookie(_KIND, session)
    return reply


async def step(request: RouteRequest) -> bytes:
    """Run one turn's calls. The last step's reward includes the final one."""
    asked = request.read(GymStep)
    key = request.required_cookie_key(_KIND, "reset")
    message = _one_turn(asked.response.messages())

    async def take(episode: HostedSession) -> bytes:
        if (given := episode.record.answers.get(asked.request_id or "")) is not None:
            return bytes(given)
        answer = encode(await _play(episode, message, asked.response, request.store.settings.gym_max_steps))
        if asked.request_id:
            episode.record.answers[asked.request_id] = msgspec.Raw(answer)
        return answer

    return await request.store.apply(key, take)


async def close_episode(request: RouteRequest) -> bytes:
    """End the cookie's session, if there is one."""
    if key := request.cookie_key(_KIND):
        await request.end_session(key)
    return b'{"status":"closed"}'


async def _play(
    episode: HostedSession, message: Message, response: ModelResponse, max_steps: int | None
) -> GymStepResult:
    """Give the environment one turn, and score the episode if Gym's agent will take no further step."""
    session, record = episode.live(), episode.record
    transcript, turns = record.transcript, session.progress.turns + 1
    calls = message.get("tool_calls", ())
    reply = Reply.from_message(message)
    reply.cut_off = response.is_cut_off
    if response.usage and response.usage.output_tokens is not None:
        record.sampled_tokens = (record.sampled_tokens or 0) + response.usage.output_tokens
    # As in the SDK, a reply that was cut off ends the episode. But where only turns are paid for, that could be the
    # cheapest way out, since Gym cannot rank an unscored episode last.
    has_final_reward = type(session.env).reward is not Environment.reward
    stops = reply.cut_off and has_final_reward and not record.steps_on_cut_off
    step = Step() if stops else await session.step(reply)
    transcript += [reply.to_message() if reply.errors else message, *step.messages]

    # Gym wants an output for every call, so that is where a malformed one gets its complaint.
    results = iter([text_for_gym(m) for m in step.messages if m.get("role") == "tool"])
    outputs = []
    for call in calls:
        errors = reply.errors and Reply.from_message({"tool_calls": [call]}).errors
        outputs.append(
            {"call_id": call["id"], "output": as_text({"error": errors[0]}) if errors else next(results, "")}
        )
    spoken = [m for m in step.messages if m.get("role") != "tool" and m not in reply.error_messages()]
    observation = _joined(spoken) if spoken else None
    # Gym's agent stops at its limit without asking for the final reward, so its last step must bring that along.
    truncated = not step.done and (stops or turns == max_steps)
    if step.done or truncated:
        earned = session.progress.earned
        is_length = stops or (step.done and reply.cut_off)
        ending = Ending("length" if is_length else "done" if step.done else "max_steps", turns, record.sampled_tokens)
        outcome = await episode.finish(transcript, ending)
        reward, metrics = step.reward + (outcome.reward - earned), reported(outcome)
    else:
        reward, metrics = step.reward, await _metrics_so_far(session)
    own: dict[str, Any] = getattr(session.env, "_step_info", dict)()  # of an environment that stands in for Gym's
    return GymStepResult(observation, {**metrics, **own, "tool_outputs": outputs}, reward, step.done, truncated)


async def _metrics_so_far(session: LocalSession) -> dict[str, float]:
    """Return the metrics so far, if that is quick. Gym's agent reports the last step's if it cuts an episode short."""
    if not session.env.blocking:
        with contextlib.suppress(Exception):  # they are only owed at the end
            return {name: float(value) for name, value in (await call_hook(session.env, session.env.metrics)).items()}
    return {}


def _one_turn(messages: list[Message]) -> Message:
    if len(messages) > 1 or (messages and messages[0]["role"] != "assistant"):
        raise Refusal("bad_request", "`response.output` must hold the model's latest turn alone.")
    return messages[0] if messages else {"role": "assistant", "content": ""}


def _joined(messages: list[Message]) -> str | None:
    return "\n\n".join(filter(None, map(text_for_gym, messages))) or None


ROUTES = (
    Route("POST", "reset", reset, Task, GymObservation),
    Route("POST", "step", step, GymStep, GymStepResult),
    Route("POST", "close", close_episode, dict[str, Any]),
)
