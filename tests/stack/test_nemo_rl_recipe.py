"""NeMo RL's own entry point reads the whole recipe, and runs until it starts the Dynamo that its image provides."""

import json
import os
import shutil
import subprocess
import tempfile

import pytest

from tests.support.nemo_rl import nemo_rl_checkout, nemo_rl_python
from tests.support.processes import ROOT, on_loopback_alone, tokengym
from tests.support.tokenizers import nemotron_tokenizer

RECIPE = "examples/nemo_gym/grpo_wordle.yaml"
RESOLVE = """
import json, sys, warnings
from omegaconf import OmegaConf
from nemo_rl.models.generation.dynamo.arguments import build_dynamo_vllm_argv
from nemo_rl.models.generation.dynamo.config import DynamoConfig
from nemo_rl.utils.config import load_config, register_omegaconf_resolvers

register_omegaconf_resolvers()
config = OmegaConf.to_container(load_config(sys.argv[1]), resolve=True)
generation = config["policy"]["generation"]
generation["vllm_cfg"]["load_format"] = "dummy"  # as the entry point sets it
warnings.simplefilter("error")  # NeMo RL only warns of a setting that Dynamo ignores
dynamo = DynamoConfig.model_validate(generation)
argv = build_dynamo_vllm_argv(
    model_name=config["policy"]["model_name"], namespace="test", seed=0,
    vllm_cfg=dynamo.vllm_cfg.model_dump(), vllm_kwargs=dynamo.vllm_kwargs, dynamo_cfg=dynamo.dynamo_cfg,
)
print(json.dumps([config, argv]))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Follows the manual's steps in a scratch folder, and gives a function that runs NeMo RL's Python there."""
    checkout, home = nemo_rl_checkout(), tmp_path_factory.mktemp("nemo-rl")
    shutil.copytree(checkout / "examples", home / "examples")
    shutil.copy(ROOT / "examples/nemo_rl/grpo_wordle.yaml", home / RECIPE)
    nemotron_tokenizer().save_pretrained(home / "tokenizer")
    made = tokengym("nemo-gym", "wordle", "--agent", "simple_agent", "--max-steps", 12, "--out", home / "gym")
    assert made.returncode == 0, made.stderr
    with tempfile.TemporaryDirectory() as ray_home:  # Ray's sockets need a short path.
        env = os.environ | {"PYTHONPATH": str(checkout), "GYM_ROOT": str(home / "gym"), "HF_HOME": str(home / "hub")}
        env |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "MLFLOW_DISABLE_TELEMETRY": "true"}
        env |= {"NEMO_RL_DYNAMO_VENV_DIR": str(home / "no-dynamo"), "NEMO_RL_VENV_DIR": str(home / "venvs")}
        # NeMo RL would otherwise join any Ray cluster that it finds.
        env |= {"RAY_ADDRESS": "local", "RAY_TMPDIR": ray_home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

        def run(*arguments):
            command = on_loopback_alone(nemo_rl_python(), *arguments)
            return subprocess.run(command, cwd=home, env=env, capture_output=True, text=True, timeout=1200)

        yield run


def test_the_entry_point_runs_until_it_starts_the_workers(run):
    done = run("examples/nemo_gym/run_grpo_nemo_gym.py", "--config", RECIPE, "policy.tokenizer.name=./tokenizer")
    print(done.stdout[-3000:], done.stderr[-3000:])
    assert "FileNotFoundError: Dynamo executable" in done.stderr
    assert "inference cluster initialized with 1 nodes with 4 GPUs" in done.stdout
    assert "Validation dataloader loaded with 100 samples" in done.stdout
    assert "Training dataloader loaded with 15 samples" in done.stdout  # which are batches of 64


def test_the_resolved_config_is_a_whole_run_and_no_smoke_test(run):
    done = run("-c", RESOLVE, RECIPE)
    assert done.returncode == 0, done.stderr
    config, argv = json.loads(done.stdout.splitlines()[-1])
    grpo, policy = config["grpo"], config["policy"]
    # Asynchronous GRPO reads the tasks once, whatever `max_num_epochs` says.
    assert not grpo["async_grpo"]["enabled"]
    assert grpo["max_num_epochs"] * (1000 // grpo["num_prompts_per_step"]) >= grpo["max_num_steps"] == 200
    assert config["checkpointing"]["enabled"] and config["checkpointing"]["save_period"] == grpo["val_period"] == 10
    assert policy["train_global_batch_size"] == 1024
    sampling = {name: policy["generation"][name] for name in ("max_new_tokens", "temperature", "top_p", "top_k")}
    assert sampling == {"max_new_tokens": 1024, "temperature": 1.0, "top_p": 1.0, "top_k": None}
    assert not config["env"]["nemo_gym"].keys() & {"code_gen", "policy_model"}  # which the inherited recipe sets
    for flag in "--mamba-ssm-cache-dtype float32", "--max-num-seqs 256", "--max-model-len 4096":
        assert flag in " ".join(argv)
