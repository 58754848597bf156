"""The real Dynamo frontend, with workers of ours."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.alone import alone
from tests.support.chat_env import Chat
from tests.support.dynamo import MANIFEST, dynamo_python, dynamo_server, dynamo_with_vllm
from tests.support.models import save_tiny_model, tiny_model
from tests.support.processes import ROOT, on_loopback_alone
from tests.support.programs import SMALL_MODEL
from tests.support.replaying import COLOUR, USUAL, asking_for, assert_replayed, assert_scored, branching
from tests.support.routers import router_config
from tests.support.scripted_engine import ScriptedEngine, assert_exact, wordle_script
from tests.support.scripted_fleet import DynamoBackend
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk
from tokengym.sdk.engines.dynamo import DynamoEngine
from tokengym.sdk.engines.local import LocalEngine
from tokengym.sdk.engines.local.model import load

CHUMP = [{"custom_target": "chump"}]


def scripted_policy(url, **options):
    return sdk.Policy.dynamo(url, tokenizer=hazard_tokenizer(), thinking=False, **options)


def scripted():
    return ScriptedEngine(hazard_tokenizer(), wordle_script())


@pytest.fixture(scope="module")
def shared():
    with dynamo_server(hazard_tokenizer(), scripted(), context_length=1200) as dynamo:
        yield dynamo


@pytest.fixture
def dynamo(shared):
    shared.backends[0].engine, shared.backends[0].tamper = scripted(), None
    return shared


def test_the_real_models_logprobs_are_exact():
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    model = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype="float32")
    with dynamo_server(tokenizer, LocalEngine(model), model=SMALL_MODEL) as dynamo:
        policy = sdk.Policy.dynamo(dynamo.url, max_tokens=8)
        batch = sdk.rollout(Chat, policy, tasks=1, group_size=3, seed=0, on_length="continue")
    assert [(len(episode.turns), len(episode.segments)) for episode in batch] == [(3, 1)] * 3
    print(checked := sdk.verify(batch, model))
    assert checked.ok


@pytest.mark.usefixtures("downloads")
@alone
def test_dynamos_own_worker_gives_kept_sets_obeys_a_schema_and_teaches(tmp_path):
    folder = save_tiny_model(tmp_path, hazard_tokenizer(), head_dim=32, hidden_size=64)
    model = AutoModelForCausalLM.from_pretrained(folder)
    with dynamo_with_vllm(folder, "--enable-rl") as dynamo:
        policy = sdk.Policy.dynamo(dynamo.url, retries=1, thinking=False, **USUAL)
        taught = sdk.rollout(None, scripted().policy(), [{}], agent=branching, teacher=policy, teacher_top_k=3)
        truncated = sdk.rollout(Chat, policy, 2, max_tokens=8, on_length="continue")
        constrained = sdk.rollout(None, policy, [{}] * 4, agent=asking_for(COLOUR), max_tokens=40)
    assert_scored(taught, model, 3)
    assert_replayed(truncated, model)
    assert_replayed(constrained, model)
    assert "stop" in [episode.turns[0].finish_reason for episode in constrained]  # the policy has checked those replies


def test_discovery_pause_update_and_resume_reach_every_worker(tmp_path):
    tokenizer = hazard_tokenizer()
    folder = save_tiny_model(tmp_path, tokenizer, seed=1)

    def backend():
        model = tiny_model(tokenizer)
        return DynamoBackend(
            LocalEngine(model),
            load=lambda path: model.load_state_dict(load(path, "cpu").state_dict()),
        )

    with dynamo_server(tokenizer, backend(), backend()) as dynamo:
        policy = scripted_policy(dynamo.url, discovery_url=dynamo.discovery_url, max_tokens=6)
        before = sdk.rollout(Chat, policy, tasks=4, seed=0, on_length="continue")
        policy.update_weights(folder, version="step-1")
        for worker in dynamo.backends:
            worker.requests.clear()
        after = sdk.rollout(Chat, policy, tasks=4, seed=0, on_length="continue")
    for worker in dynamo.backends:
        assert worker.controls.calls == ["pause", "load", "flush", "version", "resume"] and worker.requests
    old = tiny_model(tokenizer)
    assert sdk.verify(before, old).ok and sdk.verify(after, folder).ok and not sdk.verify(after, old).ok
    assert {span.weight_version for episode in after for turn in episode.turns for span in turn.spans} == {"step-1"}


def test_a_failure_inside_a_200_reply_is_read(dynamo):
    controls = dynamo.backends[0].controls
    policy = scripted_policy(dynamo.url, discovery_url=dynamo.discovery_url)
    controls.faults["load"] = {"status": "error", "message": "no such file"}
    with pytest.raises(sdk.EngineError, match=r"(?s)no such file.*stay paused"):
        policy.update_weights("/weights/missing", check=False)
    controls.faults.clear()
    with policy.paused():
        pass
    assert not controls.paused


def test_a_cancelled_generation_arrives_as_stop_and_is_sampled_again(dynamo):
    def cancel_once(chunk):
        data, backend.tamper = chunk["engine_data"], None
        chunk.update(token_ids=chunk["token_ids"][:3], log_probs=chunk["log_probs"][:3], finish_reason="cancelled")
        data.update(completion_token_ids=chunk["token_ids"], completion_logprobs=chunk["log_probs"])

    (backend,) = dynamo.backends
    backend.tamper = cancel_once
    assert "cancelled generation" in sdk.rollout("wordle", scripted_policy(dynamo.url, retries=0))[0].error
    backend.engine, backend.tamper = scripted(), cancel_once
    assert_exact(sdk.rollout("wordle", scripted_policy(dynamo.url), tasks=CHUMP), backend.engine.log[1:])


async def test_overflow_is_told_from_other_refusals(dynamo):
    engine = DynamoEngine(dynamo.url)
    async with engine.running():
        with pytest.raises(sdk.ContextOverflow):
            await engine.generate(sdk.Request(prompt_ids=[5] * 1200, max_tokens=9))
        clamped = await engine.generate(sdk.Request(prompt_ids=[5] * 1197, max_tokens=9))
    assert (len(clamped.token_ids), clamped.finish_reason) == (3, "length")


def test_the_wrong_policy_or_no_workers_is_named(dynamo):
    wrong = sdk.Policy.vllm(dynamo.url, tokenizer=hazard_tokenizer())
    assert "use Policy.dynamo" in sdk.rollout("wordle", wrong)[0].error
    with dynamo_server(hazard_tokenizer()) as empty, pytest.raises(sdk.EngineUnavailable, match="workers are up"):
        sdk.rollout("wordle", scripted_policy(empty.url))


def test_smg_before_dynamo_is_exact(dynamo):
    with sdk.run_router(router_config("smg", [dynamo.url])) as url:
        batch = sdk.rollout("wordle", scripted_policy(url), tasks=CHUMP, max_steps=1, group_size=4)
    assert_exact(batch, dynamo.backends[0].engine.log[1:])


def test_vllm_router_before_dynamo_is_refused_until_the_frontend_ignores_its_fields(dynamo):
    with (
        sdk.run_router(router_config("vllm_router", [dynamo.url])) as url,
        pytest.raises(sdk.UsageError, match="DYN_IGNORE_OPENAI_FE_UNSUPPORTED_FIELDS=1"),
    ):
        sdk.rollout("wordle", scripted_policy(url))
    engine = scripted()
    with (
        dynamo_server(hazard_tokenizer(), engine, env={"DYN_IGNORE_OPENAI_FE_UNSUPPORTED_FIELDS": "1"}) as lenient,
        sdk.run_router(router_config("vllm_router", [lenient.url])) as url,
    ):
        assert_exact(sdk.rollout("wordle", scripted_policy(url), tasks=CHUMP, group_size=4), engine.log[1:])


def test_the_manifests_frontend_keeps_each_episode_on_one_worker():
    # Affinity opens listeners on every interface, so it runs in a network that has only loopback.
    command = on_loopback_alone(sys.executable, "-m", "tests.support.dynamo_affinity")
    done = subprocess.run(command, cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    first, second = json.loads(done.stdout)
    assert first and second and first + second == [6] * 20


def test_the_manifest_has_only_fields_that_dynamos_own_template_and_kubernetes_know():
    deployment, service = yaml.safe_load_all(MANIFEST.read_text())
    components = deployment["spec"]["components"]
    typed = [*((part["podTemplate"], "V1PodTemplateSpec") for part in components), (service, "V1Service")]
    check = """
