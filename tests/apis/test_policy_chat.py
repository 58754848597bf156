"""`Policy.chat`, as a judge uses it."""

from aiohttp import web

from tests.support.scripted_engine import ScriptedEngine, VllmWire, serving
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk


async def test_after_the_first_verdict_each_one_is_a_single_request():
    wire, paths = VllmWire(ScriptedEngine(hazard_tokenizer(), ["Fine.</think>Yes."], max_context=4096)), []

    @web.middleware
    async def note(request, handler):
        paths.append(request.path)
        return await handler(request)

    wire.app.middlewares.append(note)
    with serving(wire.app) as url:
        judge, question = sdk.Policy.vllm(url, tokenizer=hazard_tokenizer()), [{"role": "user", "content": "Good?"}]
        await judge.chat(question)
        paths.clear()
        assert [(await judge.chat(question)).content for _ in range(3)] == ["Yes."] * 3
    assert paths == ["/v1/completions"] * 3
