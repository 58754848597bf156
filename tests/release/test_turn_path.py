"""A newcomer must be able to follow one turn through the code, so its path stays short."""

import collections
import sys
from pathlib import Path

from tests.support.processes import ROOT
from tests.support.scripted_engine import ScriptedEngine, VllmWire, serving, wordle_script
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk

SOURCE = [ROOT / folder for folder in ("environments", "sdk", "tokengym")]
EPISODES = 10


async def calls_by_file(policy, turns):
    calls = collections.Counter()

    def count(frame, event, argument):
        calls[frame.f_code.co_filename] += event == "call"

    sys.setprofile(count)
    try:
        batch = await sdk.arollout("wordle", policy, EPISODES, seed=1, env_options={"max_turns": turns})
    finally:
        sys.setprofile(None)
    assert [len(episode.turns) for episode in batch] == [turns] * EPISODES
    return calls


async def test_one_more_turn_of_wordle_on_vllm_crosses_at_most_25_files():
    engine = ScriptedEngine(hazard_tokenizer(), wordle_script(reasoning="Hm.</think>"))
    with serving(VllmWire(engine).app) as url:
        policy = sdk.Policy.vllm(url, tokenizer=hazard_tokenizer())
        # The first two rollouts also inspect the template and fill caches.
        *_, short, long = [await calls_by_file(policy, turns) for turns in (3, 4, 3, 4)]
    each_turn = [Path(file) for file, calls in (long - short).items() if calls >= EPISODES]
    crossed = sorted(str(file.relative_to(ROOT)) for file in each_turn if any(map(file.is_relative_to, SOURCE)))
    print(len(crossed), *crossed)
    assert "sdk/engines/vllm.py" in crossed and len(crossed) <= 25
