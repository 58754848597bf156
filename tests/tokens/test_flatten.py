import itertools
import json

import datasets
import msgspec
import pytest

from tests.support.scripted_engine import ScriptedEngine, wordle_script
from tests.support.tokenizers import HAZARD_TEMPLATE, hazard_tokenizer
from tests.tokens.conversations import TOOLS, Reference
from tests.tokens.families import tokenizer_for
from tests.tokens.tapes import CALL, format_for, trained, user
from tokengym import sdk, testing
from tokengym.environments.core.messages import Reply, ToolCall
from tokengym.errors import UsageError
from tokengym.sdk.records.trajectory import Trajectory

GUESS = ToolCall("submit_guess", {"word": "crane"}, "c00000000")
MESSAGES = [
    user("Go."),
    Reply("", [GUESS], "first thought").to_message(),
    GUESS.result("ok"),
    Reply("ONE", [], "second thought").to_message(),
    user("More."),
    Reply("TWO", [], "third thought").to_message(),
]
HERMES = '<tool_call>\n{"name": "submit_guess", "arguments": {"word": "crane"}}\n</tool_call>'
GLM = "<tool_call>submit_guess\n<arg_key>word</arg_key>\n<arg_value>crane</arg_value>\n</tool_call>"
HARMONY = ' to=functions.submit_guess<|channel|>commentary json<|message|>{"word": "crane"}<|call|>'
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
MISTRAL = '[TOOL_CALLS][{"name": "submit_guess", "arguments": {"word": "crane"}, "id": "c00000000"}]'


def record(messages):
    required = {"run_id": "r", "env": "e", "task": {}, "task_id": "t", "group": 0, "sample": 0, "reward": 1.0}
    return Trajectory(**required, stop_reason="done", on_policy=True, messages=messages, tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hazards", f"{CALL}\n<SPECIAL_12>ONE\n<SPECIAL_12>TWO\n<SPECIAL_12>"),
        ("smollm2", f"{CALL}<|im_end|>ONE<|im_end|>TWO<|im_end|>"),
        ("qwen3", f"{HERMES}<|im_end|>ONE<|im_end|><think>\nthird thought\n</think>\n\nTWO<|im_end|>"),
        ("glm4moe", "\n<think></think>\n".join(["", f"{GLM}<|observation|>", "ONE<|user|>", "TWO<|user|>"])),
        (
            "gptoss",
            f"{HARMONY}{FINAL}ONE<|end|>{ANALYSIS}third thought<|end|><|start|>assistant{FINAL}TWO<|return|>",
        ),
        (
            "moving_tools",
            f"{MISTRAL}</s>ONE</s>TWO</s>",
        ),
    ],
)
def test_the_mask_covers_the_assistants_turns_in_the_templates_own_rendering(name, expected):
    flat = sdk.flatten(record(MESSAGES), tokenizer_for(name))
    (segment,), reference = flat.segments, Reference(format_for(name))
    assert trained(segment, tokenizer_for(name)) == expected
    closed = MESSAGES + [user("More.")] * (name in ("hazards", "glm4moe"))
    assert segment.token_ids == reference.ids(reference.text(closed, prompt=False))[: len(segment.token_ids)]
    assert (flat.on_policy, set(segment.logprobs), segment.loss_mask[-1]) == (False, {0.0}, 1)


def test_a_last_turn_keeps_its_calls_where_the_template_would_take_it_for_a_prefill():
    (segment,) = sdk.flatten(record(MESSAGES[:2]), hazard_tokenizer()).segments
    assert trained(segment, hazard_tokenizer()) == f"{CALL}\n<SPECIAL_12>"


def test_a_solvers_records_become_training_data_without_their_example_turns():
    batch = sdk.rollout("wordle", sdk.Policy.solver(), tasks=3, seed=0, env_options={"examples": True})
    flat = sdk.flatten(batch, tokenizer_for("smollm2"))
    for original, episode in zip(batch, flat, strict=True):
        assert original.segments == []
        assert sum(m["role"] == "assistant" for m in episode.messages) > len(episode.turns)
        assert trained(episode.segments[0], tokenizer_for("smollm2")).count("<TOOLCALL>") == len(episode.turns)
    with pytest.raises(UsageError, match="does not name a tokenizer"):
        sdk.flatten(batch)


def test_a_run_is_flattened_with_its_own_settings_and_is_left_as_it_was(tmp_path):
    hazard_tokenizer().save_pretrained(tmp_path)
    engine = ScriptedEngine(hazard_tokenizer(), wordle_script())
    (episode,) = sdk.rollout("wordle", sdk.Policy(engine, tokenizer=tmp_path, thinking=False), max_steps=2)
    flat = sdk.flatten(episode)
    assert (flat.run.thinking, flat.run.history, [turn.spans for turn in flat.turns]) == (False, None, [[], []])
    assert episode.on_policy and all(turn.spans for turn in episode.turns)

    policy = sdk.Policy(engine, tokenizer=tmp_path, chat_template=HAZARD_TEMPLATE + "{# edited #}")
    with pytest.raises(UsageError, match="Pass one as `chat_template`"):
        sdk.flatten(sdk.rollout("wordle", policy, max_steps=1))


