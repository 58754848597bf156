"""The values that make up one turn, in the order that the turn uses them. Read this file first.

    Query ──Renderer──→ Prompt ──→ Request ──Engine──→ Generation ──Renderer──→ Completion

An episode asks a policy a `Query`. A token policy renders it as a `Prompt`, sends that to an engine in a `Request`, and
parses the engine's `Generation` into a `Completion`, which the episode keeps as a turn.
"""

import hashlib
import math
import zlib
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from tokengym.environments.core.images import Image
from tokengym.environments.core.messages import Message, Reply, Tool, with_checked_images
from tokengym.errors import UsageError

LogprobMode = Literal["raw", "processed", "unknown"]
"""Whether logprobs are the model's own, or come after temperature, top-p and top-k."""

Experts: TypeAlias = NDArray[Any]
"""The integer IDs of routed experts, [token, layer, k]."""

TokenIds: TypeAlias = NDArray[np.int32]

NOT_FINITE = -9999.0
"""What vLLM sends for a logprob of minus infinity. Dynamo sends less still."""

_ID_BYTES = 4
_CHUNK_BYTES = 4096


class Query(Struct, frozen=True, eq=False):
    """What a policy is asked to answer: the turn that came before, and the messages since then."""

    parent: "Completion | None"
    """None where a conversation starts."""
    messages: list[Message]
    tools: list[Tool]
    prefill: Message | None = None
    """An assistant message that the reply must begin with."""
    forced_call: str | None = None
    """The tool that the reply must begin to call, or "" for any tool."""
    single_call: bool = False
    """Whether only the reply's first call counts."""
    schema: dict[str, Any] | None = None
    """The JSON Schema that the reply's content must obey, unless the reply calls a tool."""
    judged_tools: frozenset[str] = frozenset()
    """The environment's own tools. It judges their calls, so those are never mended, even if the tool is `strict`."""
    needs_kept: bool = True
    """Whether to find the reply's `KeptSets`. One that is never trained, such as a judge's, needs none."""
    rendered: Any = None
    """A `RenderState` that already holds the messages, where a client brought its own tokens."""

    @classmethod
    def of(cls, parent: "Completion | None", messages: Iterable[Any], tools: list[Tool]) -> "Query":
        """Make a query from copies of a user's messages. A last one from the assistant is the prefill."""
        copies = []
        for message in messages:
            if not isinstance(message, dict) or "role" not in message:
                example = '{"role": "user", "content": "Hello"}'
                raise UsageError(f"A message is a dict such as {example}, not {message!r:.80}.")
            copies.append(with_checked_images(message))
        prefill = copies.pop() if copies and copies[-1]["role"] == "assistant" else None
        return cls(parent, copies, tools, prefill)


class PromptImage(Struct, frozen=True):
    """An image in a prompt. The tokens `[start:end]` stand for it, as the model's own processor wrote them."""

    image: Image
    start: int
    end: int


class Vision(Struct, frozen=True):
    """How a model's processor reads images. With this, a trainer turns them into tensors without the model's files."""

    placeholder_id: int
    """The one token that a chat template writes for an image, and that the processor then expands."""
    pixel_id: int
    """The token in whose places the model reads an image's pixels. For most models it is the placeholder."""
    image_processor: dict[str, Any]
    """The settings of transformers' image processor, with its class as `image_processor_type`."""
    token_types: bool = False
    """Whether the processor gives the model `mm_token_type_ids`, which M-RoPE needs."""


