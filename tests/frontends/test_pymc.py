import os

import numpy as np
import pytest
from scipy import special, stats

import jti
from benchmarks.front_ends import pymc_schools

pm = pytest.importorskip("pymc")
ORDERED = pm.distributions.transforms.ordered


def test_eight_schools_leaves_xla_alone(key, assert_right):
    flags = os.environ.get("XLA_FLAGS")
    result = jti.evidence(key, pymc_schools())
    assert_right(result, -31.2157, 5e-5)
    assert result.draws.keys() == {"mu", "tau", "z", "theta"}
    assert os.environ.get("XLA_FLAGS") == flags


def ordered_iid():
    x = pm.Normal("x", 0, 1, shape=3, transform=ORDERED)
    pm.Normal("y", x, 1, observed=np.zeros(3))
    return -3.796536


def ordered_with_distinct_means():
    x = pm.Normal("x", [1.0, 0.0], 1, transform=ORDERED)
    pm.Potential("tilt", x[1] - x[0])
    # The gap is N(-1, 2), cut at 0.
    return stats.norm.logcdf(1 / 2**0.5) - stats.norm.logcdf(-1 / 2**0.5)


def simplex_and_dependent_bounds():
    pm.Categorical("y", pm.Dirichlet("p", np.ones(3)), observed=[0, 0, 2])
    pm.Potential("tilt", 2 * pm.math.log(pm.Uniform("x", 0, pm.Uniform("top", 1, 3))))
    return np.log(2 * 2 / 120) + np.log(13 / 9)


def angle():
    pm.Potential("tilt", pm.math.cos(pm.VonMises("x", 0, 2)))
    return np.log(special.i0(3) / special.i0(2))


def invalid_parameter():
    pm.Bernoulli("y", pm.Uniform("p", 0, 2), observed=pm.Data("data", [1]))
    return np.log(1 / 4)


def truncated():
    pm.Normal("y", pm.TruncatedNormal("x", 0, 1, lower=0), 1, observed=0)
    return stats.norm.logpdf(0, 0, 2**0.5)


@pytest.mark.parametrize(
    "build",
    [
        ordered_iid,
        ordered_with_distinct_means,
        simplex_and_dependent_bounds,
        angle,
        invalid_parameter,
        truncated,
    ],
)
def test_models_run_unchanged(build, key, assert_right):
    with pm.Model() as model:
        truth = build()
    assert_right(jti.evidence(key, jti.from_pymc(model)), truth)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pm.Flat("x"), "'x' is improper"),
        (lambda: pm.Normal("y", pm.Poisson("n", 1), observed=1), "'n' is discrete"),
        (lambda: pm.CustomDist("x", logp=lambda x: -(x**2)), "'x' has no sampler"),
        (
            lambda: pm.Normal(
                "y", pm.Normal("x"), observed=pm.Minibatch(np.zeros(9), batch_size=3)
            ),
            "'y' sees a random part",
        ),
        (
            lambda: pm.Normal("y", pm.Normal("x"), observed=np.zeros(3), total_size=9),
            "'y' is scaled by total_size",
        ),
        (
            lambda: pm.MvNormal("y", pm.Normal("x", shape=2), np.eye(2), observed=[1, np.nan]),
            "'y_unobserved' is partly imputed",
        ),
        (lambda: pm.GaussianRandomWalk("x", init_dist=pm.Flat.dist(), steps=2), "'x' is improper"),
        (
            lambda: pm.Mixture("x", [0.5, 0.5], [pm.Normal.dist(), pm.DiracDelta.dist(0.0)]),
            "'x' has a point mass",
        ),
    ],
)
def test_refusals_name_the_variable(build, message, key):
    with pm.Model() as model:
        build()
    with pytest.raises(jti.ModelError, match=message):
        jti.evidence(key, jti.from_pymc(model))
