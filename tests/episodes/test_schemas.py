"""What a policy asks of an engine for a schema or a strict tool, and what it then trains."""

import json

import httpx
import numpy as np
import pytest
from msgspec.structs import replace

from tests.support.scripted_engine import ScriptedEngine, call_text
from tests.support.tokenizers import hazard_tokenizer
from tests.tokens.families import tokenizer_for
from tokengym import sdk, testing
from tokengym.environments.core.messages import Reply, ToolCall
from tokengym.sdk.policy import completer_of
from tokengym.sdk.types import Query

SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
ANSWER = '{"word": "<TOOLCALL> and </think>"}'
STRICT = {"type": "function", "function": {"name": "guess", "parameters": SCHEMA, "strict": True}}


class GrammarEngine(ScriptedEngine):
    """Says `free` whenever it is not constrained, and `constrained` under a schema."""

    def __init__(self, free, constrained=ANSWER, *, gives_kept=True, has_grammars=True):
        lines = iter(free if isinstance(free, list) else [free] * 9)
        super().__init__(hazard_tokenizer(), lambda _, request: constrained if request.schema else next(lines))
        self.gives_kept, self.has_grammars = gives_kept, has_grammars

    async def require(self, feature):
        if not self.has_grammars:
            raise sdk.Unsupported("No grammars here.")

    async def generate(self, request):
        generation = await super().generate(request)
        kept = [np.array([id_ + 1, id_], np.int32) for id_ in generation.token_ids]
        return replace(generation, kept=kept) if request.schema and self.gives_kept else generation


def play(engine, tools=(), schema=None, policy=None, env=None, **sampling):
    async def agent(episode):
        turn = await episode.sample(
            episode.open([{"role": "user", "content": "Go."}], tools), schema=schema, **sampling
        )
        replies.append(turn.reply)
        await episode.sample(turn.then({"role": "user", "content": "More."}), train=False, max_tokens=1)
        return 1.0

    replies = []
    (episode,) = sdk.rollout(env, engine.policy(**policy or {}), [{}], agent=agent)
    assert episode.error is None
    if episode.segments:
        testing.assert_exact([episode], engine.log, all_trained=False)
    return episode, replies[0]


def trained_text(episode):
    return [hazard_tokenizer().decode(episode.segments[0].token_ids[s.start : s.end]) for s in episode.turns[0].spans]


def test_reasoning_stays_free_and_the_answer_is_trained_with_its_kept_sets():
    engine = GrammarEngine("I will try.\n</think>\n\nnot JSON")
    episode, reply = play(engine, schema=SCHEMA, policy={"thinking": True})

    assert (reply.reasoning, reply.content, reply.calls, reply.errors) == ("I will try.", ANSWER, [], [])
    assert [request.schema for request, _ in engine.log[:2]] == [None, SCHEMA]
    assert "not JSON" not in hazard_tokenizer().decode(episode.segments[0].token_ids)
    assert hazard_tokenizer().decode(engine.log[1][0].prompt_ids).endswith("I will try.\n</think>\n\n")
    turn, ids = episode.turns[0], episode.segments[0].token_ids
    sets, tokens = turn.kept.sets(), [id_ for span in turn.spans for id_ in ids[span.start : span.end]]
    free = turn.spans[0].end - turn.spans[0].start
    assert turn.kept.index[:free] == [-1] * free
    assert [sets[number].tolist() for number in turn.kept.index[free:]] == [[id_, id_ + 1] for id_ in tokens[free:]]


def test_without_kept_sets_the_answer_is_masked_out_and_marked():
    engine = GrammarEngine("I will try.\n</think>", gives_kept=False)
    episode, reply = play(engine, schema=SCHEMA, policy={"thinking": True})

    assert reply.content == ANSWER
    assert trained_text(episode) == ["I will try.\n</think>"]
    assert (episode.turns[0].kept, episode.turns[0].untrained_tokens) == (None, len(engine.log[1][1].token_ids))


