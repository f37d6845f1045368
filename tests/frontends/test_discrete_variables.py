"""Null models and discrete variables, from `Model` and both front ends."""

import itertools

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, plate, sample
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import jti
from tests.prior_audit import Traced

Y = np.array([2.0, -1.0, 0.5])
SPARE = np.random.default_rng(0).normal(size=(4000, 1))


def in_pymc(build):
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        build(pm)
    return jti.from_pymc(model)


def assert_frequencies(outcomes, probabilities):
    counts = np.bincount(outcomes, minlength=len(probabilities))
    assert stats.chisquare(counts, len(outcomes) * probabilities).pvalue > 1e-3


NULLS = {
    "Model": lambda: jti.Model({}, lambda _, y: dist.Normal().log_prob(y).sum(), (Y,)),
    "NumPyro": lambda: jti.from_numpyro(lambda y: sample("y", dist.Normal(), obs=y), Y),
    "PyMC": lambda: in_pymc(lambda pm: pm.Normal("y", observed=Y)),
}
SHIFTS = {
    "Model": lambda: jti.Model(
        {"n": dist.DiscreteUniform(-1, 1)}, lambda p: dist.Normal(p["n"]).log_prob(Y).sum()
    ),
    "NumPyro": lambda: jti.from_numpyro(
        lambda: sample("y", dist.Normal(sample("n", dist.DiscreteUniform(-1, 1))), obs=Y)
    ),
    "PyMC": lambda: in_pymc(lambda pm: pm.Normal("y", pm.DiscreteUniform("n", -1, 1), observed=Y)),
}


@pytest.mark.parametrize("form", NULLS)
def test_a_model_without_parameters(form):
    traced = Traced(NULLS[form]())
    assert traced.log_evidence() == pytest.approx(stats.norm.logpdf(Y).sum())
    assert traced.report(SPARE) == {}


@pytest.mark.parametrize("form", SHIFTS)
def test_a_model_with_only_a_discrete_parameter(form):
    traced, terms = Traced(SHIFTS[form]()), stats.norm.logpdf(Y, np.c_[-1:2]).sum(1)
    assert traced.log_evidence() == pytest.approx(special.logsumexp(terms, b=1 / 3))
    assert_frequencies(traced.report(SPARE)["n"] + 1, special.softmax(terms))


def test_a_tree_of_discrete_and_continuous_priors():
    prior = [dist.Bernoulli(0.3), dist.Normal(0, 2)]
    traced = Traced(jti.Model(prior, lambda p: dist.Normal(p[0] * p[1]).log_prob(2.0)))
    truth = np.log([0.7, 0.3] @ stats.norm.pdf(2, 0, [1, 5**0.5]))
    assert traced.log_evidence() == pytest.approx(truth, abs=1e-5)


@pytest.mark.slow
def test_a_bayes_factor_against_a_point_null(key):
    free = jti.from_numpyro(lambda: sample("y", dist.Normal(sample("m", dist.Normal())), obs=Y))
    found = jti.compare(key, {"null": NULLS["NumPyro"](), "free": free})
    value, error = found.log_bayes_factor("free", "null")
    truth = stats.multivariate_normal.logpdf(Y, cov=1 + np.eye(3)) - stats.norm.logpdf(Y).sum()
    assert abs(value - truth) < 4 * error + 1e-6


def test_numpyro_labels_are_drawn_jointly_with_what_they_share():
    pytest.importorskip("funsor")

    def model():
        shift = sample("shift", dist.DiscreteUniform(-1, 0))
        with plate("rows", 2):
            mean = deterministic("mean", shift + sample("label", dist.Bernoulli(0.3)))
            sample("y", dist.Normal(mean), obs=Y[1:])

    draws = Traced(jti.from_numpyro(model)).report(SPARE)
    np.testing.assert_array_equal(draws["mean"], draws["shift"][:, None] + draws["label"])
    states = np.array(list(itertools.product([-1, 0], [0, 1], [0, 1])))
    weights = stats.bernoulli.pmf(states[:, 1:], 0.3)
    weights = (weights * stats.norm.pdf(Y[1:], states[:, :1] + states[:, 1:])).prod(1)
    assert_frequencies(4 * (draws["shift"] + 1) + draws["label"] @ [2, 1], weights / weights.sum())


