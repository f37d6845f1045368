"""Moves that redraw one coordinate, and the challenge that they were built for."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jti
from benchmarks.planets import planets
from jti.engine.options import Options
from jti.engine.run import Run
from jti.modes.coordinate_annealing import roam


def test_roaming_crosses_walls_and_leaves_a_measured_coordinate_alone(key):
    def log_likelihood(x):
        return -50 * (x[0] - 1) ** 2 + jnp.where(jnp.abs(x[1]) < 0.5, -1e3, 0.0)

    model = jti.Model(dist.Normal(0, 1).expand([2]), log_likelihood)
    sampler = Run(key, model, Options()).sampler
    ends = roam(sampler, np.full(2, 0.01), np.array([0.1, 0.9]), np.ones((500, 2)), 1024)
    assert stats.binomtest(int((ends[:, 1] < 0).sum()), len(ends)).pvalue > 1e-3
    assert np.abs(ends[:, 1]).min() >= 0.5
    assert stats.kstest(ends[:, 0], stats.norm(100 / 101, 101**-0.5).cdf).pvalue > 1e-3


@pytest.mark.slow
def test_one_planet_of_the_eprv3_challenge(key, public, assert_right):
    public("eprv3/rvs_0001.csv")
    problem = planets(1, "broad")
    assert_right(jti.evidence(key, problem.model), problem.truth, problem.truth_error)
