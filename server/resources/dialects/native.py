"""Serves our own protocol, which `sdk.rollout()` speaks, and the health routes, which need no token.

A repeated request gets the same answer, and changes nothing.
"""

import asyncio
import hashlib
import secrets

import msgspec
from msgspec.json import encode

from tokengym.environments.core import wire
from tokengym.environments.core.messages import FinalScore, Reply, Step, Task, with_checked_images
from tokengym.environments.tasks import check_rows
from tokengym.server.resources.hosted import HostedSession, SessionRecord
from tokengym.server.resources.request import Route, RouteRequest
from tokengym.serving.guards import Refusal

KIND = "v1"
_OK = b'{"status":"ok"}'


async def info(request: RouteRequest) -> bytes:
    """Name this environment, the server's others, and the limits."""
    spec, settings, names = request.host.spec, request.store.settings, list(request.store.hosted)
    return encode(
        wire.Info(wire.PROTOCOL, spec.name, tuple(spec.task_fields), names, settings.tool_timeout, settings.max_body)
    )


async def make_tasks(request: RouteRequest) -> bytes:
    """Make task rows, the same for the same seed."""
    asked = request.read(wire.MakeTasks)
    return await asyncio.to_thread(lambda: encode(request.host.make_tasks(asked)))


async def check_tasks(request: RouteRequest) -> bytes:
    """Check options and task rows before any episode, and give the rows back in their clean form."""
    asked = request.read(wire.CheckTasks)
    return await asyncio.to_thread(lambda: encode(check_rows(request.host.with_options(asked.options), asked.rows)))


async def start(request: RouteRequest) -> bytes:
    """Begin a session, and give its opening messages and tools."""
    asked = request.read(wire.Start)
    session = asked.session or secrets.token_urlsafe(16)

    async def begin(episode: HostedSession) -> bytes:
        record = episode.record
        if episode.session is None:
            record.answers = {"start": msgspec.Raw(encode(wire.Started(session, await episode.start())))}
        elif "start" not in record.answers or (record.task, record.options) != (asked.task, asked.options):
            raise Refusal("conflict", "This session has already begun.")
        return bytes(record.answers["start"])

    new = SessionRecord(request.host.name, asked.task, asked.options)
    return await request.store.apply(request.key(KIND, session), begin, new)


async def step(request: RouteRequest) -> bytes:
    """Answer one whole turn of the model."""
    asked = request.read(wire.TakeStep)
    sent = encode(asked.reply)
    identity = f"{asked.turn}:{hashlib.blake2s(sent, digest_size=8).hexdigest()}"

    async def take(episode: HostedSession) -> bytes:
        session = episode.live()
        if (given := episode.record.answers.get(identity)) is not None:
            return bytes(given)
        if session.progress.done:
            raise Refusal("conflict", "The episode is over, so it takes no further step.")
        if asked.turn != session.progress.turns:
            raise Refusal("conflict", f"The session's next turn is {session.progress.turns}, not {asked.turn}.")
        answer = encode(await session.step(asked.reply))
        episode.record.answers = {identity: msgspec.Raw(answer)}
        return answer

    return await request.store.apply(request.key(KIND, asked.session), take)


async def solve(request: RouteRequest) -> bytes:
    """Give the reference player's next reply, without playing it."""
    asked = request.read(wire.Solve)

    async def ask(episode: HostedSession) -> bytes:
        return encode(await episode.live().solve(asked.seed))

    return await request.store.apply(request.key(KIND, asked.session), ask)


async def finish(request: RouteRequest) -> bytes:
    """Score the episode, whether or not it is done, and close its session."""
    asked = request.read(wire.Finish)
    if any(isinstance(message.get("content"), list) for message in asked.transcript):
        # A reward may read the transcript's images, so a client's path or address must not get that far.
        asked.transcript = await asyncio.to_thread(lambda: list(map(with_checked_images, asked.transcript)))

    async def score(episode: HostedSession) -> bytes:
        return encode(await episode.finish(asked.transcript or episode.record.transcript, asked.ending))

    return await request.store.apply(request.key(KIND, asked.session), score)


async def close_session(request: RouteRequest) -> bytes:
    """End a session unscored. It succeeds for one that has ended or never began, and keeps that from beginning."""
    return await request.end_session(request.key(KIND, request.read(wire.Close).session))


ROUTES = (
    Route("GET", "v1/info", info, None, wire.Info),
    Route("POST", "v1/tasks", make_tasks, wire.MakeTasks, list[Task]),
    Route("POST", "v1/check_tasks", check_tasks, wire.CheckTasks, list[Task]),
    Route("POST", "v1/start", start, wire.Start, wire.Started),
    Route("POST", "v1/step", step, wire.TakeStep, Step),
    Route("POST", "v1/solve", solve, wire.Solve, Reply),
    Route("POST", "v1/finish", finish, wire.Finish, FinalScore),
    Route("POST", "v1/close", close_session, wire.Close),
)


async def alive(request: RouteRequest) -> bytes:
    """Say that the process is up."""
    return _OK


async def ready(request: RouteRequest) -> bytes:
    """Say that the process is up and its store answers."""
    await request.store.check()
    return _OK


HEALTH_ROUTES = (
    *(Route("GET", path, alive) for path in ("", "healthz", "livez")),
    *(Route("GET", path, ready) for path in ("health", "readyz")),
)
