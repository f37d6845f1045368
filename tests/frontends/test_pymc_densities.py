"""The densities that from_pymc traces, against closed forms and enumeration."""

import numpy as np
import pytest
from scipy import special, stats

import jti
from tests.prior_audit import Traced, audit

pm = pytest.importorskip("pymc")
ORIGIN = np.zeros((1, 1))


def test_an_observed_parent_stays_at_its_data():
    with pm.Model() as model:
        pm.Gamma("z", pm.Normal("w", pm.Normal("x"), 10, observed=3.0), 1)
        pm.TruncatedNormal("t", model["w"] + model["x"], 1, lower=0)  # drawn on the host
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
