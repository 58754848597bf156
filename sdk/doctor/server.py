"""Checks an inference server with a few short generations. It changes nothing on the server.

It also says which optional features the server has: images, kept sets, schemas and scoring. A missing feature is only a
warning, since a run that needs it is refused with the same remedy.
"""

import asyncio
import copy
import math
import secrets
from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from tokengym.environments.core.images import read_image
from tokengym.environments.core.messages import Message
from tokengym.errors import EngineError, Unsupported, UsageError
from tokengym.sdk.doctor.template import Finding
from tokengym.sdk.engines.base import EngineInfo, ScoreRequest
from tokengym.sdk.engines.vllm_sampler import VllmSampler
from tokengym.sdk.engines.workers import FleetEngine
from tokengym.sdk.policies.sampler import Sampler
from tokengym.sdk.templates import ChatFormat, Renderer, probes
from tokengym.sdk.types import Generation, Request, Sampling

_DEFAULTED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_SEEDS = 6
_TOKENS = 12
_CACHE_PROBE_LENGTHS = (300, 4400)
"""A cache holds only whole blocks. Those are mostly short, but a hybrid Mamba model's can be thousands of tokens."""
_FINER_HITS = "For a hybrid Mamba model, whose blocks are long, start vLLM with --prefix-match-unit 16."
_NEEDS_TOP_K = (
    "They cannot be checked, because with --return-sampling-mask the server fails a request that has no top_k. "
    "tokengym then sends one that keeps every token, which is very slow, so set `top_k` or `top_p`."
)
_SAME_LOGPROB = 1e-3
_PICTURE_SHAPE = (96, 128, 3)
_WORD = "doctor"


class _InterceptedEngine:
    """Wraps a server's engine, to keep its last raw reply and to leave some fields out of its requests."""

    def __init__(self, sampler: Sampler, *, without: tuple[str, ...] = ()) -> None:
        engine: Any = copy.copy(sampler.engine)
        self._send, self._without, engine.send = engine.send, without, self._observe
        self.last_reply = b"{}"
        self.generate = Sampler(engine, timeout=sampler.timeout, retries=min(sampler.retries, 1)).generate

    async def _observe(self, method: str, path: str, body: bytes | None = None, **options: Any) -> Any:
        if body:
            fields = msgspec.json.decode(body)
            body = msgspec.json.encode({name: value for name, value in fields.items() if name not in self._without})
        _, self.last_reply = response = await self._send(method, path, body, **options)
        return response


async def examine_server(sampler: Sampler, info: EngineInfo, chat_format: ChatFormat) -> AsyncIterator[Finding]:
    """Check what every run needs of a server: token IDs, logprobs, a prefix cache, and no sampling defaults."""
    server = _InterceptedEngine(sampler)
    request = _short_request(Renderer(chat_format))
    prompt_ids = request.prompt_ids
    request = replace(request, max_tokens=min(_TOKENS, max(1, (info.max_context or 10**9) - len(prompt_ids))))
    topic = "server"
    try:
        if isinstance(sampler.engine, FleetEngine):
            for finding in await _model_names(sampler.engine) + await _data_parallelism(sampler.engine):
                yield finding
        topic = "IDs and logprobs"
        generation = await server.generate(request)
        yield Finding("ok", topic, "the prompt is echoed unchanged, and each sampled ID has a logprob")
        yield _tokenizer(chat_format, generation, server.last_reply)
        topic = "logprob mode"
        mode = await sampler.logprob_mode(info, Sampling(temperature=0.5), lambda _: prompt_ids)
        raw = generation.logprobs[0] < -1e-6 and mode == "raw"
        yield Finding("ok", topic, "raw" if raw else f"{mode}, or the first token is certain")
        topic = "prefix cache"
        yield await _prefix_cache(server, info, chat_format, request)
        topic = "sampling defaults"
        if isinstance(sampler.engine, VllmSampler) and sampler.engine.needs_top_k:
            yield Finding("warning", topic, _NEEDS_TOP_K)
        elif sampler.engine.name != "sglang":  # whose native route does not read generation_config.json
            yield await _sampling_defaults(server, _InterceptedEngine(sampler, without=_DEFAULTED), request)
    except EngineError as error:
        yield Finding("fault", topic, str(error))


def _short_request(renderer: Renderer) -> Request:
    return Request(
        prompt_ids=renderer.open([probes.user("Write ten unrelated words.")]).prompt.ids(),
        max_tokens=_TOKENS,
        stop_token_ids=renderer.chat_format.stop_token_ids,
        session=f"doctor-{secrets.token_hex(8)}",
    )


async def _model_names(engine: FleetEngine) -> list[Finding]:
    bases = [card for card in await engine.list_models() if card.parent is None]
    root = next((card.root for card in bases if card.id == engine.model), None)
    names = [card.id for card in bases if root and card.root == root]
    if len(names) < 2:
        return []
    return [Finding("ok", "model names", f"{', '.join(names)} are one model, which is asked for as {engine.model}")]


