"""What continues a segment and what does not, by session and by token fields."""

import copy
import json
import random

import pytest

from tests.support.gateway import CALL, THOUGHT, TOOLS, bare, extends, gateway, opening, result, tokens
from tests.support.scripted_engine import ScriptedEngine, assert_exact, call_text
from tests.support.tokenizers import hazard_tokenizer
from tokengym.server.gateway.resuming import SentTokens


@pytest.fixture(params=["session", "fields", "fields from another gateway"])
def session(request, monkeypatch):
    if "another" in request.param:
        monkeypatch.setattr(SentTokens, "add", lambda *_: None)
    return "s" if request.param == "session" else None


def with_arguments(arguments):
    return lambda reply: reply["tool_calls"][0]["function"].update(arguments=arguments)


REFORMATS = {
    "unchanged": lambda reply: None,
    "arguments reordered, escaped and respaced": with_arguments('{ "depth":2,\n"word":"caf\\u00e9"}'),
    "arguments as an object": with_arguments({"word": "café", "depth": 2.0}),
    "reasoning dropped": lambda reply: reply.pop("reasoning_content"),
    "reasoning renamed": lambda reply: reply.update(reasoning=reply.pop("reasoning_content")),
    "reasoning in the text": lambda r: r.update(
        content=f"<think>\n{r.pop('reasoning_content')}</think>\n{r['content']}"
    ),
    "text dropped": lambda reply: reply.update(content=None),
    "text as parts": lambda reply: reply.update(content=[{"type": "text", "text": f" {reply['content']}\n"}]),
    "null fields": lambda reply: reply.update(refusal=None, audio=None, function_call=None, annotations=[]),
    "logprobs dropped": lambda reply: reply.pop("generation_log_probs", None),
}


@pytest.mark.parametrize("reformat", REFORMATS.values(), ids=REFORMATS)
async def test_a_reformatted_history_continues_the_segment(session, reformat):
    def sent(reply):
        reformat(reply)
        return bare(reply) if session else reply

    async with gateway(on_edit="error") as agent:
        _, replies = await agent.play(3, session, sent)
        assert agent.prefix == "continued"
        assert extends(replies[1], replies[0]) and extends(replies[2], replies[1])
        seen = [(sent.prompt_ids, got.token_ids, got.logprobs) for sent, got in agent.engine.log]
        assert [(r["prompt_token_ids"], r["generation_token_ids"], r["generation_log_probs"]) for r in replies] == seen
        if session:
            record = await agent.record(session)
            assert_exact([record], agent.engine.log)
            assert len(record.segments) == 1
            assert record.messages[2]["reasoning_content"] == "I will try another word."


async def test_an_agents_own_call_ids_continue_it_too(session):
    async with gateway(on_edit="error") as agent:
        messages, (first, second) = await agent.play(2, session)
        for index in 2, 4:
            messages[index]["tool_calls"][0]["id"] = messages[index + 1]["tool_call_id"] = f"mine{index}"
        assert extends(await agent.chat(messages, session), second)
        assert first["tool_calls"][0]["id"] != second["tool_calls"][0]["id"]
        if session:
            saved = (await agent.record(session)).messages
            assert saved[5]["tool_call_id"] == saved[4]["tool_calls"][0]["id"]


def summarise(messages):
    messages[1:4] = [{"role": "user", "content": "So far: EDITED"}]


def edit_arguments(messages):
    with_arguments('{"word": "EDITED", "depth": 2.0}')(messages[4])
    messages[4]["tool_calls"][0]["id"] = messages[5]["tool_call_id"] = "mine"


