"""A stock vLLM server, through `/v1/completions` with token IDs as the prompt.

Every sampling value is sent, so that the model's `generation_config.json` fills in none. A reply counts only if it
echoes the prompt unchanged and accounts for every token; an abort is never an ending.
"""

import re

import msgspec
from msgspec import Raw, Struct

from tokengym.errors import ContextOverflow, EngineError, EngineUnavailable
from tokengym.sdk.engines.base import Generation, Request, WeightSpan
from tokengym.sdk.engines.http_engine import HttpEngine

# As worded by the releases from 0.10 to 0.35.
_OVERFLOW = re.compile(rb"maximum (context|model) length|max_tokens.{0,40}(too large|at least 1)")
_NULL = Raw(b"null")


class _Logprobs(Struct):
    token_logprobs: list[float]


class _Choice(Struct):
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: Raw = _NULL
    logprobs: _Logprobs | None = None
    weight_versions: list[WeightSpan] | None = None


class _CacheUse(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    completion_tokens: int | None = None
    prompt_tokens_details: _CacheUse | None = None


class _Completion(Struct):
    choices: tuple[_Choice]
    usage: _Usage | None = None


class VllmEngine(HttpEngine):
    name = "vllm"

    async def generate(self, request: Request) -> Generation:
        prompt = Raw(msgspec.json.encode(request.prompt_ids))
        fields = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": request.max_tokens,
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            "top_k": request.sampling.top_k,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "seed": request.seed,
            "stop_token_ids": request.stop_token_ids,
            "skip_special_tokens": False,
            "logprobs": 0,
            "return_token_ids": True,
            "return_weight_versions": True,
        }
        status, body = await self.send("POST", "/v1/completions", msgspec.json.encode(fields), session=request.session)
        if status == 400 and _OVERFLOW.search(body):
            raise ContextOverflow(str(self.failure(status, body)))
        if status != 200:
            raise self.failure(status, body)
        return self._read(self.decode(body, _Completion), prompt, request)

    def _read(self, completion: _Completion, prompt: Raw, request: Request) -> Generation:
        (choice,), usage = completion.choices, completion.usage or _Usage()
        if choice.finish_reason not in ("stop", "length"):
            raise EngineUnavailable(f"{self} did not finish the generation: {choice.finish_reason!r}.")
        if choice.token_ids is None or choice.prompt_token_ids == _NULL:
            raise EngineError(
                f"{self} returned no token IDs. It must be vLLM 0.10.2 or later, "
                "and any proxy before it must pass `return_token_ids` on."
            )
        if choice.logprobs is None:
            raise EngineError(f"{self} returned no logprobs.")
        # Equal bytes spare decoding the echo; a proxy may space the same list differently.
        echo = choice.prompt_token_ids
        if echo != prompt and self.decode(bytes(echo), list[int]) != request.prompt_ids:
            raise EngineError(f"{self} echoed another prompt than was sent. Check for a proxy that rewrites prompts.")
        if usage.completion_tokens not in (None, len(choice.token_ids)):
            raise EngineError(
                f"{self} counted {usage.completion_tokens} tokens but returned {len(choice.token_ids)} IDs."
            )
        return Generation(
            choice.token_ids,
            choice.logprobs.token_logprobs,
            "stop" if choice.finish_reason == "stop" else "length",
            usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None,
            choice.weight_versions or [],
        )
