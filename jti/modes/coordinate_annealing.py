"""Annealing by one coordinate at a time, for a rugged surface such as a period search's.

A blind point must have every coordinate right at once. A chain keeps the easy ones right while it
tries value after value of the hard one. No estimate uses these chains' draws, so they need not
be exact.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jti.model.density import Data
from jti.runtime.devices import Program
from jti.runtime.memory import USUAL_WIDTH
from jti.runtime.particles import Plan
from jti.support.trees import Array, Tree, choose, concatenate, take
from jti.tempering.sampler import Sampler

_STEPS_PER_CALL = 512
_STEPS_APART = 64  # between a team's meetings
_BEHIND = 3.0  # in tempered nats, beyond the scatter of chains in one peak
_SMALLEST_STEP, _LARGEST_STEP = -4.5, 0.5  # as powers of 10, in prior scales
_APPROACH = 0.1  # the share of the steps spent getting from the prior to the peaks' temperature


class _Moves(NamedTuple):
    """By step and chain. Made on the host, since a generator in a program is slow to compile."""

    beta: Array
    coordinate: Array
    amount: Array  # a step or, for a jump, the new value
    is_jump: Array
    allowance: Array  # the fall in log density that the move may make


class _Walkers(NamedTuple):
    state: Tree
    log_prior: Array
    log_likelihood: Array


def _run(plan: Plan, shared: tuple[Data, Array, Array], group: tuple[_Walkers, _Moves]) -> _Walkers:
    (data, first, last), (walkers, moves) = shared, group

    def step(walker: _Walkers, move: _Moves) -> _Walkers:
        changed = jnp.where(move.is_jump, 0, walker.state) + move.amount
        state = jnp.where(jnp.arange(len(changed)) == move.coordinate, changed, walker.state)
        density = plan.density
        new = _Walkers(state, density.log_prior(data, state), density.log_likelihood(data, state))
        gain = move.beta * (new.log_likelihood - walker.log_likelihood)
        gain += jnp.where(move.is_jump, 0, new.log_prior - walker.log_prior)
        finite = jnp.isfinite(new.log_prior + new.log_likelihood)
        return choose(finite & (gain > -move.allowance), new, walker)

    def all_step(index: Array, walkers: _Walkers) -> _Walkers:
        return plan.over_chains(step, walkers, jax.tree.map(lambda leaf: leaf[index], moves))

    return jax.lax.fori_loop(first, last, all_step, walkers)


_ANNEAL = Program(_run)


def anneal_coordinates(
    sampler: Sampler, scale: np.ndarray, jump_odds: np.ndarray, depth: float, steps: int, team: int
) -> np.ndarray:
    """The ends of fresh chains from the prior.

    Args:
        scale: The prior's, by coordinate.
        jump_odds: How often each coordinate is redrawn from the prior, as against the others.
        depth: The nats between a typical peak and the highest, which sets where cooling slows.
        steps: For each chain.
        team: How many neighbouring chains pool their finds, which several peaks in a row need.
    """
    warm = 1 / (depth + 10)
    log_betas = np.interp(np.arange(steps) / steps, [0, _APPROACH, 1], np.log([warm**2, warm, 1]))
    starts = sampler.draw_prior_states(USUAL_WIDTH * sampler.devices.groups)
    return _walked(sampler, starts, scale, jump_odds, np.exp(log_betas), team)


def roam(
    sampler: Sampler, scale: np.ndarray, jump_odds: np.ndarray, states: np.ndarray, steps: int
) -> np.ndarray:
    """The same moves at β = 1. They spread a coordinate that the data do not pin down, such as
    the period of a planet that is not there, over barriers that HMC seldom crosses.
    """
    count = USUAL_WIDTH * sampler.devices.groups
    rows = np.arange(-(-len(states) // count) * count).reshape(-1, count) % len(states)
    ends = [_walked(sampler, states[part], scale, jump_odds, np.ones(steps), 1) for part in rows]
    return np.concatenate(ends)[: len(states)]


def _walked(
    sampler: Sampler,
    states: np.ndarray,
    scale: np.ndarray,
    jump_odds: np.ndarray,
    betas: np.ndarray,
    team: int,
) -> np.ndarray:
    rng, groups, count, steps = sampler.rng, sampler.devices.groups, len(states), len(betas)
    starts = sampler.evaluate(states)
    parts = (
        np.split(leaf, groups) for leaf in (starts.state, starts.log_prior, starts.log_likelihood)
    )
    walkers = [_Walkers(*part) for part in zip(*parts)]
    shape = _STEPS_PER_CALL, count
    for done in range(0, steps, _STEPS_PER_CALL):
        sampler.budget.require()
        # Mixing fresh draws with their neighbours in rank fills the gaps between them.
        ladder = np.sort(sampler.draw_prior_states(8 * count), 0)
        is_jump = rng.random(shape) < 0.5
        jumping = rng.choice(len(scale), shape, p=jump_odds / jump_odds.sum())
        coordinate = np.where(is_jump, jumping, rng.integers(len(scale), size=shape))
        row, between = rng.integers(len(ladder) - 1, size=shape), rng.random(shape)
        with np.errstate(invalid="ignore"):
            value = (1 - between) * ladder[row, coordinate] + between * ladder[row + 1, coordinate]
        size = scale[coordinate] * 10 ** rng.uniform(_SMALLEST_STEP, _LARGEST_STEP, shape)
        moves = _Moves(
            np.broadcast_to(np.resize(betas[done:], shape[0])[:, None], shape),
            coordinate.astype(np.int32),
            np.where(is_jump, value, size * rng.standard_normal(shape)),
            is_jump,
            rng.exponential(size=shape),
        )
        parts = (np.split(leaf, groups, 1) for leaf in sampler.floats(moves))
        by_group = [_Moves(*part) for part in zip(*parts)]
        for first in range(0, min(_STEPS_PER_CALL, steps - done), _STEPS_APART):
            for span in sampler.budget.slices(_ANNEAL, min(_STEPS_APART, steps - done - first)):
                shared = sampler.data, *np.array(span, np.int32) + np.int32(first)
                walkers = sampler.map(_ANNEAL, shared, list(zip(walkers, by_group)))
                sampler.budget.evaluations += (span[1] - span[0]) * count
            walkers = [_regrouped(part, team, betas[done + first]) for part in walkers]
    return concatenate(walkers).state


def _regrouped(walkers: _Walkers, team: int, beta: float) -> _Walkers:
    """Chains that are hopelessly behind their team's best start again from it."""
    levels = np.nan_to_num(beta * walkers.log_likelihood, nan=-np.inf).reshape(-1, team)
    own = np.arange(levels.size).reshape(levels.shape)
    margin = _BEHIND + np.sqrt(2 * walkers.state.shape[1])
    behind = levels < levels.max(1, keepdims=True) - margin
    return take(walkers, np.where(behind, own[:, :1] + levels.argmax(1)[:, None], own).ravel())
