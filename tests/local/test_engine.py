import asyncio
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.models import forward_logprobs, tiny_model
from tokengym.errors import ContextOverflow, EngineError, UsageError
from tokengym.sdk.engines.base import EngineInfo
from tokengym.sdk.engines.local import LocalEngine
from tokengym.sdk.types import Request

VOCAB = 97


def ids(count, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=count)


def gap(model, prompt, generation):
    expected = forward_logprobs(model, prompt + generation.token_ids)[len(prompt) :]
    return np.abs(np.subtract(expected, generation.logprobs)).max()


async def episode(engine, number, opening=20, turns=3):
    """Pairs share a prompt, all share an opening, and turns end at different times."""
    prompt, log = ids(opening) + ids(3 + number // 2, number // 2 + 1), []
    for turn in range(turns):
        seed = 100 * number + turn
        request = Request(prompt_ids=prompt, max_tokens=6, seed=seed, stop_token_ids=(*range(12),), session=str(number))
        log.append((prompt, generation := await engine.generate(request)))
        prompt = prompt + generation.token_ids + ids(1 + (number + turn) % 5, seed)
    engine.release(str(number))
    return log


async def play(engine, count=6, **options):
    async with engine.running():
        logs = await asyncio.gather(*(episode(engine, number, **options) for number in range(count)))
    return [turn for log in logs for turn in log]


def passes(model):
    """A list that gains the number of tokens in each forward pass."""
    sizes = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel()))
    return sizes


EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("architecture", "config", "packed"),
    [
        ("llama", {}, True),
        ("gpt2", {}, True),
        ("mistral", {"sliding_window": 11}, True),
        ("gemma2", {"sliding_window": 11, "attn_logit_softcapping": 0.5}, True),
        ("gpt_oss", {"sliding_window": 11, **EXPERTS}, True),
        ("nemotron_h", {}, False),
        ("bloom", {}, False),
    ],
)
async def test_logprobs_equal_one_forward_pass(architecture, config, packed, caplog):
    model = tiny_model(VOCAB, architecture, **config)
    turns = await play(LocalEngine(model))
    assert max(gap(model, *turn) for turn in turns) < 1e-4
    assert ("one by one" not in caplog.text) == packed
    for (before, sampled), (_, generation) in zip(turns[::3], turns[1::3], strict=True):
        assert generation.cached_tokens >= len(before) + len(sampled.token_ids) - 1


WIDE = {"hidden_size": 512, "intermediate_size": 128, "head_dim": 64, "initializer_range": 0.05}


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])  # Qwen 2's layers have biases.
async def test_a_model_wide_enough_for_other_kernels_is_exact_before_and_after_its_weights_change(architecture):
    model = tiny_model(VOCAB, architecture, **WIDE)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)).eval()
    engine = LocalEngine(model)
    for _ in range(2):
        for parameter in model.parameters():
            parameter.data.add_(torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0)), alpha=0.02)
        assert max(gap(model, *turn) for turn in await play(engine, count=24, turns=2)) < 1e-4


async def test_a_shared_prompt_and_a_shared_opening_are_computed_once():
    model = tiny_model(VOCAB)
    engine = LocalEngine(model)
    prompts = [ids(600) + [group] * 10 for group in range(4) for _ in range(8)]
    async with engine.running():
        sizes = passes(model)
        done = await asyncio.gather(*(engine.generate(Request(prompt_ids=p, max_tokens=1)) for p in prompts))
    assert sizes == [600 + 4 * 10]
    assert [generation.cached_tokens for generation in done[:10]] == [0, *[609] * 7, 600, 609]


async def test_long_prompts_are_exact_in_pieces_and_past_a_sliding_window():
    model = tiny_model(VOCAB, "mistral", sliding_window=300)
    turns = await play(LocalEngine(model), count=3, opening=2300, turns=2)
    assert max(gap(model, *turn) for turn in turns) < 1e-4


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
@pytest.mark.parametrize("limits", [{"max_batch": 1}, {"cache_tokens": 70}, {"max_batch": 3, "cache_tokens": 150}])
async def test_neither_the_batch_nor_a_full_cache_changes_a_token(architecture, limits):
    model = tiny_model(VOCAB, architecture)
    together, apart = await play(LocalEngine(model)), await play(LocalEngine(model, **limits))
    assert [turn.token_ids for _, turn in apart] == [turn.token_ids for _, turn in together]
    assert max(gap(model, *turn) for turn in apart) < 1e-4


