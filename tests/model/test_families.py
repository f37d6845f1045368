"""Every NumPyro distribution as a prior: right, or refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import transforms as t
from scipy import special, stats

import jti
from jti.model.coordinates import chart_of
from jti.support import families
from tests.prior_audit import Traced, audit

A = np.array
COV = A([[2.0, 0.6], [0.6, 1.0]])
TRIL = np.linalg.cholesky(COV)
WEIGHTS = lambda: dist.Categorical(A([0.8, 0.2]))  # noqa: E731
shifted = lambda base, scale=1.0: dist.TransformedDistribution(base, t.AffineTransform(1.0, scale))  # noqa: E731

# An ordinary member of each family, and then extreme ones. Each is an expression in `dist`.
RIGHT = {
    "AsymmetricLaplace": ["(1.0, 2.0, 0.5)", "(0.0, 1e-6, 100.0)"],
    "AsymmetricLaplaceQuantile": ["(1.0, 2.0, 0.3)", "(0.0, 1.0, 0.001)"],
    "Beta": ["(2.0, 3.0)", "(0.01, 0.01)", "(1e-4, 1e6)", "(1e6, 1e6)"],
    "BetaProportion": ["(0.3, 5.0)", "(0.9, 0.01)"],
    "CAR": ["(np.zeros(3), 0.6, 2.0, A([[0.0, 1, 0], [1, 0, 1], [0, 1, 0]]))"],
    "Cauchy": ["(1.0, 2.0)", "(1e6, 1e-3)"],
    "Chi2": ["(3.0)", "(1e-3)"],
    "CirculantNormal": [
        "(np.ones(3), A([2.0, 0.5, 0.5]))",
        "(np.ones(4), A([2.0, 0.5, 0.1, 0.5]))",
    ],
    "Dagum": ["(2.0, 3.0, 1.5)", "(0.01, 0.05, 1.0)"],
    "Dirichlet": ["(A([2.0, 1.0, 3.0]))", "(np.full(4, 0.05))", "(A([1e-3, 1e3, 1e-3]))"],
    "DoublyTruncatedPowerLaw": ["(-2.0, 1.0, 5.0)", "(-1.0, 1e-3, 1e3)", "(30.0, 0.0, 2.0)"],
    "EulerMaruyama": ["(A([0.0, 0.5, 1.0]), lambda x, _: (-x, 1.0), dist.Normal(0.0, 1.0))"],
    "ExpandedDistribution": ["(dist.Gamma(A([[0.01], [2.0]]), 1.0), (2, 2))"],
    "Exponential": ["(2.0)", "(1e-12)"],
    "FoldedDistribution": ["(dist.StudentT(3.0, 1.0, 2.0))"],
    "Gamma": ["(2.0, 3.0)", "(1e-4, 1e-4)", "(1e6, 1e-3)"],
    "GaussianCopula": ["(dist.Exponential(A([1.0, 2.0])), A([[1.0, 0.5], [0.5, 1.0]]))"],
    "GaussianCopulaBeta": ["(2.0, 3.0, A([[1.0, 0.5], [0.5, 1.0]]))"],
    "GaussianRandomWalk": ["(2.0, 3)"],
    "GaussianStateSpace": [
        "(2, 0.3 * TRIL, COV)",
        "(2, 0.3 * TRIL, COV, initial_value=np.ones(2))",
    ],
    "Gompertz": ["(2.0, 3.0)", "(1e-6, 1e3)", "(1e6, 1.0)"],
    "Gumbel": ["(1.0, 2.0)", "(-1e6, 1e-3)"],
    "HalfCauchy": ["(2.0)", "(1e-12)"],
    "HalfNormal": ["(2.0)", "(1e12)"],
    "Independent": ["(dist.Beta(A([0.01, 2.0]), 0.5), 1)"],
    "InverseGamma": ["(2.0, 3.0)", "(1e-3, 1e-3)"],
    "InverseWishart": ["(6.0, COV)", "(1.5, COV)"],
    "InverseWishartCholesky": ["(6.0, COV)"],
    "Kumaraswamy": ["(2.0, 3.0)", "(0.01, 0.01)", "(100.0, 1e-3)"],
    "LKJ": ["(3, 2.0)", "(2, 0.01)"],
    "LKJCholesky": ["(3, 2.0)", "(4, 0.05, 'cvine')"],
    "Laplace": ["(1.0, 2.0)", "(0.0, 1e-12)"],
    "LeftTruncatedDistribution": ["(dist.Normal(0.0, 2.0), 1.0)", "(dist.Normal(0.0, 1.0), 12.0)"],
    "LeftTruncatedGamma": ["(dist.Gamma(2.0, 3.0), 1.0)", "(dist.Gamma(1e-3, 1e-3), 0.01)"],
    "Levy": ["(1.0, 2.0)"],
    "LogNormal": ["(1.0, 2.0)", "(0.0, 1000.0)"],
    "LogUniform": ["(1.0, 5.0)", "(1e-30, 1e30)"],
    "Logistic": ["(1.0, 2.0)", "(0.0, 1e12)"],
    "LowRankMultivariateNormal": ["(np.ones(2), A([[1.0], [0.5]]), A([1.0, 2.0]))"],
    "LowerTruncatedPowerLaw": ["(-2.5, 2.0)", "(-1.1, 1e-3)"],
    "MatrixNormal": ["(np.ones((2, 2)), TRIL, 2 * TRIL)"],
    "MixtureGeneral": [
        "(WEIGHTS(), [dist.Uniform(0.0, 1.0), dist.Uniform(-2.0, 10.0)])",
        "(WEIGHTS(), [dist.Uniform(0.0, 1.0), dist.Uniform(1.5, 2.0)])",
        "(WEIGHTS(), [dist.Gamma(0.01, 1.0), dist.LogNormal(0.0, 1.0)])",
        "(WEIGHTS(), [dist.Pareto(2.0, 3.0), dist.Pareto(1.0, 2.0)])",
        "(WEIGHTS(), [dist.Gamma(2.0, 1.0), dist.Normal()], support=dist.constraints.positive)",
        "(WEIGHTS(), [shifted(dist.HalfNormal(1.0, validate_args=False)), dist.Normal()])",
    ],
    "MixtureSameFamily": [
        "(WEIGHTS(), dist.Normal(A([0.0, 3.0]), A([0.1, 2.0])))",
        "(WEIGHTS(), dist.Dirichlet(A([[0.05, 0.1, 0.1], [0.2, 0.1, 0.3]])))",
        "(WEIGHTS(), shifted(dist.HalfNormal(A([1.0, 2.0]), validate_args=False)))",
    ],
    "MultivariateNormal": ["(np.ones(2), COV)", "(np.ones(2), precision_matrix=1e12 * COV)"],
    "MultivariateStudentT": ["(4.0, np.ones(2), TRIL)"],
    "Normal": ["(1.0, 2.0)", "(1e9, 1e-3)"],
    "Pareto": ["(2.0, 3.0)", "(1e-3, 1e-3)", "(1e3, 1e6)"],
    "RelaxedBernoulliLogits": ["(0.5, 1.0)", "(0.001, 1.0)"],
    "RightTruncatedDistribution": ["(dist.Cauchy(0.0, 2.0), 1.0)", "(dist.Normal(), -12.0)"],
    "RightTruncatedGamma": ["(dist.Gamma(2.0, 3.0), 1.0)"],
    "SineBivariateVonMises": ["(0.5, -1.0, 2.0, 1.0, 0.7)", "(0.0, 0.0, 500.0, 0.1, 0.0)"],
    "SineSkewed": ["(dist.VonMises(A([0.5]), A([1.0])).to_event(1), A([0.6]))"],
    "SoftLaplace": ["(1.0, 2.0)"],
    "StudentT": ["(3.0, 1.0, 2.0)", "(0.3, 0.0, 1.0)", "(1e6, 0.0, 1.0)"],
    "TransformedDistribution": [
        "(dist.HalfNormal(1.0, validate_args=False), t.AffineTransform(1.0, 1.0))",
        "(dist.Beta(0.01, 2.0), t.AffineTransform(3.0, -2.0))",
        "(dist.Normal(0.0, 1.0), [t.AffineTransform(1.0, 2.0), t.ExpTransform()])",
        "(dist.Normal(0.0, 1.0), [t.ExpTransform(), t.AffineTransform(1.0, 2.0)])",
        "(dist.Normal(0.0, 1.0).expand([3]), t.OrderedTransform())",
        "(dist.Exponential(1.0), t.AffineTransform(np.zeros(2), A([1.0, -1.0])))",
    ],
    "TwoSidedTruncatedDistribution": [
        "(dist.Normal(0.0, 2.0), -1.0, 3.0)",
        "(dist.Normal(), 10.0, 11.0)",
        "(dist.Laplace(0.0, 1e6), 0.0, 1.0)",
        "(dist.Logistic(0.0, 1.0), 1.0, 3.0)",
    ],
    "TwoSidedTruncatedGamma": ["(dist.Gamma(2.0, 3.0), 0.5, 2.0)"],
    "Uniform": ["(-1.0, 3.0)", "(1e6, 1e6 + 1e-3)"],
    "VonMises": ["(3.0, 2.0)", "(0.0, 1e-4)", "(1.0, 1e4)"],
    "Weibull": ["(2.0, 3.0)", "(1.0, 0.002)"],
    "Wishart": ["(4.0, COV)", "(1.5, COV)"],
    "WishartCholesky": ["(4.0, COV)"],
    "ZeroSumNormal": ["(2.0, (3,))", "(2.0, (2, 3))"],
}
REFUSED = {
    "Delta": "(1.0)",
    "HurdleGamma": "(0.3, 2.0, 1.0)",
    "HurdleLogNormal": "(0.3, 0.0, 1.0)",
    "HurdleLogits": "(dist.Exponential(1.0), 0.0)",
    "HurdleProbs": "(dist.Exponential(1.0), 0.3)",
    "ImproperUniform": "(dist.constraints.real, (), ())",
    "IntervalCensoredDistribution": "(dist.Normal(), False, False)",
    "LeftCensoredDistribution": "(dist.Normal(), True)",
    "MaskedDistribution": "(dist.Normal(), False)",
    "ProjectedNormal": "(np.ones(3))",
    "RightCensoredDistribution": "(dist.Normal(), True)",
    "TruncatedPolyaGamma": "()",
    "Unit": "(0.0)",
}
# With the mean of each, from its closed form.
SUMMED = {
    "BernoulliLogits": ("(1.0)", special.expit(1)),
    "BernoulliProbs": ("(1e-9)", 1e-9),
    "BetaBinomial": ("(0.01, 0.03, 6)", 1.5),
    "BinomialLogits": ("(0.0, 7)", 3.5),
    "BinomialProbs": ("(0.999, 40)", 39.96),
    "CategoricalLogits": ("(A([0.0, -800.0, 0.0]))", 1.0),
    "CategoricalProbs": ("(A([0.2, 0.0, 0.8]))", 1.6),
    "DiscreteUniform": ("(-7, -2)", -4.5),
    "OrderedLogistic": ("(0.0, A([-1.0, 2.0]))", special.expit([1, -2]).sum()),
}
UNBOUNDED = {
    "BetaNegativeBinomial": "(2.0, 3.0, 2.0)",
    "DirichletMultinomial": "(np.ones(3), 4)",
    "GammaPoisson": "(2.0, 1.0)",
    "GeometricLogits": "(0.0)",
    "GeometricProbs": "(0.3)",
    "HurdlePoisson": "(0.3, 2.0)",
    "MultinomialLogits": "(np.zeros(3), 4)",
    "MultinomialProbs": "(np.ones(3) / 3, 4)",
    "NegativeBinomial2": "(2.0, 1.0)",
    "NegativeBinomialLogits": "(2.0, 0.0)",
    "NegativeBinomialProbs": "(2.0, 0.3)",
    "Poisson": "(2.0)",
    "ZeroInflatedLogits": "(dist.Poisson(2.0), 0.0)",
    "ZeroInflatedPoisson": "(0.3, 2.0)",
    "ZeroInflatedProbs": "(dist.Poisson(2.0), 0.3)",
}
QUICK = {"Beta(0.01, 0.01)", "Gamma(1e-4, 1e-4)", "Dirichlet(np.full(4, 0.05))"}


def library():
    found, kinds = {}, [dist.Distribution]
    while kinds:
        kind = kinds.pop()
        kinds += kind.__subclasses__()
        if kind.__module__.startswith("numpyro.distributions") and kind.__name__[0] != "_":
            found[kind.__name__] = kind
    del found["Distribution"]
    return found


def build(expression):
    return eval(expression, globals() | library())


def as_prior(distribution):
    return jti.Model({"x": distribution}, lambda params: 0.0)


def test_every_family_is_classified():
    assert {*RIGHT, *REFUSED, *SUMMED, *UNBOUNDED} == set(library())
    assert set(RIGHT) >= families.VERIFIED


@pytest.mark.parametrize(
    "expression",
    [
        pytest.param(name + rest, marks=[] if name + rest in QUICK else pytest.mark.slow)
        for name, members in RIGHT.items()
        for rest in members
    ],
)
def test_sampler_density_and_mass_agree(expression):
    if expression.startswith("GaussianCopulaBeta"):
        pytest.importorskip("tensorflow_probability")
    audit(as_prior(build(expression)))


def test_the_audit_can_fail():
    normal = lambda key: jax.random.normal(key, (2,))  # noqa: E731
    for log_prob in (
        lambda x: dist.Normal().log_prob(x).sum() + 0.05,
        lambda x: dist.Normal(0, 1.1).log_prob(x).sum(),
        dist.MultivariateNormal(np.zeros(2), A([[1, 0.2], [0.2, 1]])).log_prob,
    ):
        with pytest.raises(AssertionError):
            audit(jti.Model(jti.Prior(log_prob, normal, normalized=True), lambda x: 0.0))


OWN_CHARTS = (
    *("Beta", "BetaProportion", "Chi2", "Dagum", "Dirichlet", "Gamma", "InverseGamma"),
    *("InverseWishart", "Kumaraswamy", "LKJ", "LKJCholesky", "LogNormal", "MixtureSameFamily"),
    *("Pareto", "RelaxedBernoulliLogits", "Weibull", "Wishart"),
)


@pytest.mark.slow
@pytest.mark.parametrize("name", OWN_CHARTS)
def test_own_charts_are_numpyros_coordinates(name):
    distribution = build(name + RIGHT[name][0])
    transform = dist.biject_to(distribution.support)
    free = np.random.default_rng(0).normal(size=transform.inverse_shape(distribution.shape()))

    @jax.jit
    def both(free):
        chart, value = chart_of(distribution), transform(free)
        density = distribution.log_prob(value) + transform.log_abs_det_jacobian(free, value)
        return (chart.value(free), chart.log_density(free)), (value, density)

    for mine, theirs in zip(*both(free)):
        np.testing.assert_allclose(mine, theirs, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", REFUSED)
def test_refused_by_name(name, key):
    distribution = build(name + REFUSED[name])
    with pytest.raises(jti.ModelError, match=f"prior of x .*{name}"):
        Traced(as_prior(distribution))
    with pytest.raises(jti.ModelError, match=f"prior of 'x' .*({name}|improper=)"):
        jti.evidence(key, jti.from_numpyro(lambda: numpyro.sample("x", distribution)))


def test_a_mixture_with_a_point_mass_is_refused():
    spike = dist.MixtureGeneral(
        WEIGHTS(), [dist.Normal(), dist.Delta(0.0)], support=dist.constraints.real
    )
    with pytest.raises(jti.ModelError, match="point mass"):
        Traced(as_prior(spike))


@pytest.mark.parametrize("name", UNBOUNDED)
def test_what_cannot_be_enumerated_is_refused(name):
    with pytest.raises(jti.ModelError, match="'x' is discrete"):
        jti.from_numpyro(lambda: numpyro.sample("x", build(name + UNBOUNDED[name])))


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in SUMMED])
def test_enumerable_families_have_their_means(name, size):
    """Alone, a site is summed out directly. In a plate, funsor does it."""
    pytest.importorskip("funsor")
    rest, mean = SUMMED[name]
    distribution = build(name + rest)

    def model():
        with numpyro.plate("copies", size):
            numpyro.factor("tilt", jnp.log(10 + numpyro.sample("x", distribution)))

    found = Traced(jti.from_numpyro(model)).log_likelihood(np.zeros((1, 1)))
    np.testing.assert_allclose(found, size * np.log(10 + mean))


def test_a_subclass_has_its_mass_estimated():
    class Doubled(dist.Gamma):
        def log_prob(self, value):
            return super().log_prob(value) + np.log(2)

    mixed = dist.MixtureGeneral(WEIGHTS(), [dist.Gamma(2.0), Doubled(2.0)])
    for prior in (Doubled(2.0), Doubled(2.0).expand([2]), mixed):
        assert not Traced(as_prior(prior)).density.normalized


def binomial(successes, failures):
    return lambda p: successes * jnp.log(p) + failures * jnp.log1p(-p)


@pytest.mark.parametrize(
    ("prior", "log_likelihood", "truth"),
    [
        (
            lambda: dist.Gamma(1e-3, 1e-3),
            lambda x: dist.Poisson(x).log_prob(0),
            -1e-3 * np.log(1001),
        ),
        (
            lambda: dist.InverseGamma(1e-4, 1e-4),
            lambda x: dist.Normal(0, x**0.5).log_prob(2.0),
            stats.t.logpdf(2, 2e-4),
        ),
        (
            lambda: dist.Beta(0.01, 0.01),
            binomial(5, 0),
            special.betaln(5.01, 0.01) - special.betaln(0.01, 0.01),
        ),
        (
            lambda: shifted(dist.HalfNormal(1.0, validate_args=False), -1.0),
            lambda x: dist.Normal(x).log_prob(2.0),
            stats.skewnorm.logpdf(2, -1, 1, 2**0.5),
        ),
        (
            lambda: dist.MixtureGeneral(
                WEIGHTS(), [dist.Uniform(0.0, 1.0), dist.Uniform(0.0, 9.0)]
            ),
            lambda x: dist.Normal(x, 0.5).log_prob(5.0),
            np.log(0.2 / 9),
        ),
    ],
)
def test_evidence_by_quadrature(prior, log_likelihood, truth):
    found = Traced(jti.Model(prior(), log_likelihood)).log_evidence()
    assert found == pytest.approx(truth, abs=1e-4)
