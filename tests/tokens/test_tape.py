import copy
from datetime import datetime

import pytest

from tests.tokens.conversations import TOOLS
from tests.tokens.families import tokenizer_for
from tests.tokens.tapes import CALL, Tape, chatting, format_for, opened, played, say, shown, system, trained, user
from tokengym.errors import HistoryError, TemplateError, UsageError
from tokengym.sdk import Generation, rollout
from tokengym.sdk.templates import ChatFormat, template
from tokengym.testing import ScriptedEngine

HERMES_CALL = '<tool_call>\n{"name": "submit_guess", "arguments": {"word": "crane"}}\n</tool_call>'
GLM_CALL = "<tool_call>submit_guess\n<arg_key>word</arg_key>\n<arg_value>crane</arg_value>\n</tool_call>"


@pytest.mark.parametrize("history", ["append", "strict"])
def test_the_next_prompt_keeps_an_odd_split(history):
    tokenizer, tape = tokenizer_for("qwen2_5"), opened("qwen2_5", history)
    sampled = tokenizer.convert_tokens_to_ids([*"crane", "<|im_end|>"])
    assert tokenizer.encode("crane<|im_end|>") != sampled
    before = tape.prompt_ids + sampled
    tape.add_sampled(sampled)
    tape.add_messages([user("Again.")])
    assert tape.prompt_ids[: len(before)] == before


@pytest.mark.parametrize(("history", "segments", "reasonings"), [("append", 1, 3), ("template", 3, 0)])
def test_old_reasoning_stays_or_starts_a_new_row_and_each_answer_appears_once(history, segments, reasonings):
    tape, prompts = opened("qwen3", history), []
    turns = [f"<think>\nhmm\n</think>\n\n{answer}<|im_end|>" for answer in ("ONE", "TWO", "THREE")]
    for turn in turns:
        prompts.append(list(tape.prompt_ids))
        say(tape, turn)
        tape.add_messages([user("More.")])
    assert [shown(tape).count(word) for word in ("ONE", "TWO", "THREE", "hmm")] == [1, 1, 1, reasonings]
    rows = played("qwen3", turns, chatting(3), history=history).segments
    assert len(rows) == segments
    assert "".join(trained(row, tokenizer_for("qwen3")) for row in rows) == "".join(turns)
    assert [row.token_ids[: row.loss_mask.index(1)] for row in rows] == prompts[:segments]


def test_turns_that_are_only_a_call_continue_exactly():
    tape = opened("hazards", thinking=False)
    expected = shown(tape)
    for result in ("first", "second"):
        tape.add_messages([say(tape, f"{CALL}\n<SPECIAL_12>").calls[0].result(result)])
        expected += f"{CALL}\n<SPECIAL_12>\n<SPECIAL_11>User\n<TOOL_RESPONSE>[{result}]</TOOL_RESPONSE>\n"
        expected += "<SPECIAL_11>Assistant\n<think></think>"
    assert shown(tape) == expected


def test_the_newline_after_the_end_token_is_there_and_untrained():
    tape = opened("qwen2_5")
    tape.add_messages([say(tape, f"{HERMES_CALL}<|im_end|>").calls[0].result("ok")])
    say(tape, "Done.<|im_end|>")
    assert "</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>" in shown(tape)
    (segment,) = played("qwen2_5", [f"{HERMES_CALL}<|im_end|>", "Done.<|im_end|>"], chatting(2)).segments
    assert segment.token_ids == tape.prompt_ids
    assert trained(segment, tokenizer_for("qwen2_5")) == f"{HERMES_CALL}<|im_end|>Done.<|im_end|>"


def test_strict_names_the_turn_and_the_index_and_leaves_the_tape_as_it_was():
    tape = opened("qwen3", "strict")
    place = len(tape.prompt_ids)
    tape.add_messages([say(tape, f"<think>\nhmm\n</think>\n\n{HERMES_CALL}<|im_end|>").calls[0].result("ok")])
    say(tape, "<think>\nso\n</think>\n\nDone.<|im_end|>")
    before = list(tape.prompt_ids)
    with pytest.raises(HistoryError, match=f"turn 3 .* token index {place},.*<think>"):
        tape.add_messages([user("More.")])
    assert tape.prompt_ids == before


