"""The folder of a real `tokengym train` run."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.support.processes import tokengym
from tests.training.toy import CONFIG, metrics
from tokengym import sdk


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    done = tokengym("train", CONFIG, "steps=6", "validation.every=3", "--out", folder, timeout=600)
    assert done.returncode == 0, done.stderr
    return folder


def test_a_click_on_a_curve_opens_that_steps_episodes(page, view, run):
    view(run)
    expect(page.locator("figure h3")).to_contain_text(["Reward", "Length", "Stopped", "Loss", "Entropy", "Logprob gap"])
    rewards = {line["phase"]: line["reward"] for line in metrics(run) if line["step"] == 3}
    point = page.locator("figure").first.locator("[data-step='3']")
    point.hover(force=True)
    told = re.fullmatch(
        r"Step 3: train (.+), validation (.+)\. A click opens step 3\.", page.inner_text("figure output")
    )
    assert list(map(float, told.groups())) == pytest.approx([rewards["train"], rewards["validation"]], abs=0.005)
    point.click(force=True)
    expect(page.locator("#heading")).to_contain_text("step3")
    saved = sdk.load(run / "samples" / "step-3.jsonl")
    shown = page.locator("#rows td:nth-child(4)").all_inner_texts()
    assert list(map(float, shown)) == pytest.approx([episode.reward for episode in saved], abs=0.005)
    page.go_back()
    page.select_option("#file", "episodes/step-2.jsonl.gz")
    played = len(sdk.load(run / "episodes" / "step-2.jsonl.gz"))
    expect(page.locator("#summary")).to_contain_text(f"training step2episodes{played}reward")


def test_one_task_is_followed_across_steps(page, view, run):
    view(run)
    page.locator(".tasks tbody th a").first.click()
    expect(page.locator("article .title button")).to_have_text(["Step 0", "Step 3", "Step 6"])
    episodes = [sdk.load(run / "samples" / f"step-{step}.jsonl")[0] for step in (0, 3, 6)]
    assert len({episode.task_id for episode in episodes}) == 1
    expect(page.locator("article .facts")).to_have_text([f"reward{episode.reward:.2f}" for episode in episodes])
    page.get_by_role("button", name="Step 6").click()
    expect(page.locator("#view aside")).to_contain_text(episodes[2].run_id)
    page.get_by_role("link", name="Curves").click()
    expect(page.locator("figure h3").first).to_have_text("Reward")


def test_curves_grow_with_the_run(page, view, run, tmp_path):
    shutil.copy(run / "run.json", tmp_path)
    view(tmp_path)
    expect(page.locator("#overview")).to_have_text("Waiting for the first step.")
    (tmp_path / "samples").mkdir()
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    for step, count in (0, 1), (3, 5), (6, 9):
        (tmp_path / "metrics.jsonl").write_text("".join(lines[:count]) + '{"phase": "tra')
        shutil.copy(run / "samples" / f"step-{step}.jsonl", tmp_path / "samples")
        expect(page.locator("#summary")).to_have_text(f"step{step}")
        expect(page.locator(".tasks thead th").last).to_have_text(f"Step {step}")
        expect(page.locator("figure").first.locator(".validation circle")).to_have_count(step // 3 + 1)
    expect(page.locator("#problem")).to_be_hidden()
