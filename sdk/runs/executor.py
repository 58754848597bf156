"""Where an episode is played. The scheduler knows only `Executor`, and an episode is the same wherever it plays."""

from typing import NamedTuple, Protocol

from tokengym.sdk.agents.episode import Agent
from tokengym.sdk.agents.playing import play
from tokengym.sdk.episodes.rescoring import score_again
from tokengym.sdk.episodes.scoring import Played
from tokengym.sdk.episodes.state import Players
from tokengym.sdk.options import RolloutOptions
from tokengym.sdk.policies.teacher import Teacher
from tokengym.sdk.records.trajectory import Trajectory
from tokengym.sdk.runs.sources import EnvLike, Sources, WithOwnAgent


class Job(NamedTuple):
    """All that an executor needs to know of a run."""

    env: EnvLike | None
    players: Players
    agent: Agent | None
    options: RolloutOptions


class Executor(Protocol):
    async def play(self, blank: Trajectory, env: str) -> Played:
        """Play the episode that `blank` names, or score it again if it has a `replay`.

        `env` is its environment's key in `Sources`.
        """


class OnThisLoop:
    def __init__(self, job: Job, sources: Sources) -> None:
        self._job, self._sources = job, sources

    async def play(self, blank: Trajectory, env: str) -> Played:
        job, source = self._job, await self._sources.get(env)
        if blank.replay:
            return await score_again(blank, source.open, job.options.env_timeout)
        agent = source.agent if isinstance(source, WithOwnAgent) else job.agent
        return await play(blank, job.players, agent, source.open, job.options.env_timeout)


class WithTeacher:
    """Has a teacher score each episode that another executor has played."""

    def __init__(self, executor: Executor, teacher: Teacher) -> None:
        self._executor, self._teacher = executor, teacher

    async def play(self, blank: Trajectory, env: str) -> Played:
        played = await self._executor.play(blank, env)
        for record in played.records:
            # Another policy's seat may have another vocabulary. An error is scored only if it may yet get a reward.
            if record.seat not in record.run.seats and (record.reward is not None or played.records[-1].replay):
                await self._teacher.score_or_note(record)
        return played