def test_strict_takes_a_turn_as_it_was_written_where_the_template_has_no_fields_for_it():
    tape = opened("smollm2", "strict")
    reply = say(tape, ' Well. <TOOLCALL>[{"name":"submit_guess","arguments":{"word":"crane"}}]</TOOLCALL>\n<|im_end|>')
    tape.add_messages([reply.calls[0].result("ok")])
    assert shown(tape).endswith(
        "</TOOLCALL>\n<|im_end|>\n<|im_start|>user\nResult: ok<|im_end|>\n<|im_start|>assistant\n"
    )


def test_only_sampled_tokens_are_trained():
    agent = chatting(2, {"role": "assistant", "content": "Limit reached."}, user("Go on."))
    (segment,) = played("qwen2_5", ["Hi.<|im_end|>", "Bye.<|im_end|>"], agent).segments
    assert "Limit reached." in tokenizer_for("qwen2_5").decode(segment.token_ids)
    assert trained(segment, tokenizer_for("qwen2_5")) == "Hi.<|im_end|>Bye.<|im_end|>"


def test_a_turn_with_no_end_token_gets_one_that_is_untrained():
    end = tokenizer_for("qwen2_5").convert_tokens_to_ids("<|im_end|>")
    episode = played("qwen2_5", [Generation([5, 6], [-0.1, -0.2]), [7]], chatting(2))
    (segment,), (span,) = episode.segments, episode.turns[0].spans
    turn = slice(span.start, span.end + 1)
    assert (segment.token_ids[turn], segment.loss_mask[turn]) == ([5, 6, end], [1, 1, 0])
    assert segment.logprobs[turn] == [-0.1, -0.2, 0.0]
    assert segment.token_ids[span.end + 1] != end


@pytest.mark.parametrize(
    ("name", "sampled", "follows"),
    [
        ("hazards", "still thinki", "\n<SPECIAL_12>\n<SPECIAL_11>User\n"),
        ("hazards", "</think>Hi.\n", "<SPECIAL_12>\n<SPECIAL_11>User\n"),
        ("glm4moe", "Hi.", "<|user|>\n"),
        ("glm4moe", "Hi.<|user|>", "\n"),
        ("glm4moe", "<tool_call>broken<|observation|>", "<|user|>\n"),
        ("qwen2_5", "Hi.</s>", "<|im_end|>\n<|im_start|>user\n"),
        ("gptoss", "<|channel|>final<|message|>Hi.<|return|>", "<|start|>user<|message|>"),
        ("gptoss", "<|channel|>final<|message|>H", "<|end|><|start|>user<|message|>"),
        ("llama3_1", "Hi.<|eom_id|>", "<|start_header_id|>user<|end_header_id|>\n\n"),
        ("cohere2", "Hi.", "<|END_RESPONSE|><|END_OF_TURN_TOKEN|><|START_OF_TURN_TOKEN|><|USER_TOKEN|>"),
    ],
)
def test_a_turn_is_closed_once_however_it_ended(name, sampled, follows):
    tape = opened(name)
    before = shown(tape)
    say(tape, sampled)
    tape.add_messages([user("More.")])
    assert shown(tape).startswith(before + sampled + follows + "More.")


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("glm4moe", {"<|user|>", "<|observation|>"}),
        ("gptoss", {"<|return|>", "<|call|>"}),
        ("llama3_1", {"<|eot_id|>", "<|eom_id|>"}),
        ("gemma4", {"<turn|>", "<|tool_response>"}),
        ("llama3_1_v2", {"<|eot_id|>"}),
    ],
)
def test_the_engine_stops_on_the_templates_own_tokens_and_on_eos(name, stops):
    assert set(tokenizer_for(name).convert_ids_to_tokens(list(format_for(name).stop_token_ids))) == stops | {"</s>"}


