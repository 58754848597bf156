"""Samples a reply whose content must obey a schema, or whose tools are strict. A plain turn does not come here.

An engine's grammar holds from the first token of a request. So what must stay free, such as reasoning, is sampled
first. The turn is then cut back to where the constrained text begins, and that text is sampled in a request of its own.
"""

import functools
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec

from tokengym.environments.core.messages import Reply, ToolCall, as_text, text_of
from tokengym.errors import SchemaIgnored, Unsupported, UsageError
from tokengym.sdk.parsers.core import function_of
from tokengym.sdk.policies.turn import OpenTurn
from tokengym.sdk.templates.renderer import stop_at
from tokengym.sdk.types import Query

Schema = dict[str, Any]

_GAP = {"ArgumentsToBeSampled": 0}
"""Stands for a call's arguments, to find where in a text they are."""
_MOST_OBJECTS = 200
"""How many of a reply's JSON objects are tried, in looking for a call's arguments."""


async def sample_reply(turn: OpenTurn, query: Query, thinking_budget: int | None) -> None:
    """Sample the whole reply to a query."""
    strict, begun = strict_schemas(query), turn.state.prompt.length - turn.state.turn_start
    if query.schema is None or query.forced_call is not None:
        await turn.sample_freely(thinking_budget)
    else:
        await _sample_with_schema(turn, query, query.schema, thinking_budget)
    if strict:
        await _enforce_strict(turn, query, strict, begun)


async def _sample_with_schema(turn: OpenTurn, query: Query, schema: Schema, budget: int | None) -> None:
    validator_of(schema, "The schema")
    if query.prefill and text_of(query.prefill.get("content")):
        raise UsageError("A reply that must obey a schema cannot begin with given text. Leave out one of the two.")
    await turn.sampler.require("schemas")
    renderer, chat_format = turn.renderer, turn.renderer.chat_format
    opening, closing = chat_format.reasoning_tags
    if query.tools:
        await turn.sample_freely(budget)
        if _read(turn).calls:
            return
    elif chat_format.has_reasoning:
        is_open = renderer.in_reasoning(turn.state)
        if not is_open:  # A few tokens show whether the model begins to reason by itself.
            await turn.sample(len(chat_format.codec.encode(opening, continues=True)) + 1)
        if is_open or (turn.is_cut_off and renderer.in_reasoning(turn.state)):
            await turn.sample_freely(budget, until=tuple(filter(None, [chat_format.codec.ids.get(closing)])))
    if turn.is_cut_off and renderer.in_reasoning(turn.state):
        return
    _begin_answer(turn)
    reasoning = _read(turn).reasoning
    content = await _sample_json(turn, schema, "The schema")
    # Tags inside the answer's strings are text, so the parser does not get to read it.
    turn.state = renderer.end_turn(turn.state, Reply(content, reasoning=reasoning))


def _begin_answer(turn: OpenTurn) -> None:
    """Cut a turn back to the end of its reasoning, and add what the template writes before an answer."""
    renderer, chat_format = turn.renderer, turn.renderer.chat_format
    ids, (opening, closing) = renderer.turn_ids(turn.state), chat_format.reasoning_tags
    if not (turn.state.open_reasoning + chat_format.codec.decode(ids)).lstrip().startswith(opening):
        length, wanted = 0, chat_format.boundary.head
    else:
        length, tail = stop_at(chat_format, ids, [closing])
        wanted = chat_format.reasoning_end
        if tail:
            wanted = wanted[wanted.index(closing) :]
            length -= not wanted.startswith(tail)  # the tag's last token may hold the start of an answer too
    turn.rewind(length)
    _finish_writing(turn, wanted)


def _finish_writing(turn: OpenTurn, markup: str) -> None:
    """Add some markup to a turn, less any start of it with which the turn ends already."""
    text = turn.renderer.chat_format.codec.decode(turn.renderer.turn_ids(turn.state))
    written = next(count for count in range(len(markup), -1, -1) if text.endswith(markup[:count]))
    turn.state = turn.renderer.add_markup(turn.state, markup[written:])


