"""Exact heights of partitions in the no-admixture model, and climbs to their peaks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import gammaln, log_softmax

from jti.apps.structure.genotypes import Genotypes
from jti.apps.structure.gibbs import marginal_of

LEAST_GAIN = 1e-6  # above rounding, so that a climb does not wander between exact ties


class Peak(NamedTuple):
    """A partition that no move of one individual improves."""

    owners: np.ndarray  # each individual's population
    height: float  # log p(genotypes, partition), with every labelling counted
    log_shares: np.ndarray  # each individual's chances, with the others held in place

    @property
    def log_mass(self) -> float:
        """With its surroundings, as if individuals strayed independently."""
        return self.height - self.log_shares.max(1).sum()


def in_order(owners: np.ndarray) -> np.ndarray:
    """The same partition, with populations numbered by their first members."""
    _, first, inverse = np.unique(owners, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first)).astype(np.int8)[inverse]


class Landscape:
    """The partitions of some genotypes into at most `populations` parts."""

    def __init__(self, genotypes: Genotypes, populations: int, concentration: float) -> None:
        self.genotypes, self.populations = genotypes, populations
        self.counts = genotypes.counts
        self._marginal = marginal_of(genotypes, concentration)
        self._prior_counts, self._signs = genotypes.dirichlet(concentration)
        # An individual's first, second, ... copy in each column of the counts.
        self._copies = [
            sparse.csr_array(self.counts > earlier).astype(float)
            for earlier in range(int(self.counts.max()))
        ]
        self._climbed: dict[bytes, Peak] = {}

    def table(self, owners: np.ndarray) -> np.ndarray:
        """Counts, with a row for each population."""
        return np.eye(self.populations, dtype=np.float32)[owners].T @ self.counts

    def log_marginal(self, rows: np.ndarray) -> np.ndarray:
        """The log chance of each row of counts, as one population."""
        return self._marginal.rising[self._marginal.kinds, rows.astype(np.int32)] @ self._signs

    def log_likelihood(self, owners: np.ndarray) -> float:
        return float(self.log_marginal(self.table(owners)).sum())

    def climb(self, owners: np.ndarray) -> Peak:
        """Makes the best move of one individual, until none gains."""
        owners = in_order(owners)
        if (start := owners.tobytes()) not in self._climbed:
            self._climbed[start] = self._climb(owners)
        return self._climbed[start]

    def _climb(self, owners: np.ndarray) -> Peak:
        table, everyone = self.table(owners), np.arange(len(owners))
        chances = np.column_stack(
            [self._log_predictive(row, owners == k) for k, row in enumerate(table)]
        )
        while (gains := chances - chances[everyone, owners, None]).max() > LEAST_GAIN:
            mover, new = divmod(int(gains.argmax()), self.populations)
            old, owners[mover] = owners[mover], new
            for k, sign in ((old, -1), (new, 1)):
                table[k] += sign * self.counts[mover]
                chances[:, k] = self._log_predictive(table[k], owners == k)
        empty = self.populations - len(np.unique(owners))
        labellings = gammaln(self.populations + 1) - gammaln(empty + 1)
        log_prior = labellings - len(owners) * np.log(self.populations)
        return Peak(owners, self.log_marginal(table).sum() + log_prior, log_softmax(chances, 1))

    def _log_predictive(self, row: np.ndarray, inside: np.ndarray) -> np.ndarray:
        """Each individual's log chance in one population, given its other members."""
        total = np.zeros(len(inside))
        for earlier, copies in enumerate(self._copies):
            before = np.stack([row + earlier, np.maximum(row - 1 - earlier, 0)])
            joining, staying = (copies @ (self._signs * np.log(self._prior_counts + before)).T).T
            total += np.where(inside, staying, joining)
        return total
