"""Supervised training on a user's conversations and on saved episodes."""

import gzip
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from tests.support.tokenizers import hazard_tokenizer
from tests.training.test_muon import needs_muon
from tests.training.test_runs import Killed, dies_after
from tests.training.toy import TOKENIZER, largest_difference, metrics, run, toy_config, weights
from tokengym import sdk
from tokengym.errors import UsageError
from tokengym.training.grpo.curve import draw_curve
from tokengym.training.grpo.dry_run import rehearse
from tokengym.training.grpo.learner import Learner
from tokengym.training.grpo.supervised_data import read_examples

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]
CALL = {"type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
ALONE = ("env=null", "steps=0", TOKENIZER)


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def saved(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.fixture
def chats(tmp_path):
    return saved(tmp_path / "chats.jsonl", [chat("a", "xy"), chat("b", "zw"), chat("c", "xw")])


def test_a_chat_file_is_the_whole_job(tmp_path, chats, monkeypatch):
    monkeypatch.setattr("tokengym.training.grpo.monitor.draw_curve", draw_curve)
    block = f"warm_start={{data: {chats}, validation_data: {chats}, epochs: 80, batch_size: 3, learning_rate: 0.02}}"
    assert {finding.status for finding in rehearse(toy_config(*ALONE, block), tmp_path / "run", False)} <= {
        "ok",
        "warning",
    }
    out = run(tmp_path / "run", *ALONE, block)
    lines = metrics(out)
    assert [(line["phase"], line["step"]) for line in lines] == [("warm_start", 50), ("warm_start", 80)]
    assert lines[-1]["validation_loss"] < 0.1 < lines[0]["loss"]
    policy = sdk.Policy.local(out / "model", temperature=0, max_tokens=5)
    assert [episode.messages[-1]["content"] for episode in sdk.rollout(None, policy, list("abc"), agent=ask)] == [
        "xy",
        "zw",
        "xw",
    ]


async def ask(episode):
    await episode.sample(episode.open([{"role": "user", "content": episode.task["prompt"]}]))
    return 0


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_only_the_assistants_words_and_calls_are_trained(tmp_path, monkeypatch, form):
    messages = [
        {"role": "user", "content": "Ask."},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "Result."},
        {"role": "assistant", "content": "Done."},
    ]
    file = saved(tmp_path / "chats", [{"messages": messages, "tools": TOOLS}])
    if form == "parquet":
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist([{"messages": messages, "tools": json.dumps(TOOLS)}]), file
        )
    seen, step = [], Learner.imitation_step
    monkeypatch.setattr(Learner, "imitation_step", lambda *args: seen.extend(args[1]) or step(*args))
    out = run(tmp_path / "run", *ALONE, f"warm_start={{data: {file}, steps: 1, batch_size: 1}}")
    decode, ((segment,),) = AutoTokenizer.from_pretrained(out / "model").decode, [record.segments for record in seen]
    trained = decode([id_ for id_, on in zip(segment.token_ids, segment.loss_mask, strict=True) if on])
    assert trained == '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call><|end|>Done.<|end|>'
    assert decode(segment.token_ids).startswith('tools: [{"type": "function"')


def test_a_runs_episodes_above_a_reward_warm_start_another(tmp_path):
    folder = run(tmp_path / "first", TOKENIZER, "steps=2") / "episodes"
    rewards = [episode.reward for file in sorted(folder.iterdir()) for episode in sdk.load(file)]
    chosen = [episode.reward for _, episode in read_examples(str(folder), 1.0)]
    assert chosen == [reward for reward in rewards if reward >= 1] and 0 < len(chosen) < len(rewards)
    second = run(tmp_path / "second", TOKENIZER, "steps=1", f"warm_start={{data: {folder}, min_reward: 1, steps: 2}}")
    assert [line["phase"] for line in metrics(second)] == ["warm_start", "validation", "train", "validation"]