class Prompt(Struct, frozen=True, eq=False):
    """A sequence of token IDs that never changes. It is an earlier prompt and the chunks that it adds.

    The turns of a conversation, and all its branches, therefore share the tokens that they have in common.
    """

    parent: "Prompt | None" = None
    chunks: tuple[bytes, ...] = ()
    """The token IDs that it adds, packed at 32 bits an ID. A prompt with a parent has exactly one chunk."""
    length: int = 0
    images: tuple[PromptImage, ...] = ()
    """All its images in order, those of its ancestors included."""
    added_json: bytes = b""
    """The IDs that it adds to its parent, as part of a JSON list. `json` fills this in."""

    @classmethod
    def of(cls, ids: Sequence[int], images: Iterable[PromptImage] = (), reusing: Iterable[bytes] = ()) -> "Prompt":
        """Make a prompt with no parent. A chunk that equals one in `reusing` takes no further memory."""
        packed, known = array("I", ids).tobytes(), {chunk: chunk for chunk in reusing}
        chunks = [packed[start : start + _CHUNK_BYTES] for start in range(0, len(packed), _CHUNK_BYTES)]
        return cls(None, tuple(known.get(chunk, chunk) for chunk in chunks), len(ids), tuple(images))

    def extended(self, ids: Sequence[int], images: tuple[PromptImage, ...] = ()) -> "Prompt":
        """Return this prompt with `ids` after it, and with the `images` that those stand for."""
        return Prompt(self, (array("I", ids).tobytes(),), self.length + len(ids), self.images + images) if ids else self

    def extends(self, other: "Prompt") -> bool:
        """Tell whether this prompt is `other`, or was made by extending it."""
        prompt: Prompt | None = self
        while prompt is not None and prompt.length > other.length:
            prompt = prompt.parent
        return prompt is other

    def first(self, length: int) -> "Prompt":
        """Return the prompt of its first `length` tokens. The cut may not fall in its root or before an image."""
        prompt = self
        while prompt.parent and prompt.length > length:
            prompt = prompt.parent
        if prompt.length == length:
            return prompt
        return prompt.extended(self.packed(prompt.length)[: length - prompt.length])

    def ids(self, start: int = 0) -> list[int]:
        """Return the token IDs from position `start` on. The cost depends only on how many those are."""
        return self.packed(start).tolist()

    def packed(self, start: int = 0) -> "array[int]":
        """Return the same IDs as `ids` in an array, which is far cheaper to make than a list."""
        wanted = (self.length - start) * _ID_BYTES
        if wanted <= 0:
            return array("I")
        last = self.chunks[-1]  # which is all that most callers want
        return array("I", (last if len(last) >= wanted else b"".join(self.all_chunks(start)))[-wanted:])

    def json(self) -> bytes:
        """Return the token IDs as a JSON list. What `extended` added is encoded once, however many turns send it."""
        parts, prompt = [b"]"], self
        while prompt.parent:
            if not prompt.added_json:
                added = msgspec.json.encode(memoryview(prompt.chunks[0]).cast("I").tolist())[1:-1]
                msgspec.structs.force_setattr(prompt, "added_json", b"," + added if prompt.parent.length else added)
            parts.append(prompt.added_json)
            prompt = prompt.parent
        # This part is not kept, since `history="template"` may give every turn a long one of its own.
        parts.append(msgspec.json.encode(prompt.ids())[:-1] if prompt.length else b"[")
        return b"".join(reversed(parts))

    def all_chunks(self, start: int = 0) -> tuple[bytes, ...]:
        """Return its chunks after those of its ancestors, leaving out the ancestors that end before `start`."""
        backwards: list[bytes] = []
        prompt: Prompt | None = self
        while prompt is not None and prompt.length > start:
            backwards += prompt.chunks[::-1]
            prompt = prompt.parent
        return tuple(backwards[::-1])

    def __repr__(self) -> str:
        return f"<Prompt of {self.length} tokens>"


