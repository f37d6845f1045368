"""The densities that from_numpyro traces, against closed forms and enumeration."""

import itertools

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, handlers, plate, sample
from numpyro.contrib.control_flow import cond, scan
from scipy import special, stats

import jti
from tests.prior_audit import Traced, audit

Y = np.array([2.0, -1.0, 0.5])
STATES = np.random.default_rng(0).normal(size=(4, 3))


def traced(model, *args):
    return Traced(jti.from_numpyro(model, *args))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_pairs_each_state_with_its_own_datum(reverse):
    def step(level, _):
        level = sample("x", dist.Uniform(0, level))
        sample("y", dist.Normal(level, 1))
        return level, None

    def model():
        with handlers.condition(data={"y": jnp.array(Y)}):  # which goes by step, as the trace does
            scan(step, 1.0, None, length=3, reverse=reverse)

    found = audit(jti.from_numpyro(model))
    levels = special.expit(STATES).cumprod(1)
    np.testing.assert_allclose(found.report(STATES)["x"], levels)
    np.testing.assert_allclose(found.log_prior(STATES), stats.logistic.logpdf(STATES).sum(1))
    np.testing.assert_allclose(found.log_likelihood(STATES), stats.norm.logpdf(Y, levels).sum(1))


def test_data_outside_the_support_inside_a_scan():
    def model():
        top = sample("top", dist.Normal())
        scan(lambda _, y: (None, sample("y", dist.Uniform(-2, top), obs=y)), None, Y)

    found = traced(model).log_likelihood(np.array([[1.0], [3.0]]))
    np.testing.assert_allclose(found, [-np.inf, -3 * np.log(5)])


def test_a_scope_renames_its_sites():
    found = traced(handlers.scope(lambda: sample("x", dist.LogNormal()), "a"))
    np.testing.assert_allclose(found.report(np.ones((1, 1)))["a/x"], np.e)


def test_a_cond_inside_a_scan():
    def step(_, wide):
        branches = [lambda _, s=s: sample("x", dist.LogNormal(0.0, s)) for s in (3.0, 1.0)]
        return None, cond(wide, *branches, None)

    found = traced(lambda: scan(step, None, Y > 0))
    expected = stats.norm.logpdf(STATES, 0, np.where(Y > 0, 3, 1)).sum(1)
    np.testing.assert_allclose(found.log_prior(STATES), expected)


def test_a_vague_gamma_with_a_count_of_zero():
    def model():
        sample("y", dist.Poisson(sample("rate", dist.Gamma(1e-3, 1e-3))), obs=0)

    assert traced(model).log_evidence() == pytest.approx(-1e-3 * np.log(1001), abs=1e-5)


@pytest.mark.parametrize(
    ("likelihood", "value", "valid", "invalid"),
    [
        (dist.Bernoulli, 1, 0.5, 1.5),
        (lambda p: dist.Binomial(3, p), 3, 1 + 2e-16, 1.5),
        (lambda p: dist.Categorical(jnp.array([p, 1 - p])), 0, 0.5, 1.5),
        (dist.Poisson, 0, 1.0, -1.0),
        (lambda scale: dist.Normal(0, scale).expand([2]).to_event(1), np.zeros(2), 1.0, -1.0),
        (lambda rate: dist.ZeroInflatedPoisson(0.5, rate), 0, 1.0, -1.0),
        (lambda rate: dist.LeftCensoredDistribution(dist.Exponential(rate), True), 1.0, 1.0, -1.0),
        (lambda r: dist.MultivariateNormal(0, jnp.array([[1, r], [r, 1]])), np.zeros(2), 0.5, 1.5),
        (lambda p: dist.Bernoulli(jnp.array([p, 2])).mask(np.arange(2) < 1), np.ones(2), 0.5, 1.5),
    ],
)
def test_an_invalid_parameter_gives_zero_likelihood(likelihood, value, valid, invalid):
    found = traced(lambda: sample("y", likelihood(sample("x", dist.Normal())), obs=value))
    first, second = found.log_likelihood(np.array([[valid], [invalid]]))
    assert np.isfinite(first) and second == -np.inf


