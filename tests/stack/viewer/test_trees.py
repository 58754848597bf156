"""Episodes that are more than one line: branches, seats, notes and labels."""

import pytest
from playwright.sync_api import expect

from tests.report.records import best_of_four, example_agent, record, self_play, write
from tokengym import sdk
from tokengym.sdk.records.branches import branch_to
from tokengym.testing import ScriptedEngine


@pytest.fixture(scope="module")
def episode(tmp_path_factory):
    return best_of_four(tmp_path_factory.mktemp("tokenizer"))


def node(page, number):
    return page.get_by_role("button", name=f"Turn {number + 1},")


def test_each_branch_shows_its_own_turns_and_the_tokens_that_it_trains(page, view, tmp_path, episode):
    view(write(tmp_path / "a.jsonl", [episode]))
    expect(page.locator("#turns button")).to_have_count(24)
    boxes = [node(page, number).bounding_box() for number in range(24)]
    assert len({(box["x"], box["y"]) for box in boxes}) == 24
    assert all(boxes[turn.parent]["x"] < box["x"] for turn, box in zip(episode.turns[4:], boxes[4:], strict=True))

    leaves = sorted(set(range(24)) - {turn.parent for turn in episode.turns})
    for leaf in {episode.final, *leaves[::4]}:
        line = [episode.turns[number] for number in branch_to(episode, leaf)]
        names = [f"Turn {number + 1}" for number in branch_to(episode, leaf)]
        node(page, leaf).click()
        page.keyboard.press("1")
        expect(page.locator(".conversation .seam")).to_contain_text(names)
        expect(page.locator("[data-role=assistant] .text")).to_have_text([t.messages[-1]["content"] for t in line])

        page.keyboard.press("2")
        own = page.locator(".sampled")
        expect(own.locator(".gutter b")).to_have_text(names)
        spans = [span for turn in line for span in turn.spans]
        expect(own.locator(".trained")).to_have_count(trained := sum(span.end - span.start for span in spans))
        expect(page.locator("#tree summary")).to_contain_text(f"trains {trained} of")
        expect(page.locator(".tokens section:not(.closed)")).to_have_count(len({span.segment for span in spans}))
        expect(node(page, leaf)).to_be_focused()
    page.reload()
    expect(own.locator(".gutter b")).to_have_text(names)


def test_the_tree_has_arrow_keys_and_a_clear_focus_ring(page, view, tmp_path, episode):
    view(write(tmp_path / "a.jsonl", [episode]))
    first, second, *_ = branch_to(episode, episode.final)
    sibling = next(number for number, turn in enumerate(episode.turns) if turn.parent == first and number != second)
    node(page, first).focus()
    for key, number in ("ArrowRight", second), ("ArrowDown", sibling), ("ArrowUp", second), ("ArrowLeft", first):
        page.keyboard.press(key)
        expect(page.locator(f".conversation [data-turn='{number + 1}']")).to_be_in_viewport()
        expect(node(page, number)).to_be_focused()
    expect(node(page, first)).to_have_css("outline-offset", "2px")
    border, ring = node(page, first).evaluate(
        "node => ['borderColor', 'outlineColor'].map(name => getComputedStyle(node)[name])"
    )
    assert border != ring


def test_sub_agents_are_roots_of_their_own(page, view, tmp_path):
    tasks = [{"question": "What is 6 times 7?", "answer": 42}]
    policy = ScriptedEngine(lambda prompt: "42" if "helpers" in prompt else "A guess.").policy()
    (episode,) = sdk.rollout(None, policy, tasks, agent=example_agent("sub_agents"), out=tmp_path / "a.jsonl")
    view(tmp_path)
    expect(page.locator("#tree summary")).to_contain_text("4 turns in 4 branches")
    expect(page.locator(".conversation .text")).to_contain_text(["Your helpers wrote", "42"])
    node(page, 1).click()
    expect(page.locator(".conversation .text")).to_have_text([episode.turns[1].messages[0]["content"], "A guess."])


def test_seats_are_shown_together_and_never_share_a_baseline(page, view, tmp_path):
    batch = self_play()
    view(write(tmp_path / "a.jsonl", batch))
    expect(page.locator("#summary")).to_contain_text("episodes6")
    expect(page.locator("#rows .task")).to_have_text(["7", "second7"] * 6)
    scores = {
        (episode.sample, episode.seat): f"reward{episode.reward:.2f}advantage{advantage:+.2f}"
        for episode, advantage in zip(batch, batch.advantages(), strict=True)
    }
    page.get_by_role("tab", name="Seats").click()
    expect(page.locator("article .facts")).to_have_text([scores[0, None], scores[0, "second"]])
    page.get_by_role("button", name="Seat second").click()
    page.keyboard.press("3")
    assert "seat=second" in page.url
    page.reload()
    expect(page.locator("article .facts")).to_have_text([scores[sample, "second"] for sample in range(6)])


def test_notes_and_a_groups_label_are_shown(page, view, tmp_path):
    labelled = record(2**60 + 1, 0, 1, task={"n": 1}, group_label="fix-the-parser", notes={"judge": "It rhymes."})
    view(write(tmp_path / "a.jsonl", [record(0, 0, 1), labelled]))
    page.fill("#search", "parser")
    page.keyboard.press("Enter")
    expect(page.locator("#rows td").first).to_have_text("fix-the-parser / 0")
    expect(page.locator("#heading")).to_contain_text("groupfix-the-parser")
    expect(page.locator(".notes")).to_contain_text("judgeIt rhymes.")
