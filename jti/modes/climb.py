"""A compiled batch of L-BFGS climbs."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jti.model.kernel import weigh
from jti.runtime.devices import Program
from jti.runtime.particles import Context, Plan, evaluate
from jti.support.trees import choose
from jti.tempering.sampler import PRIOR_PATH, Sampler

MAX_STEPS = 60


class _Climber(NamedTuple):
    position: Any
    height: Any
    direction: Any
    stride: Any  # the share of `direction` to try next
    reach: Any  # the longest step allowed, in prior scales
    memory: Any
    done: Any


def climb(plan: Plan, shared: tuple[Context, Any], group: tuple[Any, Any]) -> tuple[Any, Any]:
    """Climbs from each start on its own weighting of the terms; returns ends and evaluations.

    Optax gives the direction. Its line searches would make the batch wait for its slowest member,
    so each climber tries one step at a time and shortens it after a failure.
    """
    import optax

    context, scale = shared
    starts, weights = group
    lbfgs = optax.scale_by_lbfgs(memory_size=5)

    def begin(start: Any) -> _Climber:
        one = jnp.ones((), start.dtype)
        position = start / scale
        return _Climber(
            position, -jnp.inf * one, 0 * position, one, one, lbfgs.init(position), jnp.array(False)
        )

    def advance(climber: _Climber, weights: Any) -> _Climber:
        move = climber.stride * climber.direction
        position = climber.position + move
        point = evaluate(plan, context, position * scale)
        height, slope = weigh(weights, point.terms), weigh(weights, point.gradients) * scale
        descent, memory = lbfgs.update(-slope, climber.memory, position)
        uphill = jnp.sum(-descent * slope) > 0  # fails where the density is not log-concave
        moved = jnp.linalg.norm(move)
        reach = jnp.maximum(climber.reach, 2 * moved)
        direction = jnp.where(uphill, -descent, slope * 2 * moved / jnp.linalg.norm(slope))
        memory = choose(uphill, memory, lbfgs.init(position))
        length = jnp.linalg.norm(direction)
        settled = (height - climber.height < 1e-3) & (jnp.sum(direction * slope) < 1e-3)
        stride = jnp.minimum(1, reach / length)
        better = _Climber(
            position, height, direction, stride, reach, memory, settled | ~(length > 0)
        )
        worse = climber._replace(stride=climber.stride / 4, done=climber.stride < 1e-9)
        return choose(
            (height > climber.height) & ~climber.done,
            better,
            worse._replace(done=worse.done | climber.done),
        )

    steps, climbers = jax.lax.while_loop(
        lambda carry: (carry[0] < MAX_STEPS) & ~carry[1].done.all(),
        lambda carry: (carry[0] + 1, plan.over_chains(advance, carry[1], weights)),
        (0, jax.vmap(begin)(starts)),
    )
    return climbers.position * scale, steps * len(starts)


def blank_climb(sampler: Sampler) -> tuple[Program, Any, Any]:
    """The program, with arguments of the right shapes."""
    few = sampler.blank(sampler.plan.width // 4)
    return climb, (sampler.context(PRIOR_PATH), few.state[0]), (few.state, few.terms)


def climb_from(
    sampler: Sampler, starts: np.ndarray, weights: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """Each climb's end, with `scale` as the unit of length."""
    width, at_once = sampler.plan.width // 4, sampler.devices.groups
    rows = np.arange(-(-len(starts) // width) * width).reshape(-1, width) % len(starts)
    shared, results = (sampler.context(PRIOR_PATH), sampler.floats(scale)), []
    for first in range(0, len(rows), at_once):
        sampler.budget.require()
        groups = [sampler.floats((starts[row], weights[row])) for row in rows[first:][:at_once]]
        results += sampler.map(climb, shared, groups)
    ends, costs = zip(*results)
    sampler.budget.evaluations += int(sum(costs))
    return np.concatenate(ends)[: len(starts)]
