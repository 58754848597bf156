"""An engine that says what a test tells it to, in odd token splits, and logs what it saw and sampled."""

import asyncio
import contextlib
import json
import threading

from aiohttp import web

from tests.support.tokenizers import odd_split
from tests.support.vllm_rules import Refusal, VllmFlags, expand_images, sample_as_vllm
from tokengym import testing
from tokengym.environments.core.images import read_image
from tokengym.sdk.types import Request, Sampling

GENERATE = "/inference/v1/generate"
GUESSES = ("crane", "moist", "build", "foggy", "whelp", "chump")


def call_text(name, **arguments):
    return f"<TOOLCALL>{json.dumps([{'name': name, 'arguments': arguments}])}</TOOLCALL>"


def wordle_script(guesses=GUESSES, reasoning=""):
    """One `submit_guess` a turn, in Nemotron's format. `reasoning` ends with its own closing tag."""
    return [reasoning + call_text("submit_guess", guess=guess) for guess in guesses]


class ScriptedEngine(testing.ScriptedEngine):
    """Samples in odd splits. A `script` that is a function takes (turn, request)."""

    def __init__(self, tokenizer, script, *, odd_splits=True, max_context=None, delay=0.0):
        super().__init__(script, tokenizer, max_context=max_context, delay=delay)
        self.odd_splits = odd_splits

    def _line(self, turn, request):
        return self.script(turn, request) if callable(self.script) else super()._line(turn, request)

    def _encode(self, text, rng):
        return odd_split(self.tokenizer, text, rng) if self.odd_splits else super()._encode(text, rng)


def assert_exact(batch, log):
    """The records train on just what the engine sampled, once, after just what it was sent."""
    trained = []
    for episode in batch:
        masks = [[0] * len(segment.token_ids) for segment in episode.segments]
        for span in (span for turn in episode.turns for span in turn.spans):
            segment = episode.segments[span.segment]
            sampled = slice(span.start, span.end)
            trained.append((segment.token_ids[: span.start], segment.token_ids[sampled], segment.logprobs[sampled]))
            masks[span.segment][sampled] = [1] * (span.end - span.start)
        assert [segment.loss_mask for segment in episode.segments] == masks
    assert trained
    assert sorted(trained) == sorted((sent.prompt_ids, got.token_ids, got.logprobs) for sent, got in log)


@contextlib.contextmanager
def serving(app):
    """Run an aiohttp application on a loopback port, on a thread, and give its URL."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    runner = web.AppRunner(app, shutdown_timeout=0.05, handler_cancellation=True)

    def wait(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    wait(runner.setup())
    wait(web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start())
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        wait(runner.cleanup())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class VllmWire:
    """An engine behind vLLM's routes: `with serving(wire.app) as url`. Add routes to `app` before serving it.

    `requests` logs (headers, body). `tamper(reply)` may change a reply in place, or return a response to send instead.
    `flags` are those of `VllmFlags`, and `images` is an `ImageExpander` where the model can see.
    """

    def __init__(self, engine, *, model="scripted", root=None, tamper=None, images=None, **flags):
        self.engine, self.model, self.root, self.tamper = engine, model, root, tamper
        self.images, self.flags = images, VllmFlags(**flags)
        self.requests, self.image_cache = [], {}
        self.app = web.Application(client_max_size=2**26)
        self.app.router.add_get("/health", self._health)
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_post("/v1/completions", self._complete)
        self.app.router.add_post(GENERATE, self._complete)

    async def _health(self, _):
        return web.Response()

    async def _models(self, _):
        card = {"id": self.model, "object": "model", "owned_by": "vllm", "root": self.root or self.model}
        return web.json_response({"object": "list", "data": [card | {"max_model_len": self.engine.max_context}]})

    async def _complete(self, http_request):
        body, is_generate = await http_request.json(), http_request.path == GENERATE
        self.requests.append((http_request.headers, body))
        values = body["sampling_params"] if is_generate else body
        request = Request(
            prompt_ids=body["token_ids" if is_generate else "prompt"],
            max_tokens=values.get("max_tokens", 16),
            sampling=Sampling(**{name: values[name] for name in Sampling.__struct_fields__ if name in values}),
            seed=values.get("seed", 0),
            stop_token_ids=tuple(values.get("stop_token_ids", ())),
            session=http_request.headers.get("X-Session-ID", ""),
            schema=values.get("structured_outputs", {}).get("json"),
        )
        try:
            if is_generate and not self.flags.scale_out:
                raise Refusal(403, "Scale-out endpoints are disabled. Restart vllm serve with --enable-scale-out.")
            if is_generate and body.get("content_parts"):  # the other route ignores them
                self._expand(request, body["content_parts"])
            start = values.get("prompt_logprob_start", 0) + 1 if is_generate else 1
            sampled = await sample_as_vllm(self.engine, request, values, self.flags, start)
        except Refusal as refusal:
            return refusal.response()
        reply = (self._generate_reply if is_generate else self._completion_reply)(request, sampled)
        ids = sampled.generation.token_ids
        versions = [{"version": "default", "start": 0, "end": len(ids)}]
        reply["choices"][0].update(token_ids=ids, finish_reason=sampled.generation.finish_reason)
        reply["choices"][0].update(index=0, weight_versions=versions)
        usage = {"prompt_tokens": len(request.prompt_ids), "completion_tokens": len(ids)}
        reply["usage"] = usage | {"prompt_tokens_details": {"cached_tokens": 0}}
        instead = self.tamper(reply) if self.tamper else None
        return instead if isinstance(instead, web.Response) else web.json_response(reply)

    def _expand(self, request, parts):
        """Expand the first placeholders, one for each image, even where they are expanded already."""
        if not (parts := [part for part in parts if part["type"] == "image_url"]):
            return
        if self.images is None:
            raise Refusal(400, f"{self.model} is not a multimodal model")
        if any("url" not in part and part.get("uuid") not in self.image_cache for part in parts):
            raise Refusal(400, "Cache miss for image at index 0 but data is not provided.")
        shown = [self.image_cache.get(part.get("uuid")) or read_image(part["url"]) for part in parts]
        self.image_cache.update(
            (part["uuid"], image) for part, image in zip(parts, shown, strict=True) if "uuid" in part
        )
        expand_images(request, shown, self.images)

    def _completion_reply(self, request, sampled):
        generation = sampled.generation
        logprobs = {"token_logprobs": generation.logprobs}
        if sampled.top_logprobs:
            logprobs["top_logprobs"] = [{f"token_id:{id_}": row[id_] for id_ in row} for row in sampled.top_logprobs]
        text = self.engine.tokenizer.decode(generation.token_ids, skip_special_tokens=True)
        choice = {"text": text, "prompt_token_ids": request.prompt_ids, "logprobs": logprobs}
        return {"choices": [choice | {"prompt_logprobs": sampled.prompt_logprobs}]}

    def _generate_reply(self, request, sampled):
        spans = [{"offset": image.start, "length": image.end - image.start} for image in request.images]
        return {
            "choices": [{"logprobs": {"content": sampled.content()}, "sampling_mask": sampled.masks}],
            "prompt_logprobs": sampled.prompt_logprobs,
            "prompt_token_ids": request.prompt_ids,
            "mm_placeholders": {"image": spans} if spans else None,
        }
