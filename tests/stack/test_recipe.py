"""The Nemotron recipe and every command in its comments, with only the model, the sizes and the address changed."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file

from tests.support.alone import alone
from tests.support.models import HYBRID_FOR_VLLM, tiny_model
from tests.support.processes import ROOT
from tests.support.programs import CACHE, vllm_server
from tests.support.scripted_engine import ScriptedEngine, call_text
from tests.support.tokenizers import nemotron_tokenizer
from tests.training.toy import metrics
from tokengym import sdk
from tokengym.training.grpo.config_file import load_config
from tokengym.training.grpo.learner import Learner
from tokengym.training.grpo.models import choose_dtype, save_merged

RECIPE = ROOT / "examples" / "grpo_wordle_nemotron_nano_v2_9b.yaml"
COMMANDS = [shlex.split(line) for line in re.findall(r"(?m)^#   (.*)", RECIPE.read_text().replace("\\\n#", ""))]
WORDS = ["crane", "moist", "build"]
FEW_WORDS = [f"env_options.guesses={WORDS}", "env_options.validation_share=0", "max_steps=3"]
SIZES = [
    *FEW_WORDS,
    "steps=3",
    "tasks_per_step=2",
    "group_size=4",
    "validation.tasks=2",
    "max_tokens=32",
    "micro_batch_tokens=1200",
]


def player():
    """A tiny model that has learnt to make calls, so that it wins some games and the steps have a gradient."""
    if not (folder := CACHE / "sure-nemotron-player").exists():
        tokenizer, config = nemotron_tokenizer(), load_config(RECIPE, ["precision=float32", "kl_coefficient=0"])
        engine = ScriptedEngine(
            tokenizer, lambda _, request: call_text("submit_guess", guess=WORDS[request.seed % 3]), odd_splits=False
        )
        shown = sdk.rollout(
            "wordle",
            sdk.Policy(engine, tokenizer=tokenizer, **config.policy),
            60,
            seed=0,
            max_steps=3,
            env_options={"guesses": WORDS, "validation_share": 0},
        )
        learner = Learner(
            tiny_model(tokenizer, **HYBRID_FOR_VLLM, initializer_range=0.02), config, Accelerator(cpu=True)
        )
        for step in range(180):
            learner.imitation_step([shown[step % 60]], 0.01 * (1 - step / 180))
        # On a CPU vLLM rounds the 131,072 tokens' tail away, which costs it 1e-4 unless the tail is this thin.
        learner.model.get_output_embeddings().weight.data *= 1.5
        save_merged(learner.model, tokenizer, folder)
    return folder


def split(command):
    """The variables that a command sets, less its GPUs, and the rest."""
    count = next(index for index, word in enumerate(command) if "=" not in word)
    return dict(word.split("=") for word in command[1:count]), command[count:]


def test_the_comments_hold_just_the_commands_that_are_run_below():
    assert [split(command)[1][:2] for command in COMMANDS] == [["vllm", "serve"], *[["accelerate", "launch"]] * 2] * 2


@pytest.mark.parametrize("kind", ["full", "lora"])
@pytest.mark.usefixtures("downloads")
@alone
def test_the_recipe_takes_three_steps_on_two_processes(kind, tmp_path):
    (variables, serve), *launches = map(split, COMMANDS[:3] if kind == "full" else COMMANDS[3:])
    model, out, said = player(), tmp_path / "run", []
    assert serve[2] == load_config(RECIPE).model and serve[3:7] == ["--host", "127.0.0.1", "--port", "8000"]
    with vllm_server(*serve[7:], model=model, env=variables, hybrid=True) as url:
        for _, words in launches:
            words[0] = Path(sys.executable).with_name(words[0])
            words[words.index("--num_processes") + 1], words[words.index("--out") + 1] = "2", out
            assert not out.exists()
            command = [*words, f"model={model}", f"url={url}", *SIZES]
            done = subprocess.run(
                command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stdout + done.stderr
            said.append(done.stdout)
    print(said[0])
    assert all(re.search(rf"(?m)^ok +{topic}", said[0]) for topic in ("prefix cache", "weight route", "memory"))

    lines, dtype = metrics(out, "train"), choose_dtype("auto", torch.device("cpu"))
    print([(line["trained_tokens"], line["max_logprob_gap"]) for line in lines])
    assert [line["errors"] for line in lines] == [0] * 3 and all(line["grad_norm"] > 0 for line in lines)
    assert max(line["max_logprob_gap"] for line in lines) < (1e-4 if dtype == torch.float32 else 0.5)
    played = sdk.load(out / "samples" / "step-3.jsonl")
    assert {span.weight_version for episode in played for turn in episode.turns for span in turn.spans} == {"step-3"}
    assert all(turn.cached_tokens > 300 for episode in played for turn in episode.turns[1:])
    (served,) = (out / "served").iterdir()
    if kind == "lora":
        adapted = {name.split(".")[-3] for name in load_file(served / "adapter_model.safetensors")}
        assert adapted == {"in_proj", "q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj"}
    else:
        assert {tensor.dtype for tensor in load_file(served / "model.safetensors").values()} == {dtype}
        assert json.loads((served / "config.json").read_text())["architectures"] == ["NemotronHForCausalLM"]
    if dtype == torch.float32:
        new, old = (sdk.verify(played, str(place)).max_gap for place in (out / "model", model))
        print(f"the last validation is {new:.1e} from the new weights, and {old:.1e} from the old")
        assert new < 1e-4 and 10 * new < old
