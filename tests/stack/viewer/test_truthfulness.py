"""The page says only what is so: of who wrote a token, what is trained, small rewards, boards and images."""

import gzip

import pytest
from playwright.sync_api import expect

from tests.report.records import call, example_agent, pictured, record, talk, write
from tests.support.scripted_engine import GUESSES, call_text
from tests.support.scripted_engine import ScriptedEngine as WordleEngine
from tests.support.tokenizers import hazard_tokenizer
from tests.tokens.families import tokenizer_for
from tokengym import sdk
from tokengym.environments.core.images import image_of
from tokengym.sdk.records.trajectory import RunSettings, Segment
from tokengym.sdk.types import PromptImage, Span
from tokengym.testing import ScriptedEngine

ASKED = {"role": "user", "content": "Go on."}


def played(folder, agent, script, tokenizer=None):
    (tokenizer := tokenizer or hazard_tokenizer()).save_pretrained(folder)
    policy = ScriptedEngine(script, tokenizer).policy(tokenizer=str(folder), thinking=False)
    return sdk.rollout(None, policy, [{}], agent=agent, out=folder / "a.jsonl")[0]


def test_only_what_is_trained_is_called_so_and_only_a_logprob_has_a_colour(page, view, tmp_path):
    tokens = {"segments": [Segment([5, 6, 7], [0, 1, 1], [0, -0.01, -3])]}
    episodes = [
        record(0, 0, 1, **tokens),
        record(1, 0, 1, seat="opponent", run=RunSettings(seats=("opponent",)), **tokens),
        record(2, 0, None, **tokens),
        record(3, 0, 1, on_policy=False, segments=[Segment([5, 6, 7], [0, 1, 1], [0, 0, 0])]),
    ]
    view(write(tmp_path / "a.jsonl", episodes), "view=tokens")
    expect(page.locator("pre .trained")).to_have_count(2)
    for reason in "another policy plays this seat", "the episode ended in an error":
        page.keyboard.press("j")
        expect(page.locator(".tokens")).to_contain_text(f"None of these tokens is trained: {reason}")
        expect(page.locator(".tokens .seam")).to_contain_text("2 sampled")
        expect(page.locator(".trained")).to_have_count(0)
    page.keyboard.press("j")
    expect(page.locator(".legend")).to_contain_text("no logprob")
    expect(page.locator("pre .unknown")).to_have_count(2)
    expect(page.locator(".level0")).to_have_count(0)


def test_a_branch_shows_no_message_of_another(page, view, tmp_path):
    async def agent(episode):
        trunk = await episode.sample(episode.open([ASKED]))
        for word in "apples", "pears":
            await episode.sample(trunk.then({"role": "user", "content": word}))
        return 1

    played(tmp_path, agent, "Yes.")
    view(tmp_path / "a.jsonl")
    for number, own, other in (2, "apples", "pears"), (3, "pears", "apples"):
        page.get_by_role("button", name=f"Turn {number},").click()
        for key, part in ("1", ".conversation"), ("2", ".tokens"):
            page.keyboard.press(key)
            expect(page.locator(part)).to_contain_text(own)
            expect(page.locator(part)).not_to_contain_text(other)


def test_a_prefill_is_told_from_the_models_words(page, view, tmp_path):
    async def agent(episode):
        await episode.sample(episode.open([ASKED, {"role": "assistant", "content": "Surely it is"}]))
        return 1

    played(tmp_path, agent, " four.")
    view(tmp_path / "a.jsonl")
    expect(page.locator("[data-role=assistant] .text")).to_have_text(["prefill, not the model'sSurely it is", "four."])


def test_small_rewards_keep_their_digits(page, view, tmp_path):
    rewards = {0.002: "0.002", -0.0345: "-0.035", 0.05: "0.05", 3e-6: "3e-6", 0.998: "0.998", 1.6: "1.60", 0: "0.00"}
    view(write(tmp_path / "a.jsonl", [record(0, sample, reward) for sample, reward in enumerate(rewards)]))
    expect(page.locator("#rows td:nth-child(4)")).to_have_text(list(rewards.values()))


@pytest.mark.parametrize("length", [6, 8])
def test_a_board_of_long_words_does_not_wrap(page, view, tmp_path, length):
    guess = call("submit_guess", guess="absolute"[:length]), f'{{"feedback": "{"GY______"[:length]}"}}'
    view(write(tmp_path / "a.jsonl", [talk(0, sample, 0, guess) for sample in range(4)]))
    for key, part in ("1", ".game"), ("3", "article"):
        page.keyboard.press(key)
        expect(tiles := page.locator(part).first.locator(".tile")).to_have_count(length)
        boxes, frame = [tile.bounding_box() for tile in tiles.all()], page.locator(part).first.bounding_box()
        assert len({box["y"] for box in boxes}) == 1 and boxes[0]["width"] > 16
        assert boxes[-1]["x"] + boxes[-1]["width"] <= frame["x"] + frame["width"] + 1


