"""Reads a task folder in Harbor's format, and refuses one that needs what is not supported or not allowed.

A task is somebody else's file. It gets the network, or a variable of the host's, only as the user's options say.
"""

import os
import re
import tomllib
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import msgspec
from msgspec import Struct, field

from tokengym.environments.integrations.schemes import read_variable
from tokengym.environments.sandbox.images import line_that_downloads
from tokengym.environments.tasks.text_files import read_text

_Positive: TypeAlias = Annotated[float, msgspec.Meta(gt=0)]
_Count: TypeAlias = Annotated[int, msgspec.Meta(gt=0)]
_NetworkMode: TypeAlias = Literal["public", "no-network", "allowlist"]

_CANARY = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*(?:\n|\Z))*(?:[ \t]*\n)*", re.IGNORECASE)
_HOST_VARIABLE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_DOWNLOAD = re.compile(
    r"^[^#\n]*\b(?:(?:apt|apt-get|apk|dnf|yum|pip3?|npm|conda|cargo|gem|uv)\b[^\n;&|]* (?:install|add|sync)\b|uvx|npx"
    r"|(?:curl|wget|git clone)\b.*https?://(?!localhost|127\.|0\.0\.0\.0|\$)).*",
    re.MULTILINE,
)
_UNITS = {"K": 1 / 1024, "M": 1, "G": 1024}


class HarborOptions(Struct):
    """The `env_options` of a `harbor:FOLDER` environment."""

    network: bool | None = None
    """True lets images be built with the network, and gives it to the tasks that ask. False plays every task without
    it. If you set neither, a task that needs it is refused."""
    variables: list[str] | str = []
    """The host's environment variables that tasks may read."""
    seconds: _Positive | None = None
    """The time limit of each of the model's commands. By default it is the task's `agent.timeout_sec`, or else 600."""
    containers: _Count | None = None
    """How many episodes may have a container at once on this machine. The others wait."""
    build: bool = False
    """Build a task's Dockerfile even where it names a `docker_image`."""
    skip_refused: bool = False
    """Leave out the tasks that would be refused, with a warning."""


class Healthcheck(Struct):
    command: str
    interval_sec: float = 5
    timeout_sec: _Positive = 30
    start_period_sec: float = 0
    start_interval_sec: float = 5
    retries: int = 3


class _Environment(Struct):
    docker_image: str | None = None
    build_timeout_sec: _Positive = 600
    workdir: str | None = None
    env: dict[str, str] = {}
    cpus: _Positive | None = None
    memory_mb: _Count | None = None
    storage_mb: _Count | None = None
    healthcheck: Healthcheck | None = None
    network_mode: _NetworkMode | None = None
    os: str = "linux"

    # Older tasks have these in place of the three above.
    memory: str | None = None
    storage: str | None = None
    allow_internet: bool | None = None

    # These are declared so that they can be refused.
    gpus: Any = None
    tpu: Any = None
    mcp_servers: Any = None
    skills_dir: Any = None


class _Phase(Struct):
    timeout_sec: _Positive = 600
    user: str | int | None = None
    env: dict[str, str] = {}
    network_mode: _NetworkMode | None = None


class _Verifier(_Phase):
    environment_mode: Literal["shared", "separate"] | None = None
    environment: _Environment | None = None
    collect: Any = None


class Artifact(Struct):
    source: str
    exclude: list[str] = []
    service: str | None = None


class _Config(Struct):
    """What task.toml says. Like Harbor, this ignores the keys that it does not know."""

    environment: _Environment = field(default_factory=_Environment)
    agent: _Phase = field(default_factory=_Phase)
    verifier: _Verifier = field(default_factory=_Verifier)
    solution: _Phase = field(default_factory=_Phase)
    artifacts: list[str | Artifact] = []
    steps: Any = None


class Machine(NamedTuple):
    """Describes a container."""

    image: str | Path
    """An image's name, or the folder of a Dockerfile."""
    build_seconds: float
    upload: Path | None
    """A folder whose files go into the working directory."""
    workdir: str | None
    env: dict[str, str]
    network: bool
    cpus: float | None
    memory_mb: int
    storage_mb: int
    healthcheck: Healthcheck | None


class Phase(NamedTuple):
    """Says how the model's commands, or the tests, are run."""

    seconds: float
    user: str | None
    env: dict[str, str]


class HarborTask(NamedTuple):
    folder: Path
    instruction: str
    machine: Machine
    agent: Phase
    verifier: Phase
    solution_env: dict[str, str]
    verifier_machine: Machine | None
    """Where the tests run, unless they share the model's container. They then get only the `artifacts` of its work."""
    tests_are_in_image: bool
    artifacts: list[Artifact]


def find_tasks(folder: Path) -> dict[str, Path]:
    """Return the task at `folder`, or those at any depth below it, by name."""
    if (folder / "task.toml").is_file():
        return {folder.name: folder}
    found = {}
    for parent, folders, names in os.walk(folder, followlinks=True):
        if "task.toml" in names:
            found[Path(parent).relative_to(folder).as_posix()] = Path(parent).resolve()
        folders[:] = [] if "task.toml" in names else [name for name in folders if not name.startswith(".")]
    return dict(sorted(found.items()))


