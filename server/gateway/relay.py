"""Samples after a caller's own IDs, as a Dynamo frontend does. The caller keeps the record."""

import secrets
from array import array

from tokengym.environments.contract.messages import Reply
from tokengym.errors import ContextOverflow
from tokengym.sdk.apis.chat import ChatCompletions
from tokengym.sdk.apis.matching import Said
from tokengym.sdk.engines.base import Request, Sampling
from tokengym.sdk.episodes.tree import Context, SampledTurn, Tokens, Tree
from tokengym.sdk.models.base import DEFAULT_MAX_TOKENS
from tokengym.sdk.models.token_actor import TokenActor, spans_of
from tokengym.sdk.records.trajectory import RunSettings, Turn


async def relay(actor: TokenActor, run: RunSettings, codec: ChatCompletions, key: str) -> Said:
    ask, prompt_ids, run = codec.ask, codec.request.token_data or [], codec.ask.sampling.over(run)
    limit = run.max_tokens or DEFAULT_MAX_TOKENS
    if run.max_context is not None and (limit := min(limit, run.max_context - len(prompt_ids))) <= 0:
        raise ContextOverflow(f"The prompt has {len(prompt_ids)} tokens, and the context holds {run.max_context}.")
    request = Request(
        prompt_ids=prompt_ids,
        max_tokens=limit,
        sampling=run.sampling or Sampling(),
        seed=secrets.randbits(63) if ask.seed is None else ask.seed % 2**63,
        stop_token_ids=tuple(codec.request.stop_token_ids) or actor.chat_format.stop_token_ids,
        session=key,
    )
    generation = await actor.sampler.generate(request)
    ids = generation.token_ids
    record = Turn(
        spans_of(generation, len(prompt_ids), len(ids)), "stop" if generation.finish_reason == "stop" else "length"
    )
    record.cached_tokens = generation.cached_tokens
    tokens = Tokens.of(prompt_ids + ids, array("d", generation.logprobs), parent=None, extends=False)
    reply = Reply(actor.chat_format.codec.decode(ids[:-1] if ids[-1] in request.stop_token_ids else ids))
    turn = SampledTurn(Context(Tree(actor, run, key), None, [], []), reply, record, tokens=tokens)
    return Said(turn, secrets.token_hex(12), None, 0, record.messages, [], 0, ask)
