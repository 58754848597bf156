import itertools
import json
import random
from collections import Counter

import pytest

from tests.training.toy import TOKENIZER, largest_difference, metrics, run, toy_config, weights
from tokengym import sdk
from tokengym.errors import UsageError
from tokengym.training.grpo.dry_run import rehearse
from tokengym.training.grpo.games import Games

SHOUTED = "tests.training.toy:Shouted"
MIX = (
    "env=tests.training.toy:Letters",
    f"mix={{letters: 3, loud: {{env: '{SHOUTED}'}}}}",
    f"env_options={{'{SHOUTED}.bonus': 100}}",
)
DUEL = "agent=tests.training.toy:duel"


@pytest.mark.parametrize("max_staleness", [0, 1])
def test_a_mix_trains_on_each_environment_by_its_weight_and_reports_each(tmp_path, max_staleness):
    run(tmp_path, *MIX, f"max_staleness={max_staleness}", "steps=8")
    played = sum(line.get("shouted/episodes", 0) for line in metrics(tmp_path, "train"))
    assert played == pytest.approx(8 * 12 / 4, abs=4 * max_staleness)
    last = metrics(tmp_path)[-1]
    assert (last["letters/episodes"], last["shouted/episodes"]) == (6, 2)
    assert last["letters/reward"] <= 2 and last["shouted/reward"] >= 100


def test_a_mix_resumes_bit_for_bit_and_only_with_its_weights(tmp_path):
    whole, cut = run(tmp_path / "whole", *MIX), run(tmp_path / "cut", *MIX, "steps=2")
    with pytest.raises(UsageError, match=r"mix\.letters was 3"):
        run(cut, *MIX, "mix.letters=2", resume=True)
    run(cut, *MIX, resume=True)
    assert metrics(cut, "train") == metrics(whole, "train")
    assert largest_difference(weights(cut / "model"), weights(whole / "model")) == 0


@pytest.mark.parametrize("seed", range(5))
def test_a_light_part_gets_its_share_and_each_file_is_played_in_whole_passes(tmp_path, seed):
    rng, parts = random.Random(seed), {}
    for name, weight in zip("abcd", (0, 0.3, rng.uniform(1, 3), rng.uniform(1, 9)), strict=True):
        (file := tmp_path / f"{name}.jsonl").write_text("".join(f'{{"topic": "{name}{n}"}}\n' for n in range(3)))
        parts[name] = {"env": "letters", "weight": weight, "task_file": str(file)}
    games, size = Games(toy_config(f"mix={json.dumps(parts)}")), rng.randrange(1, 5)
    batches = [games.play(sdk.Policy.solver(), "train", size, first) for first in range(0, 60, size)]
    assert all(len(batch) == size for batch in batches)
    counts, total = (
        Counter(e.task["topic"] for e in itertools.chain(*batches)),
        sum(p["weight"] for p in parts.values()),
    )
    for name, part in parts.items():
        own = [counts[f"{name}{n}"] for n in range(3)]
        assert sum(own) == pytest.approx(60 * part["weight"] / total, abs=1.5) and max(own) - min(own) <= 1
    assert counts["a0"] + counts["a1"] + counts["a2"] == 0


def test_an_option_for_an_environment_that_few_rows_name_does_not_stop_the_other_steps(tmp_path):
    rows = [{"topic": "cats"}, {"topic": "dogs"}, {"topic": "rain", "env": SHOUTED}]
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    games = Games(toy_config(MIX[2], f"task_file={tmp_path / 'tasks.jsonl'}"))
    assert sorted(games.play(sdk.Policy.solver(), "train", 1, first)[0].reward for first in range(3)) == [2, 2, 102]
    assert len(games.validate(sdk.Policy.solver())) == 8


@pytest.mark.parametrize("max_staleness", [0, 1])
def test_an_agent_with_no_environment_trains_both_seats_and_reports_the_main_one(tmp_path, max_staleness):
    (tasks := tmp_path / "tasks.jsonl").write_text('{"prompt": "Sing."}\n{"prompt": "Hum."}\n')
    settings = ("env=null", f"task_file={tasks}", f"validation.tasks={tasks}", f"max_staleness={max_staleness}")
    out = run(tmp_path / "run", DUEL, *settings, "group_size=8", TOKENIZER)
    lines = metrics(out, "train")
    assert all(line["episodes"] == 24 and 10 <= line["reward"] <= 11 and "letters" in line for line in lines)
    assert max(line["trained_tokens"] for line in lines) > 24 * 3, "more than one seat can sample"
    assert min(line["no_gradient_groups"] for line in lines) < 0.5
    samples = sdk.load(out / "samples" / "step-4.jsonl")
    assert {(episode.seat, episode.run.agent) for episode in samples} == {(None, "duel"), ("rival", "duel")}
    assert sdk.verify(samples, str(out / "model")).ok


@pytest.mark.parametrize("settings", [["agent=tests.training.toy:varied"], ["temperature=0.7", "top_p=0.9", "top_k=5"]])
def test_each_token_is_trained_under_the_sampler_that_drew_it(tmp_path, settings):
    lines = metrics(run(tmp_path, TOKENIZER, *settings, "steps=2"), "train")
    assert all(line["trained_tokens"] and line["max_logprob_gap"] < 1e-4 for line in lines)
    assert any(turn.kept for episode in sdk.load(tmp_path / "episodes" / "step-2.jsonl.gz") for turn in episode.turns)


def test_sampling_that_the_engine_cannot_account_for_is_refused(tmp_path):
    settings = (TOKENIZER, "top_p=0.9", "policy.logprob_mode=raw")
    with pytest.raises(UsageError, match="did not say which tokens it kept"):
        run(tmp_path / "run", *settings)
    findings = rehearse(toy_config(*settings), tmp_path / "dry", resume=False)
    assert any("did not say which tokens it kept" in str(finding) for finding in findings)
