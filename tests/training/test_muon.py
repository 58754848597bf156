"""`optimizer: muon`. The tests of supervised training show that it resumes bit for bit."""

import pytest
import torch

from tests.training.toy import TOKENIZER, run, toy_config, weights
from tokengym.errors import UsageError
from tokengym.training.grpo.processes import shard_count

needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="Muon came with torch 2.9.")


@needs_muon
def test_the_layers_matrices_take_an_orthogonal_step_and_the_other_weights_take_adamws(tmp_path):
    run(tmp_path, TOKENIZER, "optimizer=muon", "steps=1", "learning_rate=0.01")
    before, after = weights(tmp_path / "start"), weights(tmp_path / "model")
    for name, weight in after.items():
        step = (weight - before[name]) / 0.01
        if ".layers." in name and step.ndim == 2:
            assert 0.65 < torch.linalg.matrix_norm(step, 2) / (0.2 * max(step.shape) ** 0.5) < 1.25, name
        else:
            assert step.abs().max().item() == pytest.approx(1, abs=0.01), name


def test_a_sharded_model_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(UsageError, match="muon"):
        shard_count(toy_config("optimizer=muon", "engine=vllm", "url=http://127.0.0.1:8000"))


def test_an_older_torch_is_named(tmp_path, monkeypatch):
    monkeypatch.delattr(torch.optim, "Muon", raising=False)
    with pytest.raises(UsageError, match=r"needs torch 2\.9"):
        run(tmp_path, TOKENIZER, "optimizer=muon", "steps=1")
