import pytest

from tests.support.processes import ROOT, tokengym
from tests.training.toy import CONFIG, toy_config
from tokengym.errors import UsageError
from tokengym.training.grpo.config import Lora
from tokengym.training.grpo.config_file import load_config
from tokengym.training.grpo.games import Games


def test_overrides_are_typed_and_reach_nested_keys():
    config = toy_config("seed=7", "learning_rate=0", "clip=1e-1", "validation.every=5", "lora.rank=4", "betas=[0, 0.5]")
    assert (config.seed, config.learning_rate, config.clip, config.betas) == (7, 0.0, 0.1, (0.0, 0.5))
    assert (config.validation.every, config.validation.tasks, config.lora) == (5, 8, Lora(rank=4))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("learning_rat=1", "Did you mean 'learning_rate'"),
        ("validation.evry=1", "Did you mean 'validation.every'"),
        ("lora.rnk=1", "Did you mean 'lora.rank'"),
        ("policy.histroy=strict", "Did you mean 'history'"),
        ("rollout.concurency=1", "Did you mean 'concurrency'"),
        ("workers=2", "as `rollout.workers`"),
        ("history=strict", "as `policy.history`"),
        ("env=wordel", "Did you mean 'wordle'"),
        ("engine=vlm", "Did you mean 'vllm'"),
        ("validation.split=valid", "Unknown validation.split 'valid'. Did you mean 'validation'"),
        ("learning_rate=fast", "learning_rate"),
        ("learning_rate=-1", "learning_rate"),
        ("learning_rate=.nan", "learning_rate"),
        ("learning_rate=.inf", "learning_rate"),
        ("group_size=1", "group_size"),
        ("temperature=0", "temperature"),
        ("seed", "KEY=VALUE"),
        ("steps.x=1", "single value"),
        ("betas=[", "not valid YAML"),
        ("model=gpt2", "either `model` or `untrained`"),
        ("engine=vllm", "needs `url`"),
        ("url=http://127.0.0.1:8000", "needs `engine"),
        ("policy.temperature=0.5", "top level"),
        ("rollout.top_k=5", "top level"),
        ("rollout.out=a", "cannot be set"),
        ("objective=dappo", "Did you mean 'dapo'"),
        ("objective=tests.training.toy:CONFIG", "must be a function"),
        ("average=token", "Did you mean 'tokens'"),
        ("teacher.weight=1", "needs a `model`"),
        ("teacher={model: m, policy: {retrys: 1}}", "Did you mean 'retries'"),
        ("max_staleness=-1", "max_staleness"),
        ("importance_cap=0.5", "importance_cap"),
        ("rollout.agent=a:b", "top level"),
        ("env=null", "Set `env`"),
        ("agent=play", "module:name"),
        ("agent=tests.training.toy:dual", "Did you mean 'duel'"),
        ("agent=tests.training.toy:CONFIG", "must name a function"),
        ("mix={wordel: 1}", "Did you mean 'wordle'"),
        ("mix={wordle: 0}", "above 0"),
        ("mix={wordle: -1}", "mix"),
        ("mix=[wordle]", "mix"),
        ("mix.wordle.wieght=1", "Did you mean 'mix.wordle.weight'"),
        ("mix.wordle.task_file=missing.jsonl", "missing.jsonl"),
        ("env_options={helpdesk.level: hard}", "no task names it"),
        ("wandb.projet=x", "Did you mean 'wandb.project'"),
        ("task_file=missing.jsonl", "missing.jsonl"),
        ("validation.tasks=missing.jsonl", "missing.jsonl"),
    ],
)
def test_a_mistake_is_named_before_anything_loads(override, message):
    with pytest.raises(UsageError, match=message):
        Games(toy_config(override))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_works_and_its_paths_start_at_its_folder(tmp_path, encoding):
    text = "env: wordle\r\nmodel: m\r\nlearning_rate: 5e-6\r\nenv_options:\r\n  guesses: ./wörter.txt\r\n"
    (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
    config = load_config(tmp_path / "run.yaml")
    assert (config.learning_rate, config.env_options) == (5e-6, {"guesses": str(tmp_path / "wörter.txt")})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "key: value"),
        ("model: m", "env"),
        ("env: wordle\nmodel: m\ntask_file: a\nmix: {wordle: 1}", "its own `task_file`"),
        ("agent: a:b\nuntrained: {}", "need an `env` with a solver"),
        ("agent: a:b\nmodel: m\ntask_file: a", "`validation.tasks` must be a task file"),
        ("env: wordle\nmodel: m\nseed: 1\nseed: 2", "(?s)'seed' is set twice.*line 4"),
        ("env: wordle\n\tmodel: m", "line 2"),
        ("env: wordle\nmodel: m\nenv_options: &a {x: *a}", "refers to itself"),
    ],
)
def test_a_broken_file_is_refused(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_config(tmp_path / "run.yaml")


@pytest.mark.parametrize("recipe", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_recipes_are_valid_from_any_folder(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config(recipe)
    Games(config)
    assert config.temperature == config.top_p == 1


def test_the_command_exits_2_and_writes_nothing_for_an_unknown_key(tmp_path):
    done = tokengym("train", CONFIG, "sed=7", "--out", tmp_path / "run")
    assert done.returncode == 2
    assert "Did you mean 'seed'" in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "run").exists()
