"""Real vLLM loads the plugin. A grammar with one choice makes the small model write each reply."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.parsers.invariants import TOOLS
from tests.support.processes import ROOT
from tests.support.programs import SMALL_MODEL, vllm_server
from tests.support.tokenizers import package_folder
from tokengym.sdk.parsers import parse_reply

F = '<TOOLCALL>[{"name": "f", "arguments": {"n": 1}}]</TOOLCALL>'
G = '<TOOLCALL>{"name": "get_weather"}</TOOLCALL>'
REPLIES = {
    "one call": (f"ok {F}", 1, "ok "),
    "two blocks and text after": (f"{F} and {G} done <", 2, " and  done <"),
    "a draft in reasoning": (f"Try {G}</think>{F}", 1, f"Try {G}</think>"),
    "a tag in a string": ('<TOOLCALL>[{"name": "f", "arguments": {"s": "</TOOLCALL></think>"}}]</TOOLCALL>', 1, ""),
    "open reasoning": (f"<think>Hm {G}", 1, "<think>Hm "),
    "malformed": ('<TOOLCALL>[{"name": "f"', 0, '<TOOLCALL>[{"name": "f"'),
    "no call": ("1 < 2", 0, "1 < 2"),
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """vLLM's environment gets the package as `pip install` would lay it out, from links."""
    site = tmp_path_factory.mktemp("site")
    (site / "tokengym").mkdir()
    for source in [*(ROOT / "tokengym").iterdir(), ROOT / "sdk", ROOT / "environments"]:
        (site / "tokengym" / source.name).symlink_to(source)
    for dependency in ("fastokens", "gymnasium", "farama_notifications"):  # vLLM brings the others.
        (site / dependency).symlink_to(package_folder(dependency))
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "nemotron_json"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        with vllm_server(*flags, "--tool-parser-plugin", "tokengym.sdk.vllm_plugin") as url:
            yield openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=600)


def ask(client, text, **options):
    return client.chat.completions.create(
        model=SMALL_MODEL,
        messages=[{"role": "user", "content": "Go."}],
        tools=TOOLS,
        extra_body={"structured_outputs": {"choice": [text]}},
        **{"max_tokens": 200, "temperature": 0} | options,
    )


def whole(client, text, **options):
    choice = ask(client, text, **options).choices[0]
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]
    return choice.message.content or "", calls, choice.finish_reason


def streamed(client, text, **options):
    choices = [chunk.choices[0] for chunk in ask(client, text, stream=True, **options)]
    parts = [part for choice in choices for part in choice.delta.tool_calls or ()]
    assert [part.index for part in parts] == list(range(len({part.id for part in parts})))
    calls = [(part.function.name, json.loads(part.function.arguments)) for part in parts]
    return "".join(choice.delta.content or "" for choice in choices), calls, choices[-1].finish_reason


@pytest.fixture(scope="module")
def answers(client):
    """Each case's whole and streamed answer. They are asked together, since a CPU decodes a batch as fast as one."""
    cases = {case: (text, {}) for case, (text, _, _) in REPLIES.items()}
    cases |= {"cut off": (F, {"max_tokens": 12}), "no tools": (G, {"tool_choice": "none"})}
    with ThreadPoolExecutor(2 * len(cases)) as pool:
        asked = {
            case: [pool.submit(way, client, text, **options) for way in (whole, streamed)]
            for case, (text, options) in cases.items()
        }
    return {case: [future.result() for future in pair] for case, pair in asked.items()}


@pytest.mark.parametrize("case", REPLIES)
def test_the_same_calls_streamed_and_not(answers, case):
    text, count, content = REPLIES[case]
    calls = [(call.name, call.arguments) for call in parse_reply(text, "nemotron_json").calls]
    assert len(calls) == count
    assert answers[case] == [(content, calls, "tool_calls" if calls else "stop")] * 2


def test_held_text_is_sent_when_the_token_limit_ends_the_stream(answers):
    for content, calls, finish_reason in answers["cut off"]:
        assert content.startswith("<TOOL") and F.startswith(content)
        assert (calls, finish_reason) == ([], "length")


def test_tool_choice_none_leaves_the_text_alone(answers):
    assert answers["no tools"] == [(G, [], "stop")] * 2
