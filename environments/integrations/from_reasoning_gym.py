"""Adapts `reasoning-gym:NAME`. An episode is one question and one reply, whose `<answer>` the data set scores."""

import functools
import random
from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar

import msgspec
import reasoning_gym
from reasoning_gym.factory import DATASETS
from reasoning_gym.utils import SYSTEM_PROMPTS, extract_answer

from tokengym.environments.core.deadline import TimedOut, call_tool
from tokengym.environments.core.messages import Message, Reply, text_of
from tokengym.environments.integrations.evaluated_answers import without_running_code
from tokengym.environments.integrations.schemes import read_options, unknown_id
from tokengym.environments.integrations.seeded import OwnRandom, Seed, SeededEnvironment, draw_seed
from tokengym.errors import UsageError

SCORING_SECONDS = 30.0
_ENTRIES_OF_A_SEED = 64  # some data sets read large files each time that they are made
_LONGEST_ANSWER = 100_000


class DatasetEntry(Seed):
    """`create_dataset(name, seed=seed, size=64)[index]`, or of a larger size for a later index."""

    index: Annotated[int, msgspec.Meta(ge=0, lt=10**6)] = 0


class FromReasoningGym(SeededEnvironment):
    task: DatasetEntry
    entry_of: ClassVar[Callable[[int, int], tuple[Any, dict[str, Any]]]]
    system: ClassVar[str]

    @classmethod
    def tasks(cls, options: Any, split: str, rng: random.Random) -> Iterator[DatasetEntry]:
        seed = draw_seed(split, rng)
        return (DatasetEntry(seed, index) for index in range(_ENTRIES_OF_A_SEED))

    def prompt(self) -> list[Message]:
        # In turn, which also lets the first of a group make the entry for the rest.
        data, entry = self.random.run(type(self).entry_of, self.task.seed, self.task.index)
        self._scorer, self._entry = without_running_code(data), entry
        system = [{"role": "system", "content": self.system}] * bool(self.system)
        return [*system, {"role": "user", "content": self._entry["question"]}]

    async def reward(self, transcript: list[Message]) -> float:
        last = next((message for message in reversed(transcript) if message["role"] == "assistant"), {})
        text, self._score = text_of(last.get("content"))[-_LONGEST_ANSWER:], 0.0
        self._given = extract_answer(text[: text.rfind("</answer>") + len("</answer>")])
        try:
            arguments = {"answer": self._given, "entry": self._entry}
            self._score = await call_tool(self, self._scorer, arguments, SCORING_SECONDS)
        except TimedOut:
            self.add_note("unscored", f"Scoring this answer took more than {SCORING_SECONDS:g} s.")
        except Exception as error:  # an answer that breaks its scorer is wrong, and must not escape the baseline
            self.add_note("unscored", f"{type(error).__name__}: {error}")
        return self._score

    def metrics(self) -> dict[str, float]:
        return {"won": self._score >= 1, "answered": self._given is not None}

    def solve(self, rng: random.Random) -> Reply:
        known = self._entry["answer"]
        return Reply("This data set holds no answers." if known is None else f"<answer>{known}</answer>")


def adapt(target: str, options: dict[str, Any]) -> type[FromReasoningGym]:
    if target not in DATASETS:
        raise unknown_id("reasoning-gym data set", target, DATASETS)
    if target == "composite":
        raise UsageError("Mix reasoning-gym's data sets with Tasks.mix or --mix, in place of `composite`.")
    if target == "game_of_life_halting":
        raise UsageError(
            "reasoning-gym's game_of_life_halting cannot be trained on or measured: its scorer takes any answer that "
            "is not empty for the right one. Choose another data set, such as game_of_life."
        )
    for name in options.keys() & {"seed", "size"}:
        raise UsageError(f"{name!r} is no option here: the run's `seed` and `tasks` choose the entries.")
    config = read_options(options, {"system": SYSTEM_PROMPTS["default"]}, DATASETS[target][1])
    system = config.pop("system")

    @functools.lru_cache(4)
    def data_of(seed: int, size: int) -> Any:
        return OwnRandom(seed).run(reasoning_gym.create_dataset, target, seed=seed, size=size, **config)

    @functools.lru_cache(256)
    def entry_of(seed: int, index: int) -> tuple[Any, dict[str, Any]]:
        data = data_of(seed, max(_ENTRIES_OF_A_SEED, 2 ** index.bit_length()))
        return data, OwnRandom((seed + index) % 2**32).run(data.__getitem__, index)

    entry_of(0, 0)
    return type("Adapted", (FromReasoningGym,), {"entry_of": entry_of, "system": system})
