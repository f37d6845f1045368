import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jti

CENTRE = np.linspace(-2.3, 2.1, 10)


def rastrigin(x, centre):
    return -jnp.sum((x - centre) ** 2 + 10 - 10 * jnp.cos(2 * jnp.pi * (x - centre)))


RASTRIGIN = jti.Model(dist.Uniform(-5.12, 5.12).expand([10]), rastrigin, (CENTRE,))


@pytest.mark.slow
def test_rastrigin_in_ten_dimensions():
    runs = [jti.anneal(jax.random.key(seed), RASTRIGIN) for seed in range(100, 120)]
    assert sum(np.allclose(run.state, CENTRE, atol=1e-4) for run in runs) >= 19
    assert (np.diff(runs[0].trace) >= 0).all()
    assert runs[0].trace.shape == runs[0].betas.shape == (300,)
    assert np.array_equal(jti.anneal(jax.random.key(100), RASTRIGIN).trace, runs[0].trace)


@pytest.mark.parametrize(
    ("options", "within"),
    [
        ({}, 1e-3),
        ({"schedule": "logarithmic"}, 1e-3),
        ({"schedule": np.geomspace(1, 100, 30)}, 1e-3),
        ({"kernel": "nuts", "steps": 40}, 1e-3),
        ({"kernel": "random_walk", "chains": 32}, 0.02),
    ],
)
def test_the_mode_is_in_the_users_coordinates(options, within, key):
    prior = {"rate": dist.Gamma(3.0, 1.0), "shares": dist.Dirichlet(np.array([2.0, 3.0, 4.0]))}
    found = jti.anneal(key, jti.Model(prior, _poisson_count), **options)
    shares = np.array([1, 2, 3]) / 6
    assert found.state["rate"] == pytest.approx(
        3, abs=3 * within
    )  # Gamma(7, 2); on a log scale, 3.5
    np.testing.assert_allclose(found.state["shares"], shares, atol=within)
    height = stats.gamma.logpdf(3, 3) + stats.poisson.logpmf(4, 3)
    height += stats.dirichlet.logpdf(shares, [2, 3, 4])
    assert found.log_density == pytest.approx(height, abs=within)


def _poisson_count(params):
    return dist.Poisson(params["rate"]).log_prob(4)


def _numpyro():
    def model():
        numpyro.sample("y", dist.Normal(jnp.log(numpyro.sample("x", dist.LogNormal()))), obs=1.0)

    return jti.from_numpyro(model)


def _pymc():
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        pm.Normal("y", pm.math.log(pm.LogNormal("x")), observed=1.0)
    return jti.from_pymc(model)


def _cube():
    def transform(u):
        return {"x": jnp.exp(jax.scipy.special.ndtri(u[0]))}

    return jti.from_unit_cube(transform, lambda p: dist.Normal(jnp.log(p["x"])).log_prob(1.0), 1)


@pytest.mark.parametrize("build", [_numpyro, _pymc, _cube])
def test_every_front_end_drops_its_jacobian(build, key):
    # The posterior is log-normal with mean 1/2 and variance 1/2, so its mode is 1.
    found = jti.anneal(key, build(), steps=40)
    assert found.state["x"] == pytest.approx(1, abs=1e-3)
    assert found.log_density == pytest.approx(stats.norm.logpdf([0, 1]).sum(), abs=1e-6)


def test_a_mode_on_the_edge_is_found_and_an_unbounded_density_is_refused(key):
    edge = jti.Model(dist.Exponential(2.0).expand([5]), lambda x: 0.0)
    assert jti.anneal(key, edge).log_density == pytest.approx(5 * np.log(2), abs=1e-3)
    prior = {"scale": dist.HalfNormal(1), "x": dist.Normal(0, 1).expand([3])}
    funnel = jti.Model(prior, lambda p: dist.Normal(0, p["scale"]).log_prob(p["x"]).sum())
    with pytest.raises(jti.ModelError, match="without bound"):
        jti.anneal(key, funnel)


def test_a_models_own_kernel_is_cooled_with_its_prior(key):
    fields, flags = np.linspace(-3, 3, 40), dist.Bernoulli(0.2).expand([40])

    def gibbs(key, on, weights, tuning, args):
        logits = weights.prior * np.log(0.25) + weights.likelihood * fields
        on = jax.random.bernoulli(key, jax.nn.sigmoid(logits)).astype(on.dtype)
        return on, jti.Terms(flags.log_prob(on).sum(), on @ fields), jti.StepInfo()

    model = jti.Model(flags, lambda on: on @ fields, kernel=jti.Kernel(gibbs))
    np.testing.assert_array_equal(jti.anneal(key, model, chains=2).state, fields > np.log(4))


@pytest.mark.parametrize(
    "option",
    [{"schedule": "linear"}, {"schedule": [2, 1]}, {"schedule": []}, {"steps": 1}, {"chains": 4}],
)
def test_a_bad_option_is_named(option, key):
    with pytest.raises(ValueError, match=next(iter(option))):
        jti.anneal(key, RASTRIGIN, **option)