async def keeps_one_exchange(episode):
    opening, last = await episode.env.start(), []
    while True:
        turn = await episode.sample(episode.open([*opening.messages, *last], opening.tools))
        step = await episode.env.step(turn.reply)
        if step.done:
            return
        last = [turn.reply.to_message(), *step.messages]


def test_an_agent_that_trims_its_history_gets_the_whole_board(page, view, tmp_path):
    async def sums_up(episode):
        await example_agent("compaction")(episode, budget=1)

    def play(agent, every):
        def script(turn, request):
            return "So far so good." if turn % every else call_text("submit_guess", guess=GUESSES[turn // every % 3])

        policy = WordleEngine(hazard_tokenizer(), script).policy(thinking=False)
        return sdk.rollout("wordle", policy, [{"custom_target": "abbey"}], agent=agent, max_steps=20)[0]

    episodes = [play(keeps_one_exchange, 1), play(keeps_one_exchange, 1), play(sums_up, 2)]
    episodes[1].replay = None  # as in a record of the first release
    for sample, episode in enumerate(episodes):
        episode.run_id, episode.sample = "run", sample
    view(write(tmp_path / "a.jsonl", episodes), "view=group")
    expect(page.locator("article")).to_have_count(3)
    for article in page.locator("article").all():
        expect(article.locator(".board li")).to_contain_text([*GUESSES[:3], *GUESSES[:3]])


def test_sentencepiece_pieces_keep_their_spaces_and_a_token_of_no_width_can_be_seen(page, view, tmp_path):
    async def agent(episode):
        await episode.sample(episode.open([ASKED]))
        return 1

    said, tokenizer = "Try the word\u200b  again", tokenizer_for("hazards", "legacy")
    episode = played(tmp_path, agent, [said], tokenizer)
    view(tmp_path / "a.jsonl", "view=tokens")
    span = episode.turns[0].spans[0]
    pieces = tokenizer.convert_ids_to_tokens(episode.segments[0].token_ids[span.start : span.end])
    expect(tokens := page.locator(".sampled .token")).to_have_count(len(pieces))
    texts = tokens.all_text_contents()
    spaced = [index for index, piece in enumerate(pieces) if "▁" in piece]
    assert len(spaced) > 2 and all(texts[index] == pieces[index].replace("▁", " ") for index in spaced)
    assert said in "".join(texts) and "\u200b" in texts
    assert min(token.bounding_box()["width"] for token in tokens.all()) > 4
    tokens.nth(spaced[1]).hover()
    expect(page.locator(".readout")).to_contain_text(f"piece {pieces[spaced[1]]}")


def test_images_are_shown_and_their_tokens_folded(page, view, tmp_path):
    parts = [pictured(seed) for seed in range(2)]
    episode = talk(0, 0, 1, (call("look"), [{"type": "text", "text": "A photo:"}, parts[1]]), "A cat.")
    episode.task, episode.segments = {"photo": parts[0]}, [Segment([1, *[9] * 300, 2], [0] * 301 + [1], [0.0] * 302)]
    episode.images = [[PromptImage(image_of(parts[1]), 1, 301)]]
    sdk.Batch([episode]).save(tmp_path / "a")
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress((tmp_path / "a").read_bytes()))
    view(tmp_path)
    expect(page.locator("#view img")).to_have_count(2)
    for image in page.locator("#view img").all():
        image.scroll_into_view_if_needed()
        expect(image).to_have_js_property("naturalWidth", 64)
    assert "base64" not in page.content()
    page.keyboard.press("2")
    expect(page.locator(".image summary")).to_have_text("image, 300 tokens")
    expect(page.locator("pre .token:visible")).to_have_count(2)


def test_tokens_that_a_schema_left_untrained_are_labelled(page, view, tmp_path):
    episode = talk(0, 0, 1, "{}", segments=[Segment([1, 2, 3, 4, 5], [0, 1, 0, 0, 0], [0, -1, 0, 0, 0])])
    turn = episode.turns[0]
    turn.spans, turn.untrained_spans, turn.untrained_tokens = [Span(0, 1, 2)], [Span(0, 2, 5)], 3
    view(write(tmp_path / "a.jsonl", [episode]))
    expect(page.locator("[data-turn='1']")).to_contain_text("3 under a schema, not trained")
    page.keyboard.press("2")
    expect(page.locator(".stretch:has(.schema) .gutter > *")).to_have_text(
        ["Turn 1", "2\u20134", "schema, not trained"]
    )
    expect(page.locator("pre .trained")).to_have_count(1)
