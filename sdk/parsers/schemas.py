"""Gives a type to a value that a format writes without quotes, from the tool's JSON schema."""

from collections.abc import Iterator, Sequence
from typing import Any

from tokengym.environments.core.messages import Tool
from tokengym.sdk.parsers.core import Cursor, Malformed, decode_json
from tokengym.sdk.parsers.literals import read_literal

JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def parameters_of(tools: Sequence[Tool], name: str) -> dict[str, Any]:
    for tool in tools:
        function = _object(tool.get("function", tool))
        if function.get("name") == name:
            return _object(function.get("parameters"))
    return {}


def properties_of(parameters: dict[str, Any]) -> dict[str, Any]:
    return _object(parameters.get("properties"))


def typed_value(raw: str, parent: dict[str, Any], key: str, root: dict[str, Any]) -> Any:
    """Return `raw` as the type that `parent` asks for under `key`, or as whatever it spells if the schema is silent.

    A value that fits no allowed type is passed on, so that the environment's own check can tell the model.
    """
    word = raw.strip()
    if word[:1].isalpha() and word.lower() not in _WORDS:
        return raw
    allowed = types_of(_property(parent, key), root)
    if allowed == {"string"}:
        return raw
    if word.lower() in _WORDS:
        value: Any = _WORDS[word.lower()]
        if (not allowed or "string" in allowed) and word not in (str(value), "true", "false", "null"):
            return raw
    else:
        try:
            value = _structured(word)
        except Malformed:
            return raw
    kind = JSON_TYPES[type(value)]
    if kind == "string":
        return raw
    if kind == "number" and "integer" in allowed and "number" not in allowed and value.is_integer():
        return int(value)
    fits = kind in allowed or (kind == "integer" and "number" in allowed)
    return value if fits or "string" not in allowed else raw


def _structured(word: str) -> Any:
    try:
        return decode_json(word)
    except Malformed:
        if not word.startswith(("[", "{")):
            raise
    # Some templates print lists and objects with Python's `str`.
    cursor = Cursor(word)
    value = read_literal(cursor)
    if cursor.peek():
        raise Malformed("Text follows the value.")
    return value


def types_of(schema: object, root: dict[str, Any]) -> set[str]:
    """The JSON types that `schema` allows; none if it does not say."""
    if isinstance(schema, dict) and isinstance(declared := schema.get("type"), (str, list)):
        names = {declared} if isinstance(declared, str) else set(map(str, declared))
        return names | {"null"} if schema.get("nullable") else names
    types: set[str] = set()
    for option in _options(schema, root, set()):
        if isinstance(option.get("type"), str | list):
            types |= types_of(option, root)
        else:
            values = [option["const"]] if "const" in option else _array(option.get("enum"))
            types |= {JSON_TYPES.get(type(value), "string") for value in values}
    return types


def schema_at(schema: dict[str, Any], key: str | None, root: dict[str, Any]) -> dict[str, Any]:
    """The schema of an object's `key` or, for None, of a list's items."""
    options = _options(schema, root, set())
    return {"anyOf": [option.get("items") if key is None else _property(option, key) for option in options]}


def _property(schema: dict[str, Any], key: str) -> object:
    properties = schema.get("properties")
    return properties[key] if isinstance(properties, dict) and key in properties else schema.get("additionalProperties")


def _options(schema: object, root: dict[str, Any], seen: set[str]) -> Iterator[dict[str, Any]]:
    """`schema`, and each one that it refers to or is a union of."""
    if isinstance(schema, dict):
        yield schema
        options = [option for key in ("anyOf", "oneOf", "allOf") if key in schema for option in _array(schema[key])]
        if isinstance(reference := schema.get("$ref"), str) and reference not in seen:
            seen.add(reference)
            options.append(referent(reference, root))
        for option in options:
            yield from _options(option, root, seen)


def referent(reference: str, root: dict[str, Any]) -> dict[str, Any]:
    """The schema that a local `$ref` names; an empty one if there is none."""
    target = root if reference.startswith("#") else {}
    for part in reference.split("/")[1:]:
        target = _object(target.get(part.replace("~1", "/").replace("~0", "~")))
    return target


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _array(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