def test_a_turn_never_mixes_raw_logprobs_with_those_of_kept_sets():
    episode, _ = play(GrammarEngine("Hm.\n</think>"), schema=SCHEMA, policy={"thinking": True}, top_p=0.9)
    assert (trained_text(episode), episode.turns[0].kept) == (["Hm.\n</think>"], None)


def test_a_model_that_does_not_reason_is_constrained_from_its_first_token():
    episode, reply = play(GrammarEngine("hello there, what is this"), schema=SCHEMA, policy={"thinking": False})
    assert (reply.content, reply.reasoning) == (ANSWER, "")
    assert trained_text(episode) == [ANSWER + "<SPECIAL_12>"]


def test_a_thinking_budget_closes_the_reasoning_before_the_schema_holds():
    engine = GrammarEngine(["the word " * 30, "free answer", "x"])
    _, reply = play(engine, schema=SCHEMA, policy={"thinking": True, "thinking_budget": 6})
    assert (reply.content, bool(reply.reasoning)) == (ANSWER, True)
    assert hazard_tokenizer().decode(engine.log[2][0].prompt_ids).count("</think>") == 1


def test_reasoning_that_uses_up_the_turn_is_cut_off_with_no_answer():
    engine = GrammarEngine("the word " * 30)
    _, reply = play(engine, schema=SCHEMA, policy={"thinking": True}, max_tokens=9)
    assert (reply.cut_off, reply.content) == (True, "")


def test_with_tools_the_model_may_call_one_instead_of_answering():
    _, reply = play(GrammarEngine(call_text("guess", word="a")), [STRICT], SCHEMA, {"thinking": False})
    assert [call.arguments for call in reply.calls] == [{"word": "a"}]
    _, reply = play(GrammarEngine("no call"), [STRICT], SCHEMA, {"thinking": False})
    assert (reply.content, reply.calls) == (ANSWER, [])


def test_an_engine_that_ignores_the_schema_is_an_error():
    async def agent(episode):
        await episode.sample(episode.open([{"role": "user", "content": "Go."}]), schema=SCHEMA)

    (episode,) = sdk.rollout(None, GrammarEngine("x", '{"word": 3}').policy(thinking=False), [{}], agent=agent)
    assert "did not enforce a schema, since at $.word" in episode.error
    with pytest.raises(sdk.Unsupported, match="No grammars"):
        sdk.rollout(None, GrammarEngine("x", has_grammars=False).policy(), [{}], agent=agent)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [({"type": "dict"}, "not a valid JSON Schema"), ({"$ref": "http://127.0.0.1:1/a"}, "outside"), ([], "a dict")],
)
async def test_a_wrong_schema_is_refused_before_any_request(schema, cause):
    engine = GrammarEngine("x")
    with pytest.raises(sdk.UsageError, match=cause):
        await engine.policy().chat([{"role": "user", "content": "Go."}], schema=schema)
    assert not engine.log


def test_a_strict_call_that_obeys_takes_one_request_and_is_trained_whole():
    engine = GrammarEngine(text := call_text("guess", word="a"))
    episode, _ = play(engine, [STRICT], policy={"thinking": False})
    assert (trained_text(episode), episode.turns[0].kept) == ([text + "<SPECIAL_12>"], None)


def test_only_the_broken_call_of_a_strict_tool_is_sampled_again():
    calls = [{"name": "guess", "arguments": {"word": "a"}}, {"name": "guess", "arguments": {"wrod": "b"}}]
    engine = GrammarEngine(f"Hm.\n</think>\n\nLet me. <TOOLCALL>{json.dumps(calls)}</TOOLCALL>", '{"word": "c"}')
    episode, reply = play(engine, [STRICT], policy={"thinking": True})

    assert ([call.arguments for call in reply.calls], reply.errors) == ([{"word": "a"}, {"word": "c"}], [])
    assert (reply.reasoning, reply.content) == ("Hm.", "Let me.")
    assert ('{"word": "a"}' in trained_text(episode)[0], trained_text(episode)[1]) == (True, '{"word": "c"}')
    assert "wrod" not in hazard_tokenizer().decode(episode.segments[0].token_ids)


