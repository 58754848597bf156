"""Makes command-line flags from a struct of options, so that an option is declared only there.

A flag gets its name and type from the field, and its help from the field's docstring. A flag that is not given is left
out of what the command receives, so the struct's own default and checks apply. The flags that several commands share
are here too.
"""

import ast
import functools
import inspect
import itertools
import json
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any, TypeAlias

import msgspec
import msgspec.inspect
import typer

from tokengym.errors import UsageError

Command = Callable[..., None]
EnvOption: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="An option of the environment, such as hard_mode=true. Repeatable.",
    ),
]
Overwrite: TypeAlias = Annotated[bool, typer.Option("--overwrite", help="Replace --out if it exists.")]

_ON_THE_COMMAND_LINE: dict[str, dict[str, Any]] = {
    "agent": {"metavar": "MODULE:FUNCTION"},
    "score_group": {"metavar": "MODULE:FUNCTION"},
    "env_api_key": {"envvar": "TOKENGYM_TOKEN"},
    "processor_options": {"metavar": "JSON"},
    "ray": {"metavar": "ADDRESS"},
    "routed_experts": {"is_switch": False},
}
"""What a struct cannot say about a flag."""


_SIMPLE_TYPES: dict[type, type] = {
    msgspec.inspect.BoolType: bool,
    msgspec.inspect.IntType: int,
    msgspec.inspect.FloatType: float,
}


def flag(name: str, kind: Any, help: str, *, is_switch: bool = False, **settings: Any) -> inspect.Parameter:
    """Declare one flag. A `bool` also gets a `--no-` form, unless it is a switch. `settings` go to typer."""
    spellings = [f"--{name.replace('_', '-')}"] if is_switch else []
    settings.setdefault("show_default", False)
    option = typer.Option(*spellings, help=help, **settings)
    default, annotation = False if is_switch else None, Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def flags_of(options: type[msgspec.Struct], without: Collection[str] = (), **settings: Any) -> list[inspect.Parameter]:
    """Make a flag of each field of a struct, except those named in `without`."""
    docstrings, flags = _field_docstrings(options), []
    for field in msgspec.structs.fields(options):
        if field.name not in without:
            own: dict[str, Any] = {"is_switch": field.default is False}
            if field.default is not None and field.default is not False:
                own["show_default"] = str(field.default)
            own |= _ON_THE_COMMAND_LINE.get(field.name, {})
            flags.append(flag(field.name, _flag_type(field.type), docstrings.get(field.name, ""), **own | settings))
    return flags


def with_flags(
    parameter: str, flags: Sequence[inspect.Parameter], collect: Callable[[dict[str, Any]], Any] = dict
) -> Callable[[Command], Command]:
    """Add flags to a command. Its `parameter` receives the values of those that were given, by name."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            given = {each.name: value for each in flags if (value := values.pop(each.name)) is not each.default}
            command(**values, **{parameter: collect(given)})

        own = [each for name, each in inspect.signature(command).parameters.items() if name != parameter]
        parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *flags)]
        vars(wrapper)["__signature__"] = inspect.Signature(parameters)
        wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
        return wrapper

    return decorate


def _flag_type(annotation: Any) -> type:
    """Return the type that typer should read. Whatever is not a number or a bool is read as text."""
    found = msgspec.inspect.type_info(annotation)
    if isinstance(found, msgspec.inspect.UnionType):
        found = found.types[0]
    return _SIMPLE_TYPES.get(type(found), str)


def _field_docstrings(options: type) -> dict[str, str]:
    """Read the string that follows each field from the source, since Python does not keep it."""
    docstrings = {}
    for base in reversed(options.__mro__[: options.__mro__.index(msgspec.Struct)]):
        (definition,) = ast.parse(inspect.getsource(base)).body
        assert isinstance(definition, ast.ClassDef)
        for statements in itertools.pairwise(definition.body):
            match statements:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    docstrings[name] = " ".join(text.split())
    return docstrings


def split_pairs(flag: str, pairs: list[str], separator: str) -> dict[str, str]:
    """Read the values of a flag that is repeated as NAME=VALUE, or with another separator."""
    split = [pair.partition(separator) for pair in pairs]
    if not all(name.strip() and found for name, found, _ in split):
        raise UsageError(f"{flag} takes NAME{separator}VALUE.")
    return {name.strip(): value.strip() for name, _, value in split}


def env_options(pairs: list[str] | None) -> dict[str, Any]:
    """Read the values of --env-option."""
    return {name: _option_value(text) for name, text in split_pairs("--env-option", pairs or [], "=").items()}


def _option_value(text: str) -> Any:
    """Read a list, an object or null as JSON. Anything else stays text, which the option's own type then reads."""
    try:
        return json.loads(text) if text.startswith(("[", "{")) or text == "null" else text
    except ValueError:
        return text
