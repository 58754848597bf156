"""Runs where TextArena is installed."""

import collections
import contextlib
import json
import random
import re
import signal

import nltk
import numpy as np
import pytest
import textarena
from textarena.envs.registration import ENV_REGISTRY
from textarena.wrappers import LLMObservationWrapper

from tokengym import sdk
from tokengym.environments import check_environment
from tokengym.errors import UsageError
from tokengym.server import Settings, create_app
from tokengym.testing import ScriptedEngine, assert_exact

nltk.download = lambda *_, **__: False
TIC_TAC_TOE, FIRST_WINS = "textarena:TicTacToe-v0", ["[0]", "[3]", "[1]", "[4]", "[2]"]
MOVES, SEED = 12, 7


def own_runner(name):
    """Each player's observations, the moves, and the rewards if the game ended. A move is one that the game shows."""
    for players in range(1, 17):
        random.seed(SEED)
        np.random.seed(SEED)
        game = textarena.make(name)
        game = game if ENV_REGISTRY[name].default_wrappers else LLMObservationWrapper(game)
        try:
            game.reset(num_players=players, seed=SEED)
            assert game.state.num_players == players
            break
        except (AssertionError, ValueError):
            if players == 16:
                raise
    seen, moves, rng = collections.defaultdict(list), [], random.Random(0)
    while len(moves) < MOVES:
        player, text = game.get_observation()
        seen[player].append(text)
        shown = [move for move in re.findall(r"\[[^][\n]{1,30}\]", text) if not re.match(r"\[(GAME|Player)", move)]
        moves.append(rng.choice(shown or ["[1]"]))
        if game.step(moves[-1])[0]:
            return seen, moves, game.close()[0]
    return seen, moves, None


def verdict(name):
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_PROF, 20)
    try:
        seen, moves, rewards = own = own_runner(name)
    except KeyboardInterrupt:
        return "hangs under TextArena's own runner"
    except Exception as error:
        if isinstance(error, LookupError) and "nltk" in str(error).lower():
            return "needs NLTK's data"
        if "API" in str(error):
            return "needs a hosted model"
        return f"fails under TextArena's own runner with {type(error).__name__}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    if own_runner(name) != own:
        return "differs for one seed under TextArena's own runner"
    engine = ScriptedEngine(moves)
    batch = sdk.rollout(f"textarena:{name}", engine.policy(), [{"seed": SEED}], group_size=2, max_steps=MOVES)
    if rewards and isinstance(rewards[0], str):
        assert [(record.reward, record.notes["reason"]) for record in batch] == [(-1, rewards[0])] * 2, name
        return "gives text as the reward of an invalid move, and -1 here"
    for record in batch:
        player = int(record.seat.removeprefix("opponent") or 1) if record.seat else 0
        assert rewards is None or record.reward == rewards[player], (name, record.error)
        ours, whole = [message["content"] for message in record.messages if message["role"] == "user"], ""
        assert len(ours) >= len(seen[player]), (name, record.error)
        for new, theirs in zip(ours, seen[player], strict=False):
            assert theirs in (new, whole + new), name
            whole = theirs
    assert len(batch) >= 2 * len(seen), name
    if rewards is not None:
        assert_exact(batch, engine.log)
    return f"equal {'to the end' if rewards else f'for {MOVES} moves'}; {'several' if len(seen) > 1 else 'one'} moved"


def test_every_game():
    found = collections.defaultdict(list)
    for name in ENV_REGISTRY:
        try:
            with contextlib.redirect_stdout(None):  # some games print as they go
                found[verdict(name)].append(name)
        except AssertionError as error:
            print(str(error)[:300])
            found["differs"].append(name)
    for reason, names in sorted(found.items()):
        games = sorted({name.partition("-v")[0] for name in names})
        print(f"\n{len(names)} IDs of {len(games)} games: {reason}", "" if "equal" in reason else json.dumps(games))
    assert "differs" not in found
    assert sum(len(names) for reason, names in found.items() if "equal" in reason) >= 550