def test_where_nothing_can_constrain_it_a_broken_strict_call_is_malformed():
    engine = GrammarEngine(call_text("guess", wrod="a"), has_grammars=False)
    episode, reply = play(engine, [STRICT], policy={"thinking": False})
    assert (reply.calls, episode.turns[0].malformed_calls) == ([], 1)
    assert "'word' is a required property" in reply.errors[0]


@pytest.mark.parametrize("through_endpoint", [False, True])
def test_an_environment_judges_the_calls_of_its_own_tools_even_if_they_are_strict(through_endpoint):
    async def agent(episode):
        opening = await episode.env.start()
        if through_endpoint:
            async with episode.endpoint() as api, httpx.AsyncClient(headers={"x-api-key": api.key}) as client:
                body = {"model": "policy", "messages": opening.messages, "tools": [STRICT]}
                answer = await client.post(f"{api.openai_url}/chat/completions", json=body)
                replies.append(Reply.from_message(answer.json()["choices"][0]["message"]))
        else:
            replies.append((await episode.sample(episode.open(opening.messages, [STRICT]))).reply)
        await episode.env.step(replies[0])

    task = {"request": "Go.", "tools": [STRICT], "expected_calls": [{"name": "guess", "arguments": {"word": "c"}}]}
    engine, replies = GrammarEngine([ToolCall("guess", {"wrod": "c"})], '{"word": "c"}'), []
    (episode,) = sdk.rollout("function_calling", engine.policy(thinking=False), [task], agent=agent)
    assert (episode.reward < 1, replies[0].calls[0].arguments) == (True, {"wrod": "c"})


@pytest.mark.parametrize(
    ("family", "said"),
    [
        ("qwen3", 'See {"a": 1}.\n<tool_call>\n{"name":"guess","arguments":ARGUMENTS}\n</tool_call>'),
        ("gptoss", " to=functions.guess<|channel|>commentary json<|message|>ARGUMENTS"),
        ("mistral_medium_3_5", "[TOOL_CALLS]guess[ARGS]ARGUMENTS"),
        ("llama3_1", '{"name": "guess", "parameters": ARGUMENTS}'),
    ],
)
async def test_a_mended_call_keeps_the_models_own_words_around_its_arguments(family, said):
    tokenizer = tokenizer_for(family)
    engine = GrammarEngine(said.replace("ARGUMENTS", '{"wrod": {"a": 1}}'), '{"word": "c"}')
    engine.tokenizer = tokenizer

    async def agent(episode):
        turn = await episode.sample(episode.open([{"role": "user", "content": "Go."}], [STRICT]))
        return float([call.arguments for call in turn.reply.calls] == [{"word": "c"}])

    (episode,) = await sdk.arollout(None, engine.policy(), [{}], agent=agent)
    assert episode.reward == 1, episode.error
    assert tokenizer.decode(episode.segments[0].token_ids).endswith(said.replace("ARGUMENTS", '{"word": "c"}'))
    testing.assert_exact([episode], engine.log, all_trained=False)


async def test_a_forced_call_that_cannot_be_read_is_sampled_under_its_schema():
    completer = completer_of(GrammarEngine("no JSON at all", '{"word": "c"}').policy(thinking=False))
    query = replace(Query.of(None, [{"role": "user", "content": "Go."}], [STRICT]), forced_call="guess")
    async with completer.running(sdk.RunSettings()) as settings:
        reply = (await completer.complete(query, settings, 0, "session")).reply
    assert ([call.arguments for call in reply.calls], reply.errors) == ([{"word": "c"}], [])


def test_text_that_only_mentions_a_call_is_no_answer():
    _, reply = play(GrammarEngine("I will not use <TOOLCALL> here."), [STRICT], SCHEMA, {"thinking": False})
    assert reply.content == ANSWER


def test_a_pattern_may_use_unicode_classes():
    schema = {"type": "string", "pattern": r"^\p{L}+$"}
    assert play(GrammarEngine("x", '"é"'), schema=schema, policy={"thinking": False})[1].content == '"é"'
