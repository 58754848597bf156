"""A run that is still going, links into it, and what goes wrong."""

import gzip
import random
import threading

import pytest
from playwright.sync_api import expect

from tests.report.records import append, record, talk, write, write_rewards
from tests.support.scripted_engine import ScriptedEngine, wordle_script
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk
from tokengym.errors import EngineError
from tokengym.sdk.records.files import encode


def test_a_run_that_has_just_started_opens_and_fills(page, view, tmp_path):
    view(tmp_path)
    expect(page.locator("#overview")).to_contain_text("no run here yet")
    may_answer = threading.Event()

    def script(turn, request):
        may_answer.wait(120)
        return wordle_script()[turn]

    policy = ScriptedEngine(hazard_tokenizer(), script).policy(thinking=False)
    options = {"group_size": 4, "out": tmp_path / "a.jsonl"}
    (run := threading.Thread(target=sdk.rollout, args=("wordle", policy, 4), kwargs=options)).start()
    try:
        expect(page.locator("#view")).to_have_text("Waiting for the first episode.")
    finally:
        may_answer.set()
        run.join()
    expect(page.locator("#rows tr")).to_have_count(16)
    expect(page.locator("#summary")).to_contain_text("episodes16")
    expect(page.locator(".board")).to_be_visible()


def test_an_empty_file_waits_through_half_a_line(page, view, tmp_path):
    view(path := write(tmp_path / "a.jsonl", []))
    expect(page.locator("#view")).to_have_text("Waiting for the first episode.")
    first, second = encode(record(0, 0, 1)), encode(record(0, 1, 0))
    with path.open("ab", buffering=0) as file:
        for count, part in enumerate([first + second[:40], second[40:]], 1):
            file.write(part)
            expect(page.locator("#rows tr")).to_have_count(count)
            expect(page.locator("#problem")).to_be_hidden()


def test_new_episodes_and_runs_move_nothing_that_is_being_read(page, view, tmp_path, batch):
    first = batch[0]
    path = write(tmp_path / "a.jsonl", [first, *(record(group, 0, 1, run_id=first.run_id) for group in range(-30, 0))])
    view(tmp_path, f"run={first.run_id}&group=0&sample=0")
    page.locator(".opening > summary").click()
    page.keyboard.press("PageDown")
    page.keyboard.press("Escape")
    page.evaluate("getSelection().selectAllChildren(document.querySelector('.call'))")
    chosen, turn = page.locator("#rows [aria-current=true]"), page.locator("[data-turn='1']")
    expect(chosen).to_be_in_viewport()

    def reading():
        return page.url, chosen.bounding_box()["y"], turn.bounding_box(), page.evaluate("getSelection().toString()")

    before = reading()
    append(path, *batch[1:4], *(record(group, 1, 0, run_id=first.run_id) for group in range(-30, -20)))
    write_rewards(tmp_path / "b.jsonl", [[1]])
    expect(page.locator("#rows tr")).to_have_count(44)
    expect(page.locator("#file option")).to_have_text(["a.jsonl", "b.jsonl"])
    expect(page.locator("#heading")).to_contain_text(f"advantage{batch.advantages()[0]:+.2f}")
    expect(chosen).to_be_focused()
    assert reading() == before and before[-1]


def test_the_place_holds_while_hundreds_of_episodes_end_out_of_order(page, view, tmp_path):
    waiting = [record(group, sample, 1) for group in range(80) for sample in range(8) if group != 60]
    random.Random(0).shuffle(waiting)
    path = write(tmp_path / "a.jsonl", [*(record(60, sample, 1) for sample in range(8)), *waiting[:60]])
    view(path, "run=run&group=60&sample=2")
    chosen = page.locator("#rows [aria-current=true]")
    expect(chosen).to_be_in_viewport()
    chosen.evaluate("row => row.scrollIntoView({block: 'center'})")
    height = chosen.bounding_box()["y"]
    for start in range(60, len(waiting), 143):
        append(path, *waiting[start : start + 143])
        expect(page.locator("#count")).to_contain_text(f"of {8 + start + 143}")
        assert chosen.bounding_box()["y"] == pytest.approx(height, abs=1)
    page.keyboard.press("j")
    expect(page.locator("#heading")).to_contain_text("group60sample3")
    page.reload()
    expect(chosen).to_be_in_viewport()
    page.locator("#rows tr").last.click()
    group, sample = map(int, page.locator("#rows tr").last.locator("td").first.inner_text().split("/"))
    page.keyboard.press("j")
    expect(page.locator("#heading")).to_contain_text("group{}sample{}".format(*divmod(8 * group + sample + 1, 8)))


