import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from benchmarks.problems import normal
from jti.references.gaussian import Gaussian
from jti.references.necks import losses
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


def nested(x):
    """Two log scales, 3 upper effects about 0, and 3 effects about each of those."""
    prior = normal(x[:2], 0, 1).sum() + normal(x[2:5], 0, jnp.exp(x[0])).sum()
    prior += normal(x[5:], jnp.repeat(x[2:5], 3), jnp.exp(x[1])).sum()
    return jnp.stack([prior, normal(SEEN[:9], x[5:], 0.2).sum()])


def nested_non_centred(x):
    effects = jnp.repeat(jnp.exp(x[0]) * x[2:5], 3) + jnp.exp(x[1]) * x[5:]
    return jnp.stack([normal(x, 0, 1).sum(), normal(SEEN[:9], effects, 0.2).sum()])


def exact_given(hyper, noise, terms):
    """The effects' conditional law is Gaussian, so one Newton step finds it."""
    total = lambda effects: terms(jnp.concatenate([hyper, effects])).sum()  # noqa: E731
    root = jnp.linalg.cholesky(-jax.hessian(total)(0 * noise))
    effects = jnp.linalg.solve(root.T, jnp.linalg.solve(root, jax.grad(total)(0 * noise)) + noise)
    return jnp.concatenate([hyper, effects])


def fit_to(terms, states, **options):
    values, gradients = jax.jit(jax.vmap(terms)), jax.jit(jax.vmap(jax.jacrev(terms)))
    return fit_warp(
        states,
        np.asarray(gradients(states)),
        lambda states: np.asarray(gradients(states)),
        lambda states: np.asarray(values(states)).sum(1),
        np.random.default_rng(4),
        **options,
    )


def fitted(terms):
    rng = np.random.default_rng(1)
    draw = jax.jit(lambda *rows: jax.lax.map(lambda row: exact_given(*row, terms), rows))
    states = np.asarray(draw(rng.normal(0, 0.5, (1024, 2)), rng.normal(size=(1024, 12))))
    return fit_to(terms, states), draw


@pytest.mark.parametrize(("terms", "log_scale"), [(centred, -8.0), (non_centred, 5.0)])
def test_a_warp_fitted_to_the_bulk_holds_far_down_the_neck(terms, log_scale):
    (warp, gain, driven), draw = fitted(terms)
    assert driven and gain > 0.3
    hyper = np.tile([0.3, log_scale], (1024, 1))
    far = warp.inverse(np.asarray(draw(hyper, np.random.default_rng(2).normal(size=(1024, 12)))))[0]
    spread = np.sort(np.sqrt((far**2).mean(0)))[1:-1]  # without the two that were held
    np.testing.assert_allclose(spread, 1, atol=0.3)


@pytest.mark.parametrize("terms", [nested, nested_non_centred])
def test_nested_layers_are_exact_in_either_neck(terms):
    (warp, _, _), draw = fitted(terms)
    for log_scales in [-6.0, 0.0], [0.0, -6.0], [-5.0, -5.0], [2.0, -2.0]:
        noise = np.random.default_rng(2).normal(size=(2048, 12))
        far = warp.inverse(np.asarray(draw(np.tile(log_scales, (2048, 1)), noise)))[0][:, 2:]
        np.testing.assert_allclose(far.T @ far / 2048, np.eye(12), atol=0.25)


def test_a_warp_that_loses_a_neck_is_priced_above_one_that_follows_it():
    (warp, _, _), draw = fitted(centred)
    states = np.asarray(draw(np.zeros((16, 2)), np.random.default_rng(0).normal(size=(16, 12))))
    blind = warp._replace(
        conditionals=warp.conditionals._replace(slopes=0 * warp.conditionals.slopes)
    )
    axes, terms = Gaussian(np.zeros(14), np.full(14, 0.7)), jax.jit(jax.vmap(centred))
    found = losses([warp, blind], states, axes, [1], lambda at: np.asarray(terms(at)).sum(1))
    assert found[0] < 0.1 and found[1] > 1


@pytest.mark.parametrize("terms", [centred, nested])
def test_the_inverse_and_the_jacobian_match_the_map(terms):
    (warp, _, _), _ = fitted(terms)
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

    def terms(x):
        return jnp.stack([normal(x[:2], 0, 1).sum() + normal(x[2:], x[0], jnp.exp(x[1])).sum(), 0])

    hyper = rng.normal(size=(256, 2))
    states = np.hstack([hyper, hyper[:, :1] + np.exp(hyper[:, 1:]) * rng.normal(size=(256, size))])
    warp, _, driven = fit_to(terms, states, light=True)
    assert driven
    neck = np.hstack([0.5, -6, 0.5 + np.exp(-6) * rng.normal(size=size)])
    flat, log_jacobian = warp.inverse(neck[None])
    assert flat[0, 2:].std() == pytest.approx(1, abs=0.2)
    np.testing.assert_allclose(warp.forward(flat)[0][0], neck)
    assert warp.forward(flat)[1] == pytest.approx(log_jacobian)
