"""Packs training rows into micro-batches under a token budget. Every trained token lands in exactly one.

Rows that begin alike, as the rollouts of a group do, become one tree, so a shared prefix is computed once. A token of
a tree keeps its position and sees only its ancestors, which gives the same logits as its row alone would.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from tokengym.sdk.records.spreading import spread

# Attention is quadratic in a tree's size, so sharing has to be worth it.
_MIN_SHARED = 0.2
_MAX_GROWTH = 4

Indices = NDArray[np.int64]


@dataclass
class MicroBatch:
    input_ids: torch.Tensor
    """[trees, width], padded on the right."""
    position_ids: torch.Tensor
    subtree_ends: torch.Tensor | None
    """Token j is seen by tokens j to `subtree_ends[j]`, exclusive. None where no tree branches."""
    sources: torch.Tensor
    """For each trained token, where in the flattened `input_ids` it is predicted."""
    targets: torch.Tensor
    origin: tuple[torch.Tensor, torch.Tensor]
    """For each trained token, its row and column in what was packed."""


@dataclass
class _Row:
    index: int
    tokens: Indices
    """Up to the last trained token: what follows cannot change the loss."""
    trained: Indices


@dataclass
class _Tree:
    size: int = 0
    rows: list[_Row] = field(default_factory=list)
    paths: list[Indices] = field(default_factory=list)
    """For each row, the places of its input tokens."""

    def shared_with(self, row: _Row) -> int:
        """Rows come sorted, so none has more in common with this one than the last."""
        last = self.rows[-1].tokens
        length = min(len(last), len(row.tokens)) - 1
        differences = np.flatnonzero(last[:length] != row.tokens[:length])
        return int(differences[0]) if len(differences) else length

    def add(self, row: _Row, shared: int) -> None:
        new = np.arange(self.size, self.size + len(row.tokens) - 1 - shared)
        self.paths.append(np.concatenate([self.paths[-1][:shared], new]) if shared else new)
        self.rows.append(row)
        self.size += len(new)


def pack(
    token_ids: Sequence[Sequence[int]],
    loss_masks: Sequence[Sequence[int]],
    budget: int,
    *,
    share_prefixes: bool,
    rank: int = 0,
    ranks: int = 1,
) -> tuple[list[MicroBatch], list[MicroBatch]]:
    """This rank's micro-batches, and a filler for each that other ranks have more.

    They are spread as `Batch.to_packed` spreads rows, but padded, since a recurrent layer would run on from one row
    into the next. `budget` includes the padding, and a longer row goes alone.
    """
    rows = []
    for index in sorted(range(len(token_ids)), key=lambda index: list(token_ids[index])):
        trained = np.flatnonzero(loss_masks[index][1:]) + 1
        if len(trained):
            rows.append(_Row(index, np.array(token_ids[index][: trained[-1] + 1]), trained))

    trees: list[_Tree] = []
    for row in rows:
        length = len(row.tokens) - 1
        shared = trees[-1].shared_with(row) if trees and share_prefixes else 0
        if shared < _MIN_SHARED * length or trees[-1].size + length - shared > min(budget, _MAX_GROWTH * length):
            trees.append(_Tree())
            shared = 0
        trees[-1].add(row, shared)

    share = spread([tree.size for tree in trees], budget, ranks, padded=True)[rank]
    own = [_collate([trees[number] for number in numbers]) for numbers in share if numbers]
    return own, [_collate([min(trees, key=lambda tree: tree.size)]) for numbers in share if not numbers]


def _collate(trees: list[_Tree]) -> MicroBatch:
    width = trees[0].size
    input_ids = np.zeros((len(trees), width), np.int64)
    position_ids = np.zeros_like(input_ids)
    ends = np.tile(np.arange(1, width + 1), (len(trees), 1))
    columns = []
    for line, tree in enumerate(trees):
        for row, path in zip(tree.rows, tree.paths, strict=True):
            input_ids[line, path] = row.tokens[:-1]
            position_ids[line, path] = np.arange(len(path))
            ends[line, path] = np.maximum(ends[line, path], path[-1] + 1)
            source = line * width + path[row.trained - 1]
            columns.append(np.stack([source, row.tokens[row.trained], np.full_like(source, row.index), row.trained]))
    sources, targets, rows, places = torch.from_numpy(np.concatenate(columns, axis=1))
    return MicroBatch(
        torch.from_numpy(input_ids),
        torch.from_numpy(position_ids),
        torch.from_numpy(ends) if any(len(tree.rows) > 1 for tree in trees) else None,
        sources,
        targets,
        (rows, places),
    )
