import itertools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from scipy import integrate, special, stats

import jti
from benchmarks.front_ends import numpyro_schools, unit_cube_schools
from benchmarks.problems import SCHOOLS
from tests.prior_audit import Traced

Y = np.array([0.3, -1.2, 2.0, 0.7])


def gaussian_evidence(y, covariance):
    return stats.multivariate_normal.logpdf(y, cov=covariance)


def test_eight_schools_and_its_site_names(key, assert_right):
    result = jti.evidence(key, numpyro_schools())
    assert_right(result, -31.2157, 5e-5)
    draws = result.draws
    assert draws.keys() == {"mu", "tau", "z", "theta"}
    np.testing.assert_allclose(
        draws["theta"], draws["mu"][:, None] + draws["tau"][:, None] * draws["z"]
    )


def test_eight_schools_on_the_unit_cube(key, assert_right):
    result = jti.evidence(key, unit_cube_schools())
    assert_right(result, -31.2157, 5e-5)
    assert result.draws[:, 1].min() > 0


def reparameterised_hierarchy():
    @numpyro.handlers.reparam(config={"theta": LocScaleReparam(0)})
    def model(y, sigma):
        mu, tau = (
            numpyro.sample("mu", dist.Normal(0, 5)),
            numpyro.sample("tau", dist.LogNormal(1.5, 1)),
        )
        with numpyro.plate("schools", len(y)):
            numpyro.sample(
                "y", dist.Normal(numpyro.sample("theta", dist.Normal(mu, tau)), sigma), obs=y
            )

    return jti.from_numpyro(model, *SCHOOLS), -31.215700


def binomial_batting():
    at_bats, hits = np.array([45, 45, 40]), np.array([18, 12, 7])

    def model(at_bats, hits=None):
        with numpyro.plate("players", at_bats.shape[0]):
            numpyro.sample(
                "hits", dist.Binomial(at_bats, numpyro.sample("phi", dist.Uniform(0, 1))), obs=hits
            )

    return jti.from_numpyro(model, at_bats, hits=hits), -np.log(at_bats + 1).sum()


def groups_counted_with_numpy():
    groups = np.array([0, 1, 1, 2])

    def model(groups, y):
        with numpyro.plate("groups", len(np.unique(groups))):
            level = numpyro.sample("level", dist.Normal(0, 2))
        numpyro.sample("y", dist.Normal(level[groups], 1), obs=y)

    return jti.from_numpyro(model, groups, Y), gaussian_evidence(
        Y, 4 * (groups[:, None] == groups) + np.eye(4)
    )


def scanned_time_series():
    def model(y):
        def transition(level, value):
            level = numpyro.sample("level", dist.Normal(level, 1))
            numpyro.sample("y", dist.Normal(level, 1), obs=value)
            return level, None

        scan(transition, 0.0, y)

    times = np.arange(1, 5)
    return jti.from_numpyro(model, Y), gaussian_evidence(
        Y, np.minimum(times[:, None], times) + np.eye(4)
    )


def gaussian_process():
    x = np.arange(4.0)

    def covariance(length, xp):
        return xp.exp(-(((x[:, None] - x) / length) ** 2) / 2) + 0.3 * np.eye(4)

    def model(y):
        length = numpyro.sample("length", dist.LogNormal(0, 1))
        numpyro.sample("y", dist.MultivariateNormal(jnp.zeros(4), covariance(length, jnp)), obs=y)

    def integrand(log_length):
        return np.exp(gaussian_evidence(Y, covariance(np.exp(log_length), np))) * stats.norm.pdf(
            log_length
        )

    return jti.from_numpyro(model, Y), np.log(integrate.quad(integrand, -9, 9, epsabs=0)[0])


def enumerated_mixture():
    pytest.importorskip("funsor")

    def model(y):
        with numpyro.plate("components", 2):
            means = numpyro.sample("means", dist.Normal(0, 2))
        with numpyro.plate("data", len(y)):
            label = numpyro.sample("label", dist.Categorical(jnp.array([0.3, 0.7])))
            numpyro.sample("y", dist.Normal(means[label], 1), obs=y)

    terms = [
        np.log([0.3, 0.7])[labels].sum()
        + gaussian_evidence(Y, 4 * (labels[:, None] == labels) + np.eye(4))
        for labels in map(np.array, itertools.product([0, 1], repeat=4))
    ]
    return jti.from_numpyro(model, Y), special.logsumexp(terms)


