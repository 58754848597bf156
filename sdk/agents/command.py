"""An agent that is another program. It gets the episode's endpoint, and its process group ends with the episode."""

import asyncio
import os
import re
import shlex
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from signal import Signals
from typing import Unpack

from msgspec.structs import asdict, replace
from yarl import URL

from tokengym.environments.core.credentials import Credentials
from tokengym.environments.core.messages import images_in, text_of
from tokengym.environments.core.task_images import images_anywhere
from tokengym.environments.sandbox import Bubblewrap, Container, Limits, Ran, Sandbox
from tokengym.environments.sandbox.base import WORKSPACE_MB
from tokengym.environments.sandbox.container import expecting
from tokengym.environments.sandbox.disk import DiskFull
from tokengym.environments.sandbox.installed import with_installation, with_installation_in_image
from tokengym.environments.sandbox.process import Process
from tokengym.environments.sandbox.shell import checked_workspace_mb, existing
from tokengym.errors import EnvError, LimitReached, SetupError, TokengymError, Unsupported, UsageError
from tokengym.sdk.agents.episode import Episode, driver_of, tree_of
from tokengym.sdk.chat_api.endpoint import Endpoint, ServedSeat
from tokengym.sdk.chat_api.errors import MAYBE_CACHED, warn_once
from tokengym.sdk.keywords import read_options
from tokengym.sdk.options import SamplingKeywords, SamplingOptions

_PLACEHOLDER = re.compile(r"\{(prompt|openai_url|anthropic_url|mcp_url|key|max_context)\}")
_NO_KNOWN_LIMIT = 1_000_000
_SECONDS_TO_GIVE_UP = 5.0
"""How long a program may at least go on after it was refused a turn for good. Some retry for minutes."""
_SENT_SIGNALS = "SIGHUP", "SIGINT", "SIGQUIT", "SIGKILL", "SIGTERM", "SIGUSR1", "SIGUSR2"
"""Another process sends these. The others, such as SIGSEGV, come of a program's own fault."""
_SEES_LITTLE = "It ran in a sandbox, where it has only its own installation, its `mounts` and its `env`."
_NOT_THE_LAST = (
    "The program's last request was taken for a side request, such as one for a title, so an earlier reply is its "
    "final one. If that is wrong, begin its requests with the same system message."
)


