"""The shortcuts that read a long history give what reading each request afresh gives."""

import json
import random

import pytest

from tests.support.gateway import TOOLS, gateway, opening, tokens
from tokengym.sdk import pacing
from tokengym.sdk.chat_api.app import APIS
from tokengym.sdk.chat_api.chat import ChatCompletionsRequest
from tokengym.sdk.chat_api.errors import ApiError
from tokengym.sdk.chat_api.history_reader import HistoryReader

LONG = "x" * pacing.LONG
FIELDS = {"prompt_token_ids": [1, 2], "generation_token_ids": [3], "generation_log_probs": [-0.5]}


def said(number, text):
    return {"role": "assistant" if number % 2 else "user", "content": text}


def read(reader, kind, body):
    request = reader.request(kind, body if isinstance(body, bytes) else json.dumps(body).encode())
    return request, reader.messages(request)


@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
def test_any_series_of_histories_is_read_as_each_is_alone(route):
    rng, reader, texts, skips = random.Random(0), HistoryReader(), [], 0
    field = "input" if route == "responses" else "messages"
    for _ in range(300):
        change = rng.choice(["add"] * 6 + ["edit", "cut", "none"])
        if change == "edit" and texts:
            place = rng.randrange(len(texts))
            texts[place] = texts[place][:-1] + rng.choice("abc")
        if change == "cut":
            del texts[rng.randrange(len(texts) + 1) :]
        if change == "add" or not texts:
            texts += rng.choices([LONG, "é", '"messages":[', '"},{"'], k=2)
        history = [said(*each) for each in enumerate(texts)]
        decoy = {"metadata": {field: history}} if rng.random() < 0.1 else {}
        body = decoy | {"model": "m", field: history[: -1 if decoy else None]}
        encoded = json.dumps(body, indent=1 if rng.random() < 0.1 else None).encode()
        request, messages = read(reader, APIS[route], encoded)
        assert [json.loads(bytes(item)) for item in request.items] == body[field]
        assert messages == read(HistoryReader(), APIS[route], encoded)[1]
        skips += bool(request.known_items)
    assert skips > 50


def test_an_error_after_known_items_names_its_own_place():
    reader, history = HistoryReader(), [said(number, LONG) for number in range(5)]
    read(reader, ChatCompletionsRequest, {"messages": history})
    with pytest.raises(ApiError, match=r"messages\[5\]"):
        read(reader, ChatCompletionsRequest, {"messages": [*history, {"role": "nobody"}]})


def test_tools_that_an_earlier_item_added_are_still_offered():
    added = {"type": "additional_tools", "tools": [{"type": "function", **TOOLS[0]["function"]}]}
    reader, history = HistoryReader(), [added, *(said(number, LONG) for number in range(5))]
    for length in 4, 6:
        request, _ = read(reader, APIS["responses"], {"input": history[:length]})
        assert [tool["function"]["name"] for tool in request.options.tools] == ["look"]


@pytest.mark.parametrize("place", [None, "text", "arguments", "tools"])
def test_token_fields_are_read_back_and_their_names_elsewhere_stay(place):
    call = {"id": "a", "function": {"name": "look", "arguments": FIELDS if place == "arguments" else "{}"}}
    text = LONG + (json.dumps(FIELDS) if place == "text" else "")
    tools = [{"type": "function", "function": {"name": "look", "parameters": FIELDS if place == "tools" else {}}}]
    body = {"messages": [said(0, text), said(1, "") | FIELDS | {"tool_calls": [call]}], "tools": tools}
    request, (asked, reply) = read(HistoryReader(), ChatCompletionsRequest, body)
    assert request.token_ids(1) == ([1, 2], [3])
    assert (asked["content"], request.options.tools) == (text, tools)
    assert json.loads(reply["tool_calls"][0]["function"]["arguments"]) == (FIELDS if place == "arguments" else {})


@pytest.mark.parametrize("ids", [[1, [2]], [1, "]"], [-1], [1.5]])
def test_a_wrong_token_field_in_a_long_request_is_refused_by_name(ids):
    body = {"messages": [said(0, LONG), said(1, "") | FIELDS | {"prompt_token_ids": ids}]}
    with pytest.raises(ApiError, match=r"messages\[1\].prompt_token_ids"):
        read(HistoryReader(), ChatCompletionsRequest, body)


@pytest.mark.parametrize("session", ["s", None])
async def test_a_long_conversation_with_token_fields_goes_on_from_its_tokens(session):
    async with gateway() as agent:
        _, replies = await agent.play(3, session, messages=[*opening(), said(0, "word " * 2000)])
        assert agent.prefix == "continued"
        assert [tokens(reply) for reply in replies] == [s.prompt_ids + g.token_ids for s, g in agent.engine.log]


def test_a_token_field_that_is_not_closed_swallows_no_message():
    lost = json.dumps(said(0, LONG)).encode()
    body = b'{"messages":[%b,{"role":"assistant","prompt_token_ids":[1},%b,{"role":"assistant","a":[1]}]}' % (
        lost,
        lost,
    )
    with pytest.raises(ApiError):
        read(HistoryReader(), ChatCompletionsRequest, body)