def dependent_support_and_factor():
    def model():
        top = numpyro.sample("top", dist.Uniform(1, 3))
        numpyro.factor("tilt", 2 * jnp.log(numpyro.sample("x", dist.Uniform(0, top))))

    return jti.from_numpyro(model), np.log(13 / 9)


def missing_observations():
    def model(y):
        mean = numpyro.sample("mean", dist.Normal(0, 1))
        with numpyro.plate("data", 4):
            filled = numpyro.sample("y", dist.Normal(mean, 1), obs=y, obs_mask=~jnp.isnan(y))
        numpyro.sample("last", dist.Normal(filled[3], 1), obs=1.5)

    truth = gaussian_evidence([*Y[:3], 1.5], 1 + np.diag([1, 1, 1, 2]))
    return jti.from_numpyro(model, np.append(Y[:3], np.nan)), truth


def ordered_cutpoints():
    def model():
        base = dist.Normal(0, 1).expand([3])
        points = numpyro.sample(
            "points", dist.TransformedDistribution(base, dist.transforms.OrderedTransform())
        )
        numpyro.sample("y", dist.Normal(jnp.log(points[2] - points[1]), 1), obs=1.0)

    return jti.from_numpyro(model), stats.norm.logpdf(1, 0, 2**0.5)


@pytest.mark.parametrize(
    "build",
    [
        reparameterised_hierarchy,
        binomial_batting,
        groups_counted_with_numpy,
        scanned_time_series,
        gaussian_process,
        enumerated_mixture,
        dependent_support_and_factor,
        missing_observations,
        ordered_cutpoints,
    ],
)
def test_models_run_unchanged(build, key, assert_right):
    model, truth = build()
    assert_right(jti.evidence(key, model), truth, 5e-5)


def location(y, scale):
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0, scale)), 1), obs=y)


def test_a_closure_over_new_data_is_the_same_computation():
    def traced(y):
        model = jti.from_numpyro(
            lambda: numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal())), obs=y)
        )
        return Traced(model)

    first, second = traced(np.zeros(2)), traced(np.ones(2))
    assert first.density == second.density
    difference = [first.density.log_likelihood(one.data, np.zeros(1)) for one in (first, second)]
    assert np.subtract(*difference) == pytest.approx(1)


def test_new_data_compile_nothing_and_reweighting_works(key, compilations, assert_right):
    jti.evidence(key, jti.from_numpyro(location, Y, 3.0))
    compilations()
    model = jti.from_numpyro(location, Y + 1, 5.0)
    result = jti.evidence(key, model)
    assert compilations() == 0
    assert_right(result, gaussian_evidence(Y + 1, 25 + np.eye(4)))
    found = jti.reweight(result, model, jti.from_numpyro(location, Y + 1, 2.0))
    assert_right(found, gaussian_evidence(Y + 1, 4 + np.eye(4)))


def test_a_batch_of_numpyro_models(key, assert_right):
    scales = [1.0, 4.0]
    results = jti.evidence_batch(key, [jti.from_numpyro(location, Y, scale) for scale in scales])
    for result, scale in zip(results, scales):
        assert_right(result, gaussian_evidence(Y, scale**2 + np.eye(4)))


def subsampled():
    with numpyro.plate("rows", 10, subsample_size=5):
        numpyro.sample("x", dist.Normal(0, 1))


def one_site(distribution):
    return lambda: numpyro.sample("x", distribution)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (subsampled, "'rows' is subsampled"),
        (one_site(dist.ImproperUniform(dist.constraints.real, (), ())), "'x' is improper"),
        (one_site(dist.Normal(0, 1).mask(False)), "'x' is improper"),
        (numpyro.handlers.scale(one_site(dist.Normal(0, 1)), 2.0), "'x' is scaled"),
        (one_site(dist.Poisson(1.0)), "'x' is discrete"),
        (lambda: np.exp(one_site(dist.Normal(0, 1))()), "NumPy"),
        (one_site(dist.Normal(0, 1).mask(False)), "observe them with obs_mask"),
        (one_site(dist.Bernoulli(0.5).mask(False)), "discrete latent 'x' is masked"),
        (one_site(dist.DiscreteUniform(0, np.array([2, 3]))), "'x' cannot be summed out"),
    ],
)
def test_refusals_name_the_site(model, message, key):
    with pytest.raises(jti.ModelError, match=message):
        jti.evidence(key, jti.from_numpyro(model))