def test_a_truncated_normal_on_either_side_of_its_mean():
    def model():
        sample("y", dist.TruncatedNormal(sample("x", dist.Normal()), low=0.0, high=1.0), obs=0.2)

    means = np.array([-12.0, 0.5, 12.0])
    expected = stats.truncnorm.logpdf(0.2, -means, 1 - means, means)
    np.testing.assert_allclose(traced(model).log_likelihood(means[:, None]), expected)


def test_a_nan_parameter_is_not_hidden():
    found = traced(lambda: sample("y", dist.Normal(0, sample("x", dist.Normal()) ** 0.5), obs=0.0))
    assert np.isnan(found.log_likelihood(-np.ones((1, 1))))


def test_an_observed_mixture_has_all_its_supports():
    def model():
        parts = [dist.Uniform(0.0, 1.0), dist.Uniform(0.0, sample("x", dist.Normal()))]
        sample("y", dist.MixtureGeneral(dist.Categorical(np.array([0.5, 0.5])), parts), obs=4.0)

    np.testing.assert_allclose(traced(model).log_likelihood(np.full((1, 1), 5.0)), np.log(0.1))


def test_changed_globals_are_seen():
    now = {"y": 0.0}
    models = [
        jti.from_numpyro(
            lambda: sample("y", dist.Normal(sample("x", dist.Normal())), obs=now["y"])
        ),
        jti.from_unit_cube(lambda u: u - 0.5 - now["y"], lambda x: dist.Normal().log_prob(x[0]), 1),
    ]
    for now["y"] in (0.0, 3.0):
        for model in models:
            found = Traced(model).log_likelihood(np.zeros((1, 1)))
            np.testing.assert_allclose(found, stats.norm.logpdf(now["y"]))


def test_a_switch_point_counts_from_its_lower_bound():
    years = np.array([1900, 1901, 1902])

    def model(years, y):
        switch = sample("switch", dist.DiscreteUniform(years[0], years[-1]))
        sample("y", dist.Normal(jnp.where(years <= switch, sample("x", dist.Normal()), 0)), obs=y)

    terms = [stats.norm.logpdf(Y, 1.5 * (years <= year)).sum() for year in years]
    found = traced(model, years, Y).log_likelihood(np.full((1, 1), 1.5))
    np.testing.assert_allclose(found, special.logsumexp(terms, b=1 / 3))


def test_a_prior_may_depend_on_an_indicator():
    def model():
        scale = jnp.where(sample("on", dist.Bernoulli(0.3)), 3.0, 0.1)
        sample("y", dist.Normal(sample("x", dist.Normal(0, scale))), obs=2.0)

    truth = np.log([0.3, 0.7] @ stats.norm.pdf(2, 0, np.hypot(1, [3, 0.1])))
    assert audit(jti.from_numpyro(model)).log_evidence() == pytest.approx(truth, abs=1e-5)


def hidden_markov(reverse=False):
    def step(before, value):
        state = sample("state", dist.Bernoulli(jnp.where(before == 1, 0.9, 0.2)))
        shift = sample("shift", dist.DiscreteUniform(5, 6))
        sample("y", dist.Normal(state + shift - 5), obs=value)
        return state, None

    scan(step, 0, Y, reverse=reverse)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_hidden_markov_model(reverse):
    pytest.importorskip("funsor")
    y, total = Y[::-1] if reverse else Y, 0
    for states in map(np.array, itertools.product([0, 1], repeat=3)):
        prior = stats.bernoulli.pmf(states, np.where([0, *states[:-1]], 0.9, 0.2))
        total += np.prod(prior * (stats.norm.pdf(y, states) + stats.norm.pdf(y, states + 1)) / 2)
    found = traced(lambda: hidden_markov(reverse)).log_likelihood(np.zeros((1, 1)))
    np.testing.assert_allclose(found, np.log(total))


def plated_labels(use):
    def model():
        with plate("data", 3):
            label = sample("label", dist.Bernoulli(0.5))
            if use == "prior":
                sample("x", dist.Normal(label))
        if use == "unplated":
            factor("y", Y * label)

    return model


@pytest.mark.parametrize(
    ("use", "message"),
    [("prior", "'x' depends on a discrete latent"), ("unplated", "'y' has an axis outside")],
)
def test_what_funsor_cannot_sum_is_refused(use, message):
    pytest.importorskip("funsor")
    with pytest.raises(jti.ModelError, match=message):
        jti.from_numpyro(plated_labels(use))