def test_an_episode_with_no_turn_gives_no_segment():
    assert sdk.flatten(record(MESSAGES[:1]), hazard_tokenizer()).segments == []


def test_a_record_that_the_first_release_taught_our_syntax_is_flattened_in_it():
    tokenizer = tokenizer_for("qwen2_5")
    engine = testing.ScriptedEngine(['<TOOLCALL>[{"name": "get_game_state", "arguments": {}}]</TOOLCALL>'], tokenizer)
    (episode,) = sdk.rollout("wordle", engine.policy(tool_format="teach:nemotron_json"), max_steps=1)
    expected = sdk.flatten(episode, tokenizer).segments
    episode.run = msgspec.structs.replace(episode.run, tool_format="nemotron_json")
    assert sdk.flatten(episode, tokenizer).segments == expected


def test_a_plain_conversation_is_flattened_as_a_record_of_it_is():
    tokenizer = tokenizer_for("qwen3")
    expected = sdk.flatten(record(MESSAGES), tokenizer).segments
    as_dict = {"messages": MESSAGES, "tools": TOOLS}
    assert sdk.flatten(as_dict, tokenizer).segments == expected
    assert sdk.flatten(MESSAGES, tokenizer).segments == sdk.flatten([MESSAGES], tokenizer)[0].segments != expected
    table = datasets.Dataset.from_list([{"messages": MESSAGES, "tools": json.dumps(TOOLS)}])
    batch = sdk.flatten(itertools.chain(table, [record(MESSAGES), as_dict]), tokenizer)
    assert [episode.segments for episode in batch] == [expected] * 3
    assert batch.to_torch(off_policy=True)["input_ids"].tolist() == [expected[0].token_ids] * 3


def test_a_greeting_and_a_message_of_weight_0_are_context():
    said = [{"role": "assistant", "content": text} for text in ("HELLO", "ONE", "TWO")]
    messages = [said[0], user("Go."), said[1] | {"weight": 0}, user("More."), said[2] | {"weight": 1}]
    (segment,) = sdk.flatten(messages, tokenizer := tokenizer_for("smollm2")).segments
    assert tokenizer.decode(list(itertools.compress(segment.token_ids, segment.loss_mask))) == "TWO<|im_end|>"
    assert "HELLO" in tokenizer.decode(segment.token_ids) and messages[2]["weight"] == 0


def test_the_work_grows_in_line_with_the_turns(monkeypatch):
    chat_format, characters = format_for("qwen3"), []
    encode, render = chat_format.codec.encode, chat_format.template._variables
    monkeypatch.setattr(chat_format.codec, "encode", lambda text: characters.append(len(text)) or encode(text))
    monkeypatch.setattr(
        chat_format.template, "_variables", lambda *given: characters.append(len(str(given[0]))) or render(*given)
    )

    def work(turns):
        characters.clear()
        sdk.flatten(record(MESSAGES[:1] + MESSAGES[1:3] * turns), chat_format)
        return sum(characters)

    assert work(40) < 4.5 * work(10)


def test_a_switch_in_an_earlier_message_still_decides_where_a_turn_starts():
    template = (
        "{% set ns = namespace(quiet=false) %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' and ns.quiet %}Hush. {% endif %}{{ m.content }}<|im_end|>\n"
        "{% if '/quiet' in m.content %}{% set ns.quiet = true %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% if ns.quiet %}Hush.{% endif %}{% endif %}"
    )
    said = [("Go.", "A"), ("Be /quiet", "B"), ("More.", "C"), ("", "D")]
    messages = [each for asked, text in said for each in (user(asked), {"role": "assistant", "content": text})]
    (segment,) = sdk.flatten(messages, tokenizer := tokenizer_for("smollm2"), chat_template=template).segments
    assert trained(segment, tokenizer) == "A<|im_end|> B<|im_end|> C<|im_end|> D<|im_end|>"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("chats.jsonl", "takes episodes, or conversations"),
        ([MESSAGES, {"prompt": "Hi"}], "Conversation 1 must be a list of messages"),
        ([user("Hi")], "no assistant message"),
        ({"messages": MESSAGES, "tools": "["}, "`tools`"),
    ],
)
def test_what_is_no_conversation_is_refused(given, cause):
    with pytest.raises(UsageError, match=cause):
        sdk.flatten(given, hazard_tokenizer())