@pytest.mark.parametrize(
    ("name", "end", "follows"),
    [
        ("hazards", "\n<SPECIAL_12>", "\n<SPECIAL_11>Assistant\n<think>\n"),
        ("qwen3", "<|im_end|>", "\n<|im_start|>assistant\n"),
        ("glm4moe", "<|user|>", "<|assistant|>"),
    ],
)
def test_a_turn_may_be_followed_by_nothing(name, end, follows):
    tape = opened(name)
    say(tape, "Hi." + end)
    tape.add_messages([])
    assert shown(tape).endswith("Hi." + end + follows)


@pytest.mark.parametrize("history", ["append", "template"])
@pytest.mark.parametrize("name", ["hazards", "deepseekv3", "gemma", "moving_tools", "qwen3_5_think", "gptoss", "phi3"])
def test_no_message_is_lost_where_the_template_would_drop_or_refuse_it(name, history):
    opening = [{"role": "developer", "content": "AAA"}, system("BBB"), user([{"type": "text", "text": "CCC"}])]
    tape = opened(name, history, messages=opening)
    assert all(word in shown(tape) for word in ("AAA", "BBB", "CCC"))
    say(tape, "")
    tape.add_messages([system("DDD"), user("EEE"), user("FFF")])
    assert [shown(tape).count(word) for word in ("CCC", "DDD", "EEE", "FFF")] == [1, 1, 1, 1]


@pytest.mark.parametrize("name", ["hazards", "smollm2", "llama3_1", "gptoss", "moving_tools", "deepseekv3", "glm4moe"])
def test_an_opening_may_hold_example_calls_and_is_not_changed(name):
    calls = [
        {"id": f"call_{word}", "type": "function", "function": {"name": "look_up", "arguments": arguments}}
        for word, arguments in (("a", '{"word": "AAA"}'), ("b", '{"word": "BBB'))
    ]
    results = [{"role": "tool", "tool_call_id": f"call_{word}", "content": f"result {word}"} for word in "ab"]
    opening = [user("Go."), {"role": "assistant", "content": None, "tool_calls": calls}, *results, user("Now you.")]
    original = copy.deepcopy(opening)
    text = shown(opened(name, messages=opening))
    assert [text.count(word) for word in ("AAA", "BBB", "result a", "result b", "Now you.")] == [1] * 5
    assert opening == original


def test_results_are_numbered_over_the_whole_conversation():
    tape = opened("numbered_results")
    for _ in range(3):
        tape.add_messages([say(tape, f"{HERMES_CALL}<|end|>").calls[0].result("ok")])
    assert shown(tape).endswith('<|tool|>#3 submit_guess: "ok"<|end|><|assistant|>')


def test_an_episode_keeps_its_date_and_a_new_one_gets_the_new_date(monkeypatch):
    class Clock(datetime):
        today = datetime(2030, 1, 1, 23, 59)

        @classmethod
        def now(cls):
            return cls.today

    monkeypatch.setattr(template, "datetime", Clock)
    tape = opened("numbered_results", "strict")
    say(tape, "Hi.<|end|>")
    Clock.today = datetime(2030, 1, 2)
    tape.add_messages([user("More.")])
    assert "01 January 2030" in shown(tape)
    assert "02 January 2030" in shown(opened("numbered_results", "strict"))


def test_a_fork_and_a_second_opening_are_independent():
    tape = opened("hazards")
    start = list(tape.prompt_ids)
    say(tape, "</think>Hi.\n<SPECIAL_12>")
    fork, before = tape.fork(), list(tape.prompt_ids)
    fork.add_messages([user("More. /no_think")])
    say(fork, "Bye.\n<SPECIAL_12>")
    assert tape.prompt_ids == before
    tape.add_messages([user("Else.")])
    assert shown(tape).endswith("<think>\n")
    assert opened("hazards").prompt_ids == start


