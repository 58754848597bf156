import itertools
import json
import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokengym.environments import Reply, ToolCall
from tokengym.environments.registry import load
from tokengym.environments.wordle.rules import feedback
from tokengym.environments.wordle.solver import Solver
from tokengym.errors import UsageError

CHUMP = {"custom_target": "chump"}
LEXICON = load("wordle").options.lexicon(5)
WORDS = st.text("abc", min_size=5, max_size=5)


def brute_force(guess, target):
    """Of all ways to pair the letters, the one with the most greens, then the most and leftmost yellows."""

    def marks(order):
        return "".join("_" if guess[i] != target[j] else "G" if i == j else "Y" for i, j in enumerate(order))

    ways = map(marks, itertools.permutations(range(len(guess))))
    return max(ways, key=lambda way: (way.count("G"), way.count("Y"), [mark == "Y" for mark in way]))


def targets(split, seed, count, **options):
    return [task["custom_target"] for task in itertools.islice(load("wordle", options).make_tasks(split, seed), count)]


@given(WORDS, WORDS)
def test_feedback_agrees_with_brute_force(guess, target):
    assert feedback(guess, target) == brute_force(guess, target)


@pytest.mark.parametrize(
    ("guess", "target", "marks"),
    [
        ("geese", "those", "___GG"),
        ("speed", "abide", "__Y_Y"),
        ("allee", "label", "YYYG_"),
        ("llama", "hello", "YY___"),
    ],
)
def test_repeated_letters(guess, target, marks):
    assert feedback(guess, target) == marks


def test_the_solvers_table_agrees_with_the_rule():
    words = ["".join(letters) for letters in itertools.product("abé", repeat=4)]
    solver = Solver(words, words)
    everything = np.arange(len(words))
    digits = str.maketrans("_YG", "012")
    expected = [
        [int(feedback(guess, secret).translate(digits), 3) for secret in solver.words] for guess in solver.words
    ]
    assert solver.patterns(everything, everything).tolist() == expected


async def test_the_reference_game(start):
    game = await start("wordle", CHUMP)
    await game.guess("crane", "moist", "build", "foggy", "whelp")
    assert await game.call("get_game_state") == {
        "turn": 5,
        "turns_remaining": 1,
        "guesses": ["CRANE", "MOIST", "BUILD", "FOGGY", "WHELP"],
        "feedback_history": ["G____", "Y____", "_Y___", "_____", "_G__G"],
        "known_greens": {"1": "C", "2": "H", "5": "P"},
        "known_yellows": ["M", "U"],
        "eliminated_letters": list("ABDEFGILNORSTWY"),
        "game_over": False,
        "won": False,
    }
    assert await game.guess(" Chump ") == {
        "valid": True,
        "feedback": "GGGGG",
        "won": True,
        "game_over": True,
        "turn": 6,
        "turns_remaining": 0,
        "error": None,
        "target_word": "CHUMP",
    }
    outcome = await game.outcome()
    assert game.done and outcome.reward == 0.63 and outcome.metrics["won"] == 1


@pytest.mark.parametrize(
    ("guesses", "reward"),
    [
        ("chump", 1.6),
        ("crane chump", 1.8),
        ("zzzzz chump", 1.78),
        ("toolong chump", 1.78),
        ("crane crane chump", 1.6 - 0.2 - 4 * 0.02),
        ("foggy foggy foggy foggy foggy chump", 0.1),
        ("crane " * 6, 0),
        ("crane", 0),
    ],
)
async def test_standard_reward(start, guesses, reward):
    game = await start("wordle", CHUMP)
    await game.guess(*guesses.split())
    assert (await game.outcome()).reward == pytest.approx(reward)


async def test_what_costs_a_turn(start):
    game = await start("wordle", CHUMP)
    assert (await game.call("check_word_validity", word="Crane"))["valid"]
    assert not (await game.call("check_word_validity", word="cr4ne"))["valid"]
    for name, arguments in [("submit_guess", {}), ("submit_guess", {"guess": 12345}), ("verify", {})]:
        assert list(await game.call(name, **arguments)) == ["error"]
    assert (await game.call("submit_guess", guess="zzzzz", why="ignored"))["turn"] == 1


async def test_calls_after_the_last_guess_are_answered_and_change_nothing(start):
    game = await start("wordle", CHUMP | {"max_turns": 1})
    step = await game.reply(Reply(calls=[ToolCall("submit_guess", {"guess": word}) for word in ("crane", "chump")]))
    late = json.loads(step.messages[1]["content"])
    assert step.done and (late["valid"], late["won"], late["turn"]) == (False, False, 1)


async def test_a_reply_with_no_call_gives_up(start):
    game = await start("wordle", CHUMP)
    assert (await game.reply(Reply("chump"))).done and (await game.outcome()).reward == 0


@pytest.mark.parametrize("secret", ["chump", "rates", "coins"])
async def test_the_secret_stays_hidden_until_the_end(start, secret):
    game = await start("wordle", {"custom_target": secret}, examples=True, hard_mode=True)
    seen = [game.opening, await game.guess("zzzzz"), await game.guess("foggy"), await game.call("get_game_state")]
    assert secret not in str(seen).lower()
    assert sum("tool_calls" in message for message in game.opening.messages) == 2


