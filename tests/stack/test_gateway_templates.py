"""On a template of each family, the gateway sends the engine the prompts that the rollout loop sends."""

import asyncio
import random

import pytest

from tests.support.gateway import bare, gateway
from tests.support.scripted_engine import ScriptedEngine, assert_exact
from tests.tokens.conversations import TOOLS, Reference, make_plan, play, script
from tests.tokens.families import tokenizer_for
from tokengym.sdk.templates import ChatFormat
from tokengym.server.gateway.resuming import SentTokens

TEMPLATES = (
    *("deepseek_r1_distill_training", "deepseekv3", "gemma4", "glm4moe", "gptoss", "llama3_1", "mistral"),
    *("nemotron_3_nano", "qwen2_5", "qwen3", "qwen3_5_think", "smollm2", "hazards", "moving_tools", "numbered_results"),
)


async def prompts_of(tokenizer, history, plan, generations, session):
    turns = iter(generations)
    engine = ScriptedEngine(tokenizer, lambda *_: next(turns))
    async with gateway(engine=engine, tokenizer=tokenizer, policy={"history": history}, on_edit="error") as agent:
        messages = list(plan.opening)
        for planned in plan.turns:
            response = await agent.post(messages, session, tools=TOOLS)
            if response.status_code != 200:
                assert response.json()["error"]["code"] == "history_differs", response.text
                break
            reply = response.json()["choices"][0]["message"]
            reply.pop("reasoning_content", None)
            for call, own in zip(reply.get("tool_calls", ()), planned.reply.calls, strict=True):
                call["id"] = own.id
            messages += [bare(reply) if session else reply, *planned.answers]
        if session:
            assert_exact([await agent.record(session)], engine.log)
    return [sent.prompt_ids for sent, _ in engine.log]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_prompts_are_those_of_a_rollout(name, monkeypatch):
    monkeypatch.setattr(SentTokens, "add", lambda *_: None)  # so that all token fields must be proved
    chat_format = ChatFormat(tokenizer_for(name))
    for seed, history in enumerate(["append", "append", "strict"]):
        plan = make_plan(seed, chat_format, rough=history == "append")
        generations = script(Reference(chat_format), plan, random.Random(seed))
        expected = play(chat_format, history, plan, generations)[1]
        for session in "s", None:
            assert asyncio.run(prompts_of(chat_format.tokenizer, history, plan, generations, session)) == expected
