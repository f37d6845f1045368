"""Moves of individuals who hold one another in place, such as relatives.

A Gibbs sweep moves one individual at a time, so it never makes these moves. The candidates are the
branches of a tree that joins each population's members by the alleles that set them apart.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from jti.apps.structure.peaks import Landscape

MAX_LEAVES = 1500  # a tree's time and memory grow as the square of this
PAIRED_MOVES = 16  # the best of the moves that fail alone, which are then tried two at a time
ROWS_AT_ONCE = 256  # keeps each array operation short, since Ctrl-C waits for it


class _Move(NamedTuple):
    gain: float
    members: list[int]
    target: int


def _batches(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, len(rows) // ROWS_AT_ONCE + 1)


def _deviations(rng: np.random.Generator, landscape: Landscape, members: np.ndarray) -> np.ndarray:
    """Unit vectors from the population's frequencies, with loci weighted afresh for each tree."""
    loci = landscape.genotypes.numbered[1]
    alleles, copies = np.split(landscape.counts[members], [len(loci)], 1)
    frequencies = alleles.sum(0) / np.maximum(copies.sum(0), 1)[loci]
    weights = (0.5 + rng.random(len(copies.T)))[loci] / np.sqrt(frequencies + 1e-9)
    deviations = (alleles - copies[:, loci] * frequencies) * weights.astype(np.float32)
    return deviations / (np.linalg.norm(deviations, axis=1, keepdims=True) + 1e-9)


def _tree(
    rng: np.random.Generator, landscape: Landscape, members: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The leaves, and the two children of each branch, numbered as SciPy does."""
    deviations = _deviations(rng, landscape, members)
    if len(members) > MAX_LEAVES:  # a block's members are those with a close relative
        closest = [np.partition(part @ deviations.T, -2)[:, -2] for part in _batches(deviations)]
        kept = np.argsort(-np.concatenate(closest))[:MAX_LEAVES]
        members, deviations = members[kept], deviations[kept]
    likeness = np.vstack([part @ deviations.T for part in _batches(deviations)])
    distances = squareform(np.maximum(1 - likeness, 0), checks=False)
    return members, hierarchy.linkage(distances, "average")[:, :2].astype(int)


def _cohesive_moves(
    rng: np.random.Generator, landscape: Landscape, owners: np.ndarray
) -> Iterator[_Move]:
    """Moves of a branch that do better than moving either half of it."""
    table, sizes = landscape.table(owners), np.bincount(owners, minlength=landscape.populations)
    targets = [*np.flatnonzero(sizes), *np.flatnonzero(sizes == 0)[:1]]  # the empty are all alike
    for source in np.flatnonzero(sizes > 1):
        leaves, children = _tree(rng, landscape, np.flatnonzero(owners == source))
        members, counts = [[leaf] for leaf in leaves], list(landscape.counts[leaves])
        for left, right in children:
            members.append(members[left] + members[right])
            counts.append(counts[left] + counts[right])
        batches = _batches(np.array(counts))

        def change(row: np.ndarray, sign: int, batches: list[np.ndarray] = batches) -> np.ndarray:
            after = [landscape.log_marginal(row + sign * batch) for batch in batches]
            return np.concatenate(after) - landscape.log_marginal(row)

        leaving = change(table[source], -1)
        for target in (target for target in targets if target != source):
            gains = leaving + change(table[target], 1)
            for node in len(leaves) + np.flatnonzero(gains[len(leaves) :] > gains[children].max(1)):
                yield _Move(gains[node], members[node], target)


def _after(owners: np.ndarray, *moves: _Move) -> np.ndarray:
    owners = owners.copy()
    for move in moves:
        owners[move.members] = move.target
    return owners


def block_neighbours(
    rng: np.random.Generator, landscape: Landscape, owners: np.ndarray, reach: float
) -> Iterator[np.ndarray]:
    """Partitions that differ from `owners` by one or two blocks, and lose under `reach` nats."""
    moves = sorted(_cohesive_moves(rng, landscape, owners), key=lambda move: -move.gain)
    yield from (_after(owners, move) for move in moves if move.gain > -reach)
    # Two blocks that will not share a population can still change places.
    failed = [move for move in moves if move.gain <= -reach][:PAIRED_MOVES]
    lowest = landscape.log_likelihood(owners) - reach
    for one, other in itertools.combinations(failed, 2):
        linked = one.target == owners[other.members[0]] or other.target == owners[one.members[0]]
        if linked or one.target == other.target:
            moved = _after(owners, one, other)
            if landscape.log_likelihood(moved) > lowest:
                yield moved