def test_editing_or_clearing_a_search_keeps_the_episode_and_the_history(page, view, tmp_path):
    view(write(tmp_path / "a.jsonl", [talk(n, 0, 1, "I give up." if n % 70 == 9 else "Done.") for n in range(300)]))
    title = page.locator("#heading h2")
    expect(title).to_have_text("0")
    page.keyboard.type("/give up")
    expect(page.locator("#rows tr")).to_have_count(5)
    page.locator("#rows tr").nth(3).click()
    expect(page.locator("#view mark")).to_have_text("give up")
    page.fill("#search", "give upon")
    expect(page.locator("#rows tr, #view mark")).to_have_count(0)
    expect(title).to_have_text("219")
    page.fill("#search", "")
    expect(page.locator("#rows [aria-current=true]")).to_be_in_viewport()
    expect(title).to_have_text("219")
    page.go_back()
    expect(page.locator("#search")).to_have_value("give up")
    expect(title).to_have_text("219")


def test_a_linked_folder_is_listed_and_a_link_back_up_is_not(page, view, tmp_path):
    for name in "runs", "elsewhere":
        (tmp_path / name).mkdir()
    write_rewards(tmp_path / "elsewhere" / "a.jsonl", [[1]])
    (tmp_path / "runs" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "runs" / "up").symlink_to(tmp_path)
    (tmp_path / "elsewhere" / "back").symlink_to(tmp_path / "runs")
    view(tmp_path / "runs")
    expect(page.locator("#file option")).to_have_text(["linked/a.jsonl"])


def test_a_group_grows_in_place(page, view, tmp_path):
    view(path := write(tmp_path / "a.jsonl", [record(0, 1, 1), record(0, 2, 1)]), "view=group")
    page.get_by_role("button", name="Sample 2").focus()
    append(path, record(0, 0, 0))
    expect(page.locator("article .facts")).to_have_text(["reward0.00advantage-1.00", *["reward1.00advantage+0.50"] * 2])
    expect(page.get_by_role("button", name="Sample 2")).to_be_focused()


