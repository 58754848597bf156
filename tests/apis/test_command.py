"""A program as the agent, on this machine and in a sandbox."""

import asyncio
import pickle
import secrets
import shlex
import shutil
import socket
import sys

import psutil
import pytest

from tests.support.processes import ROOT, tokengym
from tests.support.programs import needs_bubblewrap
from tests.support.records import essence
from tests.support.scripted_engine import VllmWire, call_text, serving
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk
from tokengym.environments import Environment, Opening, Step, ToolCall
from tokengym.sdk.chat_api.errors import warn_once
from tokengym.testing import ScriptedEngine, assert_exact

HARNESS = [sys.executable, str(ROOT / "tests" / "support" / "harnesses" / "small.py")]
DOUBLE = {"prompt": "Write double.", "files": {"maths.py": ""}, "tests": "import maths\nassert maths.double(2) == 4"}


def on_this_machine(argv, **options):
    return sdk.Command(argv, sandbox=False, **options)


def sh(command):
    return ToolCall("sh", {"command": command})


class Quiz(Environment):
    def start(self):
        return Opening([{"role": "system", "content": "--Be brief."}, {"role": "user", "content": "Say {key} $HOME."}])

    def step(self, reply):
        return Step(reward=float(reply.content == "Yes."), done=True)


def play(script, command, env=Quiz, tasks=({},), **options):
    engine = ScriptedEngine(script)
    return sdk.rollout(env, engine.policy(), list(tasks), agent=command, **options), engine


@pytest.mark.parametrize(("words", "start"), [(["{prompt}"], " --"), ([], "--")])
def test_a_program_gets_the_prompt_as_text_and_its_final_reply_is_scored(words, start, monkeypatch, request):
    request.addfinalizer((dead_proxy := socket.socket()).close)
    dead_proxy.bind(("127.0.0.1", 0))
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{dead_proxy.getsockname()[1]}")
    command = pickle.loads(pickle.dumps(on_this_machine([*HARNESS, *words], temperature=0.5)))
    batch, engine = play([sh("echo hi"), "Yes."], command, group_size=2, seed=1)
    assert_exact(batch, engine.log)
    assert [(e.reward, e.stop_reason, len(e.segments)) for e in batch] == [(1, "done", 1)] * 2
    assert batch[0].messages[0]["content"] == f"{start}Be brief.\n\nSay {{key}} $HOME."
    assert {sent.sampling.temperature for sent, _ in engine.log} == {0.5}
    assert essence(play([sh("echo hi"), "Yes."], command, group_size=2, seed=1)[0]) == essence(batch)


def test_the_final_replys_calls_go_to_the_environment_only_if_they_are_of_its_tools():
    tools = [{"name": "sh", "parameters": {"type": "object", "properties": {"command": {"type": "string"}}}}]
    task = {"request": "List.", "tools": tools, "expected_calls": [{"name": "sh", "arguments": {"command": "ls"}}]}
    once = on_this_machine(HARNESS, env={"TURNS": 1})
    assert play([sh("ls")], once, "function_calling", [task])[0][0].reward == 1
    (episode,), _ = play([sh("ls")], once, "wordle", [{"custom_target": "chump"}])
    assert (episode.stop_reason, episode.messages[-1]["role"]) == ("done", "assistant")


def test_with_no_environment_an_agent_scores_the_final_text():
    async def agent(episode):
        return len(await on_this_machine(HARNESS).run(episode))

    (episode,), _ = play(["Yes."], agent, None, ["Well?"])
    assert (episode.reward, episode.messages[0]["content"]) == (4, "Well?")


@pytest.mark.parametrize(
    ("script", "options", "ending"),
    [
        ([sh("true")], {"max_steps": 2}, ("max_steps", 0, None)),
        ([sh("seq 999")], {"max_context": 2000}, ("context", 0, None)),
        (["Yes." * 9], {"max_tokens": 4}, ("length", 0, None)),
        ([sh("true"), sdk.EngineError("broken")], {}, ("error", None, "broken")),
    ],
)
def test_a_limit_or_an_outage_is_recorded_whatever_the_exit_status(script, options, ending):
    for command in HARNESS, ["sh", "-c", f"{shlex.join(HARNESS)}; true"]:
        (episode,), _ = play(script, on_this_machine(command), **options)
        assert (episode.stop_reason, episode.reward, episode.error) == ending


