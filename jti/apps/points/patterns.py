"""Point patterns in arrays of fixed capacity, and the reversible jump between them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from scipy.stats import poisson

import jti
from jti.support.trees import Array, Tree, choose

BIRTH = DEATH = 0.2  # the shares of proposals; the rest change a point


class Point(NamedTuple):
    location: Tree  # an array, or one for each axis
    mark: Tree  # None without marks


class Pattern(NamedTuple):
    """Points by slot. Those that are `present` come first, and the other slots mean nothing."""

    points: Point
    present: jax.Array


def least_capacity(mean_count: float) -> int:
    """Enough that a Poisson draw overflows less than once in 10^15."""
    return int(poisson.isf(1e-15, mean_count)) + 1


def poisson_pattern(
    key: jax.Array,
    draw_point: Callable[[jax.Array], Point],
    mean_count: Array | float,
    capacity: int,
) -> Pattern:
    count_key, point_key = jax.random.split(key)
    points = jax.vmap(draw_point)(jax.random.split(point_key, capacity))
    arrivals = jnp.cumsum(jax.random.exponential(count_key, (capacity,)))
    return Pattern(points, arrivals < mean_count)


def _flat(*_: Tree) -> float:
    return 0.0


def poisson_prior(sample: Callable[..., Pattern]) -> jti.Prior:
    """Densities are taken against the reference itself, so its own is 1."""
    return jti.Prior(_flat, sample, normalized=True)


def jump(
    pattern: Pattern,
    uniforms: Array,
    newborn: Point,
    change: Callable[[Point], tuple[Point, Array]],
    gain: Callable[[Point, Pattern], Array],
    mean_count: Array | float,
) -> tuple[Pattern, Array]:
    """One birth, death or change (Geyer and Møller 1994), and whether it needed more room.

    Args:
        pattern: The state.
        uniforms: Three random numbers.
        newborn: A draw from the reference's distribution of one point.
        change: Proposes a point in place of another. It also returns the log of the Metropolis
            ratio under the reference.
        gain: How much the log density rises when a point joins a pattern.
        mean_count: The reference's expected number of points.
    """
    points, present = pattern
    count, slots = present.sum(), jnp.arange(len(present))
    birth, death = uniforms[0] < BIRTH, uniforms[0] >= 1 - DEATH
    slot = jnp.where(birth, count, jnp.minimum((uniforms[1] * count).astype(int), count - 1))

    def at(index: Array) -> Point:
        return jax.tree.map(lambda leaf: leaf[index], points)

    old, others = (
        at(jnp.minimum(slot, len(present) - 1)),
        Pattern(points, present & (slots != slot)),
    )
    changed, log_ratio = change(old)
    new = choose(birth, newborn, changed)
    gained, lost = jax.vmap(gain, (0, None))(
        jax.tree.map(lambda *pair: jnp.stack(pair), new, old), others
    )
    log_chance = jnp.select(
        [birth, count == 0, death],
        [gained + jnp.log(mean_count / (count + 1)), -jnp.inf, jnp.log(count / mean_count) - lost],
        gained - lost + log_ratio,
    )
    accept = jnp.log(uniforms[2]) < log_chance
    written = choose(accept, choose(death, at(count - 1), new), old)
    points = jax.tree.map(
        lambda leaf, value: leaf.at[slot].set(value, mode="drop"), points, written
    )
    count += accept * (birth.astype(int) - death)
    return Pattern(points, slots < count), count > len(present)
