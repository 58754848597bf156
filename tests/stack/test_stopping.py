"""Two processes under `accelerate launch` that are stopped by a signal or by an outage."""

import signal
import subprocess
import sys
from pathlib import Path

from tests.support.processes import ROOT, on_loopback_alone, running
from tests.training.toy import CONFIG, TOKENIZER, Letters, metrics
from tokengym.training.grpo.run_folder import RunFolder

LAUNCH = [Path(sys.executable).with_name("accelerate"), "launch", "--multi_gpu", "--num_processes=2", "-m", "tokengym"]


def training(out, *overrides):
    settings = [TOKENIZER, "steps=10000", "checkpoint_every=10000", "micro_batch_tokens=40", *overrides]
    return on_loopback_alone(*LAUNCH, "train", CONFIG, *settings, "--out", out)


def test_sigterm_to_the_launcher_saves_the_last_step(tmp_path):
    def has_taken_steps():
        return (tmp_path / "metrics.jsonl").exists() and '"step": 3' in (tmp_path / "metrics.jsonl").read_text()

    with running(training(tmp_path, "max_staleness=1", "validation.every=2"), has_taken_steps, timeout=600) as process:
        process.send_signal(signal.SIGTERM)
        process.wait(120)
        last = metrics(tmp_path, "train")[-1]["step"]
        assert f"Interrupted. Step {last} is saved" in process.log()
    assert RunFolder(tmp_path).checkpoint_steps()[-1] == last


class BreaksDown(Letters):
    episodes_left = 8 + 12 + 12
    """It lasts for the first validation and two steps."""

    def reward(self, transcript):
        BreaksDown.episodes_left -= 1
        if BreaksDown.episodes_left < 0:
            raise ConnectionError("the judge is down")
        return 0.0


def test_an_outage_on_the_main_process_saves_the_last_step_and_ends_all(tmp_path):
    command = training(tmp_path, f"env={__file__}:BreaksDown")
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=ROOT)
    assert done.returncode == 1 and "Step 2 is saved" in done.stderr and "error: All 12 episodes" in done.stderr
    assert RunFolder(tmp_path).checkpoint_steps() == [2]
