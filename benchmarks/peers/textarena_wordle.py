"""TextArena's Wordle, unwrapped, which is its fastest form: `NLTK_DATA GAMES`. Prints CPU seconds for each call."""

import json
import sys
import time

import nltk

nltk.data.path.append(sys.argv[1])
nltk.download = lambda *_, **__: True  # it would call a download server at every make, and that is not its own cost

import textarena  # noqa: E402

GUESSES = ["[crane]", "[moist]", "[build]", "[foggy]", "[whelp]", "[chump]"]
games = int(sys.argv[2])

textarena.make("Wordle-v0-raw")
started = time.process_time()
env = textarena.make("Wordle-v0-raw")
make = time.process_time() - started

started = time.process_time()
for _ in range(games):
    env.reset(num_players=1)
resets = time.process_time() - started

started = time.process_time()
for _ in range(games):
    env.reset(num_players=1)
    for guess in GUESSES:
        env.get_observation()
        done, _ = env.step(guess)
    assert done
step = (time.process_time() - started - resets) / games / len(GUESSES)
print(json.dumps({"make": make, "reset": resets / games, "step": step}))
