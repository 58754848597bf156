"""A prompt with images on the wire. A server wants one placeholder for each image, and expands that itself."""

from tokengym.errors import EngineError
from tokengym.sdk.types import Request


def with_placeholders(request: Request) -> list[int]:
    """Return the prompt with one placeholder for each image. The server would expand an expanded image again."""
    if request.vision is None:
        raise EngineError("A request with `images` needs `vision`, which names their placeholder.")
    ids: list[int] = []
    position, placeholder = 0, request.vision.placeholder_id
    for image in request.images:
        ids += [*request.prompt_ids[position : image.start], placeholder]
        position = image.end
    ids += request.prompt_ids[position:]
    if (count := ids.count(placeholder)) != len(request.images):
        # A server accepts this, and may put an image in the wrong place.
        raise EngineError(f"The prompt has {count} image placeholders for {len(request.images)} images.")
    return ids


def other_expansion(echo: list[int], request: Request, flag: str) -> str:
    """Describe an echo that is not the prompt. `flag` is the one that sets up the server's image processor."""
    if echo == with_placeholders(request):
        return "ignored the prompt's images. Check that its model can see, and that any proxy passes them on."
    return (
        f"expanded the prompt's images to other tokens than the model's processor did ({len(echo)} in all, and not "
        f"{len(request.prompt_ids)}), so a trainer would see another prompt. Give the server's {flag} and the "
        "policy's `processor_options` the same values."
    )
