"""Checks what a run depends on, before it takes a GPU: the reward, template, engine, weight route and memory.

It reads no weights unless the engine is local. It leaves no file, and leaves a server's weights as they are.
"""

import importlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from tokengym import sdk
from tokengym.environments.core import background
from tokengym.errors import TokengymError, UsageError
from tokengym.sdk.doctor.server import examine_server
from tokengym.sdk.doctor.template import Finding, examine_template
from tokengym.sdk.engines.base import NoAdapters
from tokengym.sdk.policy import sampler_of
from tokengym.sdk.runs.watches import UNTRAINED, is_untrained
from tokengym.sdk.templates import ChatFormat
from tokengym.sdk.templates.tokenizer.loading import load_template, load_tokenizer
from tokengym.training.grpo.config import Config
from tokengym.training.grpo.experience import Experience, teacher_error
from tokengym.training.grpo.games import Games, make_policy
from tokengym.training.grpo.memory import estimate
from tokengym.training.grpo.models import add_lora, check_servable, choose_dtype, recompute_activations
from tokengym.training.grpo.processes import shard_count
from tokengym.training.grpo.publishing import MERGING
from tokengym.training.grpo.reward_check import examine_rewards
from tokengym.training.grpo.run_folder import RunFolder
from tokengym.training.grpo.start import examples_of, flatten_for
from tokengym.training.grpo.untrained import make_model, make_tokenizer

_TIGHT = 0.85
_EXAMPLES = 32
_FORMAT_OPTIONS = ("tool_format", "history", "thinking", "thinking_budget")


def rehearse(config: Config, out: Path, resume: bool) -> Iterator[Finding]:
    """Yield a dry run's findings. Only a wrong config raises, so that one try shows every other fault."""
    games, folder, shards = Games(config), RunFolder(out), shard_count(config)
    folder.check_free(config, resume)
    disk = next(filter(Path.exists, (out, *folder.path.absolute().parents)))
    if not (disk.is_dir() and os.access(disk, os.W_OK)):
        raise UsageError(f"Cannot use {out} as a run's folder: {disk} is read-only, or is no folder.")
    source = config.tokenizer_source
    tokenizer = load_tokenizer(source) if source else make_tokenizer(partial(games.play, purpose="tokenizer"))
    model = _without_weights(config, tokenizer)
    if config.warm_start:
        few = replace(config.warm_start, episodes=min(config.warm_start.episodes, _EXAMPLES))
        records = flatten_for(model, tokenizer, config, itertools.islice(examples_of(few, games), _EXAMPLES))
        yield Finding("ok", "warm start", f"its first {len(records)} examples can be trained on")
    if config.plays:
        yield Finding("ok", "config", f"{config.steps} steps of {config.tasks_per_step} groups of {config.group_size}")
        yield from examine_rewards(config)

    options = {name: config.policy[name] for name in _FORMAT_OPTIONS if name in config.policy}
    template = load_template(config.policy.get("chat_template"))
    findings, chat_format = examine_template(tokenizer, chat_template=template, **options)
    yield from findings

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = choose_dtype(config.precision, device)
    if chat_format and config.plays:
        with ExitStack() as stack:
            topic, url = "engine", config.url
            try:
                if config.router:
                    url = stack.enter_context(sdk.run_router(config.router, api_key=config.policy.get("api_key")))
                live = config.model or make_model(config.untrained or {}, tokenizer)
                policy = make_policy(config, live, tokenizer, url)
                if url:
                    yield from background.run(_server(config, policy, chat_format))
                yield _episodes(config, games, policy)
                topic = "weight route"
                if url:
                    scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=disk))
                    yield _weight_route(config, policy, model, Path(scratch), dtype)
            except TokengymError as error:
                yield Finding("fault", topic, str(error))
    yield from _mamba_kernels(model, device)
    yield from _room(config, model, device, dtype, shards, disk)


def _without_weights(config: Config, tokenizer: Any) -> Any:
    try:
        shape = config.model and AutoConfig.from_pretrained(os.path.expanduser(config.model), trust_remote_code=False)
    except Exception as error:  # the Hub and transformers each have errors of their own
        raise UsageError(f"Cannot load the model {config.model!r}: {error}") from error
    kind: Any = (
        AutoModelForImageTextToText if type(shape) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else AutoModelForCausalLM
    )
    with torch.device("meta"):
        model = kind.from_config(shape) if shape else make_model(config.untrained or {}, tokenizer)
        if config.gradient_checkpointing:
            recompute_activations(model)
        if config.lora:
            model = add_lora(model, config.lora)
            check_servable(model, config.engine)
    return model


async def _server(config: Config, policy: sdk.Policy, chat_format: ChatFormat) -> list[Finding]:
    sampler = sampler_of(policy)
    async with sampler.running() as info:
        findings = [Finding("ok", "engine", f"serves {info.model}, context {info.max_context or 'not stated'}")]
        if config.model and config.model not in (info.model, info.tokenizer):
            findings.append(Finding("warning", "engine", f"Check that this is the model to train, {config.model}."))
        if (info.max_context or float("inf")) < (config.max_context or 0):
            findings.append(Finding("warning", "engine", f"That is less than max_context, {config.max_context}."))
        return findings + [finding async for finding in examine_server(sampler, info, chat_format)]


