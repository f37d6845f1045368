"""Longer moves and jumps: each keeps the density, and is chosen only where it helps."""

import jax
import numpy as np
import pytest
from scipy import stats

from benchmarks.problems import bumps, gaussian, ring
from jti.engine.options import Options
from jti.engine.survey import new_sampler
from jti.runtime import memory
from jti.runtime.population import Population
from jti.tempering.jumps import KINDS, Jumps
from jti.tempering.path import Path
from jti.tempering.trials import best_effort, best_jumps
from jti.tempering.walk import Walker

rng = np.random.default_rng(0)


def walker_at(model, states):
    sampler, _ = new_sampler(jax.random.key(0), model, Options(), chains=len(states))
    chains = Population.from_host(sampler.devices, sampler.evaluate(states))
    walker = Walker(sampler, Path(), chains)
    walker.go_to(1.0)
    for _ in range(8):
        walker.move()
    return walker


def two_modes(count):
    """Half of the states in each, though the modes' masses are 9 to 1."""
    states = rng.normal(0, 0.05, (count, 6)) + np.where(np.arange(count) % 2, 2, -2)[:, None]
    return walker_at(bumps(6, 5, [0.9, 0.1], [2, -2], [0.05, 0.05]).model, states), states


@pytest.mark.parametrize("accelerated", [False, True])
def test_jumps_give_modes_their_mass_and_keep_their_shape(accelerated, monkeypatch):
    monkeypatch.setattr(memory, "is_accelerator", lambda device: accelerated)
    walker, pool = two_modes(512)
    assert (walker.population.on_host().state[:, 0] > 0).mean() == 0.5
    walker.jump(Jumps(pool, np.ones(6) / 6, np.ones(KINDS) / KINDS), 3000)
    states = walker.population.on_host().state
    assert (states[:, 0] > 0).mean() == pytest.approx(0.9, abs=4 * 0.3 / 512**0.5)
    assert stats.kstest(np.abs(states).ravel(), stats.norm(2, 0.05).cdf).pvalue > 1e-3


def test_the_kind_of_jump_that_crosses_a_barrier_gets_the_largest_share():
    walker, pool = two_modes(128)
    assert best_jumps(walker, pool, num_steps=3).shares[-1] > 0.5


def test_a_gaussian_gets_neither_jumps_nor_longer_moves():
    states = rng.normal(size=(128, 3))
    walker = walker_at(gaussian(3).model, states)
    assert best_jumps(walker, states, num_steps=3) is None
    assert best_effort(walker, 64) == 1


def test_a_thin_ring_gets_far_longer_moves():
    angles = rng.uniform(0, 2 * np.pi, 128)
    radii = rng.normal(2, 0.01, (128, 1))
    walker = walker_at(
        ring(2, 0.01).model, radii * np.column_stack([np.cos(angles), np.sin(angles)])
    )
    assert best_effort(walker, 64) >= 16
