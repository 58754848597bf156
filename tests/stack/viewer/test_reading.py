"""Reading a finished file: the views, the search and the keys."""

import re

import pytest
from playwright.sync_api import expect

from tests.report.records import HOSTILE, record, write
from tests.support.browser import viewing
from tests.support.tokenizers import hazard_tokenizer
from tests.tokens.families import tokenizer_for
from tokengym import sdk
from tokengym.sdk.records.trajectory import RunSettings
from tokengym.testing import ScriptedEngine


@pytest.fixture(scope="module")
def url(batch, tmp_path_factory):
    failed = record(3, 0, None, error=HOSTILE, task={HOSTILE: HOSTILE}, messages=[{"role": HOSTILE, "content": None}])
    failed.notes, failed.group_label = {HOSTILE: HOSTILE}, HOSTILE
    with viewing(write(tmp_path_factory.mktemp("runs") / "run.jsonl", [*batch, failed])) as viewer:
        yield viewer.url


@pytest.fixture(autouse=True)
def opened(page, url, view):
    """Asks for `view`, so that a test's own viewer still runs at the last check."""
    page.goto(url)
    expect(page.locator("#heading h2")).to_have_text("chump")
    yield
    expect(page.locator("#problem")).to_be_hidden()


def test_the_list_by_keyboard_alone(page, batch):
    expect(page.locator("#rows tr")).to_have_count(13)
    for key in ["j", "ArrowDown", "j", "j", "j", "k"]:
        page.keyboard.press(key)
    expect(page.locator("#heading h2")).to_have_text("moist")
    page.keyboard.type(f"/{batch[8].task_id[:8]}")
    expect(page.locator("#rows tr")).to_have_count(4)
    page.keyboard.press("Enter")
    expect(page.locator("#heading h2")).to_have_text("stale")
    expect(page.locator("#rows tr").first).to_be_focused()
    page.keyboard.press("3")
    expect(page.locator("article")).to_have_count(4)
    page.reload()
    expect(page.locator("article .board")).to_have_count(4)
    assert len({article.bounding_box()["y"] for article in page.locator("article").all()}) == 1


def test_the_board_does_not_rely_on_colour(page):
    first_row = page.locator(".board li").first.locator(".tile")
    expect(first_row.first).to_have_accessible_name("c in place")
    signs = first_row.evaluate_all("tiles => tiles.map(tile => getComputedStyle(tile, '::after').content)")
    assert signs == ['"●"', *['""'] * 4]


def test_tokens_show_the_record(page, batch):
    page.keyboard.press("2")
    segments = batch[0].segments
    expect(page.locator(".tokens section")).to_have_count(len(segments))
    masks = page.locator("pre .token").evaluate_all("tokens => tokens.map(token => +token.matches('.trained'))")
    assert masks == [mask for segment in segments for mask in segment.loss_mask]
    expect(page.locator(".sampled .gutter b")).to_have_text([f"Turn {n + 1}" for n in range(len(batch[0].turns))])
    page.keyboard.press("ArrowRight")
    start = batch[0].turns[0].spans[0].start
    expect(page.locator(".readout")).to_contain_text(f"ID {segments[0].token_ids[start]}")
    expect(page.locator(".readout")).to_contain_text(f"logprob {segments[0].logprobs[start]:.4f}")
    bars = page.locator(".legend .token").evaluate_all("all => all.map(one => getComputedStyle(one).boxShadow)")
    assert len({bar.partition(")")[2] for bar in bars}) == 5


def test_text_is_never_markup(page):
    for key, view in (("1", ".episode"), ("2", ".tokens"), ("3", ".group")):
        page.keyboard.press(key)
        expect(page.locator(view)).to_contain_text(HOSTILE[:60])
        expect(page.locator("body img, body script")).to_have_count(0)
    page.select_option("#stop_reason", "error")
    expect(page.locator("#view .notice")).to_contain_text(HOSTILE[:60])
    expect(page.locator("body img, body script")).to_have_count(0)
    assert page.title().startswith("run.jsonl")


def test_light_and_dark(page):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    backgrounds = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.append(background())
        for key, view in (("1", "episode"), ("2", "tokens"), ("3", "group")):
            page.keyboard.press(key)
            expect(page.locator(f".{view}")).to_be_visible()
    page.keyboard.press("t")
    assert background() == backgrounds[0] != backgrounds[1]


def test_a_single_line_has_no_tree_and_no_further_tabs(page):
    expect(page.get_by_role("tab")).to_have_count(3)
    expect(page.locator("#tree")).to_be_hidden()


