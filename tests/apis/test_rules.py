"""The table of chat rules in docs/gateway.md. Each rule is checked against both the gateway and an endpoint."""

import asyncio
import contextlib
import functools
import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.support.clients import APIS, TOOLS, Chat, Messages, Responses
from tests.support.gateway import CALL, THOUGHT, as_record, listening
from tests.support.pictures import url_of
from tests.support.processes import ROOT
from tests.support.scripted_engine import ScriptedEngine, assert_exact, call_text
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk, testing
from tokengym.sdk.templates.codec import Codec

ANSWER = THOUGHT + "It is a café."
MAX_CONTEXT = 4096
RULES = {}


def rule(name):
    return lambda check: RULES.setdefault(name, []).append(check) or check


class Agent:
    """What a check is handed: the makers' clients on one episode, and the engine behind it."""

    def __init__(self, url, key, engine):
        self.url, self.key, self.engine = url, key, engine

    def __call__(self, api, **options):
        return api(self.url, self.key, **options)

    def says(self, *lines):
        lines = itertools.chain(lines, itertools.repeat(lines[-1]))
        self.engine.script = lambda *_: next(lines)

    @property
    def prompt(self):
        return self.engine.tokenizer.decode(self.engine.log[-1].request.prompt_ids)

    @contextlib.contextmanager
    def refused(self, api, words):
        sampled = len(self.engine.log)
        with pytest.raises(api.maker.BadRequestError, match=words):
            yield
        assert len(self.engine.log) == sampled


@pytest.fixture(scope="module", params=["gateway", "endpoint"])
def play(request):
    """A function that runs a check as one episode's agent, and then gives the record to what the check returned."""
    engine, names = ScriptedEngine(hazard_tokenizer(), [], max_context=MAX_CONTEXT), itertools.count()

    def on_gateway(url, check):
        session = f"{url}/sessions/{next(names)}"
        check_record = check(Agent(session, "unused", engine))
        return as_record(httpx.post(f"{session}/finish", json={"reward": 1})), check_record

    def on_endpoint(policy, check):
        async def agent(episode):
            async with episode.endpoint() as api:
                checking.append(pool.submit(check, Agent(api.anthropic_url, api.key, engine)))
                await asyncio.to_thread(checking[0].exception)
            return 1

        checking = []
        with ThreadPoolExecutor(1) as pool:
            (record,) = sdk.rollout(None, policy, agent=agent)
        return record, checking[0].result()

    def play(check):
        engine.script, engine.log, engine.delay = [ANSWER], [], 0
        record, check_record = serve(check)
        if any(sent.schema for sent, _ in engine.log):  # then some of what was sampled is dropped, or is not trained
            testing.assert_exact([record], engine.log, all_trained=False)
        else:
            assert_exact([record], engine.log)
        assert record.reward == 1 and (check_record is None or check_record(record))

    with contextlib.ExitStack() as stack:
        if request.param == "gateway":
            serve = functools.partial(on_gateway, stack.enter_context(listening(engine=engine))[0])
        else:
            serve = functools.partial(on_endpoint, engine.policy(retries=0))
        yield play


def segments(count):
    return lambda record: len(record.segments) == count


@rule("A repeated request")
def equal_requests_get_their_own_answers_in_turn_or_at_once(agent):
    agent.engine.script = lambda turn, request: f"{THOUGHT}{request.seed}"
    with ThreadPoolExecutor(3) as pool:
        answers = {
            text for api in APIS for text in pool.map(lambda _, a=api: agent(a).say("Pick.").ask().text, range(6))
        }
    assert len(answers) == 18
    return lambda record: len(record.segments) == 18 and all(turn.prefix_lost_at is None for turn in record.turns)


@rule("A retry")
def a_marked_retry_and_one_after_a_timeout_get_the_first_turn(agent):
    first = agent(Chat).say("Hello.").ask().whole
    assert agent(Chat).say("Hello.").ask(extra_headers={"x-stainless-retry-count": "1"}).whole.id == first.id
    agent.engine.delay = 1
    with pytest.raises(openai.APITimeoutError):
        agent(Chat, timeout=0.3).say("Slowly.").ask()
    agent(Chat, timeout=0.3, max_retries=20).say("Slowly.").ask()
    return lambda record: len(record.turns) == 2


