import gc
import gzip
import random
import time
import warnings
from unittest.mock import ANY

import psutil
import pytest
from fastapi.testclient import TestClient

from tests.report.records import append, best_of_four, played, record, write, write_rewards
from tests.support.tokenizers import hazard_tokenizer, odd_split
from tests.tokens.families import tokenizer_for
from tokengym.errors import UsageError
from tokengym.sdk.records.trajectory import RunSettings, Segment, Turn
from tokengym.server.viewer.app import create_app


def open_viewer(path, **options):
    client = TestClient(create_app(path, **options), base_url="http://127.0.0.1")
    while client.get("/api/summary").json()["loading"]:
        time.sleep(0.01)
    return client


@pytest.mark.parametrize(
    ("query", "numbers"),
    [
        ("", [0, 1, 2, 3, 4]),
        ("only=won", [1, 3, 4]),
        ("only=lost", [0]),
        ("only=gradient", [0, 1, 2]),
        ("only=no_gradient", [3, 4]),
        ("stop_reason=error", [2]),
        ("search=ENGINE+is+down", [2]),
        ("search=task1&descending=true", [4, 3]),
        ("order=reward&descending=true", [1, 3, 4, 0, 2]),
        ("start=3", [3, 4]),
    ],
)
def test_filters_and_orders(tmp_path, query, numbers):
    client = open_viewer(write_rewards(tmp_path / "a", [[0, 2, None], [1, 1]]))
    assert [row["number"] for row in client.get(f"/api/episodes?{query}").json()["rows"]] == numbers


def test_a_browser_brings_the_token_once_and_then_a_cookie(tmp_path):
    path = write_rewards(tmp_path / "a", [[1]])
    browser = TestClient(create_app(path, token="s3cret", loopback_only=False), follow_redirects=False)
    for address in ("/", "/app.js", "/api/episode?run=run", "/?token=", "/?token=wrong", "/?token=%FF"):
        assert browser.get(address).status_code == 401
    assert browser.get("/api/runs", headers={"Host": "viewer:port"}).status_code == 401
    assert browser.get("/api/runs", headers={"Authorization": "Bearer s3cret"}).status_code == 200
    signed_in = browser.get("/?token=s3cret")
    assert (signed_in.status_code, signed_in.headers["location"]) == (303, ".")
    assert "HttpOnly" in signed_in.headers["set-cookie"] and "s3cret" not in signed_in.headers["set-cookie"]
    assert browser.get("/api/episode?run=run").json()["row"]["reward"] == 1
    other = TestClient(create_app(path, token="other", loopback_only=False), cookies=browser.cookies)
    assert other.get("/api/runs").status_code == 401


def test_a_task_in_chat_form_is_known_by_its_question(tmp_path):
    parts = [{"type": "input_text", "text": word} for word in ("Name", "a river.")]
    tasks = [
        {"data_source": "sums", "prompt": [{"role": "system", "content": "Add."}, {"role": "user", "content": "2+2?"}]},
        {"responses_create_params": {"input": [{"role": "user", "content": parts}]}},
    ]
    client = open_viewer(write(tmp_path / "a", [record(group, 0, 1, task=task) for group, task in enumerate(tasks)]))
    for search, labels in [("", ["2+2? · sums", "Name a river."]), ("user", []), ("text", [])]:
        assert [row["task"] for row in client.get(f"/api/episodes?search={search}").json()["rows"]] == labels


def test_an_episode_its_group_and_its_tokens(tmp_path):
    batch = played(tmp_path)
    (tmp_path / "a.gz").write_bytes(gzip.compress(write(tmp_path / "a", batch).read_bytes()))
    client = open_viewer(tmp_path / "a.gz")
    assert client.get(f"/api/episode?run={batch[0].run_id}").json()["board"][:2] == [
        {"guess": "crane", "marks": "G____", "error": None, "result": ANY},
        {"guess": "zzzzz", "marks": None, "error": "Not in the word list.", "result": ANY},
    ]
    group = client.get(f"/api/episode/group?run={batch[0].run_id}&group=1&sample=1").json()["episodes"]
    assert [episode["advantage"] for episode in group] == pytest.approx(batch.advantages()[4:8])
    texts = client.get(f"/api/episode/tokens?run={batch[0].run_id}&group=2&sample=3").json()["texts"][0]
    assert "".join(texts) == hazard_tokenizer().decode(batch[11].segments[0].token_ids)
    assert "😀" in texts


def test_without_a_tokenizer_ids_are_shown_with_the_reason(tmp_path):
    episode = record(0, 0, 1, segments=[Segment([70, 10**6], [0, 1], [0, -1])], run=RunSettings(tokenizer="/gone/away"))
    path = write(tmp_path / "a", [episode])
    tokens = open_viewer(path).get("/api/episode/tokens?run=run").json()
    assert tokens["texts"] is None and "/gone/away" in tokens["problem"]
    tokens = open_viewer(path, tokenizer=hazard_tokenizer()).get("/api/episode/tokens?run=run").json()
    assert tokens["texts"] == [[hazard_tokenizer().decode([70]), "[1000000]"]]


