"""Writes docs/reference from the docstrings and the commands. Run `make reference` after changing either."""

import importlib.util
import inspect
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import griffe
import typer

from tokengym.cli.main import app

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "reference"
NOTICE = "<!-- `make reference` writes this page from the code. Change the code, and not this page. -->"

NEVER_CONSTRUCTED = ("AsyncStream", "Stream", "Context", "Episode", "EpisodeEnv", "SampledTurn", "Seat")
"""The classes that tokengym hands to users, who do not make them."""

ONLY_DOCUMENTED_METHODS = ("AsyncStream", "Stream", "ScriptedEngine")
"""The classes whose other methods only implement a base class, such as a generator's `send`."""

PAGES = {
    "sdk.md": (
        "SDK",
        "This page describes every name in `tokengym.sdk`, which plays episodes and returns their tokens. "
        "The [guide](../guide/first-rollout.md) shows how they fit together.",
        [
            "sdk.rollout",
            "sdk.stream",
            "sdk.rescore",
            "sdk.options.SamplingOptions",
            "sdk.options.RolloutOptions",
            "sdk.options.StreamOptions",
            "sdk.Policy",
            "sdk.policy.TokenOptions",
            "sdk.policy.HostedOptions",
            "sdk.Batch",
            "sdk.Trajectory",
            "sdk.Segment",
            "sdk.Turn",
            "sdk.*",
            "sdk.report.*",
            "testing.*",
        ],
    ),
    "environments.md": (
        "Environments",
        "This page describes the names for [writing an environment](../environments.md), the "
        "[sandboxes](../sandbox.md), and the `env_options` of each built-in environment.",
        [
            "environments.Environment",
            "environments.ToolEnvironment",
            "environments.*",
            "environments.sandbox.*",
            "environments.wordle.settings.WordleOptions",
            "environments.wordle.gymnasium_env.WordleEnv",
            "environments.function_calling.environment.FunctionOptions",
            "environments.code.environment.CodeOptions",
            "environments.harbor.task.HarborOptions",
            "environments.helpdesk.environment.HelpdeskOptions",
            "environments.math.environment.MathOptions",
        ],
    ),
    "servers.md": (
        "Servers and trainers",
        "This page describes the Python names of [the resource server](../server.md), [the gateway](../gateway.md) and "
        "the adapters for [other trainers](../trainers.md).",
        [
            "server.create_app",
            "server.Settings",
            "server.gateway.*",
            "server.gateway.records.Outcome",
            "training.logprobs",
            "training.trl.*",
            "training.nemo_rl.*",
            "training.verl.*",
        ],
    ),
    "train-config.md": (
        "The trainer's config",
        "This page lists every key of the YAML file that [`tokengym train`](../training.md) reads. The keys of "
        "`Config` go at the top of the file. Where a key's type has a section here, its value is a block of that "
        "section's keys.",
        [
            f"training.grpo.config.{name}"
            for name in ("Config", "Lora", "WarmStart", "TeacherSettings", "Validation", "Part", "Wandb")
        ],
    ),
}
"""Each page's title, its opening, and its names in order. `module.*` means the rest of that module's `__all__`."""


def pages() -> dict[str, str]:
    """Return the text of each page by its file name."""
    written = {name: _python_page(*page) for name, page in PAGES.items()}
    return written | {"commands.md": _commands_page()}


def _python_page(title: str, opening: str, patterns: list[str]) -> str:
    paths = _paths(patterns)
    contents = ", ".join(f"[`{_find(path).name}`](#{path})" for path in paths)
    return _join(NOTICE, f"# {title}", opening, contents, *(part for path in paths for part in _describe(path)))


def _paths(patterns: list[str]) -> list[str]:
    return list(dict.fromkeys(path for pattern in patterns for path in _expand(f"tokengym.{pattern}")))


def _expand(pattern: str) -> list[str]:
    module, _, name = pattern.rpartition(".")
    return [f"{module}.{each}" for each in (_module(module).exports if name == "*" else [name])]


@cache
def _module(name: str) -> griffe.Module:
    """Parse a module. It is not imported, since it may need an extra, and Python keeps no docstring of a field."""
    path = Path(importlib.util.find_spec(name).origin)
    return griffe.visit(name, path, path.read_text())


def _find(path: str) -> griffe.Object:
    """Return the definition of a name, following its imports."""
    module, _, name = path.rpartition(".")
    member = _module(module).members[name]
    return _find(member.target_path) if member.is_alias else member


@cache
def _links() -> dict[str, str]:
    """Return a link to the section of each definition that has one."""
    return {
        _find(path).path: f"[`{_find(path).name}`]({page}#{path})"
        for page, (_, _, patterns) in PAGES.items()
        for path in _paths(patterns)
    }


def _describe(path: str) -> Iterator[str]:
    """Yield the paragraphs about one public name."""
    definition = _find(path)
    yield f'<a id="{path}"></a>\n\n## {definition.name}'
    if definition.is_class:
        yield from _describe_class(path, definition)
    else:
        yield _signature(path, definition) if definition.is_function else _code(f"{path} = {definition.value}")
        yield from _docstring(definition)


