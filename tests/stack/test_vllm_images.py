"""Images on the real vLLM. Run with -s to see the gaps."""

import json

import httpx
import pytest

from tests.support.processes import ROOT
from tests.support.programs import vllm_server
from tests.support.replaying import TOLERANCE, assert_sees, looking
from tests.support.routers import router_config
from tests.support.tiny_vlms import ARCHITECTURES, save_tiny_vlm
from tokengym import sdk
from tokengym.sdk.engines.local.model import load
from tokengym.sdk.engines.vllm import VllmEngine

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}
FLAGS = "--skip-mm-profiling", "--limit-mm-per-prompt", '{"image": 4, "video": 0}'


def play(policy, **options):
    return sdk.rollout(None, policy, [{}], agent=looking, max_tokens=8, seed=0, **options)


def test_smolvlm_is_exact_after_saving_and_loading_and_not_with_other_pixels(tmp_path):
    with vllm_server(*FLAGS, "--mm-processor-kwargs", json.dumps(ONE_TILE), model=SMOLVLM) as url:
        play(sdk.Policy.vllm(url, processor_options=ONE_TILE, retries=0), out=tmp_path / "run.jsonl")
        assert (
            "--mm-processor-kwargs"
            in play(sdk.Policy.vllm(url, processor_options={"size": {"longest_edge": 600}}))[0].error
        )
    assert_sees(sdk.load(tmp_path / "run.jsonl"), load(SMOLVLM, "cpu", "float32"))


@pytest.fixture(scope="module", params=ARCHITECTURES)
def folders(request, tmp_path_factory):
    """The served model, and another like it."""
    return [save_tiny_vlm(tmp_path_factory.mktemp(request.param), request.param, seed) for seed in (0, 1)]


@pytest.fixture(scope="module")
def server(folders):
    env = {"PYTHONPATH": str(ROOT / "tests" / "support" / "vllm_qwen")} if "qwen" in folders[0] else None
    with vllm_server(*FLAGS, model=folders[0], env=env) as url:
        yield url


@pytest.fixture
def policy(server, folders):
    (policy := sdk.Policy.vllm(server, retries=0)).update_weights(folders[0])
    return policy


def test_a_tiny_model_is_exact_after_saving_and_loading_and_not_with_other_pixels(policy, folders, tmp_path):
    play(policy, group_size=4, out=tmp_path / "run.jsonl")
    assert_sees(sdk.load(tmp_path / "run.jsonl"), folders[0])
    assert_sees(play(policy, temperature=0.7, top_p=0.95, top_k=20), folders[0])


def test_a_turn_sends_only_its_new_image_until_the_server_drops_the_others(server, policy, folders):
    class Watched(VllmEngine):
        async def send(self, method, path, body=None, **options):
            if body and b"content_parts" in body:
                if len(sent) == 2:
                    httpx.post(f"{server}/reset_mm_cache").raise_for_status()
                sent.append(body.count(b"data:image"))
            return await super().send(method, path, body, **options)

    sent = []
    assert_sees(play(sdk.Policy(Watched(server), retries=0)), folders[0])
    assert sent == [1, 1, 1, 3]


def test_an_update_leaves_no_image_as_the_old_weights_encoded_it(policy, folders):
    play(policy)
    policy.update_weights(folders[1])
    assert_sees(play(policy), folders[1])


def test_a_teacher_scores_tokens_that_follow_images(policy):
    (episode,) = play(policy, teacher=policy, teacher_top_k=3)
    (segment,) = episode.segments
    sampled = [logprob for logprob, trained in zip(segment.logprobs, segment.loss_mask, strict=True) if trained]
    assert [score for turn in episode.turns for score in turn.teacher.logprobs] == pytest.approx(sampled, abs=TOLERANCE)


def test_vllm_router_carries_images_and_smg_refuses_them(server, policy, folders):
    with sdk.run_router(router_config("vllm_router", [server])) as url:
        assert_sees(play(sdk.Policy.vllm(url, retries=0)), folders[0])
    with sdk.run_router(router_config("smg", [server])) as url, pytest.raises(sdk.Unsupported, match="vLLM Router"):
        play(sdk.Policy.vllm(url, tokenizer=folders[0]))


def test_a_model_that_only_reads_text_is_refused(vllm_url, folders):
    with pytest.raises(sdk.Unsupported, match="a model that can see"):
        play(sdk.Policy.vllm(vllm_url, tokenizer=folders[0]))
