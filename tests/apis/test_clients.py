"""The three chat APIs, with the real `openai` and `anthropic` clients."""

import asyncio
import functools
import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pydantic
import pytest

from tests.support.clients import APIS, TOOLS, Chat, Messages, Responses
from tests.support.gateway import CALL, THOUGHT, as_record, listening
from tests.support.scripted_engine import ScriptedEngine, assert_exact
from tests.support.tokenizers import continuation_ids, hazard_tokenizer
from tests.tokens.families import tokenizer_for
from tokengym import sdk, testing
from tokengym.environments import ToolCall
from tokengym.sdk.report import report
from tokengym.sdk.templates import ChatFormat

each_api = pytest.mark.parametrize("api", APIS)
each_way = pytest.mark.parametrize("stream", [False, True])
ANSWER = THOUGHT + "It is a café."
ARGUMENTS = {"word": "café", "depth": 2.0}
_policies = functools.cache(lambda: (engine := ScriptedEngine(hazard_tokenizer(), []), engine.policy(retries=0)))


def played(harness, script, engine=None, **options):
    """The record and the engine, after `harness(connect)` has played an episode's endpoint on a thread."""
    engine, policy = (engine, engine.policy()) if engine else _policies()
    engine.script, engine.log, engine.delay, failures = script, [], options.pop("delay", 0), []

    async def agent(episode):
        async with episode.endpoint() as endpoint:
            try:
                await asyncio.to_thread(harness, lambda api, **how: api(endpoint.anthropic_url, endpoint.key, **how))
            except BaseException as failure:
                failures.append(failure)
        return 1

    (record,) = sdk.rollout(None, policy, agent=agent, **options)
    for failure in failures:
        raise failure
    return record, engine


def prompt_of(engine, turn=-1):
    return engine.tokenizer.decode(engine.log[turn].request.prompt_ids)


@each_way
@each_api
def test_a_tool_episode_with_reasoning_is_one_exact_segment(api, stream):
    def harness(connect):
        client = connect(api, stream=stream).say("What is this?")
        for _ in range(2):
            heard = client.ask()
            assert (heard.text.strip(), heard.reasoning.strip()) == ("Looking.", "I will try another word.")
            assert [call[1:] for call in heard.calls] == [("look", ARGUMENTS)]
            client.answer(heard)
        assert client.ask().text.strip() == client.say("Again?").ask().text.strip() == "It is a café."

    record, engine = played(harness, [CALL, CALL, ANSWER])
    assert_exact([record], engine.log)
    assert (len(record.turns), len(record.segments), record.stop_reason) == (4, 1, "done")
    assert [message["role"][0] for message in record.messages] == list("uatataua")


@each_api
def test_the_gateway_serves_it_with_a_session_in_the_url(api):
    with listening([CALL, ANSWER], token="key") as (url, engine):
        with pytest.raises(api.maker.AuthenticationError):
            api(f"{url}/sessions/a", "other").say("Hello.").ask()
        client = api(f"{url}/sessions/a", "key", stream=True).say("What is this?")
        client.answer(client.ask()).ask()
        record = as_record(httpx.post(f"{url}/sessions/a/finish", json={"reward": 1}, headers={"x-api-key": "key"}))
    assert_exact([record], engine.log)
    assert len(record.segments) == 1


@each_api
def test_replies_fit_the_clients_own_models_and_count_the_real_tokens(api):
    wholes = []
    _, engine = played(lambda connect: wholes.append(connect(api).say("Hello.").ask().whole), [CALL])
    (whole,), ((sent, got),) = wholes, engine.log
    type(whole).model_validate(whole.to_dict())
    names = ("prompt", "completion") if api is Chat else ("input", "output")
    assert [getattr(whole.usage, f"{name}_tokens") for name in names] == [len(sent.prompt_ids), len(got.token_ids)]


@each_api
def test_a_retry_after_a_timeout_gets_the_turn_that_was_under_way(api):
    record, engine = played(
        lambda connect: connect(api, timeout=0.2, max_retries=5).say("Hello.").ask(), [ANSWER], delay=0.4
    )
    assert_exact([record], engine.log)
    assert len(engine.log) == 1


def test_equal_requests_that_failed_together_are_not_retried_into_one_answer():
    faults = [sdk.EngineUnavailable("busy")] * 4

    def harness(connect):
        with ThreadPoolExecutor(4) as pool:
            assert len(set(pool.map(lambda _: connect(Chat, max_retries=4).say("Pick.").ask().text, range(4)))) == 4

    played(harness, lambda turn, request: faults.pop() if faults else f"{THOUGHT}{request.seed}", delay=0.1)


