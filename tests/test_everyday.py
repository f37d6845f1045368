"""Improper priors, the user's own draws, and comparisons that are saved or resumed."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import integrate, special, stats

import jti
from benchmarks.problems import bumps, gaussian, normal
from jti.engine.checkpoint import Checkpoint

# Student's differences in hours of sleep.
SLEEP = np.array([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4])
REAL = dist.ImproperUniform(dist.constraints.real, (), ())
POSITIVE = dist.ImproperUniform(dist.constraints.positive, (), ())


def t_test(y, effect_prior):
    sigma = numpyro.sample("sigma", POSITIVE)
    numpyro.factor("jeffreys", -jnp.log(sigma))
    effect = 0 if effect_prior is None else numpyro.sample("effect", effect_prior)
    numpyro.sample("y", dist.Normal(effect * sigma, sigma), obs=y)


def jeffreys_normal(y):
    """The evidence for a flat mean and a density of 1 / sigma."""
    count, squares = len(y), len(y) * y.var()
    return (
        special.gammaln((count - 1) / 2)
        - (count - 1) / 2 * np.log(np.pi * squares)
        - np.log(4 * count) / 2
    )


def test_the_default_t_test_one_and_two_sided(key):
    priors = {"null": None, "any": dist.Cauchy(0, 0.5**0.5), "positive": dist.HalfCauchy(0.5**0.5)}
    models = {name: jti.from_numpyro(t_test, SLEEP, prior) for name, prior in priors.items()}
    found = jti.compare(key, models, improper=["sigma"], tolerance=0.01)
    t = stats.ttest_1samp(SLEEP, 0).statistic
    one_sided = integrate.quad(
        lambda effect: (
            stats.nct.pdf(t, 9, effect * 10**0.5) * stats.halfcauchy.pdf(effect, 0, 0.5**0.5)
        ),
        0,
        6,
    )[0] / stats.t.pdf(t, 9)
    for name, factor in (("any", 17.259), ("positive", one_sided)):
        value, error = found.log_bayes_factor(name, "null")
        assert abs(value - np.log(factor)) < 4 * error < 0.06
    assert "up to a constant" in found.results["any"].notes[0]


def location_and_scale(params, y):
    return normal(y, params["mean"], params["sigma"]).sum() - jnp.log(params["sigma"])


@pytest.mark.parametrize(("shift", "unit"), [(0, 1), (3e6, 1e4), (2000, 1), (0, 1e-5)])
def test_flat_priors_in_any_units(shift, unit, key, assert_right):
    y = shift + unit * SLEEP
    model = jti.Model({"mean": REAL, "sigma": POSITIVE}, location_and_scale, (y,))
    assert_right(jti.evidence(key, model, improper=["mean", "sigma"]), jeffreys_normal(y))


def test_a_g_prior_regression_in_pymc_matches_its_closed_form(key):
    pm = pytest.importorskip("pymc")
    rng = np.random.default_rng(0)
    x = rng.normal(size=30)
    x, y = x - x.mean(), 5 + 0.5 * x + rng.normal(size=30)

    def build(sloped):
        with pm.Model() as model:
            sigma = pm.HalfFlat("sigma")
            pm.Potential("jeffreys", -pm.math.log(sigma))
            slope = pm.Normal("slope", 0, sigma * (30 / (x @ x)) ** 0.5) if sloped else 0
            pm.Normal("y", pm.Flat("mean") + slope * x, sigma, observed=y)
        return jti.from_pymc(model)

    found = jti.compare(key, {0: build(False), 1: build(True)}, improper=["mean", "sigma"])
    exact = 14 * np.log(31) - 14.5 * np.log(1 + 30 * (1 - np.corrcoef(x, y)[0, 1] ** 2))
    value, error = found.log_bayes_factor(1, 0)
    assert abs(value - exact) < 4 * error
    assert abs(found.results[0].log_evidence - jeffreys_normal(y)) < 4 * error


IMPROPER_POSTERIORS = {
    "unused": ({"a": REAL, "b": REAL}, lambda p: normal(1, p["a"], 1)),
    "collinear": ({"a": REAL, "b": REAL}, lambda p: normal(SLEEP, p["a"] + 2 * p["b"], 1).sum()),
    "separated": ({"a": REAL}, lambda p: 3 * jax.nn.log_sigmoid(p["a"])),
    "one point": ({"mean": REAL, "sigma": POSITIVE}, lambda p: location_and_scale(p, SLEEP[:1])),
    "a layer's scale": (
        {"a": POSITIVE},
        lambda p: normal(SLEEP, 0, jnp.hypot(2, p["a"])).sum() - jnp.log(p["a"]),
    ),
}


@pytest.mark.slow
def test_a_long_but_proper_ridge_is_not_refused(key, assert_right):
    times = 1e6 + np.arange(10.0)
    design = np.column_stack([np.ones(10), times - times.mean()])
    residual = np.linalg.lstsq(design, SLEEP)[1][0]
    truth = -4 * np.log(2 * np.pi) - residual / 2 - np.linalg.slogdet(design.T @ design)[1] / 2
    model = jti.Model(
        {"a": REAL, "b": REAL}, lambda p: normal(SLEEP, p["a"] + p["b"] * times, 1).sum()
    )
    assert_right(jti.evidence(key, model, improper=["a", "b"]), truth)


@pytest.mark.parametrize("name", IMPROPER_POSTERIORS)
def test_an_improper_posterior_is_refused(name, key):
    prior, log_likelihood = IMPROPER_POSTERIORS[name]
    with pytest.raises(jti.ModelError, match="posterior is improper"):
        jti.evidence(key, jti.Model(prior, log_likelihood), improper=list(prior))


def test_improper_priors_must_be_declared_and_shared(key):
    flat, half = (jti.Model({"a": prior}, lambda p: -(p["a"] ** 2)) for prior in (REAL, POSITIVE))
    proper = jti.Model({"a": dist.Normal(0, 1)}, flat.log_likelihood)
    with pytest.raises(jti.ModelError, match=r"improper=\['a'\]"):
        jti.evidence(key, flat)
    with pytest.raises(jti.ModelError, match="improper names 'a'"):
        jti.evidence(key, proper, improper=["a"])
    for other, form in ((half, "flat on positive values"), (proper, "proper or absent")):
        with pytest.raises(jti.ModelError, match=f"in 'other' it is {form}"):
            jti.compare(key, {"flat": flat, "other": other}, improper=["a"])


def test_given_draws_reveal_a_mode_that_no_search_would_find(key, assert_right):
    case = bumps(20, 1, [0.5, 0.5], [0.5, -0.5], [0.2, 0.02])
    hidden = -0.5 + 0.02 * np.random.default_rng(0).normal(size=(100, 20))
    assert_right(jti.evidence(key, case.model, draws=hidden), case.truth)
    easy = bumps(20, 1, [0.5, 0.5], [0.5, -0.5], [0.2, 0.2])
    assert_right(jti.evidence(key, easy.model, draws=hidden + 3), easy.truth)


def counts_model(counts):
    shares = numpyro.sample("shares", dist.Dirichlet(np.ones(3)))
    rate = numpyro.sample("rate", dist.Gamma(2.0, 1e-3))
    numpyro.sample(
        "counts", dist.Poisson(numpyro.deterministic("means", rate * shares)), obs=counts
    )


def test_draws_in_every_form(key, assert_right):
    counts = np.array([900, 40, 3000])
    mcmc = MCMC(NUTS(counts_model), num_warmup=100, num_samples=100, progress_bar=False)
    mcmc.run(key, counts)
    model = jti.from_numpyro(counts_model, counts)
    truth = stats.nbinom.logpmf(counts.sum(), 2, 1e-3 / 1.001) - np.log(
        special.comb(counts.sum() + 2, 2)
    )
    result = jti.evidence(key, model, draws=mcmc)
    assert_right(result, truth)
    forms = [mcmc.get_samples(group_by_chain=True), result.draws]
    for draws in forms:
        assert_right(jti.compare(key, {"m": model}, draws={"m": draws}).results["m"], truth)
    good = {"shares": np.full((9, 3), 1 / 3), "rate": np.ones(9)}
    for message, draws in {
        r"lacks \['rate'\] and has \['Rate'\]": {"shares": good["shares"], "Rate": good["rate"]},
        r"draws\['shares'\] is shaped \(3, 9\)": good | {"shares": good["shares"].T},
        "different numbers": good | {"rate": np.ones(8)},
    }.items():
        with pytest.raises(ValueError, match=message):
            jti.evidence(key, model, draws=draws)
    pytest.importorskip("arviz")
    assert_right(jti.evidence(key, model, draws=result.to_arviz()), truth)


def test_given_draws_are_found_in_the_chains_coordinates(key):
    from jti.engine.given_draws import checked_draws, states_at
    from jti.engine.options import Options
    from jti.engine.run import Run

    sampler = Run(key, jti.from_numpyro(counts_model, np.array([900, 40, 3000])), Options()).sampler
    wanted = {"shares": np.array([[0.9, 1e-4, 0.0999]]), "rate": np.array([3e7])}
    found = sampler.report(states_at(sampler, checked_draws(sampler, wanted), np.zeros(3)))
    for name, value in wanted.items():
        np.testing.assert_allclose(found[name][:1], value, rtol=1e-3)


def test_a_comparison_resumes_and_comes_back_from_a_file(key, tmp_path, monkeypatch):
    models = {
        ("a", 1): gaussian().model,
        2: gaussian(observed=3.0).model,
        "bad": gaussian(observed=np.nan).model,
    }
    unbroken, write, writes = jti.compare(key, models), Checkpoint.write, []

    def write_then_stop(self):
        writes.append(write(self))
        if len(writes) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "write", write_then_stop)
    with pytest.raises(KeyboardInterrupt):
        jti.compare(key, models, checkpoint=tmp_path / "runs")
    jti.compare(key, models, checkpoint=tmp_path / "runs").save(tmp_path / "saved")
    assert len(writes) == sum(len(result.history) + 1 for result in unbroken.results.values())
    loaded = jti.load(tmp_path / "saved")
    np.testing.assert_equal(loaded.rows(), unbroken.rows())
    assert isinstance(loaded.failures["bad"], jti.ModelError)
    with pytest.raises(ValueError, match="different"):
        jti.compare(key, dict(reversed(models.items())), checkpoint=tmp_path / "runs")
