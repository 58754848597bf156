"""Makes up a call that fits a tool's schema, for probing an environment and for sampling an action."""

import math
import random
from typing import Any

from tokengym.environments.core.messages import Tool, ToolCall


def random_call(tool: Tool, rng: random.Random) -> ToolCall:
    function = tool["function"]
    return ToolCall(function["name"], _random_object(function.get("parameters") or {}, rng))


def _random_object(schema: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    properties = schema.get("properties", {})
    return {name: _random_value(properties.get(name), rng) for name in schema.get("required", ())}


def _random_value(schema: Any, rng: random.Random) -> Any:
    schema = schema if isinstance(schema, dict) else {}
    if schema.get("enum"):
        return rng.choice(schema["enum"])
    if schema.get("anyOf"):
        return _random_value(rng.choice(schema["anyOf"]), rng)
    kind = schema.get("type")
    match kind[0] if isinstance(kind, list) else kind:
        case "object":
            return _random_object(schema, rng)
        case "array":
            return [_random_value(schema.get("items"), rng) for _ in range(schema.get("minItems", 1))]
        case "integer" | "number":
            low = math.ceil(schema.get("minimum", min(1, schema.get("maximum", 1))))
            return rng.randint(low, max(low, math.floor(schema.get("maximum", low + 9))))
        case "boolean":
            return rng.random() < 0.5
        case "null":
            return None
    return rng.choice(("crane", "hello", "42", "two words"))
