"""Real harnesses with their default settings. Each runs in a sandbox, where the endpoint is all that it can reach."""

import functools
import json
import shlex
import subprocess
import sys

import pytest

from tests.support.gateway import wordle_opening
from tests.support.processes import ROOT
from tests.support.programs import SMALL_MODEL, conda_env, npm_env, python_env
from tests.support.scripted_engine import ScriptedEngine, assert_exact
from tests.support.tokenizers import continuation_ids
from tests.tokens.families import tokenizer_for
from tokengym import sdk, testing

FRAMEWORKS = {
    "openai_agents": ("openai-agents==0.28.0",),
    "langgraph": ("langgraph==1.3.6", "langchain==1.7.1", "langchain-openai==1.8.11", "langchain-mcp-adapters==0.3.2"),
    "pydantic_ai": ("pydantic-ai-slim[openai,mcp]==2.82.0",),
}
CHUMP = [{"custom_target": "chump"}]
DOUBLE = [{"prompt": "Write double.", "files": {"maths.py": ""}, "tests": "import maths\nassert maths.double(2) == 4"}]
WORK = ["ls", "echo 'double = lambda n: 2 * n' > maths.py", "python -c 'import maths; print(maths.double(21))'"]


def framework(name, *words):
    python = python_env(name.replace("_", "-"), *FRAMEWORKS[name])
    script = ROOT / "tests" / "support" / "harnesses" / f"with_{name}.py"
    return sdk.Command([python, script, *words], sandbox=True, timeout=600)


@functools.cache
def documented(program):
    """The words and the variables that the manual gives for it."""
    lines = (ROOT / "docs" / "harnesses.md").read_text().replace("\\\n", "").splitlines()
    (line,) = [line for line in lines if line.startswith("tokengym rollout code") and f"{program} " in line]
    words = shlex.split(line)
    return shlex.split(words[words.index("--command") + 1])


def command_line(program, *more):
    folder = {
        "codex": lambda: npm_env("codex", "@openai/codex@0.177.3"),
        "claude": lambda: npm_env("claude-code", "@anthropic-ai/claude-code@2.1.358"),
        "mini": lambda: python_env("mini-swe-agent", "mini-swe-agent==2.4.6").parent,
    }[program]()
    words = [str(folder / word) if word == program else word for word in documented(program)]
    return sdk.Command([*words, *more], sandbox=True, timeout=300)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def play(env, tasks, command, script, **options):
    """The model reasons before each line of the script, unless the prompt has begun a call for it."""
    tokenizer = tokenizer_for("qwen3")

    def say(turn, request):
        prompt = tokenizer.decode(request.prompt_ids)
        line = script(prompt) if callable(script) else script[min(turn, len(script) - 1)]
        if request.schema:
            return line
        if begun := prompt.rpartition("<|im_start|>assistant\n")[2]:
            assert line.startswith(begun)
            return [*continuation_ids(tokenizer, line[len(begun) :]), tokenizer.convert_tokens_to_ids("<|im_end|>")]
        return f"<think>\nStep {turn}.\n</think>\n\n{line}"

    engine = ScriptedEngine(tokenizer, say)
    (episode,) = sdk.rollout(env, engine.policy(), tasks, agent=command, **options)
    assert episode.error is None, episode.error
    if any(request.schema for request, _ in engine.log):  # the answer that was sampled freely is discarded
        testing.assert_exact([episode], engine.log, all_trained=False)
    else:
        assert_exact([episode], engine.log)
    return episode


GUESSES = [call("submit_guess", guess=word) for word in ("crane", "moist", "chump")]
AS_JSON = '{"word": "chump"}'


@pytest.mark.parametrize(
    ("words", "last"),
    [
        ("openai_agents", "I won."),
        ("openai_agents stream", "I won."),
        ("openai_agents typed", AS_JSON),
        ("langgraph openai:policy", "I won."),
        ("langgraph openai:policy typed", call("Answer", word="chump")),
        ("langgraph openai:gpt-4.1 typed", AS_JSON),
        ("pydantic_ai openai:policy", "I won."),
        ("pydantic_ai openai:policy typed", call("final_result", word="chump")),
        ("pydantic_ai openai-chat:policy typed", call("final_result", word="chump")),
    ],
    ids=lambda value: value if value.split()[0] in FRAMEWORKS else "",
)
def test_a_framework_wins_wordle_over_mcp_in_one_segment(words, last):
    name, *how = words.split()
    episode = play("wordle", CHUMP, framework(name, "{prompt}", *how), [*GUESSES, last])
    assert (episode.stop_reason, episode.metrics["won"], len(episode.turns), len(episode.segments)) == ("done", 1, 4, 1)


SHELLS = {
    "codex": lambda line: call("exec_command", cmd=line),
    "claude": lambda line: call("Bash", timeout="5000", command=f"cd /workspace && {line}"),
    "mini": lambda line: call("bash", command=line),
}


@pytest.mark.parametrize("program", SHELLS)
def test_a_coding_harness_solves_a_task_in_the_environments_sandbox_in_one_segment(program):
    last = SHELLS[program]("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT") if program == "mini" else "Done."
    episode = play("code", DOUBLE, command_line(program), [*(f"Next.\n{SHELLS[program](line)}" for line in WORK), last])
    assert (episode.stop_reason, episode.reward, len(episode.turns), len(episode.segments)) == ("done", 1, 4, 1)
    assert any("42" in message["content"] for message in episode.messages[-3:] if message["role"] == "tool")


