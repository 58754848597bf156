"""A gateway for a test, and an agent that knows only the `openai` client."""

import asyncio
import contextlib
import functools
import json

import httpx
import msgspec
import openai

from tests.support.scripted_engine import ScriptedEngine, call_text
from tests.support.served import served
from tests.support.tokenizers import hazard_tokenizer
from tokengym.environments import registry
from tokengym.sdk import Policy
from tokengym.sdk.records.trajectory import Trajectory
from tokengym.server.gateway import Gateway, GatewaySettings

TOKEN_FIELDS = ("prompt_token_ids", "generation_token_ids", "generation_log_probs")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look",
            "description": "Look a word up.",
            "parameters": {"type": "object", "properties": {"word": {"type": "string"}, "depth": {"type": "number"}}},
        },
    }
]
THOUGHT = "I will try another word.\n</think>\n\n"
CALL = THOUGHT + "Looking.\n\n" + call_text("look", word="café", depth=2.0)


def opening():
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is this?"}]


def result(reply, text="found"):
    return {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": text}


def bare(reply):
    return {name: value for name, value in reply.items() if name not in TOKEN_FIELDS}


def tokens(reply):
    return reply["prompt_token_ids"] + reply["generation_token_ids"]


def extends(reply, earlier):
    return reply["prompt_token_ids"][: len(tokens(earlier))] == tokens(earlier)


def as_record(response):
    assert response.status_code == 200, response.text
    return msgspec.json.decode(response.content, type=Trajectory)


class Client:
    def __init__(self, http, engine, app):
        self.http, self.engine, self.app = http, engine, app

    async def post(self, messages, session=None, headers=None, **fields):
        headers = ({"X-Session-ID": session} if session else {}) | (headers or {})
        body = {"model": "any", "messages": messages, "tools": TOOLS} | fields
        response = await self.http.post("/v1/chat/completions", json=body, headers=headers)
        self.prefix = response.headers.get("x-tokengym-prefix")
        return response

    async def chat(self, messages, session=None, **fields):
        response = await self.post(messages, session, **fields)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["message"]

    async def play(self, turns, session=None, sent=lambda reply: reply, messages=None, **fields):
        """The history after some calls and their results, and the replies as they came."""
        messages, replies = list(messages or opening()), []
        for turn in range(turns):
            replies.append(await self.chat(messages, session, **fields))
            messages += [sent(json.loads(json.dumps(replies[-1]))), result(replies[-1], f"found {turn}")]
        return messages, replies

    async def finish(self, session, **outcome):
        return await self.http.post(f"/sessions/{session}/finish", json=outcome)

    async def record(self, session, **outcome):
        return as_record(await self.finish(session, **{"reward": 1} | outcome))


def gateway_of(script=(CALL,), *, tokenizer=None, engine=None, policy=None, **settings):
    tokenizer = tokenizer or hazard_tokenizer()
    engine = engine or ScriptedEngine(tokenizer, script)
    played_by = Policy(engine, tokenizer=tokenizer, **{"retries": 0} | (policy or {}))
    return engine, Gateway(played_by, GatewaySettings(**settings))


@contextlib.asynccontextmanager
async def gateway(*script, **options):
    """In process, with no socket."""
    engine, app = gateway_of(*script, **options)
    transport = httpx.ASGITransport(app)
    async with app.running(), httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
        yield Client(http, engine, app)


@contextlib.contextmanager
def listening(*script, **options):
    """Under uvicorn: its URL and its engine."""
    engine, app = gateway_of(*script, **options)
    with served(app) as url:
        yield url, engine


@functools.cache
def _http():
    return openai.DefaultHttpxClient()  # making one takes longer than most tests


def openai_client(url, **options):
    return openai.OpenAI(base_url=f"{url}/v1", http_client=_http(), **{"api_key": "unused"} | options)


def wordle_opening(**options):
    return asyncio.run(registry.load("wordle", options).open({"custom_target": "chump"}).start())


def play_wordle(client, env_url, target, *, stream, max_turns=6, env_options=None, **options):
    """An ordinary tool loop against a resource server. It keeps only OpenAI's own fields, and gives the reward."""
    start = wordle_opening(**env_options or {})
    options["tools"] = start.tools
    with httpx.Client(base_url=env_url, timeout=120) as env:
        env.post("/seed_session", json={"custom_target": target}).raise_for_status()
        messages, won = list(start.messages), False
        for _ in range(max_turns):
            if stream:
                with client.chat.completions.stream(model="policy", messages=messages, **options) as events:
                    reply = events.until_done().current_completion_snapshot.choices[0].message
            else:
                reply = client.chat.completions.create(model="policy", messages=messages, **options).choices[0].message
            calls = [
                (call.id, call.function.name, json.loads(call.function.arguments)) for call in reply.tool_calls or ()
            ]
            if not calls:
                messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": "Guess."}]
                continue
            rewritten = [
                {
                    "id": id_,
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(arguments, indent=1)},
                }
                for id_, name, arguments in calls
            ]
            messages.append({"role": "assistant", "content": reply.content, "tool_calls": rewritten})
            for id_, name, arguments in calls:
                feedback = env.post(f"/{name}", json=arguments)
                messages.append({"role": "tool", "tool_call_id": id_, "content": feedback.text})
                won = won or feedback.json().get("won", False)
            if won:
                break
        return float(won)