@rule("A tidied history")
def a_call_that_keeps_its_id_continues_whatever_its_arguments(agent):
    agent.says(CALL, ANSWER)
    client = agent(Chat).say("What is this?")
    client.answer(client.ask()).history[1].tool_calls[0].function.arguments = '{"word": "TIDIED"}'
    client.ask()
    assert "TIDIED" not in agent.prompt
    return segments(1)


@rule("An edited history")
def another_value_under_another_id_is_shown_in_a_new_segment(agent):
    agent.says(CALL, ANSWER)
    client = agent(Chat).say("What is this?")
    (call,) = client.answer(client.ask()).history[1].tool_calls
    call.function.arguments, call.id, client.history[2]["tool_call_id"] = '{"word": "EDITED"}', "mine", "mine"
    client.ask()
    assert "EDITED" in agent.prompt
    return segments(2)


@rule("Another `model`")
def a_second_model_is_refused(agent):
    agent(Chat).say("Hello.").ask()
    for api in APIS:
        with agent.refused(api, "judge"):
            agent(api).say("Grade it.").ask(model="judge")


@rule("Text in parts")
def parts_are_joined_by_a_newline_in_every_role_and_api(agent):
    def parts(kind, name):
        return [{"type": kind, "text": f"{name} {number}"} for number in (1, 2)]

    for api, text, said in (Chat, "text", "text"), (Responses, "input_text", "output_text"), (Messages, "text", "text"):
        client, system = agent(api), {"role": "system", "content": parts(text, "system")}
        client.history += [system, {"role": "user", "content": parts(text, "user")}]
        client.history.append({"role": "assistant", "content": parts(said, "assistant")})
        client.history += client.results([("call", parts(text, "result"))])
        client.ask()
        assert all(f"{name} 1\n{name} 2" in agent.prompt for name in ("system", "user", "assistant", "result")), api


@rule("A `developer` message")
def a_developer_message_is_a_system_message(agent):
    for api in Chat, Responses:
        prompts = set()
        for role in "system", "developer":
            client = agent(api)
            client.history.append({"role": role, "content": "Be brief."})
            client.say("Hello.").ask()
            prompts.add(agent.prompt)
        assert len(prompts) == 1 and "Be brief." in agent.prompt


@rule("Anthropic's billing line")
def only_the_billing_line_is_left_out(agent):
    agent(Messages).say("Hello.").ask(system="Answer in French.")
    line, plain = "x-anthropic-billing-header: cc_version=9.9; cch=0a1b2;", agent.prompt
    for texts in [f"{line}\nAnswer in French."], [line, "Answer in French."]:
        for system in "\n".join(texts), [{"type": "text", "text": text} for text in texts]:
            agent(Messages).say("Hello.").ask(system=system)
            assert agent.prompt == plain


@rule("A result that is marked as failed")
def a_failed_result_says_so_once(agent):
    agent.says(CALL)
    for text, shown in ("no such word", "Error: no such word"), ("Error: bad depth", "Error: bad depth"):
        client = agent(Messages).say(f"What is {len(text)}?")
        client.answer(client.ask(), lambda *_, text=text: text).history[-1]["content"][0]["is_error"] = True
        client.ask()
        assert shown in agent.prompt and agent.prompt.count("Error") == 1


@rule("Images")
def an_address_a_damaged_image_and_any_image_for_a_text_model_are_refused(agent):
    def part(api, url):
        if api is Messages:
            is_data = url.startswith("data:")
            source = {"type": "base64", "data": url.partition(",")[2]} if is_data else {"type": "url", "url": url}
            return {"type": "image", "source": source}
        return (
            {"type": "image_url", "image_url": {"url": url}}
            if api is Chat
            else {"type": "input_image", "image_url": url}
        )

    agent(Chat).say("Hello.").ask()
    refusals = {f"{agent.url}/a.png": "No path or address", url_of("red")[:-40]: "damaged", url_of("red"): "image"}
    for api, (url, words) in itertools.product(APIS, refusals.items()):
        with agent.refused(api, words):
            agent(api).say([part(api, url)]).ask()


