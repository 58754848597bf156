"""Starts a real router on loopback. It is handed over only when every worker is ready, and never outlives us.

A router's own word is not enough: vLLM Router calls a worker that is down healthy, and SMG leaves it out of the count.
"""

import contextlib
import logging
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any

import msgspec

from tokengym.errors import EngineUnavailable, TokengymError, UsageError, require_extra
from tokengym.sdk.engines.http_engine import HttpServer
from tokengym.sdk.engines.routers import tether
from tokengym.sdk.engines.routers.config import BACKENDS, RouterConfig
from tokengym.sdk.keywords import read_options

if TYPE_CHECKING:
    import httpx  # Imported where it is used: it would add a fifth to every program's start.

_HOST = "127.0.0.1"
_POLL_SECONDS = 0.1
_PROBE_SECONDS = 5.0
_PATIENCE_SECONDS = 10.0
_LOG_LINES = 30
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_log = logging.getLogger("tokengym")


@contextlib.contextmanager
def run_router(config: RouterConfig | Mapping[str, Any], *, api_key: str | None = None) -> Iterator[str]:
    """Give the URL of a router that runs until the block ends. `api_key` is the one that the workers require."""
    if not isinstance(config, RouterConfig):
        config = read_options(RouterConfig, config)
    if config.enabled:
        with RouterProcess(config, api_key) as router:
            yield router.url
    elif len(config.workers) == 1:
        yield config.workers[0]
    else:
        raise UsageError(f"With the router not enabled, `worker_urls` must name one worker, not {len(config.workers)}.")


class RouterProcess:
    url: str

    def __init__(self, config: RouterConfig, api_key: str | None = None) -> None:
        self._config, self._backend, self._api_key = config, BACKENDS[config.backend], api_key
        self._serving = False
        self._output: IO[bytes] | None = None
        if not config.workers:
            raise UsageError("A router needs `worker_urls`.")
        if config.python is None:
            require_extra("routers", self._backend.module.partition(".")[0])
        elif shutil.which(config.python) is None:
            raise UsageError(f"The router's `python`, {config.python}, is not a program.")

    def __enter__(self) -> "RouterProcess":
        import httpx

        deadline = time.monotonic() + self._config.startup_timeout
        _free_ports(self._config.port)
        with contextlib.ExitStack() as stack, httpx.Client(timeout=_PROBE_SECONDS, trust_env=False) as client:
            self._wait_until(lambda: self._unready_workers(client), deadline)
            port, metrics_port = _free_ports(self._config.port)
            self.url = f"http://{_HOST}:{port}"
            self._output = stack.enter_context(tempfile.TemporaryFile("a+b"))
            self._process = subprocess.Popen(
                [sys.executable, "-I", tether.__file__],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # or a terminal's Ctrl-C would reach it before our episodes have ended
            )
            stack.callback(self._stop)
            assert self._process.stdin is not None
            self._process.stdin.write(msgspec.json.encode(self._command(port, metrics_port)) + b"\n")
            self._process.stdin.flush()
            self._wait_until(lambda: self._unready_router(client), deadline)
            self._serving = True
            threading.Thread(target=self._watch, name="tokengym-router", daemon=True).start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._cleanup:
            if self._process.poll() is not None and isinstance(error, TokengymError | None):
                raise self._death() from error

    def wait(self) -> None:
        """Until the router ends."""
        self._process.wait()

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def _command(self, port: int, metrics_port: int) -> list[str]:
        values = {
            "--host": _HOST,
            "--port": port,
            "--prometheus-host": _HOST,
            "--prometheus-port": metrics_port,
            "--policy": self._backend.policies[self._config.policy],
            "--worker-startup-check-interval": 1,
        }
        if self._api_key and self._backend.reads_model_list:
            values["--api-key"] = self._api_key
        return [
            *(self._config.python or sys.executable, "-P", "-m", self._backend.module),
            *(str(part) for pair in values.items() for part in pair),
            # The sampler retries, with back-off. A router's tries would multiply those, and a few failed
            # requests would open its breaker and fail every other episode.
            *("--disable-retries", "--disable-circuit-breaker"),
            *self._backend.flags,
            *map(str, self._config.extra_args),
            *("--worker-urls", *self._config.workers),
        ]

    def _wait_until(self, find_problem: Callable[[], str | None], deadline: float) -> None:
        speak_at = time.monotonic() + _PATIENCE_SECONDS
        while problem := find_problem():
            if time.monotonic() > deadline:
                waited = f"{self._backend.title} was not ready in {self._config.startup_timeout:g} s"
                raise EngineUnavailable(f"{waited} (`startup_timeout`): {problem}{self._log_tail()}")
            if time.monotonic() > speak_at:
                _log.warning("Still waiting: %s", problem)
                speak_at = time.monotonic() + 6 * _PATIENCE_SECONDS
            time.sleep(_POLL_SECONDS)

    def _unready_workers(self, client: "httpx.Client") -> str | None:
        import httpx

        problems = []
        for url in self._config.workers:
            worker = HttpServer(url, api_key=self._api_key)
            try:
                health = client.get(f"{url}/health", headers=worker.headers)
                models = client.get(f"{url}/v1/models", headers=worker.headers)
            except httpx.TransportError:
                problems.append(f"{worker} does not answer.")
                continue
            if not health.is_success:
                problems.append(f"{worker} answers /health with {health.status_code}.")
            elif models.is_server_error or _field(models, "data") == []:
                problems.append(f"{worker} serves no model yet.")  # a Dynamo frontend is healthy with no workers
        return " ".join(problems) or None

    def _unready_router(self, client: "httpx.Client") -> str | None:
        import httpx

        if self._process.poll() is not None:
            raise self._death()
        try:
            healthy = _field(client.get(f"{self.url}/readiness"), "healthy_workers") or 0
        except httpx.TransportError:
            return "the router does not answer."
        expected = len(self._config.workers)
        return None if healthy >= expected else f"the router has {healthy} of {expected} workers."

    def _watch(self) -> None:
        self._process.wait()
        if self._serving:
            _log.error("%s exited with code %s.", self._backend.title, self._process.returncode)

    def _death(self) -> EngineUnavailable:
        return EngineUnavailable(f"{self._backend.title} exited with code {self.exit_code}.{self._log_tail()}")

    def _log_tail(self) -> str:
        if self._output is None:
            return ""
        self._output.seek(max(0, self._output.seek(0, 2) - 8000))
        text = _COLOUR.sub("", self._output.read().decode(errors="replace"))
        if self._api_key:
            text = text.replace(self._api_key, "***")
        return " Its log ends:\n" + "\n".join(text.splitlines()[-_LOG_LINES:])

    def _stop(self) -> None:
        was_serving, self._serving = self._serving, False
        was_running = self._process.poll() is None
        self._process.communicate(b"stop")
        if was_running and was_serving and self.exit_code:
            _log.warning("%s", self._death())


def _free_ports(wanted: int) -> tuple[int, int]:
    """Find a port for traffic and one for metrics. They are held together so that they differ."""
    try:
        with socket.create_server((_HOST, wanted)) as main, socket.create_server((_HOST, 0)) as metrics:
            return main.getsockname()[1], metrics.getsockname()[1]
    except OSError as error:
        raise UsageError(f"The router cannot listen on port {wanted}: {error.strerror}.") from None


def _field(response: "httpx.Response", name: str) -> Any:
    try:
        return msgspec.json.decode(response.content, type=dict).get(name)
    except msgspec.MsgspecError:
        return None
