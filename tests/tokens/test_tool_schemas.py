"""Every tool and message reaches the model whole, or the error names it."""

import pytest

from tests.tokens.conversations import TOOLS
from tests.tokens.families import tokenizer_for
from tests.tokens.tapes import Tape, format_for, opened, say, shown, user
from tokengym.errors import TemplateError
from tokengym.sdk.templates import ChatFormat

UNIT = {"type": "string", "enum": ["celsius", "kelvin"]}
NULL = {"type": "null"}
DEFINITIONS = {
    "Unit": UNIT,
    "Reading": {
        "type": "object",
        "properties": {"scale": {"$ref": "#/$defs/Unit"}, "earlier": {"$ref": "#/$defs/Reading"}},
    },
}
picky = pytest.mark.parametrize("name", ["gptoss", "gemma4"])


def tool(schema, **function):
    parameters = {"type": "object", "properties": {"unit": schema}, "$defs": DEFINITIONS}
    return {"type": "function", "function": {"name": "measure", "parameters": parameters, **function}}


def declaration(name, schema):
    return shown(opened(name, tools=[tool(schema, description="Measures.")])).partition("Measures.")[2]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gptoss", 'unit?: "celsius" | "kelvin",'),
        ("gemma4", 'unit:{enum:[<|"|>celsius<|"|>,<|"|>kelvin<|"|>],nullable:true,type:<|"|>STRING<|"|>}'),
    ],
)
@pytest.mark.parametrize(
    "schema",
    [
        {"anyOf": [UNIT, NULL], "default": None},
        {"oneOf": [NULL, {"$ref": "#/$defs/Unit"}]},
        {"anyOf": [{"const": "celsius"}, {"const": "kelvin"}, NULL]},
        {"type": ["string", "null"], "enum": ["celsius", "kelvin", None]},
        {"enum": ["celsius", "kelvin", None]},
        {"allOf": [{"$ref": "#/$defs/Unit"}], "nullable": True},
    ],
)
def test_optional_choices_are_shown_in_the_templates_own_words(name, expected, schema):
    assert expected in declaration(name, schema)


@picky
@pytest.mark.parametrize(
    ("schema", "facts"),
    [
        ({"type": "integer", "enum": [17, 23], "default": 17}, ["17, 23"]),
        ({"anyOf": [{"type": "integer", "enum": [17, 23]}, NULL]}, ["17, 23"]),
        ({"anyOf": [UNIT, {"type": "integer"}]}, ["kelvin", "integer"]),
        ({"anyOf": [{"type": "boolean"}, {"type": "integer"}]}, ["boolean", "integer"]),
        ({"type": "array", "items": {"$ref": "#/$defs/Unit"}}, ["kelvin"]),
        ({"type": "array", "prefixItems": [{"type": "integer"}, {"$ref": "#/$defs/Unit"}]}, ["integer", "kelvin"]),
        ({"type": "array", "items": {"$ref": "#/$defs/Reading"}}, ["scale", "kelvin", "earlier"]),
        ({"anyOf": [{"$ref": "#/$defs/Reading"}, NULL], "description": "Which one."}, ["kelvin", "which one."]),
    ],
)
def test_no_type_or_choice_is_lost(name, schema, facts):
    text = declaration(name, schema).lower()
    assert [fact for fact in facts if fact not in text] == []
    assert "probe" not in text


@pytest.mark.parametrize(
    ("name", "schema"), [("gptoss", UNIT), ("gemma4", UNIT), ("qwen3", {"anyOf": [{"$ref": "#/$defs/Unit"}, NULL]})]
)
def test_a_schema_that_the_template_prints_is_left_alone(name, schema):
    tools = [tool(schema, description="Measures.")]
    options = {"tools": tools, "tokenize": False, "add_generation_prompt": True}
    assert shown(opened(name, tools=tools)) == tokenizer_for(name).apply_chat_template([user("Go.")], **options)


@picky
@pytest.mark.parametrize("function", [tool(UNIT)["function"], {"name": "measure", "description": None}])
def test_a_tool_needs_no_description(name, function):
    assert "measure" in shown(opened(name, tools=[function]))


def test_a_parameter_named_like_a_keyword_is_shown():
    listing = (
        "{% macro fields(schema) %}{% for key, value in (schema.properties or {}).items() if key != 'type' %}"
        "{{ key }} ({{ value.description }}) {{ fields(value) }}{% endfor %}{% endmacro %}"
        "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }} "
        "{{ fields(t.function.parameters) }}{% endfor %}"
    )
    source = listing + format_for("qwen2_5").template.source.replace("if tools", "if false")
    inner = {"type": "object", "properties": {"type": {"type": "string", "description": "Of the probe."}}}
    properties = {"type": {"type": "string", "description": "Of the reading."}, "sensor": inner}
    tools = [{"name": "measure", "parameters": {"type": "object", "properties": properties}}]
    text = shown(Tape(ChatFormat(tokenizer_for("qwen2_5"), chat_template=source), [user("Go.")], tools))
    assert "Of the reading." in text and "Of the probe." in text


def test_definitions_that_multiply_are_cut_short():
    layers = {
        f"L{n}": {"type": "object", "properties": {side: {"$ref": f"#/$defs/L{n + 1}"} for side in "ab"}}
        for n in range(40)
    }
    parameters = {"type": "object", "properties": {"top": {"$ref": "#/$defs/L0"}}, "$defs": layers}
    assert len(shown(opened("gptoss", tools=[{"name": "f", "parameters": parameters}]))) < 100_000


@pytest.mark.parametrize("history", ["append", "template"])
def test_a_result_with_an_unknown_call_id_is_shown(history):
    tape = opened("gemma4", history)
    say(tape, '<|tool_call>call:look_up{word:<|"|>a<|"|>}<tool_call|><|tool_response>')
    tape.add_messages([{"role": "tool", "tool_call_id": "other", "content": "Found it."}])
    assert 'response:unknown{value:<|"|>Found it.' in shown(tape)


@picky
def test_a_result_that_follows_no_call_is_shown(name):
    messages = [user("Go."), {"role": "assistant", "content": "Hm."}, {"role": "tool", "content": "Found it."}]
    assert "Found it." in shown(opened(name, messages=messages))


@pytest.mark.parametrize(
    ("guard", "culprit"),
    [
        ("tools and tools[-1].function.name == 'look_up'", "the tool 'look_up'"),
        ("messages | selectattr('content', 'eq', 'Second.') | list", "the user message 'Second.'"),
    ],
)
def test_what_a_template_cannot_print_is_named(guard, culprit):
    source = f"{{% if {guard} %}}{{{{ 'a' + 1 }}}}{{% endif %}}" + format_for("qwen2_5").template.source
    turn = {"role": "assistant", "content": "Hm."}
    with pytest.raises(TemplateError, match=f"cannot render {culprit}: can only concatenate"):
        Tape(
            ChatFormat(tokenizer_for("qwen2_5"), chat_template=source),
            [user("First."), turn, user("Second."), turn, user("Third.")],
            TOOLS,
        )
