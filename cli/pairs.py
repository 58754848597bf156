"""Reads flags that are repeated as NAME=VALUE."""

import json
from typing import Any

from tokengym.errors import UsageError


def split_pairs(flag: str, pairs: list[str], separator: str) -> dict[str, str]:
    split = [pair.partition(separator) for pair in pairs]
    if not all(name.strip() and found for name, found, _ in split):
        raise UsageError(f"{flag} takes NAME{separator}VALUE.")
    return {name.strip(): value.strip() for name, _, value in split}


def env_options(pairs: list[str] | None) -> dict[str, Any]:
    return {name: _value(text) for name, text in split_pairs("--env-option", pairs or [], "=").items()}


def _value(text: str) -> Any:
    """JSON for a list, an object or null. The rest stays text, which the option's own type then reads."""
    try:
        return json.loads(text) if text.startswith(("[", "{")) or text == "null" else text
    except ValueError:
        return text
