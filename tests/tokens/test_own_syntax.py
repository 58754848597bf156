"""A model's calls are read in its template's own syntax, or the run is refused. `make test-stack` tries many more."""

import pytest
from typer.testing import CliRunner

from tests.parsers.invariants import check_any_text
from tests.support.scripted_engine import ScriptedEngine
from tests.tokens.corpus import tokenizer_of, tokenizer_with
from tests.tokens.families import SOURCES
from tests.tokens.own_syntax import TOOLS, USER, Model, check
from tests.tokens.tapes import Tape, say, shown
from tokengym import sdk
from tokengym.cli.main import app
from tokengym.environments import Reply, ToolCall
from tokengym.sdk.templates import ChatFormat

LIST = "{% if tools %}<|turn|>system\n{{ tools | tojson }}<|over|>{% endif %}"
EACH = "{% for key, value in call.arguments.items() %}"
BARE = "{{ value if value is string else value | tojson }}"
NESTING = (
    "{% macro nest(value) %}{% if value is mapping %}{% for k, v in value.items() %}<|n|><{{ k }}>{{ nest(v) }}"
    "<|n|></{{ k }}>{% endfor %}{% elif value is sequence and value is not string %}{% for v in value %}"
    "<|n|><li>{{ nest(v) }}<|n|></li>{% endfor %}{% elif value is not none %}" + BARE + "{% endif %}{% endmacro %}"
)


def template(call, *, around=("", ""), tools=LIST, answer="{{ m.content }}", prompt=""):
    """A template of our own. `call` writes one call, and `around` stands on each side of a turn's calls."""
    return (
        tools + "{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.role != 'assistant' %}{{ m.content }}"
        "{% elif m.content %}" + answer + "{% endif %}{% if m.tool_calls %}" + around[0] + "{% for c in m.tool_calls %}"
        "{% set call = c.function %}" + call + "{% endfor %}" + around[1] + "{% endif %}<|over|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n" + prompt + "{% endif %}"
    )


JSON_CALL = "<act>{{ call | tojson }}</act>"
SHAPES = {
    "keys of its own": template(
        '{"n": {{ loop.index }}, "do": "{{ call.name }}", "with": {{ call.arguments | tojson }}}'
        '{{ "," * (not loop.last) }}',
        around=("<|acts|>[", "]<|done|>"),
        answer="<|say|>{{ m.content }}<|said|>",
    ),
    "the name as a key": template('<act>{"{{ call.name }}": {{ call.arguments | tojson }}}</act>'),
    "an ID first": template("<|id|>{{ c.id }}<|do|>{{ call.name }}<|with|>{{ call.arguments | tojson }}<|done|>"),
    "only an ID": template("<|do|>{{ c.id }}<|with|>{{ call.arguments | tojson }}<|done|>"),
    "typed values": template(
        '<do it="{{ call.name }}" n="{{ loop.index }}">' + EACH + '<v k="{{ key }}" t="{{ "str" if value is string '
        'else "json" }}">' + BARE + "</v>{% endfor %}</do>",
        around=("<acts>", "</acts>"),
    ),
    "wrapped strings": template(
        "<act>{{ call.name }}" + EACH + "<v {{ key }}>{% if value is string and '<' in value %}<![RAW[{{ value }}]]>"
        "{% else %}" + BARE + "{% endif %}</v>{% endfor %}</act>"
    ),
    "nested elements": NESTING + template('<|n|><do it="{{ call.name }}">{{ nest(call.arguments) }}<|n|></do>'),
    "JSON values in tags": template(
        "<act>{{ call.name }}" + EACH + "<k>{{ key }}</k>{{ value | tojson }};{% endfor %}</act>"
    ),
    "values with no closing tag": template(
        "<|do|>{{ call.name }}" + EACH + "<|key|>{{ key }}<|is|>" + BARE + "{% endfor %}<|done|>"
    ),
    "an opener in the prompt": template(
        "=>{{ call.name }} {{ call.arguments | tojson }}", answer="=>you: {{ m.content }}", prompt="=>"
    ),
    "tools in another variable": template(JSON_CALL, tools=LIST.replace("tools", "json_tools")),
    "tools that must be a list": template(JSON_CALL, tools="{% for tool in tools %}{{ tool | tojson }}{% endfor %}"),
}
NAMELESS = template("<act>{{ call.arguments | tojson }}</act>")
UNREADABLE = {
    "are not all written": NAMELESS,
    "does not read lines in a string": template(
        "<act>{{ call.name }}" + EACH + "<v {{ key }}>{{ value | replace('&', '&amp;') if value is string "
        "else value | tojson }}</v>{% endfor %}</act>"
    ),
    "does not read a call": template(JSON_CALL, around=("{{ ' --- ' if m.content }}", "")),
    "cannot render a call: .* unsafe": template("{% set _ = [].append(1) %}" + JSON_CALL),
    "neither it nor the tokenizer shows": template(""),
}
LESSON = "{% if tools %}<|turn|>system\nAnswer with <|act|> and a JSON list of calls.<|over|>{% endif %}" + LIST


