"""Generated calls, written by each family's real chat template, are read back as they were."""

import json

import pytest
from hypothesis import given, settings

from tests.parsers.invariants import TOOLS
from tests.parsers.round_trip import calls_for, render_turn
from tests.support.tokenizers import package_folder
from tokengym.environments.core.messages import Reply, ToolCall
from tokengym.sdk.parsers import parse_reply

TEMPLATES = package_folder("trl") / "chat_templates"
FAMILIES = {
    "hermes": ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_vl"],
    "qwen_xml": ["qwen3_coder", "qwen3_coder_v2", "qwen3_5_think", "qwen3_6", "nemotron_3_nano", "nemotron_3_ultra"],
    "llama3_json": ["llama3_1", "llama3_2"],
    "mistral": ["mistral_medium_3_5", "mistral_large_4"],
    "glm": ["glm4moe", "glm4_7", "glm5", "laguna"],
    "deepseek_v3": ["deepseekv3", "deepseek_r1_distill"],
    "deepseek_v31": ["deepseekv3_v5"],
    "deepseek_dsml": ["deepseekv4_1_flash"],
    "harmony": ["gptoss"],
    "gemma4": ["gemma4", "gemma4_v10"],
    "lfm2": ["lfm2_2_5_v4"],
    "olmo3": ["olmo3_instruct"],
    "atem": ["muse_glimmer", "muse_spark"],
    "inkling": ["inkling"],
}
MOST_CALLS = {"llama3_1": 1, "llama3_2": 1, "gptoss": 1, "deepseek_r1_distill": 2}  # All that they write in one turn.


@pytest.mark.parametrize(("name", "template"), [(name, one) for name, all_ in FAMILIES.items() for one in all_])
def test_calls_survive_the_template(name, template):
    source = (TEMPLATES / f"{template}.jinja").read_text()

    @settings(max_examples=20)
    @given(calls_for(name, most=MOST_CALLS.get(template, 3)))
    def check(calls):
        reply = parse_reply(render_turn(source, calls, as_strings=name.startswith("deepseek_v3")), name, TOOLS)
        assert (reply.calls, reply.errors) == (calls, [])

    check()


def test_calls_survive_mistrals_own_encoder():
    from mistral_common.protocol.instruct.messages import AssistantMessage
    from mistral_common.protocol.instruct.tool_calls import FunctionCall
    from mistral_common.protocol.instruct.tool_calls import ToolCall as MistralCall
    from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    encoder = MistralTokenizer.v3(is_tekken=True).instruct_tokenizer

    @settings(max_examples=20)
    @given(calls_for("mistral", most=3))
    def check(calls):
        calls = [ToolCall(call.name, call.arguments, f"abcdefgh{index}") for index, call in enumerate(calls)]
        tool_calls = [
            MistralCall(id=call.id, function=FunctionCall(name=call.name, arguments=json.dumps(call.arguments)))
            for call in calls
        ]
        ids = encoder.encode_assistant_message(AssistantMessage(tool_calls=tool_calls), False, False)
        assert parse_reply(encoder.decode(ids[:-1], SpecialTokenPolicy.KEEP), "mistral") == Reply(calls=calls)

    check()