@rule("Audio and files")
def they_are_refused_by_name(agent):
    agent(Chat).say("Hello.").ask()
    for api, kind in (Chat, "input_audio"), (Responses, "input_file"), (Messages, "document"):
        with agent.refused(api, kind):
            agent(api).say([{"type": kind}]).ask()


@rule("A prompt that is too long")
def a_flood_is_refused_untokenized_wherever_it_stands_and_the_record_says_so(agent):
    flood, hello, encoded = "word " * 200_000, {"role": "user", "content": "Hello."}, []
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": json.dumps({"word": flood})}}
    agent(Chat).say("Hello.").ask()

    def encode(self, markup, real=Codec.encode, **options):
        encoded.append(len(markup))
        return real(self, markup, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Codec, "encode", encode)
        for options in (
            {"messages": [{"role": "user", "content": flood}]},
            {"messages": [hello, {"role": "assistant", "content": flood}, hello]},
            {"messages": [hello, {"role": "assistant", "content": flood}]},
            {"messages": [hello, {"role": "assistant", "reasoning_content": flood}]},
            {"messages": [hello, {"role": "assistant", "tool_calls": [call]}, hello]},
            {"messages": [hello], "tools": [{"type": "function", "function": TOOLS[0] | {"description": flood}}]},
            {"messages": [{"role": "user", "content": flood}], "extra_body": {"required_prefix_token_ids": [1]}},
        ):
            with agent.refused(Chat, "maximum context length"):
                agent(Chat).ask(**options)
        with agent.refused(Messages, "prompt is too long"):
            agent(Messages).client.messages.count_tokens(model="policy", messages=[hello | {"content": flood}])
    assert 0 < sum(encoded) < len(flood)
    return lambda record: record.stop_reason == "context"


BUILT_IN = {
    "shell": ({"commands": ["ls"]}, "action"),
    "local_shell": ({"command": ["ls"]}, "action"),
    "apply_patch": ({"type": "delete_file", "path": "a.py"}, "operation"),
}


@rule("Tools that the client runs")
def built_in_tools_are_offered_called_and_answered_in_their_own_items(agent):
    pytest.importorskip("openai", "2.8", reason="An older client has no types for these calls.")
    for (kind, (arguments, field)), stream in itertools.product(BUILT_IN.items(), (False, True)):
        agent.says(THOUGHT + call_text(kind, **arguments), ANSWER)
        client, tools = agent(Responses, stream=stream).say(f"Work {stream}."), [{"type": kind}]
        whole = client.ask(tools=tools).whole
        assert f'"name": "{kind}"' in agent.prompt
        call = type(whole.output[-1]).model_validate(whole.output[-1].to_dict())
        assert call.type == f"{kind}_call" and getattr(call, field).to_dict().items() >= arguments.items()
        result = {
            "shell": {
                "call_id": call.call_id,
                "output": [{"stdout": "", "stderr": "gone", "outcome": {"exit_code": 7}}],
            },
            "local_shell": {"id": call.call_id, "output": "gone"},
            "apply_patch": {"call_id": call.call_id, "status": "failed", "output": "gone"},
        }[kind]
        client.history.append({"type": f"{kind}_call_output", **result})
        client.ask(tools=tools)
        assert {"shell": '"exit_code": 7', "local_shell": "gone", "apply_patch": "Error: gone"}[kind] in agent.prompt
    return segments(6)


@rule("Tools that the client runs")
def a_custom_tools_grammar_is_shown_and_a_tool_that_cannot_be_offered_is_refused(agent):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: WORD"}
    agent(Responses).say("Work.").ask(tools=[{"type": "custom", "name": "patch", "format": grammar}])
    assert "start: WORD" in agent.prompt
    for tool in {"type": "computer"}, {"type": "made_up"}, {"type": "shell", "environment": {"type": "container_auto"}}:
        with agent.refused(Responses, "`tools`"):
            agent(Responses).say("Work.").ask(tools=[tool])


