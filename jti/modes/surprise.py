"""Ranking many cheap points by how badly the known modes explain them.

Judging a point takes one evaluation and climbing takes dozens, so this reaches far smaller basins
than random starts would.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jti.model.density import Data
from jti.modes.atlas import Atlas
from jti.references.gaussian import times
from jti.references.mixture import PackedMixture
from jti.runtime.devices import Grouped, Program
from jti.runtime.memory import USUAL_WIDTH, work_per_draw
from jti.runtime.particles import Plan
from jti.support.trees import Array, Tree, choose, concatenate, take
from jti.tempering.sampler import PRIOR_PATH, Sampler

# However costly the likelihood, enough for a basin that holds a few ten-thousandths of the prior.
FEWEST_POINTS = 2**15
MOST_POINTS = 2**20
AFFORDABLE_WORK = 3e8  # numbers computed, so a cheap likelihood gets a wider search
CONCAVE_WORK = 1e10  # given evidence of one mode, the search is cut back to some seconds
# In more dimensions than this no number of blind points finds a small basin.
MAX_SEARCHABLE_SIZE = 64
FEWEST_POINTS_BEYOND = 2**11
LANES_PER_GROUP = 2 * USUAL_WIDTH
_POOL_NUMBERS = 2**20


class Lanes(NamedTuple):
    """A lane's points are `origin + weights @ (two prior draws less their median)`.

    Pairs from a small pool give millions of points with no random numbers, and their weights give
    every spread from the prior's down to a mode's, as the rungs of a ladder would.
    """

    origin: Tree  # None until the modes are known
    weights: Array
    first_pair: Array
    strides: Array


class Sieve(NamedTuple):
    data: Data
    pool: Array
    modes: PackedMixture  # with each mode's log density as its height
    first_round: Array | np.integer
    last_round: Array | np.integer


def rank(plan: Plan, sieve: Sieve, lanes: Lanes) -> tuple[Array, Array]:
    """Each lane's most surprising point, and its surprise."""
    density, modes, pooled = plan.density, sieve.modes, len(sieve.pool)

    def judge(state: Tree) -> tuple[Array, Array]:
        height = density.log_prior(sieve.data, state) + density.log_likelihood(sieve.data, state)

        def compare(index: Array, least: Array) -> Array:
            fall = jnp.sum(times(modes.whiteners[index], state - modes.means[index]) ** 2) / 2
            return jnp.minimum(least, (height - modes.heights[index] + fall) / (10 + fall))

        return state, jax.lax.fori_loop(0, modes.used, compare, jnp.full_like(height, jnp.inf))

    def points(index: jax.Array) -> Array:
        # The pool's size is a power of two and the strides are odd, so a lane visits every row.
        turn, step = index >> (pooled.bit_length() - 1), index & (pooled - 1)
        rows = lanes.first_pair + step * lanes.strides + turn * np.arange(2, dtype=np.int32)
        return lanes.origin + (lanes.weights[..., None] * sieve.pool[rows & (pooled - 1)]).sum(1)

    def try_round(index: jax.Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        if (depth := points_per_round(plan)) == 1:
            states, surprise = plan.over_chains(judge, points(index))
        else:
            states = jax.vmap(points)(depth * index + jnp.arange(depth))
            states, surprise = plan.over_chains(judge, states.reshape(-1, states.shape[2]))
            rows = jnp.nan_to_num(surprise, nan=-jnp.inf).reshape(depth, -1).argmax(0)
            states, surprise = take((states, surprise), len(rows) * rows + jnp.arange(len(rows)))
        return choose(surprise > best[1], (states, surprise), best)

    start = lanes.origin, jnp.full_like(lanes.origin[:, 0], -jnp.inf)
    return jax.lax.fori_loop(sieve.first_round, sieve.last_round, try_round, start)


RANK = Program(rank, hot=True)


def points_per_round(plan: Plan) -> int:
    """Of each lane, so that a wide device is kept busy by the same lanes."""
    return max(plan.width // USUAL_WIDTH, 1)


def points_to_rank(
    plan: Plan, effort: float, max_evaluations: float, *, concave: bool = False
) -> float:
    size, work = plan.density.size, work_per_draw(plan.density)
    if size > MAX_SEARCHABLE_SIZE:
        return effort * FEWEST_POINTS_BEYOND
    fewest = float(FEWEST_POINTS)
    if concave:
        fewest = min(fewest, max(CONCAVE_WORK / work, FEWEST_POINTS_BEYOND))
    affordable = min(
        AFFORDABLE_WORK / work, max_evaluations / 8, MOST_POINTS, FEWEST_POINTS << size
    )
    return effort * max(affordable, fewest)


def _pool_size(size: int) -> int:
    return int(np.clip(2 ** math.floor(math.log2(_POOL_NUMBERS / size)), 64, 2048))


def lay_lanes(rng: np.random.Generator, count: int, pooled: int) -> tuple[Lanes, np.ndarray]:
    """Lanes without origins, and how far each is to move from the prior's median to a mode.

    A third have the prior's spread, a third are narrower, and a third also close in on a mode.
    """
    kind, angle = np.arange(count) % 3, rng.uniform(1, 3, count) * math.pi / 8
    spread = np.choose(kind, [1, rng.uniform(0.5, 1, count), 0.15 ** rng.random(count)])
    weights = spread[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    first_pair, halves = rng.integers(pooled // 2, size=(2, count, 2), dtype=np.int32)
    lanes = Lanes(None, weights * rng.choice([-1, 1], (count, 2)), first_pair, 2 * halves + 1)
    return lanes, (kind == 2) * (1 - spread)


def blank_ranking(sampler: Sampler) -> tuple[Program, Sieve, Grouped[Lanes]]:
    """The program, with arguments of the right shapes for the default basis."""
    size, count = sampler.density.size, LANES_PER_GROUP
    lanes = lay_lanes(np.random.default_rng(0), count, 2)[0]._replace(
        origin=np.zeros((count, size))
    )
    pool = sampler.floats(np.zeros((_pool_size(size), size)))
    modes = sampler.packed([], [], sampler.basis(PRIOR_PATH))
    sieve = Sieve(sampler.data, pool, modes, np.int32(0), np.int32(0))
    return RANK, sieve, sampler.devices.scatter([sampler.floats(lanes)])


def surprising_points(
    sampler: Sampler, atlas: Atlas, prior_states: np.ndarray, points: float
) -> np.ndarray:
    """The best of each lane, most surprising first."""
    sampler.budget.require()
    rng, count = sampler.rng, LANES_PER_GROUP * sampler.devices.groups
    modes = sorted(atlas.modes, key=lambda mode: -mode.log_mass)[: atlas.capacity]
    packed = sampler.packed(
        [mode.shape for mode in modes], [mode.height for mode in modes], atlas.basis
    )
    pool = prior_states[np.arange(_pool_size(len(atlas.scale))) % len(prior_states)]
    centre = np.median(pool, 0)
    lanes, pulls = lay_lanes(rng, count, len(pool))
    anchors = rng.choice([mode.shape.mean for mode in modes], count)
    lanes = sampler.floats(lanes._replace(origin=centre + pulls[:, None] * (anchors - centre)))
    groups = [
        Lanes(*part) for part in zip(*(np.split(leaf, sampler.devices.groups) for leaf in lanes))
    ]
    shapes = sampler.devices.share(sampler.floats(pool - centre)), packed
    each_round = count * points_per_round(sampler.plan)
    states, surprise = lanes.origin, np.full(count, -np.inf)
    for ends in sampler.budget.slices(RANK, math.ceil(points / each_round)):
        sieve = Sieve(sampler.data, *shapes, *np.array(ends, np.int32))
        new_states, new_surprise = concatenate(sampler.map(RANK, sieve, groups))
        states = np.where((new_surprise > surprise)[:, None], new_states, states)
        surprise = np.maximum(new_surprise, surprise)
        sampler.budget.evaluations += (ends[1] - ends[0]) * each_round
    atlas.ranked += math.ceil(points / each_round) * each_round
    return states[np.argsort(-surprise, kind="stable")]