@pytest.mark.parametrize(
    ("name", "history", "turn"),
    [
        ("hazards", "append", f"hm</think>{CALL}\n<SPECIAL_12>"),
        ("numbered_results", "append", f"{HERMES_CALL}<|end|>"),
        ("qwen3_5_think", "template", "hm\n</think>\n\nHi.<|im_end|>"),
        ("glm4moe", "strict", f"\n<think></think>\n{GLM_CALL}<|observation|>"),
    ],
)
def test_resuming_from_token_ids_gives_the_same_prompts(name, history, turn):
    messages = [system("Be kind."), {"role": "assistant", "content": "Hello."}, user("Go.")]
    tape = opened(name, history, messages=messages)
    for _ in range(3):
        reply = say(tape, turn)
        messages.append(reply.to_message())
        resumed = Tape(format_for(name, history), messages, TOOLS, tape.prompt_ids)
        answers = [call.result("ok") for call in reply.calls] or [user("More.")]
        messages += answers
        tape.add_messages(answers)
        resumed.add_messages(answers)
        assert resumed.prompt_ids == tape.prompt_ids
        assert say(resumed, turn) == say(tape.fork(), turn)


def test_with_no_tools_a_call_is_only_text():
    reply = say(opened("hazards", tools=[]), f"hm</think>{CALL}\n<SPECIAL_12>")
    assert (reply.reasoning, reply.content, reply.calls, reply.errors) == ("hm", CALL, [], [])


def test_ids_past_the_vocabulary_are_kept_and_have_no_text():
    beyond = [2**31, format_for("qwen2_5").vocab_size]
    episode = played("qwen2_5", [beyond + tokenizer_for("qwen2_5").encode("Hi.<|im_end|>")], chatting(1))
    assert episode.messages[-1]["content"] == "Hi." and 2**31 in episode.segments[0].token_ids


def test_logprobs_are_never_padded():
    engine = ScriptedEngine([Generation([1, 2, 3, 4], [-1.0] * 3)])
    (episode,) = rollout(None, engine.policy(), agent=chatting(1))
    assert "4 token IDs but 3 logprobs" in episode.error and not episode.segments


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "at least one message"),
        ([{"content": "Hi."}], "needs a role"),
        ([user([{"type": "input_audio", "input_audio": {}}])], "must be text"),
        ([user("Hi."), {"role": "assistant", "tool_calls": [{}]}, user("Hi.")], "function's name"),
    ],
)
def test_a_bad_message_is_named(messages, cause):
    with pytest.raises(UsageError, match=cause):
        Tape(format_for("qwen2_5"), messages, [])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "none of the tokenizer's added tokens"),
        ("{{ messages[-1].content }}<|im_end|>", "does not show the assistant's earlier turns"),
        ("{{ 'nothing' }}", "does not show a user's message"),
        ("{% for m in messages[:4] %}{{ m.content }}<|im_end|>{% endfor %}", "cannot be appended"),
        ("{{ raise_exception('Out of order.') }}", "Out of order"),
        ("{% if %}", "not valid Jinja: line 1"),
    ],
)
def test_a_template_that_cannot_be_bridged_is_refused_at_once(source, cause):
    with pytest.raises(TemplateError, match=cause):
        ChatFormat(tokenizer_for("qwen2_5"), chat_template=source)


def test_template_mode_is_the_way_out_that_a_refusal_names():
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
    with pytest.raises(TemplateError, match='set `history` to "template"'):
        ChatFormat(tokenizer_for("qwen2_5"), chat_template=source)
    tape = Tape(ChatFormat(tokenizer_for("qwen2_5"), chat_template=source, history="template"), [user("Go.")], [])
    say(tape, "Hi.</s>")
    tape.add_messages([user("More.")])
    assert shown(tape) == "user: Go.\nassistant: Hi.\nuser: More.\nassistant: "
