"""No cache outlives a change of a live module's weights, however it was made."""

import peft
import pytest
import torch

from tests.support.chat_env import Chat
from tests.support.exactness import largest_gap
from tests.support.models import forward_logprobs, tiny_model
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk
from tokengym.sdk.engines.local import LocalEngine

PROMPT = list(range(30))


def fused_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def edit_one_weight(model):
    model.get_input_embeddings().weight.data[7, 5] += 9


def swap_two_rows(model):
    rows = model.get_input_embeddings().weight.detach().numpy()
    rows[[3, 60]] = rows[[60, 3]]


def new_storage(model):
    for parameter in model.parameters():
        parameter.data = parameter.data * 1.5


def new_parameters(model):
    model.load_state_dict({name: 1.5 * value for name, value in model.state_dict().items()}, assign=True)


def switch_adapter_off(model):
    model.base_model.disable_adapter_layers()


def adapted():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(tiny_model(97), config).eval()


@pytest.mark.parametrize(
    "change", [fused_step, edit_one_weight, swap_two_rows, new_storage, new_parameters, switch_adapter_off]
)
async def test_the_next_turn_starts_afresh(change):
    engine, request = LocalEngine(model := adapted()), sdk.Request(prompt_ids=PROMPT, max_tokens=4, session="same")
    async with engine.running():
        await engine.generate(request)
        assert (await engine.generate(request)).cached_tokens == 29
        change(model)
        generation = await engine.generate(request)
    assert generation.cached_tokens == 0
    assert generation.logprobs == pytest.approx(forward_logprobs(model, PROMPT + generation.token_ids)[30:], abs=1e-4)


@pytest.mark.parametrize("change", [fused_step, new_storage, switch_adapter_off])
@pytest.mark.parametrize("when", [2, 6])
async def test_a_turn_under_way_starts_again_with_the_new_weights(change, when):
    engine, passes = LocalEngine(model := adapted()), []

    def after_a_pass(*_):
        passes.append(None)
        if len(passes) == when:
            change(model)

    async with engine.running():
        model.get_output_embeddings().register_forward_hook(after_a_pass)
        generation = await engine.generate(sdk.Request(prompt_ids=PROMPT, max_tokens=6))
    expected = forward_logprobs(model, PROMPT + generation.token_ids)[30:]
    assert generation.logprobs == pytest.approx(expected, abs=1e-4) and len(passes) > when + 6


def streaming():
    model = tiny_model(hazard_tokenizer())
    policy = sdk.Policy.local(model, tokenizer=hazard_tokenizer(), max_tokens=4)
    groups = sdk.stream(Chat, policy, tasks=6, look_ahead=2, group_size=2, concurrency=2, on_length="continue")
    next(groups)
    return model, policy, groups


def test_a_stream_is_exact_after_a_fused_step_and_says_which_weights_sampled():
    model, policy, groups = streaming()
    with policy.paused():
        fused_step(model)
    last = list(groups)[-1]
    assert largest_gap(model, last) < 1e-3
    assert {span.weight_step for episode in last for turn in episode.turns for span in turn.spans} == {1}


def test_a_stream_refuses_a_step_that_it_was_not_told_of():
    model, _, groups = streaming()
    fused_step(model)
    with pytest.raises(sdk.UsageError, match=r"policy\.paused"):
        list(groups)


@pytest.mark.filterwarnings("ignore::UserWarning")
async def test_a_write_that_changes_no_value_is_no_change():
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    engine = LocalEngine(peft.get_peft_model(tiny_model(97, "qwen3_moe", **experts), config).eval())
    assert len((await engine.generate(sdk.Request(prompt_ids=PROMPT, max_tokens=4))).token_ids) == 4
    assert engine.weight_changes == 0