def tokenizer(source):
    return tokenizer_of("ours", source)


def rollout(source, **options):
    engine = ScriptedEngine(own := tokenizer(source), ["Hm."])
    try:
        return sdk.rollout("wordle", sdk.Policy(engine, tokenizer=own, **options), tasks=3, seed=0)
    except sdk.TemplateError:
        assert not engine.log
        raise


def doctor(source, *flags):
    result = CliRunner().invoke(app, ["doctor", "--chat-template", source, *flags], catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split())


@pytest.mark.parametrize(
    "name",
    [
        *("qwen3", "qwen3_coder_v2", "glm4_7", "llama3_1", "mistral_medium_3_5", "deepseek_r1_distill", "gptoss"),
        *("deepseekv4_1_flash", "gemma4", "lfm2_2_5", "olmo3_instruct", "muse_glimmer", "inkling", "hazards"),
        *("phi4_mini", "lfm2"),
    ],
)
def test_a_real_template_is_read_also_with_its_markers_renamed(name):
    check(name, SOURCES[name].read_text(), calls=10, seeds=[0])


@pytest.mark.parametrize("shape", SHAPES)
def test_a_new_syntax_needs_no_code(shape):
    model = check(shape, SHAPES[shape], calls=20, seeds=[])
    tool_format, call = model.format.style.format, ToolCall("look_up", {"word": "real", "tags": ["a"]})
    assert model.format.tool_format == "derived"
    assert "look_up" in shown(Tape(model.format, [USER], TOOLS))
    text = tool_format.render_calls([call])
    for end in range(text.index("real"), len(text) + 1):
        reply = check_any_text(text[:end], tool_format, TOOLS, False)
        assert reply.errors or [found.arguments for found in reply.calls] == [call.arguments], text[:end]


def test_a_value_with_no_closing_tag_keeps_its_white_space():
    tool_format = ChatFormat(tokenizer(SHAPES["values with no closing tag"])).style.format
    call = ToolCall("look_up", {"word": " a\n", "note": "\n" * 200_000 + "b \n"})
    assert sdk.parse_reply(tool_format.render_calls([call]), tool_format, TOOLS) == Reply(calls=[call])


def test_an_element_left_open_does_not_swallow_the_next_call():
    tool_format = ChatFormat(tokenizer(SHAPES["nested elements"])).style.format
    text = tool_format.render_calls([ToolCall("look_up", {"word": word}) for word in "ab"])
    reply = sdk.parse_reply(text.replace("<|n|></word>", "", 1), tool_format, TOOLS)
    assert reply.errors and all(call.arguments == {"word": "b"} for call in reply.calls)


def test_a_word_that_frames_an_answer_is_text_inside_it():
    answer = "{{ 'Note: ' if m.tool_calls else 'Answer: ' }}{{ m.content }}"
    tape = Tape(ChatFormat(tokenizer(template(JSON_CALL, answer=answer))), [USER], TOOLS)
    assert say(tape, "Answer: Final Answer: 4<|over|>") == Reply("Final Answer: 4")


def test_reasoning_markers_are_learnt():
    thought = "{% if m.reasoning_content %}<|hm|>{{ m.reasoning_content }}<|so|>{% endif %}{{ m.content }}"
    tape = Tape(ChatFormat(tokenizer(template(JSON_CALL, answer=thought))), [USER], TOOLS)
    reply = say(tape, '<|hm|>Or <act>{"name": "draft"}</act>?<|so|>No.<|over|>')
    assert reply == Reply("No.", reasoning='Or <act>{"name": "draft"}</act>?')


