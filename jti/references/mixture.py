"""The reference: a mixture of elliptical densities with heavy tails.

Each component is a Student t, plus a small share of a much heavier t. Without that share, mass
in a tail that the fit missed would be drawn too rarely to show in the estimate or its error.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jti.references.gaussian import Gaussian, times
from jti.support.trees import Array, Tree

HEAVY_SHARE, HEAVY_DOF = 0.12, 2.0


def capacity(size: int, dense: bool) -> int:
    """The most components that a reference in `size` dimensions can hold."""
    return int(np.clip(2**17 // (size * size if dense else size), 6, 160))


class PackedMixture(NamedTuple):
    """A mixture's density as arrays, of which the first `used` rows count."""

    used: Array | int
    radial: Tree
    heights: Array
    means: Array
    whiteners: Array


class Drawable(NamedTuple):
    """What it takes to draw from a mixture."""

    thresholds: np.ndarray  # the weight of all the components before each
    means: np.ndarray
    factors: np.ndarray
    tails: np.ndarray


@dataclass(frozen=True, eq=False)
class Mixture:
    """t components with `dof` degrees of freedom, each a Gaussian's shape times `spread`."""

    components: list[Gaussian]
    weights: np.ndarray
    dof: float
    spread: float = 1.0

    @property
    def size(self) -> int:
        return len(self.components[0].mean)

    def heights(self) -> np.ndarray:
        """Each component's log weight per unit of its volume."""
        return np.log(self.weights) - [part.log_volume for part in self.components]

    def radial(self) -> np.ndarray:
        """For the light and the heavy t: log density at the centre, power, and squared scale."""
        rows = []
        for share, dof, scale in self._tails():
            power, width = (dof + self.size) / 2, dof * scale**2
            volume = self.size / 2 * math.log(math.pi * width) + math.lgamma(dof / 2)
            rows.append((math.log(share) + math.lgamma(power) - volume, power, width))
        return np.array(rows)

    def _tails(self) -> np.ndarray:
        wide = self.spread * (1 + 0.7 / math.sqrt(self.size))
        return np.array([(1 - HEAVY_SHARE, self.dof, self.spread), (HEAVY_SHARE, HEAVY_DOF, wide)])

    def squared_distances(self, points: np.ndarray) -> np.ndarray:
        return np.stack([part.squared_distance(points) for part in self.components])

    def log_density(self, squared_distances: np.ndarray) -> np.ndarray:
        tails = np.concatenate(_log_tails(self.radial(), squared_distances, np))
        parts = np.tile(self.heights(), 2)[:, None] + tails
        top = parts.max(0)
        return top + np.log(np.exp(parts - top).sum(0))

    def drawable(self, room: int) -> Drawable:
        """Padded to `room` components with some that are never drawn."""
        parts = self.components + self.components[:1] * (room - len(self.components))
        thresholds = np.full(room, np.inf)
        thresholds[: len(self.weights)] = np.cumsum(self.weights) - self.weights
        means, factors = (np.stack(each) for each in zip(*((p.mean, p.factor) for p in parts)))
        return Drawable(thresholds, means, factors, self._tails())

    def draw(self, rng: np.random.Generator, count: int, *, antithetic: bool) -> np.ndarray:
        source = self.drawable(len(self.weights))
        return np.asarray(draw_from(source, rng, count, antithetic=antithetic))


def draw_from(
    source: Drawable, rng: Tree, count: int, *, antithetic: bool, xp: ModuleType = np
) -> Array:
    """Exact draws. Antithetic ones come in adjacent pairs, mirrored about their component."""
    dtype, size = source.means.dtype, source.means.shape[1]
    signs = xp.asarray([1, -1] if antithetic else [1], dtype)[:, None]
    distinct = count // len(signs)
    heavy, share = rng.random((2, distinct))
    _, dof, scale = source.tails[(heavy < HEAVY_SHARE).astype(np.int32)].T
    noise = rng.standard_normal((distinct, size), dtype)
    noise = noise * (scale * xp.sqrt(dof / rng.chisquare(dof))).astype(dtype)[:, None]
    chosen = (share[:, None] >= source.thresholds[1:]).sum(1)
    if source.factors.ndim == 2:
        moves = noise * source.factors[chosen]
    else:
        moves = (noise @ source.factors.mT)[chosen, xp.arange(distinct)]
    return (source.means[chosen][:, None] + signs * moves[:, None]).reshape(-1, size)


def _log_tails(radial: Array, squared_distance: Array, xp: ModuleType) -> list[Array]:
    return [peak - power * xp.log1p(squared_distance / width) for peak, power, width in radial]


def pack(
    components: list[Gaussian], heights: Array, like: np.ndarray, radial: np.ndarray | None = None
) -> PackedMixture:
    """`like` is any factor of the right shape."""
    room, used = max(len(components), 1), len(components)
    packed = PackedMixture(
        np.array(used, np.int32),
        np.ones((2, 3)) if radial is None else radial,
        np.zeros(room),
        np.zeros((room, len(like))),
        np.zeros((room, *like.shape)),
    )
    for index, part in enumerate(components):
        packed.heights[index] = heights[index]
        packed.means[index], packed.whiteners[index] = part.mean, part.whitener
    return packed


def log_density_and_gradient(mixture: PackedMixture, point: Array) -> tuple[Array, Array]:
    """Visits only the components in use. An empty mixture gives zeros."""

    def add(index: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        top, total, gradient = running
        whitener = mixture.whiteners[index]
        white = times(whitener, point - mixture.means[index])
        radial, steepness = jax.value_and_grad(
            lambda distance: jnp.logaddexp(*_log_tails(mixture.radial, distance, jnp))
        )(jnp.sum(white * white))
        value, slope = mixture.heights[index] + radial, times(whitener.T, 2 * steepness * white)
        higher, ratio = value > top, jnp.exp(-jnp.abs(value - top))
        old, new = jnp.where(higher, ratio, 1), jnp.where(higher, 1, ratio)
        return jnp.maximum(top, value), old * total + new, old * gradient + new * slope

    start = jnp.array(-jnp.inf, point.dtype), jnp.ones((), point.dtype), jnp.zeros_like(point)
    top, total, gradient = jax.lax.fori_loop(0, mixture.used, add, start)
    return jnp.where(mixture.used > 0, top + jnp.log(total), 0), gradient / total
