"""Every row of a source is a task, or the source is refused. Large ones are read as they are played."""

import collections
import datetime
import itertools
import json
import random
import re
import sys
from dataclasses import dataclass, make_dataclass
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from tests.support.served import app_of, served
from tokengym import sdk
from tokengym.cli.main import app
from tokengym.environments import Environment, Opening, Reply, Step
from tokengym.environments.tasks import reading
from tokengym.errors import UsageError

ROWS = [{"text": f"Question {number}", "level": number % 3} for number in range(3000)]


@dataclass
class Question:
    text: str
    level: int = 1


class Loose(Environment):
    blocking = False

    def start(self):
        return Opening([{"role": "user", "content": str(self.task)}])

    def step(self, reply):
        return Step(done=True)

    def solve(self, rng):
        return Reply("Done.")


class Quiz(Loose):
    task: Question


async def answering(episode):
    return 0.0


def play(tasks, env=Quiz, **options):
    options |= {"agent": answering} if env is None else {}
    return [episode.task for episode in sdk.rollout(env, sdk.Policy.solver(), tasks, **options)]


@pytest.fixture
def saved(tmp_path):
    def saved(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return saved


@pytest.mark.parametrize("env", [Quiz, None])
@pytest.mark.parametrize(
    "lines",
    [
        ["List five fruits", "Sum: 3 and 4", "Thanks"],
        ["Report on it:", "", "Why", "How"],
        ["Hello, world", "Yes, please"],
        ["Summarise this, text, briefly", "Thanks"],
        ["red cat dog"],
        ["3,1,2", "5,4,6"],
        ['"Stop"', "wait;", ";"],
    ],
)
def test_each_line_of_a_text_file_is_a_task(saved, env, lines):
    tasks = play(saved("a.txt", "\n".join(lines)), env)
    assert [list(task.values()) for task in tasks] == [[line] for line in lines if line]


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('text\n"# Write a sort function"\nThanks\n', ["# Write a sort function", "Thanks"]),
        ('text,level\n"# Write a sort function",\nThanks,2\n', ["# Write a sort function", "Thanks"]),
        ('"# Write it"\nHello, world\nThanks\nBye\n', ["# Write it", "Hello, world", "Thanks", "Bye"]),
        ("# mine\ntext,level\nOne,1\n# hard ones\nTwo,2\n", ["One", "Two"]),
        ("Paris;;\n;;\nTokyo;;\n", ["Paris", "Tokyo"]),
        ("My quiz,\ntext,level\nOne,1\n", ["One"]),
    ],
)
def test_each_row_of_a_sheet_is_a_task(saved, content, texts):
    assert [task["text"] for task in play(saved("a.csv", content))] == texts


def test_an_infinite_cell_is_the_same_in_the_record_and_when_served(saved):
    class Bounded(Loose):
        task: make_dataclass("Bound", [("most", float, 1.0)])

    with served(app_of(Bounded)) as url:
        for env in (Bounded, url):
            (episode,) = sdk.rollout(env, sdk.Policy.solver(), saved("a.csv", "most\ninf\n"))
            assert (episode.task, episode.messages[0]["content"]) == ({"most": "inf"}, "Bound(most=inf)")


def test_a_header_with_an_unnamed_index_is_no_title(tmp_path):
    pd.DataFrame(ROWS[:3]).to_csv(tmp_path / "a.csv")
    assert [task["text"] for task in play(tmp_path / "a.csv", Loose)] == [row["text"] for row in ROWS[:3]]


