"""What a real vLLM does with a request, whatever its route, for the scripted wires of vLLM and Dynamo."""

from typing import NamedTuple

import numpy as np
from aiohttp import web
from msgspec.structs import replace

from tokengym import testing
from tokengym.errors import ContextOverflow
from tokengym.sdk.engines.base import ScoreRequest
from tokengym.sdk.types import Generation, Sampling


class VllmFlags(NamedTuple):
    scale_out: bool = True
    processed: bool = False
    """--logprobs-mode processed_logprobs. Only a `TableEngine` heeds it."""
    masks: bool = False
    """--return-sampling-mask, which implies `processed`."""
    max_logprobs: int = 20


class Refusal(Exception):
    def response(self):
        status, message = self.args
        return web.json_response({"error": {"message": message, "code": status}}, status=status)


class TableEngine(testing.ScriptedEngine):
    """A model whose logits are `table[previous token % len(table)]`, with vLLM's sampler, which keeps ties at top-k.

    `log` has the true logprobs and kept sets. Any schema allows only the IDs in `grammar`.
    """

    def __init__(self, table, tokenizer=None, grammar=(), **options):
        super().__init__([], tokenizer, **options)
        self.table, self.grammar = np.asarray(table, np.float64), list(grammar)

    def logprobs(self, previous, sampling, schema=None):
        logits = self.table[previous % len(self.table)] / (sampling.temperature or 1)
        if schema is not None:
            logits = np.where(np.isin(np.arange(len(logits)), self.grammar), logits, -np.inf)
        if sampling.truncates:
            order = np.argsort(logits, kind="stable")
            if 0 < sampling.top_k < len(logits):
                logits[logits < logits[order[-sampling.top_k]]] = -np.inf
            tail = np.cumsum(np.exp(logits[order] - np.logaddexp.reduce(logits)))
            logits[order[tail <= 1 - sampling.top_p]] = -np.inf
        return logits - np.logaddexp.reduce(logits)

    def _line(self, turn, request):
        said = Generation([], [], "length", kept=[])
        while len(said.token_ids) < request.max_tokens and said.finish_reason == "length":
            seen = request.prompt_ids + said.token_ids
            row = self.logprobs(seen[-1], request.sampling, request.schema)
            noise = np.random.default_rng([request.seed, len(seen)]).gumbel(size=len(row))
            said.token_ids.append(id_ := int(np.argmax(row + noise * bool(request.sampling.temperature))))
            said.logprobs.append(float(row[id_]))
            said.kept.append(np.flatnonzero(row > -np.inf).astype(np.int32))
            said.finish_reason = "stop" if id_ in request.stop_token_ids else "length"
        return said


class Sampled(NamedTuple):
    generation: Generation
    masks: list | None = None
    top_logprobs: list | None = None
    prompt_logprobs: list | None = None

    def content(self):
        """The logprobs in the generate route's form."""
        ids, tops = self.generation.token_ids, self.top_logprobs or [{}] * len(self.generation.token_ids)
        rows = [[{"token_id": id_, "logprob": value, "rank": 1} for id_, value in top.items()] for top in tops]
        triples = zip(ids, self.generation.logprobs, rows, strict=False)
        return [{"token_id": id_, "logprob": logprob, "top_logprobs": row} for id_, logprob, row in triples]


async def sample_as_vllm(engine, request, values, flags, start=1):
    """Sample and score, or raise `Refusal`. `values` may hold `logprobs` and `prompt_logprobs`."""
    count, scored = values.get("logprobs") or 0, values.get("prompt_logprobs")
    if (asked := max(count, scored or 0)) > flags.max_logprobs:
        raise Refusal(400, f"Requested logprobs of {asked}, which is greater than max allowed: {flags.max_logprobs}")
    if flags.masks and not (request.sampling.top_k and request.sampling.temperature):
        raise Refusal(500, "")
    if request.sampling.top_k >= 2**30:
        request = replace(request, sampling=replace(request.sampling, top_k=0))
    has_table = isinstance(engine, TableEngine)
    if scored is not None or (count and not request.session and not has_table):
        # The one token of a teacher's request, or of a probe, is no turn of the script.
        prompt_logprobs = None if scored is None else await _score(engine, request, start, scored)
        return Sampled(Generation([0], [0.0], "length"), [[0]] if flags.masks else None, None, prompt_logprobs)
    try:
        generation = await engine.generate(replace(request, needs_kept=flags.masks))
    except ContextOverflow:
        raise Refusal(400, f"This model's maximum context length is {engine.max_context} tokens.") from None
    masks = None
    if flags.masks:
        sets = generation.kept or [None] * len(generation.token_ids)
        masks = [list(range(len(engine.tokenizer))) if kept is None else kept.tolist() for kept in sets]
    if not has_table:
        return Sampled(generation, masks)
    reported = request.sampling if flags.processed or flags.masks else Sampling()
    ids, logprobs, tops = generation.token_ids, [], []
    for previous, id_ in zip([request.prompt_ids[-1], *ids], ids, strict=False):
        row = np.maximum(engine.logprobs(previous, reported, request.schema), -9999).astype(np.float32)
        logprobs.append(float(row[id_]))
        tops.append({int(each): float(row[each]) for each in [id_, *np.argsort(-row)[:count]]})
    return Sampled(replace(generation, logprobs=logprobs), masks, tops if count else None)


def expand_images(request, images, expander):
    """Expand the request's first placeholders, one for each image. Any others stay as they are."""
    places = [place for place, id_ in enumerate(request.prompt_ids) if id_ == expander.vision.placeholder_id]
    if len(places) < len(images):
        raise Refusal(400, f"Expected there to be {len(images)} prompt placeholders, but found {len(places)}.")
    end = places[len(images) - 1] + 1
    expanded, request.images = expander.expand(request.prompt_ids[:end], images, 0)
    request.prompt_ids, request.vision = expanded + request.prompt_ids[end:], expander.vision


async def _score(engine, request, start, top_k):
    same = {name: getattr(request, name) for name in ("session", "images", "vision")}
    scores = await engine.score(ScoreRequest(token_ids=request.prompt_ids, start=start, top_k=top_k, **same))
    entries = [None] * start
    for index, (id_, logprob) in enumerate(zip(request.prompt_ids[start:], scores.logprobs, strict=True)):
        top = zip(scores.top_ids[index], scores.top_logprobs[index], strict=True) if top_k else ()
        entries.append({str(each): {"logprob": value} for each, value in [(id_, logprob), *top]})
    return entries
