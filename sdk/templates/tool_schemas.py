"""Gives a template each tool in a form that it prints, with every parameter's type and choices.

Most templates print a schema as JSON, and get it untouched. Others know a few keywords, and drop the rest or fail on
them. Those get references and unions spelt out, and each name or choice that they would still drop in a description.
"""

from collections.abc import Iterator
from itertools import count
from typing import Any

from tokengym.environments.core.messages import Tool, as_text
from tokengym.errors import TemplateError
from tokengym.sdk.parsers.schemas import JSON_TYPES, properties_of, referent
from tokengym.sdk.templates import probes as p
from tokengym.sdk.templates.template import Template

Schema = dict[str, Any]

_MOST_REFERENCES = 200
"""For one parameter. Definitions that refer to each other can spell out to any size."""
_CHOICE = "ProbeChoice"
_AWKWARD: Schema = {
    "type": "object",
    "properties": {
        "a": {"anyOf": [{"type": "string", "enum": [f"{_CHOICE}0"]}, {"type": "null"}]},
        "b": {"type": ["string", "null"], "enum": [f"{_CHOICE}1", None]},
        "c": {"$ref": "#/$defs/C"},
        "d": {"type": "integer", "enum": [1, f"{_CHOICE}3"], "default": 1},
    },
    "$defs": {"C": {"type": "string", "enum": [f"{_CHOICE}2"]}},
}


def prints_any_schema(template: Template) -> bool:
    shown = template.attempt([p.user()], [_tool({"name": p.TOOL_NAME, "parameters": _AWKWARD})])
    return all(f"{_CHOICE}{index}" in shown for index in range(4))


def printable(tool: Tool, template: Template) -> Tool:
    """The tool itself if the template loses nothing of it, and otherwise the nearest one of which it loses nothing."""
    function = tool["function"]
    root = function.get("parameters")
    root = root if isinstance(root, dict) else {}
    whole = root if "properties" in root else _plain(root, root, iter(range(_MOST_REFERENCES)), ())
    given = properties_of(whole)
    plain = {key: _plain(schema, root, iter(range(_MOST_REFERENCES)), ()) for key, schema in given.items()}

    if skipped := {name for name in _names({"properties": plain}) if _skips(template, name)}:
        notes = [f"Parameter {key}: {as_text(schema)}" for key, schema in plain.items() if key in skipped]
        function = function | {"description": " ".join([function.get("description") or "", *notes]).strip()}

    def having(properties: Schema, blanks: bool) -> Tool:
        if not blanks:
            return tool | {"function": function | ({"parameters": whole | {"properties": properties}} if given else {})}
        described = {key: {"description": ""} | schema for key, schema in properties.items()}
        parameters = {"type": "object", "required": []} | whole | {"properties": described}
        return _tool(function | {"description": function.get("description") or "", "parameters": parameters})

    def show(properties: Schema, blanks: bool) -> str:
        return template.attempt([p.user()], [having(properties, blanks)])

    blanks = not show(plain, False)
    if blanks and not show(plain, True):
        plain = {key: schema if show({key: schema}, True) else _in_words(schema) for key, schema in plain.items()}
    marks: dict[str, list[str]] = {key: [] for key in plain}
    serial = (f"{_CHOICE}{number}x" for number in count())
    marked = {key: _marked(schema, schema != given[key], serial, marks[key]) for key, schema in plain.items()}
    shown = show(marked, blanks) if any(marks.values()) else ""
    for key, schema in plain.items():
        if skipped & _names(schema) or not all(mark in shown for mark in marks[key]):
            plain[key] = _noted(schema)
    if blanks:
        try:
            template.render_plainly([p.user()], [having(plain, True)])
        except TemplateError as error:
            raise template.blame(error, f"the tool {function.get('name')!r}") from error.__cause__
    return having(plain, blanks)


def _tool(function: Schema) -> Tool:
    return {"type": "function", "function": function}


def _names(schema: Any) -> set[str]:
    """Of the properties at any depth."""
    if not isinstance(schema, dict):
        return set()
    properties = properties_of(schema)
    return set(properties).union(*map(_names, [*properties.values(), schema.get("items")]))


def _skips(template: Template, name: str) -> bool:
    """Whether the template takes a property of this name for a keyword, as some of Gemma 4's do with `type`."""

    def shows(key: str) -> bool:
        properties = {key: {"type": "string", "description": _CHOICE}}
        parameters = {"type": "object", "properties": properties, "required": []}
        probe = _tool({"name": p.TOOL_NAME, "description": "", "parameters": parameters})
        return _CHOICE in template.attempt([p.user()], [probe])

    return any(quote + name + quote in template.source for quote in "'\"") and not shows(name) and shows("probe")


