"""Metropolis moves between modes, for a population that is too cold to cross barriers."""

from __future__ import annotations

import numpy as np

from jti.runtime.particles import Particles
from jti.support.trees import concatenate
from jti.tempering.sampler import Sampler


def move_by_differences(
    sampler: Sampler, weights: np.ndarray, particles: Particles, prior_states: np.ndarray
) -> Particles:
    """Offers each chain the difference of two states, in all coordinates or in a few.

    Two chains differ by a step from one mode to another, which often leads to a third. Two prior
    draws reach where no chain is left.
    """
    rng, (count, size) = sampler.rng, particles.state.shape
    among_chains = np.subtract(*particles.state[rng.integers(count, size=(2, count))])
    among_draws = np.subtract(*prior_states[rng.integers(len(prior_states), size=(2, count))])
    among_draws *= np.exp(-3 * rng.random((count, 1)))
    kind = rng.integers(3, size=(count, 1))
    changed = (np.arange(size) == rng.integers(size, size=(count, 1))) | (kind == 0)
    offers = sampler.evaluate(
        particles.state + changed * np.where(kind < 2, among_chains, among_draws)
    )
    used = weights != 0
    gain = (offers.terms - particles.terms)[:, used] @ weights[used]
    accept = gain > -rng.exponential(size=count)
    return concatenate([particles, offers]).take(np.arange(count) + count * accept)