async def _sample_json(turn: OpenTurn, schema: Schema, owner: str) -> str:
    """Sample under a schema, and return the text. Text that is finished and does not obey the schema is an error."""
    before = len(turn.renderer.turn_ids(turn.state))
    await turn.sample(schema=schema)
    text = turn.renderer.chat_format.codec.decode(turn.renderer.turn_ids(turn.state)[before:]).strip()
    if not turn.is_cut_off and (fault := fault_in_json(text, schema, owner)):
        raise SchemaIgnored(f"The engine did not enforce a schema, since {fault}. Check its structured outputs.")
    return text


def fault_in_json(text: str, schema: Schema, owner: str) -> str:
    """Say how a text fails to be JSON that obeys a schema, or return an empty string if it does not."""
    try:
        return _fault(json.loads(text), schema, owner)
    except (ValueError, RecursionError) as error:
        return f"it is not JSON: {error}"


def strict_schemas(query: Query) -> dict[str, Schema]:
    """Return the checked schemas of the tools whose calls must obey them, by name."""
    strict = {}
    for tool in query.tools:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if isinstance(function, dict) and function.get("strict") is True and function["name"] not in query.judged_tools:
            strict[name := function["name"]] = {"type": "object"} | (function.get("parameters") or {})
            validator_of(strict[name], f"The schema of the strict tool {name!r}")
    return strict


def broken_calls(calls: list[ToolCall], strict: dict[str, Schema]) -> dict[int, str]:
    """Say what is wrong with each call that breaks its strict tool's schema, by the call's number."""
    return {
        number: f"The call of {call.name} breaks its schema {fault}."
        for number, call in enumerate(calls)
        if call.name in strict and (fault := _fault(call.arguments, strict[call.name], f"The tool {call.name!r}"))
    }


async def _enforce_strict(turn: OpenTurn, query: Query, strict: dict[str, Schema], begun: int) -> None:
    """Sample again, under its schema, the arguments of each call that does not obey it.

    A call that obeys is left as it was sampled, so that it can be trained whether or not the engine has kept sets.
    `begun` is how many tokens the turn had before any was sampled.
    """
    calls = _read(turn).calls[: 1 if query.single_call else None]
    broken = list(broken_calls(calls, strict))
    is_only_tool = query.forced_call == "" and len(query.tools) == 1
    forced = function_of(query.tools[0])["name"] if is_only_tool else query.forced_call
    is_missing = not calls and forced in strict
    if (broken or is_missing) and await _can_mend(turn):
        if is_missing and forced:
            chat_format, calls, broken = turn.renderer.chat_format, [ToolCall(forced)], [0]
            turn.rewind(begun)
            call = chat_format.style.format.render_calls([ToolCall(chat_format.codec.controls.shield(forced))])
            _finish_writing(turn, call.removeprefix(chat_format.boundary.primer))
        for number in broken:
            await _sample_arguments_again(turn, number, strict[calls[number].name])
    # What could not be mended counts as malformed, so that an agent is never handed it.
    if broken and (faults := broken_calls((reply := _read(turn)).calls, strict)):
        reply.errors += [fault for number, fault in faults.items() if number == 0 or not query.single_call]
        reply.calls = [call for number, call in enumerate(reply.calls) if number not in faults]
        turn.state = turn.renderer.end_turn(turn.state, reply)


async def _can_mend(turn: OpenTurn) -> bool:
    """Tell whether the engine has grammars, and the tool format's arguments are JSON."""
    try:
        await turn.sampler.require("schemas")
    except Unsupported:
        return False
    return as_text(_GAP) in turn.renderer.chat_format.style.format.render_calls([ToolCall("tool", _GAP)])


