"""Gives a forward pass the images that its tokens stand for, whichever part of an image it covers.

The model's own `get_image_features` encodes each image once, and its forward pass takes the result as
`mm_encoder_outputs`, one row for each image token. transformers splits a long prompt in the same way.
"""

import hashlib
import inspect
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cachetools
import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokengym.environments.core.images import Image
from tokengym.errors import EngineError, Unsupported
from tokengym.sdk.engines.local.model import CausalLM
from tokengym.sdk.pixels import pixel_inputs
from tokengym.sdk.types import PromptImage, Vision

_AXES = 3
"""M-RoPE places a token by its time, height and width."""
_CACHE_BYTES = 512 << 20
_SHIFTS_KEPT = 1 << 16


@dataclass(slots=True, eq=False)
class ImageSpan:
    """An image in a sequence, with the tokens that stand for it from `start` on."""

    image: Image
    vision: Vision
    start: int
    tokens: list[int]
    key: int
    """A 128-bit hash of its pixels, of how they are read, and of its tokens."""
    shift: int | None = None
    """What it adds to the position of each later token under M-RoPE, once that is known."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class BadImage(EngineError):
    """One image cannot be read, which is no fault of the other sequences in its batch."""

    def __init__(self, message: str, span: ImageSpan) -> None:
        super().__init__(message)
        self.span = span


class ImagePart(NamedTuple):
    """The positions `[start:end]` of a sequence with these images, which lie at `offset` in a pass's row of tokens."""

    images: list[ImageSpan]
    start: int
    end: int
    offset: int


class _Encoded(NamedTuple):
    features: Tensor
    """[layers, image tokens, width]. The first layer replaces the embeddings, and DeepStack adds the others later."""
    moves: NDArray[np.int64]
    """[axes, tokens of the span]: how far M-RoPE moves each from its place in the text."""
    shift: int
    output_type: type
    """The class of the encoder's output."""
    as_tensor: list[bool]
    """Whether the model wants each layer as a tensor with a batch of one, or else in a list."""


class _Covered(NamedTuple):
    """The tokens `span.tokens[part]` of an image, which lie at `offset` in a pass's row."""

    span: ImageSpan
    encoded: _Encoded
    part: slice
    offset: int


def check_sees(model: CausalLM) -> None:
    """Refuse a model that takes no images, or whose images cannot be read token by token."""
    if not hasattr(model.core.config, "vision_config") and model.image_token_id is None:
        name = model.name or type(model.core).__name__
        raise Unsupported(f"{name} is a text-only model. Images need a vision-language model.")
    # Outside M-RoPE, token types let the tokens of an image attend to later ones.
    looks_ahead = "token_type_ids" in model.accepts or ("mm_token_type_ids" in model.accepts and not model.rope_index)
    if looks_ahead or "mm_encoder_outputs" not in model.accepts or model.image_token_id is None:
        cause = "its image tokens attend to later ones" if looks_ahead else "it takes no encoded images in its prompt"
        raise cannot_show(model, cause)


def cannot_show(model: CausalLM, cause: str) -> Unsupported:
    name = type(model.core).__name__
    return Unsupported(f"The local engine cannot show images to {name}, because {cause}. Serve it with vLLM.")


def image_spans(
    model: CausalLM, ids: list[int], images: Iterable[PromptImage], vision: Vision | None
) -> list[ImageSpan]:
    """Return a request's images with their tokens, having checked that they account for all of its image tokens."""
    check_sees(model)
    if vision is None or vision.pixel_id != model.image_token_id:
        raise EngineError(f"This model reads images at token {model.image_token_id}: is the processor its own?")
    settings, end = msgspec.json.encode(vision.image_processor), 0
    spans = []
    for shown in images:
        if not end <= shown.start < shown.end <= len(ids):
            raise EngineError(f"An image at tokens {shown.start} to {shown.end} overlaps another or the prompt's end.")
        tokens, end = ids[shown.start : shown.end], shown.end
        digest = hashlib.sha256(shown.image.digest.encode() + settings + array("I", tokens).tobytes()).digest()
        spans.append(ImageSpan(shown.image, vision, shown.start, tokens, int.from_bytes(digest[:16])))
    if extra := ids.count(vision.pixel_id) - sum(span.tokens.count(vision.pixel_id) for span in spans):
        raise EngineError(f"The prompt has {extra} image tokens that belong to none of its images.")
    return spans


def pixel_tensors(model: CausalLM, span: ImageSpan) -> dict[str, Tensor]:
    """Return what the image processor makes of one image, on the model's device and in its precision."""
    tensors = {name: model.tensor(array) for name, array in pixel_inputs(span.vision, [[span.image]]).items()}
    return {name: t.to(model.core.dtype) if t.is_floating_point() else t for name, t in tensors.items()}


