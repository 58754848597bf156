"""What is released keeps working: public_surface.txt only ever gains lines.

After adding a name, an argument, a flag or a route, run `python -m tests.release.test_public_surface` to record it.
"""

import importlib
import inspect
import typing
from pathlib import Path

import typer

from scripts.reference import NEVER_CONSTRUCTED
from tokengym import errors
from tokengym.cli.main import app
from tokengym.server import Settings, create_app
from tokengym.server.gateway.app import ROUTES

RECORD = Path(__file__).with_name("public_surface.txt")
MODULES = [
    "sdk",
    "sdk.report",
    "environments",
    "environments.sandbox",
    "server",
    "server.gateway",
    "testing",
    "training.trl",
    "training.nemo_rl",
]
MADE_BY_US = {f"sdk.{name}" for name in NEVER_CONSTRUCTED}


def arguments(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            keywords = [key for kind in typing.get_args(parameter.annotation) for key in kind.__annotations__]
            yield from (f"{name}({keyword}=)" for keyword in keywords)
        elif parameter.kind is parameter.KEYWORD_ONLY:
            yield f"{name}({parameter.name}=)"
        elif parameter.name != "self":
            yield f"{name}({position}: {parameter.name})"


def members(name, value):
    yield name
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield from arguments(name, value)
    elif inspect.isclass(value) and not issubclass(value, errors.TokengymError):
        own = [vars(base) for base in value.__mro__ if base.__module__.startswith("tokengym")]
        for attribute in {key for names in own for key in names if key == "__init__" or not key.startswith("_")}:
            if attribute == "__init__" and name in MADE_BY_US:
                continue
            member = getattr(value, attribute)
            yield from members(f"{name}.{attribute}", None if inspect.isclass(member) else member)


def surface():
    for module_name in MODULES:
        module = importlib.import_module(f"tokengym.{module_name}")
        for name in module.__all__:
            yield from members(f"{module_name}.{name}", getattr(module, name))
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            yield from (f"tokengym {name} {flag}" for flag in (*option.opts, *option.secondary_opts))
            if option.envvar:
                yield f"tokengym {name} ${option.envvar}"
    yield from (f"gateway {route}" for route in ROUTES.values())
    for path, methods in create_app(Settings()).openapi()["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)


def test_nothing_released_is_gone_and_nothing_is_public_by_accident():
    recorded, present = set(RECORD.read_text().splitlines()), set(surface())
    assert recorded - present == set(), "programs written against these would break"
    assert present - recorded == set(), "these are new: record them, or make them private"


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted({*surface(), *RECORD.read_text().splitlines()})))