@rule("Tools that only the maker's servers run")
def hosted_tools_are_left_out(agent):
    agent(Responses, tools=[]).say("Hello.").ask()
    plain = agent.prompt
    for api, tool in (Responses, {"type": "web_search"}), (Messages, {"type": "web_search_20250305", "name": "search"}):
        agent(api).say("Hello.").ask(tools=[tool])
        assert agent.prompt == plain


@rule("Tools that the history adds")
def additional_tools_are_offered_and_outlast_previous_response_id(agent):
    agent.says(CALL, ANSWER)
    client = agent(Responses, tools=[])
    client.history.append({"type": "additional_tools", "role": "developer", "tools": [client.tool(TOOLS[0])]})
    heard = client.say("What is this?").ask()
    client.ask(input=client.results([(heard.calls[0][0], "found")]), previous_response_id=heard.whole.id)
    assert "Look a word up." in agent.prompt
    return segments(1)


@rule("Tools that the history adds")
def a_tool_search_that_the_client_runs_adds_what_it_finds(agent):
    agent.says(THOUGHT + call_text("tool_search", query="words"), CALL)
    search = [{"type": "tool_search", "execution": "client", "description": "Find tools.", "parameters": {}}]
    client = agent(Responses).say("What is this?")
    call = client.ask(tools=search).whole.output[-1]
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"query": "words"})
    client.history.append({"type": "tool_search_output", "call_id": call.call_id, "tools": [client.tool(TOOLS[0])]})
    assert client.ask(tools=search).calls and "Look a word up." in agent.prompt


@rule("`tool_choice`")
def only_the_allowed_tools_are_offered_and_a_required_call_is_begun(agent):
    def allowing(api, name, mode):
        allowed = {"mode": mode, "tools": [agent(api).forcing(name)]}
        return {"type": "allowed_tools"} | ({"allowed_tools": allowed} if api is Chat else allowed)

    for api in Chat, Responses:
        agent(api).say("Hello.").ask(tool_choice=allowing(api, "spell", "auto"))
        assert '"spell"' in agent.prompt and '"look"' not in agent.prompt
        agent(api).say("Hello.").ask(tool_choice=allowing(api, "spell", "required"))
        assert re.search(r'<TOOLCALL>\[\{"name": "spel[^\n]*$', agent.prompt)
        agent(api).say("Hello.").ask(tool_choice="none")
        assert "Look a word up." not in agent.prompt
        with agent.refused(api, "not among"):
            agent(api).say("Hello.").ask(tool_choice=allowing(api, "leap", "auto"))


@rule("`parallel_tool_calls: false`")
def only_the_first_call_is_returned(agent):
    agent.says(THOUGHT + call_text("look", word="a") + call_text("look", word="b"))
    assert len(agent(Chat).say("Both.").ask().calls) == 2
    assert len(agent(Chat).say("One.").ask(parallel_tool_calls=False).calls) == 1


@rule("A response format")
def the_prompt_asks_for_the_schema_and_sampling_obeys_it(agent):
    schema, answer = {"title": "Place"}, '{"at": "home"}'
    agent.engine.script = lambda _, request: answer if request.schema else THOUGHT + "Home."
    for api, options, enforced in (
        (Chat, {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}, schema),
        (Responses, {"text": {"format": {"type": "json_schema", "name": "a", "schema": schema}}}, schema),
        (Messages, {"output_config": {"format": {"type": "json_schema", "schema": schema}}}, schema),
        (Chat, {"response_format": {"type": "json_object"}}, {"type": "object"}),
        (Responses, {"text": {"format": {"type": "json_object"}}}, {"type": "object"}),
    ):
        heard = agent(api, tools=[]).say("Where?").ask(**options)
        assert (heard.text, agent.engine.log[-1].request.schema) == (answer, enforced) and heard.reasoning
        assert ('{"title": "Place"}' if enforced is schema else "JSON alone") in agent.prompt
        if api is Chat:  # the engine gave no kept sets, so nobody may train on the answer
            assert "generation_token_ids" not in heard.whole.choices[0].message.to_dict()
            assert 0 < heard.whole.usage.completion_tokens < heard.whole.usage.prompt_tokens
    with agent.refused(Chat, "not a valid JSON Schema"):
        wrong = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "place"}}}
        agent(Chat).say("Where?").ask(response_format=wrong)
    return lambda record: len(record.turns) == 5 and all(turn.untrained_tokens and turn.spans for turn in record.turns)


