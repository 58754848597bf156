"""Samples a reply within its constraints: a budget for reasoning, a schema for its content, and strict tools.

An engine's grammar holds from the first token of a request. So what must stay free, such as reasoning, is sampled
first. The turn is then cut back to where the constrained text begins, and that text is sampled in a request of its own.
"""

import functools
import json
import re
from typing import Any

import msgspec

from tokengym.environments.core.messages import Reply, ToolCall, as_text, text_of
from tokengym.errors import EngineError, Unsupported, UsageError
from tokengym.sdk.parsers.schemas import function_of
from tokengym.sdk.policies.turn import OpenTurn
from tokengym.sdk.templates.stops import stop_at
from tokengym.sdk.types import Query

Schema = dict[str, Any]

_GAP = {"ArgumentsToBeSampled": 0}
"""Stands for a call's arguments while the text around them is written."""


async def sample_reply(turn: OpenTurn, query: Query, thinking_budget: int | None) -> None:
    """Sample the whole reply to a query."""
    if query.schema is None or query.forced_call is not None:
        await _sample_freely(turn, thinking_budget)
    else:
        await _sample_with_schema(turn, query, query.schema, thinking_budget)
    if query.enforces_strict and query.tools and (strict := _strict_schemas(query)):
        await _enforce_strict(turn, query, strict)


async def _sample_freely(turn: OpenTurn, budget: int | None, until: tuple[int, ...] = ()) -> None:
    await turn.sample(budget and max(budget - turn.sampled, 1), until=until)
    if budget and turn.ending == "length" and turn.sampled >= budget:
        turn.state = turn.renderer.close_reasoning(turn.state)
        await turn.sample(until=until)


async def _sample_with_schema(turn: OpenTurn, query: Query, schema: Schema, budget: int | None) -> None:
    validator_of(schema, "The schema")
    if query.prefill and text_of(query.prefill.get("content")):
        raise UsageError("A reply that must obey a schema cannot begin with given text. Leave out one of the two.")
    await turn.sampler.require("schemas")
    renderer, chat_format = turn.renderer, turn.renderer.chat_format
    opening, closing = chat_format.reasoning_tags
    if query.tools:
        await _sample_freely(turn, budget)
        if (reply := _read(turn)).calls or reply.errors:
            return
    elif chat_format.has_reasoning:
        if not renderer.in_reasoning(turn.state):  # A few tokens show whether the model begins to reason by itself.
            await turn.sample(len(chat_format.codec.encode(opening, continues=True)) + 1)
        if renderer.in_reasoning(turn.state):
            await _sample_freely(turn, budget, until=tuple(filter(None, [chat_format.codec.ids.get(closing)])))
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
    text = chat_format.codec.decode(ids[:length])
    written = next(count for count in range(len(wanted), -1, -1) if text.endswith(wanted[:count]))
    turn.state = renderer.add_markup(turn.state, wanted[written:])


async def _sample_json(turn: OpenTurn, schema: Schema, owner: str) -> str:
    """Sample under a schema, and return the text. Text that is finished and does not obey the schema is an error."""
    before = len(turn.renderer.turn_ids(turn.state))
    await turn.sample(schema=schema)
    text = turn.renderer.chat_format.codec.decode(turn.renderer.turn_ids(turn.state)[before:]).strip()
    if not turn.is_cut_off:
        try:
            fault = _fault(json.loads(text), schema, owner)
        except (ValueError, RecursionError) as error:
            fault = f"it is not JSON: {error}"
        if fault:
            raise EngineError(f"The engine did not enforce a schema, since {fault}. Check its structured outputs.")
    return text


def _strict_schemas(query: Query) -> dict[str, Schema]:
    functions = [function for function in map(function_of, query.tools) if function.get("strict") is True]
    return {function["name"]: {"type": "object"} | (function.get("parameters") or {}) for function in functions}


async def _enforce_strict(turn: OpenTurn, query: Query, strict: dict[str, Schema]) -> None:
    """Sample again, under its schema, the arguments of each call that does not obey it.

    A call that obeys is left as it was sampled, so that it can be trained whether or not the engine has kept sets.
    """
    reply = _read(turn)
    calls = reply.calls[:1] if query.single_call else reply.calls
    faults = {
        number: fault
        for number, call in enumerate(calls)
        if call.name in strict and (fault := _fault(call.arguments, strict[call.name], f"The tool {call.name!r}"))
    }
    forced = (
        function_of(query.tools[0])["name"] if query.forced_call == "" and len(query.tools) == 1 else query.forced_call
    )
    if not calls and forced in strict:
        calls, faults = [ToolCall(forced)], {0: "it could not be read"}
    if not faults:
        return
    if (pieces := await _begin_calls_again(turn, calls, set(faults))) is None:
        # The agent is still never handed such a call.
        reply.errors += [f"The call of {calls[number].name} breaks its schema: {faults[number]}" for number in faults]
        reply.calls = [call for number, call in enumerate(calls) if number not in faults]
        turn.state = turn.renderer.end_turn(turn.state, reply)
        return
    for number, piece in zip(faults, pieces, strict=False):
        turn.state = turn.renderer.add_markup(turn.state, piece)
        await _sample_json(turn, strict[calls[number].name], f"The tool {calls[number].name!r}")
        if turn.is_cut_off:
            return
        turn.rewind(len(turn.renderer.turn_ids(turn.state)))
    turn.state = turn.renderer.add_markup(turn.state, pieces[-1])


async def _begin_calls_again(turn: OpenTurn, calls: list[ToolCall], broken: set[int]) -> list[str] | None:
    """Cut a turn back to its first call. Return the text of its calls, in pieces around the broken ones' arguments.

    Return None, and change nothing, where the engine has no grammars or the tool format's arguments are not JSON.
    """
    chat_format, ids = turn.renderer.chat_format, turn.renderer.turn_ids(turn.state)
    tool_format, codec, shield = chat_format.style.format, chat_format.codec, chat_format.codec.controls.shield_all
    written = [ToolCall(shield(c.name), _GAP if n in broken else shield(c.arguments)) for n, c in enumerate(calls)]
    pieces = tool_format.render_calls(written).split(as_text(_GAP))
    text, primer = codec.decode(ids), chat_format.boundary.primer
    opener = re.compile(tool_format.opener_pattern or re.escape(tool_format.opener))
    first = opener.search(primer + text, max((primer + text).find(chat_format.reasoning_tags[1]), 0))
    if len(pieces) != len(broken) + 1 or not first:
        return None
    try:
        await turn.sampler.require("schemas")
    except Unsupported:
        return None
    start = max(first.start() - len(primer), 0)
    turn.rewind(length := codec.index_at(ids, start))
    lost = text[len(codec.decode(ids[:length])) : start]
    return [shield(lost) + (pieces[0] if start else pieces[0].removeprefix(primer)), *pieces[1:]]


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
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"at {error.json_path}, {error.message:.200}") from None
    return kind(schema, registry=referencing.Registry())