class Sampling(Struct, frozen=True, kw_only=True):
    """How tokens are drawn. The defaults use the model's own distribution, as a policy gradient assumes."""

    temperature: float = 1.0
    """The logits are divided by this. 0 always takes the likeliest token."""
    top_p: float = 1.0
    """Draws only from the likeliest tokens that have this much probability together. 1 keeps every token."""
    top_k: int = 0
    """Draws only from this many of the likeliest tokens. 0 keeps every token."""

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < float("inf"):
            raise UsageError(f"temperature must be 0 or more, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise UsageError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if self.top_k < 0:
            raise UsageError(f"top_k must be 0 (off) or more, not {self.top_k}.")

    @property
    def changes_logprobs(self) -> bool:
        """Whether raw and processed logprobs differ. Greedy sampling reports the model's own in either mode."""
        return self.temperature not in (0, 1) or self.truncates

    @property
    def truncates(self) -> bool:
        """Whether top-p or top-k leaves some tokens out of a random draw."""
        return self.temperature != 0 and (self.top_p < 1 or self.top_k > 0)


def derive_seed(*parts: object) -> int:
    """Return a seed that depends only on `parts`, and is the same in every process and every release.

    It has 63 bits, so that no two turns share one, and every engine's signed integer holds it.
    """
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


class Request(Struct, kw_only=True):
    """What an engine is asked to sample."""

    prompt_ids: list[int]
    """The prompt's token IDs. Never change this list, and copy it if you keep it after `generate` returns. For an
    engine with `sends_json`, the list is made only when it is first read."""
    max_tokens: int
    """The most tokens to sample."""
    sampling: Sampling = Sampling()
    """The temperature, top-p and top-k."""
    seed: int = 0
    """The seed for this request's random draws."""
    stop_token_ids: tuple[int, ...] = ()
    """Sampling ends after any of these. The generation includes the one that was sampled."""
    session: str = ""
    """An ID that all the turns of one episode share, for routing and cache reuse."""
    adapter: str | None = None
    """The name under which the workers loaded the LoRA adapter to sample from. None means the base model."""
    routed_experts_from: int | None = None
    """The first position in the prompt for which to report the experts that ran. None asks for none."""
    images: tuple[PromptImage, ...] = ()
    """All the images in the prompt. `prompt_ids` already holds the full run of tokens for each."""
    vision: Vision | None = None
    """How to read the images, if there are any."""
    schema: dict[str, Any] | None = None
    """A JSON Schema. The sampled text must obey it from its first token on, and a stop token then ends it."""
    tokenizer: Any = None
    """With a schema, the policy's `tokenizers.Tokenizer`, for an engine that builds the grammar itself."""
    needs_kept: bool = True
    """Whether the caller wants `Generation.kept`. If not, an engine may skip it, and give its server's own logprobs."""

    def prompt_json(self) -> bytes:
        """Return `prompt_ids` as JSON."""
        held: Prompt | list[int] = _held_prompt.__get__(self)
        return held.json() if isinstance(held, Prompt) else msgspec.json.encode(held)


def _prompt_as_list(request: Request) -> list[int]:
    held: Prompt | list[int] = _held_prompt.__get__(request)
    if isinstance(held, Prompt):
        request.prompt_ids = held = held.ids()
    return held


# A policy stores the `Prompt` itself in this field for an engine with `sends_json`. A list of a long prompt's IDs would
# take ten times its memory, and such an engine never needs one.
_held_prompt = vars(Request)["prompt_ids"]
Request.prompt_ids = property(_prompt_as_list, _held_prompt.__set__)  # type: ignore[assignment]


class WeightSpan(Struct, frozen=True):
    """Says which version of the weights sampled `token_ids[start:end]` of a generation."""

    version: str | None
    """The version's name. None if the engine keeps versions but cannot tell this one."""
    start: int
    """The index of its first token."""
    end: int
    """The index after its last token."""
    step: int | None = None
    """How many weight updates the policy had made by then. An engine leaves it None, and the policy fills it in."""


class Generation(Struct):
    """What an engine sampled."""

    token_ids: list[int]
    """The sampled tokens, including the stop token."""
    logprobs: list[float]
    """The logprob of each token. Each is finite, and at most 0."""
    finish_reason: Literal["stop", "length", "abort"] = "stop"
    """Why sampling ended: a `stop` token, the `length` limit, or an `abort` by the engine. After an abort during a
    weight update, the turn goes on from these tokens. After any other abort it starts again."""
    cached_tokens: int | None = None
    """How many prompt tokens the engine found in its prefix cache. None if it does not say."""
    weight_versions: list[WeightSpan] = []
    """Which version of the weights sampled which tokens. It is empty if the engine does not say."""
    routed_experts: Experts | None = None
    """The experts that ran, as [token, layer, k], from `Request.routed_experts_from` on. The last sampled token has
    none, since the model has not read it."""
    kept: list[TokenIds | None] | None = None
    """For each token, the IDs that top-p, top-k and the schema left to draw from, or None if they left out none.

    An engine that gives these must give `logprobs` under that very distribution: after the temperature, and over the
    kept IDs alone. One that cannot know both gives None.
    """


class Span(Struct, omit_defaults=True):
    """Points to `segments[segment].token_ids[start:end]`: tokens that one version of the weights sampled."""

    segment: int
    """The segment's index in the record's `segments`."""
    start: int
    """The index of its first token in that segment."""
    end: int
    """The index after its last token."""
    weight_version: str | None = None
    """The name of that version. None if it is not known."""
    weight_step: int | None = None
    """How many weight updates the policy had made by then. If one may have come meanwhile, it is the older count."""


class Routing(Struct):
    """Which experts a mixture-of-experts model ran in one turn, at one byte an expert where that is enough.

    Its rows are those of the forward passes that sampled the turn: from its parent's last token to the one before its
    own last.
    """

    start: int
    """The position of its first row."""
    shape: tuple[int, int, int]
    """Tokens, layers, and experts for each token."""
    dtype: Literal["u1", "<i2"]
    data: bytes

    def __post_init__(self) -> None:
        if min(self.start, *self.shape) < 0 or len(self.data) != math.prod(self.shape) * int(self.dtype[-1]):
            raise ValueError(f"{len(self.data)} bytes are not routed experts of shape {self.shape} from {self.start}")

    @property
    def end(self) -> int:
        return self.start + self.shape[0]

    def rows(self) -> Experts:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    @classmethod
    def of(cls, start: int, rows: Experts) -> "Routing":
        dtype: Literal["u1", "<i2"] = "u1" if rows.min(initial=0) >= 0 and rows.max(initial=0) < 256 else "<i2"
        tokens, layers, chosen = rows.shape
        return cls(start, (tokens, layers, chosen), dtype, rows.astype(dtype).tobytes())


class KeptSets(Struct):
    """For each token that a turn sampled, the IDs that the sampler could have drawn in its place.

    The turn's logprobs are then those of that very distribution: after the temperature, and over the kept IDs alone.
    """

    index: list[int]
    """The number of each token's set, in the order of the turn's spans, or -1 for the whole vocabulary."""
    sizes: list[int]
    """How many IDs each set has."""
    gaps: bytes
    """The sets end to end, each sorted, as the steps from each ID to the next: little-endian int32, in zlib."""

    @classmethod
    def of(cls, kept: Iterable[TokenIds | None]) -> "KeptSets":
        """Store each different set once. A grammar's sets are nearly the whole vocabulary, but they repeat."""
        numbers: dict[bytes, int] = {}
        keys = [None if ids is None else np.sort(ids).astype("<i4").tobytes() for ids in kept]
        index = [-1 if key is None else numbers.setdefault(key, len(numbers)) for key in keys]
        gaps = np.diff(np.frombuffer(b"".join(numbers), "<i4"), prepend=0).astype("<i4")
        return cls(index, [len(key) // _ID_BYTES for key in numbers], zlib.compress(gaps.tobytes(), 1))

    def sets(self) -> list[TokenIds]:
        """Return the different sets, which `index` numbers."""
        ids = np.cumsum(np.frombuffer(zlib.decompress(self.gaps), "<i4"), dtype=np.int32)
        return np.split(ids, np.cumsum(self.sizes))[:-1]


class Completion(Struct, frozen=True, eq=False):
    """A policy's answer to a query. A hosted model and a solver give only a reply, and no tokens."""

    reply: Reply
    cut_off: Literal["length", "context"] | None = None
    """What ended the reply early, if anything did: `max_tokens`, or the end of the context window."""
    state: Any = None
    """What the policy needs to go on from here. For a token policy it is the renderer's `RenderState`."""
    tokens: Prompt | None = None
    """The prompt that the model saw, followed by what it sampled."""
    spans: Sequence[Span] = ()
    """Which of those tokens were sampled. Their `segment` is 0 until a record gives them one."""
    logprobs: "array[float]" = field(default_factory=lambda: array("d"))
    """One for each token of the spans."""
    cached_tokens: int | None = None
    stop: str | None = None
    """The stop string that ended it, if one did."""
    missing_stop_token: bool = False
    routed_experts: Routing | None = None
    kept: KeptSets | None = None
    """None unless sampling left tokens out, and the engine said which it kept."""
    untrained: Sequence[Span] = ()
    """The tokens that were sampled under a schema by an engine that gave no kept sets. They are not in `spans`."""
    vision: Vision | None = None
    """How the images of `tokens` were read, if it has any."""
    sampled_from: int = 0
    """The position in `tokens` of the first one that was sampled."""

    @property
    def untrained_tokens(self) -> int:
        return sum([span.end - span.start for span in self.untrained]) if self.untrained else 0


class Scores(Struct, omit_defaults=True):
    """A model's own logprobs of some tokens, at temperature 1 and over the whole vocabulary."""

    logprobs: list[float]
    """The logprob of each scored token."""
    top_ids: list[list[int]] = []
    """For each token, the `top_k` likeliest IDs in its place, the likeliest first. It is empty if `top_k` is 0."""
    top_logprobs: list[list[float]] = []
    """The logprobs of those IDs, in the same order."""