@rule("A `strict` tool")
def its_call_obeys_its_schema_by_each_apis_default(agent):
    agent.engine.script = lambda _, request: (
        '{"word": "five"}' if request.schema else THOUGHT + call_text("look", word=5)
    )
    open_schema = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
    closed = open_schema | {"additionalProperties": False}
    for api, (schema, strict) in itertools.product(
        APIS, [(open_schema, True), (open_schema, None), (closed, False), (closed, None)]
    ):
        tool = agent(api).tool(TOOLS[0] | {"parameters": schema})
        tool.get("function", tool).update({} if strict is None else {"strict": strict})
        is_enforced = strict or (api is Responses and schema is closed and strict is None)
        assert agent(api).say("Look.").ask(tools=[tool]).calls[0][2] == {"word": "five" if is_enforced else 5}


@rule("Sampling values")
def a_requests_values_are_used_and_recorded(agent):
    agent(Chat).say("Hello.").ask(temperature=0.5, max_tokens=200)
    sent = agent.engine.log[0].request
    assert (sent.sampling.temperature, sent.max_tokens) == (0.5, 200)
    return lambda record: (record.turns[0].sampling or record.run.sampling).temperature == 0.5


@rule("Token options")
def ids_are_returned_and_a_wrong_required_prefix_is_refused(agent):
    client = agent(Chat).say("Hello.")
    whole = client.ask(extra_body={"return_token_ids": True}).whole
    prefix = whole.prompt_token_ids + whole.choices[0].token_ids
    client.say("More.")
    with agent.refused(Chat, "required_prefix_token_ids"):
        client.ask(extra_body={"required_prefix_token_ids": prefix[1:]})
    client.ask(extra_body={"required_prefix_token_ids": prefix})
    assert agent.engine.log[-1].request.prompt_ids[: len(prefix)] == prefix


@rule("Reasoning, cache and bookkeeping options")
def they_change_no_token(agent):
    agent(Chat).say("Hello.").ask()
    plain = agent.prompt
    agent(Chat).say("Hello.").ask(reasoning_effort="high", user="me", store=False, prompt_cache_key="k")
    agent(Responses).say("Hello.").ask(reasoning={"effort": "high"}, metadata={"a": "b"})
    agent(Messages).say("Hello.").ask(thinking={"type": "adaptive"})
    assert {agent.engine.tokenizer.decode(sent.prompt_ids) for sent, _ in agent.engine.log} == {plain}


@rule("`top_logprobs`, penalties and `logit_bias`")
def only_the_value_that_changes_nothing_is_accepted(agent):
    agent(Chat).say("Hello.").ask(presence_penalty=0, logit_bias={}, top_logprobs=0)
    for name, value in ("presence_penalty", 0.5), ("logit_bias", {"5": 1}), ("top_logprobs", 3):
        with agent.refused(Chat, name):
            agent(Chat).say("Hello.").ask(**{name: value})


@rule("Any other option")
def an_unknown_option_is_refused_on_chat_completions_alone(agent):
    for api in Responses, Messages:
        agent(api).say("Hello.").ask(extra_body={"made_up": 1})
    with agent.refused(Chat, "made_up"):
        agent(Chat).say("Hello.").ask(extra_body={"made_up": 1})


@pytest.mark.parametrize("check", list(itertools.chain(*RULES.values())), ids=lambda check: check.__name__)
def test_a_rule_holds(play, check):
    play(check)


def test_the_manual_lists_exactly_these_rules():
    section = (ROOT / "docs" / "gateway.md").read_text().partition("\n## Chat rules\n")[2].partition("\n#")[0]
    assert re.findall(r"^\| (.+?) \|", section, re.M)[1:] == list(RULES)
