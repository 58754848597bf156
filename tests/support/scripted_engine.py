"""An engine that says what a test tells it to, in odd token splits, and logs what it saw and sampled."""

import asyncio
import contextlib
import json
import threading

from aiohttp import web

from tests.support.tokenizers import odd_split
from tokengym import testing
from tokengym.errors import ContextOverflow
from tokengym.sdk.types import Request, Sampling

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
    """

    def __init__(self, engine, *, model="scripted", root=None, tamper=None):
        self.engine, self.model, self.root, self.tamper = engine, model, root, tamper
        self.requests = []
        self.app = web.Application(client_max_size=2**26)
        self.app.router.add_get("/health", self._health)
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_post("/v1/completions", self._complete)

    async def _health(self, _):
        return web.Response()

    async def _models(self, _):
        card = {"id": self.model, "object": "model", "owned_by": "vllm", "root": self.root or self.model}
        return web.json_response({"object": "list", "data": [card | {"max_model_len": self.engine.max_context}]})

    async def _complete(self, http_request):
        body = await http_request.json()
        self.requests.append((http_request.headers, body))
        request = Request(
            prompt_ids=body["prompt"],
            max_tokens=body.get("max_tokens", 16),
            sampling=Sampling(**{name: body[name] for name in Sampling.__struct_fields__ if name in body}),
            seed=body.get("seed", 0),
            stop_token_ids=tuple(body.get("stop_token_ids", ())),
            session=http_request.headers.get("X-Session-ID", ""),
        )
        try:
            generation = await self.engine.generate(request)
        except ContextOverflow:
            message = f"This model's maximum context length is {self.engine.max_context} tokens."
            error = {"message": message, "type": "BadRequestError", "param": "input_tokens", "code": 400}
            return web.json_response({"error": error}, status=400)
        ids = generation.token_ids
        choice = {
            "index": 0,
            "text": self.engine.tokenizer.decode(ids, skip_special_tokens=True),
            "token_ids": ids,
            "prompt_token_ids": body["prompt"],
            "logprobs": {"token_logprobs": generation.logprobs},
            "finish_reason": generation.finish_reason,
            "weight_versions": [{"version": "default", "start": 0, "end": len(ids)}],
        }
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": len(ids)}
        reply = {"choices": [choice], "usage": usage | {"prompt_tokens_details": {"cached_tokens": 0}}}
        instead = self.tamper(reply) if self.tamper else None
        return instead if isinstance(instead, web.Response) else web.json_response(reply)