class ImageEncoder:
    """Encodes images and caches the recent ones. The results depend on the weights, so it goes with the KV cache."""

    def __init__(self, model: CausalLM) -> None:
        self._model = model
        self._encoded: cachetools.LRUCache[int, _Encoded] = cachetools.LRUCache(
            _CACHE_BYTES, getsizeof=lambda encoded: min(encoded.features.nbytes, _CACHE_BYTES)
        )
        self._shifts: cachetools.LRUCache[int, int] = cachetools.LRUCache(_SHIFTS_KEPT)
        """These outlast the features, which an image no longer needs once its tokens are in the KV cache."""

    def inputs(self, token_ids: list[int], positions: Iterable[int], parts: list[ImagePart]) -> dict[str, Any]:
        """Return the further arguments of a pass over a row of tokens. `parts` are those from sequences with images."""
        if not parts:
            return {}
        covered = [
            _Covered(
                span, self._encode(span), slice(low - span.start, high - span.start), part.offset + low - part.start
            )
            for part in parts
            for span in part.images
            if (low := max(part.start, span.start)) < (high := min(part.end, span.end))
        ]
        inputs: dict[str, Any] = {}
        if covered:
            inputs["mm_encoder_outputs"] = {"image": self._features(token_ids, covered)}
        if self._model.rope_index:
            inputs["position_ids"] = self._model.tensor(self._positions(positions, parts, covered)[:, None])
        return inputs

    def _features(self, token_ids: list[int], covered: list[_Covered]) -> Any:
        """Return an encoder's output that has one row for each image token in `token_ids`."""
        model, pixel_id, first = self._model, covered[0].span.vision.pixel_id, covered[0].encoded
        earlier = np.cumsum([False, *(token == pixel_id for token in token_ids)]).tolist()
        if not earlier[-1]:  # the row has only the tokens that wrap an image
            return None
        rows = first.features.new_zeros(len(first.features), earlier[-1], first.features.shape[2])
        # An image token that stands for no image keeps its embedding, as it does in a pass without pixels.
        rows[0] = model.core.get_input_embeddings()(model.tensor([pixel_id])).to(rows)
        for span, encoded, part, offset in covered:
            skipped, count = span.tokens[: part.start].count(pixel_id), span.tokens[part].count(pixel_id)
            rows[:, earlier[offset] : earlier[offset] + count] = encoded.features[:, skipped : skipped + count]
        pooled, *deep = (r[None] if as_tensor else [r] for r, as_tensor in zip(rows, first.as_tensor, strict=True))
        return first.output_type(pooler_output=pooled, **{"deepstack_features": deep} if deep else {})

    def _positions(
        self, positions: Iterable[int], parts: list[ImagePart], covered: list[_Covered]
    ) -> NDArray[np.int64]:
        """Return M-RoPE's positions as [axes, tokens]. An image takes up fewer positions than it has tokens."""
        shifted = np.fromiter(positions, np.int64)
        for images, start, end, offset in parts:
            own = shifted[offset : offset + end - start]
            own += sum(self._shift(span) for span in images if span.end <= start)
            for span in images:
                if start < span.end < end:
                    own[span.end - start :] += self._shift(span)
        axes = np.tile(shifted, (_AXES, 1))
        for _, encoded, part, offset in covered:
            axes[:, offset : offset + part.stop - part.start] += encoded.moves[:, part]
        return axes

    def _shift(self, span: ImageSpan) -> int:
        if span.shift is None:
            span.shift = self._shifts[span.key] if span.key in self._shifts else self._encode(span).shift
        return span.shift

    def _encode(self, span: ImageSpan) -> _Encoded:
        if (encoded := self._encoded.get(span.key)) is None:
            try:
                encoded = self._encoded[span.key] = self._run_encoder(span)
            except BadImage:
                raise
            except Exception as error:
                raise BadImage(
                    f"The model cannot encode {span.image}: {type(error).__name__}: {error}", span
                ) from error
            self._shifts[span.key] = encoded.shift
        return encoded

    def _run_encoder(self, span: ImageSpan) -> _Encoded:
        model, tensors = self._model, pixel_tensors(self._model, span)
        encode = model.core.base_model.get_image_features
        output = encode(**_accepted(encode, tensors), return_dict=True)
        layers = [output.pooler_output, *(output.get("deepstack_features") or ())]
        features = torch.stack([torch.cat([part.reshape(-1, part.shape[-1]) for part in layer]) for layer in layers])
        if (count := span.tokens.count(span.vision.pixel_id)) != features.shape[1]:
            raise BadImage(
                f"The model reads {span.image} as {features.shape[1]} tokens, and the prompt has {count}.", span
            )
        moves, shift = np.zeros((_AXES, len(span.tokens)), np.int64), 0
        if model.rope_index:
            ids = model.tensor([span.tokens])
            types = (ids == span.vision.pixel_id).int()
            axes, shifts = model.rope_index(ids, mm_token_type_ids=types, **_accepted(model.rope_index, tensors))
            moves, shift = axes[:, 0].cpu().numpy() - np.arange(len(span.tokens)), int(shifts)
        return _Encoded(features, moves, shift, type(output), [isinstance(layer, Tensor) for layer in layers])


def _accepted(function: Callable[..., Any], arguments: dict[str, Tensor]) -> dict[str, Tensor]:
    names = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in names}
