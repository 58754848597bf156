"""Loads a model's own processor, which says what tokens stand for an image."""

import copy
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tokengym.environments.core.images import Image
from tokengym.errors import TemplateError, Unsupported, UsageError, require_extra, unknown_name
from tokengym.sdk.templates.codec import Cache
from tokengym.sdk.templates.tokenizer.loading import load_config
from tokengym.sdk.types import PromptImage, Vision


def load_processor(source: Any, options: Mapping[str, Any] | None = None) -> Any:
    """Load a Hub model's or a folder's processor, or copy a given one, and set `options` on its image processor."""
    require_extra("images", "PIL")
    processor = _from_pretrained(os.fspath(source)) if isinstance(source, str | os.PathLike) else copy.copy(source)
    if not hasattr(processor, "image_processor") or not hasattr(processor, "image_token"):
        raise _cannot_see(getattr(source, "name_or_path", source))
    if options:
        images = processor.image_processor
        for name in options.keys() - (valid := images.valid_kwargs.__annotations__.keys()):
            raise unknown_name("processor option", name, valid)
        processor.image_processor = type(images).from_dict(images.to_dict(), **options)
    return processor


def _from_pretrained(name: str) -> Any:
    import transformers

    files = [load_config(name, file) for file in ("processor_config.json", "preprocessor_config.json")] if name else []
    if not any(files):
        raise _cannot_see(name)
    try:
        try:
            return transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
        except ImportError:  # A video processor needs torchvision, but images do not.
            kind = getattr(transformers, next(file["processor_class"] for file in files if "processor_class" in file))
            parts = [part for part in kind.get_attributes() if part != "video_processor"]
            without_video: Any = type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts)})
            return without_video.from_pretrained(name)
    except Exception as error:  # transformers raises many kinds
        raise Unsupported(f"Cannot load the processor of {name!r}: {str(error).strip():.300}") from error


def _cannot_see(model: object) -> Unsupported:
    return Unsupported(
        f"The model was sent an image, but {str(model) or 'its tokenizer':.200} has no image processor. Use a "
        "vision-language model. If this is one, set `tokenizer` to its name, its folder or its processor."
    )


class ImageExpander:
    """Replaces each image's placeholder with the tokens that the model's processor writes for that image.

    The processor is loaded when the first image comes, so text episodes never pay for it.
    """

    def __init__(self, source: Any, options: Mapping[str, Any] | None = None) -> None:
        self._source, self._options = source, options
        self._loaded: tuple[Any, Vision] | None = None
        self._tokens: Cache[tuple[int, int], list[int]] = Cache(2_000_000)
        """By width and height, which is all that a processor's tokens depend on."""
        self._lock = threading.RLock()

    @property
    def placeholder(self) -> str:
        """The token that the chat template writes for an image."""
        return str(self._load()[0].image_token)

    @property
    def vision(self) -> Vision:
        return self._load()[1]

    def is_ready_for(self, images: Sequence[Image]) -> bool:
        """Tell whether these images can be expanded at once, without running the processor."""
        return all((image.width, image.height) in self._tokens for image in images)

    def tokens_of(self, image: Image) -> list[int]:
        """Return the tokens that stand for an image."""
        if known := self._tokens.get(size := (image.width, image.height)):
            return known
        with self._lock:  # so that the episodes of a group run the processor once between them
            if known := self._tokens.get(size):
                return known
            processor = self._load()[0]
            try:
                inputs = processor(text=[processor.image_token], images=[[image.to_pil()]], add_special_tokens=False)
            except (ValueError, ArithmeticError) as error:
                raise UsageError(f"The model's processor cannot read {image}: {error}") from None
            return self._tokens.keep(size, ids := list(map(int, inputs["input_ids"][0])), len(ids))

    def expand(self, ids: list[int], images: Sequence[Image], start: int) -> tuple[list[int], tuple[PromptImage, ...]]:
        """Expand the placeholders in some IDs, which begin at position `start` of a prompt. Say where each image is."""
        placeholder = self.vision.placeholder_id
        places = [place for place, id_ in enumerate(ids) if id_ == placeholder]
        if len(places) != len(images):
            raise TemplateError(
                f"The chat template shows {len(places)} of {len(images)} images. It may take images only from a "
                "user, or the model may keep a template for images in chat_template.json: pass that as `chat_template`."
            )
        expanded: list[int] = []
        placed, copied = [], 0
        for place, image in zip(places, images, strict=True):
            expanded += ids[copied:place]
            begins, copied = start + len(expanded), place + 1
            expanded += self.tokens_of(image)
            placed.append(PromptImage(image, begins, start + len(expanded)))
        return expanded + ids[copied:], tuple(placed)

    def locate(self, ids: list[int], images: Sequence[Image]) -> tuple[PromptImage, ...]:
        """Say where each image is in IDs that are expanded already, as those that a client sends back are."""
        pixel, placed, end = self.vision.pixel_id, [], 0
        for image in images:
            tokens = self.tokens_of(image)
            start = ids.index(pixel, end) - tokens.index(pixel) if pixel in ids[end:] else len(ids)
            if ids[start : (end := start + len(tokens))] != tokens:
                raise UsageError(f"The given token IDs do not hold the tokens of {image}, which the messages show.")
            placed.append(PromptImage(image, start, end))
        return tuple(placed)

    def _load(self) -> tuple[Any, Vision]:
        if self._loaded is None:
            with self._lock:
                processor = self._loaded[0] if self._loaded else load_processor(self._source, self._options)
                self._loaded = processor, _vision_of(processor)
        return self._loaded


def _vision_of(processor: Any) -> Vision:
    placeholder = processor.tokenizer.convert_tokens_to_ids(str(processor.image_token))
    settings = msgspec.json.decode(processor.image_processor.to_json_string())
    # The saved name leaves out the backend, and Pillow and torchvision resize a picture a little differently.
    settings["image_processor_type"] = type(processor.image_processor).__name__
    pixel = getattr(processor, "image_token_id", None)
    has_types = "mm_token_type_ids" in processor.model_input_names
    return Vision(placeholder, placeholder if pixel is None else pixel, settings, has_types)
