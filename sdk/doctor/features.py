"""Says whether a model takes images, and which of images, kept sets, schemas and scoring its server has.

A feature that is missing is no fault, since a run that needs it is refused with the same remedy.
"""

import secrets
from collections.abc import AsyncIterator, Iterator

import numpy as np
from msgspec.structs import replace

from tokengym.environments.core.images import read_image
from tokengym.environments.core.messages import Message
from tokengym.errors import EngineError, Unsupported, UsageError
from tokengym.sdk.doctor.template import Finding
from tokengym.sdk.engines.base import ScoreRequest
from tokengym.sdk.policies.sampler import Sampler
from tokengym.sdk.templates import Renderer, probes
from tokengym.sdk.types import Request, Sampling

_PICTURE_SHAPE = (96, 128, 3)
_WORD = "doctor"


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
    request = Request(
        prompt_ids=renderer.open([probes.user("Write ten unrelated words.")]).prompt.ids(),
        max_tokens=12,
        stop_token_ids=renderer.chat_format.stop_token_ids,
        session=f"doctor-{secrets.token_hex(8)}",
    )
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