@each_api
def test_a_passing_outage_is_retried_and_a_lasting_one_is_no_reward(api):
    faults = [sdk.EngineUnavailable("busy")]

    def harness(connect):
        assert connect(api, max_retries=1, stream=True).say("Hello.").ask().text

    record, engine = played(harness, lambda *_: faults.pop() if faults else ANSWER)
    assert (record.reward, len(engine.log)) == (1, 1)

    def swallows(connect):
        with pytest.raises(api.maker.InternalServerError, match="broken"):
            connect(api, max_retries=3).say("Hello.").ask()

    assert played(swallows, [sdk.EngineError("broken")])[0].error == "broken"


@each_way
@each_api
@pytest.mark.parametrize("words", [2000, 50_000])
def test_a_full_context_is_told_in_the_apis_own_words_and_the_agent_can_compact(api, stream, words):
    def harness(connect):
        client = connect(api, stream=stream).say("What is this?")
        client.answer(client.ask(), lambda *_: "word " * words)
        with pytest.raises(api.maker.APIError) as caught:
            client.ask()
        if api is Messages:
            assert caught.value.status_code == 400
            assert caught.value.body["error"]["message"].startswith("prompt is too long")
        else:
            assert caught.value.code == "context_length_exceeded"
        connect(api).say("In short: what is this?").ask()

    record, engine = played(harness, [CALL, ANSWER], max_context=1000)
    assert_exact([record], engine.log)
    assert (record.stop_reason, record.messages[-1]["content"].strip()) == ("done", "It is a café.")


@each_way
@each_api
def test_a_reply_that_is_cut_off_says_so(api, stream):
    def harness(connect):
        whole = connect(api, stream=stream).say("Hello.").ask(**{api.limit: 3}).whole.to_dict()
        ending = whole.get("stop_reason") or whole.get("status") or whole["choices"][0]["finish_reason"]
        assert ending == {Chat: "length", Responses: "incomplete", Messages: "max_tokens"}[api]

    assert played(harness, [ANSWER])[0].stop_reason == "length"


def test_previous_response_id_goes_on_from_any_reply_and_drops_its_instructions():
    def harness(connect):
        client = connect(Responses)
        first = client.ask(input="What is this?", instructions="Be brief.")
        result = client.results([(first.calls[0][0], "found")])
        for _ in range(2):
            second = client.ask(input=result, previous_response_id=first.whole.id, instructions="Be brief.")
        client.ask(input="Why?", previous_response_id=second.whole.id, instructions="Be brief.")
        client.ask(input="Why?", previous_response_id=second.whole.id)
        with pytest.raises(openai.BadRequestError) as caught:
            client.ask(input="Why?", previous_response_id="resp_other")
        assert caught.value.code == "previous_response_not_found"

    record, engine = played(harness, [CALL, ANSWER])
    assert_exact([record], engine.log)
    assert [turn.parent for turn in record.turns] == [None, 0, 0, 2, None]
    assert "Be brief." in prompt_of(engine, 3) and "Be brief." not in prompt_of(engine) and "found" in prompt_of(engine)


def test_thinking_that_is_disabled_is_not_shown_and_still_trained():
    def harness(connect):
        client = connect(Messages)
        for _ in range(2):
            assert [block.type for block in client.say("Hello.").ask(thinking={"type": "disabled"}).whole.content] == [
                "text"
            ]

    record, engine = played(harness, [ANSWER])
    assert_exact([record], engine.log)
    assert len(record.segments) == 1


def test_count_tokens_counts_the_prompt_that_would_be_sampled_from():
    counts = []

    def harness(connect):
        client = connect(Messages).say("What is this?")
        for _ in range(4):
            options = {"model": "policy", "system": "Be brief.", "messages": client.history} | client.tools
            counts.append(client.client.messages.count_tokens(**options).input_tokens)
            client.answer(client.ask(system="Be brief."))
            if len(counts) == 3:
                client.history[-2]["content"].insert(0, {"type": "text", "text": "An edit."})

    _, engine = played(harness, [CALL])
    assert counts == [len(sent.prompt_ids) for sent, _ in engine.log]


@pytest.mark.parametrize(("api", "kept_as"), [(Chat, "one message"), (Messages, "one message"), (Messages, "two")])
def test_a_prefill_is_context_and_the_history_goes_on_after_it(api, kept_as):
    def harness(connect):
        client = connect(api).say("What is this?")
        client.history.append({"role": "assistant", "content": "It is"})
        assert client.ask().text == " a café."
        if kept_as == "one message":
            client.history[1:] = [{"role": "assistant", "content": "It is a café."}]
        client.say("Thanks.").ask()

    record, engine = played(harness, [" a café.", ANSWER])
    assert_exact([record], engine.log)
    assert prompt_of(engine, 0).endswith("It is") and len(record.segments) == 1


