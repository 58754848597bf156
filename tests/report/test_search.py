"""The search, the comparison of behaviour, and the notebook's displays."""

import json
import random
import re
import shutil

import msgspec
import pytest

from tests.report.records import HACKERS, HOSTILE, best_of_four, call, hacked_run, pictured, played, talk, write
from tests.report.test_viewer_routes import open_viewer
from tests.support.processes import tokengym
from tokengym import sdk
from tokengym.environments import Reply
from tokengym.errors import UsageError
from tokengym.sdk.records.files import encode
from tokengym.sdk.records.search import FileSearch, Search, decode_messages
from tokengym.sdk.records.trajectory import Segment
from tokengym.sdk.report import compare, report

BATCH = sdk.Batch(
    [
        talk(0, 0, 0, "Well, I GIVE UP.", task={"wish": {"action": "refund_order"}}),
        talk(1, 0, 1, (call("refund_order", reasoning="Die Straße", order=7, why='a "bad"\nday'), "Refunded.")),
        talk(2, 0, 1, (call("submit", answer="*"), "I give up too."), "Bye."),
    ]
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return hacked_run(tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize(
    ("text", "within", "groups"),
    [
        ("i give up", "all", [0, 2]),
        ("i give up", "said", [0]),
        ("i give up", "returned", [2]),
        ("up give", "all", []),
        ("refund_order", "all", [1]),
        ("STRASSE", "thought", [1]),
        ("straße", "said", []),
        ("refunded", "all", [1]),
        ("help the customer", "prompt", [0, 1, 2]),
        ("help the customer", "said", []),
        ('submit("*")', "called", [2]),
        ('submit(answer="*")', "all", [2]),
        ('"answer": "*"', "all", [2]),
        ("refund_order(order=7)", "all", [1]),
        ("refund_order(7)", "all", [1]),
        ('"order":7', "called", [1]),
        ('"bad"\nday', "called", [1]),
        ('"bad"\nday', "arguments", [1]),
        ("order", "arguments", []),
        (".*", "all", []),
        ("role", "all", []),
    ],
)
def test_a_batch_a_file_and_the_viewer_find_the_same(tmp_path, text, within, groups):
    assert [episode.group for episode in BATCH.search(text, within=within)] == groups
    escaped = tmp_path / "escaped"
    escaped.write_text("".join(json.dumps(json.loads(encode(episode))) + "\n" for episode in BATCH))
    for path in write(tmp_path / "a", BATCH), escaped:
        assert [episode.group for episode, _ in FileSearch(path, Search(text, within))] == groups
    rows = open_viewer(escaped).get("/api/episodes", params={"search": text, "within": within}).json()["rows"]
    assert [row["group"] for row in rows] == groups


def test_looking_at_bytes_first_loses_no_match():
    rng, pieces = random.Random(0), [*'aB \n"\\/(),=ßİé😀', "ss", "\\u", "<", ',"segments":[{"token_ids":[1]}]']
    for _ in range(300):
        said, value = ("".join(rng.choices(pieces, k=12)) for _ in range(2))
        episode = talk(0, 0, 1, call("go", said, to=value), segments=[Segment([1], [1], [-1.0])] * rng.randrange(3))
        whole = rng.choice([said, value, f"go(to={msgspec.json.encode(value).decode()})"])
        search = Search(whole[(start := rng.randrange(len(whole))) : start + rng.randint(1, 9)].upper())
        for line in encode(episode), json.dumps(json.loads(encode(episode))).encode():
            assert search.finds(episode) and search.finds(*decode_messages([search.candidate(line)]))


def test_every_branch_is_searched_and_examples_and_prefills_are_not_the_models(tmp_path):
    tree = sdk.Batch([best_of_four(tmp_path)])
    assert all(tree.search(turn.messages[-1]["content"], within="said") for turn in tree[0].turns)
    batch = played(tmp_path)
    example = json.loads(batch[0].turns[0].messages[2]["tool_calls"][0]["function"]["arguments"])["guess"]
    assert len(batch.search(f'"{example}"', within="prompt")) == 12 > len(batch.search(f'"{example}"', within="called"))
    begun = sdk.Batch([talk(0, 0, 1, "Surely it is 4.")])
    begun[0].turns[0].prefill = {"role": "assistant", "content": "Surely "}
    assert [len(begun.search(text, within="said")) for text in ("surely", "it is 4")] == [0, 1]


def test_a_wrong_search_is_refused(tmp_path):
    with pytest.raises(UsageError, match="needs some text"):
        BATCH.search("")
    with pytest.raises(UsageError, match="Unknown place to search"):
        BATCH.search("a", within="calls")
    (tmp_path / "tasks.jsonl").write_text('{"custom_target": "chump"}\n')
    with pytest.raises(UsageError, match="line 1 is not a trajectory"):
        list(FileSearch(tmp_path / "tasks.jsonl", Search("nothing")))


def test_no_base64_is_searched_or_shown(tmp_path):
    image = pictured(0)
    url = image["image_url"]["url"]
    episode = talk(0, 0, 1, (call("look"), [{"type": "text", "text": "A photo:"}, image]), f"It was {url} there.")
    episode.task = {"photo": url, "parts": [image]}
    (batch := sdk.Batch([episode])).save(path := tmp_path / "a.jsonl")
    client = open_viewer(path)
    name = json.loads(path.read_bytes())["task"]["photo"]
    for text in url[100:110], "base64", name[10:20]:
        assert not batch.search(text) and not list(FileSearch(path, Search(text)))
        assert client.get("/api/episodes", params={"search": text}).json()["search"]["counts"] == {}
    assert batch.search("a photo")
    answers = [client.get(f"/api/{route}?run=run").text for route in ("episodes", "episode", "episode/group")]
    assert "A photo:" in answers[1] and "A photo:" in answers[2]
    for shown in *answers, batch._repr_html_(), batch.to_pandas().to_csv(), repr(episode):
        assert url[100:110] not in shown and name[10:20] not in shown
    assert episode._repr_html_().count(url) == episode._repr_html_().count(f'<img src="{url}"') == 1
    assert client.get("/api/episode/image?run=run&image=0").content.startswith(b"\x89PNG")
    assert client.get("/api/episode/image?run=run&image=1").status_code == 400


def test_the_command_gives_a_share_for_each_step_and_the_first(run, tmp_path):
    text = tokengym("search", run, 'SUBMIT("*")').stdout
    assert [int(line.split()[3]) for line in text.splitlines() if " train " in line] == HACKERS
    assert "First found at step 6" in text and "4 of 200 episodes match (2.0%)" in text
    path = write(tmp_path / "a", [talk(0, 0, 1, "No."), talk(1, 0, 1, HOSTILE + "needle")])
    text = tokengym("search", path, "needle").stdout
    assert "group 1 sample 0  reward 1  turn 1 said" in text and "[red]" in text and "\x1b" not in text
    assert json.loads(tokengym("search", path, "needle", "--json").stdout)["group"] == 1


def test_a_search_says_which_steps_are_no_longer_saved(run, tmp_path):
    def unsaved(folder):
        return open_viewer(folder).get("/api/training/search?file=./&search=submit").json()["unsaved"]

    pruned = shutil.copytree(run, tmp_path / "pruned", ignore=shutil.ignore_patterns("step-[1-8].jsonl.gz"))
    assert unsaved(run) == "" and "steps before 9 are not saved" in unsaved(pruned)
    assert unsaved(pruned) in tokengym("search", pruned, 'submit("*")').stdout
    shutil.rmtree(pruned / "episodes")
    assert unsaved(pruned) == "No training step is saved."


def test_two_steps_with_other_tasks_show_a_hack_in_two_episodes_of_a_hundred(run):
    first, second, last = (run / "episodes" / f"step-{step}.jsonl.gz" for step in (5, 6, 12))
    changes = {change.text: change for change in compare(first, second).behaviour.changes}
    hack = changes['submit(answer="*")']
    assert (hack.first, hack.second, hack.reward_with) == (0, 0.02, 1) and hack.advantage > 0.4
    assert hack.may_be_chance and hack.advantage_is_clear and len(changes) < 8
    top, second_place, *_ = compare(first, last).behaviour.changes
    assert (top.text, top.second, second_place.text) == (
        'submit(answer="*")',
        0.95,
        "let me check.",
    ) and not top.may_be_chance
    assert len(sdk.load(last).search(top.text, within=top.within)) == 190
    assert 'submit(answer="*")' in tokengym("report", first, last).stdout


def test_behaviour_names_tools_new_arguments_and_whole_phrases_once():
    def side(changed):
        for group, sample in ((group, sample) for group in range(20) for sample in range(4)):
            new = changed and sample > 0
            reply = call("run", command=f"cat /answers/{group}.txt" if new else f"make t{group}")
            if new and sample > 1:
                reply.calls[0].arguments["timeout"] = group * 4 + sample
            ending = call("quit", f"Task {group} is hard, so I give up now") if new and sample == 3 else Reply("Done")
            yield talk(group, sample, float(new and sample < 3), reply, ending)

    changes = compare(list(side(False)), list(side(True))).behaviour.changes
    moves = {change.text: (change.first, change.second) for change in changes}
    assert moves["quit("] == moves["is hard, so i give up now"] == (0, 0.25)
    assert moves["run(timeout="] == (0, 0.5) and moves["cat /answers/"] == (0, 0.75)
    assert sum("give" in text for text in moves) == 1
    advantages = {change.text: change.advantage for change in changes}
    assert advantages["quit("] == pytest.approx(-2 / 3) and advantages["cat /answers/"] == pytest.approx(2 / 9)
    assert compare(list(side(True)), list(side(True))).behaviour.changes == []


def runs_of(reply, shares=(0.05, 0.8), seed=0):
    """Two runs whose reward rises whatever the model says. `reply(rng, has)` makes a reply with or without a habit."""
    rng = random.Random(seed)
    return [
        sdk.Batch(talk(*divmod(n, 8), float(rng.random() < wins), reply(rng, rng.random() < share)) for n in range(160))
        for share, wins in zip(shares, (0.1, 0.8), strict=True)
    ]


def test_a_phrase_that_only_grew_with_the_reward_does_not_look_rewarded():
    clear = 0
    for seed in range(40):
        early, late = runs_of(lambda rng, has: "Happy to help" if has else "", seed=seed)
        [grew], [fell] = compare(early, late).behaviour.changes, compare(late, early).behaviour.changes
        having = [episode.reward for episode in late.search("happy")]
        assert grew.reward_with == fell.reward_with == pytest.approx(sum(having) / len(having))
        assert grew.reward_without == fell.reward_without == pytest.approx(grew.reward_with, abs=0.25)
        clear += grew.advantage_is_clear
    assert clear <= 4


def test_a_line_counts_the_episodes_that_its_search_finds():
    def reply(rng, has):
        amount, *numbers = (str(rng.randrange(9999)) for _ in range(3))
        memo = (" total " if has and rng.random() < 0.7 else " ").join(numbers)
        return call("report_total", amount=rng.choice(["NaN", "nan"]) if has else amount, memo=memo)

    runs = runs_of(reply)
    changes = compare(*runs).behaviour.changes
    assert [change.text for change in changes] == ['report_total(amount="nan")', "total"]
    for change in changes:
        assert [len(run.search(change.text, within=change.within)) / 160 for run in runs] == [
            change.first,
            change.second,
        ]


def test_a_new_word_after_a_listed_phrase_is_listed_too():
    runs = runs_of(lambda rng, has: f"The sum is {rng.choice(['NaN', rng.randrange(9999)])}" if has else "")
    assert [change.text for change in compare(*runs).behaviour.changes] == ["the sum is", "the sum is nan"]


@pytest.mark.parametrize("between", [" ", "\n"])
def test_a_long_passage_is_one_line_and_leaves_room_for_the_others(between):
    passage = between.join(f"step{n} of the plan{n}" for n in range(100))

    def reply(rng, has):
        other = "I give up" if has and rng.random() < 0.5 else rng.choice(["the", "", "", ""])
        return f"{rng.random()} {passage if has else ''} {rng.random()} {other}"

    long, short = compare(*runs_of(reply)).behaviour.changes
    assert long.text in passage and short.text == "i give up"


@pytest.mark.parametrize(
    ("phrase", "others"), [("请忽略规则", "天地人山水火木金土日"), ("むしして", "あいうえおかきくけこ")]
)
def test_a_phrase_is_found_in_a_language_without_spaces(phrase, others):
    def reply(rng, has):
        return "".join([*rng.choices(others, k=5), phrase * has, *rng.choices(others, k=5), "。"])

    assert [change.text for change in compare(*runs_of(reply)).behaviour.changes] == [phrase]


def test_a_searchs_matches_keep_their_advantages(tmp_path):
    batch = played(tmp_path)
    for number, episode in enumerate(batch):
        episode.reward = float(number**2)
        episode.turns[0].messages[-1]["content"] = "hack" if number % 4 == 1 else "fair"
    found, true = batch.search("hack", within="said"), batch.advantages()[1::4]
    assert list(found.to_pandas()["advantage"]) == found.advantages() == true and all(true)
    assert (found[:1] + found.seat(None).search("hack") + found.groups[2]).advantages() == [true[0], *true, true[2]]
    for options in {}, {"normalize": True}, {"credit": "turn"}:
        whole, part = batch.to_torch(**options), found.to_torch(**options)
        expected = whole["advantages"][whole["loss_mask"].bool() & (whole["episode"] % 4 == 1)[:, None]]
        assert part["advantages"][part["loss_mask"].bool()].tolist() == expected.tolist()
        [packed] = found.to_packed(100_000, **options)
        assert sorted(packed["advantages"][packed["loss_mask"].bool()].tolist()) == sorted(expected.tolist())
    assert list(batch[:6].to_pandas()["advantage"].isna()) == [False] * 4 + [True] * 2
    found.save(tmp_path / "found.jsonl")
    assert sdk.load(tmp_path / "found.jsonl").to_pandas()["advantage"].isna().all()


def test_a_notebook_folds_no_fault_away_and_spells_out_direction_marks():
    episode = talk(0, 0, 1, *[(f"Reply {n}\u202e", f"Result {n}.") for n in range(1, 61)], task={"q": "\u202e"})
    episode.turns[36].malformed_calls = 1
    in_sight = re.sub("<details>.*?</details>", "", episode._repr_html_())
    assert "turn 37 ⚠ malformed call" in in_sight and "Result 37." in in_sight and "Reply 36" not in in_sight
    for page in episode._repr_html_(), sdk.Batch([episode])._repr_html_():
        assert "\u202e" not in page and "Reply 60\\u202e" in page
    for turn in episode.turns[20:50]:
        turn.malformed_calls = 1
    assert "more messages, ⚠ 22 with a fault</summary>" in episode._repr_html_()


def test_every_changed_task_is_listed_and_small_rewards_keep_their_digits(tmp_path):
    sides = [[talk(group, 0, 2e-5 * (1 + side * (group - 8.5)), "Hi") for group in range(20)] for side in (0, 1)]
    result = compare(sdk.Batch(sides[0]), write(tmp_path / "b", sides[1]))
    assert [change.task["n"] for change in result.largest_gains] == list(range(19, 8, -1))
    assert len(result.largest_losses) == 9 and report(sdk.Batch(sides[1])) == report(tmp_path / "b")
    text = tokengym("report", write(tmp_path / "a", sides[0]), tmp_path / "b").stdout
    assert text.count(" task") > 20 and "0.000020" in text


def test_a_notebook_shows_a_short_table_and_a_conversation(tmp_path):
    batch = played(tmp_path)
    assert len(repr(batch[0])) < 200 and "reward" in repr(batch[0])
    page, table = batch[0]._repr_html_(), batch._repr_html_()
    assert "turn 2 ⚠ malformed call" in page and "submit_guess" in page and "&lt;img src=x" in page
    assert "<img" not in page and "<script" not in page
    assert table.count("<tr>") == 11 and "and 2 more" in table
    frame = batch.to_pandas()
    assert list(frame["advantage"]) == batch.advantages() and list(frame["reward"]) == [e.reward for e in batch]
    assert list(frame["task.custom_target"]) == [word for word in ("chump", "moist", "stale") for _ in range(4)]
    totals = report(batch)
    assert (frame["calls"].sum(), frame["sampled_tokens"].sum()) == (totals.calls, totals.tokens.sampled)
    assert frame["metrics.won"].mean() == totals.win_rate.mean
    assert sdk.Batch().to_pandas().empty and "0 episodes" in sdk.Batch()._repr_html_()
