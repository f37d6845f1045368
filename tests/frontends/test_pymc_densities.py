"""The densities that from_pymc traces, against closed forms and enumeration."""

import numpy as np
import pytest
from scipy import special, stats

import jti
from jti.model.assembly import labels_of
from jti.results.arviz import to_arviz
from tests.prior_audit import Traced, audit

pm = pytest.importorskip("pymc")
ORIGIN = np.zeros((1, 1))


@pytest.mark.slow
def test_an_observed_parent_stays_at_its_data():
    with pm.Model() as model:
        pm.Gamma("z", pm.Normal("w", 0, 10, observed=3.0), 1)
        pm.Normal("x", model["w"])
        pm.TruncatedNormal("t", model["w"] - model["x"], 1, lower=0)  # drawn on the host
    audit(jti.from_pymc(model))


def test_a_vague_gamma_with_a_count_of_zero():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 1e-3, 1e-3), observed=0)
    found = Traced(jti.from_pymc(model)).log_evidence()
    assert found == pytest.approx(-1e-3 * np.log(1001), abs=1e-5)


def test_a_beta_with_its_mass_at_the_ends():
    with pm.Model() as model:
        pm.Binomial("y", 5, pm.Beta("p", 0.01, 0.01), observed=5)
    found = Traced(jti.from_pymc(model)).log_evidence()
    assert found == pytest.approx(stats.betabinom.logpmf(5, 5, 0.01, 0.01), abs=1e-5)


def test_imputed_normal_data():
    with pm.Model() as model, pytest.warns(Warning, match="imputed"):
        pm.Normal("y", pm.Normal("x"), 1, observed=[1.0, np.nan])
    axis = np.linspace(-8, 8, 81)
    found = audit(jti.from_pymc(model)).log_evidence(axis, axis)
    assert found == pytest.approx(stats.norm.logpdf(1, 0, 2**0.5), abs=1e-5)


def test_set_data_is_followed_until_the_next_conversion():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x"), observed=pm.Data("data", [0.0]), shape=model["data"].shape)
    first = jti.from_pymc(model)
    np.testing.assert_allclose(Traced(first).log_likelihood(ORIGIN), stats.norm.logpdf(0))
    pm.set_data({"data": [3.0, 3.0]}, model=model)
    np.testing.assert_allclose(Traced(first).log_likelihood(ORIGIN), 2 * stats.norm.logpdf(3))
    pm.set_data({"data": [1.0]}, model=model)
    second = jti.from_pymc(model)
    np.testing.assert_allclose(Traced(first).log_likelihood(ORIGIN), 2 * stats.norm.logpdf(3))
    np.testing.assert_allclose(Traced(second).log_likelihood(ORIGIN), stats.norm.logpdf(1))
    with model:
        pm.Normal("more", model["x"], observed=1.0)
    with pytest.raises(jti.ModelError, match="new variables"):
        Traced(second)


def test_a_prior_may_depend_on_a_label():
    with pm.Model() as model:
        scale = pm.math.switch(pm.Categorical("label", [0.7, 0.3]), 3.0, 0.1)
        pm.Normal("y", pm.Normal("x", 0, scale), observed=2.0)
    truth = special.logsumexp(stats.norm.logpdf(2, 0, np.hypot(1, [3, 0.1])), b=[0.3, 0.7])
    assert audit(jti.from_pymc(model)).log_evidence() == pytest.approx(truth, abs=1e-5)


def test_a_bambi_model_with_its_dims_and_coords():
    bambi, pandas = pytest.importorskip("bambi"), pytest.importorskip("pandas")
    y, priors = np.array([0.3, -1.2, 2.0, 0.7]), {"g": bambi.Prior("Normal", mu=0, sigma=2)}
    frame = pandas.DataFrame({"y": y, "g": ["a", "a", "b", "b"]})
    model = jti.from_pymc(bambi.Model("y ~ 0 + g", frame, priors=priors | {"sigma": 1.0}))
    traced, axis = Traced(model), np.linspace(-8, 8, 81)
    covariance = np.eye(4) + 4 * np.kron(np.eye(2), np.ones((2, 2)))
    truth = stats.multivariate_normal.logpdf(y, cov=covariance)
    assert traced.log_evidence(axis, axis) == pytest.approx(truth, abs=1e-5)
    posterior = to_arviz(traced.report(traced.sample(16)), 4, labels_of(model)).posterior
    assert posterior["g"].coords[posterior["g"].dims[-1]].values.tolist() == ["a", "b"]


def test_reweighting_to_another_pymc_prior(assert_right):
    def rate(shape):
        with pm.Model() as model:
            pm.Poisson("y", pm.Gamma("rate", shape, 1.0), observed=3)
        return jti.from_pymc(model)

    draws = {"rate": np.random.default_rng(0).gamma(2 + 3, 1 / 2, 4096)}
    result = jti.Result(stats.nbinom.logpmf(3, 2, 0.5), 0.0, 0.0, draws=draws, chains=4)
    assert_right(jti.reweight(result, rate(2.0), rate(3.0)), stats.nbinom.logpmf(3, 3, 0.5))
    draws["rate"][0] = 1e-300
    with pytest.raises(ValueError, match="too close to a bound"):
        jti.reweight(result, rate(2.0), rate(3.0))