def test_a_program_that_retries_for_ever_is_ended_at_max_steps(monkeypatch):
    monkeypatch.setattr("tokengym.sdk.agents.command._SECONDS_TO_GIVE_UP", 0.1)
    (episode,), _ = play([sh("true")], on_this_machine(["sh", "-c", f"{shlex.join(HARNESS)}; sleep 600"]), max_steps=1)
    assert (episode.stop_reason, len(episode.turns)) == ("max_steps", 1)


@pytest.mark.parametrize(
    ("then", "error"),
    [
        ("true", None),
        ("echo $OPENAI_API_KEY broke; exit 3", "sh exited with status 3. Its output was:\nKEY broke"),
        ("kill -SEGV $$", "sh exited with status 139."),
        ("sleep 600", "sh was stopped at its limit of 3 s (`timeout`)."),
    ],
)
def test_a_program_that_fails_ends_its_own_episode_and_leaves_no_child(then, error):
    seconds = f"600.{secrets.randbelow(10**9)}"
    line = f"sleep {seconds} & {shlex.join(HARNESS)} hello; [ {{prompt}} = good ] || {{ {then}; }}"
    command = on_this_machine(["sh", "-c", line], timeout=3 if "sleep" in then else 60)
    batch, _ = play(["Yes."], command, None, ["bad", "good"], score_group=lambda episodes: [1])
    assert [episode.error for episode in batch] == [error, None]
    assert ["sleep", seconds] not in [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]


def test_a_program_that_hangs_after_a_reply_that_was_cut_off_is_an_error():
    command = on_this_machine(["sh", "-c", f"{shlex.join(HARNESS)}; sleep 600"], timeout=3)
    (episode,), _ = play(["Yes." * 9], command, max_tokens=4)
    assert (episode.reward, len(episode.turns)) == (None, 1) and "`timeout`" in episode.error


def test_it_says_so_when_the_programs_last_reply_is_not_taken_for_its_final_one(caplog):
    warn_once.cache_clear()
    line = f"{shlex.join(HARNESS)} Well; {shlex.join(HARNESS)} Title"
    (episode,), _ = play(["Yes.", "A title."], on_this_machine(["sh", "-c", line], env={"NO_TOOLS": 1}))
    assert episode.reward == 1 and "taken for a side request" in caplog.text


def test_a_program_that_never_plays_is_an_error_that_says_why():
    def error(*command, **options):
        return play(["Yes."], on_this_machine(command, **options))[0][0].error

    assert error("true").startswith("true exited with no reply from the model. If the agent's client has a cache")
    assert error("no-such-program") == "Cannot run 'no-such-program': No such file or directory."
    assert "last refusal was: This server needs its token" in error(*HARNESS, env={"OPENAI_API_KEY": "other"})
    for wrong in "", "a 'b", [1]:
        with pytest.raises(sdk.UsageError, match="command"):
            on_this_machine(wrong)


@needs_bubblewrap
def test_by_default_it_reaches_the_endpoint_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_SECRET", "from-the-host")
    (secret := tmp_path / "secret").write_text("on-the-host")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        knock = f"bash -c 'exec 3<>/dev/tcp/127.0.0.1/{listener.getsockname()[1]}' && echo connected"
        look = sh(f"exec 2>/dev/null; cat {secret}; echo $TEST_SECRET; {knock}; true")
        (outside,), _ = play([look, "Yes."], on_this_machine(HARNESS))
        (empty,), _ = play([look, "Yes."], sdk.Command(HARNESS))
        script = [look, sh("echo 'double = lambda n: 2 * n' > maths.py"), "Done."]
        (inside,), engine = play(script, sdk.Command(HARNESS), "code", [DOUBLE])
    assert [e.messages[2]["content"] for e in (outside, empty, inside)] == [
        "on-the-hostfrom-the-host\nconnected",
        "",
        "",
    ]
    assert (empty.reward, inside.reward, inside.stop_reason) == (1, 1, "done")
    assert_exact([inside], engine.log)


