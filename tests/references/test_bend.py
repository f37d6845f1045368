import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jti.references.bend_fitting import draws_needed
from jti.references.warp_fitting import bent_warp, log_density_under

NOISE = 0.05


def valleys(pairs, idle, count, seed):
    """Exact draws from turned parabolas, beside some plain Gaussian coordinates."""
    rng, size = np.random.default_rng(seed), 2 * pairs + idle
    along, across = rng.normal(size=(2, count, pairs))
    parts = along, along**2 + NOISE * across, rng.normal(size=(count, idle))
    return np.hstack(parts) @ stats.special_ortho_group.rvs(size, random_state=size)


def fitted(states):
    return bent_warp(states, states[:0], None, np.random.default_rng(0))


@pytest.mark.parametrize(("pairs", "idle"), [(1, 0), (1, 4), (2, 9), (7, 0)])
def test_a_bend_flattens_turned_parabolas_on_draws_that_it_has_not_seen(pairs, idle):
    warp = fitted(valleys(pairs, idle, draws_needed(2 * pairs + idle), seed=1))
    fresh = valleys(pairs, idle, 5000, seed=2)
    gain = log_density_under(warp, fresh) - log_density_under(None, fresh)
    assert gain == pytest.approx(pairs * np.log(np.sqrt(2) / NOISE), rel=0.1)
    assert len(warp.bend.thin) == pairs


def test_a_bend_follows_a_curve_that_no_parabola_fits():
    along, across = np.random.default_rng(0).normal(size=(2, 2048))
    states = np.column_stack([along, np.sin(2 * along) + 0.01 * across])
    gain = log_density_under(fitted(states), states) - log_density_under(None, states)
    assert gain == pytest.approx(np.log(np.linalg.det(np.cov(states.T)) ** 0.5 / 0.01), abs=0.15)


def test_the_inverse_and_the_jacobian_match_the_map():
    warp = fitted(valleys(2, 1, 2048, seed=3))
    for point in np.random.default_rng(4).normal(0, 2, (5, 5)):
        state, log_jacobian = warp.forward(point)
        matrix = jax.jacfwd(lambda point: warp.forward(point, jnp)[0])(point)
        assert log_jacobian == pytest.approx(np.linalg.slogdet(matrix)[1])
        back, again = warp.inverse(state)
        np.testing.assert_allclose(back, point, atol=1e-7)
        assert again == pytest.approx(log_jacobian)
