"""Runs `tokengym check` for a dry run, on a few tasks of each environment that the run trains on."""

from collections.abc import Iterator
from typing import Any

from tokengym.errors import TokengymError, UsageError
from tokengym.sdk.doctor.environment import CheckSettings, examine_environment
from tokengym.sdk.doctor.template import Finding
from tokengym.training.grpo.config import Config

_SAMPLE = 10
_LEAST_STEPS = 30


def examine_rewards(config: Config) -> Iterator[Finding]:
    """Yield the check's findings. They are at most warnings where an agent or `score_group` may add to the reward."""
    settings = CheckSettings(_SAMPLE, config.seed, max_steps=max(config.max_steps or 0, _LEAST_STEPS), doubts="warning")
    is_whole_reward = not (config.agent or config.rollout.get("score_group"))
    for part in config.parts().values():
        if not part.weight:
            continue
        if (env := part.env or config.env) is None:
            yield Finding("warning", "reward", "was not tested, since the agent gives it")
            continue
        try:
            for finding in examine_environment(env, _options_of(env, config), part.task_file, settings):
                is_excused = finding.status == "fault" and not is_whole_reward
                yield finding._replace(status="warning") if is_excused else finding
        except UsageError as error:  # such as an environment on a server, which can be checked only there
            yield Finding("warning", "reward", f"was not tested: {error}")
        except TokengymError as error:
            yield Finding("fault", "reward", str(error))


def _options_of(env: str, config: Config) -> dict[str, Any]:
    """Return one environment's options. Those with no prefix belong to the run's own environment."""
    owners = (env, env.rpartition("/")[2], "") if env == config.env else (env,)
    split = ((*name.rpartition("."), value) for name, value in config.env_options.items())
    return {option: value for owner, _, option, value in split if owner in owners}
