"""The rules that every format shares."""

import pickle
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.parsers.invariants import EVERY_TYPE, TOOLS, check_any_text, fragments
from tokengym.environments.core.messages import Reply, ToolCall
from tokengym.errors import UsageError
from tokengym.sdk.parsers import FORMATS, Cursor, Malformed, ToolFormat, parse_reply, register_tool_format

REAL, DRAFT = ToolCall("f", {"s": "real"}), ToolCall("f", {"s": "draft"})
every_format = pytest.mark.parametrize("name", FORMATS)
unframed = pytest.mark.parametrize("name", [name for name in FORMATS if not FORMATS[name].framing])


def written(name, *calls):
    return FORMATS[name].render_calls(calls)


def tags(name):
    return FORMATS[name].reasoning_tags[0]


@every_format
def test_only_its_own_parser_reads_a_format(name):
    text = written(name, EVERY_TYPE, ToolCall("get_weather"))
    assert parse_reply(text, name, TOOLS) == Reply(calls=[EVERY_TYPE, ToolCall("get_weather")])
    assert [other for other in FORMATS if parse_reply(text, other, TOOLS).calls] == [name]


@every_format
def test_the_instructions_show_a_call_that_can_be_read(name):
    text = FORMATS[name].instructions(TOOLS)
    assert "get_weather" in text
    assert parse_reply(text, name).calls[-1] == ToolCall("tool_name", {"argument_name": "value"})


@every_format
def test_plain_text_is_content(name):
    assert parse_reply("It is {warm} & 3 < 4.\n", name) == Reply("It is {warm} & 3 < 4.")
    assert parse_reply("", name) == Reply()


@every_format
def test_text_around_and_between_blocks_is_kept(name):
    reply = parse_reply(f"One.\n{written(name, DRAFT)}\nTwo.\n{written(name, REAL)}\nThree.", name)
    assert reply == Reply("One.\nTwo.\nThree.", [DRAFT, REAL])


@every_format
def test_a_draft_in_reasoning_is_not_run(name):
    opening, closing = tags(name)
    thought = f"Maybe {written(name, DRAFT)} or not."
    expected = Reply("Go.", [REAL], thought)
    assert parse_reply(f"{opening}{thought}{closing}Go. {written(name, REAL)}", name) == expected
    assert parse_reply(f"{thought}{closing}Go. {written(name, REAL)}", name, in_reasoning=True) == expected
    assert parse_reply(f"{opening}{thought}{closing}No.", name) == Reply("No.", [], thought)


@unframed
def test_reasoning_that_the_prompt_opened_needs_no_flag(name):
    reply = parse_reply(f"{written(name, DRAFT)}{tags(name)[1]}{written(name, REAL)}", name)
    assert reply == Reply("", [REAL], written(name, DRAFT).strip())


@every_format
def test_an_abandoned_draft_does_not_swallow_the_real_call(name):
    opening, closing = tags(name)
    draft = written(name, DRAFT)
    reply = parse_reply(f"{opening}{draft[: draft.index('draft') + 3]} no{closing}{written(name, REAL)}", name)
    assert (reply.calls, reply.errors) == ([REAL], [])


@every_format
def test_mentions_of_the_opener_do_not_spoil_the_call(name):
    opening, closing = tags(name)
    mention = f"I use {FORMATS[name].opener} tags here. "
    reply = parse_reply(f"{opening}{mention * 200}{closing}{mention}{written(name, REAL)}", name)
    assert reply == Reply(mention.strip(), [REAL], (mention * 200).strip())


@every_format
def test_a_call_that_ends_open_reasoning_is_run(name):
    expected = Reply("", [REAL], "Hm.")
    assert parse_reply(f"{tags(name)[0]}Hm.\n{written(name, REAL)}\n", name) == expected
    assert parse_reply(f"Hm.\n{written(name, REAL)}", name, in_reasoning=True) == expected


@every_format
def test_a_call_in_the_middle_of_open_reasoning_is_reported(name):
    reply = parse_reply(f"{written(name, DRAFT)} But wait", name, in_reasoning=True)
    assert (reply.calls, reply.errors) == ([], ["Finish your reasoning before you call a tool."])
    assert parse_reply("Still thinking", name, in_reasoning=True) == Reply(reasoning="Still thinking")