@pytest.mark.parametrize("has_bwrap", [False, True])
def test_where_no_sandbox_can_run_the_refusal_names_the_way_out(has_bwrap, tmp_path, monkeypatch):
    if has_bwrap:  # one that fails, as where user namespaces are forbidden
        (tmp_path / "bwrap").symlink_to(shutil.which("false"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(sdk.UsageError, match="`sandbox=False` or --no-sandbox"):
        play(["Yes."], sdk.Command(HARNESS))
    assert play(["Yes."], on_this_machine(HARNESS))[0][0].reward == 1


@needs_bubblewrap
def test_an_episode_whose_model_fills_the_workspace_is_scored_as_it_stands():
    script = [sh("head -c 3M /dev/zero > big; sleep 600"), "Yes."]
    (episode,), _ = play(script, sdk.Command(HARNESS, workspace_mb=1, timeout=60))
    assert (episode.reward, episode.error, len(episode.turns)) == (0, None, 1)


@needs_bubblewrap
@pytest.mark.parametrize(
    ("mistake", "options", "cause"),
    [
        ("kill $PPID", {}, "status 143"),
        ("sleep 600", {"timeout": 3}, "`timeout`"),
        ("for n in 1 2 3 4; do python -c 'import time; a = b\"a\" * 10**8; time.sleep(60)' & done", {}, "`memory_mb`"),
    ],
)
def test_a_model_that_ends_its_program_is_scored_as_at_a_limit(mistake, options, cause):
    script = [sh(f"exec bash -c {shlex.quote(mistake)}")]
    (episode,), _ = play(script, sdk.Command(HARNESS, memory_mb=300, **options))
    assert (episode.reward, episode.error, episode.stop_reason) == (0, None, "max_steps")
    assert "environment" in episode.unscored_by and cause in episode.notes["program"]


@needs_bubblewrap
def test_a_crash_or_an_outage_in_a_sandbox_is_an_error():
    def ending(script, then):
        command = sdk.Command(["sh", "-c", f"python3 {HARNESS[1]}; {then}"], mounts=HARNESS[1:])
        (episode,), _ = play(script, command)
        return episode.reward, len(episode.turns), episode.error

    assert ending(["Yes."], "kill -SEGV $$") == (None, 1, "sh exited with status 139.")
    assert ending([sh("true"), sdk.EngineError("broken")], "kill $$") == (None, 1, "broken")


@needs_bubblewrap
@pytest.mark.parametrize(("delays", "line"), [([0, 600], "true"), ([2], "sleep 600")])
def test_a_timeout_that_a_slow_engine_explains_is_an_error(delays, line):
    class Slow(ScriptedEngine):
        async def generate(self, request):
            await asyncio.sleep(delays.pop(0))
            return await super().generate(request)

    (episode,) = sdk.rollout(Quiz, Slow([sh(line)]).policy(), [{}], agent=sdk.Command(HARNESS, timeout=3))
    assert (episode.reward, len(episode.turns)) == (None, 1) and "`timeout`" in episode.error


def test_the_command_line_runs_and_resumes_it(tmp_path):
    hazard_tokenizer().save_pretrained(tmp_path / "model")
    engine = ScriptedEngine(["</think>" + call_text("sh", command="true"), "</think>No."], hazard_tokenizer())
    with serving(VllmWire(engine, root=str(tmp_path / "model")).app) as url:
        flags = ["rollout", "wordle", "--workers", 2, "--url", url, "--tasks", 2, "--out", tmp_path / "run.jsonl"]
        done = tokengym(*flags, "--no-sandbox", "--command", f"{shlex.join(HARNESS)} {{prompt}}")
        assert done.returncode == 0, done.stderr
        assert_exact(sdk.load(tmp_path / "run.jsonl"), engine.log)

        def resume(*words):
            options = {"agent": on_this_machine([*HARNESS, *words]), "out": tmp_path / "run.jsonl", "resume": True}
            return sdk.rollout("wordle", sdk.Policy.vllm(url), 2, **options)

        assert len(resume("{prompt}")) == 2 and len(engine.log) == 4
        with pytest.raises(sdk.UsageError, match="agent"):
            resume("Other.")
