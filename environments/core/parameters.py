"""Turns a tool's signature into the JSON Schema that the model sees, and the types that check its arguments.

msgspec handles each parameter, unless its type or default needs pydantic.
"""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Annotated, Any

import msgspec

from tokengym.errors import UsageError

Schema = dict[str, Any]

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "propertyNames", "anyOf", "oneOf", "allOf", "not")
_NAME_SCHEMAS = ("properties", "patternProperties")


class Parameters:
    """Holds a function's `schema`, the `struct` that checks its arguments, and any parameters checked `by_pydantic`.

    `skip` counts the leading parameters that the model does not give, such as `self`.
    """

    def __init__(self, tool: str, function: Callable[..., Any], *, skip: int, ignore_unknown: bool) -> None:
        self._tool = tool
        self.by_pydantic: dict[str, _PydanticParameter] = {}
        parameters = list(inspect.signature(function).parameters.values())[skip:]
        fields = [self._field(parameter, hint) for parameter, hint in self._typed(function, parameters)]
        self.struct = msgspec.defstruct(tool, fields, kw_only=True, forbid_unknown_fields=not ignore_unknown)
        try:
            (root,), definitions = msgspec.json.schema_components([self.struct], ref_template="{name}")
        except TypeError as error:
            raise UsageError(f"Tool {tool!r} takes a type that JSON cannot hold: {error}") from None
        self.schema = _written_out(root, definitions)
        for name, parameter in self.by_pydantic.items():
            self.schema["properties"][name] = parameter.schema

    def _typed(
        self, function: Callable[..., Any], parameters: list[inspect.Parameter]
    ) -> Iterator[tuple[inspect.Parameter, Any]]:
        try:
            hints = typing.get_type_hints(function, include_extras=True)
        except NameError as error:
            raise UsageError(f"Cannot read the annotations of tool {self._tool!r}: {error}") from None
        for parameter in parameters:
            named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if not named or parameter.name not in hints:
                raise UsageError(
                    f"Parameter {parameter.name!r} of tool {self._tool!r} must be a named one with a type, "
                    f"such as `{parameter.name}: int`."
                )
            hint = _described(hints[parameter.name])
            yield parameter, hint | None if parameter.default is None and not _takes_none(hint) else hint

    def _field(self, parameter: inspect.Parameter, hint: Any) -> Any:
        name, default = parameter.name, () if parameter.default is parameter.empty else (parameter.default,)
        parts = [*_parts(hint, set()), *default]
        if not any(map(_is_pydantic, parts)):
            if default and isinstance(default[0], list | dict | set):  # msgspec takes no filled one as a default
                hint = Annotated[hint, msgspec.Meta(extra_json_schema={"default": msgspec.to_builtins(default[0])})]
                default = (msgspec.field(default_factory=default[0].copy),)
            return name, hint, *default
        if any(isinstance(part, msgspec.Meta) and part != msgspec.Meta(description=part.description) for part in parts):
            raise UsageError(f"Parameter {name!r} of tool {self._tool!r} mixes msgspec's limits and pydantic. Use one.")
        try:
            self.by_pydantic[name] = checked = _PydanticParameter(name, hint, *default)
        except (TypeError, RuntimeError) as error:
            raise UsageError(f"Tool {self._tool!r} takes a type that JSON cannot hold: {error}") from None
        return (name, Any) if checked.is_required else (name, Any, None)


class _PydanticParameter:
    """Describes and checks one parameter with pydantic."""

    def __init__(self, name: str, hint: Any, default: Any = ...) -> None:
        import pydantic
        from pydantic.json_schema import GenerateJsonSchema

        class WithoutTitles(GenerateJsonSchema):
            def field_title_should_be_set(self, schema: Any) -> bool:
                return False

        self._name = name
        # Under a name of ours, since pydantic reserves some, such as `schema`.
        self._model = pydantic.create_model("Parameter", value=(hint, default))
        whole = self._model.model_json_schema(ref_template="{model}", schema_generator=WithoutTitles)
        ((self._key, schema),) = whole["properties"].items()
        self.schema = _written_out(schema, whole.get("$defs", {}))
        for extra in getattr(hint, "__metadata__", ()):
            if isinstance(extra, msgspec.Meta):
                self.schema.setdefault("description", extra.description)
        self.is_required = "required" in whole

    def check(self, arguments: dict[str, Any]) -> Any:
        import pydantic

        given = {self._key: arguments[self._name]} if self._name in arguments else {}
        try:
            return vars(self._model.model_validate_json(msgspec.json.encode(given), strict=True))["value"]
        except pydantic.ValidationError as error:
            faults = [(".".join(map(str, (self._name, *fault["loc"][1:]))), fault["msg"]) for fault in error.errors()]
            raise ValueError("; ".join(f"{message} - at `$.{place}`" for place, message in faults[:5])) from None


def _described(hint: Any) -> Any:
    """Turn the text in `Annotated[int, "How many"]` into a description, as other agent libraries do."""
    texts = [extra for extra in getattr(hint, "__metadata__", ()) if isinstance(extra, str)]
    return Annotated[hint, msgspec.Meta(description=" ".join(texts))] if texts else hint


def _takes_none(hint: Any) -> bool:
    inner = hint.__origin__ if typing.get_origin(hint) is Annotated else hint
    return inner in (Any, None, type(None)) or type(None) in typing.get_args(inner)


def _parts(hint: Any, seen: set[type]) -> Iterator[Any]:
    """Yield a type and everything inside it: its arguments, its annotations, and a class's fields."""
    yield hint
    inner = list(typing.get_args(hint))
    has_fields = dataclasses.is_dataclass(hint) or typing.is_typeddict(hint) or hasattr(hint, "__struct_fields__")
    if isinstance(hint, type) and has_fields and hint not in seen:
        seen.add(hint)
        inner += typing.get_type_hints(hint, include_extras=True).values()
    for part in inner:
        yield from _parts(part, seen)


def _is_pydantic(part: Any) -> bool:
    library = type(part).__module__.partition(".")[0]
    is_path = isinstance(part, type) and issubclass(part, PurePath)  # which msgspec cannot read
    return is_path or library in ("pydantic", "annotated_types") or hasattr(part, "__get_pydantic_core_schema__")


def _written_out(schema: Any, definitions: dict[str, Schema], within: tuple[str, ...] = ()) -> Any:
    """Replace each `$ref` in a schema with its definition, since chat templates print schemas as they are."""
    if isinstance(schema, list):
        return [_written_out(item, definitions, within) for item in schema]
    if not isinstance(schema, dict):
        return schema
    written = {key: value for key, value in schema.items() if key != "$ref"}
    for key, value in written.items():
        if key in _HOLD_SCHEMAS:
            written[key] = _written_out(value, definitions, within)
        elif key in _NAME_SCHEMAS:
            written[key] = {name: _written_out(item, definitions, within) for name, item in value.items()}
    if "enum" in written and all(isinstance(choice, str) for choice in written["enum"]):
        written = {"type": "string", **written}
    if (name := schema.get("$ref")) is None:
        return written
    if name in within:
        return {"type": "object"}
    target = {key: value for key, value in definitions[name].items() if key != "title"}
    return _written_out(target, definitions, (*within, name)) | written