import importlib.resources, json, sys, types, kubernetes, yaml
api = kubernetes.client.ApiClient()
read = [api.deserialize(types.SimpleNamespace(data=json.dumps(value)), kind) for value, kind in json.load(sys.stdin)]
template = importlib.resources.files("dynamo.profiler") / "templates/dgd/vllm/agg.yaml"
print(json.dumps([api.sanitize_for_serialization(read), yaml.safe_load(template.read_text())]))
"""
    output = subprocess.check_output([dynamo_python(), "-I", "-c", check], input=json.dumps(typed).encode())
    known, template = json.loads(output)
    assert known == [value for value, _ in typed]  # reading drops an unknown field, and converts a wrong type
    assert (deployment["apiVersion"], deployment["kind"]) == (template["apiVersion"], template["kind"])
    assert deployment["spec"].keys() == template["spec"].keys()
    for ours, theirs in zip(components, template["spec"]["components"], strict=True):
        assert (ours.keys(), ours["type"]) == (theirs.keys(), theirs["type"])
    assert "--enable-rl" in components[1]["podTemplate"]["spec"]["containers"][0]["args"]
    assert service["spec"]["selector"] == components[0]["podTemplate"]["metadata"]["labels"]


def test_the_manifest_validates_against_the_operators_crd():
    if not (checkout := os.environ.get("TOKENGYM_TEST_DYNAMO")):
        pytest.skip("The CRD is in no package: set TOKENGYM_TEST_DYNAMO to a checkout of Dynamo.")

    def closed(schema):
        """Kubernetes drops a field that the schema does not name."""
        if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
            schema["additionalProperties"] = False
        for part in *schema.get("properties", {}).values(), *filter(None, [schema.get("items")]):
            closed(part)
        return schema

    file = Path(checkout, "deploy/operator/config/crd/bases/nvidia.com_dynamographdeployments.yaml")
    crd, (deployment, _) = yaml.safe_load(file.read_text())["spec"], yaml.safe_load_all(MANIFEST.read_text())
    (version,) = (v for v in crd["versions"] if f"{crd['group']}/{v['name']}" == deployment["apiVersion"])
    validator = jsonschema.Draft4Validator(closed(version["schema"]["openAPIV3Schema"]))
    validator.validate(deployment)
    assert deployment["kind"] == crd["names"]["kind"]
    deployment["spec"]["components"][0]["replica"] = 1
    assert not validator.is_valid(deployment)