@every_format
@pytest.mark.parametrize("in_reasoning", [False, True])
def test_a_call_that_is_cut_short_is_reported(name, in_reasoning):
    text = written(name, REAL)
    for end in range(text.index("real"), len(text)):
        reply = parse_reply(text[:end], name, in_reasoning=in_reasoning)
        assert reply.calls == [REAL] or (reply.errors and "real"[: end - text.index("real")] in str(reply)), text[:end]


@every_format
def test_tags_and_whitespace_inside_a_string_are_text(name):
    tool_format = FORMATS[name]
    values = [*tags(name), tool_format.opener, tool_format.closer, "</parameter>", "</function>", "</arg_value>"]
    for value in [*values, " ".join(values), "\n  indented\n\n", "", " ", "\\n", "<parameter=n>", "42", "True"]:
        call = ToolCall("f", {"s": value, "n": 1})
        assert parse_reply(written(name, call), name, TOOLS) == Reply(calls=[call]), value
        assert parse_reply("".join(tags(name)) + written(name, call), name, TOOLS) == Reply(calls=[call]), value


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"gemma4"}))  # Gemma's quote token cannot be quoted.
def test_a_whole_call_inside_a_string_is_text(name):
    call = ToolCall("f", {"s": f"Write this:\n{written(name, EVERY_TYPE)}\nand stop.", "n": 2})
    assert parse_reply(written(name, call), name, TOOLS) == Reply(calls=[call])


@every_format
def test_values_that_cannot_be_stored_never_become_arguments(name):
    text = written(name, ToolCall("f", {"l": [7777]}))
    for value in ["NaN", "Infinity", "1e999", "9" * 5000, '"\\ud800"', '"\ud800"', "[" * 5000 + "]" * 5000]:
        reply = check_any_text(text.replace("7777", value), name, TOOLS, False)
        assert reply.calls or reply.errors


@every_format
def test_any_text_gives_a_reply_that_can_be_stored(name):
    @settings(max_examples=40)
    @given(st.lists(st.sampled_from(fragments(name)) | st.text(max_size=3), max_size=25), st.booleans())
    def check(parts, in_reasoning):
        check_any_text("".join(parts), name, TOOLS, in_reasoning)

    check()


def test_unfinished_blocks_are_not_read_over_and_over():
    characters_read = []

    class Greedy(ToolFormat):
        def read_block(self, cursor):
            characters_read.append(len(cursor.text) - cursor.position)
            cursor.position = len(cursor.text)
            raise Malformed("No end.")

    text = "<a></think>" * 5000
    assert parse_reply(text + "<a>", Greedy("greedy", "<a>")).errors
    assert sum(characters_read) < 40 * len(text)


def test_a_registered_format_is_found_by_name(monkeypatch):
    monkeypatch.setattr("tokengym.sdk.parsers.FORMATS", dict(FORMATS))
    register_tool_format(ToolFormat("mine", "<act>", "</act>"))
    register_tool_format(ToolFormat("mine", "<act>", "</act>"))
    assert parse_reply('a</think><act>{"name": "f"}</act>', "mine") == Reply("", [ToolCall("f")], "a")
    with pytest.raises(UsageError, match="already named 'hermes'"):
        register_tool_format(ToolFormat("hermes", "<act>", "</act>"))


def test_a_format_with_its_own_syntax():
    class Shell(ToolFormat):
        def read_block(self, cursor: Cursor):
            cursor.add_call(cursor.name(), cursor.json())

    assert parse_reply('$ f {"s": "real"} $ f oops', Shell("shell", "$")) == Reply(
        "$ f oops", [REAL], errors=["Expected a JSON object."]
    )


def test_an_unknown_format_names_the_nearest():
    with pytest.raises(UsageError, match="Did you mean 'hermes'"):
        parse_reply("", "hermse")


def test_formats_can_be_sent_to_other_processes():
    assert pickle.loads(pickle.dumps(FORMATS)) == FORMATS


def test_the_parsers_do_not_import_vllm():
    code = "import sys, tokengym.sdk.parsers.streaming; sys.exit('vllm' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