@pytest.mark.parametrize(
    ("env", "name", "content", "message"),
    [
        (Quiz, "a.txt", "Thanks\n# Write a sort function\n", "line 2: this may be a comment or a task"),
        (Quiz, "a.csv", "text\nThanks\n# Write a sort function\n", "line 3: this may be a comment or a task"),
        (Quiz, "a.csv", "text,level\nThanks,1\n# Write a sort function,\n", "line 3: this may be a comment"),
        (Quiz, "a.txt", "List five fruits\n\nText\nThanks\n", "line 1: this looks like a task"),
        (Quiz, "a.csv", "Add them up,2\ntext,level\nThanks,1\n", "line 1: this looks like a task"),
        (Quiz, "a.csv", "Add them up,\ntext,level\nThanks,\n", "line 1: this looks like a task"),
        (Quiz, "a.csv", "text\nOne\ntext\n", "line 3: 'text' may be the header again"),
        (Quiz, "a.csv", "Prompts\nOne\nTwo\n", "line 1: 'Prompts' may be a heading"),
        (Loose, "a.csv", "What is 1+1?,2\nWhat is 2+2?,4\n", "line 1: this looks like a task"),
        (Loose, "a.csv", "Asked,Wanted\nquestion,answer\nWhy?,So\n", "line 1: .*line 2 looks like it"),
        (Loose, "a.csv", "Exported,2026-01-01\nq,a\nWhy?,So\n", "line 1: .*needs a header"),
        (Loose, "a.csv", "prompt\nHello, world\nYes, please\n", "line 1: this looks like a task"),
    ],
)
def test_a_line_that_may_be_a_task_is_never_passed_over(saved, env, name, content, message):
    with pytest.raises(UsageError, match=message):
        play(saved(name, content), env)


def test_wordle_takes_a_column_called_word_also_when_served(saved):
    expected = [{"ID": "1", "custom_target": "chump"}, {"ID": "2", "custom_target": "crane"}]
    sheet = saved("a.csv", "Monday's words\nID,Word\n1,CHUMP\n2,crane\n")
    assert (
        play(sheet, "wordle")
        == play(pd.DataFrame({"ID": ["1", "2"], "Word": ["chump", "crane"]}), "wordle")
        == expected
    )
    with served(app_of("wordle")) as url:
        assert play(sheet, url) == expected
        assert len(play(saved("a.txt", "My word list\n# easy\nchump\ncrane\n"), url)) == 2


def test_the_generic_code_names_no_built_in_environment():
    root = Path(reading.__file__).resolve().parents[1]
    files = [path for part in ("core", "rewards", "tasks", "checking") for path in (root / part).glob("*.py")]
    marks = re.compile("wordle|bfcl|helpdesk|custom_target|possible_answer|berkeley", re.IGNORECASE)
    assert [path.name for path in files if marks.search(path.read_text())] == ["names.py"]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def parquet(path, rows=ROWS):
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=1300)
    return path


def shards(path):
    for number in range(2):
        parquet(path.parent / f"train-{number}.parquet", ROWS[1500 * number : 1500 * (number + 1)])
    return path.parent


def json_lines(path):
    path.write_text("\n\n".join(map(json.dumps, ROWS)))
    return path


SOURCES = {
    "DataFrame": lambda path: pd.DataFrame(ROWS),
    "Arrow": lambda path: pa.Table.from_pylist(ROWS),
    "Dataset": lambda path: datasets.Dataset.from_list(ROWS),
    "Parquet": parquet,
    "shards": shards,
    "large JSON Lines": json_lines,
    "xlsx": lambda path: workbook(path, Quiz=[["My quiz"], [], ["Text", "Level"], *(list(r.values()) for r in ROWS)]),
}


@pytest.mark.parametrize("form", SOURCES)
def test_every_form_gives_the_same_tasks_in_the_same_order(tmp_path, monkeypatch, form):
    monkeypatch.setattr(reading, "LAZY_BYTES", 1000)
    source = SOURCES[form](tmp_path / "tasks")
    assert play(sdk.Tasks(source).limit(3)) == ROWS[:3]
    assert play(sdk.Tasks(source).sample(40, seed=1)) == play(sdk.Tasks(ROWS).sample(40, seed=1)) != ROWS[:40]
    whole = reading.open_tasks(source, ("text",)).shuffled(1).scan()
    assert sorted(row.value.get("text") or row.value["Text"] for row in whole) == sorted(row["text"] for row in ROWS)


def test_empty_cells_dates_and_bytes_in_a_frame(tmp_path):
    frame = pd.DataFrame({"text": [b"One", b"Two"], "level": [None, 2], "on": [pd.Timestamp(2026, 1, 2), pd.NaT]})
    frame.iloc[[1, 0, 1]].to_parquet(tmp_path / "a.parquet")
    one, two = {"text": "One", "on": "2026-01-02T00:00:00"}, {"text": "Two", "level": 2, "on": None}
    assert (play(frame), play(tmp_path / "a.parquet")) == ([one, two], [two, one, two])


def test_a_header_may_hold_signs_and_years(saved):
    assert play(saved("a.csv", "#,q\n1,Why?\n"), Loose) == [{"#": "1", "q": "Why?"}]
    assert play(saved("a.csv", "question,2025\nWhy?,3\n"), Loose) == [{"question": "Why?", "2025": "3"}]


