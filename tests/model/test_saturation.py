import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.special import ndtri
from jax.scipy.stats import norm

import jti
from jti.checks.saturation import check_saturation
from tests.prior_audit import Traced

WIDE = np.sinh(np.linspace(-12, 12, 2**14))


def cube(deviations, noise=0.4, transform=ndtri):
    return jti.from_unit_cube(transform, lambda x: norm.logpdf(deviations, x[0], noise), 1)


def named(prior, log_likelihood):
    return jti.Model({"p": prior}, lambda params: log_likelihood(params["p"]))


class OwnBeta(dist.Beta):
    """Scored from its value, as any family from outside NumPyro is."""


class OwnWeibull(dist.Weibull):
    pass


LEANING = {
    "beyond the cube": lambda: cube(12.0),
    "at the edge of the cube": lambda: cube(9.0),
    "narrow, on the cube's last steps": lambda: cube(8.0, 0.01),
    "an exponential tail of the cube": lambda: cube(40.0, 1.0, lambda u: -jnp.log1p(-u)),
    "a power of 1 - p": lambda: named(dist.Beta(0.01, 0.01), lambda p: 0.02 * jnp.log1p(-p)),
    "a power of a rate": lambda: named(dist.Gamma(1e-3, 1.0), lambda x: 1e-3 * jnp.log(x)),
    "a prior scored past 1": lambda: named(OwnBeta(1.0, 0.05), lambda p: 0.0),
    "a prior scored past 0": lambda: named(OwnWeibull(2.0, 0.002), lambda x: -x),
}
SOUND = {
    "inside the cube": lambda: cube(6.0),
    "the cube's lower tail": lambda: cube(-12.0),
    "an index from the cube": lambda: cube(4.0, 1.0, lambda u: jnp.floor(5 * u)),
    "flat at 1": lambda: named(dist.Beta(0.01, 0.01), lambda p: 1000 * jnp.log(p)),
    "flat at 0": lambda: named(dist.Gamma(1e-3, 1e-3), lambda x: -x),
    "flat at infinity": lambda: named(dist.InverseGamma(1e-3, 1e-3), lambda x: -1 / x),
    "a logit of middling width": lambda: named(dist.RelaxedBernoulliLogits(0.1, 0.0), lambda p: p),
    "a wide logit": lambda: named(dist.RelaxedBernoulliLogits(0.01, 0.0), lambda p: p),
    "far from the origin": lambda: named(dist.Normal(1900.0, 10.0), lambda x: jnp.floor(x) / 99),
    "a tiny scale": lambda: named(dist.LogNormal(-60.0, 1.0), lambda x: -1e26 * x),
    "against a bound": lambda: named(dist.Uniform(0.0, 1.0), lambda p: 1e9 * (p - 1)),
}


def check(model):
    traced, calls = Traced(model), []

    def counted(function):
        return lambda states: calls.append(len(states)) or function(states)

    check_saturation(traced.posterior(WIDE), counted(traced.evaluate), counted(traced.report))
    return sum(calls)


@pytest.mark.parametrize("name", LEANING)
def test_a_posterior_that_leans_on_saturation_is_refused(name):
    with pytest.raises(jti.ModelError, match=r"posterior of params(\[0\]|\['p'\]) leans"):
        check(LEANING[name]())


@pytest.mark.parametrize("name", SOUND)
def test_no_false_alarm(name):
    assert check(SOUND[name]()) < 300


def test_many_far_coordinates_cost_a_few_evaluations():
    states, calls = np.random.default_rng(0).normal(50, 1, (64, 1000)), []
    check_saturation(states, None, lambda states: calls.append(len(states)) or np.exp(states))
    assert sum(calls) < 10


def test_one_saturated_coordinate_is_found_among_many():
    states = np.random.default_rng(0).normal(50, 1, (64, 300))

    def report(states):
        return {"a": states[:, 1:], "b": 1 / (1 + np.exp(-states[:, 0]))}

    def evaluate(states):
        return -((states - 50) ** 2).sum(1) / 2, np.log(1 - report(states)["b"] + 1e-16)

    with pytest.raises(jti.ModelError, match=r"params\['b'\]"):
        check_saturation(states, evaluate, report)
