from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, sample

import jti
from jti.checks.same_data import require_same_data

Y = np.array([2.0, 1.0, 0.5])


def location(y, shown=True):
    sample("y", dist.Normal(sample("m", dist.Normal())).mask(shown), obs=y)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ((Y[:2],), "3 and 2 observations"),
        ((Y, Y > 0.7), "3 and 2 observations"),
        ((np.log(Y),), "different observed values"),
    ],
)
def test_different_data_are_refused_before_any_run(other, message, key):
    models = {"a": jti.from_numpyro(location, Y), "b": jti.from_numpyro(location, *other)}
    with pytest.raises(jti.ModelError, match=f"'a' and 'b' have {message}"):
        jti.compare(key, models)
    assert jti.compare(key, models, check_data=False, max_seconds=1e-9).names == ("a", "b")


def test_the_same_data_in_other_forms_pass():
    def split():
        sample("one", dist.Normal(), obs=Y[2])
        sample("rest", dist.Normal(), obs=Y[:2].astype(np.float32))

    def residuals():
        sample("e", dist.Normal(), obs=Y - sample("m", dist.Normal()))

    def all_in_a_factor():
        factor("y", dist.Normal(sample("m", dist.Normal())).log_prob(Y).sum())

    def indexed(y):
        sample("y", dist.Normal(y[sample("row", dist.DiscreteUniform(0, 2))]), obs=y)

    require_same_data({"a": jti.from_numpyro(indexed, Y), "b": jti.from_numpyro(location, Y)})
    functions = split, residuals, all_in_a_factor, lambda: location(Y)
    require_same_data(dict(enumerate(map(jti.from_numpyro, functions))))


def scale_in_numpyro(y, power):
    sigma = sample("sigma", dist.ImproperUniform(dist.constraints.positive, (), ()))
    factor("jeffreys", power * jnp.log(sigma))
    factor("censored", dist.Normal(sample("m", dist.Normal()), sigma).log_cdf(0.0))
    sample("y", dist.Normal(0, sigma), obs=y)


def scale_in_pymc(y, power):
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        sigma = pm.HalfFlat("sigma")
        if power:
            pm.Potential("prior", power / 2 * pm.math.log(sigma**2))
        pm.Normal("y", 0, sigma, observed=y)
    return jti.from_pymc(model)


@pytest.mark.parametrize("build", [partial(jti.from_numpyro, scale_in_numpyro), scale_in_pymc])
def test_a_jeffreys_term_must_be_shared_and_hides_no_dropped_rows(build, key):
    def compare(other):
        models = {"a": jti.from_numpyro(scale_in_numpyro, Y, -1.0), "b": other}
        return jti.compare(key, models, improper=["sigma"], max_seconds=1e-9)

    assert compare(build(Y, -1.0)).names == ("a", "b")
    for power in (0.0, -2.0):
        with pytest.raises(jti.ModelError, match="In 'a' it is .* times its power -1;"):
            compare(build(Y, power))
    with pytest.raises(jti.ModelError, match="3 and 2 observations"):
        compare(build(Y[:2], -1.0))


def test_across_front_ends():
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("m"), observed=pm.Data("data", Y))
    models = {"a": jti.from_numpyro(location, Y), "b": jti.from_pymc(model)}
    require_same_data(models)
    pm.set_data({"data": Y + 1}, model=model)
    with pytest.raises(jti.ModelError, match="different observed values"):
        require_same_data(models)
