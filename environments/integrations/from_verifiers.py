"""Adapts `verifiers:ID`. This file loads its configuration and tasks, and an agent in the SDK runs its loop.

Nothing runs in a cloud runtime or is uploaded, and a model's commands run on this machine only if that is asked for.
"""

import copy
import difflib
import functools
import itertools
import pkgutil
import random
from collections.abc import AsyncIterator, Callable
from typing import Any, ClassVar, TypedDict

import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.runtimes import runtime_is_local
from verifiers.v1.utils.compile import resolve_runtime_config, validate_pairing
from verifiers.v1.utils.loaders import default_harness_id, import_taskset, load_harness, resolve_env_config

from tokengym.environments.core.environment import Environment
from tokengym.environments.core.messages import Task
from tokengym.environments.integrations.schemes import read_options
from tokengym.errors import UsageError

_OF_AN_ENDLESS_SET = 1000


class FromVerifiers(Environment):
    _scheme_agent = "verifiers"
    env: ClassVar[Any]
    rows: ClassVar[Callable[[], list[Task]]]

    @classmethod
    def tasks(cls, options: Any, split: str, rng: random.Random) -> list[Task]:
        if split != "train":
            raise UsageError(
                f"{cls.name} has no splits. Choose its rows with the option `taskset`, or pass a file. In a training "
                "config, that file is `validation.tasks`."
            )
        return rng.sample(rows := cls.rows(), len(rows))

    @classmethod
    def check_task(cls, task: Task, options: Any) -> None:
        resolve_runtime_config(next(iter(agent_config_fields(cls.env.config).values())).runtime, cls.built(task))

    @classmethod
    def built(cls, row: Task) -> Any:
        """Convert a row to verifiers' own task, as its server does."""
        kind = cls.env.taskset.task_type()
        return kind(kind.data_type().model_validate(row), cls.env.config.taskset.task)

    @classmethod
    async def set_up_run(cls, options: Any) -> AsyncIterator[None]:
        async with cls.env.serving():
            # A shared proxy keeps a client for each endpoint that it has seen. With none, an episode brings its own.
            cls.env._interception = None  # noqa: SLF001
            yield


def adapt(target: str, options: dict[str, Any]) -> type[FromVerifiers]:
    limit = read_options({"limit": options.pop("limit", 0)}, {"limit": 0})["limit"]
    if not isinstance(options.get("taskset", {}), dict):
        raise UsageError("The option `taskset` takes a JSON object of the taskset's own settings.")
    try:
        import_taskset(target)
    except ModuleNotFoundError as error:
        if near := set(difflib.get_close_matches(target, [each.name for each in pkgutil.iter_modules()], 1, 0.8)) - {
            target
        }:
            raise UsageError(f"{error} Did you mean {near.pop()!r}?") from None
        raise
    options["taskset"] = {**options.get("taskset", {}), "id": target}
    config = resolve_env_config(copy.deepcopy(options))
    if config.id == "best-of-n":
        raise UsageError("best-of-n gives one player several rewards. Use `group_size` in its place.")
    roles = agent_config_fields(config)
    config = config.model_copy(update={name: _local(target, name, role, options) for name, role in roles.items()})
    env = vf.load_environment(config)
    kind = env.taskset.task_type()
    servers = [*kind.toolsets(config.taskset.task), *env.taskset.toolsets(config.taskset)]
    for server in servers:
        _check_local(server.config.runtime, f"The toolset {type(server).__name__}")
    main = next(iter(agent_config_fields(config).values()))
    validate_pairing(load_harness(main.harness), kind, main.runtime, tools=servers)
    fields = kind.data_type().model_fields
    for name in (name for name, field in fields.items() if field.exclude):
        raise UsageError(f"A task's field {name!r} is excluded from its JSON, so it cannot be recorded or played.")

    @functools.cache
    def rows() -> list[Task]:
        tasks = itertools.islice(env.taskset, limit or (None if env.taskset.bounded else _OF_AN_ENDLESS_SET))
        return [_row(task.data) for task in tasks]

    task_type = TypedDict("Row", dict.fromkeys(["prompt", *fields], Any), total=False)  # type: ignore[misc]
    return type("Adapted", (FromVerifiers,), {"env": env, "rows": rows, "__annotations__": {"task": task_type}})


def _row(data: Any) -> Task:
    """Return a task's fields that are set. Each is kept whole, since a default inside one may tell its type."""
    row: Task = data.model_dump(mode="json", include=set(data.model_dump(exclude_defaults=True)))
    return row


def _local(target: str, name: str, role: Any, options: dict[str, Any]) -> Any:
    """Return a role that runs on this machine. By default it gets a plain chat loop, and not verifiers' cloud shell."""
    is_chosen = "runtime" in options.get(name, {})
    runtime = role.runtime if is_chosen or runtime_is_local(role.runtime) else vf.SubprocessConfig()
    _check_local(runtime, f"The agent {name!r}")
    default = default_harness_id(target)
    if default == "bash" and isinstance(runtime, vf.SubprocessConfig):
        default = "null"
    harness = role.harness or vf.AgentConfig(harness={"id": default}).harness
    if load_harness(harness).EXECUTES_CODE and isinstance(runtime, vf.SubprocessConfig) and not is_chosen:
        raise UsageError(
            f"The harness {harness.id!r} may run the model's commands. Say where, with the option "
            f'{name}={{"runtime": {{"type": "docker"}}}}, or "subprocess" to run them unconfined on this machine.'
        )
    if role.retries.max_retries or role.retries.rules:
        raise UsageError(f"The agent {name!r} retries, which would train the attempts that it drops. Set no `retries`.")
    return role.model_copy(update={"runtime": runtime, "harness": harness})


def _check_local(runtime: Any, user: str) -> None:
    if not runtime_is_local(runtime):
        raise UsageError(f"{user} asks for the cloud runtime {runtime.type!r}. Use docker, apptainer or subprocess.")