async def _sample_arguments_again(turn: OpenTurn, number: int, schema: Schema) -> None:
    """Replace one call's arguments. What the model wrote after them stays, but is no longer trained."""
    renderer, codec = turn.renderer, turn.renderer.chat_format.codec
    ids, ending = renderer.turn_ids(turn.state), turn.ending
    text = codec.decode(ids)
    if (place := _place_of_arguments(turn, text, number)) is None:
        return
    start, end = place
    # The arguments' first and last tokens may hold some of the text around them.
    first, after = codec.index_at(ids, start), codec.index_at(ids, end - 1) + 1
    turn.rewind(first)
    turn.state = renderer.add_markup(turn.state, codec.controls.shield(text[len(codec.decode(ids[:first])) : start]))
    await _sample_json(turn, schema, "A strict tool")
    if not turn.is_cut_off:
        turn.rewind(len(renderer.turn_ids(turn.state)))  # without the stop token that ended the grammar
        turn.state = renderer.add_markup(turn.state, codec.controls.shield(text[end : len(codec.decode(ids[:after]))]))
        turn.state, turn.ending = renderer.add_sampled(turn.state, ids[after:]), ending


def _place_of_arguments(turn: OpenTurn, text: str, number: int) -> tuple[int, int] | None:
    """Find a call's arguments in a turn's text: they are the JSON object whose replacement the parser sees as them."""
    reasoning_ends = max(text.find(turn.renderer.chat_format.reasoning_tags[1]), 0)
    for brace in islice(re.compile(r'\{\s*["}]').finditer(text, reasoning_ends), _MOST_OBJECTS):
        try:
            start, end = brace.start(), json.JSONDecoder(strict=False).raw_decode(text, brace.start())[1]
        except (ValueError, RecursionError):
            continue
        calls = turn.renderer.read(turn.state, text[:start] + as_text(_GAP) + text[end:]).calls
        if number < len(calls) and calls[number].arguments == _GAP:
            return start, end
    return None


def _read(turn: OpenTurn) -> Reply:
    return turn.renderer.parse(turn.state)[1]


def _fault(value: object, schema: Schema, owner: str) -> str:
    """Say how a value breaks a schema, or return an empty string if it does not."""
    from referencing.exceptions import Unresolvable

    try:
        error = next(validator_of(schema, owner).iter_errors(value), None)
    except (Unresolvable, RecursionError) as reason:
        raise UsageError(f"{owner} has a `$ref` that leads nowhere: {reason}") from None
    return f"at {error.json_path}, {error.message:.200}" if error else ""


def validator_of(schema: object, owner: str) -> Any:
    """Check a JSON Schema, and return what tests values against it. `owner` begins the message of an error."""
    try:
        return _validator(msgspec.json.encode(schema))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{owner} is not a valid JSON Schema: {error}") from None


@functools.lru_cache(maxsize=256)
def _validator(encoded: bytes) -> Any:
    import jsonschema
    import referencing

    if not isinstance(schema := json.loads(encoded), dict):
        raise TypeError("it must be a dict. For a Pydantic model, pass its `model_json_schema()`.")
    if outside := re.search(rb'(?<!\\)"\$ref":"([^#"][^"]*)"', encoded):  # an engine might fetch it
        raise ValueError(f"it refers to {outside[1].decode()!r:.80}, which is outside itself.")
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema, format_checker=None)
    except jsonschema.SchemaError as error:
        raise ValueError(f"at {error.json_path}, {error.message:.200}") from None
    return jsonschema.validators.extend(kind, {"pattern": _matches})(schema, registry=referencing.Registry())


def _matches(validator: Any, pattern: str, value: object, schema: Schema) -> Iterator[Exception]:
    """Test the keyword `pattern` with a library that knows classes such as `\\p{L}`, as JSON Schema does."""
    import jsonschema
    import regex

    try:
        if isinstance(value, str) and not regex.search(pattern, value):
            yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")
    except regex.error as error:
        raise UsageError(f"A schema's pattern, {pattern!r:.80}, is no regular expression: {error}") from None