@pytest.mark.parametrize("form", ["scan", "second order", "loop"])
def test_the_states_of_a_markov_chain_are_drawn_jointly(form):
    pytest.importorskip("funsor")
    y = np.array([0.3, 0.8, 0.5, 0.1, 0.6])
    lag = 0.3 * (form == "second order")

    def step(carry, datum, name=""):
        state = sample(
            f"state{name}", dist.Bernoulli(0.2 + (0.6 - lag) * carry[1] + lag * carry[0])
        )
        sample(f"y{name}", dist.Normal(state), obs=datum)
        return (carry[1] if lag else 0, state), None

    def model():
        if form != "loop":
            return scan(step, (0, 0), y, history=1 + (lag > 0))
        carry = 0, 0
        for time in range(len(y)):
            with plate("copies", 2):
                carry, _ = step(carry, y[time], time)

    draws = Traced(jti.from_numpyro(model)).report(SPARE)
    if form == "loop":
        draws["state"] = np.stack([draws[f"state{time}"][:, 1] for time in range(len(y))], 1)
    paths = np.array(list(itertools.product([0, 1], repeat=len(y))))
    padded = np.pad(paths, ((0, 0), (2, 0)))
    chances = 0.2 + (0.6 - lag) * padded[:, 1:-1] + lag * padded[:, :-2]
    weights = (stats.bernoulli.pmf(paths, chances) * stats.norm.pdf(y, paths)).prod(1)
    assert_frequencies(draws["state"] @ 2 ** np.arange(len(y))[::-1], weights / weights.sum())


def test_pymc_labels_are_summed_row_by_row():
    y = np.linspace(-1, 2, 40)

    def build(pm):
        label = pm.Categorical("label", [0.3, 0.7], shape=len(y))
        pm.Normal("y", label * pm.Normal("x"), observed=y)

    traced, terms = Traced(in_pymc(build)), [0.3, 0.7] * stats.norm.pdf(y[:, None], [0, 1.5])
    states = 1.5 + 1e-9 * SPARE
    np.testing.assert_allclose(traced.log_prior(states[:1]), stats.norm.logpdf(1.5), 1e-6)
    np.testing.assert_allclose(traced.log_likelihood(states[:1]), np.log(terms.sum(1)).sum())
    shares = traced.report(states)["label"].mean(0)
    np.testing.assert_allclose(shares, terms[:, 1] / terms.sum(1), atol=0.035)


@pytest.mark.parametrize("mean", [lambda z: z.sum(), lambda z: z[::-1], lambda z: z[:5]])
def test_pymc_labels_that_interact_are_refused(mean):
    def build(pm):
        found = mean(pm.Bernoulli("z", 0.5, shape=20))
        pm.Normal("y", found, observed=np.zeros(found.type.shape))

    with pytest.raises(jti.ModelError, match="'z'.* cannot be summed out"):
        in_pymc(build)


@pytest.mark.slow
def test_the_coal_mining_change_point_in_pymc(key, public, assert_right):
    dates = np.genfromtxt(public("coal.csv"), delimiter=",", names=True)["date"]
    counts = np.bincount(dates.astype(int) - 1851).astype(float)
    counts[[39, 83]], years = np.nan, 1851 + np.arange(len(counts))

    def build(pm):
        switch = pm.DiscreteUniform("switch", years.min(), years.max())
        rate = pm.math.switch(
            switch >= years, pm.Exponential("early", 1), pm.Exponential("late", 1)
        )
        with pytest.warns(Warning):
            pm.Poisson("disasters", rate, observed=counts)

    def part(n):
        n = n[~np.isnan(n)]
        total = n.sum() + 1
        return special.gammaln(total) - total * np.log(len(n) + 1) - special.gammaln(n + 1).sum()

    terms = [part(counts[years <= year]) + part(counts[years > year]) for year in years]
    result = jti.evidence(key, in_pymc(build))
    assert_right(result, special.logsumexp(terms) - np.log(len(years)))
    shares = np.bincount(result.draws["switch"] - 1851, minlength=len(years))
    assert np.abs(shares / shares.sum() - special.softmax(terms)).max() < 0.06
    assert result.draws["disasters"].shape[1:] == counts.shape
