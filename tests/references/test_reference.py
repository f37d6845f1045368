import jax
import numpy as np
import pytest
from scipy import stats

from jti.references.fitting import mixture_of, refit
from jti.references.gaussian import Gaussian
from jti.references.mixture import log_density_and_gradient, pack
from jti.tempering.ladder import spread_evenly


def random_mixture(rng, size, dense):
    factors = np.eye(size) + 0.3 * rng.normal(size=(3, size, size))
    parts = [Gaussian(rng.normal(size=size), f if dense else np.abs(np.diag(f))) for f in factors]
    return mixture_of(parts, rng.random(3))


@pytest.mark.parametrize(("size", "dense"), [(1, True), (3, True), (3, False)])
def test_draws_follow_the_normalised_density(size, dense):
    rng = np.random.default_rng(size)
    mixture = random_mixture(rng, size, dense)
    points = mixture.draw(rng, 100_000, antithetic=False)
    log_density = mixture.log_density(mixture.squared_distances(points))
    weights = np.exp(stats.norm.logpdf(points).sum(1) - log_density)
    assert abs(weights.mean() - 1) < 4 * stats.sem(weights)


@pytest.mark.parametrize("dense", [True, False])
def test_the_compiled_density_and_gradient_match_the_hosts(dense):
    rng = np.random.default_rng(0)
    mixture, point = random_mixture(rng, 3, dense), rng.normal(size=3)
    packed = pack(
        mixture.components, mixture.heights(), mixture.components[0].factor, mixture.radial()
    )
    value, gradient = jax.jit(log_density_and_gradient)(packed, point)
    around = mixture.log_density(mixture.squared_distances(point + 1e-6 * np.eye(4, 3)))
    assert value == pytest.approx(around[3])
    np.testing.assert_allclose(gradient, (around[:3] - around[3]) / 1e-6, atol=1e-4)


def test_scores_give_a_gaussians_covariance_from_few_draws():
    rng = np.random.default_rng(1)
    factor = np.eye(20) + 0.05 * rng.normal(size=(20, 20))
    white = rng.normal(size=(400, 20))
    mixture = mixture_of([Gaussian(np.zeros(20), np.eye(20))], np.ones(1))
    for _ in range(6):
        mixture = refit(
            mixture,
            white @ factor.T,
            -(white**2).sum(1) / 2,
            -white @ np.linalg.inv(factor),
            grow=False,
        )
    fitted = mixture.components[0].factor
    np.testing.assert_allclose(fitted @ fitted.T, factor @ factor.T, atol=0.02)


@pytest.mark.parametrize("seed", range(20))
def test_a_respaced_ladder_rises_from_0_to_1(seed):
    rng = np.random.default_rng(seed)
    old = np.concatenate([[0], np.sort(10 ** rng.uniform(-25, 0, rng.integers(0, 9))), [1]])
    new = spread_evenly(old, rng.random(len(old) - 1), rng.integers(2, 1025))
    assert (new[0], new[-1]) == (0, 1)
    assert np.all(np.diff(new) > 0)
