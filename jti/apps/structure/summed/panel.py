"""The likelihood of ancestries and frequencies, by individual or by locus.

Arrays end in an axis of chains, along which a CPU vectorises, and are in float32. Their errors do
not lean one way, and the sums are in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jti.apps.structure.genotypes import Genotypes
from jti.apps.structure.gibbs import added, as_float32
from jti.support.trees import Array

# Copies whose chances share one logarithm. With more, XLA's loop runs out of registers.
_TOGETHER = 8


def _in_groups(array: np.ndarray, fill: int) -> np.ndarray:
    padding = [(0, -len(array) % _TOGETHER)] + [(0, 0)] * (array.ndim - 1)
    padded = np.pad(array, padding, constant_values=fill)
    return padded.reshape(-1, _TOGETHER, *array.shape[1:]).astype(np.int32)


def _rows(array: Array, rows: Array) -> Array:
    return jnp.asarray(array).at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _log_product(chance: Callable[..., Array], like: Array, *groups: Array) -> Array:
    def add(total: jax.Array, group: tuple[Array, ...]) -> tuple[jax.Array, None]:
        return total + jnp.log(math.prod(chance(*copy) for copy in zip(*group))), None

    return jax.lax.scan(add, jnp.zeros(like.shape), groups)[0]


class Panel(NamedTuple):
    """Each copy's row in a table of frequencies, which runs by allele and then locus.

    Frequencies are taken relative to the whole sample's, so that a product cannot underflow. A
    missing copy has the last row, of ones.
    """

    of_individuals: Array  # by group, copy in the group, and individual
    of_loci: Array  # by group, copy in the group, and locus
    owners: Array  # the individuals of those copies
    exists: Array  # by allele and locus
    overall: Array  # the same
    offset: float  # the log likelihood under the overall frequencies

    @property
    def individuals(self) -> int:
        return self.of_individuals.shape[-1]

    def table(self, frequencies: Array) -> list[Array]:
        """By population, from frequencies by allele, population, locus and chain."""
        relative = frequencies / as_float32(self.overall)[:, None, :, None]
        ones = jnp.ones_like(relative[0, 0, :1])
        return [jnp.vstack([*relative[:, index], ones]) for index in range(relative.shape[1])]

    def gain_by_individual(self, old: Array, new: Array, table: list[Array]) -> Array:
        """From one ancestry to another, in one pass, since fetching frequencies is the cost."""

        def ratio(rows: Array) -> Array:
            frequencies = [_rows(part, rows) for part in table]
            before, after = (added(map(jnp.multiply, one, frequencies)) for one in (old, new))
            return after / before

        return _log_product(ratio, old[0], self.of_individuals)

    def by_locus(self, ancestry: Array, table: list[Array]) -> Array:
        def chance(rows: Array, owner: Array) -> Array:
            return added(
                _rows(share, owner) * _rows(part, rows) for share, part in zip(ancestry, table)
            )

        return _log_product(chance, table[0][: self.exists.shape[1]], self.of_loci, self.owners)


def panel_of(genotypes: Genotypes) -> Panel:
    (indices, allele_loci), (individuals, loci, ploidy) = (
        genotypes.numbered,
        genotypes.alleles.shape,
    )
    sizes = np.bincount(allele_loci, minlength=loci)
    exists = np.arange(sizes.max(initial=2))[:, None] < np.maximum(sizes, 1)
    place = np.arange(len(allele_loci)) - (np.cumsum(sizes) - sizes)[allele_loci]
    rows = np.where(indices >= 0, (place * loci + allele_loci)[indices], exists.size)
    counts = np.bincount(rows.ravel(), minlength=exists.size + 1)[:-1].reshape(exists.shape)
    overall = ((counts + 1) / (counts + exists).sum(0)).astype(np.float32)
    return Panel(
        _in_groups(rows.reshape(individuals, -1).T, exists.size),
        _in_groups(rows.swapaxes(1, 2).reshape(-1, loci), exists.size),
        _in_groups(np.repeat(np.arange(individuals), ploidy), 0),
        exists,
        overall,
        float(np.sum(counts * np.log(overall, dtype=float))),
    )
