"""Ranking many cheap points by how badly the known modes explain them.

Judging a point takes one evaluation and climbing takes dozens, so this reaches far smaller basins
than random starts would. A point is judged by its excess: its log density less the modes'.
"""

from __future__ import annotations

import math
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jti.model.density import Data
from jti.modes.atlas import Atlas, Mode
from jti.modes.climb import climb
from jti.modes.exploring import POSTERIOR
from jti.references.gaussian import times
from jti.references.mixture import PackedMixture
from jti.runtime.devices import Grouped, Program
from jti.runtime.memory import USUAL_WIDTH, work_per_draw
from jti.runtime.particles import Particles, Plan
from jti.support.trees import Array, Tree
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
# An excess is divided by these powers of the modes' fall. The first suits a far mode. But a heavy
# tail's excess is nearly the whole fall, and only under the second does a near mode outrank it.
_POWERS = 1, 2
_PRIOR, _NARROWER, _CLOSING, _FLANK = range(4)
_KINDS = np.array([_PRIOR, _FLANK, _CLOSING, _PRIOR, _FLANK, _NARROWER])
_FLANK_RADII = 2.5, 7.0  # in a mode's standard deviations
_PLAIN_EXCESS = 5.0  # in nats; from there, an ordinary climb leads to whatever causes it
EXCESS_STEPS, EXCESS_UNIT = 8, 0.25  # of a climb to that; the unit is a share of a mode's scales


class Lanes(NamedTuple):
    """A lane's points are `origin + weights @ (two rows of a pool)`.

    One pool holds prior draws less their median, and the other has a mode's shape. Pairs give
    millions of points with no random numbers, and their weights give every spread from the
    prior's down to a mode's, as the rungs of a ladder would.
    """

    origin: Tree  # None until the modes are known
    weights: Array
    pool: Array
    first_pair: Array
    strides: Array


class Sieve(NamedTuple):
    data: Data
    pools: Array
    modes: PackedMixture  # with each mode's log density as its height
    first_round: Array | np.integer
    last_round: Array | np.integer