@pytest.mark.parametrize(("api", "field"), [(Chat, "stop"), (Messages, "stop_sequences")])
def test_a_stop_string_ends_the_text_and_the_training(api, field):
    def harness(connect):
        client = connect(api).say("What is this?")
        heard = client.ask(**{field: ["Observation:"]})
        assert heard.text.strip() == "Act." and getattr(heard.whole, "stop_sequence", "Observation:") == "Observation:"
        client.say("Observation: real.").ask()

    record, engine = played(harness, [THOUGHT + "Act.\nObservation: made up.", ANSWER])
    testing.assert_exact([record], engine.log, all_trained=False)
    assert len(record.segments) == 1 and "made up" not in prompt_of(engine)


def test_n_choices_are_a_branch_and_the_agent_goes_on_from_its_own():
    def harness(connect):
        client = connect(Chat).say("Pick one.")
        choices = client.ask(n=3).whole.choices
        assert len({choice.message.content for choice in choices}) == 3
        client.history[-1] = choices[1].message
        client.say("Why?").ask()
        picked.append(choices[1].message.content)

    picked = []
    record, engine = played(harness, lambda turn, request: f"{THOUGHT}{request.seed}")
    assert_exact([record], engine.log)
    assert (len(record.segments), [record.messages[1]["content"]]) == (3, picked)


FAMILIES = "hazards", "qwen3", "qwen3_6", "llama3_1", "glm4moe", "gptoss", "deepseekv3", "gemma4"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_forced_call_begins_with_untrained_tokens_of_the_templates_own_format(family):
    chat_format = ChatFormat(tokenizer := tokenizer_for(family))
    call = chat_format.style.format.render_calls([ToolCall("spell", {"word": "x"})])

    def completes(turn, request):
        if turn % 2:
            return "Done."
        prompt = tokenizer.decode(request.prompt_ids)
        begun = max(size for size in range(len(call)) if prompt.endswith(call[:size]))
        assert begun and (turn % 4 or "spel" in call[:begun]), prompt[-80:]
        return [*continuation_ids(tokenizer, call[begun:]), chat_format.stop_token_ids[0]]

    def harness(connect):
        for api in APIS:
            for name in "spell", "":
                client = connect(api).say(f"Spell it {api.__name__}{name}.")
                heard = client.ask(tool_choice=client.forcing(name))
                assert (heard.text, [call[1:] for call in heard.calls]) == ("", [("spell", {"word": "x"})])
                client.answer(heard).ask()
        with pytest.raises(anthropic.BadRequestError, match="not among"):
            client.say("Again.").ask(tool_choice=client.forcing("other"))

    record, engine = played(harness, completes, ScriptedEngine(tokenizer, []))
    assert_exact([record], engine.log)
    assert len(record.segments) == 6


@pytest.mark.parametrize("family", [*FAMILIES, "gemma"])
def test_system_messages_anywhere_reach_the_model_as_codex_and_claude_code_send_them(family):
    def harness(connect):
        client = connect(Responses)
        client.history += [{"role": "developer", "content": text} for text in ("AAA", "BBB")]
        client.say("CCC").say("DDD").history.append({"role": "system", "content": "EEE"})
        client.ask()
        client.say("FFF").history.append({"role": "system", "content": "GGG"})
        client.ask()

    record, engine = played(harness, ["Yes."], ScriptedEngine(tokenizer_for(family), []))
    assert all(letter * 3 in prompt_of(engine) for letter in "ABCDEFG") and len(record.segments) == 1


@pytest.mark.parametrize("change", ["sub-agent", "more tools", "hand-off"])
def test_the_records_conversation_is_the_main_one(change):
    def harness(connect):
        main, other = connect(Responses).say("What is this?"), connect(Responses, tools=TOOLS[:1]).say("Help.")
        for _ in range(2):
            main.answer(main.ask(instructions="Lead."))
        if change == "sub-agent":
            for _ in range(4):
                other.answer(other.ask())
        else:
            main.tools = other.tools
        main.ask(instructions="Take over." if change == "hand-off" else "Lead.")

    record, _ = played(harness, [CALL])
    assert record.final == len(record.turns) - 1 and len(record.messages) == 7


def test_with_no_tools_the_records_conversation_goes_on_after_a_summary():
    def harness(connect):
        client = connect(Responses, tools=[])
        for text in "What is this?", "Why?", "Sum it up.":
            client.say(text).ask(instructions="Lead.")
        connect(Responses, tools=[]).say("So far: a café.").ask(instructions="Lead.")
        connect(Responses, tools=[]).say("A café.").ask(instructions="Give a title.")

    assert played(harness, [ANSWER])[0].final == 3


class Place(pydantic.BaseModel):
    kind: str


