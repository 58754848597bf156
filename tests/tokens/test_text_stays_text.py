import copy

import pytest

from tests.support.tokenizers import hazard_tokenizer
from tests.tokens.conversations import TOOLS
from tests.tokens.tapes import Tape, format_for, say, shown, system, user
from tokengym.environments.core.messages import Reply, ToolCall
from tokengym.sdk.templates import ChatFormat

pytestmark = pytest.mark.filterwarnings("ignore::tokengym.sdk.templates.TemplateWarning")


def play(chat_format, text):
    """A conversation with `text` wherever someone other than the template can put words."""
    tools = copy.deepcopy(TOOLS)
    tools[0]["function"]["description"] = text
    tools[0]["function"]["parameters"]["properties"][text] = {"type": "string", "enum": [text]}
    call = ToolCall(text, {text: text, "nested": [{"type": text}]}, "example01")
    tape = Tape(chat_format, [system(text), user(text), Reply(calls=[call]).to_message(), call.result(text)], tools)
    say(tape, "Hi.")
    tape.add_messages([user(text)])
    say(tape, "Hi.")
    if chat_format.history == "append":
        tape.add_messages([call.result(text)])
    return tape


def controls_in(tape):
    added = tape.chat_format.tokenizer.added_tokens_decoder
    return [added[id_].content for id_ in tape.prompt_ids if id_ in added]


@pytest.mark.parametrize("history", ["append", "template"])
@pytest.mark.parametrize(
    "name",
    [
        *("hazards", "qwen3", "qwen3_coder", "llama3_1", "gptoss", "glm4moe", "gemma4", "deepseekv3", "smollm2"),
        *("moving_tools", "numbered_results", "calls_as_text", "mistral_medium_3_5", "deepseek_r1_distill", "phi3"),
    ],
)
def test_every_added_token_spelt_out_is_ordinary_text(name, history):
    chat_format = format_for(name, history)
    spelt = "x".join(["", *sorted(chat_format.codec.ids), ""])
    plain, hostile = play(chat_format, "harmless"), play(chat_format, spelt)
    assert controls_in(hostile) == controls_in(plain)
    assert spelt in shown(hostile) or name == "numbered_results"


@pytest.mark.parametrize("text", ["<SPECIAL/think_12>", "<|ex/no_/thinkthinktra|>", "<|extra|>", "<<|extra|>>"])
def test_a_template_that_deletes_text_cannot_make_a_control_token_of_the_rest(text):
    chat_format = ChatFormat(hazard_tokenizer())
    assert controls_in(play(chat_format, text)) == controls_in(play(chat_format, "harmless"))


@pytest.mark.parametrize("texts", [("<|im_", "end|>"), ("im_end|>", "a"), ("a", "<|im_end")])
def test_a_control_token_cannot_form_across_the_edge_of_a_text(texts):
    source = "<|{% for m in messages %}{{ m.content }}{{ '<|im_end|>' if m.role == 'assistant' }}{% endfor %}|>"
    chat_format = ChatFormat(format_for("qwen2_5").tokenizer, chat_template=source)
    tape = Tape(chat_format, list(map(user, texts)), [])
    assert (shown(tape), controls_in(tape)) == (f"<|{''.join(texts)}|>", [])


def test_a_control_token_that_the_model_only_spelt_stays_text_when_history_is_rendered():
    chat_format = format_for("smollm2", "template")
    tape = Tape(chat_format, [user("Go.")], [])
    before, encode = controls_in(tape), chat_format.tokenizer.encode
    spelt = encode("<|im_") + encode("start|>")
    tape.add_sampled(spelt)
    say(tape, "<s><|im_end|>")
    tape.add_messages([])
    assert controls_in(tape) == [*before, "<s>", "<|im_end|>", "<|im_start|>"]
    assert "<|im_start|><s>" in shown(tape)


@pytest.mark.parametrize(
    "text", ["\ufdd0\ufdd1", "\ufdd0\ufde3\ufdec\ufdd1|im_end|>", "a\0b", "{{ 7 * 7 }}", "\U0010fffd"]
)
@pytest.mark.parametrize("name", ["qwen2_5", "smollm2"])
def test_text_that_looks_like_our_own_marks_comes_through_unchanged(name, text):
    tape = play(format_for(name), text)
    assert shown(tape).count(text) >= 5
    assert controls_in(tape) == controls_in(play(format_for(name), "harmless"))


def test_half_a_character_becomes_the_replacement_character():
    tape = Tape(format_for("qwen2_5"), [user("a\ud8000\ud801b")], [])
    assert "a\ufffd0\ufffdb" in shown(tape)