def _describe_class(path: str, definition: griffe.Class) -> Iterator[str]:
    members = _members(definition)
    constructor = None if definition.name in NEVER_CONSTRUCTED else members.get("__init__")
    yield _signature(path, constructor) if constructor else _code(f"class {path}")
    yield from _docstring(definition)
    if constructor:
        yield from _docstring(constructor)
    for base in _bases(definition):
        if base.path in _links():
            yield f"It extends {_links()[base.path]}."

    public = [member for name, member in members.items() if not name.startswith("_") and not member.is_alias]
    module, _, name = path.rpartition(".")
    if name not in (_module(module).exports or ()):  # a class of options, whose methods are not for users
        public = [member for member in public if member.is_attribute and "property" not in member.labels]
    yield "\n".join(_field(member) for member in public if member.is_attribute and _is_declared(member))
    if definition.name in ONLY_DOCUMENTED_METHODS:
        public = [member for member in public if member.has_docstring]
    for method in (member for member in public if member.is_function):
        yield f'<a id="{path}.{method.name}"></a>\n\n### {definition.name}.{method.name}'
        yield _signature(method.name, method)
        yield from _docstring(method)


def _bases(definition: griffe.Class) -> list[griffe.Class]:
    return [_find(base.canonical_path) for base in definition.bases if base.canonical_path.startswith("tokengym.")]


def _members(definition: griffe.Class) -> dict[str, griffe.Object]:
    """Return a class's members, with those of any base that has no section of its own."""
    members = {}
    for base in _bases(definition):
        if base.path not in _links():
            members |= _members(base)
    return members | dict(definition.members)


def _is_declared(attribute: griffe.Attribute) -> bool:
    """Tell a field or a property from what `__init__` merely assigns."""
    return attribute.has_docstring or not _is_set_by_constructor(attribute)


def _is_set_by_constructor(attribute: griffe.Attribute) -> bool:
    constructor = attribute.parent.members.get("__init__")
    return constructor is not None and constructor.lineno <= attribute.lineno <= constructor.endlineno


def _field(attribute: griffe.Attribute) -> str:
    declaration = attribute.name
    if attribute.annotation:
        declaration += f": {_type(attribute.annotation)}"
    if attribute.value is not None and not _is_set_by_constructor(attribute):
        declaration += f" = {attribute.value}"
    return _item(f"`{declaration}`", attribute.docstring.value if attribute.docstring else "")


def _type(annotation: griffe.Expr | str) -> str:
    """Write a type as a reader knows it: a number with bounds, such as `Count`, is just `int`."""
    if isinstance(annotation, str):
        return annotation
    if isinstance(annotation, griffe.ExprName):
        if annotation.canonical_path.startswith("tokengym."):
            alias = getattr(_find(annotation.canonical_path), "value", None)
            if str(alias).startswith(("Annotated[", "Literal[")):
                return _type(alias)
        return annotation.name
    if str(annotation).startswith("Annotated[") and isinstance(annotation, griffe.ExprSubscript):
        return _type(annotation.slice.elements[0])
    return "".join(map(_type, annotation.iterate(flat=False)))


def _signature(name: str, function: griffe.Function) -> str:
    parts = []
    for parameter in function.parameters:
        kind = parameter.kind.name
        if kind == "keyword_only" and not any(part.startswith("*") for part in parts):
            parts.append("*")
        part = {"var_positional": "*", "var_keyword": "**"}.get(kind, "") + parameter.name
        if parameter.annotation:
            part += f": {_type(parameter.annotation)}"
        if parameter.default is not None and not kind.startswith("var_"):
            part += f" = {parameter.default}"
        if parameter.name not in ("self", "cls"):
            parts.append(part)
    start = f"{'async ' if 'async' in function.labels else ''}{name}("
    end = ")" if function.name == "__init__" else f") -> {function.returns}"
    text = start + ", ".join(parts) + end
    if len(text) > 100:
        text = start + "".join(f"\n    {part}," for part in parts) + "\n" + end
    return _code(text)


def _docstring(member: griffe.Object) -> Iterator[str]:
    for section in member.docstring.parse("google", warnings=False) if member.docstring else ():
        match section:
            case griffe.DocstringSectionText():
                yield section.value
            case griffe.DocstringSectionParameters() | griffe.DocstringSectionAttributes():
                yield "\n".join(_item(f"`{each.name}`", each.description) for each in section.value)
            case griffe.DocstringSectionRaises():
                yield "It raises:"
                yield "\n".join(_item(f"`{each.annotation}`", each.description) for each in section.value)
            case griffe.DocstringSectionReturns():
                yield "Returns: " + " ".join(each.description for each in section.value)
            case _:
                raise ValueError(f"The docstring of {member.path} has a kind of section that this script cannot write.")


def _commands_page() -> str:
    commands = typer.main.get_group(app).commands
    opening = "This page lists each command with its flags, as `tokengym COMMAND --help` does."
    parts = [NOTICE, "# Commands", opening, ", ".join(f"[`{name}`](#{name})" for name in commands)]
    for name, command in commands.items():
        context = typer.Context(command)
        usage = " ".join(["tokengym", name, *command.collect_usage_pieces(context)])
        records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
        flags = "\n".join(_item(f"`{flag}`", _plain_default(text)) for flag, text in records)
        parts += [f"## {name}", _code(usage), inspect.cleandoc(command.help), flags]
    return _join(*parts)


def _plain_default(help: str) -> str:
    """Drop the brackets that typer puts around a default that it was given as text."""
    return re.sub(r"default: \((.*?)\)(?=[];])", r"default: \1", help)


def _code(text: str) -> str:
    return f"```text\n{text}\n```"


def _item(label: str, description: str) -> str:
    description = " ".join(description.split())
    return f"- {label}: {description}" if description else f"- {label}"


def _join(*paragraphs: str) -> str:
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph) + "\n"


if __name__ == "__main__":
    for file_name, text in pages().items():
        (FOLDER / file_name).write_text(text)
