"""A stock vLLM server, or a router before several, through `/v1/completions` with token IDs as the prompt.

SMG refuses such prompts, so through it the IDs go to the chat route, in the field that vLLM has for a prefill stage's
IDs. A reply counts only if it echoes the prompt unchanged and accounts for every token; an abort is never an ending.
"""

import io
import re

import msgspec
import numpy as np
from msgspec import Raw, Struct
from msgspec.structs import replace

from tokengym.errors import ContextOverflow, EngineError, EngineUnavailable
from tokengym.sdk.engines.http_engine import NULL, FleetEngine, ModelCard, Usage
from tokengym.sdk.engines.prompt_json import with_echo_marked
from tokengym.sdk.engines.workers import VllmWorker
from tokengym.sdk.types import Experts, Generation, Request, WeightSpan

# As worded by the releases from 0.10 to 0.35.
_OVERFLOW = re.compile(rb"maximum (context|model) length|max_(completion_)?tokens.{0,40}(too large|at least 1)")
_TEXT_PROMPTS_ONLY = b"StringOrArray"
"""In SMG's refusal of a list of IDs."""
_REWRITTEN = "Check for a proxy that rewrites prompts."
_OLD_VLLM = (
    "SMG refuses IDs as a prompt, and its workers did not read them from `kv_transfer_params`, as vLLM 0.35 does. "
    "Upgrade them, use vLLM Router, or put `tokengym gateway` before each worker and use Policy.dynamo."
)


class _TokenLogprob(Struct, gc=False):
    logprob: float


class _Logprobs(Struct):
    token_logprobs: list[float] | None = None
    content: list[_TokenLogprob] | None = None
    """The chat route's form."""


class _Choice(Struct):
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: Raw = NULL
    logprobs: _Logprobs | None = None
    weight_versions: list[WeightSpan] | None = None
    routed_experts: Raw = NULL


class _Completion(Struct):
    choices: tuple[_Choice]
    usage: Usage | None = None
    prompt_token_ids: Raw = NULL
    """Where the chat route puts them."""


class VllmEngine(FleetEngine):
    name = "vllm"
    reports_versions = True
    worker_kind = VllmWorker
    _through_chat = False
    _is_stock = True

    async def generate(self, request: Request) -> Generation:
        prompt, through_chat = self.prompts.encode(request.prompt_ids, request.session), self._through_chat
        if through_chat:
            path, fields = "/v1/chat/completions", self.chat_fields(request)
            fields["kv_transfer_params"] = {"prompt_token_ids": Raw(prompt)}
        else:
            path, fields = "/v1/completions", self.sampling_fields(request)
            fields.update(prompt=Raw(prompt), skip_special_tokens=False, logprobs=0)
        fields.update(return_token_ids=True, return_weight_versions=True)
        if request.routed_experts_from is not None:
            fields["routed_experts_prompt_start"] = request.routed_experts_from
        status, body = response = await self.send("POST", path, msgspec.json.encode(fields), session=request.session)
        if status == 200:
            return self._read(self.decode(with_echo_marked(body, prompt), _Completion), request)
        if status == 400 and _TEXT_PROMPTS_ONLY in body and not through_chat:
            self._through_chat = True
            return await self.generate(request)
        if status == 400 and _OVERFLOW.search(body):
            raise ContextOverflow(str(self.failure(response)))
        if status == 400 and b"Unsupported parameter(s)" in body:
            raise EngineError(f"{self.failure(response)} If this is Dynamo, use Policy.dynamo (--engine dynamo).")
        raise self.failure(response)

    async def list_models(self) -> list[ModelCard]:
        cards = await super().list_models()
        self._is_stock = all(card.owned_by == "vllm" for card in cards)
        if not any(card.owned_by == "self_hosted" for card in cards):
            return cards
        # SMG writes a list of its own, and keeps what the workers said under its workers' labels.
        labels = {worker.model_id: worker.labels for worker in await self.list_routed()}
        return [_labelled(card, labels.get(card.id, {})) for card in cards]

    async def check_route(self) -> None:
        if not self._is_stock:  # whatever relays vLLM's own model list relays its requests too
            await super().check_route()

    def _read(self, completion: _Completion, request: Request) -> Generation:
        (choice,), usage = completion.choices, completion.usage or Usage()
        aborted = choice.finish_reason == "abort" and choice.token_ids and choice.logprobs
        if choice.finish_reason not in ("stop", "length") and not aborted:
            raise EngineUnavailable(f"{self} did not finish the generation: {choice.finish_reason!r}.")
        echo = completion.prompt_token_ids if choice.prompt_token_ids == NULL else choice.prompt_token_ids
        if choice.token_ids is None or echo == NULL:
            raise EngineError(
                f"{self} returned no token IDs. It must be vLLM 0.10.2 or later, "
                "and any proxy before it must pass `return_token_ids` on."
            )
        given = choice.logprobs or _Logprobs()
        logprobs = [token.logprob for token in given.content] if given.content else given.token_logprobs
        if logprobs is None:
            raise EngineError(f"{self} returned no logprobs.")
        self.check_echo(echo, request.prompt_ids, _OLD_VLLM if self._through_chat else _REWRITTEN)
        if usage.completion_tokens not in (None, len(choice.token_ids)):
            raise EngineError(
                f"{self} counted {usage.completion_tokens} tokens but returned {len(choice.token_ids)} IDs."
            )
        return Generation(
            choice.token_ids,
            logprobs,
            "abort" if aborted else "stop" if choice.finish_reason == "stop" else "length",
            usage.cached_tokens,
            choice.weight_versions or [],
            None if request.routed_experts_from is None else self._experts(choice.routed_experts),
        )

    def _experts(self, encoded: Raw) -> Experts | None:
        """They come as a .npy file in base64."""
        if encoded == NULL:
            return None
        try:
            return np.lib.format.read_array(io.BytesIO(self.decode(bytes(encoded), bytes)), allow_pickle=False)
        except ValueError as error:
            raise EngineError(f"{self} returned routed experts that cannot be read: {error}") from None


def _labelled(card: ModelCard, labels: dict[str, str]) -> ModelCard:
    length = labels.get("max_model_len", "")
    return replace(card, root=labels.get("model_path"), max_model_len=int(length) if length.isdecimal() else None)
