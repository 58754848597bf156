"""Our side of `textarena_wordle.py`, with the wrappers that `gymnasium.make` adds: `GAMES`."""

import json
import sys
import time

import gymnasium

GUESSES = ["crane", "moist", "build", "foggy", "whelp", "sprig"]
games = int(sys.argv[1])

gymnasium.make("tokengym.environments:Wordle-v0")
started = time.process_time()
env = gymnasium.make("tokengym.environments:Wordle-v0")
make = time.process_time() - started

env.reset()
started = time.process_time()
for _ in range(games):
    env.reset()
resets = time.process_time() - started

started = time.process_time()
for _ in range(games):
    env.reset()
    for guess in GUESSES:
        _, _, done, _, _ = env.step(guess)
    assert done
step = (time.process_time() - started - resets) / games / len(GUESSES)
print(json.dumps({"make": make, "reset": resets / games, "step": step}))
