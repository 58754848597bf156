"""Serves NeMo Gym's protocols that have a route for each tool: that of `simple_agent`, and typed sessions.

Gym's agents use whatever name the model wrote as the path, so a model could call `/seed_session` or `/verify` itself.
Therefore a live session's cookie never begins another session, `/verify` ends the episode and repeats only what it was
sent, and a model that reached either route earns nothing.

These routes bring one call at a time and no text, while an environment expects whole turns. So `/verify` may play the
turns again on a copy, but only of an environment that is deterministic and declares its state.
"""

import contextlib
import hashlib
import secrets
from collections.abc import AsyncIterator, Iterable
from typing import Any

import msgspec
from msgspec.json import encode

from tokengym.environments.core.messages import FinalScore, Message, Reply, Step, Task, ToolCall, text_of
from tokengym.environments.core.responses_api import opening_overrides, unwrapped_row
from tokengym.environments.core.session import LocalSession
from tokengym.errors import UsageError
from tokengym.server.resources.dialects.gym_output import ModelResponse, check_images_were_shown, reported, text_for_gym
from tokengym.server.resources.hosted import HostedSession, SessionRecord
from tokengym.server.resources.request import Route, RouteRequest
from tokengym.serving.guards import Refusal, decode

KIND = "tools"
_OUTAGE = "The environment is out of service."
_OVER = b'{"error": "The episode is over."}'


class TypedSession(msgspec.Struct):
    resources_session_id: str
    episode_id: Any = None

    def cookie(self) -> str:
        named = encode([self.resources_session_id, self.episode_id], order="sorted")
        return hashlib.blake2s(named, digest_size=16).hexdigest()

    def receipt(self) -> bytes:
        return encode({"resources_session_id": self.resources_session_id})


class TypedSeed(TypedSession):
    task_data: dict[str, Any] = {}


class GymVerify(msgspec.Struct):
    """The task's row, with the whole episode's `response`."""

    responses_create_params: dict[str, Any]
    response: ModelResponse


async def is_tool_call(request: RouteRequest) -> bool:
    """Say whether a POST to a route is really a model's call: to a tool of that name, or to our own protocol."""
    key = request.cookie_key(KIND)
    if not key or (request.route == "verify" and b'"responses_create_params"' in request.body):
        return False
    record = await request.store.peek(key)
    return bool(record and not record.ended and (request.route in record.tools or request.route.startswith("v1/")))


async def seed_session(request: RouteRequest) -> bytes:
    """Begin a session on a task row, or a typed session under the caller's ID, and set its cookie."""
    row = request.read(dict[str, Any])
    typed = request.read(TypedSeed) if "resources_session_id" in row else None
    session = typed.cookie() if typed else secrets.token_urlsafe(16)
    key, earlier = request.key(KIND, session), request.cookie_key(KIND)
    if earlier and earlier != key and (record := await request.store.peek(earlier)) and not record.ended:
        raise Refusal("conflict", "This cookie's episode is under way, and cannot be started again.")

    async def begin(episode: HostedSession) -> bytes:
        if episode.session is None:
            opening = await episode.start()
            episode.record.transcript = list(opening.messages)
            episode.record.tools = [tool.get("function", tool)["name"] for tool in opening.tools]
        return typed.receipt() if typed else b"{}"

    new = SessionRecord(
        request.host.name, typed.task_data if typed else unwrapped_row(row), follows_another=bool(earlier)
    )
    reply = await request.store.apply(key, begin, new)
    request.set_cookie(KIND, session)
    return reply


async def call_tool(request: RouteRequest) -> bytes:
    """Run a tool. The reply goes to the model as it is, so a failure's cause is kept for `/verify`."""
    key = request.required_cookie_key(KIND, "seed_session")
    arguments = decode(request.body or b"{}", dict[str, Any])

    async def answer(episode: HostedSession) -> bytes:
        if episode.record.ended and not episode.record.failure:
            return _OVER
        session, call = episode.live(), ToolCall(request.route, arguments)
        if session.progress.done:
            late = await _answer_late_call(episode, call)
            return _OVER if late is None else late.encode()
        step = await session.step(Reply(calls=[call]))
        episode.record.calls.append(call)
        return "\n\n".join(map(text_for_gym, step.messages)).encode()

    try:
        return await request.store.apply(key, answer)
    except Refusal as refusal:
        raise Refusal(refusal.code, refusal.message if refusal.code == "no_session" else _OUTAGE) from refusal