def read_task(folder: Path, options: HarborOptions) -> HarborTask:
    """Raise ValueError, with the reason, for a task that cannot be played."""
    _check_files(folder)
    try:
        config = msgspec.convert(tomllib.loads(read_text(folder / "task.toml")), _Config, strict=False)
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise ValueError(f"its task.toml is not valid: {error}") from None
    agent, verifier, own = config.agent, config.verifier, config.verifier.environment
    artifacts = [Artifact(each) if isinstance(each, str) else each for each in config.artifacts]
    if config.steps or verifier.collect:
        raise ValueError(f"it has `{'steps' if config.steps else 'verifier.collect'}`, which is not supported")

    network = _has_network(folder, config.environment, agent, options)
    machine = _machine(folder / "environment", config.environment, network, options)
    network = _has_network(folder, own or config.environment, verifier, options)
    verifier_machine, tests_are_in_image = None, False
    if own or verifier.environment_mode == "separate":
        settings = own or config.environment
        tests_are_in_image = bool(own and own.docker_image) or (folder / "tests" / "Dockerfile").is_file()
        image = (own and own.docker_image) if tests_are_in_image else config.environment.docker_image
        context = folder / ("tests" if tests_are_in_image else "environment")
        verifier_machine = _machine(context, msgspec.structs.replace(settings, docker_image=image), network, options)
        for artifact in artifacts:
            path = PurePosixPath(artifact.source)
            if artifact.service not in (None, "main") or ".." in path.parts or path.root != "/" or not path.name:
                raise ValueError(f"its artifact {artifact.source!r} is not an absolute path in the model's container")
    elif network != machine.network:
        raise ValueError("its agent and its tests share a container, and only one of them may have the network")
    if not (tests_are_in_image or (folder / "tests" / "test.sh").is_file()):
        raise ValueError("it has no tests/test.sh")
    if not (instruction := _CANARY.sub("", read_text(folder / "instruction.md"))).strip():
        raise ValueError("its instruction.md is empty")
    return HarborTask(
        folder,
        instruction,
        machine,
        Phase(options.seconds or agent.timeout_sec, _user(agent), {}),
        Phase(verifier.timeout_sec, _user(verifier), filled(verifier.env, options)),
        config.solution.env,
        verifier_machine,
        tests_are_in_image,
        artifacts,
    )


def allowed_variables(options: HarborOptions) -> list[str]:
    return options.variables.replace(",", " ").split() if isinstance(options.variables, str) else options.variables


def filled(env: dict[str, str], options: HarborOptions) -> dict[str, str]:
    """Fill in each `${NAME}` and `${NAME:-default}`. A variable that the user has not allowed counts as not set."""
    values = dict(env)
    for key, value in env.items():
        if found := _HOST_VARIABLE.fullmatch(value):
            name, default = found.groups()
            if name in allowed_variables(options):
                values[key] = read_variable(name, "variables")
            elif default is not None:
                values[key] = default
            else:
                raise ValueError(f"it needs the host's variable {name!r}. To allow that, set `variables={name!r}`")
    return values


def _user(phase: _Phase) -> str | None:
    return None if phase.user is None else str(phase.user)


def _check_files(folder: Path) -> None:
    for path in folder.rglob("*"):
        place = str(path.relative_to(folder))
        if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(folder):
            raise ValueError(f"its {place!r} is a link to outside the task")
        if path.name == ".harborignore":
            raise ValueError(f"it has {place!r}, which is not supported")


def _machine(context: Path, settings: _Environment, network: bool, options: HarborOptions) -> Machine:
    if (context / "docker-compose.yaml").exists():
        raise ValueError("it has a docker-compose.yaml, and only tasks with one plain container are supported")
    for name in "gpus", "tpu", "mcp_servers", "skills_dir":
        if getattr(settings, name):
            raise ValueError(f"it has `{name}`, which is not supported")
    if settings.os.lower() != "linux":
        raise ValueError(f"it needs the system {settings.os!r}, and only Linux is supported")
    has_dockerfile = (context / "Dockerfile").is_file()
    if not (has_dockerfile or settings.docker_image):
        raise ValueError(f"it has neither {context.name}/Dockerfile nor a `docker_image`")
    image = context if has_dockerfile and options.build else settings.docker_image or context
    if image is context and not options.network and (line := line_that_downloads(context / "Dockerfile")):
        raise ValueError(f"its {context.name}/Dockerfile may download with {line!r}. Set `network=true` to allow that")
    return Machine(
        image,
        settings.build_timeout_sec,
        context if context.name == "environment" and context.is_dir() and not has_dockerfile else None,
        settings.workdir,
        filled(settings.env, options),
        network,
        settings.cpus,
        settings.memory_mb or _megabytes(settings.memory or "2G"),
        settings.storage_mb or _megabytes(settings.storage or "10G"),
        settings.healthcheck,
    )


def _megabytes(size: str) -> int:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) *([KMG])", size.strip().upper())):
        raise ValueError(f"its size {size[:40]!r} is not one such as '2G' or '512M'")
    return max(int(float(found[1]) * _UNITS[found[2]]), 1)


def _has_network(folder: Path, settings: _Environment, phase: _Phase, options: HarborOptions) -> bool:
    """Decide whether a phase has the network. Harbor gives it to a task that does not say, though few need it."""
    older = None if settings.allow_internet is None else "public" if settings.allow_internet else "no-network"
    mode = phase.network_mode or settings.network_mode or older
    if options.network is False or mode == "no-network":
        return False
    if mode == "allowlist":
        raise ValueError("it has an allowlist of hosts, which is not supported. `network=false` plays it with none")
    if options.network:
        return True
    choice = "Set `network=true` to allow that, or `network=false` to play it without"
    if mode == "public":
        raise ValueError(f"it asks for the network. {choice}")
    for script in "tests/test.sh", "solution/solve.sh":  # or every episode would fail for a reason not its own
        if (folder / script).is_file() and _DOWNLOAD.search((folder / script).read_text(errors="replace")):
            raise ValueError(f"its {script} downloads from the network. {choice}")
    return False