class Command:
    """Runs `argv` once for each episode, with the endpoint's variables.

    A string is split as a shell would split it, and may begin with `NAME=value`. No shell runs it.
    In `argv` and `env`, `{prompt}` is the task's prompt, and `{openai_url}`, `{anthropic_url}`, `{mcp_url}` and `{key}`
    are the endpoint's. `{max_context}` is the model's. If nothing holds `{prompt}`, the prompt comes on standard input.

    The model's commands can kill a sandboxed program, or take it to a limit. Its episode is then scored as it stands,
    as one that reaches `max_steps` is. A crash, an outage and a slow engine make it an error.

    Args:
        timeout: Seconds after which the program is ended. They are counted as a sandbox's `Limits.seconds` are.
        sandbox: The program runs in the environment's sandbox, or else in an empty one. With False it runs on this
            machine, where the model's commands can read your files and environment variables.
        mounts: What it may read in a sandbox, beside its own installation.
        memory_mb: Its limit in a sandbox, with all that it starts. A container has one limit of its own for everything.
        workspace_mb: The size limit of the empty sandbox. An environment's sandbox has its own.
        **sampling: Values that replace those of its requests.
    """

    def __init__(
        self,
        argv: str | Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        timeout: float = 1800.0,
        sandbox: bool = True,
        mounts: Sequence[str | os.PathLike[str]] = (),
        memory_mb: int = 4096,
        workspace_mb: int = WORKSPACE_MB,
        **sampling: Unpack[SamplingKeywords],
    ) -> None:
        try:
            self._argv = shlex.split(argv) if isinstance(argv, str) else [os.fspath(word) for word in argv]
        except (TypeError, ValueError) as error:
            raise UsageError(f"A command is a line or a list of words, unlike {argv!r:.80}: {error}.") from None
        self._env = {name: str(value) for name, value in (env or {}).items()}
        while self._argv and (setting := re.fullmatch(r"(\w+)=(.*)", self._argv[0], re.S)):
            self._env[setting[1]] = setting[2]
            del self._argv[0]
        if not self._argv:
            raise UsageError("The command names no program.")
        self._is_confined, self._mounts = sandbox is not False, list(mounts)
        self._limits = Limits(seconds=timeout, memory_mb=memory_mb, processes=1024, output_bytes=4000)
        self._workspace_mb = checked_workspace_mb(workspace_mb)
        self._sampling = read_options(SamplingOptions, sampling)
        # A record names its agent, and a run resumes only with the same. The words themselves may hold a secret.
        self.__name__ = f"{os.path.basename(self._argv[0])}-{zlib.crc32(repr(self._argv[1:]).encode()):08x}"

    async def __call__(self, episode: Episode) -> None:
        await self.run(episode)

    async def run(self, episode: Episode) -> str:
        """Play the episode, and give the model's final text, for an agent of your own to score."""
        mounts = existing([*self._mounts, *with_installation_in_image(self._argv)[1]]) if self._is_confined else []
        with expecting(mounts):  # the environment may start a container now
            prompt = await _prompt_of(episode)
        async with ServedSeat(tree_of(episode), driver_of(episode), self._sampling) as seat:
            running = asyncio.ensure_future(self._launch(episode, seat.endpoint, prompt))
            try:
                await _unless_out_of_turns(seat, running)
                was_waiting = seat.session.is_busy
            finally:
                running.cancel()
                await asyncio.wait([running])
        ran = running.result()
        if ran.status or seat.final is None:
            failure = self._failure(ran, seat)
            if seat.final and self._is_the_models_doing(ran, seat, was_waiting):
                # An error would never cost the model anything. After a limit, it cannot escape costs by stopping early.
                seat.tree.add_score(None, {}, {"program": failure})
                raise LimitReached(str(failure), "max_steps")
            raise (None if ran.stopped else seat.cause_of_failure()) or failure
        has_later_reply = any(turn.delivered > seat.final.delivered for turn in seat.session.turns)
        if has_later_reply and not seat.final.node.query.tools:
            warn_once(_NOT_THE_LAST)
        await seat.submit_final()
        return seat.final.node.reply.content

    async def _launch(self, episode: Episode, api: Endpoint, prompt: str) -> Ran:
        values = asdict(api) | {"prompt": prompt.replace("\0", "")}
        values["max_context"] = str(tree_of(episode).settings.max_context or _NO_KNOWN_LIMIT)
        has_prompt = any("{prompt}" in word for word in (*self._argv, *self._env.values()))
        stdin = b"" if has_prompt else prompt.encode(errors="replace")
        env = api.env | {name: _filled(value, values) for name, value in self._env.items()}
        if not self._is_confined:
            direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
            env = {**os.environ, "no_proxy": direct, "NO_PROXY": direct, **env}
            try:
                process = Process([_filled(word, values) for word in self._argv], self._limits, stdin=stdin, env=env)
            except OSError as error:
                raise UsageError(f"Cannot run {self._argv[0]!r}: {error.strerror}.") from None
            return await process.wait()
        own = _sandbox_of(episode)
        sandbox = own or await _empty_sandbox(self._workspace_mb)
        words, needed = with_installation(self._argv)
        run, limits = sandbox.run, self._limits
        if isinstance(sandbox, Container):
            words, needed = with_installation_in_image(self._argv)
            # A task's tests may need a server that the program has started.
            run, limits = partial(sandbox.run, keep_processes=True), replace(limits, file_mb=sandbox.limits.file_mb)
        try:
            return await run(
                [_filled(word, values) for word in words],
                stdin=stdin,
                env=env,
                limits=limits,
                mounts=[*self._mounts, *needed],
                ports=[URL(api.openai_url).port or 80],
            )
        finally:
            if not own:
                await sandbox.close()

    def _is_the_models_doing(self, ran: Ran, seat: ServedSeat, was_waiting: bool) -> bool:
        """Tell whether the model's commands can have ended the program. `was_waiting` says that a request was open."""
        if not self._is_confined or seat.tree.outages:
            return False
        if ran.stopped == "time":
            waited = sum(turn.node.engine_seconds for turn in seat.session.turns)
            may_have_retried = seat.refusal and not seat.tree.limit
            return not (was_waiting or may_have_retried or waited > self._limits.seconds / 2)
        return bool(ran.stopped) or ran.status - 128 in [Signals[name].value for name in _SENT_SIGNALS]

    def _failure(self, ran: Ran, seat: ServedSeat) -> TokengymError:
        what = f"exited with status {ran.status}" if ran.status else "exited with no reply from the model"
        if ran.stopped:
            limit = {"time": f"{self._limits.seconds:g} s (`timeout`)", "memory": "memory (`memory_mb`)"}
            what = f"was stopped at its limit of {limit.get(ran.stopped, ran.stopped)}"
        refusal = f" The endpoint's last refusal was: {seat.refusal}" if seat.refusal else ""
        output = ran.text.strip().replace(seat.key, "KEY")
        advice = f" {_SEES_LITTLE}" if self._is_confined and not seat.session.turns and ran.status else ""
        if not (ran.status or ran.stopped or seat.refusal or seat.tree.calls):
            advice = f" {MAYBE_CACHED}"
        said = f"{self._argv[0]} {what}.{refusal}{advice}" + (f" Its output was:\n{output}" if output else "")
        return TokengymError(Credentials({"env": self._env, "argv": self._argv}).hide(said))


