"""A variational search for the best partition of individuals, in the no-admixture model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import digamma, entr, gammaln, softmax

from jti.apps.structure.genotypes import Genotypes

STARTS = 16
MAX_KINDS = 16  # unlike fits that are kept and explored
BEAM = 3  # fits whose neighbours are tried, even if they are not rivals
SHARP = 0.96  # below this, chains from the prior do not freeze
RIVALRY = 15.0  # nats within which another partition must be covered too
BOUND_SLACK = 50.0  # nats that a fit may lose by holding a few individuals in the wrong place
MAX_COMPARED = 1000  # members that set a split's direction; more would hold up Ctrl-C


class Fit(NamedTuple):
    bound: float  # a lower bound on the log evidence, or as a start, its log mass beside the others
    shares: np.ndarray  # by individual and population


def aligned(shares: np.ndarray, anchor: np.ndarray) -> np.ndarray:
    """`shares` with its columns in the order that best matches `anchor`'s."""
    order = linear_sum_assignment(anchor.T @ shares, maximize=True)[1]
    return shares[:, np.append(order, np.setdiff1d(range(shares.shape[1]), order))]


def _ascend(genotypes: Genotypes, concentration: float, shares: np.ndarray) -> Fit:
    """Mean-field updates from `shares`, until they settle."""
    counts, (prior_counts, signs) = genotypes.counts, genotypes.dirichlet(concentration)
    prior_counts, signs = prior_counts[:, None], signs[:, None]
    for _ in range(100):
        table = prior_counts + counts.T @ shares.astype(np.float32)
        previous, shares = shares, softmax(counts @ (signs * digamma(table)).astype(np.float32), 1)
        if np.abs(shares - previous).max() < 0.01:
            break
    shares = shares.astype(float)
    shares /= shares.sum(1, keepdims=True)
    marginal = np.sum(signs * (gammaln(prior_counts + counts.T @ shares) - gammaln(prior_counts)))
    return Fit(marginal + entr(shares).sum() - len(shares) * np.log(shares.shape[1]), shares)


def is_sharp(genotypes: Genotypes, concentration: float, shares: np.ndarray) -> bool:
    """Whether individuals are sure of their population, once each is left out of the fit."""
    prior_counts, signs = genotypes.dirichlet(concentration)
    tables, some = (
        prior_counts + shares.T @ genotypes.counts,
        slice(None, None, len(shares) // 256 + 1),
    )
    own, fits = genotypes.counts[some], []
    for table, share in zip(tables, shares[some].T):
        others = table - own * share[:, None]
        fits.append((gammaln(others + own) - gammaln(others)) @ signs)
    return bool(softmax(fits, 0).max(0).mean() >= SHARP)


def _alike(shares: np.ndarray, other: np.ndarray) -> bool:
    """Whether two fits differ in so few individuals that they have the same splits and merges."""
    return np.abs(aligned(shares, other) - other).sum() / 2 < 0.5 + len(shares) / 50


def _distinct(fits: list[Fit]) -> list[Fit]:
    """The first of each kind."""
    kept: list[Fit] = []
    for fit in fits:
        if len(kept) <= MAX_KINDS and not any(_alike(fit.shares, other.shares) for other in kept):
            kept.append(fit)
    return kept


def _neighbours(
    rng: np.random.Generator, genotypes: Genotypes, shares: np.ndarray
) -> Iterator[np.ndarray]:
    """Starts that empty one population, and may refill it with part of another."""
    owner, sizes = shares.argmax(1), shares.sum(0)
    splits = []
    for population in np.flatnonzero(np.bincount(owner) > 1):
        members = np.flatnonzero(owner == population)
        centred = genotypes.counts[members] - genotypes.counts[members].mean(0)
        # Subpopulations lie along the leading principal components.
        some = centred[:: len(members) // MAX_COMPARED + 1]
        components = np.linalg.eigh(some @ some.T)[1][:, -3:].T @ some @ centred.T
        components /= np.linalg.norm(components, axis=1, keepdims=True) + 1e-9
        directions = [*components, *rng.normal(size=(2, len(components))) @ components]
        splits += [members[direction > 0] for direction in directions]
    spare = np.argmin(sizes) if sizes.min() < 1 else None
    for emptied in range(len(sizes)):
        if emptied == spare or sizes[emptied] >= 1:
            for part in [np.zeros(0, int), *(splits if spare in (None, emptied) else [])]:
                start = shares.copy()
                start[part], start[:, emptied] = 0, 0
                start[part, emptied] = 1
                yield start


def variational_fits(
    rng: np.random.Generator, genotypes: Genotypes, populations: int, concentration: float
) -> list[Fit]:
    """The fits that may lie near a rival partition, best first.

    It climbs from random starts, then from the neighbours of the best fits until none is new.
    """

    def at_random(count: int) -> Iterable[np.ndarray]:
        return rng.dirichlet(np.ones(populations), (count, len(genotypes.alleles)))

    starts = at_random(STARTS)
    fits: list[Fit] = []
    explored: list[np.ndarray] = []
    while True:
        fits += [_ascend(genotypes, concentration, start) for start in starts]
        fits.sort(key=lambda fit: -fit.bound)
        kinds = _distinct(fits)
        rivals = sum(fit.bound > fits[0].bound - RIVALRY for fit in kinds)
        fits = [fit for fit in fits if fit.bound >= min(kinds[-1].bound, fits[0].bound - RIVALRY)]
        fresh = [
            fit.shares
            for fit in kinds[: max(BEAM, rivals)]
            if not any(_alike(fit.shares, old) for old in explored)
        ]
        if (
            not fresh
            or rivals > MAX_KINDS
            or not is_sharp(genotypes, concentration, fits[0].shares)
        ):
            return [fit for fit in fits if fit.bound > fits[0].bound - BOUND_SLACK]
        explored.append(fresh[0])
        # One rival is a sign of more, which may be no neighbour's.
        starts = chain(_neighbours(rng, genotypes, fresh[0]), at_random(STARTS * min(rivals, 3)))
