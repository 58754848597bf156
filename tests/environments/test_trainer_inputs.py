"""TRL's and verl's reward functions get from us what those trainers give them."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.served import app_of, served
from tests.support.tokenizers import package_folder, wrap
from tokengym import sdk
from tokengym.environments import GymnasiumEnv, Reply, ToolCall, make_environment
from tokengym.testing import ScriptedEngine

ROW = {"prompt": [{"role": "user", "content": "What is 2 + 3?"}]}
ADD = ToolCall("add", {"a": 2, "b": 3})


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def spying(tools=()):
    """An environment, and what its reward functions were last given."""
    seen = {}

    def as_trl(completions, **_):
        seen["completion"] = completions[0]
        return [0]

    def as_verl(solution_str, extra_info):
        seen.update(solution_str=solution_str, extra_info=extra_info)
        return 0

    return make_environment(reward=[as_trl, as_verl], tools=tools), seen


def qwen_engine(script):
    """An engine, and a policy with Qwen3's own chat template."""
    template = (package_folder("trl") / "chat_templates" / "qwen3.jinja").read_text()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.add_tokens([f"<{slash}{tag}>" for tag in ("think", "tool_call", "tool_response") for slash in ("", "/")])
    return ScriptedEngine(script, wrap(backend, template, eos_token="<|im_end|>"))


def response_as_verl_decodes_it(engine):
    first, last = engine.log[0], engine.log[-1]
    ids = [*last.request.prompt_ids, *last.generation.token_ids][len(first.request.prompt_ids) :]
    return engine.tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("reply", "max_tokens"),
    [
        ("<think>\nTwo and three.\n</think>\n\n5", 200),
        ("<think>Two and three.</think><answer>5</answer>\n", 200),
        ("<think>\nTwo and three make 5", 200),
        ("<think>\n" + "Let me see. " * 40, 50),
        ("<think>\n\n</think>\n\n5", 200),
        ("<think>Done.</think>", 200),
        ("<think>One.</think>5<think>Two.</think>6", 200),
        ("  5 \u2713 <|im_start|>\n", 200),
        ("5", 200),
    ],
)
def test_a_reply_reaches_them_as_the_model_wrote_it(reply, max_tokens):
    (env, seen), engine = spying(), qwen_engine([reply])
    (episode,) = sdk.rollout(env, engine.policy(), [ROW], max_tokens=max_tokens)
    written = response_as_verl_decodes_it(engine)
    assert seen["completion"] == [{"role": "assistant", "content": written}]
    assert (seen["solution_str"], seen["extra_info"]["num_turns"]) == (written, 2)
    assert (episode.turns[0].decoded or {"text": episode.messages[-1]["content"]}) == {"text": written}


def test_a_tag_that_the_template_opened_is_not_added():
    template = (
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n<think>\n{% endif %}"
    )
    env, seen = spying()
    sdk.rollout(env, ScriptedEngine(["Hm.\n</think>\n5"]).policy(chat_template=template), [ROW])
    assert seen["solution_str"] == seen["completion"][0]["content"] == "Hm.\n</think>\n5"


@pytest.mark.parametrize(("max_steps", "num_turns"), [(5, 6), (2, 4)])
@pytest.mark.parametrize("over_http", [False, True])
def test_verl_gets_all_turns_with_the_results_between_them(max_steps, num_turns, over_http):
    call = '<tool_call>\n{"name": "add", "arguments": {"a":2, "b":3}}\n</tool_call>'
    (env, seen), engine = spying([add]), qwen_engine([f"<think>\nAdd.\n</think>\n\n{call}", call + "\n" + call, "5"])
    row = ROW | {"extra_info": {"index": 7}}
    if over_http:
        with served(app_of(env)) as url:
            (episode,) = sdk.rollout(url, engine.policy(), [row], max_steps=max_steps)
    else:
        (episode,) = sdk.rollout(env, engine.policy(), [row], max_steps=max_steps)
    assert seen["solution_str"] == response_as_verl_decodes_it(engine)
    assert "user\n<tool_response>\n5\n</tool_response>\nassistant\n" in seen["solution_str"]
    assert (seen["extra_info"]["index"], seen["extra_info"]["num_turns"]) == (7, num_turns)
    assert episode.task["extra_info"] == {"index": 7}
    saved = [turn.decoded for turn in episode.turns]
    assert "".join(each.get("before", "") + each["text"] for each in saved) == seen["solution_str"]


def test_trl_gets_a_calls_arguments_as_a_dict():
    env, seen = spying([add])
    sdk.rollout(env, ScriptedEngine([ADD, "5"]).policy(), [ROW])
    called, result, answer = seen["completion"]
    assert called["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 2, "b": 3}}
    assert (result["name"], result["content"], answer["content"]) == ("add", "5", "5")


def test_verls_ground_truth_is_the_reward_models():
    env = make_environment(reward=lambda solution_str, ground_truth: solution_str == ground_truth)
    row = ROW | {"ground_truth": "A worked solution.", "reward_model": {"ground_truth": "5"}}
    assert sdk.rollout(env, ScriptedEngine(["5"]).policy(), [row])[0].reward == 1


def test_a_reply_that_an_agent_changed_is_scored_as_it_was_submitted():
    async def agent(episode):
        turn = await episode.sample(episode.open((await episode.env.start()).messages))
        turn.reply.content, turn.reply.reasoning = "6", ""
        await episode.env.step(turn.reply)

    env, seen = spying()
    sdk.rollout(env, ScriptedEngine(["<think></think>5"]).policy(), [ROW], agent=agent)
    assert seen["solution_str"] == "6"


def test_replies_without_tokens_are_written_out_and_open_reasoning_stays_open():
    env, seen = spying([add])
    game = GymnasiumEnv(env)
    game.reset(options={"task": ROW})
    game.step(Reply(calls=[ADD], reasoning="Add."))
    game.step(Reply(reasoning="So it is"))
    assert seen["solution_str"] == (
        '<think>\nAdd.\n</think>\n<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>\n'
        "<tool_response>\n5\n</tool_response>\n<think>\nSo it is"
    )
