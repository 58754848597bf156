"""Our own protocol, which `sdk.rollout()` speaks. A repeated request gets the same answer, and changes nothing."""

import asyncio
import hashlib
import secrets

import msgspec
from msgspec.json import Decoder, encode

from tokengym.environments.core import wire
from tokengym.environments.core.messages import FinalScore, Reply, Step, Task, with_checked_images
from tokengym.environments.tasks import check_rows
from tokengym.server.resources.episode import HostedSession, Record, close
from tokengym.server.resources.request import Request, Route
from tokengym.serving.guards import Refusal, decode

KIND = "v1"
_MAKE_TASKS, _CHECK_TASKS = Decoder(wire.MakeTasks), Decoder(wire.CheckTasks)
_START, _STEP, _SOLVE = Decoder(wire.Start), Decoder(wire.TakeStep), Decoder(wire.Solve)
_FINISH, _CLOSE = Decoder(wire.Finish), Decoder(wire.Close)


async def info(request: Request) -> bytes:
    """Name this environment, the server's others, and the limits."""
    spec, settings, names = request.host.spec, request.store.settings, list(request.store.hosted)
    return encode(
        wire.Info(wire.PROTOCOL, spec.name, tuple(spec.task_fields), names, settings.tool_timeout, settings.max_body)
    )


async def make_tasks(request: Request) -> bytes:
    """Make task rows, the same for the same seed."""
    asked = decode(request.body, _MAKE_TASKS)
    return await asyncio.to_thread(lambda: encode(request.host.make_tasks(asked)))


async def check_tasks(request: Request) -> bytes:
    """Check options and task rows before any episode, and give the rows back in their clean form."""
    asked = decode(request.body, _CHECK_TASKS)
    return await asyncio.to_thread(lambda: encode(check_rows(request.host.with_options(asked.options), asked.rows)))


async def start(request: Request) -> bytes:
    """Begin a session, and give its opening messages and tools."""
    asked = decode(request.body, _START)
    session = asked.session or secrets.token_urlsafe(16)

    async def begin(episode: HostedSession) -> bytes:
        record = episode.record
        if episode.session is None:
            record.answers = {"start": msgspec.Raw(encode(wire.Started(session, await episode.start())))}
        elif "start" not in record.answers or (record.task, record.options) != (asked.task, asked.options):
            raise Refusal("conflict", "This session has already begun.")
        return bytes(record.answers["start"])

    new = Record(request.host.name, asked.task, asked.options)
    return await request.store.apply(request.key(KIND, session), begin, new)


async def step(request: Request) -> bytes:
    """Answer one whole turn of the model."""
    asked = decode(request.body, _STEP)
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


async def solve(request: Request) -> bytes:
    """Give the reference player's next reply, without playing it."""
    asked = decode(request.body, _SOLVE)

    async def ask(episode: HostedSession) -> bytes:
        return encode(await episode.live().solve(asked.seed))

    return await request.store.apply(request.key(KIND, asked.session), ask)


async def finish(request: Request) -> bytes:
    """Score the episode, whether or not it is done, and close its session."""
    asked = decode(request.body, _FINISH)
    if any(isinstance(message.get("content"), list) for message in asked.transcript):
        # A reward may read the transcript's images, so a client's path or address must not get that far.
        asked.transcript = await asyncio.to_thread(lambda: list(map(with_checked_images, asked.transcript)))

    async def score(episode: HostedSession) -> bytes:
        return encode(await episode.finish(asked.transcript or episode.record.transcript, asked.ending))

    return await request.store.apply(request.key(KIND, asked.session), score)


async def close_session(request: Request) -> bytes:
    """End a session unscored. It succeeds for one that has ended or never began, and keeps that from beginning."""
    key = request.key(KIND, decode(request.body, _CLOSE).session)
    return await request.store.apply(key, close, Record(request.host.name, ended=True))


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
