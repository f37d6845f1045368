"""Moves that redraw one coordinate, and the challenge that they were built for."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jti
from benchmarks.planets import planets
from jti.engine.options import Options
from jti.engine.run import Run
from jti.modes.aliases import scan_for_peaks
from jti.modes.atlas import Atlas
from jti.modes.coordinate_annealing import roam
from jti.modes.laplace import fit_mode
from jti.modes.recapture import _scan_until_barren
from jti.references.gaussian import Gaussian


def test_roaming_crosses_walls_and_leaves_a_measured_coordinate_alone(key):
    def log_likelihood(x):
        return -50 * (x[0] - 1) ** 2 + jnp.where(jnp.abs(x[1]) < 0.5, -1e3, 0.0)

    model = jti.Model(dist.Normal(0, 1).expand([2]), log_likelihood)
    sampler = Run(key, model, Options()).sampler
    ends = roam(sampler, np.full(2, 0.01), np.array([0.1, 0.9]), np.ones((500, 2)), 1024)
    assert stats.binomtest(int((ends[:, 1] < 0).sum()), len(ends)).pvalue > 1e-3
    assert np.abs(ends[:, 1]).min() >= 0.5
    assert stats.kstest(ends[:, 0], stats.norm(100 / 101, 101**-0.5).cdf).pvalue > 1e-3


CENTRES, HEIGHTS = np.array([[0.3, 1.0], [-1.1, -0.8]]), np.array([30.0, 25.0])
WIDTHS = np.array([0.001, 0.5])


def two_needles(x):
    return (HEIGHTS * jnp.exp(-(((x - CENTRES) / WIDTHS) ** 2).sum(1) / 2)).sum()


@pytest.fixture
def needles(key):
    return Run(key, jti.Model(dist.Normal(0, 1).expand([2]), two_needles), Options()).sampler


def test_a_scan_finds_a_lesser_peak_at_another_phase(needles):
    found = scan_for_peaks(
        needles, CENTRES[0], 0, 5000, needles.draw_prior_states(2048), np.ones(2)
    )
    np.testing.assert_allclose(found[:2, 0], CENTRES[:, 0], atol=0.001)


@pytest.mark.parametrize(
    ("cells", "recaptured"), [([20_000, 0], True), ([20, 0], False), ([20_000, 8], False)]
)
def test_scans_recapture_the_top_only_if_fine_and_of_a_lone_coordinate(cells, recaptured, needles):
    atlas = Atlas(np.ones(2), Gaussian(np.zeros(2), np.eye(2)), recaptured=False)
    atlas.modes = [fit_mode(needles, replace(atlas, scale=WIDTHS), centre) for centre in CENTRES]
    _scan_until_barren(needles, atlas, np.array(cells, float), 1, needles.draw_prior_states(2048))
    assert atlas.recaptured == recaptured


@pytest.mark.slow
def test_one_planet_of_the_eprv3_challenge(key, public, assert_right):
    public("eprv3/rvs_0001.csv")
    problem = planets(1, "broad")
    assert_right(jti.evidence(key, problem.model), problem.truth, problem.truth_error)
