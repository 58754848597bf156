"""Real TRL against real vLLM, in one process and in two."""

import pickle
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.models import forward_logprobs, save_tiny_model
from tests.support.processes import ROOT, on_loopback_alone
from tests.support.programs import vllm_server
from tests.support.tokenizers import hazard_tokenizer
from tests.support.trl_runs import asks, expected_step, train_with_trl, tree_agent, trees
from tokengym import sdk
from tokengym.training import trl as trl_adapter

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"), hazard_tokenizer(), head_dim=32, hidden_size=64)


@pytest.fixture(scope="module")
def url(folder):
    with vllm_server(
        "--enable-lora", "--max-loras=2", model=folder, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    ) as url:
        yield url


def gap(records, model):
    return max(
        abs(recorded - computed)
        for record in records
        for segment in record.segments
        for recorded, computed, trained in zip(
            segment.logprobs, forward_logprobs(model, segment.token_ids), segment.loss_mask, strict=True
        )
        if trained
    )


# The adapter goes first, since it needs the base weights that the server started with.
@pytest.mark.parametrize("lora", [peft.LoraConfig(task_type="CAUSAL_LM"), None], ids=["lora", "full"])
def test_vllm_samples_from_the_trainers_weights_after_each_of_two_steps(folder, url, lora, tmp_path):
    policy, old = sdk.Policy.vllm(url), AutoModelForCausalLM.from_pretrained(folder)
    adapter = trl_adapter.TRLAdapter(None, policy, agent=tree_agent)
    model = AutoModelForCausalLM.from_pretrained(folder)
    trainer = train_with_trl(tmp_path, adapter, model=model, tasks=trees(True), max_steps=2, peft_config=lora)
    at_the_end = sdk.rollout(None, policy, trees(True), agent=tree_agent, max_tokens=5)

    played = [batch["episodes"] for batch in trainer.seen] + [at_the_end]
    to_new = [(b["own"] - b["sampling_per_token_logps"])[b["trained"]].abs().max().item() for b in trainer.seen]
    to_new.append(gap(at_the_end, trainer.model.eval()))
    to_old = [gap(records, old) for records in played]
    print("largest gap after 0, 1 and 2 steps, to the trainer's weights:", to_new, "and to the first ones:", to_old)
    assert max(to_new) < 1e-3 and to_old[0] < 1e-3 and min(to_old[1:]) > 0.05
    for step, records in enumerate(played):
        assert {span.weight_version for r in records for turn in r.turns for span in turn.spans} == {f"step-{step}"}


def test_two_processes_that_share_a_group_take_the_right_step_and_both_follow_the_adapter(folder, tmp_path):
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = on_loopback_alone(*torchrun, "-m", "tests.stack.test_trl", folder, tmp_path)
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, cwd=ROOT)
    assert done.returncode == 0, done.stderr[-3000:]
    halves = [pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(2)]
    assert [half.pop() for half in halves] == [[-2, -2], [-2, -2]], "being cut off on one process must not pay"
    batch = sdk.Batch([record for half, _, _ in halves for record in half])
    assert [len(half.seat(None)) for half, _, _ in halves] == [2, 2] and len({r.task_id for r in batch}) == 1
    start = AutoModelForCausalLM.from_pretrained(folder)
    for name, expected in expected_step(start, batch, "dapo", "group").items():
        assert (halves[0][1][name] - expected).abs().max() < 0.01 * (expected - start.get_parameter(name)).abs().max()
    assert halves[0][2] == halves[1][2] and len(set(halves[0][2])) == 2 and None not in halves[0][2]


class AdapterNames(sdk.Engine, sdk.Worker):
    """Notes which adapter each process asks for."""

    def __init__(self):
        self.asked = {}

    async def generate(self, request):
        self.asked[request.adapter] = None
        return sdk.Generation([5], [-1.0], "length")

    async def list_workers(self):
        return [self]

    async def load_adapter(self, name, folder):
        pass


async def paying_on_one_process(episode):
    turn = await episode.sample(episode.open([asks("Hello")]))
    if torch.distributed.get_rank():
        await episode.sample(turn.then(asks("Go on.")))
    return -2


def in_each_process(folder, out):
    batches, rollout = [], trl_adapter.rollout
    trl_adapter.rollout = lambda *a, **k: batches.append(rollout(*a, **k)) or batches[-1]
    common = {"tasks": trees(True), "per_device_train_batch_size": 2, "optim": "sgd", "max_grad_norm": 0}
    model = AutoModelForCausalLM.from_pretrained(folder)
    train_with_trl(out, trl_adapter.TRLAdapter(None, agent=tree_agent), model=model, loss_type="dapo", **common)

    policy = sdk.Policy(engine := AdapterNames(), tokenizer=hazard_tokenizer())
    adapter = trl_adapter.TRLAdapter(None, policy, agent=tree_agent, sync_weights=True)
    train_with_trl(out, adapter, max_steps=2, peft_config=peft.LoraConfig(task_type="CAUSAL_LM"), **common)
    cut_off = train_with_trl(out, trl_adapter.TRLAdapter(None, agent=paying_on_one_process, max_steps=1), **common)
    rewards = [episode.reward for episode in cut_off.seen[0]["episodes"]]
    found = [batches[0], model.state_dict(), list(engine.asked)[:2], rewards]
    Path(out, f"{torch.distributed.get_rank()}.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    in_each_process(*sys.argv[1:])
