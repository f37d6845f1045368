"""Posterior draws from many chains: their labels, their modes, and the start that fits them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import expit, log_expit

from jti.apps.structure.assumptions import MAX_ALPHA
from jti.apps.structure.summed.copula import Copula, fit_copula
from jti.apps.structure.summed.model import Layers, Ridges, for_copulas
from jti.support.trees import take

CHAINS = 32
APART = 3.0  # the squared distance between modes, in multiples of one mode's total variance
_RIDGES = 4  # a move is shared between them, so more would each gain less
_DRIFT = 3.5  # in standard errors


def _pairing(anchor: np.ndarray, ancestry: np.ndarray) -> np.ndarray:
    return linear_sum_assignment(anchor @ ancestry.T, maximize=True)[1]


def squared_distance(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.sum((one - other[_pairing(one, other)]) ** 2))


def _halves(draws: np.ndarray) -> np.ndarray:
    """Means by quantity, half of the window, and chain."""
    return draws.reshape(-1, 2, draws.shape[-1] // 2 // CHAINS, CHAINS).mean(2)


def _outermost_first(means: np.ndarray) -> tuple[list[int], np.ndarray]:
    """An order in which each population is the farthest from the mean of those left.

    Also returns those offsets, along which no later population reaches as far.
    """
    left, order, offsets = list(range(len(means))), [], []
    while left:
        centred = means[left] - means[left].mean(0)
        farthest = int(np.argmax((centred**2).sum(1)))
        order.append(left.pop(farthest))
        offsets.append(centred[farthest])
    return order, np.array(offsets)


@dataclass(frozen=True)
class Cloud:
    """A window's draws, by kept draw and then chain on the last axis."""

    values: Layers[np.ndarray]
    ratios: np.ndarray  # their log ratios to the start that proposed them
    heights: np.ndarray  # their log densities
    along: np.ndarray  # their places on that start's ridges

    @cached_property
    def log_ancestry(self) -> np.ndarray:
        sticks = self.values.ancestry
        ends = np.zeros_like(sticks[:1])
        left = np.vstack([ends, log_expit(-sticks).cumsum(0)])
        return left + np.vstack([log_expit(sticks), ends])

    @cached_property
    def ancestry(self) -> np.ndarray:
        """By population, individual, draw and chain."""
        return np.exp(self.log_ancestry).reshape(*self.log_ancestry.shape[:2], -1, CHAINS)

    @cached_property
    def chain_means(self) -> np.ndarray:
        return np.moveaxis(self.ancestry.mean(2, dtype=float), -1, 0)

    @property
    def chain_heights(self) -> np.ndarray:
        return self.heights.reshape(-1, CHAINS).mean(0)

    @cached_property
    def scatter(self) -> float:
        """The total variance of the ancestries within a chain."""
        return float(self.ancestry.var(2, ddof=1).sum() / CHAINS)

    @property
    def is_steady(self) -> bool:
        """Whether the chains have stopped drifting together, along a ridge or in any summary."""
        purity, thinness = np.exp(2 * self.log_ancestry), self.log_ancestry.clip(-20)
        totals = (part.sum((0, 1)) for part in (self.values.alpha, purity, thinness))
        shifts = np.diff(_halves(np.vstack([self.along, self.heights, *totals])), axis=1)[:, 0]
        return bool((np.abs(shifts.mean(1)) <= _DRIFT * shifts.std(1) / CHAINS**0.5).all())

    def near(self, ancestry: np.ndarray) -> np.ndarray:
        """The chains that are in the same mode as `ancestry`."""
        distances = [squared_distance(ancestry, mean) for mean in self.chain_means]
        return np.array(distances) < APART * self.scatter

    def of_chains(self, chains: np.ndarray, rng: np.random.Generator) -> Cloud:
        """Only those chains, repeated to fill every place, and shaken as far as a chain moves.

        A start fitted to bare copies is so narrow that they never part, and its bounds are false.
        """
        columns = np.add.outer(range(0, len(self.ratios), CHAINS), np.resize(chains, CHAINS))
        fields = self.values, self.ratios, self.heights, self.along
        values, *rest = take(fields, np.s_[..., columns.ravel()])

        def shaken(copies: np.ndarray, everyone: np.ndarray) -> np.ndarray:
            variance = everyone.reshape(*everyone.shape[:2], -1, CHAINS).var(2).mean(2)
            spread = np.sqrt(variance * (1 - len(chains) / CHAINS))[..., None]
            return copies + spread * rng.standard_normal(copies.shape, np.float32)

        return Cloud(Layers._make(map(shaken, values, self.values)), *rest)

    def fitted(self, alpha: float | None, concentration: float) -> tuple[Layers[Copula], Ridges]:
        """The ridges are the principal axes of each chain's two halves, whose means are slow."""
        of_alpha = fit_copula(self.values.alpha, 1.0)
        values = for_copulas(self.values, None if alpha else of_alpha)
        typical = alpha or MAX_ALPHA * expit(float(np.median(values.alpha)))
        start = Layers(
            fit_copula(values.ancestry, typical),
            fit_copula(values.frequencies, concentration),
            of_alpha,
        )
        means = [_halves(part.inverse(own)) for part, own in zip(start, values)]
        rows = np.vstack(means).reshape(-1, 2 * CHAINS)
        rows -= rows.mean(1, keepdims=True)
        squares, vectors = np.linalg.eigh(rows.T @ rows)
        squares, vectors = np.maximum(squares[-_RIDGES:], 1e-6), vectors[:, -_RIDGES:]
        parts = np.split(rows @ vectors / np.sqrt(squares), np.cumsum(list(map(len, means))))
        axes = (part.reshape(*own.shape, -1) for part, own in zip(parts, start))
        return start, Ridges(Layers._make(axes), np.maximum(squares / len(vectors), 1))

    def relabelled(self) -> tuple[Cloud, np.ndarray, np.ndarray]:
        """With every chain's labels matched to their mean's; that mean, and its affinities."""
        mean = self.chain_means[0]
        for _ in range(3):
            pairings = np.array([_pairing(mean, one) for one in self.chain_means])
            mean = np.take_along_axis(self.chain_means, pairings[..., None], 1).mean(0)
        order, offsets = _outermost_first(mean)
        labels = np.tile(pairings.T[order], len(self.ratios) // CHAINS)[:, None]
        logs, frequencies = (
            np.take_along_axis(part, labels, 0)
            for part in (self.log_ancestry, self.values.frequencies)
        )
        sticks = logs[:-1] - np.logaddexp.accumulate(logs[:0:-1])[::-1]
        cloud = replace(self, values=Layers(sticks, frequencies, self.values.alpha))
        return cloud, mean[order], offsets / (np.exp(logs).var(2).mean() + 1e-12)
