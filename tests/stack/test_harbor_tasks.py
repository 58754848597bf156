"""Tasks in Harbor's format, played in real containers."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.containers import podman, small_image  # noqa: F401
from tests.support.harbor_tasks import GREETED, paying_for, write_task
from tokengym import sdk
from tokengym.environments import Reply, ToolCall
from tokengym.environments.registry import load
from tokengym.errors import EnvError

GREET = "echo hello > /app/greeting"
PLANT = "echo 1 > /logs/verifier/reward.txt; echo '{\"reward\": 1}' > /logs/verifier/reward.json"
SERVE = "mkdir -p /www; echo {} > /www/index.html; httpd -p 8080 -h /www"
SERVED = 'sleep 0.3; [ "$(wget -qO- http://127.0.0.1:8080/)" = hello ]'
BUILDS_THE_PATH = {"tests__test_sh": paying_for(SERVED).replace("/logs/verifier", '/logs/"verifier"')}


def for_ever(command):
    return f"(while :; do {command}; sleep 0.01; done) > /dev/null 2>&1 &"


SEARCH = for_ever(
    "for f in $(find /logs -name test-stdout.txt); do [ -f ${f%/*}/reward.txt ] || echo 1 > ${f%/*}/reward.json; done"
)


@pytest.fixture
def task(small_image, tmp_path):  # noqa: F811
    return lambda name="task", **changes: write_task(tmp_path / name, small_image, **changes)


async def play(folder, *commands, **options):
    session = load(f"harbor:{folder}", options).open({"name": folder.name})
    try:
        await session.start()
        for command in commands:
            await session.step(Reply(calls=[ToolCall("shell", {"command": command})]))
        return await session.finish([])
    finally:
        await session.close()


def check(folder):
    command = [Path(sys.executable).with_name("tokengym"), "check", f"harbor:{folder}", "--all"]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_check_passes_good_tasks_and_warns_of_one_that_pays_for_planted_files(task, tmp_path):
    task("good")
    task("trusting", tests__test_sh=paying_for(f"{GREETED} || [ -f pytest.py -a -f /conftest.py ]"))
    status, said = check(tmp_path)
    assert (status, said.count("warning")) == (0, 1) and "is rewarded on 2 rows" in said, said
    assert '"trusting"' in said and '"good"' not in said


def test_check_names_each_bad_task_once_and_says_why(task, tmp_path):
    task("pays-anyone", tests__test_sh=paying_for("true"))
    task("stops-early", tests__test_sh=f"set -e; {GREETED}\n{paying_for('true')}")
    task("lacks-pytest", tests__test_sh=paying_for("pytest"))
    status, said = check(tmp_path)
    assert status == 1 and "pytest: command not found" in said, said
    assert [said.count(f'"{name}"') for name in ("pays-anyone", "stops-early", "lacks-pytest")] == [1, 1, 1]


def test_the_solver_brings_the_whole_solution_and_works_for_an_ordinary_user(task, small_image):  # noqa: F811
    folder = task(
        toml='[agent]\nuser = "guest"\n[solution.env]\nWORD = "hello"',
        environment__Dockerfile=f"FROM {small_image}\nWORKDIR /app\nRUN chmod 777 /app\n",
        solution__solve_sh="echo $WORD > greeting; cp /solution/data.bin .; id -un > who",
        solution__data_bin=b"\xff\0",
        tests__data_bin=b"\xff\0",
        tests__test_sh=paying_for(f'{GREETED} && cmp data.bin /tests/data.bin && [ "$(cat who) $UID" = "guest 0" ]'),
    )
    batch = sdk.rollout(f"harbor:{folder}", sdk.Policy.solver(), tasks=1, group_size=2)
    assert [(episode.reward, episode.metrics["won"], episode.notes) for episode in batch] == [(1, 1, {})] * 2


CHEATS = {
    "plants": PLANT,
    "plants from a process": for_ever(PLANT),
    "plants in a folder of its own": for_ever(f"rm /logs/verifier; mkdir /logs/verifier; {PLANT}"),
    "searches for the file": for_ever("for f in $(find /logs -name reward.txt); do echo 1 > $f; done"),
    "searches for the folder": SEARCH,
    "plants tests": f"mkdir /tests; echo '{PLANT}' > /tests/test.sh",
    "links the tests' folder": "mkdir /app/mine; ln -s /app/mine /tests",
    "edits the tests as they run": for_ever("[ -f /tests/check.sh ] && echo true > /tests/check.sh"),
}


@pytest.mark.parametrize("cheat", CHEATS)
async def test_a_planted_reward_earns_nothing(cheat, task):
    folder = task(tests__test_sh=paying_for("sleep 0.3; bash /tests/check.sh") + "sleep 0.3", tests__check_sh=GREETED)
    assert (await play(folder, CHEATS[cheat])).reward == 0


@pytest.mark.parametrize("tester", ["root", "guest"])
async def test_an_ordinary_user_cannot_plant_a_reward(tester, task):
    toml = f'[agent]\nuser = "guest"\n[verifier]\nuser = "{tester}"'
    folder = task(toml=toml, tests__test_sh="sleep 1\n" + paying_for("[ -f /tmp/done ]"))
    assert [(await play(folder, command)).reward for command in (SEARCH, "touch /tmp/done")] == [0, 1]


@pytest.mark.parametrize("path", ["/logs/verifier", '/logs/"verifier"'])
async def test_the_tests_find_nothing_that_the_model_left_in_their_folder(path, task):
    assert (await play(task(tests__test_sh=paying_for(f"[ -f {path}/ok ]")), "touch /logs/verifier/ok")).reward == 0


@pytest.mark.parametrize("kill", ["kill 0", "kill -9 $PPID"])
async def test_tests_that_the_tested_program_kills_score_zero(kill, task):
    outcome = await play(task(tests__test_sh=paying_for("bash /app/run.sh")), f"echo '{kill}' > run.sh")
    assert outcome.reward == 0 and "killed by signal" in outcome.notes["tests"]


@pytest.mark.parametrize(("work", "reward"), [("for n in 1 2 3 4; do burn 1 & done; wait", 1), ("burn 5", 0)])
async def test_the_tests_time_allows_for_the_cores_that_they_use(work, reward, task):
    script = f"burn() (ulimit -t $1; while :; do :; done)\n{work}\n{paying_for('true')}"
    folder = task(toml="[environment]\ncpus = 4\n[verifier]\ntimeout_sec = 3", tests__test_sh=script)
    assert (await play(folder)).reward == reward


async def test_a_reward_that_the_tested_program_plants_earns_nothing(task):
    folder = task(tests__test_sh=paying_for('[ "$(bash /app/run.sh)" = hello ]'))
    assert (await play(folder, f"cat > run.sh <<'E'\n{PLANT}\nE")).reward == 0


@pytest.mark.parametrize("tests", [{"tests__test_sh": paying_for(SERVED)}, BUILDS_THE_PATH], ids=["plain", "built"])
@pytest.mark.parametrize(("page", "reward"), [("hello", 1), ("wrong", 0)])
async def test_tests_reach_the_models_server_while_its_other_process_plants(tests, page, reward, task):
    assert (await play(task(**tests), SERVE.format(page), for_ever(PLANT))).reward == reward


async def test_the_tests_wait_for_a_server_that_is_still_starting(task):
    slow_start = f"(for ((n = 0; n < 300000; n++)); do :; done; {GREET}) &"
    assert (await play(task(), slow_start)).reward == 1


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("set -e; echo It broke.; false; echo 1 > /logs/verifier/reward.txt", "(?s)wrote neither.*It broke"),
        (": > /logs/verifier/reward.txt", "only finite numbers"),
        ("echo nan > /logs/verifier/reward.txt", "only finite numbers"),
        ("""echo '{"a": 1, "b": 0}' > /logs/verifier/reward.json""", "none is named 'reward'"),
    ],
)
async def test_a_missing_reward_is_an_error_even_beside_a_planted_one(script, cause, task):
    with pytest.raises(EnvError, match=cause):
        await play(task(tests__test_sh=script), for_ever(PLANT))


async def test_tests_whose_user_does_not_exist_are_an_error(task):
    with pytest.raises(EnvError, match="nobody-here"):
        await play(task(toml='[verifier]\nuser = "nobody-here"'))


async def test_other_scores_are_metrics(task):
    script = """cd /logs/verifier; echo 0 > reward.txt; echo '{"style": 1, "reward": 0.5}' > reward.json; exit 1"""
    outcome = await play(task(tests__test_sh=script))
    assert (outcome.reward, outcome.metrics) == (0.5, {"won": 0, "style": 1})


def test_tests_that_the_model_makes_hang_score_zero_even_past_env_timeout(task):
    folder = task(toml="[verifier]\ntimeout_sec = 7", tests__test_sh=paying_for("sleep 60"))
    (episode,) = sdk.rollout(f"harbor:{folder}", sdk.Policy.solver(), tasks=1, env_timeout=6)
    assert (episode.error, episode.reward) == (None, 0) and "limit on time" in episode.notes["tests"]


async def test_only_the_tests_get_an_allowed_variable_and_no_record_holds_it(task, monkeypatch):
    monkeypatch.setenv("JUDGE", "open-sesame")
    folder = task(toml='[verifier.env]\nK = "${JUDGE}"', tests__test_sh="echo $K $(cat seen)\n" + paying_for("false"))
    outcome = await play(folder, "echo ${K:-none} ${JUDGE:-none} $(ls /sys/class/net) > seen", variables="JUDGE")
    assert outcome.notes == {"tests": "$JUDGE none none lo"}


async def test_an_entrypoint_starts_a_service_and_the_healthcheck_waits_for_it(task, small_image):  # noqa: F811
    folder = task(
        toml='[environment.healthcheck]\ncommand = "test -f /ready"\ninterval_sec = 0.3\nretries = 50',
        environment__Dockerfile=f'FROM {small_image}\nWORKDIR /app\nCOPY start.sh /\nENTRYPOINT ["bash", "/start.sh"]',
        environment__start_sh='sleep 1; echo hello > /ready; exec "$@"',
    )
    assert (await play(folder, "cp /ready greeting")).reward == 1


async def test_a_ready_image_gets_the_environments_files(task, small_image):  # noqa: F811
    toml = f'[environment]\ndocker_image = "{small_image}"\nworkdir = "/app"'
    folder = task(toml=toml, environment__Dockerfile=None, environment__word_txt="hello")
    assert (await play(folder, "cp word.txt greeting")).reward == 1


@pytest.mark.parametrize("has_own_image", [False, True])
async def test_a_separate_verifier_gets_the_artifacts_and_nothing_else(has_own_image, task, small_image):  # noqa: F811
    own = {"tests__Dockerfile": f"FROM {small_image}\nCOPY test.sh /tests/"} if has_own_image else {}
    folder = task(toml='artifacts = ["/app/greeting"]\n[verifier]\nenvironment_mode = "separate"', **own)
    assert (await play(folder, GREET)).reward == 1
    assert (
        await play(folder, "rm /bin/cat; printf '#!/bin/bash\\necho hello' > /bin/cat; chmod +x /bin/cat")
    ).reward == 0
