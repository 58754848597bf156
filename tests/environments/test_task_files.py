import gzip
import json
from dataclasses import dataclass, field, make_dataclass
from typing import Literal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokengym.environments import Environment
from tokengym.environments.registry import load
from tokengym.environments.tasks import check_rows, read_tasks
from tokengym.environments.tasks.text_files import read_text
from tokengym.errors import UsageError

WORDLE = load("wordle")
WORDS = [{"custom_target": word} for word in ("chump", "crane", "moist")]
ROWS = [
    {"custom_target": "chump", "max_turns": 6, "notes": "café, then home"},
    {"custom_target": "crane", "max_turns": 4, "notes": "007"},
]
CSV = 'custom_target,max_turns,notes\nchump,6,"café, then home"\ncrane,4,007\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED_AS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no bom": lambda text: text.encode("utf-16-be"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
    "no last line end": lambda text: text.rstrip().encode(),
}


@dataclass
class Question:
    text: str
    level: Literal["easy", "hard"] = "easy"
    weight: float = 1.0
    graded: bool = True
    tags: list[str] = field(default_factory=list)


class Quiz(Environment):
    task: Question


@pytest.fixture
def read(tmp_path):
    def read(name, content, spec=WORDLE):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return check_rows(spec, read_tasks(tmp_path / name, spec.task_fields))

    return read


@pytest.mark.parametrize("saved", SAVED_AS)
def test_encodings(read, saved):
    assert read("a.csv", SAVED_AS[saved](CSV)) == read("a.jsonl", SAVED_AS[saved](JSONL)) == ROWS
    assert read("a.txt", SAVED_AS[saved]("chump\ncrane\nmoist\n")) == WORDS