@pytest.mark.parametrize("optimizer", ["adamw", pytest.param("muon", marks=needs_muon)])
@pytest.mark.parametrize("kind", ["untrained", "lora"])
def test_an_interrupted_warm_start_resumes_bit_for_bit(tmp_path, chats, monkeypatch, kind, optimizer):
    settings = [*ALONE, f"warm_start={{data: {chats}, steps: 7, batch_size: 2, check_every: 2, decay_share: 0.5}}"]
    settings += [f"optimizer={optimizer}"]
    if kind == "lora":
        settings += ["untrained=null", TOKENIZER.replace("tokenizer=", "model="), "lora.rank=2"]
    whole, cut = run(tmp_path / "whole", *settings), tmp_path / "cut"
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Learner, "imitation_step", dies_after(Learner.imitation_step, 5))
        run(cut, *settings)
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "imitation_step", dies_after(Learner.imitation_step, 4))
        run(cut, *settings, resume=True)
    assert metrics(cut) == metrics(whole)
    assert largest_difference(weights(cut / "model"), weights(whole / "model")) == 0
    assert [folder.name for folder in (cut / "checkpoints").iterdir()] == ["warm-start-7"]

    chats.write_text(json.dumps(chat("other", "data")))
    with pytest.raises(UsageError, match=r"warm_start\.data has other contents"):
        run(cut, *settings, resume=True)


@pytest.mark.parametrize(
    ("bad", "more", "message"),
    [
        ({"prompt": "a"}, "", "line 3.*messages"),
        ({"messages": [{"role": "user", "content": "a"}]}, "", "line 3.*assistant"),
        (chat("a", "b" * 3000), "", "line 3 has 3,0.. tokens, and the model's context holds 2,048"),
        (chat("a", "b"), ", min_reward: 1", "chooses among saved episodes"),
    ],
)
def test_bad_data_is_refused_by_its_place(tmp_path, bad, more, message):
    file = saved(tmp_path / "chats.jsonl", [chat("a", "b"), chat("a", "b"), bad, chat("a", "b")])
    with pytest.raises(UsageError, match=message):
        run(tmp_path / "run", *ALONE, f"warm_start={{data: {file}{more}}}")


def test_a_tables_nulls_are_not_taught_as_arguments(tmp_path):
    def row(name, argument):
        tool = {"name": name, "parameters": {"type": "object", "properties": {argument: {"type": "string"}}}}
        call = {"type": "function", "function": {"name": name, "arguments": {argument: "a"}}}
        messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "tool_calls": [call]}]
        return {"messages": messages, "tools": [{"type": "function", "function": tool}]}

    table = pyarrow.Table.from_pylist(rows := [row("weather", "city"), row("add", "x")])
    pyarrow.parquet.write_table(table, tmp_path / "chats.parquet")
    assert [example for _, example in read_examples(str(tmp_path / "chats.parquet"), None)] == rows
    from_table, plain = (sdk.flatten(each, hazard_tokenizer()) for each in (datasets.Dataset(table), rows))
    assert [episode.segments for episode in from_table] == [episode.segments for episode in plain]


def test_gzipped_chats_and_trls_rows_are_read_and_an_older_call_is_refused(tmp_path):
    (file := tmp_path / "chats.jsonl.gz").write_bytes(gzip.compress(json.dumps(chat("a", "b")).encode()))
    assert [example for _, example in read_examples(str(file), None)] == [chat("a", "b")]
    example = chat("a", "b")["messages"]
    rows = [
        {"prompt": [*example, example[0]], "completion": "c"},
        {"messages": [example[0], example[1] | {"weight": 0}, *chat("a", "c")["messages"]]},
    ]
    split, whole = sdk.flatten(rows, hazard_tokenizer())
    assert split.segments == whole.segments
    with pytest.raises(UsageError, match="older form"):
        sdk.flatten([example[0], {"role": "assistant", "function_call": CALL["function"]}], hazard_tokenizer())


def test_a_run_with_a_warm_start_resumes_though_it_lacks_the_newer_settings(tmp_path, chats):
    settings = (*ALONE, f"warm_start={{data: {chats}, steps: 1}}")
    file = run(tmp_path / "run", *settings) / "run.json"
    manifest = json.loads(file.read_text())
    del manifest["settings"]["warm_start.decay_share"], manifest["settings"]["warm_start.warmup_steps"]
    file.write_text(json.dumps(manifest))
    assert metrics(run(tmp_path / "run", *settings, resume=True))[-1]["step"] == 1