async def test_a_seed_gives_the_same_bits_however_slow_the_loop_is():
    class Slow(LocalEngine):
        async def generate(self, request):
            await asyncio.sleep(0)
            time.sleep(request.seed % 3 / 500)
            return await super().generate(request)

    model = tiny_model(VOCAB)
    assert await play(Slow(model), 16) == await play(LocalEngine(model), 16)


async def test_a_short_request_joins_and_leaves_while_a_long_one_runs_and_cancelling_frees_its_place():
    engine = LocalEngine(tiny_model(VOCAB), max_batch=2)
    async with engine.running():
        long = [asyncio.create_task(engine.generate(Request(prompt_ids=ids(5), max_tokens=8000))) for _ in range(2)]
        short = asyncio.create_task(engine.generate(Request(prompt_ids=ids(7, 1), max_tokens=2)))
        await asyncio.sleep(0.05)
        assert not short.done()
        long[0].cancel()
        assert len((await short).token_ids) == 2
        assert not long[1].done()
    long[1].cancel()
    await asyncio.wait(long)
    assert "tokengym-local" not in [thread.name for thread in threading.enumerate()]


async def test_requests_outside_a_rollout_outlast_each_other():
    engine = LocalEngine(tiny_model(VOCAB))
    first = asyncio.create_task(engine.generate(Request(prompt_ids=ids(5), max_tokens=8000)))
    await engine.generate(Request(prompt_ids=ids(5), max_tokens=1))
    later = asyncio.create_task(engine.generate(Request(prompt_ids=ids(5), max_tokens=20)))
    await asyncio.sleep(0)
    first.cancel()
    assert len((await later).token_ids) == 20


async def test_a_failing_pass_fails_its_requests_and_the_engine_goes_on():
    model = tiny_model(VOCAB).train()
    engine, request = LocalEngine(model), Request(prompt_ids=ids(9), max_tokens=3)
    async with engine.running():
        hook = model.model.layers[0].register_forward_hook(lambda *_: 1 / 0)
        failures = await asyncio.gather(engine.generate(request), engine.generate(request), return_exceptions=True)
        hook.remove()
        generation = await engine.generate(request)
    assert all(isinstance(failure, EngineError) and "ZeroDivisionError" in str(failure) for failure in failures)
    assert model.training and model.config._attn_implementation == "sdpa"
    assert generation.cached_tokens == 0 and gap(model, ids(9), generation) < 1e-4


async def test_nan_logits_fail_only_the_requests_that_have_them():
    model = tiny_model(VOCAB)
    model.get_input_embeddings().weight.data[1] = torch.nan
    engine = LocalEngine(model)
    async with engine.running():
        requests = [Request(prompt_ids=prompt, max_tokens=1) for prompt in ([1, 5, 6, 7], [4, 5, 6])]
        bad, good = await asyncio.gather(*map(engine.generate, requests), return_exceptions=True)
    assert isinstance(bad, EngineError) and "NaN" in str(bad)
    assert gap(model, [4, 5, 6], good) < 1e-4


async def test_a_live_module_is_sampled_in_eval_mode_and_left_as_it_was():
    lora = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.5, init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(VOCAB, attention_dropout=0.5), lora).train()
    model.activation_checkpointing_enable()
    model.base_model.model.model.layers[1].eval()
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.01, repetition_penalty=9.0)
    modes, torch_state, python_state = [m.training for m in model.modules()], torch.get_rng_state(), random.getstate()
    turns = await play(LocalEngine(torch.nn.DataParallel(model)))
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), torch_state) and random.getstate() == python_state
    assert turns[0][0] == turns[3][0] and turns[0][1].token_ids != turns[3][1].token_ids
    model(input_ids=torch.tensor([ids(5)])).logits.sum().backward()
    assert max(gap(model.eval(), *turn) for turn in turns) < 1e-4


@pytest.mark.parametrize("config", [{}, WIDE])
@pytest.mark.parametrize("precision", ["weights", "autocast"])
async def test_half_precision_keeps_the_fast_path(precision, config, caplog):
    model = tiny_model(VOCAB, **config)
    if precision == "weights":
        model.bfloat16()
    else:  # as accelerate does it
        model._original_forward, model.forward = model.forward, torch.autocast("cpu")(model.forward)
    assert max(gap(model, *turn) for turn in await play(LocalEngine(model), opening=200)) < 0.1
    assert "one by one" not in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
