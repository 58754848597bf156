"""The router block, and what each router calls things. A block that exists can be started as it stands."""

from collections.abc import Mapping
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from tokengym.errors import UsageError, unknown_name
from tokengym.sdk.http.client import base_url


class Backend(NamedTuple):
    title: str
    module: str
    policies: Mapping[str, str]
    """From our name for a policy to the router's."""
    affinity_header: str
    flags: tuple[str, ...] = ()
    reads_model_list: bool = False
    """If so, it needs the workers' key; otherwise it only passes each request's on."""


def _named_alike(*names: str) -> dict[str, str]:
    return {name: name for name in ("random", "round_robin", "cache_aware", "power_of_two", *names)}


BACKENDS = {
    "vllm_router": Backend(
        "vLLM Router",
        "vllm_router.launch_router",
        _named_alike("consistent_hash", "sticky_least_loaded", "kv_aware"),
        "X-Session-ID",
    ),
    "smg": Backend(
        "SMG",
        "smg.launch_router",
        _named_alike("passthrough", "least_load", "manual", "prefix_hash") | {"consistent_hash": "consistent_hashing"},
        "X-SMG-Routing-Key",
        ("--disable-tokenizer-autoload",),
        reads_model_list=True,
    ),
}

_OWN_FLAGS = ("--host", "--port", "--policy", "--worker-urls")


class RouterConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings of a router, which spreads episodes over several servers. `run_router` starts one."""

    enabled: bool = True
    """When false, no router starts, and traffic goes to the only worker."""
    backend: str = "vllm_router"
    """Which router to run: `vllm_router` or `smg`."""
    policy: str = "consistent_hash"
    """How the router picks a worker. `consistent_hash` keeps an episode on one worker, as do vLLM Router's
    `sticky_least_loaded` and SMG's `manual`. Both routers also have `random`, `round_robin`, `cache_aware` and
    `power_of_two`. vLLM Router adds `kv_aware`, and SMG `least_load`, `prefix_hash` and `passthrough`."""
    worker_urls: list[str] = []
    """The addresses of the workers, which are vLLM servers or Dynamo frontends."""
    port: int = 0
    """The port that the router listens on. 0 picks a free one."""
    startup_timeout: Annotated[float, Meta(gt=0)] = 600.0
    """The most seconds to wait for every worker, and then the router, to be ready."""
    python: str | None = None
    """The Python interpreter that has the router installed. By default it is this one."""
    extra_args: list[str] = []
    """More flags for the router."""

    def __post_init__(self) -> None:
        if not isinstance(self.backend, str) or self.backend not in BACKENDS:
            raise unknown_name("router backend", self.backend, BACKENDS)
        if not isinstance(self.policy, str) or self.policy not in BACKENDS[self.backend].policies:
            raise unknown_name(f"{self.backend} policy", self.policy, BACKENDS[self.backend].policies)
        if isinstance(self.worker_urls, str) or isinstance(self.extra_args, str):
            raise UsageError("`worker_urls` and `extra_args` are lists, even of one.")
        if len(set(self.workers)) != len(self.worker_urls):
            raise UsageError("`worker_urls` names a worker twice.")
        if not (isinstance(self.port, int) and 0 <= self.port < 65536):
            raise UsageError(f"The router's port must be from 0 to 65535, not {self.port}.")
        if not self.startup_timeout > 0:
            raise UsageError(f"`startup_timeout` must be above 0, not {self.startup_timeout}.")
        for argument in self.extra_args:
            if (flag := str(argument).partition("=")[0]) in _OWN_FLAGS:
                raise UsageError(f"`extra_args` may not hold {flag}, which tokengym sets.")

    @property
    def workers(self) -> list[str]:
        """The URLs as a router wants them, without `/v1`."""
        return [base_url(url) for url in self.worker_urls]
