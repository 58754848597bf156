"""Trains in a fresh process, and prints the CPU time of a step, the tokens that it sampled, and the peak memory."""

import json
import os
import resource
import sys
import tempfile
import zlib
from pathlib import Path

from tokengym.environments import Reply, ToolCall, ToolEnvironment, tool

STEPS, GROUPS, GROUP_SIZE, TURNS, REPLY_TOKENS = 2, 4, 8, 4, 64
RULES = "You look after a warehouse. Say briefly what you find, and never guess at a count that you have not seen. " * 6


def opening(number):
    return [{"role": "system", "content": RULES}, {"role": "user", "content": f"Check aisle {number}."}]


def pay(messages):
    """Return a reward that differs within every group, so that both trainers have all their tokens to train."""
    return zlib.crc32(str(messages).encode()) / 2**32


class Talk(ToolEnvironment):
    blocking = False

    @classmethod
    def tasks(cls, options, split, rng):
        return [{"aisle": number} for number in rng.sample(range(1000), 1000)]

    def prompt(self):
        return opening(self.task["aisle"])

    def reward(self, transcript):
        return pay(transcript)


class Warehouse(Talk):
    @tool
    def look_up(self, shelf: str) -> str:
        """Count the boxes on a shelf.

        Args:
            shelf: The shelf's number.
        """
        return f"Shelf {shelf} holds {len(shelf) * 7} boxes."

    def solve(self, rng):
        return Reply(calls=[ToolCall("look_up", {"shelf": str(rng.randrange(100, 1000))})])


class ToolForTrl(dict):
    """Our tool's schema, which can also be called. TRL's own schema would differ a little, and so would the prompt."""

    __name__ = "look_up"

    def __call__(self, shelf):
        return Warehouse().look_up(shelf)


def config_for(model, env, **settings):
    from tokengym.training.grpo.config import Config, Validation

    sizes = {"steps": STEPS, "tasks_per_step": GROUPS, "group_size": GROUP_SIZE, "max_tokens": REPLY_TOKENS}
    plain = {
        "precision": "float32",
        "threads": 1,
        "validation": Validation(tasks=1),
        "rollout": {"on_length": "continue"},
    }
    turns = TURNS if env == "Warehouse" else 1
    return Config(env=f"{__file__}:{env}", model=model, max_steps=turns, **sizes | plain | settings)


def make_models(folder):
    """Save a model of 15 million parameters with SmolLM2's vocabulary, and a copy that has learned to call the tool."""
    from transformers import AutoTokenizer
    from trl.chat_template_utils import qwen2_5_chat_template

    from tests.support.models import save_tiny_model
    from tokengym.training.grpo.config import WarmStart
    from tokengym.training.grpo.loop import train

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = qwen2_5_chat_template  # TRL reads tool calls only under templates that it knows
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "head_dim": 64}
    new = save_tiny_model(f"{folder}/Talk", tokenizer, **shape, initializer_range=0.02, tie_word_embeddings=True)
    imitation = WarmStart(steps=120, episodes=120, batch_size=1, learning_rate=3e-3, warmup_steps=5, decay_share=0.3)
    train(config_for(new, "Warehouse", steps=0, warm_start=imitation, checkpoint_every=999), Path(folder, "run"))
    Path(folder, "run", "model").rename(Path(folder, "Warehouse"))


def ours(folder, env):
    from tokengym.training.grpo.loop import train
    from tokengym.training.grpo.monitor import Monitor

    times, tokens, log = [], [], Monitor.log

    def note(self, phase, step, figures):
        log(self, phase, step, figures)
        if phase == "train":
            times.append(os.times().user)
            tokens.append(figures["trained_tokens"])

    Monitor.log = note
    with tempfile.TemporaryDirectory() as out:
        train(config_for(f"{folder}/{env}", env), Path(out))
    return _per_step(times, tokens)


def trl(folder, env):
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    times, tokens = [], []

    class Note(TrainerCallback):
        def on_step_end(self, *_, **__):
            times.append(os.times().user)

    def reward(completions, **_):
        return list(map(pay, completions))

    # Its defaults of bfloat16 and gradient checkpointing would both be slower on a CPU.
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    sizes = {"per_device_train_batch_size": GROUP_SIZE, "num_generations": GROUP_SIZE, "max_steps": STEPS}
    sizes |= {"gradient_accumulation_steps": GROUPS, "max_tool_calling_iterations": TURNS - 1}
    # This limit is for a whole episode with its tools' results, so each reply gets ours as a limit of its own.
    sizes["max_completion_length"] = REPLY_TOKENS * (2 * TURNS if env == "Warehouse" else 1)
    sizes["generation_kwargs"] = {"max_new_tokens": REPLY_TOKENS}
    with tempfile.TemporaryDirectory() as out:
        trainer = GRPOTrainer(
            f"{folder}/{env}",
            reward,
            GRPOConfig(out, report_to="none", logging_steps=1, disable_tqdm=True, **plain | sizes),
            train_dataset=Dataset.from_list([{"prompt": opening(number)} for number in range(1000)]),
            tools=[ToolForTrl(*Warehouse().tools())] if env == "Warehouse" else None,
            callbacks=[Note()],
        )
        trainer.train()
    lengths = [line["completions/mean_length"] for line in trainer.state.log_history[:STEPS]]
    tokens += [length * GROUPS * GROUP_SIZE for length in lengths]
    return _per_step(times, tokens)


def long_row(tokens, vocabulary):
    """Take one update on a row of that many trained tokens, beside a short one."""
    from tests.support.models import tiny_model
    from tests.training.test_gradient import episode, step
    from tokengym.sdk.records.trajectory import Segment

    def row(length):
        return Segment(
            [number * 7 % int(vocabulary) for number in range(length + 1)], [0] + [1] * length, [0] + [-12] * length
        )

    model = tiny_model(int(vocabulary), max_position_embeddings=int(tokens) + 1)
    figures, gradient = step(model, [episode(0, 1.0, row(int(tokens))), episode(0, 0.0, row(1))])
    assert figures["trained_tokens"] > int(tokens) and gradient.any()


def _per_step(times, tokens):
    """Return the mean user CPU and sampled tokens of the steps after the first, which warms up."""
    return {"seconds": (times[-1] - times[0]) / (STEPS - 1), "tokens": sum(tokens[1:]) / (STEPS - 1)}


if __name__ == "__main__":
    found = globals()[sys.argv[1]](*sys.argv[2:]) or {}
    print(json.dumps(found | {"megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6}))