@pytest.mark.parametrize("length", range(3, 9))
async def test_every_built_in_length_plays_and_its_opening_is_the_same_for_all_targets(start, length):
    spec = load("wordle", {"word_length": length})
    task = next(spec.make_tasks("train", 0))
    game = await start("wordle", task, examples=True, max_turns=12)
    practice = re.findall(r'"guess": "(\w+)"', str(game.opening.messages))
    lexicon = spec.options.lexicon(length)
    assert len(practice) == 2 and set(practice) <= lexicon.guesses - set(lexicon.targets)
    assert len(task["custom_target"]) == length and (await game.solve()).metrics["won"]


async def test_hard_mode(start):
    game = await start("wordle", {"custom_target": "geese"}, hard_mode=True, max_turns=9)
    assert (await game.guess("elder"))["feedback"] == "Y__Y_"
    assert "E 2 times" in (await game.guess("crane"))["error"]
    assert (await game.guess("elder"))["valid"], "a yellow may stay in its place, and a grey be used again"
    assert (await game.guess("these"))["feedback"] == "__GGG"
    assert "letter 3 must be E" in (await game.guess("emcee"))["error"]


async def test_shaped_reward_ranks_losses_under_wins_and_never_pays_for_stopping(start):
    rng, losses = random.Random(0), []
    worst_win = await start("wordle", CHUMP, reward="shaped")
    await worst_win.guess(*["foggy"] * 5, "chump")
    for secret in [*rng.sample(LEXICON.targets, 40), "coins"]:
        game, rewards = await start("wordle", {"custom_target": secret}, reward="shaped"), [0.0]
        while not game.done:
            await game.guess(rng.choice([*rng.sample(LEXICON.targets, 1), "zzzzz"]))
            rewards.append((await game.outcome()).reward)
        assert rewards == sorted(rewards) and (rewards[-1] > rewards[-2] or rewards[-1] == 0)
        losses.append(rewards[-1])
    assert len(set(losses)) > 10 and max(losses) < (await worst_win.outcome()).reward


async def test_shaped_reward_is_the_share_of_bits_uncovered(start):
    words = ["crane", "crate", "moist", "build"]
    game = await start("wordle", {"custom_target": "crane"}, reward="shaped", targets=words, max_turns=1)
    await game.guess("build")  # leaves crane and crate
    assert (await game.outcome()).reward == pytest.approx(0.5)


async def test_the_solver_on_every_target(start):
    games = [(await (await start("wordle", {"custom_target": word})).solve()).metrics for word in LEXICON.targets]
    assert np.mean([game["won"] for game in games]) >= 0.995
    assert np.mean([game["turns_used"] for game in games]) < 3.7


@pytest.mark.parametrize("options", [{"hard_mode": True}, {"solver": "random"}])
async def test_other_solvers_make_only_legal_guesses(start, options):
    for word in [*LEXICON.targets[::100], "xylem"]:
        metrics = (await (await start("wordle", {"custom_target": word}, max_turns=15, **options)).solve()).metrics
        assert metrics["won"] and not metrics["invalid_guesses"]


def test_splits_are_disjoint_and_seeded_apart_from_the_global_generator():
    before = random.getstate()
    train, validation = set(targets("train", 1, 3000)), set(targets("validation", 2, 3000))
    assert not train & validation and sorted(train | validation) == LEXICON.targets
    assert targets("train", 7, 9) == targets("train", 7, 9) != targets("train", 8, 9)
    assert random.getstate() == before


def test_targets_hold_no_plurals_or_slurs():
    assert {"chump", "glass", "focus", "speed"} <= set(LEXICON.targets)
    assert not {"rates", "boxes", "flies", "wives", "baked", "stats", "bitch", "fagot", "whore"} & set(LEXICON.targets)
    assert {"rates", "boxes", "fibre"} <= LEXICON.guesses


async def test_own_words(start):
    words = ["Größe", "blume", "KATZE"]
    assert sorted(targets("validation", 0, 3, guesses=words, validation_share=0)) == ["blume", "größe", "katze"]
    game = await start("wordle", {"custom_target": "größe"}, guesses=words)
    assert not (await game.guess("crane"))["valid"] and (await game.solve()).metrics["won"]
    game = await start("wordle", {"custom_target": "größe"}, targets=words)
    assert (await game.guess("crane"))["feedback"] == "_G__G"


def test_a_remote_client_may_send_words_but_not_name_a_file(tmp_path):
    (tmp_path / "words.txt").write_text("crane\n")
    assert load("wordle").with_remote_options({"targets": ["crane"]}).options.lexicon(5).targets == ["crane"]
    with pytest.raises(UsageError, match="names a file"):
        load("wordle").with_remote_options({"targets": str(tmp_path / "words.txt")})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_turn": 3}, "Did you mean 'max_turns'"),
        ({"max_turns": 0}, "max_turns`, which is 0"),
        ({"word_length": 12}, "3 to 8 letters"),
        ({"targets": []}, "empty"),
        ({"targets": ["crane", "chump", "cran"]}, "item 3: 'cran' has 4 letters"),
        ({"guesses": ["crane", "can't"]}, "item 2"),
        ({"targets": "no-such-file.txt"}, "Cannot read"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UsageError, match=message):
        load("wordle", options)