async def _data_parallelism(engine: FleetEngine) -> list[Finding]:
    try:
        workers = await engine.list_workers()
        problems = await asyncio.gather(*(worker.data_parallel_problem() for worker in workers))
    except (EngineError, UsageError) as error:
        # Sampling through a router works even where its workers cannot be reached.
        return [Finding("warning", "workers", f"Weight updates and adapters must reach every worker. {error}")]
    pairs = zip(workers, problems, strict=True)
    return [Finding("warning", "adapters", f"LoRA cannot be trained on {w}. {why}") for w, why in pairs if why]


def _tokenizer(chat_format: ChatFormat, generation: Generation, reply: bytes) -> Finding:
    """Check that our tokenizer decodes the sampled IDs to the same text as the server's does."""
    fields = msgspec.json.decode(reply)
    choice = fields.get("choices", [fields])[0]  # SGLang's reply is the one choice
    message = choice.get("message") or {}
    is_parsed = any(message.get(field) for field in ("reasoning", "reasoning_content", "tool_calls"))
    theirs = choice.get("text") or (None if is_parsed else message.get("content"))
    if not theirs:
        return Finding("warning", "tokenizer", "The server sent no text to compare, so check that it is the model's.")

    def comparable(text: str) -> str:
        return "".join(chat_format.codec.controls.pattern.sub("", text).replace("\ufffd", "").split())

    ours = chat_format.codec.decode(generation.token_ids)
    if comparable(ours) == comparable(theirs):
        return Finding("ok", "tokenizer", "it decodes the sampled IDs as the server does")
    fix = "Pass the served model's own as --tokenizer."
    return Finding("fault", "tokenizer", f"It reads the sampled IDs as {ours!r}, and the server as {theirs!r}. {fix}")


async def _prefix_cache(
    server: _InterceptedEngine, info: EngineInfo, chat_format: ChatFormat, request: Request
) -> Finding:
    """Check that a second turn reuses the first turn's tokens."""
    room = (info.max_context or 10**9) - 8
    lengths = sorted({min(length, room) for length in _CACHE_PROBE_LENGTHS})
    for length in lengths:
        # The session's key makes the prompt new, so a hit can only come from the first request.
        prompt_ids = chat_format.codec.encode(f"{request.session} " + "word " * length)[:length]
        first = await server.generate(replace(request, prompt_ids=prompt_ids, max_tokens=1))
        second = await server.generate(replace(request, prompt_ids=prompt_ids + first.token_ids, max_tokens=1))
        if second.cached_tokens is None:
            fix = "Start vLLM with --enable-prompt-tokens-details to check it, and to record it."
            return Finding("warning", "prefix cache", f"The server does not say what it reuses. {fix}")
        if second.cached_tokens and length > lengths[0]:
            found = f"A second turn reused none of {lengths[0]} tokens, and {second.cached_tokens} of {length}"
            return Finding("warning", "prefix cache", f"{found}, so a short episode gets no hits. {_FINER_HITS}")
        if second.cached_tokens:
            return Finding("ok", "prefix cache", f"a second turn reused {second.cached_tokens} of {length} tokens")
    return Finding(
        "fault",
        "prefix cache",
        f"A second turn reused none of {length} tokens, so every turn computes its whole history. Start vLLM with "
        f"--enable-prefix-caching, and let any router keep a session on one worker. {_FINER_HITS}",
    )


async def _sampling_defaults(explicit: _InterceptedEngine, defaulted: _InterceptedEngine, request: Request) -> Finding:
    """Check that the server fills in no sampling values of its own.

    If it does not, a request with neutral values and one with none sample the same tokens from the same seed.
    """
    topic, fix = "sampling defaults", "Start vLLM with `--generation-config vllm`, and no --override-generation-config."
    requests = [replace(request, seed=seed) for seed in range(1, _SEEDS + 1)]
    sent = await asyncio.gather(*map(explicit.generate, requests))
    unsent = await asyncio.gather(*map(defaulted.generate, requests))
    if short := [
        len(g.token_ids) for g in sent if g.finish_reason == "length" and len(g.token_ids) < request.max_tokens
    ]:
        return Finding("fault", topic, f"The server stops after {short[0]} tokens, whatever is asked for. {fix}")
    suspects = [r for r, a, b in zip(requests, sent, unsent, strict=True) if _agreement(a, b) < math.inf]
    is_sure = True
    for suspect in suspects[:3]:
        # Rounding in a batch can change a sample too, so the difference must repeat, and a few tokens after it.
        a, a_again, b, b_again = [await way.generate(suspect) for way in (explicit, explicit, defaulted, defaulted)]
        repeated = min(_agreement(a, a_again), _agreement(b, b_again))
        is_sure &= repeated == math.inf
        if _agreement(a, b) + 3 < repeated:
            return Finding(
                "fault",
                topic,
                "The server fills in sampling values of its own, from the model's generation_config.json. tokengym "
                f"overrides them, but a proxy that drops a field, or any other client, samples differently. {fix}",
            )
    if not is_sure:
        return Finding("warning", topic, f"They cannot be checked, because a seed does not repeat. To be sure: {fix}")
    return Finding("ok", topic, f"none found: {_SEEDS} seeds sample alike with and without neutral values")


