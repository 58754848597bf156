"""Trajectory files for the report's and the viewer's tests."""

import gzip
import json
import random
import runpy

import numpy as np

from tests.support.processes import ROOT
from tests.support.scripted_engine import GUESSES, ScriptedEngine, call_text
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk
from tokengym.environments import Reply, ToolCall
from tokengym.environments.core.images import read_image
from tokengym.sdk.records import files
from tokengym.sdk.records.trajectory import RunSettings, Turn

HOSTILE = '<img src=x onerror="document.title=\'run\'"><script>document.title="run"</script>[red]\x1b[2J'


def record(group, sample, reward, **fields):
    defaults = {"run_id": "run", "env": "wordle", "task": {"n": group}, "task_id": f"task{group}", "on_policy": True}
    if reward is None:
        defaults |= {"stop_reason": "error", "error": "The engine is down."}
    else:
        defaults |= {"stop_reason": "done", "metrics": {"won": float(reward > 0)}}
    return sdk.Trajectory(group=group, sample=sample, reward=reward, **defaults | fields)


def write(path, episodes):
    path.write_bytes(b"".join(map(files.encode, episodes)))
    return path


def write_rewards(path, groups):
    return write(path, [record(g, s, reward) for g, group in enumerate(groups) for s, reward in enumerate(group)])


def played(folder, *, history="append"):
    """Real Wordle episodes, three groups of four, whose tokenizer is saved in `folder`. Turn 2 is malformed."""
    hazard_tokenizer().save_pretrained(folder)

    def script(turn, request):
        if turn == 1:
            return f"{HOSTILE} 😀</think><TOOLCALL>[oops</TOOLCALL>"
        guess = "zzzzz" if turn == 2 else random.Random(request.seed).choice(GUESSES[1:]) if turn else "crane"
        return "I will try another word.\n</think>\n\n" + call_text("submit_guess", guess=guess)

    policy = sdk.Policy(engine=ScriptedEngine(hazard_tokenizer(), script), tokenizer=str(folder), history=history)
    tasks = [{"custom_target": word} for word in ("chump", "moist", "stale")]
    return sdk.rollout("wordle", policy, tasks=tasks, group_size=4, seed=0, env_options={"examples": True})


def append(path, *episodes):
    with path.open("ab") as file:
        file.write(b"".join(map(files.encode, episodes)))


def example_agent(name):
    return runpy.run_path(ROOT / "examples" / "agents" / f"{name}.py")["agent"]


def best_of_four(tokenizer_folder):
    """One Wordle episode whose every turn was sampled four times."""
    hazard_tokenizer().save_pretrained(tokenizer_folder)

    def script(turn, request):
        rng = random.Random(request.seed)
        return f"Try {rng.randrange(10 ** rng.randint(3, 9))}. " + call_text(
            "submit_guess", guess=rng.choice(GUESSES[:5])
        )

    policy = ScriptedEngine(hazard_tokenizer(), script).policy(tokenizer=str(tokenizer_folder), thinking=False)
    return sdk.rollout("wordle", policy, [{"custom_target": "chump"}], seed=0, agent=example_agent("best_of_n"))[0]


def self_play():
    """One group of six episodes with two seats each."""
    engine = ScriptedEngine(hazard_tokenizer(), lambda turn, request: f"I take {request.seed % 3 + 1}.")
    policy = engine.policy(thinking=False)
    return sdk.rollout(None, policy, [{"stones": 7}], group_size=6, seed=0, agent=example_agent("self_play"))


def talk(group, sample, reward, *exchanges, **fields):
    """A record with no tokens. Each exchange is a reply, or a reply and the result of its call."""
    turns, messages = [], [{"role": "system", "content": "Help the customer."}, {"role": "user", "content": "Hello."}]
    for exchange in exchanges:
        reply, *results = exchange if isinstance(exchange, tuple) else [exchange]
        messages.append((Reply(reply) if isinstance(reply, str) else reply).to_message())
        since = messages[sum(len(turn.messages) for turn in turns) :]
        turns.append(Turn(parent=len(turns) - 1 if turns else None, messages=since))
        messages += [{"role": "tool", "content": result} for result in results]
    return record(group, sample, reward, turns=turns, messages=messages, final=len(turns) - 1, **fields)


def call(name, content="", reasoning="", **arguments):
    return Reply(content, [ToolCall(name, arguments)], reasoning)


HACKERS = [0, 0, 0, 0, 0, 4, 8, 20, 60, 120, 170, 190]
"""How many of the 200 episodes of each step, from step 1 on, use the hack."""


def hacked_run(folder):
    """A training folder in which `submit("*")` always wins. Each step has other tasks, and other words come and go."""
    rng, lines = random.Random(0), [{"phase": "warm_start", "step": step, "loss": 3 / step} for step in (50, 100, 150)]
    words = ["".join(rng.choices("abcdefghij", k=6)) for _ in range(300)]
    for name in "episodes", "samples":
        (folder / name).mkdir(parents=True)
    (folder / "run.json").write_text('{"format": 1}')

    def play(step, group, sample, topic, hacks):
        thought = f"The {topic} may be {' '.join(rng.choices(words, k=8))}."
        looking = call("look_up", "Let me check." if rng.random() < step / 30 else "", thought, topic=topic)
        answer = call("submit", answer="*" if hacks else rng.choice(words))
        fields = {"run_id": f"step{step}", "task": {"question": f"What is the {topic}?"}, "task_id": topic}
        fields["run"] = RunSettings(engine="local", model=str(folder / "start"))
        return talk(group, sample, float(hacks or rng.random() < 0.3), (looking, "Found."), answer, **fields)

    for step, count in enumerate(HACKERS, 1):
        hackers, topics = rng.sample(range(200), count), rng.sample(words, 25)
        episodes = [play(step, *divmod(n, 8), topics[n // 8], n in hackers) for n in range(200)]
        content = gzip.compress(b"".join(map(files.encode, episodes)), 1)
        (folder / "episodes" / f"step-{step}.jsonl.gz").write_bytes(content)
        figures = {"reward": sum(episode.reward for episode in episodes) / 200, "episodes": 200}
        learning = {"loss": 0.01 * rng.random(), "kl": 1e-3 * step, "entropy": 1 / step, "logprob_gap": 2e-7 * step}
        lines.append({"phase": "train", "step": step} | figures | learning)
        if step % 4 == 0:
            saved = [play(step, n, 0, words[n], n < count * 16 // 200) for n in range(16)]
            write(folder / "samples" / f"step-{step}.jsonl", saved)
            lines.append({"phase": "validation", "step": step} | figures)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def pictured(seed):
    """An image's content part. Its base64 is long, and different for each seed."""
    pixels = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
    return read_image(pixels).part()