def test_a_search_matches_no_fields_name_and_only_the_start_of_a_task_id(page, batch):
    task_id = batch[4].task_id
    for text, rows in ("custom_target", 0), (task_id[:7], 4), (task_id[3:], 0):
        page.fill("#search", text)
        expect(page.locator("#rows .task")).to_have_text(["moist"] * rows)


def test_a_small_window_shows_the_whole_board_and_readout(page):
    expect(page.locator(".board")).to_be_in_viewport(ratio=1)
    expect(page.locator(".seam").first).to_be_in_viewport()
    page.keyboard.press("2")
    page.locator(".sampled .control").first.hover()
    expect(page.locator(".readout")).to_contain_text("logprob")
    assert page.locator(".readout").evaluate(
        """readout => {
            readout.append("  ·  weights step-1000");
            const text = document.createRange();
            text.selectNodeContents(readout);
            const [inner, outer] = [text, readout].map(each => each.getBoundingClientRect());
            return inner.right <= Math.min(outer.right + 1, innerWidth) && inner.bottom <= outer.bottom + 1;
        }"""
    )


@pytest.mark.parametrize(("text", "focused"), [("", "#rows tr >> nth=0"), ("nothing", "#view")])
def test_escape_leaves_an_empty_search(page, text, focused):
    page.keyboard.type(f"/{text}")
    expect(page.locator("#rows tr")).to_have_count(0 if text else 13)
    page.keyboard.press("Escape")
    expect(page.locator(focused)).to_be_focused()


def test_page_down_scrolls_the_episode_from_the_list(page):
    page.locator("#rows tr").first.click()
    page.keyboard.press("PageDown")
    assert page.evaluate("document.getElementById('view').scrollTop") > 400
    page.keyboard.press("PageUp")
    expect(page.locator(".opening")).to_be_in_viewport()


def test_enter_on_a_sample_keeps_the_focus(page):
    page.keyboard.press("3")
    page.get_by_role("button", name="Sample 2").press("Enter")
    expect(page.locator("#heading")).to_contain_text("sample2")
    expect(page.locator("#view .episode")).to_be_visible()
    expect(page.locator("#view")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.locator("#rows tr").nth(2)).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#view")).to_be_focused()


def test_a_large_number_is_not_rounded(page, view, tmp_path):
    view(write(tmp_path / "a.jsonl", [record(0, 0, 1, task={"id": 2**60 + 1}, run=RunSettings(seed=2**60 + 3))]))
    for number in (2**60 + 1, 2**60 + 3):
        expect(page.locator("aside")).to_contain_text(str(number))


def test_zero_has_no_sign(page, view, tmp_path):
    view(write(tmp_path / "a.jsonl", [record(0, 0, -1e-15), record(0, 1, -0.0), record(0, 2, 1e-16)]), "view=group")
    expect(page.locator("article")).to_have_count(3)
    assert set(re.findall(r"[-+]?0\.00\b", page.inner_text("body"))) == {"0.00"}


def test_only_a_flattened_episode_is_called_not_exact(page, view, tmp_path):
    solved = sdk.rollout("wordle", sdk.Policy.solver(), 1, seed=0)
    flattened = sdk.flatten(solved, hazard_tokenizer())[0]
    flattened.sample = 1
    view(write(tmp_path / "a.jsonl", [solved[0], flattened]))
    expect(page.locator("#heading")).to_contain_text("tokensnone")
    page.keyboard.press("j")
    expect(page.locator("#heading")).to_contain_text("tokensnot exact")


def test_tokens_of_a_byte_fallback_tokenizer_read_back(page, view, tmp_path):
    said, tokenizer = "Two  spaces, 🦩🦩 and 𓀀鬱\ufffd🦩\tthen\nmore", tokenizer_for("hazards", "first")
    tokenizer.save_pretrained(tmp_path)

    async def agent(episode):
        await episode.sample(episode.open([{"role": "user", "content": said}]))
        return 1

    policy = ScriptedEngine([said], tokenizer).policy(tokenizer=str(tmp_path), thinking=False)
    (episode,) = sdk.rollout(None, policy, [{}], agent=agent, out=tmp_path / "a.jsonl")
    assert "<0xF0>" in tokenizer.convert_ids_to_tokens(episode.segments[0].token_ids)
    view(tmp_path / "a.jsonl", "view=tokens")
    expect(page.locator("pre .token")).to_have_count(len(episode.segments[0].token_ids))
    shown = "".join(page.locator("pre .token").all_text_contents()).replace("↵", "")
    assert shown == tokenizer.decode(episode.segments[0].token_ids) and shown.count(said) == 2