def test_bytes_in_a_data_set_are_text_at_any_depth(tmp_path):
    rows = [{"text": "čaj".encode(), "turns": [{"say": "дом".encode()}], "photo": {"bytes": b"\xff", "path": "a"}}]
    expected = [{"text": "čaj", "turns": [{"say": "дом"}], "photo": {"bytes": "/w==", "path": "a"}}]
    path = parquet(tmp_path / "a.parquet", rows)
    assert play(path) == play(pd.read_parquet(path)) == play(rows) == expected


def test_text_in_a_code_page_is_refused_in_every_large_source(tmp_path, monkeypatch):
    cells = [b"One", "čaj".encode("cp1250")]
    pq.write_table(pa.table({"text": pa.array(cells).view(pa.string())}), tmp_path / "string.parquet")
    (tmp_path / "a.jsonl").write_bytes(b"".join(b'{"text": "%b"}\n' % cell for cell in cells))
    monkeypatch.setattr(reading, "LAZY_BYTES", 1)
    for source, message in [
        (pd.DataFrame({"text": cells}), "^The DataFrame, row 2, 'text': .*not valid UTF-8"),
        (parquet(tmp_path / "a.parquet", [{"text": cell} for cell in cells]), "row 2, 'text': .*not valid UTF-8"),
        (tmp_path / "string.parquet", "row 2: .*not valid UTF-8"),
        (tmp_path / "a.jsonl", "line 2: .*Save it as UTF-8"),
    ]:
        with pytest.raises(UsageError, match=message):
            play(source)


def test_a_sheet_that_may_go_on_with_the_table_is_not_passed_over(tmp_path):
    with pytest.raises(UsageError, match="has the sheets 'One', 'More'"):
        play(workbook(tmp_path / "a.xlsx", One=[["text", "level"], ["Hi", 1]], More=[["Bye", 2]]))


def test_messages_and_tools_come_out_of_parquet_without_each_others_keys(tmp_path):
    def row(name):
        function = {"name": name, "parameters": {"type": "object", "properties": {name: {"type": "string"}}}}
        messages = [{"role": "system", "content": "Hi.", "name": name}, {"role": "user", "content": "Go."}]
        return {"text": "", "input": messages, "tools": [{"type": "function", "function": function}]}

    first, _ = sdk.rollout(Quiz, sdk.Policy.solver(), parquet(tmp_path / "a.parquet", [row("a"), row("b")]))
    assert (first.messages[:2], first.tools) == (row("a")["input"], row("a")["tools"])


def test_a_workbooks_cells_sheets_and_formulas(tmp_path):
    rows = [["text", "level", "on"], ["# Write it", 2.0, datetime.date(2026, 1, 2)], [0.1 + 0.2]]
    path = workbook(tmp_path / "a.xlsx", Notes=[["By me"]], One=rows)
    with pytest.warns(UserWarning, match="'Notes' is not read"):
        assert play(path) == [{"text": "# Write it", "level": 2, "on": "2026-01-02"}, {"text": "0.3"}]
    workbook(path, One=rows, Two=[["text"], ["Bye"]], Sums=[["text"], ["=1+1"]])
    assert play(f"{path}#Two") == [{"text": "Bye"}]
    with pytest.raises(UsageError, match="Sums, line 2: a formula has no saved value"):
        play(f"{path}#Sums")
    with pytest.raises(UsageError, match="has the sheets 'One', 'Two'"):
        play(workbook(path, One=rows, Two=rows))


def test_what_cannot_be_one_set_of_tasks_is_refused(tmp_path, monkeypatch):
    for name in ("train", "test"):
        parquet(tmp_path / f"{name}.parquet", ROWS[:1])
    (tmp_path / "torn").write_bytes((tmp_path / "train.parquet").read_bytes()[:-20])
    for source, message in [
        (tmp_path, "several splits"),
        (tmp_path / "torn", "Cannot read .* as Parquet"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS[:1])), r"data\['train'\]"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "same name"),
        (pd.DataFrame({"text": []}), "holds no tasks"),
        (sdk.Tasks(), "no end"),
    ]:
        with pytest.raises(UsageError, match=message):
            play(source)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UsageError, match=r'pip install "\.\[data\]"'):
        play(tmp_path / "train.parquet")


