"""Two processes publish weights together, and both learn how it went."""

import sys
from pathlib import Path

import pytest
from accelerate import Accelerator

from tests.support.models import save_tiny_model
from tests.support.ranks import join_ranks, run_ranks
from tests.support.tokenizers import hazard_tokenizer
from tests.training.toy import toy_config
from tokengym import sdk
from tokengym.training.grpo.learner import Learner
from tokengym.training.grpo.publishing import MERGING, Publisher
from tokengym.training.grpo.run_folder import RunFolder


def test_both_processes_follow_an_update_a_refused_adapter_and_a_failure(tmp_path):
    base = save_tiny_model(tmp_path / "base", hazard_tokenizer())
    with RunFolder(tmp_path / "run").claimed(toy_config(), resume=False):
        run_ranks(2, "tests.stack.test_publishing", base, tmp_path / "run", env={"CUDA_VISIBLE_DEVICES": ""})


class TakesNoAdapters(sdk.Engine, sdk.Worker):
    def __init__(self):
        self.loaded = []

    async def generate(self, request):
        return sdk.Generation([5], [-1.0], "length")

    async def list_workers(self):
        return [self]

    async def load(self, folder):
        if folder.endswith("step-2"):
            raise sdk.EngineError("Out of memory.")
        self.loaded.append(Path(folder).name)


def in_each_process(base, out):
    join_ranks()
    accelerator, said = Accelerator(cpu=True), []
    learner = Learner.load(base, toy_config("untrained=null", f"model={base}", "lora.rank=2"), accelerator)
    policy = sdk.Policy(engine := TakesNoAdapters(), tokenizer=hazard_tokenizer())
    publisher = Publisher(learner, hazard_tokenizer(), RunFolder(Path(out)), policy, said.append)
    publisher.begin(0, base_is_new=False)
    publisher.publish(1)
    assert accelerator.num_processes == 2 and policy.weight_step == 2
    expected = (["step-0", "step-1"], [f"warning: {MERGING}"]) if accelerator.is_main_process else ([], [])
    assert (engine.loaded, said) == expected
    with pytest.raises(sdk.TokengymError, match="Out of memory"):
        publisher.publish(2)


if __name__ == "__main__":
    in_each_process(*sys.argv[1:])
