import json

from tests.support.processes import tokengym
from tests.support.programs import vllm_server
from tests.support.tokenizers import hazard_tokenizer


def doctor(*arguments):
    done = tokengym("doctor", *arguments, timeout=900)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def test_a_stock_vllm_has_no_faults(vllm_url):
    code, output = doctor("--url", vllm_url)
    assert code == 0, output
    for topic in ("IDs and logprobs", "tokenizer", "logprob mode raw", "prefix cache", "sampling defaults"):
        assert f"ok {topic}" in output


def test_each_fault_of_a_real_server_is_found(tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 3, "top_p": 0.9}))
    hazard_tokenizer().save_pretrained(tmp_path / "other")
    with vllm_server("--generation-config", tmp_path, "--no-enable-prefix-caching", "--max-model-len", 256) as url:
        code, output = doctor("--url", url, "--tokenizer", tmp_path / "other")
    assert code == 1, output
    for topic in ("tokenizer", "prefix cache", "sampling defaults"):
        assert f"fault {topic}" in output