def test_a_folder_offers_its_trajectory_files_and_nothing_else(tmp_path):
    (tmp_path / "runs").mkdir()
    write_rewards(tmp_path / "runs" / "a.jsonl", [[1]])
    write_rewards(tmp_path / "outside.jsonl", [[1]])
    (tmp_path / "runs" / "tasks.jsonl").write_text('{"custom_target": "chump"}\n')
    client = open_viewer(tmp_path / "runs")
    assert [run["name"] for run in client.get("/api/runs").json()] == ["a.jsonl"]
    assert client.get("/api/episodes?file=../outside.jsonl").status_code == 400
    assert client.get("/api/episode?run=run&sample=1").status_code == 400
    assert client.get("/app.py").status_code == 404
    assert client.get("/api/runs", headers={"Host": "elsewhere.example"}).status_code == 403


def test_a_reload_finds_new_episodes_and_a_bad_line_keeps_the_earlier_ones(tmp_path):
    path = write_rewards(tmp_path / "a", [[1]])
    client = open_viewer(path)
    path.write_bytes(write_rewards(path, [[1, 0]]).read_bytes() + b"oops\n")
    summary = client.get("/api/summary?refresh=true").json()
    assert summary["count"] == 2 and "line 3" in summary["problem"]


def test_a_wrong_path_is_refused_before_serving(tmp_path):
    with pytest.raises(UsageError, match="no trajectory file"):
        create_app(tmp_path)
    with pytest.raises(UsageError, match="No such file"):
        create_app(tmp_path / "missing.jsonl")


def test_the_list_keeps_a_group_together(tmp_path):
    episodes = [record(1, 1, 0), record(0, 0, 0, run_id="later"), record(0, 0, 0), record(1, 0, 0)]
    rows = open_viewer(write(tmp_path / "a", episodes)).get("/api/episodes").json()["rows"]
    assert [row["number"] for row in rows] == [2, 3, 0, 1]


def listed(client):
    return [(row["group"], row["sample"], row["reward"]) for row in client.get("/api/episodes").json()["rows"]]


def test_a_file_is_followed_through_appends_cuts_and_swaps(tmp_path):
    """Several changes may fall between two looks, such as a cut and then growth past the old length."""
    rng, path, episodes = random.Random(0), write(tmp_path / "a", []), []
    client = open_viewer(path)
    for group in range(300):
        change = rng.choice(["append", "append", "append", "cut", "swap"])
        if change == "swap":
            episodes = [episode for episode in episodes if rng.random() < 0.8]
            write(tmp_path / "draft", episodes).replace(path)
        else:
            if change == "cut":
                write(path, episodes := episodes[: rng.randint(0, len(episodes))])
            added = [record(group, sample, rng.random(), episode_id=f"{group}-{sample}") for sample in range(3)]
            append(path, *added)
            episodes += added
        if rng.random() < 0.5:
            assert listed(client) == [(e.group, e.sample, e.reward) for e in episodes][:100]


def test_appending_does_not_read_the_earlier_lines_again(tmp_path):
    path = write_rewards(tmp_path / "a", [[1]] * 50)
    client = open_viewer(path)
    with path.open("rb+") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"\0" * 300)
    append(path, record(50, 0, 1))
    summary = client.get("/api/summary").json()
    assert (summary["count"], summary["report"]["episodes"], summary["problem"]) == (51, 51, None)