def _agreement(a: Generation, b: Generation) -> float:
    """Count the tokens for which two samples agree. It is infinite if they agree throughout."""
    pairs = zip(a.token_ids, b.token_ids, a.logprobs, b.logprobs, strict=False)
    differences = (index for index, (x, y, p, q) in enumerate(pairs) if x != y or abs(p - q) > _SAME_LOGPROB)
    return next(differences, math.inf)


def examine_images(renderer: Renderer) -> Iterator[Finding]:
    """Check that the template and the processor of a model that can see show an image from a user and from a tool."""
    try:
        result = probes.result() | _showing_a_picture("tool")
        messages = [_showing_a_picture("user"), probes.calling(probes.call()), result]
        first, _ = renderer.open(messages, probes.TOOLS).prompt.images
    except UsageError as error:
        yield Finding("warning", "images", str(error))
    else:
        size = f"one of {first.image.width}x{first.image.height} pixels takes {first.end - first.start:,} tokens"
        yield Finding("ok", "images", f"shown from a user and from a tool; {size}")


async def examine_features(sampler: Sampler, renderer: Renderer) -> AsyncIterator[Finding]:
    """Try each feature with a few tokens."""
    sampler = Sampler(sampler.engine, timeout=sampler.timeout, retries=min(sampler.retries, 1))
    request = _short_request(renderer)
    checks = {"kept sets": _kept_sets, "schemas": _schemas, "scoring": _scoring}
    if renderer.chat_format.placeholder_ids:
        checks["server images"] = _images
    for topic, check in checks.items():
        try:
            yield Finding("ok", topic, await check(sampler, renderer, request))
        except UsageError as error:
            yield Finding("warning", topic, str(error))
        except EngineError as error:
            # Another expansion than the processor's would make an error of every episode that has an image.
            yield Finding("fault" if check is _images else "warning", topic, str(error))


async def _kept_sets(sampler: Sampler, renderer: Renderer, request: Request) -> str:
    async def gives_them(sampling: Sampling) -> bool:
        return (await sampler.generate(replace(request, sampling=sampling))).kept is not None

    if await gives_them(Sampling(temperature=0.7, top_p=0.5)):
        return "given under top_p, top_k and schemas"
    if await gives_them(Sampling(temperature=0.7, top_p=0.95, top_k=20)):
        return "given under top_k=20, with any top_p or schema, but not without a top_k"
    raise Unsupported(
        "None are given, so tokens drawn under top_p, top_k or a schema cannot be trained. "
        "Start vLLM with --logprobs-mode processed_logprobs, and set a top_k of at most its --max-logprobs."
    )


async def _schemas(sampler: Sampler, renderer: Renderer, request: Request) -> str:
    await sampler.require("schemas")
    generation = await sampler.generate(replace(request, schema={"type": "string", "enum": [_WORD]}))
    ids = [id_ for id_ in generation.token_ids if id_ not in request.stop_token_ids]
    if not f'"{_WORD}"'.startswith(text := renderer.chat_format.codec.decode(ids).strip()):
        raise Unsupported(
            f"A schema that allows only {_WORD!r} was answered with {text!r}. If vLLM has a reasoning parser, start it "
            "with --enable-scale-out. Any proxy must pass the schema on."
        )
    return "obeyed"


async def _scoring(sampler: Sampler, renderer: Renderer, request: Request) -> str:
    await sampler.require("scoring")
    await sampler.score(ScoreRequest(token_ids=request.prompt_ids, start=1, session=request.session))
    return "it can be a teacher"


async def _images(sampler: Sampler, renderer: Renderer, request: Request) -> str:
    await sampler.require("images")
    prompt, vision = renderer.open([_showing_a_picture("user")]).prompt, renderer.images.vision
    await sampler.generate(replace(request, prompt_ids=prompt.ids(), images=prompt.images, vision=vision, max_tokens=1))
    return "the server expands an image to the same tokens as the model's processor"


def _showing_a_picture(role: str) -> Message:
    picture = read_image(np.random.default_rng(0).integers(0, 256, _PICTURE_SHAPE, np.uint8))
    return {"role": role, "content": [picture.part(), {"type": "text", "text": "What is this?"}]}
