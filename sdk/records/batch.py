"""Defines `Batch`, which holds episodes and gives their groups, their advantages, and tensors for a trainer."""

import inspect
import os
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, overload

from tokengym.errors import UsageError, require_extra, unknown_name
from tokengym.sdk.records import notebook
from tokengym.sdk.records.credit import Advantage, Credit, by_episode, by_turn, group_indices
from tokengym.sdk.records.files import FilePath, read_episodes
from tokengym.sdk.records.layouts import Layout, plan, tensors
from tokengym.sdk.records.logprob_modes import modes_of
from tokengym.sdk.records.output import Output
from tokengym.sdk.records.rows import Rows
from tokengym.sdk.records.search import Search, Within
from tokengym.sdk.records.trajectory import Trajectory
from tokengym.sdk.types import LogprobMode

if TYPE_CHECKING:
    import pandas
    import torch

# These are set here because notebook.py imports the record.
Trajectory.__repr__ = notebook.episode_repr  # type: ignore[method-assign, assignment]
Trajectory._repr_html_ = notebook.episode_html  # type: ignore[attr-defined]


class Batch(Sequence[Trajectory]):
    """A sequence of episodes, as `rollout` and `load` return it. It can be indexed, sliced, and joined with `+`."""

    _searched: Sequence[Trajectory] = ()
    """If a search found these episodes, all those that it looked through. Advantages are taken among them."""

    def __init__(self, trajectories: Iterable[Trajectory] = ()) -> None:
        self._trajectories = list(trajectories)

    @overload
    def __getitem__(self, index: int) -> Trajectory: ...
    @overload
    def __getitem__(self, index: slice) -> "Batch": ...
    def __getitem__(self, index: int | slice) -> "Trajectory | Batch":
        return self._part(self._trajectories[index]) if isinstance(index, slice) else self._trajectories[index]

    def __len__(self) -> int:
        return len(self._trajectories)

    def __add__(self, other: Iterable[Trajectory]) -> "Batch":
        return self._part([*self, *other], other._searched if isinstance(other, Batch) else ())

    def __repr__(self) -> str:
        rewards = [episode.reward for episode in self if episode.reward is not None]
        mean = f", mean reward {statistics.fmean(rewards):.3f}" if rewards else ""
        return f"<Batch of {len(self)} episodes in {len(self.groups)} groups{mean}, {len(self) - len(rewards)} errors>"

    def _repr_html_(self) -> str:
        return notebook.batch_html(self, repr(self))

    @property
    def groups(self) -> list["Batch"]:
        """One batch for each group. A group is the episodes that played the same task in the same run."""
        return [self._part(self[index] for index in members) for members in group_indices(self)]

    def seat(self, name: str | None) -> "Batch":
        """Return the records of one seat. None is the main seat."""
        return self._part(episode for episode in self if episode.seat == name)

    def search(self, text: str, *, within: Within = "all") -> "Batch":
        """Return the episodes whose messages or calls hold `text`, in any case.

        `within` narrows it to the `prompt`, to what the model `said`, `thought` or `called`, or to what was `returned`.
        `arguments` is the values in its calls. Each episode keeps the advantage that it has in this batch.
        """
        wanted = Search(text, within)
        return self._part(filter(wanted.finds, self), self._trajectories)

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a table with a row for each episode: its place, reward, advantage, sizes, task and metrics.

        The advantage is empty where some of the episode's group is missing, as it may be in a slice.
        """
        sizes = Counter((episode.run_id, episode.group) for episode in self._whole())
        advantages = [
            advantage if sizes[episode.run_id, episode.group] >= (episode.run.group_size or 0) else None
            for episode, advantage in zip(self, self.advantages(), strict=True)
        ]
        return notebook.data_frame(self, advantages)

    @property
    def logprob_mode(self) -> LogprobMode:
        """`raw` if the logprobs are the model's own, and `processed` if they come after temperature, top-p and top-k.

        Where sampling changed nothing the two agree, and this says `raw`. A batch that mixes them is `unknown`.
        """
        modes = modes_of(episode for episode in self if episode.reward is not None) or {"raw"}
        return modes.pop() if len(modes) == 1 else "unknown"

    def advantages(self, *, normalize: bool = False) -> list[float]:
        """Return each episode's reward minus the mean reward of the others in its group.

        An error, or an episode that is alone in its group, gets 0. `normalize` divides by the sample standard deviation
        of the group's rewards, plus 1e-6.
        """
        return self._credit(by_episode, normalize)

    def to_torch(
        self,
        *,
        normalize: bool = False,
        pad_token_id: int = 0,
        off_policy: bool = False,
        logprob_mode: Literal["raw", "processed"] | None = None,
        credit: Credit = "episode",
        advantages: "Sequence[Advantage] | torch.Tensor | None" = None,
        weight_steps: bool = False,
        routed_experts: bool = False,
    ) -> dict[str, "torch.Tensor"]:
        """Return tensors to train on, with one right-padded row for each segment of each scored episode.

        `input_ids`, `attention_mask`, `loss_mask`, `logprobs`, `advantages` and `temperature` are [row, token], and the
        last three belong to the token at their own position. `episode[row]` indexes this batch, and the `weight[row]`
        of an episode's rows sum to 1. Kept sets, a teacher's scores and images add tensors of their own.

        `tokengym.training.logprobs(model, data)` gives a trainer's side of `logprobs`. Episodes are refused if their
        logprobs are not from the distribution that sampled them, or if they do not say all of that distribution.

        Args:
            normalize: Divide each advantage by the standard deviation of its group's rewards.
            pad_token_id: The token that fills a row after its end.
            off_policy: Accept flattened records, which have no logprobs.
            logprob_mode: Which kind your trainer computes by itself. The other kind is refused, and this kind is taken
                even where it would be refused by default.
            credit: With `turn`, a turn is judged by its reward to go: the episode's, less what the turns that lead to
                it had earned. Its baseline is what the others of its group had to go after as many turns.
            advantages: Your own. For each episode of the batch, give a number, or a list with one for each of its
                turns, or for each of its trained tokens. Or give one array or tensor that is shaped like `logprobs`.
            weight_steps: Add `weight_step`, [row, token]: how many updates the policy had made when it sampled each
                token. It is -1 outside the mask, and where the record does not say.
            routed_experts: Add `routed_experts`, [row, token, layer, k] in int16: those that the engine ran on the
                token at that position. It is -1 on padding, and on a row's last token, which the engine did not read.
        """
        require_extra("local", "torch")
        rows = Rows(
            self,
            **self._credit_options(normalize, credit, advantages),
            off_policy=off_policy,
            logprob_mode=logprob_mode,
            weight_steps=weight_steps,
            routed_experts=routed_experts,
        )
        return tensors(rows, range(len(rows)), "padded", pad_token_id)

    def to_packed(
        self, max_tokens: int, *, ranks: int = 1, model: Any = None, share_prefixes: bool = False, **options: Any
    ) -> list[dict[str, "torch.Tensor"]]:
        """Return the rows of `to_torch(**options)` end to end with no padding, in micro-batches of up to `max_tokens`.

        Each [row, token] tensor becomes [1, token]. `position_ids` start again with each row, and row `i` is
        `cu_seqlens[i]:cu_seqlens[i + 1]`. `seq_idx` holds the number of each token's row, which is how Mamba's kernels
        take the boundaries. A row is never cut: a longer one is an error.

        Give the transformers `model` that you train, and four short forward passes test that it keeps the rows apart
        when it is called with `position_ids`, `seq_idx` and `use_cache=False`. If it does not, that is an error.

        With `share_prefixes`, `tokengym.training.logprobs` computes the tokens that rows begin with in common only
        once, and `max_tokens` counts them once. The rows stay whole, and `same_as` names each token's first copy.

        Rank `r` takes `[r::ranks]`. All get as many micro-batches, and tokens that differ by at most one row's. A rank
        with too few rows gets a filler of two tokens that trains nothing, whose `episode` is -1.
        """
        require_extra("local", "torch")
        for name, value in ("max_tokens", max_tokens), ("ranks", ranks):
            if not isinstance(value, Integral) or value < 1:
                raise UsageError(f"`{name}` must be a whole number of at least 1, not {value!r}.")
        valid = inspect.signature(self.to_torch).parameters
        for name in options.keys() - valid:
            raise unknown_name("option", name, ["ranks", "model", "share_prefixes", *valid])
        options.pop("pad_token_id", None)
        if model is not None:
            from tokengym.sdk.records.attention import check_sharing
            from tokengym.sdk.records.packing_check import check_packing

            (check_sharing if share_prefixes else check_packing)(model)
        credit = {name: options.pop(name) for name in ("normalize", "credit", "advantages") if name in options}
        rows = Rows(self, **self._credit_options(**credit), **options)
        if rows and (row := max(rows, key=lambda row: row.length)).length > max_tokens:
            episode = self[row.episode]
            raise UsageError(
                f"Episode {row.episode} (task {episode.task_id}, group {episode.group}, sample {episode.sample}) has a "
                f"row of {row.length:,} tokens, and max_tokens is {max_tokens:,}. Raise it, or play with `max_context`."
            )
        layout: Layout = "shared" if share_prefixes else "packed"
        passes = zip(*plan(rows, max_tokens, ranks, layout), strict=True)
        return [tensors(rows, numbers, layout) for each_pass in passes for numbers in each_pass]

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a trajectory file that `sdk.load` reads back as this batch. It appears whole or not at all."""
        output = Output(path)
        if output.has_content and not overwrite:
            raise UsageError(f"{output.path} exists. Pass overwrite=True to replace it.")
        output.replace_with(self)

    def _whole(self) -> Sequence[Trajectory]:
        """Return these episodes together with those that a search left out."""
        return list({id(each): each for each in [*self._searched, *self]}.values()) if self._searched else self

    def _credit(self, method: Callable[[Sequence[Trajectory], bool], list[Any]], normalize: bool) -> list[Any]:
        found = dict(zip(map(id, whole := self._whole()), method(whole, normalize), strict=True))
        return [found[id(episode)] for episode in self]

    def _credit_options(self, normalize: bool = False, credit: Credit = "episode", advantages: Any = None) -> Any:
        """Return the options of `Rows` that decide advantages. By itself it would compare only a search's matches."""
        if self._searched and advantages is None and credit in ("episode", "turn"):
            return {"advantages": self._credit(by_turn if credit == "turn" else by_episode, normalize)}
        return {"normalize": normalize, "credit": credit, "advantages": advantages}

    def _part(self, episodes: Iterable[Trajectory], searched: Sequence[Trajectory] = ()) -> "Batch":
        """Make a batch of episodes that keep this one's baselines, and those in `searched`."""
        batch = Batch(episodes)
        batch._searched = [*self._searched, *searched] if searched else self._searched
        return batch


@overload
def load(path: FilePath, *, stream: Literal[False] = False) -> Batch: ...
@overload
def load(path: FilePath, *, stream: Literal[True]) -> Iterator[Trajectory]: ...
def load(path: FilePath, *, stream: bool = False) -> Batch | Iterator[Trajectory]:
    """Read a trajectory file, which may be gzipped, and return its episodes in the file's order.

    With `stream`, return an iterator that reads one episode at a time, so that a file of any size fits in memory.
    """
    return read_episodes(path) if stream else Batch(read_episodes(path, together=True))


def in_order(records: Iterable[Trajectory]) -> Batch:
    """Return the records as a batch, sorted by group, sample and seat."""
    return Batch(sorted(records, key=lambda record: (record.group, record.sample, record.seat or "")))
