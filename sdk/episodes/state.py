"""All that an episode holds while it is played: a tree for each seat, and its environment."""

import secrets
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from tokengym.environments.core.session import Session
from tokengym.sdk.episodes.environment import EnvDriver
from tokengym.sdk.episodes.tree import Tree
from tokengym.sdk.policies.base import Completer
from tokengym.sdk.records.trajectory import RunSettings, Trajectory


class Player(NamedTuple):
    """A policy, as one run uses it."""

    completer: Completer
    settings: RunSettings


Players: TypeAlias = Mapping[str | None, Player]
"""The player of each seat. The main seat's is under None, and also plays each seat that has none."""


class EpisodeState:
    """The seats and the environment of one episode. `blank` is the record that says which episode this is."""

    def __init__(
        self, blank: Trajectory, players: Players, session: Session | None, env_timeout: float | None, has_agent: bool
    ) -> None:
        self.blank, self.players, self.has_agent = blank, players, has_agent
        self.trees: list[Tree] = []
        """The main seat's comes first."""
        self.env = EnvDriver(session, self.trees, env_timeout, has_agent) if session else None
        self.main = self._add_tree(None, secrets.token_hex(16), (blank.run.seed, blank.group, blank.sample))

    def add_seat(self, name: str) -> Tree:
        self.main.check_in_play()
        tree = self._add_tree(name, self.main.key, (*self.main.place, "seat", name))
        tree.lead, tree.judged_tools = self.main.lead, self.main.judged_tools
        return tree

    def close(self) -> None:
        for tree in self.trees:
            tree.close()

    def _add_tree(self, name: str | None, key: str, place: tuple[object, ...]) -> Tree:
        completer, settings = self.players.get(name, self.players[None])
        completer = completer.with_solver(self.env.solve if self.env else None)
        self.trees.append(tree := Tree(completer, settings, key, name, place))
        return tree