@pytest.mark.parametrize(
    ("word", "code_page"), [("café", "cp1252"), ("čaj", "cp1250"), ("дом", "cp1251"), ("家", "gbk")]
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_code_page_is_refused_with_its_line_and_the_remedy(read, word, code_page, line_end):
    with pytest.raises(UsageError, match=r"a.csv, line 2: .*Save it as UTF-8"):
        read("a.csv", CSV.replace("café", word).replace("\n", line_end).encode(code_page))


def test_damaged_utf_16_is_refused_with_its_line(read):
    with pytest.raises(UsageError, match="line 3: this is not valid UTF-16"):
        read("a.txt", "\u0a0a\nb\nc".encode("utf-16") + b"\x00")


@pytest.mark.parametrize(
    "text",
    [
        "custom_target;max_turns;notes\nchump;6;café, then home\ncrane;4;007\n",
        "custom_target\tmax_turns\tnotes\nchump\t6\tcafé, then home\ncrane\t4\t007\n",
        "sep=;\ncustom_target;max_turns;notes\nchump;6;café, then home\ncrane;4;007\n",
        "My tasks, March;;\n;;\nCustom Target;MAX-TURNS;notes;\n CHUMP ;6.0;café, then home;\n;;;\nCrane\xa0;4;007;\n",
        ',custom_target,max_turns,notes\n,chump,6,"café, then home"\n,crane,4,007\n',
        'Tasks\nExported,2026-01-01\n\nnotes, customTarget, max_turns\n"café, then home", "chump" , 6\n007, crane, 4\n',
        CSV.replace("crane", "\ufeffcustom_target,max_turns,notes\ncrane"),
        "# made by hand\n" + CSV,
        f"```csv\n{CSV}```\n",
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        json.dumps({"tasks": ROWS}, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        "// mine\n\n" + JSONL.replace("\n", ",\n\n"),
        JSONL.replace("custom_target", " Custom_Target").replace("chump", " Chump").replace("4", '"4"'),
        JSONL.replace("{", '{"word_length": NaN, '),
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_tables_and_json_give_the_clean_rows(read, name, text):
    assert json.dumps(read(name, text), sort_keys=True) == json.dumps(ROWS, sort_keys=True)


@pytest.mark.parametrize(
    "text",
    [
        " CHUMP \n\nCrane\t\nmoist\n\n",
        "chump,\ncrane,\nmoist",
        "chump;;\n;;\ncrane;;\nmoist;;\n",
        '"chump"\n"crane"\n"moist"\n',
        "chump, crane, moist\n",
        "chump crane moist",
        '["chump", "crane", "moist"]',
        "custom_target\nchump\ncrane\nmoist\n",
        "Wordle\n\nCUSTOM_TARGET;\nchump;\ncrane;\nmoist;\n",
        "Word\nchump\ncrane\nmoist\n",
        "My word list\nchump\ncrane\nmoist\n",
        "For Monday\n\nTarget\nchump\ncrane\nmoist\n",
        "# easy\nchump\ncrane\n# hard\nmoist\n",
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_lists_of_words_as_tasks_and_as_word_lists(read, tmp_path, name, text):
    assert read(name, text) == WORDS
    assert load("wordle", {"guesses": tmp_path / name}).options.lexicon(5).guesses == {"chump", "crane", "moist"}


def test_a_word_list_may_be_a_table(tmp_path):
    (tmp_path / "a.csv").write_text("Rank;Word;Count\n1;chump;10\n2;crane;7\n")
    assert load("wordle", {"targets": tmp_path / "a.csv"}).options.lexicon(5).targets == ["chump", "crane"]
    (tmp_path / "a.txt").write_text("chump\ncrane\n\ncr4ne\n")
    with pytest.raises(UsageError, match=r"a.txt, line 4: 'cr4ne'"):
        load("wordle", {"targets": tmp_path / "a.txt"})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "Title\ncustom_traget,notes\nchump,x\n", "line 2: unknown field 'custom_traget'.*'custom_target'"),
        ("a.txt", "custom_traget\nchump\n", "line 1: unknown field 'custom_traget'.*'custom_target'"),
        ("a.csv", "custom_target,max_turn\nchump,3\n", "line 1: .*Did you mean 'max_turns'"),
        ("a.jsonl", '{"custom_target": "chump"}\n\n{"custom_target": "crane", "max_trns": 3}', "line 3: .*'max_turns'"),
        ("a.jsonl", '{"target": "chump"}', "line 1: .*Did you mean 'custom_target' for 'target'"),
        ("a.jsonl", '{"custom_target": "chump", "evn": "wordle"}', "Did you mean 'env'"),
        ("a.txt", "chump\nchmup\n", "line 2: .*'chmup' is not an allowed guess. Did you mean 'chump'"),
        ("a.txt", "cr ane\nchump\nmoist\n", "line 1: .*6 letters"),
        ("a.txt", "12345\nchump\nmoist\n", "line 1: .*not an allowed guess"),
        ("a.json", '[\n{"custom_target": "chump"},\n{"custom_target": "toolong"}]', "line 3: .*7 letters"),
        ("a.txt", "words\nchump\ncrane\n", "line 1: 'words' may be a heading or an entry"),
        ("a.csv", "chump\ncustom_target\ncrane\n", "line 1: this looks like a task"),
        ("a.txt", "custom_traget,notes\nchump,x\n", "line 1: unknown field 'custom_traget'"),
        ("a.csv", "max_turns,6\n\ncustom_target,max_turns\nchump,6\n", "line 1: .*line 3 looks like it"),
        ("a.csv", "guess,6\nchump,4\n", "line 1: this looks like a task"),
        ("a.csv", "chump,6\ncrane,4\n", "header must name"),
        ("a.csv", "custom_target,max_turns\nchump,6\ncrane,4\nTotal,10\n", "line 4: .*totals"),
        ("a.csv", "custom_target,Custom Target\nchump,crane\n", "line 1: two columns"),
        ("a.csv", "custom_target,notes\nchump,a,b\n", "line 2: 3 cells"),
        ("a.csv", 'custom_target,notes\nchump,"open\ncrane,x\n', "line 2: a quote"),
        ("a.csv", "custom_target,max_turns\nchump,six\n", "line 2: .*max_turns`, which is 'six'"),
        ("a.csv", "custom_target,notes\n,lost\n", "line 2: .*missing required field `custom_target`"),
        ("a.jsonl", '{"custom_target": "chump", "custom_target": "crane"}', "line 1: .*given twice"),
        ("a.jsonl", '{"custom_target": "chump", "Custom_Target": "crane"}', "line 1: .*given twice"),
        ("a.jsonl", '{"custom_target": "chump"}\n{"custom_target": "cr', "line 2: this is not valid JSON"),
        ("a.jsonl", '{"custom_target": "chump", "notes": "\\ud800"}', "line 1: .*JSON"),
        ("a.jsonl", '{"custom_target": "chump", "notes": 1e999}', "line 1: .*too large"),
        ("a.jsonl", '{"custom_target": "chump", "tools": [1]}', "line 1: .*malformed"),
        ("a.json", '[{"custom_target": "chump"},', "never closed"),
        pytest.param("a.json", "[" * 100_000, "nested too deeply", id="deep"),
        ("a.csv", "custom_target\n", "holds no tasks"),
        ("a.csv", "", "holds no tasks"),
        ("a.xlsx", b"PK\3\4rest", "workbook"),
        pytest.param("a.gz", gzip.compress(CSV.encode())[:-9], "Cannot read", id="torn gzip"),
        ("a.csv", CSV.encode() + b"moist,3,\xff\n", "line 4: this is not valid UTF-8"),
    ],
)
def test_refusals(read, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(name, content)


def test_the_size_limit_holds_after_unzipping(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"a" * 3 * 2**20))
    with pytest.raises(UsageError, match="limit of 1 MiB"):
        read_text(tmp_path / "a.gz", max_bytes=2**20)


def test_words_that_look_like_markup_or_names_stay_tasks(read):
    words = ["input", "tools", "words", "total"]
    assert read("a.txt", "\n".join(words)) == [{"custom_target": word} for word in words]
    assert read("a.csv", "id,custom_target\n# 1,chump\n") == [{"id": "# 1", "custom_target": "chump"}]


def test_cells_take_the_tasks_types_and_text_is_left_alone(read):
    quiz = load(Quiz)
    table = 'Text,Level,Weight,Graded,Tags,text_id\n"Why, Bob?\n[1]",HARD,2,no,"[""a""]",01\n'
    assert read("a.csv", table, quiz) == [
        {"text": "Why, Bob?\n[1]", "level": "hard", "weight": 2.0, "graded": False, "tags": ["a"], "text_id": "01"}
    ]
    for lines in (["New York", "Paris", "Tokyo"], ["Hello, world", "Yes, please"], ["[a] first", "b; second"]):
        assert read("a.txt", "\n".join(lines), quiz) == [{"text": line} for line in lines]
    assert read("a.csv", "text\nfirst; second\n", quiz) == [{"text": "first; second"}]


def test_rows_name_their_environment_and_lists_are_read_like_files():
    rows = read_tasks([{" ENV": "Wordle ", "custom_target": "CHUMP", "id": np.int64(3)}, "crane"])
    assert [row.env for row in rows] == ["wordle", None]
    assert check_rows(WORDLE, rows) == [
        {"env": "wordle", "custom_target": "chump", "id": 3},
        {"custom_target": "crane"},
    ]


async def test_nemo_gym_rows_load_unchanged_and_set_the_opening(read):
    params = {"input": [{"role": "user", "content": "Go."}], "tools": [{"type": "function", "name": "submit_guess"}]}
    row = {"responses_create_params": params, "word_length": 5, "max_turns": 6, "custom_target": "chump"}
    assert read("a.jsonl", json.dumps(row)) == [row]
    assert read("a.jsonl", json.dumps({"task_id": {"task_id": "1"}, "task_input": row}))[0].items() > row.items()
    opening = await WORDLE.open(row).start()
    assert opening.messages == params["input"] and len(opening.tools) == 1


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*'\n\n,;\t"{}[]:# ', "custom_target", "chump", "word", "6", "sep=", "max_turns"])))
def test_no_file_crashes_the_reader(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "fuzz.csv"
    path.write_text("".join(pieces))
    try:
        tasks = check_rows(WORDLE, read_tasks(path, WORDLE.task_fields))
    except UsageError as error:
        assert "fuzz.csv" in str(error)
    else:
        assert {task["custom_target"] for task in tasks} == {"chump"}


def test_a_decimal_comma_is_read_unless_it_could_mark_thousands(tmp_path):
    class Priced(Environment):
        task: make_dataclass("Item", [("price", float), ("label", str)])

    spec, path = load(Priced), tmp_path / "a.csv"
    path.write_text("Price;Label\n1,5;1,5\n-0,125;b\n1234,567;c\n")
    tasks = check_rows(spec, read_tasks(path, spec.task_fields))
    assert [task["price"] for task in tasks] == [1.5, -0.125, 1234.567] and tasks[0]["label"] == "1,5"
    path.write_text("Price;Label\n1,500;a\n")
    with pytest.raises(UsageError, match=r"line 2: .*'1,500'"):
        check_rows(spec, read_tasks(path, spec.task_fields))
