import json
import subprocess

from tests.support.nemo_rl import REASONING, assert_trains_on_the_log, play_wordle
from tests.support.programs import nemo_gym_python
from tests.support.scripted_engine import GUESSES, call_text
from tests.support.tokenizers import nemotron_tokenizer
from tokengym.training.nemo_rl import to_gym_rollout

THROUGH_GYM = """
import sys
from nemo_gym.base_resources_server import BaseVerifyResponse
for line in sys.stdin:
    print(BaseVerifyResponse.model_validate_json(line).model_dump_json())
"""


def test_exports_are_contiguous_under_nemotrons_template_and_survive_gyms_own_types():
    tokenizer = nemotron_tokenizer()
    over_budget = [text for guess in GUESSES for text in ("so " * 40, call_text("submit_guess", guess=guess))]
    games = [
        play_wordle(tokenizer),
        play_wordle(tokenizer, env_options={"examples": True}),
        play_wordle(tokenizer, over_budget, thinking_budget=8),
    ]
    lines = "".join(json.dumps(to_gym_rollout(episode)) + "\n" for episode, _ in games)
    gym = subprocess.run([nemo_gym_python(), "-c", THROUGH_GYM], input=lines, capture_output=True, text=True)
    assert gym.returncode == 0, gym.stderr
    texts = [
        tokenizer.decode(assert_trains_on_the_log(json.loads(line), *game))
        for line, game in zip(gym.stdout.splitlines(), games, strict=True)
    ]
    assert texts[0].count(REASONING) == 6
    for text in texts:
        assert [text.count(call_text("submit_guess", guess=guess)) for guess in GUESSES[1:]] == [1] * 5
    assert [texts[0].count(f'"turn": {turn},') for turn in range(1, 6)] == [1] * 5
