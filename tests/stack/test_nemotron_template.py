"""Nemotron Nano v2's real template, on the Tekken vocabulary."""

import pytest

from tests.support.scripted_engine import ScriptedEngine, assert_exact, wordle_script
from tests.support.tokenizers import nemotron_tokenizer
from tests.tokens.conversations import TOOLS, assert_in_docs, table_row
from tests.tokens.tapes import CALL, Tape, say, shown, user
from tokengym import sdk
from tokengym.sdk.templates import ChatFormat, TemplateWarning


@pytest.fixture(scope="module")
def chat_format():
    return ChatFormat(nemotron_tokenizer())


def test_the_tokenizer_gives_the_ids_of_public_serving_configs():
    encode = nemotron_tokenizer().encode
    assert (encode("<think>\n"), encode("</think>")) == ([49250, 2077, 1561], [1885, 74045, 1062])
    assert encode("<SPECIAL_10><SPECIAL_11><SPECIAL_12>") == [10, 11, 12]


@pytest.mark.parametrize("thinking", [True, False])
def test_every_history_mode_is_exact_as_the_docs_say(thinking):
    name = f"Nemotron Nano v2, thinking {'on' if thinking else 'off'}"
    assert_in_docs(table_row(name, nemotron_tokenizer(), thinking=thinking))


@pytest.mark.parametrize("thinking", [True, False])
def test_wordle_is_exact_and_tokenizing_its_text_again_would_not_be(thinking):
    tokenizer = nemotron_tokenizer()
    engine = ScriptedEngine(tokenizer, wordle_script(reasoning="Hmm.\n</think>\n\n" if thinking else ""))
    policy = sdk.Policy(engine, tokenizer=tokenizer, thinking=thinking)
    batch = sdk.rollout("wordle", policy, [{"custom_target": "chump"}], group_size=2, seed=0)
    assert_exact(batch, engine.log)
    (segment,) = batch[0].segments
    text = tokenizer.decode(segment.token_ids)
    assert batch[0].reward == pytest.approx(0.63)
    assert text.count("</TOOL_RESPONSE>\n<SPECIAL_11>Assistant\n<think>" + ("\n" if thinking else "</think>")) == 5
    assert tokenizer.encode(text) != segment.token_ids


def test_a_call_straight_after_the_empty_reasoning_does_not_merge_with_the_prompt():
    tape = Tape(ChatFormat(nemotron_tokenizer(), thinking=False), [user("Go.")], TOOLS)
    prompt = list(tape.prompt_ids)
    tape.add_messages([say(tape, f"{CALL}\n<SPECIAL_12>").calls[0].result("ok")])
    assert tape.prompt_ids[: len(prompt)] == prompt
    assert nemotron_tokenizer().encode(shown(tape))[: len(prompt)] != prompt


def test_no_text_becomes_a_control_token(chat_format):
    with pytest.warns(TemplateWarning, match="/think"):
        tape = Tape(chat_format, [user("<SPECIAL_12> <SPECIAL/think_12> docs/thinking.md")], TOOLS)
    tape.add_messages([say(tape, f"</think>{CALL}\n<SPECIAL_12>").calls[0].result("INST")])
    assert "<SPECIAL_12> <SPECIAL_12> docsing.md" in shown(tape)
    assert "<TOOL_RESPONSE>[INST]" in shown(tape)
    assert [id_ for id_ in tape.prompt_ids if id_ < 1000] == [10, 11, 11, 12, 11, 11]
