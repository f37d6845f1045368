"""A Gibbs point process in a box, from its potentials."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jti
from jti.apps.points.patterns import (
    Pattern,
    Point,
    jump,
    least_capacity,
    poisson_pattern,
    poisson_prior,
)
from jti.support.families import require_proper
from jti.support.trees import Array, Tree
from jti.support.validation import require_positive

MAX_CAPACITY = 4096
# In place of −∞, which no prior draw of a dense hard-core process would escape.
FORBIDDEN = -1e4


class _Reference(NamedTuple):
    window: Tree  # the low and high end of each axis
    mean_count: Array
    marks: Tree

    def draw_point(self, key: jax.Array) -> Point:
        location_key, mark_key = jax.random.split(key)
        low, high = self.window.T
        location = low + (high - low) * jax.random.uniform(location_key, low.shape, low.dtype)
        return Point(location, None if self.marks is None else self.marks.sample(mark_key))

    def change(
        self, old: Point, first: Point, second: Point, uniforms: Array
    ) -> tuple[Point, Array]:
        """Moves a point, or changes its mark, by a share of the gap between two reference draws."""
        share = jnp.exp(-7 * uniforms[0] ** 2)
        location = old.location + share * (first.location - second.location)
        inside = jnp.all((location >= self.window[:, 0]) & (location <= self.window[:, 1]))
        mark, log_ratio = first.mark, jnp.zeros(())
        if self.marks is None:
            return Point(location, None), jnp.where(inside, 0, -jnp.inf)
        if not self.marks.support.is_discrete:
            mark = old.mark + share * (first.mark - second.mark)
            valid = jnp.all(self.marks.support(mark))
            mark = jnp.where(valid, mark, old.mark)
            log_ratio = jnp.sum(self.marks.log_prob(mark) - self.marks.log_prob(old.mark))
        moving = uniforms[1] < 0.5
        new = Point(jnp.where(moving, location, old.location), jnp.where(moving, old.mark, mark))
        return new, jnp.where(moving, jnp.where(inside, 0, -jnp.inf), log_ratio)


# Bound methods are equal only on one object, and equal methods share a compilation.
@lru_cache
@dataclass(frozen=True)
class _Process:
    single: Callable[..., Tree] | None
    pair: Callable[..., Tree] | None
    whole: Callable[..., Tree] | None
    capacity: int

    def _potential(self, name: str, *args: Tree) -> Array | float:
        if (function := getattr(self, name)) is None:
            return 0.0
        value = jnp.asarray(function(*args), float)
        if value.shape != ():
            raise jti.ModelError(f"{name} must return a scalar, not shape {value.shape}.")
        return jnp.where(value == -jnp.inf, FORBIDDEN, value)

    def _pairs(self, point: Point, others: Pattern, args: tuple[Tree, ...]) -> Tree:
        values = jax.vmap(lambda other: self._potential("pair", point, other, *args))(others.points)
        return jnp.sum(values, where=others.present)

    def log_density(self, pattern: Pattern, reference: _Reference, *args: Tree) -> Array:
        slots = jnp.arange(self.capacity)

        def share(slot: Array, point: Point) -> Array:
            earlier = pattern._replace(present=slots < slot)
            return self._potential("single", point, *args) + self._pairs(point, earlier, args)

        shares = jax.vmap(share)(slots, pattern.points)
        return jnp.sum(shares, where=pattern.present) + self._potential("whole", pattern, *args)

    def _gain(self, point: Point, others: Pattern, args: tuple[Tree, ...]) -> Tree:
        free = jnp.argmin(others.present)
        points = jax.tree.map(lambda leaf, new: leaf.at[free].set(new), others.points, point)
        joined = Pattern(points, others.present.at[free].set(True))
        whole = self._potential("whole", joined, *args) - self._potential("whole", others, *args)
        return self._potential("single", point, *args) + self._pairs(point, others, args) + whole

    def sample(self, key: jax.Array, reference: _Reference, *args: Tree) -> Pattern:
        return poisson_pattern(key, reference.draw_point, reference.mean_count, self.capacity)

    def step(
        self, key: jax.Array, pattern: Pattern, weights: jti.Terms, tuning: jti.Tuning, args: Tree
    ) -> tuple[Pattern, jti.Terms, jti.StepInfo]:
        reference, moves = args[0], self.capacity

        def gain(point: Point, others: Pattern) -> Array:
            return weights.likelihood * self._gain(point, others, args[1:])

        def move(pattern: Pattern, noise: Tree) -> tuple[Pattern, Array]:
            uniforms, first, second = noise

            def change(old: Point) -> tuple[Point, Array]:
                return reference.change(old, first, second, uniforms[3:])

            return jump(pattern, uniforms, first, change, gain, reference.mean_count)

        keys = jax.random.split(key, 2 * moves + 1)
        drawn = jax.vmap(reference.draw_point)(keys[1:])
        halves = (jax.tree.map(lambda leaf, i=i: leaf[i::2], drawn) for i in range(2))
        noise = jax.random.uniform(keys[0], (moves, 5)), *halves
        pattern, full = jax.lax.scan(move, pattern, noise)
        terms = jti.Terms(0.0, self.log_density(pattern, *args))
        return pattern, terms, jti.StepInfo(failed=full.any())


def point_process(
    window: Tree,
    rate: float,
    *,
    single: Callable[..., Tree] | None = None,
    pair: Callable[..., Tree] | None = None,
    whole: Callable[..., Tree] | None = None,
    marks: Tree = None,
    args: tuple[Tree, ...] = (),
    capacity: int | None = None,
) -> jti.Model:
    """A model whose evidence is the mean of h under a Poisson process, with log h a sum of terms.

    Args:
        window: The low and high end of each axis, such as `[(0, 96), (0, 100)]`.
        rate: The reference's points for each unit of volume. Choose it near the process's own.
        single: `single(point, *args)`, added for each `Point`.
        pair: `pair(point, other, *args)`, symmetric and added once for each pair.
        whole: `whole(pattern, *args)`, any other term. It must read only slots that are present,
            in any order.
        marks: The reference's NumPyro distribution of one mark.
        args: Data, as for `jti.Model`.
        capacity: The most points that a pattern can hold. A run that needs more raises a
            `jti.KernelError`. By default, a little more than the reference needs.
    """
    window = np.atleast_2d(np.asarray(window, float))
    if window.shape[1:] != (2,) or not np.all(np.isfinite(window) & (np.diff(window) > 0)):
        raise ValueError("window must give the low and the high end of each axis.")
    require_positive("rate", rate)
    if marks is not None:
        require_proper("the marks", marks, continuous=False)
    if not isinstance(args, tuple):
        raise jti.ModelError("args must be a tuple. For one argument, write args=(data,).")
    mean_count = float(rate * np.prod(np.diff(window)))
    if mean_count > MAX_CAPACITY * 0.8:
        raise ValueError(
            f"The reference has {mean_count:,.0f} points on average; the limit is "
            f"{MAX_CAPACITY * 0.8:,.0f}."
        )
    least = least_capacity(mean_count)
    if capacity is None:
        capacity = 32 * math.ceil(least / 32)  # so that nearby rates share a compilation
    if not isinstance(capacity, numbers.Integral) or not least <= int(capacity) <= MAX_CAPACITY:
        raise ValueError(f"capacity must be from {least} to {MAX_CAPACITY:,}, not {capacity!r}.")
    process = _Process(single, pair, whole, int(capacity))
    failure = (
        f"A pattern needed more than its capacity of {capacity} points. Raise capacity, and check "
        "that attraction between points cannot make their number grow without end."
    )
    return jti.Model(
        poisson_prior(process.sample),
        process.log_density,
        (_Reference(window, mean_count, marks), *args),
        kernel=jti.Kernel(process.step, failure=failure),
    )


def _activity(point: Point, log_activity: Tree, *_: Tree) -> Array:
    return log_activity


def _repulsion(point: Point, other: Point, _: Tree, gamma: Array, radius: Array) -> Array:
    # XLA is slow to sum along a short axis.
    squared = sum((one - two) ** 2 for one, two in zip(point.location, other.location))
    return jnp.where(squared <= radius**2, jnp.log(gamma), 0)


def strauss(window: Tree, rate: float, *, beta: float, gamma: float, radius: float) -> jti.Model:
    """h = (beta / rate)^points × gamma^(pairs within radius). With gamma = 0 it is a hard core."""
    for name, value in (("rate", rate), ("beta", beta), ("radius", radius)):
        require_positive(name, value)
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma must be from 0 to 1, not {gamma}. Above 1 there is no process.")
    args = math.log(beta / rate), float(gamma), float(radius)
    return point_process(window, rate, single=_activity, pair=_repulsion, args=args)
