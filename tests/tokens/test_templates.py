import pytest

from tests.tokens.conversations import assert_in_docs, table_row
from tests.tokens.families import tokenizer_for

# One of each kind. `make test-stack` runs every template that trl ships.
TEMPLATES = [
    *("qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_coder", "qwen3_5_think", "qwen3_8"),
    *("llama3_1", "llama3_2", "glm4moe", "glm4_7", "glm5_3", "deepseekv3", "deepseekv3_v5", "deepseek_r1_distill"),
    *("deepseekv4_1_flash", "nemotron_3_nano", "gptoss", "mistral_medium_3_5", "gemma4", "lfm2_2_5", "olmo3_instruct"),
    *("laguna", "inkling", "muse_glimmer", "smollm2", "gemma3", "phi3", "cohere2", "mistral_v3"),
    *("hazards", "moving_tools", "numbered_results", "calls_as_text"),
]


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_history_mode_is_exact_as_the_docs_say(name):
    assert_in_docs(table_row(name, tokenizer_for(name)))


@pytest.mark.parametrize(
    ("name", "kind"),
    [("moving_tools", "first"), ("hazards", "first"), ("mistral", "always"), ("qwen3", "legacy"), ("phi3", "legacy")],
)
def test_sentencepiece_adds_its_prefix_space_only_where_the_tokenizer_would(name, kind):
    assert "| exact |" in table_row(name, tokenizer_for(name, kind), seeds=[1])


@pytest.mark.parametrize("name", ["hazards", "qwen3", "glm4moe", "gemma4", "deepseekv3_v5"])
@pytest.mark.parametrize("thinking", [True, False])
def test_the_modes_are_exact_with_thinking_set(name, thinking):
    assert "| exact |" in table_row(name, tokenizer_for(name), seeds=[0], thinking=thinking)