def _plain(schema: Any, root: Schema, allowance: Iterator[int], inside: tuple[str, ...]) -> Schema:
    """The same schema with no `$ref`, `allOf` or `const`, and no union that one type can stand for."""
    if not isinstance(schema, dict):
        return {}
    plain = dict(schema)
    if isinstance(reference := plain.pop("$ref", None), str):
        target = referent(reference, root)
        if reference in inside or next(allowance, None) is None:
            return {"type": target.get("type", "object")} | plain
        return _plain(target | plain, root, allowance, (*inside, reference))
    if isinstance(plain.get("properties"), dict):
        plain["properties"] = {key: _plain(item, root, allowance, inside) for key, item in plain["properties"].items()}
    for key in ("items", "additionalProperties"):
        if isinstance(plain.get(key), dict):
            plain[key] = _plain(plain[key], root, allowance, inside)
    if isinstance(plain.get("prefixItems"), list):
        plain["prefixItems"] = [_plain(item, root, allowance, inside) for item in plain["prefixItems"]]
    for key in ("allOf", "anyOf", "oneOf"):
        if isinstance(plain.get(key), list):
            options = [_plain(option, root, allowance, inside) for option in plain.pop(key)]
            plain = _all_of([*options, plain]) if key == "allOf" else _any_of(options) | plain
    if "const" in plain:
        plain["enum"] = [plain.pop("const")]
    if "type" not in plain and isinstance(plain.get("enum"), list):
        plain["type"] = [JSON_TYPES[type(choice)] for choice in plain["enum"]]
    if isinstance(plain.get("type"), list) and (types := [name for name in plain["type"] if name != "null"]):
        plain |= {"nullable": True} if "null" in plain["type"] else {}
        types = list(dict.fromkeys(map(str, types)))
        plain["type"] = types[0] if len(types) == 1 else types
    if plain.get("nullable") and isinstance(plain.get("enum"), list):
        plain["enum"] = [choice for choice in plain["enum"] if choice is not None]
        if plain.get("default", "") is None:  # Beside choices, templates take a default for one of them.
            del plain["default"]
    return plain


def _all_of(parts: list[Schema]) -> Schema:
    merged = {key: value for part in parts for key, value in part.items()}
    if "properties" in merged:
        merged["properties"] = {key: value for part in parts for key, value in properties_of(part).items()}
        merged["required"] = [key for part in parts for key in part.get("required") or ()]
    return merged


def _any_of(options: list[Schema]) -> Schema:
    others = [option for option in options if option.get("type") not in ("null", ["null"])]
    nullable = {"nullable": True} if others != options or any(option.get("nullable") for option in options) else {}
    if len(others) == 1:
        return others[0] | nullable
    kinds = [option.get("type") for option in others]
    types = [name for kind in kinds for name in (kind if isinstance(kind, list) else [kind])]
    union: Schema = {"type": types} if all(types) else {}
    if all(option.keys() - {"nullable"} == {"type", "enum"} for option in others):
        return union | {"enum": [choice for option in others for choice in option["enum"]]} | nullable
    return union | ({} if all(option.keys() == {"type"} for option in others) else {"anyOf": others}) | nullable


def _marked(schema: Any, is_rewritten: bool, serial: Iterator[str], marks: list[str]) -> Any:
    """A copy with a mark in each list of choices, and in each part of a schema that had to be rewritten."""
    if not isinstance(schema, dict):
        return schema

    def mark() -> str:
        marks.append(next(serial))
        return marks[-1]

    def inner(part: Any) -> Any:
        return _marked(part, is_rewritten, serial, marks)

    marked = schema | {key: inner(schema[key]) for key in ("items", "additionalProperties") if key in schema}
    if isinstance(schema.get("enum"), list):
        marked["enum"] = [*schema["enum"], mark()]
    for key in ("anyOf", "prefixItems"):
        if isinstance(schema.get(key), list):
            marked[key] = [*map(inner, schema[key]), {"type": "string", "enum": [mark()]}]
    if properties := properties_of(schema):
        marked["properties"] = {key: inner(part) for key, part in properties.items()}
        marked["properties"] |= {mark(): {"type": "string", "description": ""}} if is_rewritten else {}
    return marked


def _noted(schema: Schema) -> Schema:
    facts = {key: value for key, value in schema.items() if key not in ("description", "title")}
    return schema | {"description": f"{schema.get('description') or ''} Schema: {as_text(facts)}".lstrip()}


def _in_words(schema: Schema) -> Schema:
    """For a parameter on which the template fails: all but its type is said in the description."""
    kind = schema.get("type")
    return {"type": kind if isinstance(kind, str) else "any", "description": _noted(schema)["description"]}