def rank(plan: Plan, sieve: Sieve, lanes: Lanes) -> tuple[Array, Array]:
    """By power and lane, the most surprising point and its surprise."""
    density, modes, pooled = plan.density, sieve.modes, sieve.pools.shape[1]

    def judge(state: Tree) -> Array:
        height = density.log_prior(sieve.data, state) + density.log_likelihood(sieve.data, state)

        def compare(index: Array, least: Array) -> Array:
            fall = jnp.sum(times(modes.whiteners[index], state - modes.means[index]) ** 2) / 2
            divisors = jnp.stack([(10 + fall) ** power for power in _POWERS])
            return jnp.minimum(least, (height - modes.heights[index] + fall) / divisors)

        unbounded = jnp.full(len(_POWERS), jnp.inf, height.dtype)
        return jax.lax.fori_loop(0, modes.used, compare, unbounded)

    def points(index: jax.Array) -> Array:
        # The pool's size is a power of two and the strides are odd, so a lane visits every row.
        turn, step = index >> (pooled.bit_length() - 1), index & (pooled - 1)
        rows = lanes.first_pair + step * lanes.strides + turn * np.arange(2, dtype=np.int32)
        pairs = sieve.pools[lanes.pool[:, None], rows & (pooled - 1)]
        return lanes.origin + (lanes.weights[..., None] * pairs).sum(1)

    def try_round(index: jax.Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        if (depth := points_per_round(plan)) == 1:
            states = points(index)
            return _better(best, (states, plan.over_chains(judge, states).T), jnp)
        states = jax.vmap(points)(depth * index + jnp.arange(depth))
        surprise = plan.over_chains(judge, states.reshape(-1, states.shape[2])).T
        surprise = jnp.nan_to_num(surprise, nan=-jnp.inf).reshape(-1, *states.shape[:2])
        tops = states[surprise.argmax(1), jnp.arange(states.shape[1])]
        return _better(best, (tops, surprise.max(1)), jnp)

    return jax.lax.fori_loop(sieve.first_round, sieve.last_round, try_round, _untried(lanes, jnp))


def _untried(lanes: Lanes, xp: ModuleType) -> tuple[Array, Array]:
    states = xp.stack([lanes.origin] * len(_POWERS))
    return states, xp.full_like(states[..., 0], -np.inf)


def _better(old: Tree, new: Tree, xp: ModuleType) -> tuple[Array, Array]:
    wins = new[1] > old[1]
    return xp.where(wins[..., None], new[0], old[0]), xp.where(wins, new[1], old[1])


RANK = Program(rank)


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


def lay_lanes(
    rng: np.random.Generator, count: int, pooled: int, size: int
) -> tuple[Lanes, np.ndarray]:
    """Lanes without origins, and how far each is to move from the prior's median to a mode.

    A third have the prior's spread, and a third lie on a mode's flank. The rest are narrower than
    the prior, and half of those close in on a mode.
    """
    kind, angle = np.resize(_KINDS, count), rng.uniform(1, 3, count) * math.pi / 8
    share = rng.random(count)
    radius = np.exp(np.interp(share, [0, 1], np.log(_FLANK_RADII)))
    spread = np.choose(kind, [1, (1 + share) / 2, 0.15**share, radius / math.sqrt(size)])
    weights = spread[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    weights *= rng.choice([-1, 1], (count, 2))
    first_pair, halves = rng.integers(pooled // 2, size=(2, count, 2), dtype=np.int32)
    lanes = Lanes(None, weights, (kind == _FLANK).astype(np.int32), first_pair, 2 * halves + 1)
    return lanes, np.choose(kind, [0, 0, 1 - spread, 1])


def pools_of(rng: np.random.Generator, centred: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """From centred prior draws and a mode's factor, which may have a first axis of models."""
    return np.stack([centred, times(factor, rng.standard_normal(centred.shape[-2:]))], -3)


def leaders(states: Array, surprise: Array, each: int) -> np.ndarray:
    """So many of `rank`'s points for each power."""
    order = np.argsort(-surprise, kind="stable")[..., :each, None]
    best = np.take_along_axis(np.asarray(states), order, -2)
    return best.reshape(*best.shape[:-3], -1, best.shape[-1])


def log_excess(found: Particles, explained: np.ndarray, slope: np.ndarray) -> Particles:
    """For a climb, in the likelihood's place, given the modes' log density and its gradient.

    A narrow mode's tail shows against a Gaussian far outside its basin, where the density itself
    still leads to the Gaussian. The log of so faint an excess is the narrow mode's own parabola.
    """
    excess = found.log_posterior - explained
    terms, gradients = np.zeros_like(found.terms), np.zeros_like(found.gradients)
    terms[:, 1] = np.log(np.clip(excess, 0, _PLAIN_EXCESS))
    gradients[:, 1] = (found.posterior_gradient - slope) / excess[:, None]
    gradients[excess > _PLAIN_EXCESS] = 0
    return Particles(found.state, terms, gradients)


def blank_ranking(sampler: Sampler) -> tuple[Program, Sieve, Grouped[Lanes]]:
    """The program, with arguments of the right shapes for the default basis."""
    size, count = sampler.density.size, LANES_PER_GROUP
    lanes = lay_lanes(np.random.default_rng(0), count, 2, size)[0]
    lanes = lanes._replace(origin=np.zeros((count, size)))
    pools = sampler.floats(np.zeros((2, _pool_size(size), size)))
    modes = sampler.packed([], [], sampler.basis(PRIOR_PATH))
    sieve = Sieve(sampler.data, pools, modes, np.int32(0), np.int32(0))
    return RANK, sieve, sampler.devices.scatter([sampler.floats(lanes)])


def surprising_points(
    sampler: Sampler, atlas: Atlas, prior_states: np.ndarray, points: float, each: int
) -> np.ndarray:
    """Starts for climbs: the best of so many `points`, `each` for each power."""
    sampler.budget.require()
    rng, count = sampler.rng, LANES_PER_GROUP * sampler.devices.groups
    modes = sorted(atlas.modes, key=lambda mode: -mode.log_mass)[: atlas.capacity]
    packed = sampler.packed(
        [mode.shape for mode in modes], [mode.height for mode in modes], atlas.basis
    )
    pool = prior_states[np.arange(_pool_size(len(atlas.scale))) % len(prior_states)]
    centre = np.median(pool, 0)
    lanes, pulls = lay_lanes(rng, count, *pool.shape)
    anchors = rng.choice([mode.shape.mean for mode in modes], count)
    lanes = sampler.floats(lanes._replace(origin=centre + pulls[:, None] * (anchors - centre)))
    groups = [
        Lanes(*part) for part in zip(*(np.split(leaf, sampler.devices.groups) for leaf in lanes))
    ]
    widest = max(atlas.significant(), key=lambda mode: mode.shape.log_volume).shape
    pools = sampler.devices.share(sampler.floats(pools_of(rng, pool - centre, widest.factor)))
    each_round, best = count * points_per_round(sampler.plan), _untried(lanes, np)
    for ends in sampler.budget.slices(RANK, math.ceil(points / each_round)):
        sieve = Sieve(sampler.data, pools, packed, *np.array(ends, np.int32))
        found = [np.concatenate(parts, 1) for parts in zip(*sampler.map(RANK, sieve, groups))]
        best = _better(best, found, np)
        sampler.budget.evaluations += (ends[1] - ends[0]) * each_round
    atlas.ranked += math.ceil(points / each_round) * each_round
    return _up_the_excess(sampler, modes, np.unique(leaders(*best, each), axis=0), widest.scales)


def _up_the_excess(
    sampler: Sampler, modes: list[Mode], starts: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """Each over the mode that explains its start best."""
    heights = [mode.height - mode.shape.squared_distance(starts) / 2 for mode in modes]
    owners = np.argmax(heights, 0)

    def evaluate(states: np.ndarray, climbers: np.ndarray) -> Particles:
        explained, slope = np.zeros(len(states)), np.zeros(states.shape)
        for owner in np.unique(owners[climbers]):
            mode, rows = modes[owner], owners[climbers] == owner
            white = mode.shape.whiten(states[rows])
            explained[rows] = mode.height - np.vecdot(white, white) / 2
            slope[rows] = -times(mode.shape.whitener.T, white)
        return log_excess(sampler.evaluate(states), explained, slope)

    weights = np.tile(POSTERIOR, (len(starts), 1))
    return climb(evaluate, starts, weights, EXCESS_UNIT * scale, EXCESS_STEPS)