@pytest.mark.parametrize("program", SHELLS)
def test_a_coding_harness_that_runs_out_of_turns_is_scored_as_it_stands(program):
    episode = play("code", DOUBLE, command_line(program), list(map(SHELLS[program], WORK)), max_steps=2)
    assert (episode.stop_reason, episode.reward, len(episode.turns)) == ("max_steps", 1, 2)


def test_openhands_solves_a_task_in_the_environments_sandbox_in_one_segment():
    """Each of its requests has `reasoning_effort`."""
    packages = "openhands-sdk==1.58.2", "openhands-tools==1.58.2"
    python = python_env("openhands", *packages, python=conda_env("python3.12", "python=3.12") / "python")
    script = ROOT / "tests" / "support" / "harnesses" / "with_openhands.py"
    command = sdk.Command([python, script, "{prompt}"], env={"LITELLM_LOCAL_MODEL_COST_MAP": "True"}, timeout=600)
    lines = [f"Next.\n{call('terminal', command=line)}" for line in WORK]
    episode = play("code", DOUBLE, command, [*lines, call("finish", message="Done.")])
    assert (episode.stop_reason, episode.reward, len(episode.turns), len(episode.segments)) == ("done", 1, 4, 1)
    assert any("42" in message["content"] for message in episode.messages[-3:] if message["role"] == "tool")


MCP = {
    "codex": ["-c", 'mcp_servers.game={url="{mcp_url}", required=true, default_tools_approval_mode="approve"}'],
    "claude": [
        "--mcp-config",
        '{"mcpServers": {"game": {"type": "http", "url": "{mcp_url}"}}}',
        "--allowedTools",
        "mcp__game",
    ],
}


@pytest.mark.parametrize("program", MCP)
def test_a_coding_harness_plays_an_environments_tools_over_mcp(program):
    script = [line.replace("submit_guess", "mcp__game__submit_guess") for line in GUESSES]
    episode = play("wordle", CHUMP, command_line(program, *MCP[program]), [*script, "I won."])
    assert (episode.metrics["won"], len(episode.segments)) == (1, 1)


@pytest.mark.parametrize("program", ["codex", "claude"])
def test_a_coding_harness_compacts_its_history_and_plays_past_the_context_window(program):
    lines = [SHELLS[program]("seq 1000 1600")] * 12

    def say(prompt):
        last = prompt.rpartition("<|im_start|>user\n")[2].rpartition("</tool_response>")[2]
        if 0 < len(lines) < 12 and "summary" in last.lower()[:2000] and "So far." not in last:
            return "<summary>So far.</summary>"
        return lines.pop() if lines else "Done."

    episode = play("code", DOUBLE, command_line(program), say, max_context=48_000 if program == "codex" else 60_000)
    assert (episode.stop_reason, episode.messages[-1]["content"].strip()) == ("done", "Done.")
    assert [turn.prefix_lost_at is not None for turn in episode.turns].count(True) == 2 == len(episode.segments) - 1


def test_claude_codes_sub_agent_is_another_segment_and_not_the_final_reply():
    start = call("Agent", description="look", prompt="Look.", subagent_type="Explore", run_in_background=False)
    episode = play("code", DOUBLE, command_line("claude"), [start, *[SHELLS["claude"]("ls")] * 3, "Seen.", "Done."])
    assert (len(episode.turns), len(episode.segments), episode.messages[-1]["content"].strip()) == (6, 2, "Done.")


def test_openai_agents_on_real_vllm_passes_verify(vllm_url):
    """This small model calls a tool only after example turns, which go to the agent as its input."""
    items = []
    for message in wordle_opening(examples=True).messages:
        if message["role"] == "tool":
            items.append(
                {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
            )
        elif calls := message.get("tool_calls"):
            items += [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls]
        else:
            items.append(message)

    agent = framework("openai_agents", json.dumps(items), "items")
    options = {"group_size": 2, "max_steps": 3, "max_tokens": 40, "temperature": 0.7, "seed": 0}
    batch = sdk.rollout("wordle", sdk.Policy.vllm(vllm_url), CHUMP, agent=agent, **options)
    assert [(episode.error, len(episode.segments)) for episode in batch] == [(None, 1)] * 2
    assert any(len(episode.turns) > 1 and episode.metrics["turns_used"] for episode in batch)
    result = sdk.verify(batch, SMALL_MODEL)
    print(f"\nopenai-agents, endpoint, vLLM: largest gap {result.max_gap:.1e} over {result.tokens} tokens")
    assert result.ok and result.max_gap < 1e-3


def test_the_grpo_example_takes_a_step_on_exact_logprobs():
    (packages,) = python_env("openai-agents", *FRAMEWORKS["openai_agents"]).parents[1].glob("lib/*/site-packages")
    check = f"""
import runpy, sys
sys.path.append({str(packages)!r})
globals().update(runpy.run_path("examples/agents/grpo_openai_agents.py"))
gap = (ratio.log() * data["loss_mask"][:, 1:]).abs().max()
before = AutoModelForCausalLM.from_pretrained(model.name_or_path, dtype=torch.float32)
assert [episode.error for episode in batch] == [None] * 8 and gap < 1e-3 and advantages.any()
assert loss.isfinite() and not torch.equal(before.lm_head.weight, model.lm_head.weight)
print(f"largest gap {{gap:.1e}} over {{data['loss_mask'].sum()}} tokens")
"""
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)