def test_seats_take_turns_and_another_policy_may_play_one():
    engine = ScriptedEngine(FIRST_WINS)
    batch = sdk.rollout(TIC_TAC_TOE, engine.policy(), [{"seed": 0}, {"seed": 0, "player": 1}])
    assert {(e.group, e.seat): (e.reward, len(e.turns), e.metrics["won"]) for e in batch} == {
        (0, None): (1, 3, 1),
        (0, "opponent"): (-1, 2, 0),
        (1, None): (-1, 2, 0),
        (1, "opponent"): (1, 3, 1),
    }
    assert_exact(batch, engine.log)
    main, other = ScriptedEngine(FIRST_WINS[::2]).policy(), ScriptedEngine(FIRST_WINS[1::2]).policy()
    for workers in 0, 1:
        played = sdk.rollout(TIC_TAC_TOE, main, [{"seed": 0}], seats={"opponent": other}, workers=workers)
        assert {record.seat: record.reward for record in played} == {None: 1, "opponent": -1}


def test_running_on_loses_and_so_does_reaching_a_limit():
    rambling = sdk.rollout(TIC_TAC_TOE, ScriptedEngine("Hm, " * 9).policy(), [{"seed": 0}], max_tokens=4)
    assert [(e.reward, e.stop_reason, e.metrics["invalid_move"]) for e in rambling] == [(-1, "length", 1)]
    cut = sdk.rollout(TIC_TAC_TOE, ScriptedEngine(FIRST_WINS).policy(), [{"seed": 0}], max_steps=2)
    assert [(e.reward, e.stop_reason) for e in cut] == [(-1, "max_steps"), (0, "max_steps")]


def test_a_player_who_never_moves_is_scored_too():
    batch = sdk.rollout(TIC_TAC_TOE, ScriptedEngine("Pass.").policy(), [{"seed": 0, "player": 1}])
    assert {e.seat: (e.reward, len(e.turns)) for e in batch} == {None: (1, 0), "opponent": (-1, 2)}


def test_games_mix_with_an_environment_and_take_options():
    mix = sdk.Tasks.mix({sdk.Tasks(): 1, sdk.Tasks(env="textarena:Poker-v0"): 1}).limit(2)
    options = {"textarena:Poker-v0.players": "3"}
    batch = sdk.rollout("wordle", ScriptedEngine("[Fold]").policy(), mix, env_options=options, seed=0)
    assert {(e.env, e.seat) for e in batch if e.reward is not None} == {
        ("wordle", None),
        *(("textarena:Poker-v0", seat) for seat in (None, "opponent", "opponent2")),
    }


def test_only_a_game_for_one_can_be_served_checked_or_given_an_agent():
    check_environment("textarena:GuessTheNumber-v0", env_options={"max_turns": "3"})
    create_app(Settings(envs=["textarena:Sudoku-v0"]))
    with pytest.raises(UsageError, match="several players"):
        check_environment(TIC_TAC_TOE)
    with pytest.raises(UsageError, match="several players"):
        create_app(Settings(envs=[TIC_TAC_TOE]))


@pytest.mark.parametrize(
    ("env", "keywords", "message"),
    [
        ("textarena:tictactoe", {}, "Did you mean 'TicTacToe-v0'"),
        (TIC_TAC_TOE, {"agent": print}, "brings its own agent"),
        (TIC_TAC_TOE, {"env_options": {"players": 3}}, "has to be 2"),
        (TIC_TAC_TOE, {"tasks": [{"seed": 0, "player": 2}]}, "the game has 2"),
        ("textarena:Wordle-v0", {}, "nltk.download"),
    ],
)
def test_refusals(env, keywords, message):
    with pytest.raises(UsageError, match=message):
        sdk.rollout(env, ScriptedEngine("").policy(), **keywords)
