"""Reads a training run's YAML file and its `key=value` overrides into a checked `Config`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import yaml

from tokengym.environments.tasks.text_files import read_text
from tokengym.errors import UsageError, unknown_name
from tokengym.sdk.options import RolloutOptions
from tokengym.sdk.policy import TokenOptions
from tokengym.training.grpo.config import SET_BY_THE_LOOP, Config


def load_config(path: Path, overrides: Iterable[str] = ()) -> Config:
    """Read and check a config. In the file, a value that begins with `./` or `../` is a path from its folder."""
    settings = _parse(read_text(path), str(path))
    if not isinstance(settings, dict):
        raise UsageError(f"{path} must hold `key: value` lines, such as `env: wordle`.")
    try:
        settings = _anchor_paths(settings, path.parent)
    except RecursionError:
        raise UsageError(f"{path} has a block that refers to itself.") from None
    for override in overrides:
        _apply(settings, override)
    for field in msgspec.structs.fields(Config):
        if field.default_factory is not msgspec.NODEFAULT and settings.get(field.name) is None:
            settings.pop(field.name, None)  # `null` empties a block that must be there
    _check_keys(settings, msgspec.inspect.type_info(Config))
    try:
        return msgspec.convert(settings, Config, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"Invalid config: {str(error).replace('`$.', '`')}.") from None


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _parse(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{source} is not valid YAML: {error}") from None


def _anchor_paths(value: Any, folder: Path) -> Any:
    if isinstance(value, dict):
        return {key: _anchor_paths(item, folder) for key, item in value.items()}
    if isinstance(value, str) and value.startswith(("./", "../")):
        return os.path.abspath(folder / value)
    return value


def _apply(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise UsageError(f"An override is KEY=VALUE, such as seed=7 or validation.every=5, not {override!r}.")
    *parents, name = key.split(".")
    for parent in parents:
        if settings.get(parent) is None:
            settings[parent] = {}
        settings = settings[parent]
        if not isinstance(settings, dict):
            raise UsageError(f"Cannot set {key}: {parent} is a single value.")
    settings[name] = _parse(text, f"The value of {key}")


def _check_keys(settings: Any, declared: msgspec.inspect.Type, prefix: str = "") -> None:
    for kind in getattr(declared, "types", [declared]):
        if isinstance(kind, msgspec.inspect.LiteralType) and isinstance(settings, str) and settings not in kind.values:
            raise unknown_name(prefix.removesuffix("."), settings, map(str, kind.values))
        if isinstance(kind, msgspec.inspect.DictType) and isinstance(settings, dict):
            for key, value in settings.items():
                _check_keys(value, kind.value_type, f"{prefix}{key}.")
        if isinstance(kind, msgspec.inspect.StructType) and isinstance(settings, dict):
            fields = {field.name: field.type for field in kind.fields}
            for key, value in settings.items():
                if key not in fields and not prefix and key not in SET_BY_THE_LOOP:
                    for block, options in ("rollout", RolloutOptions), ("policy", TokenOptions):
                        if key in options.__struct_fields__:
                            raise UsageError(f"Set `{key}` under `{block}`, as `{block}.{key}`.")
                if key not in fields:
                    raise unknown_name("config key", f"{prefix}{key}", (prefix + name for name in fields))
                _check_keys(value, fields[key], f"{prefix}{key}.")
