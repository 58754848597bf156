"""The outline, the keys for turns, faults and matches, and the reader's place among tokens."""

import pytest
from playwright.sync_api import expect

from tests.report.records import best_of_four, write
from tests.support.browser import viewing
from tests.support.scripted_engine import ScriptedEngine, call_text
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Sixty turns, each with a long result. Turn 47 is malformed, and result 30 ends with a needle."""
    hazard_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("long"))
    tool = {"type": "function", "function": {"name": "run", "parameters": {"type": "object", "properties": {}}}}

    async def agent(episode):
        context = episode.open([{"role": "user", "content": "Fix the build."}], [tool])
        for number in range(1, 61):
            turn = await episode.sample(context)
            result = "".join(f"ok {line}\n" for line in range(20)) + ("needle" if number == 30 else "end")
            context = turn.then(*(call.result(result) for call in turn.reply.calls), *turn.reply.error_messages())
        return 1

    def script(turn, request):
        return "<TOOLCALL>[oops</TOOLCALL>" if turn == 46 else call_text("run")

    policy = ScriptedEngine(hazard_tokenizer(), script).policy(tokenizer=str(folder), thinking=False)
    sdk.rollout(None, policy, [{"job": "build"}], agent=agent, max_steps=60, out=folder / "a.jsonl")
    with viewing(folder / "a.jsonl") as viewer:
        yield viewer.url


def turn(page, number):
    return page.locator(f"#view [data-turn='{number}']")


def test_the_outline_and_the_keys_lead_to_a_fault_and_both_views_keep_the_turn(page, url):
    page.goto(url)
    expect(page.locator("#outline .chips button")).to_have_count(60)
    expect(page.locator("#outline .faults button")).to_have_text(["⚠ 47 malformed call"])
    expect(page.locator(".rest summary").first).to_have_text("13 more lines")
    expect(page.locator("[data-role=tool] pre").first).not_to_contain_text("end", use_inner_text=True)
    for key, number in ("f", 47), ("n", 48), ("p", 47), ("p", 46), ("2", 46), ("n", 47), ("1", 47):
        page.keyboard.press(key)
        if key in "12":
            expect(page.locator(".tokens" if key == "2" else ".episode")).to_be_visible()
        expect(turn(page, number)).to_be_in_viewport()
        expect(page.locator("#outline [aria-current=true]")).to_contain_text(str(number))
    turn(page, 12).evaluate("seam => seam.scrollIntoView()")
    page.keyboard.press("2")
    expect(page.locator(".tokens [data-turn='12']")).to_be_in_viewport()


def test_a_match_in_a_long_result_is_unfolded_and_shown(page, url):
    page.goto(f"{url}/#search=NEEDLE")
    expect(page.locator("#view mark")).to_be_in_viewport()
    expect(page.locator("#outline .matching")).to_have_text("30")
    expect(page.locator("#rows .excerpt")).to_contain_text("returned in turn 30")
    page.get_by_role("button", name="3", exact=True).click()
    expect(page.locator("#view mark")).not_to_be_in_viewport()
    page.keyboard.press("m")
    expect(page.locator("#view mark")).to_be_in_viewport()


def test_a_resting_mouse_leaves_the_keyboard_its_place(page, url):
    page.goto(f"{url}/#view=tokens")
    page.locator("[data-turn='2'] .token").first.hover()
    expect(page.locator(".token.current")).to_have_count(1)
    starts = page.locator(".stretch").evaluate_all("all => all.map(one => one.querySelector('.token').dataset.index)")
    place = starts.index(page.get_attribute(".token.current", "data-index"))
    for _ in range(12):
        page.keyboard.press("Shift+ArrowRight")
        page.wait_for_timeout(120)  # Chromium tells a page what is under a resting mouse a moment after a scroll.
    assert page.evaluate("document.getElementById('view').scrollTop") > 500
    assert page.get_attribute(".token.current", "data-index") == starts[place + 12]


def test_a_fault_in_another_branch_is_marked_and_reached(page, view, tmp_path):
    episode = best_of_four(tmp_path)
    leaf = next(n for n in range(4, 24) if n not in {turn.parent for turn in episode.turns} | {episode.final})
    episode.turns[leaf].finish_reason = "length"
    view(write(tmp_path / "a.jsonl", [episode]))
    expect(page.locator("#turns .faulty b")).to_have_text(f"{leaf + 1}!")
    page.keyboard.press("f")
    expect(turn(page, leaf + 1)).to_contain_text("cut off")
    expect(turn(page, leaf + 1)).to_be_in_viewport()
