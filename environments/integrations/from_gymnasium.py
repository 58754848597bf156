"""Adapts `gymnasium:ID`, or an `Env`. The action is a reply's text, or for a discrete space its last whole number."""

import copy
import functools
import importlib
import re
from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium
from gymnasium import spaces
from gymnasium.envs.registration import load_env_creator

from tokengym.environments.core.images import is_frame, read_image
from tokengym.environments.core.messages import Content, Message, as_parts, joined_parts, result_text
from tokengym.environments.integrations.schemes import read_options, unknown_id
from tokengym.environments.integrations.seeded import OwnRandom, Seed, SeededEnvironment
from tokengym.errors import EnvError, UsageError, require_extra, unknown_name

_OWN = {"system": "", "invalid_reward": -1.0}
_WHOLE_NUMBER = re.compile(r"(?<![\w.-])-?\d{1,18}(?!\w|\.\d)")
_HIGHLIGHT = re.compile(r"(?:\x1b\[[\d;]+m)+(.*?)(?:\x1b\[0m)+")


class Reset(Seed, omit_defaults=True):
    options: dict[str, Any] | None = None


class FromGymnasium(SeededEnvironment):
    task: Reset
    make: ClassVar[Callable[[], gymnasium.Env[Any, Any]]]
    settings: ClassVar[dict[str, Any]]
    _env: gymnasium.Env[Any, Any] | None = None
    _invalid = _truncated = 0

    def prompt(self) -> list[Message]:
        self._env = self.random.run(type(self).make)
        shown = self._shown(self.random.run(self._env.reset, seed=self.task.seed, options=self.task.options)[0])
        system = "\n\n".join(filter(None, (self.settings["system"], _how_to_act(self._env.action_space))))
        return [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": shown}]

    def on_text(self, text: str) -> Content:
        assert self._env is not None
        space, action = self._env.action_space, text.strip()
        if isinstance(space, spaces.Discrete):
            numbers = _WHOLE_NUMBER.findall(text)
            if not numbers or not space.start <= int(numbers[-1]) < space.start + space.n:
                return self._refuse(_how_to_act(space))
            action = int(numbers[-1])  # type: ignore[assignment]
        try:
            observation, reward, terminated, truncated, _ = self.random.run(self._env.step, action)
        except Exception as error:
            # Many accept more than their space declares, so it is not asked first.
            if action in space or isinstance(error, EnvError):
                raise
            return self._refuse(f"It must fit {space}.")
        self.add_reward(float(reward))
        self._truncated = bool(truncated and not terminated)
        if terminated or truncated:
            self.end_episode()
        return self._shown(observation)

    def on_cut_off(self) -> str:
        return self._refuse("Your reply was cut off, so keep it shorter.")

    def metrics(self) -> dict[str, float]:
        return {"invalid_replies": self._invalid, "truncated": self._truncated}

    def close(self) -> None:
        if self._env is not None:
            self._env.close()

    def _refuse(self, advice: str) -> str:
        self._invalid += 1
        self.add_reward(self.settings["invalid_reward"])
        return f"That is no action. {advice}"

    def _shown(self, observation: Any) -> Content:
        """Return what a model can read of an observation, and then the game's drawing or its frame."""
        assert self._env is not None
        space, mode = self._env.observation_space, self._env.render_mode
        drawn: Any = self.random.run(self._env.render) if mode in ("ansi", "rgb_array") else None
        texts = [result_text(observation)] if _is_readable(space) else []
        if not texts and isinstance(space, spaces.Dict):  # such as a mission in words, beside an array
            readable = {name: observation[name] for name in space if _is_readable(space[name])}
            texts = [result_text(readable)] if readable else []
        if mode == "ansi":
            texts.append(_HIGHLIGHT.sub(r"[\1]", str(drawn)).strip("\n"))
        frames = [drawn] if mode == "rgb_array" else [observation] if is_frame(space) else []
        parts = [part for text in texts for part in as_parts(text)] + [read_image(frame).part() for frame in frames]
        return joined_parts(parts, "\n\n")


def adapt(target: str | gymnasium.Env[Any, Any], options: dict[str, Any]) -> type[FromGymnasium]:
    if isinstance(target, str):
        spec = _find(target)
        creator = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
        keywords = read_options(options, _OWN | {"max_episode_steps": spec.max_episode_steps}, creator)
        settings = {name: keywords.pop(name) for name in _OWN}
        make = functools.partial(gymnasium.make, spec.id, **keywords)
    else:
        settings, make = read_options(options, _OWN), functools.partial(copy.deepcopy, target)
    with OwnRandom(0).run(make) as env:
        if not isinstance(env.action_space, spaces.Text | spaces.Discrete):
            raise UsageError(f"A model can act in a Text or a Discrete space, not in {_described(env.action_space)}.")
        if env.render_mode == "rgb_array" or is_frame(env.observation_space):
            require_extra("images", "PIL")
        elif not _is_readable(env.observation_space):
            raise UsageError(
                f"A model can read text, discrete spaces and pictures, not {_described(env.observation_space)}. "
                'Show it the game with render_mode="rgb_array", or describe it in words with '
                "gymnasium.wrappers.TransformObservation, and pass that Env."
            )
        if env.render_mode == "human":
            raise UsageError('render_mode="human" draws a window, which a model cannot see. Use "rgb_array" or "ansi".')
        if env.render_mode not in (None, *(modes := env.metadata.get("render_modes") or [env.render_mode])):
            raise unknown_name("render_mode", str(env.render_mode), modes)
    return type("Adapted", (FromGymnasium,), {"make": make, "settings": settings})


def _find(target: str) -> gymnasium.envs.registration.EnvSpec:
    module, _, id_ = target.rpartition(":")
    if module:
        importlib.import_module(module)
    versions = [spec for spec in gymnasium.registry.values() if id_ in (spec.id, spec.id.rpartition("-v")[0])]
    if not versions:
        raise unknown_id("gymnasium environment", id_, gymnasium.registry)
    return max(versions, key=lambda spec: spec.version or 0)


def _is_readable(space: gymnasium.Space[Any]) -> bool:
    if isinstance(space, spaces.Tuple | spaces.Dict):
        return all(map(_is_readable, space.values() if isinstance(space, spaces.Dict) else space))
    return isinstance(space, spaces.Text | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)


def _described(space: gymnasium.Space[Any]) -> str:
    return f"a {type(space).__name__} of shape {space.shape}" if space.shape else f"{space!s:.100}"


def _how_to_act(space: gymnasium.Space[Any]) -> str:
    if not isinstance(space, spaces.Discrete):
        return ""
    return f"End each reply with your action, a whole number from {space.start} to {space.start + space.n - 1}."
