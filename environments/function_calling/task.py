"""A function-calling row, in any of its layouts, as one problem."""

from typing import Any, NamedTuple

import msgspec

from tokengym.environments.core.messages import Message, Tool, ToolCall
from tokengym.environments.core.responses_api import chat_messages, chat_tool
from tokengym.environments.function_calling import bfcl
from tokengym.environments.function_calling.scoring import ONE_OF, OPTIONAL, check_choices
from tokengym.errors import unknown_name


class FunctionTask(msgspec.Struct, omit_defaults=True):
    request: str | list[dict[str, Any]] | None = None
    """The user's text, or whole messages."""
    tools: list[dict[str, Any]] | None = None
    expected_calls: list[dict[str, Any]] | None = None
    """Each with `name` and `arguments`. Empty where the right answer is no call."""

    # NeMo Gym's layout
    input: str | list[dict[str, Any]] | None = None
    responses_create_params: dict[str, Any] | None = None
    expected_answers: list[dict[str, Any]] | None = None
    """As `expected_calls`, but not held to the tools' schemas, which in a published set some rows break."""

    # The Berkeley Function Calling Leaderboard's
    id: Any = None
    question: str | list[Any] | None = None
    function: list[dict[str, Any]] | dict[str, Any] | None = None
    ground_truth: list[Any] | None = None


class Problem(NamedTuple):
    messages: list[Message]
    tools: list[Tool]
    expected: list[ToolCall] | None
    """None where any call is right."""
    is_bfcl: bool


def read_problem(task: FunctionTask) -> Problem:
    """Raise ValueError for a row that is incomplete, or that no reply could get right."""
    try:
        messages, tools = _messages(task), _tools(task)
        if task.expected_calls is None and task.expected_answers is not None:
            return Problem(messages, tools, _calls(task.expected_answers, tools), is_bfcl=False)
        is_bfcl = task.expected_calls is None
        return Problem(messages, tools, _bfcl_expected(task) if is_bfcl else _expected(task, tools), is_bfcl)
    except KeyError as error:
        raise ValueError(f"a message, tool or expected call has no {error}.") from None
    except (AttributeError, TypeError, RecursionError) as error:
        raise ValueError(f"a message, tool or expected call is malformed: {error}.") from None


def _messages(task: FunctionTask) -> list[Message]:
    question = bfcl.only_turn(task.question) if isinstance(task.question, list) else task.question
    request = task.request or task.input or (task.responses_create_params or {}).get("input") or question
    if not request:
        raise ValueError("`request` is missing")
    return chat_messages(request)


def _tools(task: FunctionTask) -> list[Tool]:
    if task.function is not None:
        functions = task.function if isinstance(task.function, list) else [task.function]
        return [chat_tool(item | {"parameters": bfcl.json_schema(item.get("parameters"))}) for item in functions]
    tools = task.tools if task.tools is not None else (task.responses_create_params or {}).get("tools")
    if tools is None:
        raise ValueError("`tools` is missing")
    return [chat_tool(tool) for tool in tools]


def _expected(task: FunctionTask, tools: list[Tool]) -> list[ToolCall]:
    schemas = _schemas(tools)
    calls = _calls(task.expected_calls or [], tools)
    for call in calls:
        name, arguments = call.name, call.arguments
        if name not in schemas:
            raise unknown_name("tool in `expected_calls`", name, schemas)
        parameters = schemas[name].get("properties", arguments)
        if not schemas[name].get("additionalProperties"):
            for key in arguments.keys() - parameters.keys():
                raise unknown_name(f"argument of {name}", key, parameters)
        for key in schemas[name].get("required") or ():
            if key not in arguments:
                raise ValueError(f"the expected call of {name} lacks {key!r}, which the tool requires.")
    return calls


def _schemas(tools: list[Tool]) -> dict[str, dict[str, Any]]:
    return {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}


def _calls(listed: list[dict[str, Any]], tools: list[Tool]) -> list[ToolCall]:
    calls = []
    for given in listed:
        call = {key: value for key, value in (given.get("function") or given).items() if value is not None}
        for key in call.keys() - {"name", "arguments", "type", "id", "call_id", "status"}:
            raise unknown_name("key of an expected call", key, ("name", "arguments"))
        arguments = call.get("arguments") or {}
        if isinstance(arguments, str):
            arguments = msgspec.json.decode(arguments)
        else:
            arguments = _without_padding(arguments, _schemas(tools).get(call["name"]))
        check_choices(arguments)
        calls.append(ToolCall(call["name"], arguments))
    return calls


def _without_padding(value: Any, schema: Any) -> Any:
    """Remove the nulls with which Arrow pads an object, so that it has the keys of every other object in its column.

    A null stays where the tool's schema requires the key or names null as a type. Where the schema lists no keys at
    all, a null may be padding or meant, so a call may give it or leave it out.
    """
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [_without_padding(item, schema.get("items")) for item in value]
    if not isinstance(value, dict):
        return value
    if isinstance(value.get(ONE_OF), list):
        choice = {key: item for key, item in value.items() if item is not None}
        return choice | {ONE_OF: [_without_padding(item, schema) for item in value[ONE_OF]]}
    properties, kept = schema.get("properties") or {}, {}
    for key, item in value.items():
        if item is not None or key in (schema.get("required") or ()) or _allows_null(properties.get(key)):
            kept[key] = _without_padding(item, properties.get(key))
        elif "properties" not in schema and key not in (ONE_OF, OPTIONAL):
            kept[key] = {ONE_OF: [None], OPTIONAL: True}
    return kept


def _allows_null(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    variants = [*(schema.get("anyOf") or ()), *(schema.get("oneOf") or ())]
    return "null" in (schema.get("type") or ()) or bool(schema.get("nullable")) or any(map(_allows_null, variants))


def _bfcl_expected(task: FunctionTask) -> list[ToolCall] | None:
    if task.ground_truth is not None:
        return bfcl.expected_calls(task.ground_truth)
    if task.function is None:
        raise ValueError("`expected_calls` is missing (write [] where the right answer is no call)")
    if "relevance" not in str(task.id):
        raise ValueError("it has no `ground_truth`. Keep the answers beside the file, in possible_answer/SAME_NAME.")
    return [] if "irrelevance" in str(task.id) else None