def test_a_result_is_shown_under_the_id_that_the_model_wrote():
    source = SHAPES["only an ID"].replace("{{ m.role }}", "{{ m.role }}{{ m.tool_call_id }}")
    tape = Tape(ChatFormat(tokenizer(source)), [USER], TOOLS)
    (call,) = say(tape, "<|do|>functions.look_up:7<|with|>{}<|done|><|over|>").calls
    tape.add_messages([call.result("Found.")])
    assert "toolfunctions.look_up:7\nFound." in shown(tape)


def test_a_templates_own_instructions_are_kept_and_followed():
    tape = Tape(ChatFormat(tokenizer(source := template("", tools=LESSON))), [USER], TOOLS)
    assert "Answer with <|act|>" in shown(tape) and "TOOLCALL" not in shown(tape)
    assert say(tape, '<|act|>[{"name": "look_up", "arguments": {}}]<|over|>').calls[0].name == "look_up"
    code, output = doctor(source)
    assert (code, "cannot be proved" in output) == (0, True)
    assert doctor(source, "--tool-format", "hermes")[0] == 1


def test_instructions_tell_formats_with_one_opener_apart():
    example = "<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>"
    source = template("", tools=LESSON.replace("<|act|> and a JSON list of calls", example))
    assert ChatFormat(tokenizer(source)).tool_format == "qwen_xml"


@pytest.mark.parametrize("cause", UNREADABLE)
def test_calls_that_cannot_be_read_are_refused_before_any_episode(cause):
    with pytest.raises(sdk.TemplateError, match=f"{cause}.*teach:nemotron_json"):
        rollout(UNREADABLE[cause])
    assert doctor(UNREADABLE[cause])[0] == 1
    assert say(Tape(ChatFormat(tokenizer(UNREADABLE[cause])), [USER], []), "No tools.<|over|>") == Reply("No tools.")


def test_a_near_miss_is_refused():
    source = SOURCES["qwen3_coder"].read_text().replace("tool_call>", "my:tool_call>")
    with pytest.raises(sdk.TemplateError, match="qwen_xml format does not read a call"):
        rollout(source, tool_format="qwen_xml")
    assert (doctor(source, "--tool-format", "qwen_xml")[0], doctor(source)[0]) == (1, 0)


def test_a_format_that_cuts_a_string_at_its_closer_is_refused():
    class Naive(sdk.ToolFormat):
        def read_block(self, cursor: sdk.Cursor):
            if (value := cursor.short_json(self.closer)) is None:
                raise sdk.Malformed("Bad JSON.")
            cursor.add_json_calls(value)

    with pytest.raises(sdk.TemplateError, match="does not read its own markers in a string"):
        ChatFormat(tokenizer(template(JSON_CALL)), tool_format=Naive("naive", "<act>", "</act>"))


@pytest.mark.parametrize("source", [NAMELESS, template(JSON_CALL)])
def test_another_syntax_is_taught_only_when_asked_for(source):
    batch = rollout(source, tool_format="teach:hermes")
    assert batch[0].run.tool_format == "teach:hermes"
    assert '<tool_call>\n{"name": "tool_name"' in tokenizer(source).decode(batch[0].segments[0].token_ids)
    assert sdk.flatten(batch, tokenizer(source))[0].run.tool_format == "teach:hermes"


def test_doctor_says_what_a_syntax_cannot_hold():
    assert "cannot hold quotes in a string" in doctor(str(SOURCES["lfm2_2_5"]))[1]
    assert "cannot hold" not in doctor(str(SOURCES["qwen3"]))[1]


def with_response_template(source, opener, closer):
    own = tokenizer_with(source, "</s>", ["<s>", "</s>", "<|turn|>", "<|over|>"])
    call = {"type": "function", "function": "{content}"}
    calls = {"open": opener, "close": closer, "repeats": True, "content": "json", "transform": call}
    own.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": calls, "content": {}}}
    return own


def test_a_tokenizers_response_template_is_used_and_checked():
    assert ChatFormat(with_response_template(template(""), "<tool_call>", "</tool_call>")).tool_format == "hermes"
    with pytest.raises(sdk.TemplateError, match="`response_template` does not read"):
        Tape(ChatFormat(with_response_template(template("", tools=LESSON), "<do>", "</do>")), [USER], TOOLS)
    Model("agrees", with_response_template(template(JSON_CALL), "<act>", "</act>"))
    with pytest.warns(UserWarning, match="`response_template` does not read"):
        Tape(ChatFormat(with_response_template(template(JSON_CALL), "<do>", "</do>")), [USER], TOOLS)