def _episodes(config: Config, games: Games, policy: sdk.Policy) -> Finding:
    batch = games.play(policy, "train", 1, group_size=2, teacher=games.teacher)
    if failed := next((episode for episode in batch if episode.reward is None), None):
        return Finding("fault", "episodes", f"One failed: {failed.error}")
    if error := next(filter(None, map(teacher_error, batch)), None):
        return Finding("fault", "episodes", f"The teacher did not score one: {error}")
    if all(map(is_untrained, batch)):
        return Finding("fault", "episodes", UNTRAINED)
    if any(episode.stop_reason == "context" and not episode.turns for episode in batch):
        return Finding("fault", "episodes", "The first prompt does not fit in the context. Raise max_context.")
    Experience.from_batch(batch, replace(config, drop_flat_groups=False, refill=0))  # refuses what the first step would
    endings = ", ".join(f"{e.stop_reason} after {sum(len(s.token_ids) for s in e.segments)} tokens" for e in batch)
    if all(episode.stop_reason == "context" for episode in batch):
        return Finding("warning", "episodes", f"Both ran out of context: {endings}. Check max_context.")
    return Finding("ok", "episodes", f"two were played: {endings}")


def _weight_route(config: Config, policy: sdk.Policy, model: Any, scratch: Path, dtype: torch.dtype) -> Finding:
    warning = ""
    if config.lora:
        zeros = {name: torch.zeros(value.shape) for name, value in model.state_dict().items() if "lora_" in name}
        model.save_pretrained(scratch, state_dict=zeros)
        scratch.chmod(0o755)
        try:
            policy.load_adapter(scratch)
        except NoAdapters:
            if dtype != torch.float32:
                raise
            warning = MERGING
        else:
            background.run(_unload(policy))
            if config.model and not config.warm_start:
                return Finding("ok", "weight route", "the server loaded an adapter of this shape, and sampled from it")
    with policy.paused():
        pass
    works = "every worker paused, cleared its cache and resumed. Each must also see --out at the same path"
    return Finding("warning" if warning else "ok", "weight route", warning or works)


async def _unload(policy: sdk.Policy) -> None:
    sampler = sampler_of(policy)
    assert sampler.adapter is not None
    for worker in await sampler.engine.list_workers():
        await worker.unload_adapter(sampler.adapter.name)


def _mamba_kernels(model: Any, device: torch.device) -> Iterator[Finding]:
    """Say whether Mamba layers will get their kernels, without which transformers falls back on plain torch."""
    # A gated delta layer has an `A_log` too, but no `D`, and its kernels come from another package.
    if not any(hasattr(module, "A_log") and hasattr(module, "D") for module in model.modules()):
        return
    failures = []
    for package in "mamba_ssm", "causal_conv1d":
        try:
            importlib.import_module(package)
        except Exception as error:  # a build for another torch or CUDA fails in many ways
            failures.append(f"{package} ({error})")
    if not failures:
        yield Finding("ok", "kernels", "mamba_ssm and causal_conv1d are installed, and Mamba layers use them on a GPU")
        return
    text = (
        f"Cannot import {' or '.join(failures)}. Without these kernels, Mamba layers train much more slowly on a GPU, "
        "and take more memory. Run `pip install --no-build-isolation mamba-ssm causal-conv1d` there."
    )
    # The kernels do not run on a CPU, so there the run loses nothing.
    yield Finding("warning" if device.type == "cuda" else "ok", "kernels", text)


def _room(
    config: Config, model: Any, device: torch.device, dtype: torch.dtype, shards: int, disk: Path
) -> Iterator[Finding]:
    needs = estimate(model, config, dtype, shards)
    if device.type == "cuda":
        memory = torch.cuda.mem_get_info()[0]
    else:
        processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // processes
    yield _fits(
        "memory",
        needs.weights + needs.activations,
        memory,
        f"each process needs about {needs.weights / 1e9:.1f} GB for weights and their state, and "
        f"{needs.activations / 1e9:.1f} GB for activations; it has {memory / 1e9:.1f} GB on {device.type}",
        "Shard over more processes with `accelerate launch --use_fsdp`, use `lora`, or lower micro_batch_tokens.",
    )
    free = shutil.disk_usage(disk).free
    text = f"the run holds up to {needs.disk / 1e9:.1f} GB; {free / 1e9:.1f} GB are free"
    yield _fits("disk", needs.disk, free, text, "Lower keep_checkpoints, or give another --out.")


def _fits(topic: str, need: float, room: float, text: str, way_out: str) -> Finding:
    if need < _TIGHT * room:
        return Finding("ok", topic, text)
    return Finding("fault" if need > room else "warning", topic, f"{text}. {way_out}")