async def verify(request: RouteRequest) -> bytes:
    """Score and end the episode. The reply is the request, with `reward` and the metrics at its top level."""
    asked = request.read(GymVerify)
    key = request.required_cookie_key(KIND, "seed_session")
    outputs = [text_of(message["content"]) for message in asked.response.messages() if message["role"] == "tool"]

    async def score(episode: HostedSession) -> bytes:
        record = episode.record
        may_have_cheated = record.follows_another or record.outcome is not None
        saw_control_reply = may_have_cheated and any(map(_is_control_reply, outputs))
        if saw_control_reply or (record.follows_another and _swapped(request, episode)):
            # It earns nothing, and still pays the costs that it had run up.
            earned = record.outcome.reward if record.outcome else episode.live().progress.earned
            episode.end(forfeit := FinalScore(min(earned, 0.0)))
            return _verdict(request, forfeit, "agent_command_not_allowed", "The model restarted or scored itself.")
        if record.outcome is None:
            episode.end(await _score_turns(episode, _opening(asked, record), asked.response))
        assert episode.record.outcome is not None
        if any(output.endswith(',"code":"store_down"}') for output in outputs):
            return _verdict(request, episode.record.outcome, "persistence_failed", "A call met an outage.", mask=True)
        return _verdict(request, episode.record.outcome)

    try:
        return await request.store.apply(key, score)
    except Refusal as refusal:
        if refusal.code not in ("episode_failed", "usage", "no_session"):
            raise
        kind = "session_lost" if refusal.code == "no_session" else "verifier_error"
        return _verdict(request, FinalScore(0.0), kind, refusal.message, mask=True)


async def close_session(request: RouteRequest) -> bytes:
    """End a typed session. It succeeds for one that has ended or never began, and keeps that from beginning."""
    typed = request.read(TypedSession)
    await request.end_session(request.key(KIND, typed.cookie()))
    return typed.receipt()


async def reverify_mode(request: RouteRequest) -> bytes:
    """Tell NeMo Gym that a saved rollout cannot be scored again, since a score comes from a live session."""
    return b'"unsupported"'


def _opening(asked: GymVerify, record: SessionRecord) -> list[Message]:
    try:
        messages, _ = opening_overrides({"responses_create_params": asked.responses_create_params})
    except UsageError as error:
        raise Refusal("bad_request", str(error)) from None
    check_images_were_shown(record.transcript, messages or [])
    return messages or record.transcript


def _is_control_reply(output: str) -> bool:
    """Say whether what the model got for a call came from `/verify`, or from a typed `/seed_session`."""
    return ('"responses_create_params":' in output and '"mask_sample":' in output) or output.startswith(
        '{"resources_session_id":'
    )


def _swapped(request: RouteRequest, episode: HostedSession) -> bool:
    """Say whether the row to be scored names another task than the session played."""
    spec, sent = episode.spec, unwrapped_row(request.read(dict[str, Any]))
    try:
        return spec.task_type is not None and spec.check_task(sent) != spec.check_task(episode.record.task)
    except UsageError:
        return False


def _verdict(
    request: RouteRequest, outcome: FinalScore, kind: str | None = None, reason: str | None = None, mask: bool = False
) -> bytes:
    sent = msgspec.json.decode(request.body, type=dict[str, msgspec.Raw])
    config = msgspec.json.decode(given) if (given := bytes(sent.get("instance_config", b""))).startswith(b"{") else {}
    own = {
        "responses_create_params": sent["responses_create_params"],
        "response": sent["response"],
        "reward": outcome.reward,
        "mask_sample": mask,
        "instance_config": config | {"mask_sample": mask},  # where NeMo RL looks
        "failure_kind": kind,
        "failure_reason": reason,
    }
    return encode({**sent, **reported(outcome), **own})


async def _score_turns(episode: HostedSession, opening: list[Message], response: ModelResponse) -> FinalScore:
    """Score the turns as the model took them: with its parallel calls together, and its closing text."""
    session, played = episode.live(), response.messages()
    turns = [Reply.from_message(message) for message in played if message["role"] == "assistant"]
    if turns:
        turns[-1].cut_off = response.is_cut_off
    if not episode.record.calls:
        await _play(session, turns)
    elif _can_replay(episode) and any(len(turn.calls) > 1 or turn.errors for turn in turns):
        async with _copy(episode) as copy:
            await _play(copy, turns)
            return await copy.finish(opening + played, response.ending(len(turns), copy.progress.done))
    elif turns and not turns[-1].calls:
        await _play(session, turns[-1:])
    return await session.finish(opening + played, response.ending(len(turns), session.progress.done))


async def _answer_late_call(episode: HostedSession, call: ToolCall) -> str | None:
    """Answer a call that came after the episode was over, as if it were part of the last turn.

    Gym's agent is never told that an episode is over, so it still sends the rest of that turn's calls.
    """
    if not _can_replay(episode):
        return None
    turns = [Reply(calls=[ToolCall(made.name, made.arguments)]) for made in episode.record.calls]
    turns[-1].calls.append(call)
    async with _copy(episode) as copy:
        step = await _play(copy, turns)
    results = [message for message in step.messages if message.get("role") == "tool"]
    return text_for_gym(results[1]) if len(results) > 1 else None


def _can_replay(episode: HostedSession) -> bool:
    return episode.spec.state_type is not None and episode.spec.cls.deterministic


@contextlib.asynccontextmanager
async def _copy(episode: HostedSession) -> AsyncIterator[LocalSession]:
    session = episode.spec.open(episode.record.task)
    try:
        await session.start()
        yield session
    finally:
        await session.close()


async def _play(session: LocalSession, turns: Iterable[Reply]) -> Step:
    step = Step()
    for turn in turns:
        if not session.progress.done:
            step = await session.step(turn)
    return step


ROUTES = (
    Route("POST", "seed_session", seed_session, Task),
    Route("POST", "verify", verify, GymVerify),
    Route("POST", "close_session", close_session, TypedSession),
    Route("GET", "reverify_mode", reverify_mode, None, str),
)
