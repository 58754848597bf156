"""Samples after a caller's own IDs, as a Dynamo frontend does. The caller keeps the record."""

import secrets
from array import array

from tokengym.environments.core.messages import Reply
from tokengym.errors import ContextOverflow
from tokengym.sdk.chat_api.chat import ChatCompletions
from tokengym.sdk.chat_api.matching import Said
from tokengym.sdk.episodes.tree import Node
from tokengym.sdk.policies.base import DEFAULT_MAX_TOKENS
from tokengym.sdk.policies.token import TokenCompleter, spans_of
from tokengym.sdk.records.trajectory import RunSettings
from tokengym.sdk.types import Completion, Prompt, Query, Request, Sampling


async def relay(completer: TokenCompleter, run: RunSettings, codec: ChatCompletions, key: str) -> Said:
    ask, prompt_ids, run = codec.ask, codec.request.token_data or [], codec.ask.sampling.over(run)
    limit = run.max_tokens or DEFAULT_MAX_TOKENS
    if run.max_context is not None and (limit := min(limit, run.max_context - len(prompt_ids))) <= 0:
        raise ContextOverflow(f"The prompt has {len(prompt_ids)} tokens, and the context holds {run.max_context}.")
    request = Request(
        prompt_ids=prompt_ids,
        max_tokens=limit,
        sampling=run.sampling or Sampling(),
        seed=secrets.randbits(63) if ask.seed is None else ask.seed % 2**63,
        stop_token_ids=tuple(codec.request.stop_token_ids) or completer.chat_format.stop_token_ids,
        session=key,
    )
    generation = await completer.sampler.generate(request)
    ids = generation.token_ids
    reply = Reply(completer.chat_format.codec.decode(ids[:-1] if ids[-1] in request.stop_token_ids else ids))
    completion = Completion(
        reply,
        cut_off=None if generation.finish_reason == "stop" else "length",
        tokens=Prompt.of(prompt_ids + ids),
        spans=spans_of(generation, len(prompt_ids), len(ids)),
        logprobs=array("d", generation.logprobs),
        cached_tokens=generation.cached_tokens,
    )
    turn = Node(None, Query(None, [], []), completion, run, request.seed, reply, [reply.to_message()])
    return Said(turn, secrets.token_hex(12), None, 0, turn.messages, [], 0, ask, completer)
