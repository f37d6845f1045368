import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jti
from benchmarks.problems import gaussian_likelihood, normal

STANDARD = dist.Normal(0, 1)


def flat(x):
    return 0.0


def own(log_prob, scale=1.0):
    return jti.Prior(log_prob, lambda key: {"x": scale * jax.random.normal(key)})


BY_TRACING = {
    "scalar, not shape .3,": (dist.Normal(0, 1).expand([3]), lambda x: -(x**2)),
    "scalar, not NoneType": (STANDARD, lambda x: None),
    "NumPy": (STANDARD, lambda x: np.exp(x)),
    "control flow": (STANDARD, lambda x: x if x > 0 else -x),
    "slope is improper": ({"slope": dist.ImproperUniform(dist.constraints.real, (), ())}, flat),
    "a.b is improper": ({"a": {"b": dist.Normal(0, 1).mask(False)}}, flat),
    "n is discrete": ({"n": dist.Poisson(3.0)}, flat),
    "x is a float": ({"x": 1.0}, flat),
    "GiB": (dist.Normal(0, 1).expand([10**9]), flat),
}
BY_EVALUATING = {
    r"\+inf at": (STANDARD, lambda x: jnp.where(x > 1, jnp.inf, 0.0)),
    "zero at all": (STANDARD, lambda x: jnp.where(x > 50, 0.0, -jnp.inf)),
    r"log_likelihood is NaN at \d\d.\d% of prior draws, such as {scale: -": (
        {"scale": STANDARD},
        lambda params: normal(1, 0, params["scale"]),
    ),
    "NaN at .* near the posterior": (STANDARD, lambda x: normal(8, x, 0.1) + 0 * jnp.log(8 - x)),
    "gradient is NaN": (STANDARD, lambda x: jnp.where(x > 0, jnp.sqrt(x), 0)),
    r"improper: draws of params\['x'\]": (own(flat), flat),
    "sample disagrees": (own(lambda params: normal(params["x"], 0, 1), scale=1.5), flat),
    "not finite at its own draws": (own(lambda params: jnp.log(params["x"])), flat),
}


@pytest.mark.parametrize("message", BY_TRACING)
def test_refused_without_compiling(message, key, compilations):
    with pytest.raises(jti.ModelError, match=message):
        jti.evidence(key, jti.Model(*BY_TRACING[message]))
    assert compilations() == 0


@pytest.mark.parametrize("message", BY_EVALUATING)
def test_refused_before_sampling(message, key):
    with pytest.raises(jti.ModelError, match=message):
        jti.evidence(key, jti.Model(*BY_EVALUATING[message]))


def test_nan_data_is_named(key):
    model = jti.Model(STANDARD, gaussian_likelihood, (np.array([1.0, np.nan]), 1.0))
    with pytest.raises(jti.ModelError, match=r"args\[0\] has 1, the first at index \[1\]"):
        jti.evidence(key, model)


def test_nan_beneath_a_mask_is_fine(key, assert_right):
    def log_likelihood(x, y):
        return dist.Normal(x, 1).mask(~jnp.isnan(y)).log_prob(y).sum()

    model = jti.Model(STANDARD, log_likelihood, (np.array([1.0, np.nan]),))
    assert_right(jti.evidence(key, model), stats.norm.logpdf(1, 0, 2**0.5))


def test_a_likelihood_without_a_gradient_is_sent_to_the_random_walk(key, assert_right):
    def log_likelihood(x):
        return jax.lax.while_loop(lambda value: value > 0, lambda _: normal(1, x, 1), 1.0)

    model = jti.Model(STANDARD, log_likelihood)
    with pytest.raises(jti.ModelError, match="random_walk"):
        jti.evidence(key, model)
    assert_right(jti.evidence(key, model, kernel="random_walk"), stats.norm.logpdf(1, 0, 2**0.5))


def test_args_must_be_a_tuple():
    with pytest.raises(jti.ModelError, match=r"args=\(data,\)"):
        jti.Model(STANDARD, flat, np.zeros(3))
