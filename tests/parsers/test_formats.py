"""What is particular to one format."""

import re

import pytest

from tests.parsers.invariants import TOOLS
from tokengym.environments.core.messages import Reply, ToolCall
from tokengym.sdk.parsers import FORMATS, parse_reply

F, G = ToolCall("f", {"a": 1}), ToolCall("g")


@pytest.mark.parametrize("name", ["nemotron_json", "hermes"])
@pytest.mark.parametrize(
    ("body", "calls"),
    [
        ('{"name": "f", "arguments": {"a": 1}}', [F]),
        ('{"name": "f", "arguments": {"a": 1}}, {"name": "g"}', [F, G]),
        ('[{"name": "f", "arguments": "{\\"a\\": 1}"}, {"name": "g", "arguments": null}]', [F, G]),
        ('[{"name": "g", "arguments": ""}]', [G]),
        ('\n[{"parameters": {"a": 1}, "name": "f"}]\n', [F]),
    ],
)
def test_json_calls_as_models_vary_them(name, body, calls):
    assert parse_reply(FORMATS[name].opener + body + FORMATS[name].closer, name) == Reply(calls=calls)


@pytest.mark.parametrize(
    "text",
    [
        "<TOOLCALL></TOOLCALL>",
        "<TOOLCALL>[]</TOOLCALL>",
        "<TOOLCALL>null</TOOLCALL>",
        "<TOOLCALL>",
        "<TOOLCALL>guess(crane)",
        '<TOOLCALL>[{"name": "f", "arguments": {"a": 1}}]',
        '<TOOLCALL>[{"name": "f", "arguments": {"a": "</think>"}}]',
        '<TOOLCALL>[{"name": "f", "arguments": {"a": "</think>"},}]</TOOLCALL>',
        '<TOOLCALL>[{{"name": "f", "arguments": "a"}}]</TOOLCALL>',
        '<TOOLCALL>[{"name": "f", "arguments": {"word": "cra</TOOLCALL>',
        '<TOOLCALL>[{"name": "f", "arguments": "{\\"word\\": \\"cra"}]</TOOLCALL>',
        '<TOOLCALL>[{"name": "f", "arguments": "crane"}]</TOOLCALL>',
        '<TOOLCALL>[{"name": "f", "arguments": []}]</TOOLCALL>',
        '<TOOLCALL>[{"name": "f", "arguments": {"a": NaN}}]</TOOLCALL>',
        '<TOOLCALL>[{"name": "f", "word": "crane"}]</TOOLCALL>',
        '<TOOLCALL>[{"name": 3}]</TOOLCALL>',
        '<TOOLCALL>[{"arguments": {}}]</TOOLCALL>',
        '[{"name": "f"}]</TOOLCALL>',
    ],
)
def test_a_malformed_call_is_one_error_and_its_text_is_kept(text):
    reply = parse_reply(text, "nemotron_json")
    assert (reply.calls, len(reply.errors), reply.content) == ([], 1, text)


def test_good_calls_survive_a_bad_neighbour():
    reply = parse_reply('<TOOLCALL>[{"name": "g"}, 5]</TOOLCALL>', "nemotron_json")
    assert (reply.calls, len(reply.errors)) == ([G], 1)
    reply = parse_reply('<tool_call>{"name": "f", </tool_call><tool_call>{"name": "g"}</tool_call>', "hermes")
    assert (reply.calls, len(reply.errors)) == ([G], 1)


def test_history_spells_values_as_json():
    reply = parse_reply('<tool_call>{"name": "f", "arguments": {"a": false, "b": null}}</tool_call>', "hermes")
    assert reply.to_message()["tool_calls"][0]["function"]["arguments"] == '{"a": false, "b": null}'