def test_a_link_holds_through_a_resume_and_a_renaming(page, view, tmp_path):
    def play(script, **options):
        policy = ScriptedEngine(hazard_tokenizer(), script).policy(thinking=False, retries=0)
        sdk.rollout("wordle", policy, tasks, seed=0, concurrency=1, out=path, **options)

    path, tasks = tmp_path / "a.jsonl", [{"custom_target": word} for word in ("stale", "moist", "crane")]
    outages = [EngineError("The engine is down.")]
    play(lambda turn, request: outages.pop() if outages else wordle_script()[turn])
    view(tmp_path)
    expect(page.locator("#heading")).to_contain_text("error")
    failed = page.url
    page.keyboard.press("j")
    expect(page.locator("#heading h2")).to_have_text("moist")
    link = page.url
    page.goto(failed)

    play(wordle_script(), resume=True)
    assert [episode.group for episode in sdk.load(path)] == [1, 2, 0]
    expect(page.locator("#heading")).to_contain_text("stale✗ lost")
    (tmp_path / "old.jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
    for name in "a.jsonl", "old.jsonl.gz":
        page.goto("about:blank")
        page.goto(link)
        expect(page.locator("#heading h2")).to_have_text("moist")
        expect(page.locator("#file")).to_have_value(name)
        path.unlink(missing_ok=True)


def test_a_link_follows_a_run_whose_name_another_has_taken(page, view, tmp_path):
    write_rewards(tmp_path / "old.jsonl", [[1], [0]])
    write(tmp_path / "a.jsonl", [record(1, 0, 1, run_id="other", task={"n": "new"})])
    view(tmp_path, "file=a.jsonl&run=run&group=1&sample=0")
    expect(page.locator("#heading h2")).to_have_text("1")
    expect(page.locator("#file")).to_have_value("old.jsonl")


def test_a_link_to_what_is_gone_says_so_and_opens_nothing_else(page, view, tmp_path):
    write_rewards(tmp_path / "a.jsonl", [[1, 0]])
    url = view(tmp_path).url
    for address, place, message in [
        ("file=b.jsonl&run=other&group=0&sample=0", "#problem", "“b.jsonl” is gone"),
        ("file=a.jsonl&run=other&group=0&sample=0", "#view", "This episode is gone"),
        ("file=a.jsonl&run=run&group=0&sample=2", "#view", "no group 0, sample 2 of run run"),
        ("file=a.jsonl&run=run&group=0&sample=0&seat=second", "#view", "seat second"),
        ("file=a.jsonl&run=run&group=0", "#view", "cut short"),
        ("file=a.jsonl&episode=1", "#view", "older link"),
    ]:
        page.goto(f"{url}/#file=a.jsonl")
        expect(page.locator("#heading h2")).to_be_visible()
        page.goto(f"{url}/#{address}")
        expect(page.locator(place)).to_contain_text(message)
        expect(page.locator("#heading")).to_be_empty()
        assert page.url.endswith(address)


def test_back_and_forward_move_between_views(page, view, tmp_path):
    write(tmp_path / "b.jsonl", [record(7, 0, 1, run_id="other")])
    write_rewards(tmp_path / "a.jsonl", [[1], [0], [1]])
    view(tmp_path, "file=a.jsonl")
    moves = [
        (lambda: None, "0", "Conversation", 3),
        (lambda: page.keyboard.press("j"), "1", "Conversation", 3),
        (lambda: page.keyboard.press("3"), "1", "Group", 3),
        (lambda: page.keyboard.type("/task2"), "1", "Group", 1),
        (lambda: page.keyboard.press("Enter"), "2", "Group", 1),
        (lambda: page.fill("#search", "") or page.select_option("#file", "b.jsonl"), "7", "Group", 1),
    ]

    def shows(task, tab, rows):
        expect(page.locator("#heading h2")).to_have_text(task)
        expect(page.get_by_role("tab", selected=True)).to_contain_text(tab)
        expect(page.locator("#rows tr")).to_have_count(rows)

    for move, *seen in moves:
        move()
        shows(*seen)
    page.go_back()
    shows("2", "Group", 3)  # the search was emptied, and its episode stayed open
    for _, *seen in reversed(moves[:5]):
        page.go_back()
        shows(*seen)
    page.go_forward()
    shows(*moves[1][1:])


def test_a_folder_lists_damaged_and_newer_runs_with_the_reason(page, view, tmp_path):
    write_rewards(tmp_path / "good.jsonl", [[1]])
    (tmp_path / "damaged.jsonl").write_text('{"format": 1, "run_id": \n')
    (tmp_path / "newer.jsonl").write_text('{"format": 99}\n')
    view(tmp_path)
    expect(page.locator("#file option")).to_contain_text(
        ["line 1 is not a trajectory", "good.jsonl", "a newer tokengym"]
    )
    expect(page.locator("#file")).to_have_value("good.jsonl")
    page.select_option("#file", "newer.jsonl")
    expect(page.locator("#problem")).to_contain_text("has format 99")
    expect(page.locator("#rows tr, #heading h2")).to_have_count(0)
    write_rewards(tmp_path / "newer.jsonl", [[1, 0]])
    expect(page.locator("#rows tr")).to_have_count(2)
    expect(page.locator("#problem")).to_be_hidden()


def test_a_failed_load_leaves_no_other_episode_and_its_banner_clears(page, view, tmp_path):
    path = write(tmp_path / "a.jsonl", [record(0, 0, 1), record(1, 0, 1, tools="none")])
    viewer = view(path)
    expect(page.locator("#view .episode")).to_be_visible()
    page.keyboard.press("j")
    expect(page.locator("#problem")).to_contain_text("Group 1, sample 0 cannot be read")
    expect(page.locator("#view .episode, #heading h2")).to_have_count(0)
    page.keyboard.press("k")
    expect(page.locator("#heading h2")).to_have_text("0")
    expect(page.locator("#problem")).to_be_hidden()

    viewer.terminate()
    expect(page.locator("#problem")).to_contain_text("does not answer")
    expect(page.locator("#view .episode")).to_be_visible()
    viewer.wait()
    view(path, page.url.partition("#")[2], int(viewer.url.rpartition(":")[2]))
    expect(page.locator("#problem")).to_be_hidden()


def test_a_page_past_the_end_says_so(page, view, tmp_path):
    view(write_rewards(tmp_path / "a.jsonl", [[1]] * 150), "start=800")
    expect(page.locator("#view")).to_have_text("This page is past the end of the list, which has 2 pages.")
    page.keyboard.press("[")
    expect(page.locator("#count")).to_contain_text("150 of 150")
    expect(page.locator("#heading h2")).to_have_text("100")
    page.keyboard.press("k")
    expect(page.locator("#heading h2")).to_have_text("99")
