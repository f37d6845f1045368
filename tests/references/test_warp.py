from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from benchmarks.problems import normal
from jti.references.seams import fit_seams
from jti.references.warp_fitting import fit_warp

SEEN = np.random.default_rng(0).normal(size=12)


def centred(x):
    """The log prior and likelihood of a mean, a log scale and 12 effects."""
    prior = normal(x[:2], 0, 1).sum() + normal(x[2:], x[0], jnp.exp(x[1])).sum()
    return jnp.stack([prior, normal(SEEN, x[2:], 1).sum()])


def non_centred(x):
    effects = x[0] + jnp.exp(x[1]) * x[2:]
    return jnp.stack([normal(x, 0, 1).sum(), normal(SEEN, effects, 1).sum()])


def exact_given(hyper, noise, terms):
    """The effects' conditional law is Gaussian, so one Newton step finds it."""
    total = lambda effects: terms(jnp.concatenate([hyper, effects])).sum()  # noqa: E731
    precision = -jnp.diag(jax.hessian(total)(0 * noise))
    return jnp.concatenate([hyper, jax.grad(total)(0 * noise) / precision + noise / precision**0.5])


def fitted(terms):
    rng = np.random.default_rng(1)
    draw = jax.jit(jax.vmap(partial(exact_given, terms=terms)))
    states = np.asarray(draw(rng.normal(0, 0.5, (1024, 2)), rng.normal(size=(1024, 12))))
    gradients = jax.jit(jax.vmap(jax.jacrev(terms)))
    gradients_at = lambda states: np.asarray(gradients(states))  # noqa: E731
    return fit_warp(states, gradients_at(states), gradients_at, rng), draw


@pytest.mark.parametrize(("terms", "log_scale"), [(centred, -8.0), (non_centred, 5.0)])
def test_a_warp_fitted_to_the_bulk_holds_far_down_the_neck(terms, log_scale):
    (warp, gain, driven), draw = fitted(terms)
    assert driven and gain > 0.3
    hyper = np.tile([0.3, log_scale], (1024, 1))
    far = warp.inverse(np.asarray(draw(hyper, np.random.default_rng(2).normal(size=(1024, 12)))))[0]
    spread = np.sort(np.sqrt((far**2).mean(0)))[1:-1]  # without the two that were held
    np.testing.assert_allclose(spread, 1, atol=0.3)


def test_the_inverse_and_the_jacobian_match_the_map():
    (warp, _, _), _ = fitted(centred)
    warp = warp._replace(
        margins=warp.margins._replace(skew=SEEN[0] + 0 * warp.centre, power=1.4 + 0 * warp.centre)
    )
    for point in np.random.default_rng(3).normal(size=(5, 14)):
        state, log_jacobian = warp.forward(point)
        matrix = jax.jacfwd(lambda point: warp.forward(point, jnp)[0])(point)
        assert log_jacobian == pytest.approx(np.linalg.slogdet(matrix)[1])
        back, again = warp.inverse(state)
        np.testing.assert_allclose(back, point, atol=1e-8)
        assert again == pytest.approx(log_jacobian)


@pytest.mark.parametrize("normal_prior", [True, False])
def test_a_band_that_winds_round_two_angles_is_joined_up(normal_prior):
    rng, law = np.random.default_rng(0), stats.norm if normal_prior else stats.logistic
    first, other = rng.random(1024), rng.random(1024)
    states = law.ppf(np.column_stack([first, (rng.normal(0, 0.02, 1024) - first) % 1, other]))

    def log_likelihood(states):
        angles = 2 * np.pi * law.cdf(states)
        return 60 * np.cos(angles[:, 0] + angles[:, 1]) + 1e-3 * states[:, 2]

    seams = fit_seams(states, -states if normal_prior else -np.tanh(states / 2), log_likelihood)
    assert seams.members.sum(0).tolist() == [1, 1, 0]
    turned, log_jacobian = seams.inverse(states)
    assert law.cdf(turned).std(0).min() == pytest.approx(0.02, rel=0.1)
    np.testing.assert_allclose(seams.forward(turned)[0], states, atol=1e-8)
    matrix = jax.jacfwd(lambda point: seams.forward(point, jnp)[0])(turned[0])
    assert log_jacobian[0] == pytest.approx(np.linalg.slogdet(matrix)[1])


def test_a_funnel_of_thousands_of_coordinates_gets_its_scale_and_its_mean():
    rng, size = np.random.default_rng(0), 1500

    def gradients_at(states):
        mean, precision, effects = states[:, :1], np.exp(-2 * states[:, 1:2]), states[:, 2:]
        pulls = (effects - mean) * precision
        scale = (pulls * (effects - mean) - 1).sum(1, keepdims=True) - states[:, 1:2]
        prior = np.hstack([pulls.sum(1, keepdims=True) - mean, scale, -pulls])
        return np.stack([prior, 0 * prior], 1)

    hyper = rng.normal(size=(256, 2))
    states = np.hstack([hyper, hyper[:, :1] + np.exp(hyper[:, 1:]) * rng.normal(size=(256, size))])
    warp, _, driven = fit_warp(states, gradients_at(states), gradients_at, rng, light=True)
    assert driven
    neck = np.hstack([0.5, -6, 0.5 + np.exp(-6) * rng.normal(size=size)])
    normal, log_jacobian = warp.inverse(neck[None])
    assert normal[0, 2:].std() == pytest.approx(1, abs=0.2)
    np.testing.assert_allclose(warp.forward(normal)[0][0], neck)
    assert warp.forward(normal)[1] == pytest.approx(log_jacobian)
