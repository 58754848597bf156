import warnings

import pytest

from tests.tokens.families import tokenizer_for
from tests.tokens.tapes import chatting, format_for, opened, played, say, shown, system, trained, user
from tokengym.errors import TemplateError
from tokengym.sdk.templates import ChatFormat, TemplateWarning


@pytest.mark.parametrize(
    ("name", "thinking", "ending"),
    [
        ("hazards", None, "Assistant\n<think>\n"),
        ("hazards", True, "Assistant\n<think>\n"),
        ("hazards", False, "Assistant\n<think></think>"),
        ("qwen3", True, "assistant\n"),
        ("qwen3", False, "assistant\n<think>\n\n</think>\n\n"),
        ("deepseekv3_v5", True, "<think>"),
        ("deepseekv3_v5", False, "</think>"),
    ],
)
def test_one_option_serves_switches_and_variables_in_every_turn(name, thinking, ending):
    tape = opened(name, thinking=thinking)
    assert shown(tape).endswith(ending)
    say(tape, "Hi.")
    tape.add_messages([user("More.")])
    assert shown(tape).endswith(ending)
    assert "/no_think" not in shown(tape)


@pytest.mark.parametrize("name", ["qwen2_5", "smollm2", "qwen3_thinking_2507"])
def test_a_template_that_ignores_the_option_is_refused(name):
    with pytest.raises(TemplateError, match="Leave `thinking` unset"):
        ChatFormat(tokenizer_for(name), thinking=False)


def test_a_switch_in_a_later_message_lasts_until_the_next_one():
    tape = opened("hazards")
    for text, thinks in [("a /no_think", False), ("b", False), ("c /think", True), ("d", True), ("/no_think", False)]:
        say(tape, "Hi.")
        tape.add_messages([user(text)])
        assert tape.in_reasoning == thinks


def test_text_that_the_template_alters_gives_a_warning():
    with pytest.warns(TemplateWarning, match="'/think'"):
        assert "docsing.md" in shown(opened("hazards", messages=[user("Read docs/thinking.md")]))
    with pytest.warns(TemplateWarning, match="'/think'"):
        opened("hazards", thinking=False, messages=[user("Overrule the option /think")])
    tape = opened("hazards")
    say(tape, "Hi.")
    with pytest.warns(TemplateWarning, match="'/no_think'"):
        tape.add_messages([user("See a/no_thinking")])


def test_a_deliberate_switch_and_a_tool_result_give_none():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tape = opened("hazards", messages=[system("Be brief. /no_think"), user("Go.")])
        say(tape, "Hi.")
        tape.add_messages([{"role": "tool", "content": "docs/thinking.md"}])
    assert shown(tape).endswith("[docs/thinking.md]</TOOL_RESPONSE>\n<SPECIAL_11>Assistant\n<think></think>")


@pytest.mark.parametrize(
    ("name", "thought", "closing"),
    [
        ("hazards", "hmm", "\n</think>\n\n"),
        ("qwen3", "<think>\nhmm", "\n</think>\n\n"),
        ("gptoss", "<|channel|>analysis<|message|>hmm", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("mistral_medium_3_5", "[THINK]hmm", "[/THINK]"),
    ],
)
def test_reasoning_is_closed_with_the_templates_own_untrained_words(name, thought, closing):
    format_for(name).check_thinking_budget()
    tape, tokenizer = opened(name), tokenizer_for(name)
    ids = tokenizer.encode(thought)
    tape.add_sampled(ids)
    assert tape.in_reasoning
    tape.close_reasoning()
    tape.close_reasoning()
    assert not tape.in_reasoning
    reply = say(tape, "Yes.")
    assert (reply.reasoning, reply.content) == ("hmm", "Yes.")
    assert shown(tape).endswith(thought + closing + "Yes.")
    episode = played(name, [[*ids, *ids], "Yes."], chatting(1), thinking_budget=len(ids))
    assert trained(episode.segments[0], tokenizer) == thought + "Yes."


@pytest.mark.parametrize(("name", "thinking"), [("smollm2", None), ("hazards", False)])
def test_a_budget_needs_reasoning_to_close(name, thinking):
    with pytest.raises(TemplateError, match="no reasoning to close"):
        format_for(name, thinking=thinking).check_thinking_budget()