@pytest.mark.parametrize("name", ["qwen_xml", "glm", "atem"])
@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        ({"type": "boolean"}, "True", True),
        ({"type": "string"}, "True", "True"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "integer"}, " 42 ", 42),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "None", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Zip"}, "12345", "12345"),
        ({"$ref": "#/$defs/Loop"}, "1", 1),
        ({"type": "object"}, "{'k': [False, None]}", {"k": [False, None]}),
        ({}, "[1, 2]", [1, 2]),
        ({}, "007", "007"),
    ],
)
def test_the_schema_types_a_bare_value(name, schema, raw, value):
    definitions = {"Zip": {"type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}}
    bare = {"name": "f", "parameters": {"properties": {"a": schema}, "$defs": definitions}}
    text = FORMATS[name].render_calls([ToolCall("f", {"a": raw})])
    for tool in (bare, {"type": "function", **bare}, {"type": "function", "function": bare}):
        parsed = parse_reply(text, name, [tool]).calls[0].arguments["a"]
        assert (parsed, type(parsed)) == (value, type(value))


def test_a_forgotten_closing_tag_does_not_merge_two_arguments():
    tools = [{"name": "f", "parameters": {"properties": {"a": {}, "b": {}}}}]
    text = "<tool_call>\n<function=f>\n<parameter=a>\n1\n<parameter=b>\n2\n</parameter>\n</function>\n</tool_call>"
    assert parse_reply(text, "qwen_xml", tools).errors == ["End each value with </parameter>."]


@pytest.mark.parametrize("name", ["qwen_xml", "glm", "atem", "deepseek_dsml"])
@pytest.mark.parametrize("gap", ["\n", ""])
def test_a_forgotten_tag_never_puts_markup_in_a_value(name, gap):
    calls = [ToolCall("f", {"s": "one", "n": 2}), ToolCall("get_weather", {"s": "three"})]
    text = FORMATS[name].render_calls(calls).replace("\n", gap)
    assert parse_reply(text, name, TOOLS) == Reply(calls=calls)
    for tag in re.finditer("</[^<>]+>", text):
        reply = parse_reply(text[: tag.start()] + text[tag.end() :], name, TOOLS)
        assert reply.errors and all(call in calls for call in reply.calls), tag


def test_a_misspelt_key_is_not_part_of_the_value_before_it():
    text = FORMATS["qwen_xml"].render_calls([ToolCall("f", {"s": "one", "n": 2})])
    reply = parse_reply(text.replace("<parameter=n>", '<parameter name="n">'), "qwen_xml", TOOLS)
    assert (reply.calls, reply.errors) == ([], ["Write each argument as <parameter=KEY>\nVALUE\n</parameter>"])


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v31"])
def test_deepseek_needs_no_closer_and_still_loses_no_call(name):
    text = FORMATS[name].render_calls([F, G])
    assert parse_reply(text.removesuffix(FORMATS[name].closer), name) == Reply(calls=[F, G])
    assert parse_reply(text.replace("<", "\n<"), name) == Reply(calls=[F, G])
    second = text.index(">", text.rindex("begin")) + 1
    for end in range(second, text.rindex("{")):
        assert parse_reply(text[:end], name).errors, text[:end]


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ('<|python_tag|>{"name": "f", "parameters": {"a": 1}}', [F]),
        ('{"type": "function", "name": "f", "parameters": {"a": 1}}', [F]),
        ('{"name": "f", "arguments": {"a": 1}}\n{"name": "g"}', [F, G]),
        ('[{"name": "g"}]', [G]),
        ('{"answer": 4}', []),
        ('{"name": "Ada", "born": 1815}', []),
        ('She is {"name": "Ada"}.', []),
    ],
)
def test_llama_tells_calls_from_other_json(text, calls):
    assert parse_reply(text, "llama3_json") == Reply("" if calls else text, calls)


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ('[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "abcDEF123"}, {"name": "g"}]', ["abcDEF123", ""]),
        ('[TOOL_CALLS]f[CALL_ID]abcDEF123[ARGS]{"a": 1}[TOOL_CALLS]g[CALL_ID]short[ARGS]{}', ["abcDEF123", ""]),
        ('[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[ARGS]{}', ["", ""]),
    ],
)
def test_mistral_styles_and_ids(text, ids):
    calls = [ToolCall("f", {"a": 1}, ids[0]), ToolCall("g", {}, ids[1])]
    assert parse_reply(f"[THINK]Hm.[/THINK]{text}", "mistral") == Reply("", calls, "Hm.")


def test_harmony_channels():
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    assert parse_reply(f"{thought}<|channel|>final<|message|>Four.", "harmony") == Reply("Four.", [], "Hm.")
    preamble = "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}'
    assert parse_reply(thought + preamble + call, "harmony") == Reply("Looking.", [F], "Hm.")


def test_python_calls_are_never_run():
    reply = parse_reply("<function_calls>f(a=print(1))</function_calls>", "olmo3")
    assert (reply.calls, len(reply.errors)) == ([], 1)
