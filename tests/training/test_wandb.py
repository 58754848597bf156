"""Against the real package, offline."""

import json
import struct
import sys

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from tests.training.toy import CONFIG, metrics, run
from tokengym.errors import UsageError

_FILE_HEADER, _BLOCK, _CHUNK_HEADER = 7, 32768, struct.Struct("<IHB")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    yield
    wandb.teardown()


def records(file):
    """What `wandb sync` would upload. The file is a LevelDB log, whose chunks of kinds 1 and 4 end a record."""
    data, at, body = file.read_bytes(), _FILE_HEADER, b""
    while at < len(data):
        if (room := -at % _BLOCK) < _CHUNK_HEADER.size:
            at += room
        _, size, kind = _CHUNK_HEADER.unpack_from(data, at)
        at += _CHUNK_HEADER.size + size
        body += data[at - size : at]
        if kind in (1, 4):
            yield Record.FromString(body)
            body = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_each_launch_logs_the_whole_run_and_no_secret(tmp_path, monkeypatch):
    out, secret = tmp_path / "night", "rollout.env_api_key=hunter2"
    monkeypatch.setattr(sys, "argv", ["tokengym", "train", secret])
    secrets = (secret, "env=tests.training.toy:Shouted", "env_options.judge_api_key=hunter2")
    secrets += ("env_options.judge=http://me:hunter2@127.0.0.1/v1",)
    run(out, "wandb.project=toys", *secrets, "steps=2")
    run(out, "wandb={project: toys, tags: [again]}", *secrets, resume=True)

    # By name, two launches in one second would come in a random order.
    files = sorted(out.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns)
    first, second = (list(records(file)) for file in files)
    runs = [next(record.run for record in launch if record.HasField("run")) for launch in (first, second)]
    assert [(each.project, each.run_group, list(each.tags)) for each in runs] == [
        ("toys", "night", []),
        ("toys", "night", ["again"]),
    ]
    assert values(runs[1].config.update).items() >= {"learning_rate": 0.01, "steps": 4, "max_tokens": 3}.items()
    history = [values(record.history.item) for record in second if record.HasField("history")]
    for phase in ("train", "validation"):
        logged = [(row[f"{phase}/step"], row[f"{phase}/reward"]) for row in history if f"{phase}/step" in row]
        assert logged == [(line["step"], line["reward"]) for line in metrics(out, phase)]
    axes = {record.metric.glob_name: record.metric.step_metric for record in second if record.HasField("metric")}
    assert axes["train/*"] == "train/step"
    assert not any(b"hunter2" in file.read_bytes() for file in out.glob("wandb/offline-run-*/**/*") if file.is_file())


def test_a_refusal_is_named_and_leaves_the_folder_free(tmp_path):
    with pytest.raises(UsageError, match=r"Weights & Biases.*a/b"):
        run(tmp_path / "run", "wandb.project=a/b")
    run(tmp_path / "run", "steps=0")


def test_the_command_names_the_extra_that_is_missing(tmp_path, monkeypatch):
    from tokengym.cli.train import train

    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UsageError, match="`wandb` extra"):
        train(CONFIG, tmp_path, ["wandb.project=toys"])