def test_a_file_saved_by_an_editor_is_followed(tmp_path):
    path = write_rewards(tmp_path / "a", [[1, 0]])
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n").rstrip())
    client = open_viewer(path)
    assert len(listed(client)) == 2 and client.get("/api/episode?run=run").json()["task_id"] == "task0"
    with path.open("ab") as file:
        file.write(b"\r\noops\r\n")
    assert "line 3 is not" in client.get("/api/summary").json()["problem"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_no_file_is_left_open(tmp_path, pack):
    path = write_rewards(tmp_path / "a", [[1]])
    path.write_bytes(pack(path.read_bytes()))
    gc.collect()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        assert open_viewer(path).get("/api/episode?run=run").is_success
        gc.collect()
    assert caught == [] and str(path) not in [file.path for file in psutil.Process().open_files()]


def test_lines_that_share_an_address_can_each_be_opened(tmp_path):
    client = open_viewer(write(tmp_path / "a", [record(0, 0, 1), record(0, 0, 2)]))
    addresses = [row["address"] for row in client.get("/api/episodes").json()["rows"]]
    given = [{name: value for name, value in address.items() if value} for address in addresses]
    assert [client.get("/api/episode", params=each).json()["row"]["reward"] for each in given] == [1, 2]
    assert "no sample 3" in client.get("/api/episode?run=run&sample=3").json()["error"]


def test_a_folder_says_what_is_wrong_with_each_run(tmp_path):
    good = write_rewards(tmp_path / "late.jsonl", [[1]]).read_bytes()
    for name, content in {
        "late.jsonl": good + b"oops\n",
        "cut.jsonl.gz": gzip.compress(good)[:30],
        "binary.jsonl": b"\xff\xfe\0",
        "empty.jsonl": b"",
        "tasks.jsonl": b'{"format": "sonnet"}\n',
        ".partial/step-0.jsonl": good,
        "newer/run.json": b'{"format": 2}',
        "other/run.json": b'{"name": "not ours"}',
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    client = open_viewer(tmp_path)
    client.get("/api/summary?file=late.jsonl")
    problems = {run["name"]: run.get("problem") for run in client.get("/api/runs").json()}
    assert problems.pop("empty.jsonl") is None
    reasons = {"late.jsonl": "line 2", "cut.jsonl.gz": "Cannot read", "binary.jsonl": "line 1", "newer/": "upgrade"}
    assert problems.keys() == reasons.keys() and all(reasons[name] in problems[name] for name in reasons)
    for name, reason in ("binary.jsonl", "line 1"), ("tasks.jsonl", "not a trajectory"):
        with pytest.raises(UsageError, match=reason):
            create_app(tmp_path / name)


def test_curves_survive_a_run_that_diverged_and_a_damaged_line(tmp_path):
    (tmp_path / "samples").mkdir()
    (tmp_path / "run.json").write_text('{"format": 1}')
    (tmp_path / "metrics.jsonl").write_text(
        '{"phase": "warm_start", "step": 9, "won": 0.1}\n'
        '{"phase": "train", "step": 1, "reward": 1, "won": 0.5, "episodes": 6, "errors": 2, "truncated": 0.5}\n'
        '{"phase": "train", "step": 2, "reward": NaN}\n[]\n'
    )
    write(tmp_path / "samples" / "step-1.jsonl", [record(0, 0, None), record(1, 0, 0, stop_reason="length")])
    training = open_viewer(tmp_path).get("/api/training?file=./").json()
    reward, wins, errors, unfinished, reasons, warm = (curve["series"] for curve in training["curves"])
    assert (reward["train"], wins["train"], unfinished["train"]) == ([[1, 1], [2, None]], [[1, 0.5]], [[1, 5 / 8]])
    assert warm == {"check": [[9, 0.1]]}
    assert errors["train"] == [[1, 2 / 8]] and training["curves"][1]["title"] == "Win rate, errors left out"
    assert [task["steps"]["1"]["errors"] for task in training["tasks"]] == [1, 0]
    assert reasons == {"length": [[1, 0.5]], "error": [[1, 0.5]]} and "line 4" in training["problem"]


def test_each_reply_is_shown_with_its_own_turn(tmp_path):
    episode = best_of_four(tmp_path)
    client = open_viewer(write(tmp_path / "a", [episode]))
    for number, turn in enumerate(episode.turns):
        messages = client.get(f"/api/episode?run={episode.run_id}&turn={number}").json()["messages"]
        assert {each["turn"]: each["parts"][0]["text"] for each in messages}[number] == turn.messages[-1]["content"]
    assert "no turn 25" in client.get(f"/api/episode?run={episode.run_id}&turn=24").json()["error"]


def test_an_older_record_whose_first_turns_are_lost(tmp_path):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    client = open_viewer(write(tmp_path / "a", [record(0, 0, 1, messages=messages, turns=[Turn(), Turn()])]))
    assert [message["turn"] for message in client.get("/api/episode?run=run").json()["messages"]] == [None, 1]
    assert client.get("/api/episode?run=run&turn=0").json()["messages"] == []


@pytest.mark.parametrize("kind", ["byte-level", "first", "legacy"])
def test_tokens_read_back_however_characters_are_split(tmp_path, kind):
    tokenizer, rng = tokenizer_for("hazards", kind), random.Random(0)
    pieces = [" ", "  ", "the", "\n", "é", "\xad", "\xa0", "鬱", "𓀀", "🦩", "\ufffd", "Ā", "<0xF0>x"]
    texts = ["a" + "".join(rng.choices(pieces, k=30)) for _ in range(20)]
    rows = [odd_split(tokenizer, text, rng) for text in texts]
    flamingo, end = odd_split(tokenizer, "🦩", rng), [tokenizer.eos_token_id]
    rows.append(flamingo[:2] + end + flamingo[3:] + flamingo)  # cut off, and then a stray byte
    segments = [Segment(ids, [0] * len(ids), [0.0] * len(ids)) for ids in rows]
    client = open_viewer(write(tmp_path / "a", [record(0, 0, 1, segments=segments)]), tokenizer=tokenizer)
    *whole, broken = client.get("/api/episode/tokens?run=run").json()["texts"]
    assert ["".join(each) for each in whole] == texts
    assert broken == ["", "\ufffd", tokenizer.eos_token, "\ufffd", "", "", "", "🦩"]