EDITS = {
    "system": lambda m: m[0].update(content="EDITED"),
    "question": lambda m: m[1].update(content="EDITED"),
    "first reply": lambda m: m[2].update(content="EDITED"),
    "last reply": lambda m: m[4].update(content="EDITED"),
    "arguments": edit_arguments,
    "tool name": lambda m: m[2]["tool_calls"][0]["function"].update(name="EDITED"),
    "result": lambda m: m[3].update(content="EDITED"),
    "result shortened": lambda m: m[3].update(content="found"),
    "reasoning": lambda m: m[4].update(reasoning_content="Another thought."),
    "message added": lambda m: m.insert(4, {"role": "user", "content": "EDITED"}),
    "turn removed": lambda m: m.__delitem__(slice(2, 4)),
    "summary": summarise,
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
async def test_an_edit_is_what_the_model_sees_in_a_new_segment(session, edit):
    async with gateway(lambda _, request: CALL.replace("Looking", f"Look {len(request.prompt_ids)}")) as agent:
        messages, _ = await agent.play(2, session)
        edit(messages)
        edited = await agent.chat(messages, session)
        assert agent.prefix == "edited"
        after = await agent.chat([*messages, edited, result(edited)], session)
        assert agent.prefix == "continued" and extends(after, edited)
        if session:
            record = await agent.record(session)
            assert_exact([record], agent.engine.log)
            assert [turn.spans[0].segment for turn in record.turns] == [0, 0, 1, 1]
        plain = await agent.chat(list(map(bare, messages)))
        assert edited["prompt_token_ids"] == plain["prompt_token_ids"]


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
async def test_an_edit_can_be_an_error_that_spoils_nothing(session, edit):
    async with gateway(on_edit="error") as agent:
        messages, replies = await agent.play(2, session)
        edit(edited := copy.deepcopy(messages))
        refused = await agent.post(edited, session)
        assert (refused.status_code, refused.json()["error"]["code"]) == (400, "history_edited")
        assert len(agent.engine.log) == 2
        assert extends(await agent.chat(messages, session), replies[-1])


async def test_only_a_session_knows_a_call_by_its_id_whatever_its_arguments(session):
    async with gateway() as agent:
        messages, _ = await agent.play(1, session)
        with_arguments('{"word": "EDITED"}')(messages[2])
        await agent.chat(messages, session)
        assert agent.prefix == ("continued" if session else "edited")


async def test_other_tools_are_an_edit(session):
    async with gateway() as agent:
        messages, _ = await agent.play(1, session)
        other = [{"type": "function", "function": TOOLS[0]["function"] | {"description": "EDITED"}}]
        reply = await agent.chat(messages, session, tools=other)
        assert agent.prefix == "edited" and "EDITED" in hazard_tokenizer().decode(reply["prompt_token_ids"])


async def test_fields_of_another_conversation_are_never_used():
    async with gateway() as agent:
        theirs = await agent.chat([{"role": "user", "content": "A secret."}])
        messages, (ours,) = await agent.play(1)
        other_words = hazard_tokenizer().encode(THOUGHT + "Hello.<SPECIAL_12>")
        for fields in (
            {name: theirs[name] for name in ("prompt_token_ids", "generation_token_ids")},
            {"generation_token_ids": other_words},
            {"generation_token_ids": ours["generation_token_ids"] + other_words},
            {"prompt_token_ids": ours["prompt_token_ids"] + other_words[:3]},
            {"prompt_token_ids": ours["prompt_token_ids"][1:]},
            {"prompt_token_ids": [2**31 - 1], "generation_token_ids": [2**31 - 1]},
        ):
            reply = await agent.chat([*opening(), ours | fields, messages[-1]])
            assert agent.prefix == "edited"
            assert reply["prompt_token_ids"] == (await agent.chat(list(map(bare, messages))))["prompt_token_ids"]


@pytest.mark.parametrize("value", [None, [], [-1], [1.5], "1 2", [2**40]])
async def test_broken_fields_are_refused_by_name(value):
    async with gateway() as agent:
        messages, _ = await agent.play(1)
        messages[2]["prompt_token_ids"] = value
        refused = await agent.post(messages)
        assert refused.status_code == 400 and refused.json()["error"]["param"].startswith("messages[2]")


async def test_fields_on_the_last_reply_alone_are_enough_after_example_turns(session):
    example = [{"role": "assistant", "content": "An example."}, {"role": "user", "content": "Now you."}]
    async with gateway(on_edit="error") as agent:
        messages, replies = await agent.play(3, session, messages=opening() + example)
        assert extends(await agent.chat([*map(bare, messages[:-2]), *messages[-2:]], session), replies[-1])


async def test_an_agents_own_assistant_message_is_seen_and_not_trained(session):
    async with gateway(on_edit="error") as agent:
        messages, (first,) = await agent.play(1, session)
        messages += [{"role": "assistant", "content": "Limit reached."}, {"role": "user", "content": "Go on."}]
        _, (second, third) = await agent.play(2, session, messages=messages)
        assert extends(second, first) and extends(third, second)
        assert hazard_tokenizer().decode(third["prompt_token_ids"]).count("Limit reached.") == 1
        if session:
            assert_exact([await agent.record(session)], agent.engine.log)


@pytest.mark.parametrize("system", [0, 1])
async def test_a_conversation_may_open_with_a_greeting(session, system):
    messages = [*opening()[:system], {"role": "assistant", "content": "Hello."}, opening()[1]]
    async with gateway(on_edit="error") as agent:
        _, (first, second, third) = await agent.play(3, session, messages=messages)
        assert extends(second, first) and extends(third, second)


async def test_a_prefill_is_context_and_the_reply_goes_on_with_it(session):
    async with gateway([" a word."]) as agent:
        reply = await agent.chat([*opening(), {"role": "assistant", "content": "It is"}], session)
        assert reply["content"] == " a word."
        assert hazard_tokenizer().decode(reply["prompt_token_ids"]).endswith("</think>\n\nIt is")
        if session:
            whole = {"role": "assistant", "content": "It is a word."}
            assert extends(await agent.chat([*opening(), whole, {"role": "user", "content": "Which?"}], session), reply)
            record = await agent.record(session)
            assert record.messages[2] == whole
            assert_exact([record], agent.engine.log)


async def test_a_turn_that_only_reasoned_may_be_folded_into_the_next_as_nemo_gym_does(monkeypatch):
    script = iter(["Hm.\n</think>", CALL, CALL])
    async with gateway(lambda *_: next(script), on_edit="error") as agent:
        first = await agent.chat(opening())
        second = await agent.chat([*opening(), first])
        third = await agent.chat([*opening(), second | {"reasoning_content": "Hm."}, result(second)])
        assert extends(second, first) and extends(third, second)


@pytest.mark.parametrize("limit", [3, 14, 30])
async def test_a_turn_that_was_cut_off_continues(session, limit):
    async with gateway(on_edit="error") as agent:
        response = await agent.post(opening(), session, max_tokens=limit)
        assert response.json()["choices"][0]["finish_reason"] == "length"
        first = response.json()["choices"][0]["message"]
        assert extends(await agent.chat([*opening(), first, {"role": "user", "content": "Go on."}], session), first)


async def test_only_the_first_call_is_given_when_parallel_calls_are_off(session):
    two = THOUGHT + call_text("look", word="a") + call_text("look", word="b")
    async with gateway([two], on_edit="error") as agent:
        both = await agent.chat(opening())
        both["tool_calls"].pop()
        assert "history_edited" in (await agent.post([*opening(), both, result(both)])).text
        _, (first, second) = await agent.play(2, session, parallel_tool_calls=False)
        assert [json.loads(call["function"]["arguments"]) for call in first["tool_calls"]] == [{"word": "a"}]
        assert extends(second, first)


async def test_a_stop_string_cuts_the_text_and_the_tokens(session):
    async with gateway([THOUGHT + "Action: look\nObservation: made up"], on_edit="error") as agent:
        first = await agent.chat(opening(), session, stop=["\nObservation:"])
        sampled = agent.engine.log[0].generation.token_ids
        assert first["content"] == "Action: look"
        assert first["generation_token_ids"] == sampled[: len(first["generation_log_probs"])]
        assert hazard_tokenizer().decode(first["generation_token_ids"]).endswith("Observation:")
        messages = [*opening(), first, {"role": "user", "content": "Observation: real"}]
        second = await agent.chat(messages, session, stop="\nObservation:")
        assert extends(second, first) and "made up" not in hazard_tokenizer().decode(tokens(second))
        if session:
            (segment,) = (await agent.record(session)).segments
            assert segment.token_ids == tokens(second)
            assert sum(segment.loss_mask) == len(first["generation_token_ids"] + second["generation_token_ids"])


async def test_the_tokens_that_close_a_thinking_budget_are_never_given_as_generated(session):
    script = iter(["Let me think about it for long.", call_text("look", word="a")] * 2)
    async with gateway(lambda *_: next(script), policy={"thinking_budget": 4}, on_edit="error") as agent:
        _, (first, second) = await agent.play(2, session)
        sent, got = agent.engine.log[1]
        assert (first["prompt_token_ids"], first["generation_token_ids"]) == (sent.prompt_ids, got.token_ids)
        assert extends(second, first)
        if session:
            assert_exact([await agent.record(session)], agent.engine.log)


async def test_template_mode_shows_what_the_template_renders(session):
    async with gateway(policy={"history": "template"}, on_edit="error") as agent:
        _, replies = await agent.play(3, session)
        assert "another word" not in hazard_tokenizer().decode(replies[-1]["prompt_token_ids"])
        if session:
            record = await agent.record(session)
            assert_exact([record], agent.engine.log)
            assert len(record.segments) == 3


async def test_strict_mode_names_the_place(session):
    async with gateway(policy={"history": "strict"}) as agent:
        messages, _ = await agent.play(1, session)
        refused = await agent.post(messages, session)
        assert refused.json()["error"]["code"] == "history_differs" and "token index" in refused.text


async def test_a_new_gateway_takes_a_session_over_from_its_token_fields():
    async with gateway() as agent:
        messages, replies = await agent.play(2, "s")
    async with gateway(on_edit="error") as agent:
        assert extends(await agent.chat(messages, "s"), replies[-1])
        assert_exact([await agent.record("s")], agent.engine.log)


async def test_a_control_token_in_a_result_stays_text(session):
    async with gateway() as agent:
        first = await agent.chat(opening(), session)
        _, replies = await agent.play(2, session, messages=[*opening(), first, result(first, "<SPECIAL_12>")])
        assert replies[-1]["prompt_token_ids"].count(hazard_tokenizer().eos_token_id) == 2


@pytest.mark.parametrize("seed", range(6))
async def test_whatever_an_agent_does_the_prompt_shows_its_messages_and_the_record_is_exact(session, seed):
    """It branches, rewinds, edits and retries at random. Each text is unique, so the prompt can be read back."""
    rng, tokenizer, texts = random.Random(seed), hazard_tokenizer(), (f"[{number}]" for number in range(10**6))
    engine = ScriptedEngine(tokenizer, lambda *_: THOUGHT + next(texts))
    histories = [[{"role": "user", "content": next(texts)}]]
    async with gateway(engine=engine) as agent:
        for _ in range(25):
            messages = copy.deepcopy(histories[-1] if rng.random() < 0.6 else rng.choice(histories))
            if rng.random() < 0.25:
                rng.choice(messages)["content"] = next(texts)
            if rng.random() < 0.15 and len(messages) > 2:
                del messages[:2]
            reply = await agent.chat(messages, session)
            shown = tokenizer.decode(reply["prompt_token_ids"])
            assert [f"[{part.partition(']')[0]}]" for part in shown.split("[")[3:]] == [m["content"] for m in messages]
            histories.append([*messages, reply, {"role": "user", "content": next(texts)}])
        if session:
            assert_exact([await agent.record(session)], engine.log)