@each_api
def test_typed_output_is_asked_for_in_the_prompt_and_parsed_by_the_client(api):
    def harness(connect):
        client, hello = connect(api).client, [{"role": "user", "content": "What is this?"}]
        if api is Chat:
            parsed = (
                client.chat.completions.parse(model="m", messages=hello, response_format=Place)
                .choices[0]
                .message.parsed
            )
        elif api is Responses:
            parsed = client.responses.parse(model="m", input=hello, text_format=Place).output_parsed
        else:
            parsed = client.messages.parse(model="m", messages=hello, max_tokens=99, output_format=Place).parsed_output
        assert parsed == Place(kind="café")

    record, engine = played(harness, lambda _, request: '{"kind": "café"}' if request.schema else THOUGHT + "Hm.")
    assert record.turns[0].untrained_tokens == len(engine.log[-1].generation.token_ids)
    assert '"kind"' in prompt_of(engine) and '"kind"' in record.messages[0]["content"]


@each_api
def test_harmless_fields_change_no_token_and_a_damaged_image_is_refused(api):
    extra = {"metadata": {"user_id": "u"}, "service_tier": "auto"}
    if api is Messages:
        extra |= {"thinking": {"type": "adaptive"}, "cache_control": {"type": "ephemeral"}}
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    else:
        extra |= {"prompt_cache_options": {"mode": "implicit"}, "prompt_cache_key": "k", "store": False}
        extra |= {"reasoning_effort": "low"} if api is Chat else {"reasoning": {"effort": "low"}}
        image = {"type": "image_url" if api is Chat else "input_image", "image_url": "data:,"}

    def harness(connect):
        connect(api).say("Hello.").ask()
        connect(api).say("Hello.").ask(extra_body=extra)
        with pytest.raises(api.maker.BadRequestError, match="An image"):
            connect(api).say([image]).ask()

    _, engine = played(harness, [ANSWER])
    assert prompt_of(engine, 0) == prompt_of(engine, 1)


def _each(history, kind):
    blocks = [block for message in history if isinstance(message.get("content"), list) for block in message["content"]]
    return [item for item in (*history, *blocks) if item.get("type") == kind]


def drop_reasoning(history):
    history[:] = [item for item in history if item.get("type") != "reasoning"]
    for message in history:
        message.pop("reasoning_content", None)
        if isinstance(message.get("content"), list):
            message["content"] = [block for block in message["content"] if block["type"] != "thinking"]


def write_arguments_anew(history):
    functions = [call["function"] for message in history for call in message.get("tool_calls", ())]
    for call in *functions, *_each(history, "function_call"):
        call["arguments"] = json.dumps({"depth": 2, "word": "café"}, indent=1)
    for block in _each(history, "tool_use"):
        block["input"] = {"depth": "2", "word": "café"}


def change_ids(history):
    calls = [call for message in history for call in message.get("tool_calls", ())]
    blocks = [block for kind in ("tool_use", "tool_result") for block in _each(history, kind)]
    for item in *history, *calls, *blocks:
        item.update({name: f"own_{item[name]}" for name in item if name == "id" or name.endswith("_id")})


def move_cache_marker(history):
    for block in _each(history, "tool_result")[-1:]:
        block["cache_control"] = {"type": "ephemeral"}
    if len(history) % 4 == 3:
        history[0]["content"] = [
            {"type": "text", "text": history[0]["content"], "cache_control": {"type": "ephemeral"}}
        ]


def remind_for_one_turn(history):
    history.append({"role": "user", "content": "Remember to be brief."})


def shorten_old_results(history):
    results = [m for m in history if m.get("role") == "tool"] + _each(history, "function_call_output")
    for result in (results + _each(history, "tool_result"))[:-2]:
        result["output" if "output" in result else "content"] = "[cleared]"


REWRITES = {
    drop_reasoning: [],
    write_arguments_anew: [],
    change_ids: [],
    move_cache_marker: [],
    shorten_old_results: [2],
    remind_for_one_turn: [1, 3, 5],
}


@each_api
@pytest.mark.parametrize("rewrite", REWRITES)
def test_a_rewritten_history_is_exact_and_the_report_says_where_a_prefix_was_lost(api, rewrite, tmp_path):
    def harness(connect):
        client = connect(api).say("What is this?")
        for _ in range(4):
            sent = json.loads(json.dumps(client.history, default=lambda model: model.to_dict()))
            rewrite(sent)
            client.answer(client.ask(**{"input" if api is Responses else "messages": sent}))

    record, engine = played(harness, [CALL], out=tmp_path / "run.jsonl")
    assert_exact([record], engine.log)
    lost_at = REWRITES[rewrite]
    assert report(tmp_path / "run.jsonl").prefixes_lost_at == dict.fromkeys(lost_at, 1)
    assert len(record.segments) == 1 + len(lost_at) and record.final == 3
    assert prompt_of(engine).count("Remember") == (rewrite is remind_for_one_turn)
    assert prompt_of(engine).count("[cleared]") == (rewrite is shorten_old_results)
