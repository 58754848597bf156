"""Compares calls by structure. Key order, the order of parallel calls and 1 against 1.0 never matter; types do.

In expected arguments, at any depth, `{"$one_of": [a, b]}` allows either value, and `"$optional": true` beside it none.
"""

import re
from typing import Any

from tokengym.environments.core.messages import Tool, ToolCall

ONE_OF, OPTIONAL = "$one_of", "$optional"
_ABSENT: Any = object()


def count_matches(calls: list[ToolCall], expected: list[ToolCall], tools: list[Tool], bfcl: bool = False) -> int:
    """The most expected calls that can each be paired with a call of their own.

    With `bfcl`, text is compared as that leaderboard does, and its answers alone say what may be left out.
    """
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    fitting = [
        [
            index
            for index, call in enumerate(calls)
            if call.name == wanted.name and _fits(call.arguments, wanted.arguments, schemas.get(call.name), bfcl)
        ]
        for wanted in expected
    ]
    partner: dict[int, int] = {}

    def pair(wanted: int, tried: set[int]) -> bool:
        # Taking the first fit is not enough: a call may suit two answers, one of which has no other.
        for index in fitting[wanted]:
            if index not in tried:
                tried.add(index)
                if index not in partner or pair(partner[index], tried):
                    partner[index] = wanted
                    return True
        return False

    return sum(pair(wanted, set()) for wanted in range(len(expected)))


def one_answer(expected: Any) -> Any:
    """A value that fits `expected`."""
    if _is_choice(expected):
        return one_answer(expected[ONE_OF][0])
    if isinstance(expected, dict):
        return {key: one_answer(item) for key, item in expected.items()}
    return [one_answer(item) for item in expected] if isinstance(expected, list) else expected


def check_choices(expected: Any) -> None:
    """Raise ValueError for a malformed `$one_of`, which would otherwise be a value that no model gives."""
    if isinstance(expected, dict) and (ONE_OF in expected or OPTIONAL in expected):
        choices = expected.get(ONE_OF)
        if expected.keys() - {ONE_OF, OPTIONAL} or not isinstance(choices, list) or not choices:
            raise ValueError(f'a choice must look like {{"{ONE_OF}": [1, 2], "{OPTIONAL}": true}}, not {expected}.')
    if isinstance(expected, dict | list):
        for item in expected.values() if isinstance(expected, dict) else expected:
            check_choices(item)


def _is_choice(expected: Any) -> bool:
    return isinstance(expected, dict) and ONE_OF in expected


def _fits(given: Any, expected: Any, schema: Any, bfcl: bool) -> bool:
    schema = schema if isinstance(schema, dict) else {}
    if _is_choice(expected):
        return any(_fits(given, choice, schema, bfcl) for choice in expected[ONE_OF])
    if isinstance(expected, dict):
        return isinstance(given, dict) and all(
            _field_fits(key, given, expected, schema, bfcl) for key in given | expected
        )
    if isinstance(expected, list):
        if not isinstance(given, list) or len(given) != len(expected):
            return False
        return all(_fits(*pair, schema.get("items"), bfcl) for pair in zip(given, expected, strict=True))
    if bfcl and isinstance(given, str) and isinstance(expected, str):
        return _loosely(given) == _loosely(expected)
    return isinstance(given, bool) == isinstance(expected, bool) and bool(given == expected)


def _field_fits(key: str, given: dict[str, Any], expected: dict[str, Any], parent: dict[str, Any], bfcl: bool) -> bool:
    properties, required = parent.get("properties"), parent.get("required")
    schema = properties.get(key) if isinstance(properties, dict) else None
    value, wanted = given.get(key, _ABSENT), expected.get(key, _ABSENT)
    if value is not _ABSENT and wanted is not _ABSENT and _fits(value, wanted, schema, bfcl):
        return True
    may_be_left_out = wanted is _ABSENT or (_is_choice(wanted) and bool(wanted.get(OPTIONAL)))
    if value is _ABSENT and isinstance(required, list) and key in required:
        return False
    if bfcl or not isinstance(schema, dict):
        return value is _ABSENT and may_be_left_out
    # Leaving an argument out says the same as giving its default, which is null where the schema names none.
    default = schema.get("default")
    if value is _ABSENT:
        return may_be_left_out or _fits(default, wanted, schema, bfcl)
    return may_be_left_out and _fits(value, default, schema, bfcl)


def _loosely(text: str) -> str:
    return re.sub(r"[-_ ,./*^]", "", text.replace("'", '"')).lower()