async def _unless_out_of_turns(seat: ServedSeat, running: asyncio.Future[Ran]) -> None:
    limit = None
    while not (await asyncio.wait([running], timeout=_SECONDS_TO_GIVE_UP))[0]:
        if limit and limit.error.stop_reason == "max_steps":
            raise limit.error
        limit = seat.tree.limit


async def _prompt_of(episode: Episode) -> str:
    """A program takes one text, so the opening's instructions and requests are joined."""
    given = (await episode.env.start()).messages if episode.env else episode.task.get("prompt", "")
    if images_in(given) if isinstance(given, list) else not episode.env and images_anywhere(episode.task):
        raise Unsupported("The task has an image, and a command takes only text. Let a tool return the image to it.")
    if not isinstance(given, list):
        return str(given)
    return "\n\n".join(text_of(m.get("content")) for m in given if m.get("role") not in ("assistant", "tool"))


async def _empty_sandbox(workspace_mb: int) -> Sandbox:
    """Make a sandbox that is known to work. If none can run here, every episode would fail, so the run stops."""
    try:
        sandbox = Bubblewrap(workspace_mb=workspace_mb)
        await sandbox.run(["true"])
    except DiskFull:
        raise
    except EnvError as error:
        raise SetupError(
            f"{error} To let the model run commands on this machine, with your files and variables, "
            "pass `sandbox=False` or --no-sandbox."
        ) from None
    return sandbox


def _sandbox_of(episode: Episode) -> Sandbox | None:
    sandbox = getattr(getattr((driver := driver_of(episode)) and driver.session, "env", None), "sandbox", None)
    return sandbox if isinstance(sandbox, Sandbox) else None


def _filled(word: str, values: Mapping[str, str]) -> str:
    """In one pass, so that a prompt's own braces stay. A space keeps a prompt from being read as an option."""
    filled = _PLACEHOLDER.sub(lambda found: values[found[1]], word)
    return f" {filled}" if filled.startswith("-") and not word.startswith("-") else filled
