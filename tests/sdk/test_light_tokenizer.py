"""A process that has not imported torch reads its tokenizer without it, and gets the same tokens."""

import subprocess
import sys

import pytest

from tests.support.processes import ROOT, tokengym
from tests.support.programs import SMALL_MODEL
from tests.support.scripted_engine import ScriptedEngine, VllmWire, assert_exact, serving
from tests.support.tokenizers import hazard_tokenizer
from tests.tokens.test_own_syntax import template, with_response_template
from tokengym import sdk
from tokengym.sdk.templates import ChatFormat
from tokengym.sdk.templates.tokenizer.loading import LightTokenizer, load_light_tokenizer, load_tokenizer


@pytest.fixture
def light(monkeypatch):
    def load(source):
        with monkeypatch.context() as patch:
            patch.delitem(sys.modules, "torch", raising=False)
            return load_light_tokenizer(source)

    return load


def test_a_rollout_imports_neither_torch_nor_transformers():
    code = f"""
import sys
from tokengym import sdk

class Silent(sdk.Engine):
    async def generate(self, request):
        return sdk.Generation([2], [-1.0], "stop")

(episode,) = sdk.rollout("wordle", sdk.Policy(Silent(), tokenizer={SMALL_MODEL!r}), max_steps=1)
print(episode.error, sum(episode.segments[0].loss_mask), {{"torch", "transformers"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "None 1 set()\n"


def test_a_tokenizer_in_a_folder_needs_no_other_http_client(tmp_path):
    hazard_tokenizer().save_pretrained(tmp_path)
    code = """
import sys
from tokengym import sdk

(episode,) = sdk.rollout("wordle", sdk.Policy.vllm(sys.argv[1]), max_steps=1)
print(episode.error, {"httpx", "huggingface_hub", "transformers"} & set(sys.modules))
"""
    wire = VllmWire(ScriptedEngine(hazard_tokenizer(), ["Done."], max_context=4096), root=str(tmp_path))
    with serving(wire.app) as url:
        assert subprocess.check_output([sys.executable, "-c", code, url], cwd=ROOT, text=True) == "None set()\n"


def test_it_serves_workers_the_doctor_and_flatten(light, tmp_path):
    hazard_tokenizer().save_pretrained(tmp_path)
    wire = VllmWire(ScriptedEngine(hazard_tokenizer(), ["Done."], max_context=4096), root=str(tmp_path))
    with serving(wire.app) as url:
        played = tokengym("rollout", "wordle", "--url", url, "--workers", 1, "--out", tmp_path / "a.jsonl")
        assert played.returncode == 0, played.stderr
        assert_exact(batch := sdk.load(tmp_path / "a.jsonl"), wire.engine.log)
        assert "decodes the sampled IDs as the server does" in tokengym("doctor", "--url", url).stdout
    assert list(sdk.flatten(batch, light(tmp_path))) == list(sdk.flatten(batch))


def test_it_has_the_backend_that_the_models_class_makes(light):
    ours, whole = light(SMALL_MODEL), load_tokenizer(SMALL_MODEL)
    assert isinstance(ours, LightTokenizer)
    assert ours.backend_tokenizer.to_str() == whole.backend_tokenizer.to_str()
    for part in "name_or_path", "chat_template", "special_tokens_map", "eos_token":
        assert getattr(ours, part) == getattr(whole, part)
    assert ours.convert_ids_to_tokens(1000) == whole.convert_ids_to_tokens(1000)


def test_it_keeps_the_response_template(light, tmp_path):
    with_response_template(template(""), "<tool_call>", "</tool_call>").save_pretrained(tmp_path)
    assert ChatFormat(light(tmp_path)).tool_format == "hermes"


def test_a_folder_with_no_tokenizer_is_named(light, tmp_path):
    with pytest.raises(sdk.UsageError, match=f"Cannot load a tokenizer from '{tmp_path}'"):
        light(tmp_path)
