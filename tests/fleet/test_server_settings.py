"""Servers with several names for one model, or with data-parallel replicas."""

import pytest
from aiohttp import web
from typer.testing import CliRunner

from tests.support.scripted_engine import ScriptedEngine, VllmWire, serving
from tests.support.scripted_fleet import PausableVllm, adapter_folder
from tests.support.sglang_wire import SglangWire
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk
from tokengym.cli.main import app
from tokengym.sdk.engines.base import NoAdapters


class Listing(VllmWire):
    def __init__(self, **roots):
        super().__init__(engine())
        self.roots = roots

    async def _models(self, _):
        cards = [{"id": name, "owned_by": "vllm", "root": root} for name, root in self.roots.items()]
        return web.json_response({"data": cards})


def engine():
    return ScriptedEngine(hazard_tokenizer(), lambda *_: "Hi.")


def answering(text, status=200):
    async def answer(_):
        return web.Response(text=text, status=status)

    return answer


@pytest.fixture(scope="module")
def doctor(tmp_path_factory):
    hazard_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))

    def run(url, *flags):
        result = CliRunner().invoke(app, ["doctor", "--url", url, "--tokenizer", str(folder), *flags])
        return " ".join(result.output.split())

    return run


def test_two_names_for_one_model_need_no_choice(doctor):
    with serving(Listing(a="/model", b="/model").app) as url:
        (episode,) = sdk.rollout("wordle", sdk.Policy.vllm(url, tokenizer=hazard_tokenizer()))
        assert "ok model names a, b are one model" in doctor(url)
    assert (episode.run.model, episode.error) == ("a", None)


@pytest.mark.parametrize("roots", [{"a": "/one", "b": "/other"}, {"a": None, "b": None}])
def test_two_models_still_do(roots):
    with serving(Listing(**roots).app) as url, pytest.raises(sdk.UsageError, match="several models"):
        sdk.rollout("wordle", sdk.Policy.vllm(url, tokenizer=hazard_tokenizer()))


@pytest.mark.parametrize(
    ("kind", "replicas", "warns"), [(VllmWire, 2, True), (VllmWire, 1, False), (PausableVllm, 2, False)]
)
def test_vllm_replicas_that_load_no_adapters_are_told_the_flag(kind, replicas, warns, doctor):
    lines = [f'vllm:num_requests_running{{engine="{n}",model_name="scripted"}} 0.0\n' for n in range(replicas)]
    (wire := kind(engine())).app.router.add_get("/metrics", answering("".join(lines)))
    with serving(wire.app) as url:
        output = doctor(url)
    assert "ok IDs and logprobs" in output
    assert ("--api-server-count 1" in output.partition("warning adapters")[2]) == warns


def test_loading_an_adapter_names_that_flag_too(tmp_path):
    with serving(VllmWire(engine()).app) as url, pytest.raises(NoAdapters, match="--api-server-count 1"):
        sdk.Policy.vllm(url).load_adapter(adapter_folder(tmp_path))


def test_sglang_replicas_load_no_adapters_and_say_so(doctor, tmp_path):
    refusal = '{"success": false, "error_message": "data-parallel replicas are not supported for dynamic lora loading"}'
    wire = SglangWire(engine())
    wire.app.router.add_get("/server_info", answering('{"model_path": "/model", "dp_size": 2}'))
    wire.app.router.add_post("/load_lora_adapter", answering(refusal, 400))
    with serving(wire.app) as url:
        assert "--dp-size 1" in doctor(url, "--engine", "sglang").partition("warning adapters")[2]
        with pytest.raises(NoAdapters, match="--dp-size 1"):
            sdk.Policy.sglang(url).load_adapter(adapter_folder(tmp_path))
