"""A newcomer must be able to follow one turn through the code, so its path stays short."""

import sys
from pathlib import Path

from tests.support.processes import ROOT
from tests.support.scripted_engine import ScriptedEngine, VllmWire, serving, wordle_script
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk

SOURCE = [ROOT / folder for folder in ("environments", "sdk", "tokengym")]


async def test_a_turn_of_wordle_on_vllm_crosses_at_most_25_files():
    """The turn is all that runs from one guess to the next. No cache has seen its tool result before."""
    calls = []
    engine = ScriptedEngine(hazard_tokenizer(), wordle_script(reasoning="Hm.</think>"))
    with serving(VllmWire(engine).app) as url:
        policy = sdk.Policy.vllm(url, tokenizer=hazard_tokenizer())
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        try:
            await sdk.arollout("wordle", policy, seed=1)
        finally:
            sys.setprofile(None)
    *_, start, end, _ = (index for index, code in enumerate(calls) if code.co_name == "submit_guess")
    files = {Path(code.co_filename) for code in calls[start:end]}
    crossed = sorted(str(file.relative_to(ROOT)) for file in files if any(map(file.is_relative_to, SOURCE)))
    assert {"sdk/engines/vllm.py", "sdk/templates/template.py"} <= set(crossed)
    assert len(crossed) <= 25, crossed