async def test_a_model_whose_tokens_also_meet_outside_attention_is_found_out(dtype, caplog):
    model = tiny_model(VOCAB).to(dtype)
    model.get_input_embeddings().register_forward_hook(lambda _, __, embedded: embedded.cumsum(1))
    assert max(gap(model, *turn) for turn in await play(LocalEngine(model), 2)) < 0.1
    assert "over the whole history" in caplog.text


async def test_ddp_and_compile_wrappers_are_seen_through(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    model, calls = tiny_model(VOCAB), []
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        ddp = torch.nn.parallel.DistributedDataParallel(model)
        ddp.register_forward_hook(lambda *_: calls.append("a pass that other ranks would have to join"))
        turns = await play(LocalEngine(torch.compile(ddp, backend="eager")), 2)
    finally:
        torch.distributed.destroy_process_group()
    assert not calls and max(gap(model, *turn) for turn in turns) < 1e-4


async def test_prompt_tuning_is_exact():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(tiny_model(VOCAB), config).eval()
    assert max(gap(model, *turn) for turn in await play(LocalEngine(model), 2)) < 1e-4


async def test_nothing_is_kept_across_calls_or_past_an_optimizer_step():
    model = tiny_model(VOCAB)
    engine, request = LocalEngine(model), Request(prompt_ids=ids(30), max_tokens=4, session="same")

    async def check(cached):
        generation = await engine.generate(request)
        assert generation.cached_tokens == cached and gap(model, ids(30), generation) < 1e-4

    await check(0)
    async with engine.running():
        await check(0)
        await check(29)
        model(input_ids=torch.tensor([ids(9)])).logits.square().sum().backward()
        torch.optim.AdamW(model.parameters(), lr=0.05).step()
        await check(0)
        model.get_input_embeddings().weight.data.mul_(2)  # which no version counter shows
        async with engine.running():
            await check(0)
        await check(29)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
async def test_another_thread_gets_the_models_own_attention_during_a_pass(attention):
    model = tiny_model(VOCAB)
    model.set_attn_implementation(attention)
    expected, seen = forward_logprobs(model, ids(9)), []

    def meanwhile(*_):
        hook.remove()
        seen.append(ThreadPoolExecutor().submit(forward_logprobs, model, ids(9)).result())

    engine = LocalEngine(model)
    async with engine.running():
        hook = model.model.layers[0].register_forward_hook(meanwhile)
        await engine.generate(Request(prompt_ids=ids(5), max_tokens=1))
    assert seen == [expected]


async def test_a_folder_loads_on_first_use_in_float32_and_its_context_is_kept(tmp_path):
    engine = LocalEngine(tmp_path)
    tiny_model(VOCAB, "gpt2", max_position_embeddings=24).bfloat16().save_pretrained(tmp_path)
    async with engine.running() as info:
        assert info == EngineInfo(
            model=str(tmp_path), tokenizer=str(tmp_path), max_context=24, logprob_mode="processed"
        )
        generation = await engine.generate(Request(prompt_ids=ids(20), max_tokens=50))
        with pytest.raises(ContextOverflow):
            await engine.generate(Request(prompt_ids=ids(24), max_tokens=1))
        with pytest.raises(EngineError, match="vocabulary"):
            await engine.generate(Request(prompt_ids=[VOCAB], max_tokens=1))
    assert (len(generation.token_ids), generation.finish_reason) == (4, "length")
    assert gap(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), ids(20), generation) < 1e-4


async def test_mistakes_are_named(tmp_path):
    model = tiny_model(VOCAB)
    for source, options, cause in [
        (tmp_path, {}, "Cannot load the model"),
        (tmp_path, {"dtype": "flaot32"}, "Did you mean 'float32'"),
        (tmp_path, {"device": "gpu"}, "Cannot use device"),
        (model, {"dtype": "float16"}, "never moved or cast"),
        (model, {"max_batch": 0}, "max_batch"),
        (model.model, {}, "not a causal language model"),
        (3, {}, "not int"),
    ]:
        with pytest.raises(UsageError, match=cause):
            await play(LocalEngine(source, **options))
