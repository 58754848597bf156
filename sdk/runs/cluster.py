"""Runs workers on a Ray cluster. Ray restarts one that dies. They are kept between calls until a module is reloaded."""

import asyncio
import math
from concurrent.futures import Future
from functools import lru_cache
from typing import Any

from tokengym.errors import TokengymError, UsageError
from tokengym.sdk.http.retrying import Backoff
from tokengym.sdk.options import RolloutOptions
from tokengym.sdk.runs.host import JobRunner, WorkerLost
from tokengym.sdk.runs.user_code import code_version

_EPISODES_PER_WORKER = 256
_RESTART_SECONDS = 300


@lru_cache(maxsize=1)
def _kept_workers(job: str, version: int) -> list["_RayWorker"]:
    """Hold the handles that keep workers alive. They are keyed by Ray job, since they die with their connection."""
    return []


class _RayWorker:
    """A `Remote` that is a Ray actor."""

    replays = 3
    """This is more than for a local worker, since a restarted actor may land on the dying node again."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        import ray

        def settle(answer: Future[Any]) -> None:
            if (error := answer.exception()) is None:
                result.set_result(answer.result())
            elif isinstance(error, ray.exceptions.RayActorError):
                result.set_exception(WorkerLost(str(error)))
            else:
                cause = getattr(error, "cause", None)
                result.set_exception(cause if isinstance(cause, TokengymError) else TokengymError(f"On Ray: {error}"))

        result: Future[Any] = Future()
        result.set_running_or_notify_cancel()  # only `end` stops what a worker has begun
        getattr(self._actor, method).remote(*arguments).future().add_done_callback(settle)
        return result

    async def recover(self) -> None:
        """Wait until the actor answers again. Ray's own retries would run out before it learns that a node is gone."""
        backoff = Backoff(1.0, 1.0, retries=_RESTART_SECONDS)
        while True:
            try:
                await asyncio.wrap_future(self.call("__ray_ready__"))
                return
            except WorkerLost as lost:
                if not await backoff.wait():
                    raise TokengymError(f"A Ray worker does not come back: {lost}") from None

    def kill(self) -> None:
        import ray

        ray.kill(self._actor, no_restart=False)


def ray_workers(options: RolloutOptions, task_count: int | None) -> list[_RayWorker]:
    """Join the cluster, and return workers for a rollout. Those of earlier rollouts are used again."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if not ray.is_initialized():
        try:
            ray.init(address=options.ray, logging_level="warning")
        except (ConnectionError, ValueError) as error:
            raise UsageError(
                f"Cannot join a Ray cluster at {options.ray!r}: {error} Start one with `ray start --head`."
            ) from None
    nodes = sorted(node["NodeID"] for node in ray.nodes() if node["Alive"])
    needed = min(int(ray.cluster_resources().get("CPU", 1)), math.ceil(options.concurrency / _EPISODES_PER_WORKER))
    wanted = options.ray_workers or max(len(nodes), needed)
    wanted = min(wanted, options.concurrency, task_count or wanted)
    # They reserve no core, so they start beside a trainer that holds them all, and restart on whatever node is left.
    # They reserve a little memory, because Ray places an actor that reserves nothing at random.
    worker_class: Any = ray.remote(num_cpus=0, memory=2**20, max_restarts=-1, max_concurrency=100_000)(JobRunner)
    context = ray.get_runtime_context()
    kept = _kept_workers(f"{context.get_job_id()}/{context.get_worker_id()}", code_version())
    for index in range(len(kept), wanted):
        place = NodeAffinitySchedulingStrategy(nodes[index % len(nodes)], soft=True)
        kept.append(_RayWorker(worker_class.options(scheduling_strategy=place).remote()))
    return kept[:wanted]
