import random

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.support.processes import free_port, tokengym
from tests.support.scripted_engine import ScriptedEngine, VllmWire, serving
from tests.support.tiny_vlms import save_tiny_processor
from tests.support.tokenizers import hazard_tokenizer
from tests.support.vllm_rules import TableEngine
from tests.tokens.families import SOURCES
from tokengym.cli.main import app
from tokengym.sdk.templates.tokenizer.processor import ImageExpander, load_processor


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer")
    hazard_tokenizer().save_pretrained(path)
    return path


def doctor(*arguments):
    result = CliRunner().invoke(app, ["doctor", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split())


def test_it_reports_the_format_the_reasoning_the_modes_and_the_seam(folder):
    code, output = doctor("--tokenizer", folder)
    assert code == 0
    for expected in (
        "tool format nemotron_json, detected",
        "reasoning stripped after a tool result, stripped after a user message",
        "history append exact; 5 turns make one segment",
        "history template exact; 5 turns make 5 segments",
        "history strict refuses",
        r"'<SPECIAL_12>', then '\n<SPECIAL_11>User\n<TOOL_RESPONSE>[RESULT]",
        "No faults.",
    ):
        assert expected in output


def test_a_template_alone_will_do():
    done = tokengym("doctor", "--chat-template", SOURCES["qwen3"])
    assert done.returncode == 0, done.stderr
    assert "hermes" in done.stdout
    assert "kept after a tool result, stripped after a user message" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["--history", "strict"], 'Set `history` to "append"'),
        (["--tool-format", "hermes"], "Leave out --tool-format"),
        (["--chat-template", SOURCES["qwen2_5"]], "Use the tokenizer that the template was written for"),
        (["--no-thinking", "--thinking-budget", "9"], "Leave it unset"),
    ],
)
def test_a_fault_exits_1_and_says_how_to_fix_it(folder, arguments, fix):
    code, output = doctor("--tokenizer", folder, *arguments)
    assert (code, output.endswith("1 fault.")) == (1, True)
    assert fix in output


def test_a_template_with_no_seam_passes_in_template_mode(folder):
    code, output = doctor("--tokenizer", folder, "--chat-template", SOURCES["qwen2"], "--history", "template")
    assert (code, "history append refuses" in output, "history template exact" in output) == (0, True, True)


def test_nothing_to_check_is_a_wrong_call():
    done = tokengym("doctor")
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)


def examine(folder, *, tamper=None, cached=64, top_k=0, seeded=True):
    """Run against a server that fills in `top_k` where a request has none."""

    def script(_, request):
        sent = (body.get("sampling_params", body) for _, body in reversed(wire.requests))
        top = next(values for values in sent if values["seed"] == request.seed).get("top_k", top_k)
        rng = random.Random(request.seed if seeded else None)
        return [rng.randrange(260, 260 + (top or 200)) for _ in range(request.max_tokens)]

    def reply(body):
        body["usage"]["prompt_tokens_details"] = None if cached is None else {"cached_tokens": cached}
        return tamper(body) if tamper else None

    wire = VllmWire(ScriptedEngine(hazard_tokenizer(), script, max_context=1000), root=str(folder), tamper=reply)
    with serving(wire.app) as url:
        return doctor("--url", url)


def test_a_sound_server_passes(folder):
    code, output = examine(folder)
    assert code == 0
    for topic in ("IDs and logprobs", "tokenizer", "prefix cache", "sampling defaults"):
        assert f"ok {topic}" in output


def change(**fields):
    return lambda body: body["choices"][0].update(fields)


def cap_length(body):
    choice = body["choices"][0]
    choice.update(token_ids=choice["token_ids"][:5], finish_reason="length", weight_versions=None, text="")
    del choice["logprobs"]["token_logprobs"][5:], body["usage"]["completion_tokens"]


@pytest.mark.parametrize(
    ("server", "code", "finding", "fix"),
    [
        ({"tamper": change(token_ids=None)}, 1, "fault IDs and logprobs", "return_token_ids"),
        ({"tamper": change(logprobs=None)}, 1, "fault IDs and logprobs", "no logprobs"),
        ({"tamper": change(text="other words")}, 1, "fault tokenizer", "--tokenizer"),
        ({"cached": 0}, 1, "fault prefix cache", "--enable-prefix-caching"),
        ({"cached": None}, 0, "warning prefix cache", "--enable-prompt-tokens-details"),
        ({"top_k": 3}, 1, "fault sampling defaults", "--generation-config vllm"),
        ({"tamper": cap_length}, 1, "fault sampling defaults", "stops after 5 tokens"),
        ({"seeded": False}, 0, "warning sampling defaults", "a seed does not repeat"),
    ],
)
def test_each_fault_of_a_server_is_found(folder, server, code, finding, fix):
    exit_code, output = examine(folder, **server)
    assert exit_code == code
    assert fix in output.partition(finding)[2]


def test_a_server_that_is_down_is_a_fault():
    code, output = doctor("--url", f"http://127.0.0.1:{free_port()}")
    assert (code, "fault server No reply" in output) == (1, True)


def test_it_says_which_features_a_server_has(folder):
    table = np.random.default_rng(0).normal(0, 2, (7, len(hazard_tokenizer())))
    for flags, kept in (
        ({"masks": True}, "under top_p"),
        ({}, "under top_k=20"),
        ({"max_logprobs": 5}, "--max-logprobs"),
    ):
        wire = VllmWire(TableEngine(table, hazard_tokenizer(), range(300, 320)), root=str(folder), **flags)
        with serving(wire.app) as url:
            _, output = doctor("--url", url)
        assert kept in output.partition("kept sets")[2] and "ok scoring" in output and "fault IDs" not in output
        assert "warning schemas A schema that allows only 'doctor'" in output and "images" not in output
        assert ("--return-sampling-mask" in output.partition("sampling defaults")[2]) == ("masks" in flags)


@pytest.mark.parametrize(
    ("options", "flags", "finding"),
    [
        ("{}", {}, "ok server images"),
        ('{"do_image_splitting": true}', {}, "fault server images"),
        ("{}", {"scale_out": False}, "warning server images"),
    ],
)
def test_it_compares_a_servers_images_with_the_processors(tmp_path, options, flags, finding):
    save_tiny_processor(tmp_path, "idefics3")
    engine = ScriptedEngine(load_processor(tmp_path).tokenizer, ["Hello."])
    with serving(VllmWire(engine, root=str(tmp_path), images=ImageExpander(tmp_path), **flags).app) as url:
        _, output = doctor("--url", url, "--processor-options", options)
    assert "ok images shown from a user and from a tool" in output and finding in output
