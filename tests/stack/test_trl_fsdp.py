"""Real TRL under accelerate's FSDP 2 with its default, a sharded state dict, in two processes."""

import sys
from pathlib import Path

import peft
import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from transformers import AutoModelForCausalLM

from tests.support.models import forward_logprobs, save_tiny_model
from tests.support.ranks import join_ranks, run_ranks
from tests.support.tokenizers import hazard_tokenizer
from tests.support.trl_runs import train_with_trl, tree_agent, trees
from tokengym import sdk
from tokengym.training.trl import TRLAdapter

PROBE = list(range(20, 60))


def test_the_engine_gets_the_whole_of_a_sharded_model_or_adapter(tmp_path):
    base = save_tiny_model(tmp_path / "base", hazard_tokenizer())
    run_ranks(2, "tests.stack.test_trl_fsdp", base, tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    for kind in "full", "lora":
        (served,) = (tmp_path / kind / "_served").iterdir()
        model = AutoModelForCausalLM.from_pretrained(served if kind == "full" else base)
        start = torch.tensor(forward_logprobs(AutoModelForCausalLM.from_pretrained(base), PROBE))
        sent = forward_logprobs(model if kind == "full" else peft.PeftModel.from_pretrained(model, served), PROBE)
        trainers = torch.load(tmp_path / f"{kind}.pt")
        print(kind, gap := (torch.tensor(sent) - trainers).abs().max(), moved := (start - trainers).abs().max())
        assert served.name.startswith("step-2") and gap < 1e-4 and moved > 0.1


class Receiver(sdk.Engine, sdk.Worker):
    """Takes any weights, and samples a token that depends on the seed alone."""

    def __init__(self, kept):
        self.kept = kept

    async def generate(self, request):
        return sdk.Generation([5 + request.seed % 50], [-1.0], "length", kept=self.kept)

    async def list_workers(self):
        return [self]

    async def load(self, folder):
        pass

    async def load_adapter(self, name, folder):
        pass


def shard_on_a_cpu_too():
    """accelerate takes an FSDP plugin only on a GPU. This does for a CPU what it does there."""
    initialize = AcceleratorState.__init__

    def with_fsdp(state, *arguments, fsdp_plugin=None, **options):
        initialize(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin := fsdp_plugin or getattr(state, "fsdp_plugin", None):  # each later call resets the type
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = with_fsdp


def in_each_process(base, out):
    join_ranks()
    shard_on_a_cpu_too()
    for kind, lora in ("full", None), ("lora", peft.LoraConfig(task_type="CAUSAL_LM")):
        # Kept sets on one process alone must not put the two out of step.
        kept = [torch.arange(60).numpy()] if kind == "full" and torch.distributed.get_rank() == 0 else None
        policy = sdk.Policy(Receiver(kept), tokenizer=hazard_tokenizer())
        trainer = train_with_trl(
            Path(out, kind),
            TRLAdapter(None, policy, agent=tree_agent, sync_weights=True),
            model=AutoModelForCausalLM.from_pretrained(base),
            peft_config=lora,
            tasks=trees(False),
            max_steps=2,
            per_device_train_batch_size=2,
            fsdp=True,
            fsdp_config={"version": 2, "state_dict_type": "SHARDED_STATE_DICT"},
        )
        assert "SHARDED" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
        assert any(isinstance(weight, torch.distributed.tensor.DTensor) for weight in trainer.model.parameters())
        logprobs = forward_logprobs(trainer.model.eval(), PROBE)
        if trainer.accelerator.is_main_process:
            torch.save(torch.tensor(logprobs), Path(out, f"{kind}.pt"))


if __name__ == "__main__":
    in_each_process(*sys.argv[1:])