def test_a_large_set_is_checked_as_it_is_played(tmp_path):
    rows = [{"text": "Hi", "level": "one" if number == 1500 else "1"} for number in range(20_000)]
    with pytest.raises(UsageError, match=r"a.parquet, row 1501: .*level") as refusal:
        play(parquet(tmp_path / "a.parquet", rows))
    assert len(refusal.value.finished) >= 1000
    with pytest.raises(UsageError, match="row 1501") as refusal:
        play(sdk.Tasks(tmp_path / "a.parquet").limit(10_000))
    assert not refusal.value.finished


def test_a_streaming_data_set_is_read_only_as_far_as_it_is_needed(tmp_path):
    endless = datasets.IterableDataset.from_generator(lambda: ({"text": str(n)} for n in itertools.count()))
    assert play(sdk.Tasks(endless).limit(2)) == [{"text": "0"}, {"text": "1"}]
    assert next(sdk.stream(Quiz, sdk.Policy.solver(), endless, look_ahead=1))[0].task == {"text": "0"}
    short = datasets.Dataset.from_list(ROWS[:30]).to_iterable_dataset()
    shuffled = play(sdk.Tasks(short).shuffle(), seed=0, out=tmp_path / "out.jsonl")
    assert shuffled != ROWS[:30] and sorted(shuffled, key=ROWS.index) == ROWS[:30]
    assert play(sdk.Tasks(short).shuffle(), out=tmp_path / "out.jsonl", resume=True) == shuffled


def test_a_shuffle_follows_the_runs_seed_and_the_order_of_the_calls():
    state, tasks = random.getstate(), sdk.Tasks(ROWS)
    assert play(tasks.sample(9), seed=1) == play(tasks.sample(9), seed=1) != play(tasks.sample(9), seed=2)
    assert play(tasks.sample(9, seed=5), seed=1) == play(tasks.sample(9, seed=5), seed=2)
    assert sorted(play(tasks.limit(9).shuffle()), key=ROWS.index) == ROWS[:9] and random.getstate() == state


def test_a_mix_keeps_its_shares_and_each_task_its_environment():
    parts = {sdk.Tasks(ROWS[:2], env=Quiz): 2, sdk.Tasks(env="helpdesk"): 1, sdk.Tasks(): 1, sdk.Tasks(["x"]): 0}
    options = {"env_options": {"helpdesk.level": "easy", "max_turns": 3}, "seed": 0}
    batch = sdk.rollout("wordle", sdk.Policy.solver(), sdk.Tasks.mix(parts).limit(12), **options)
    assert collections.Counter(episode.env for episode in batch[:4]) == {"quiz": 2, "helpdesk": 1, "wordle": 1}
    assert [e.task for e in batch if e.env == "quiz"] == [{"env": "quiz"} | row for row in ROWS[:2] * 3]
    assert len({episode.task_id for episode in batch}) == 8 and None not in [episode.reward for episode in batch]
    groups = sdk.stream("wordle", sdk.Policy.solver(), sdk.Tasks.mix(parts), look_ahead=1, **options)
    assert [group[0].env for group in itertools.islice(groups, 12)] == [episode.env for episode in batch]
    for weights in ({sdk.Tasks(): -1}, {sdk.Tasks(): 0}, {sdk.Tasks(): float("nan")}, [sdk.Tasks()]):
        with pytest.raises(UsageError, match="mix"):
            sdk.Tasks.mix(weights)


def test_the_commands_sample_and_mix(saved, tmp_path):
    words = saved("a.txt", "chump\ncrane\nmoist\nbuild\n")

    def run(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout

    flags = ["--tasks", 6, "--mix", f"wordle@{words}=2", "--mix", "helpdesk=1", "--shuffle", "--seed", 3]
    written = [json.loads(line) for line in run("tasks", "function_calling", *flags).splitlines()]
    run("rollout", "function_calling", "--engine", "solver", "--out", tmp_path / "out.jsonl", *flags)
    assert [episode.task for episode in sorted(sdk.load(tmp_path / "out.jsonl"), key=lambda e: e.group)] == written
    assert collections.Counter(task["env"] for task in written) == {"wordle": 4, "helpdesk": 2}
    assert len(run("tasks", "--tasks", words, "--shuffle", "--limit", 3).splitlines()) == 3
