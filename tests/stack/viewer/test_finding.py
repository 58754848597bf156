"""Finding out what a run does: the search, the comparison, and a hack that is traced from the reward curve."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.report.records import call, hacked_run, record, talk, write, write_rewards


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return hacked_run(tmp_path_factory.mktemp("run"))


def test_a_hack_is_found_from_the_reward_curve_and_traced_to_its_first_step(page, view, run):
    """Nothing is typed: each step follows what the page offers."""
    view(run)
    box = page.locator("figure svg").first.bounding_box()
    page.mouse.move(box["x"] + 0.33 * box["width"], box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.96 * box["width"], box["y"] + 50)
    page.mouse.up()
    expect(page.locator("#summary")).to_contain_text("step 3 → step 12")
    top = page.locator(".behaviour tbody tr").first
    expect(top).to_contain_text("0.0% → 95.0%")
    expect(top.locator(".good")).to_be_visible()
    expect(page.locator(".behaviour tr", has_text="let me check").locator(".good, .bad")).to_have_count(0)
    top.get_by_role("link").click()
    expect(page.locator(".found")).to_contain_text("first found at step 6, in 4 of 200 episodes (2.0%)")
    expect(page.locator("figure h3").first).to_have_text("Share of episodes that match")
    page.locator(".found a").click()
    expect(page.locator("#rows tr")).to_have_count(4)
    expect(page.locator("#view mark")).to_have_text('submit {"answer": "*"}')
    expect(page.locator("#view mark")).to_be_in_viewport()


def test_a_first_step_is_not_claimed_where_earlier_ones_are_deleted(page, view, run, tmp_path):
    view(shutil.copytree(run, tmp_path / "pruned", ignore=shutil.ignore_patterns("step-[1-8].jsonl.gz")), "search=*")
    expect(page.locator(".found")).to_contain_text("The training steps before 9 are not saved")


def test_errors_that_hide_a_fall_give_no_verdict(page, view, tmp_path):
    write_rewards(tmp_path / "old.jsonl", [[1, 0]] * 10)
    write_rewards(tmp_path / "new.jsonl", [[1, None]] * 10)
    view(tmp_path, "file=new.jsonl&against=old.jsonl")
    expect(page.locator("#overview")).to_contain_text("win rate50.0% → 100.0% (10 not scored)")
    verdicts = page.get_by_text("no verdict, given the episodes with no score")
    expect(verdicts).to_contain_text(["+0.50 [", "+50.0% ["])
    expect(verdicts.first).to_have_css("font-weight", "400")


def test_the_curves_of_learning_and_their_scroll_after_back(page, view, run):
    view(run)
    titles = ["Reward", "Loss", "KL from the reference", "Entropy", "Logprob gap", "Warm start: loss"]
    expect(page.locator("figure h3")).to_contain_text(titles)
    expect(page.locator("figure").last.locator("text").last).to_have_text("150")
    cell = page.locator(".tasks tbody td a").last
    cell.scroll_into_view_if_needed()
    scrolled = page.locator("#overview").evaluate("pane => pane.scrollTop")
    cell.click()
    expect(page.locator("#summary")).to_contain_text("validation at step12episodes16, a sample of 200")
    expect(page.locator("#summary")).not_to_contain_text("start")
    page.go_back()
    expect(cell).to_be_in_viewport()
    assert page.locator("#overview").evaluate("pane => pane.scrollTop") == scrolled > 300


def test_a_search_tells_what_was_called_from_what_a_task_asks_for(page, view, tmp_path):
    task = {"customer": "Please help me with my order from last week", "wishes": [{"action": "refund_order"}]}
    replies = [call("refund_order", order=1), "Should I use Refund_Order?", "No."]
    episodes = [talk(n, 0, 1, replies[n % 3], task=task, env="helpdesk") for n in range(10)]
    view(write(tmp_path / "a.jsonl", [*episodes, record(10, 0, 1, env="math", task={"env": "math"})]))
    label = page.locator("#rows .task").first
    expect(label).to_have_text(task["customer"])
    assert label.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
    page.fill("#search", "refund_order")
    expect(page.locator("#scopes button")).to_have_text(["All 7", "Said 3", "Called 4", "Task fields 10"])
    page.get_by_role("button", name="Said").click()
    expect(page.locator("#rows mark")).to_have_text(["Refund_Order"] * 3)
    expect(page.locator("#view mark")).to_have_count(0)
    page.get_by_role("button", name="Called").click()
    expect(page.locator("#view mark")).to_have_text("refund_order")
    page.fill("#search", "")
    page.fill("#search", "helpdesk")
    expect(page.locator("#rows tr")).to_have_count(10)


def test_two_runs_list_every_changed_task_with_its_episodes_side_by_side(page, view, tmp_path):
    for name, wins in ("old", range(7)), ("new", range(7, 19)):
        episodes = [talk(n, s, float(n in wins), f"I am {name}.") for n in range(20) for s in range(2)]
        write(tmp_path / f"{name}.jsonl", episodes)
    view(tmp_path, "file=new.jsonl")
    page.select_option("#against", "old.jsonl")
    expect(page.locator(".changes h3")).to_have_text(["Better on 12", "Worse on 7"])
    expect(page.locator(".changes a")).to_have_text([str(n) for n in [*range(7, 19), *range(7)]])
    page.locator(".changes a").last.click()
    expect(page.locator("article [data-role=assistant] .text")).to_have_text(["I am old.", "I am new."] * 2)
    page.get_by_role("button", name="old.jsonl, sample 1").click()
    expect(page.locator("#heading")).to_contain_text("group6sample1")
    expect(page.locator("#file")).to_have_value("old.jsonl")


def test_a_large_group_and_many_steps_can_be_read_to_their_end(page, view, tmp_path):
    (tmp_path / "samples").mkdir()
    (tmp_path / "run.json").write_text('{"format": 1}')
    write_rewards(tmp_path / "samples" / "step-0.jsonl", [[1] * 100])
    for step in range(1, 70):
        write_rewards(tmp_path / "samples" / f"step-{step}.jsonl", [[1]])
    view(tmp_path, "file=samples/step-0.jsonl")
    titles = page.locator("article .title button")
    for tab, name, size in ("Group", "Sample", 100), ("Across steps", "Step", 70):
        page.get_by_role("tab", name=tab).click()
        expect(titles).to_have_text([f"{name} {n}" for n in range(64)])
        page.get_by_role("button", name="Later").click()
        expect(titles).to_have_text([f"{name} {n}" for n in range(64, size)])
        expect(page.get_by_role("button", name="Earlier")).to_be_enabled()
