"""Every PyMC distribution as a prior: right, or refused by name."""

import numpy as np
import pytest
from scipy import special, stats

import jti
from tests.prior_audit import Traced, audit

pm = pytest.importorskip("pymc")
A = np.array
COV = A([[2.0, 0.6], [0.6, 1.0]])
RING = 1 - np.eye(3, dtype=int)
W = A([0.8, 0.2])

# The arguments of an ordinary member of each family, and then of extreme ones.
RIGHT = {
    "AR": ["[0.5], 1.0, init_dist=pm.Normal.dist(0, 1), steps=2"],
    "AsymmetricLaplace": ["kappa=2.0, mu=1.0, b=0.5"],
    "Beta": ["2.0, 3.0", "0.01, 0.01"],
    "Cauchy": ["1.0, 2.0"],
    "ChiSquared": ["1e-3"],
    "CustomDist": [
        "2.0, dist=lambda s, size: pm.math.exp(pm.Normal.dist(0, s, size=size))",
        "logp=lambda x: -(x**2) / 2, random=lambda rng, size: rng.normal(size=size)",
    ],
    "Dirichlet": ["A([2.0, 1.0, 3.0])", "np.full(4, 0.01)", "A([[0.05, 1.0], [3.0, 0.5]])"],
    "EulerMaruyama": [
        "0.5, lambda x, a: (-a * x, 1.0), (1.0,), init_dist=pm.Normal.dist(), steps=2"
    ],
    "ExGaussian": ["1.0, 2.0, nu=3.0"],
    "Exponential": ["2.0", "1e-12"],
    "GARCH11": ["1.0, 0.3, 0.3, 1.0, steps=2"],
    "Gamma": ["2.0, 3.0", "1e-4, 1e-4"],
    "GaussianRandomWalk": ["0.5, 2.0, init_dist=pm.Normal.dist(1, 1), steps=2"],
    "Gumbel": ["1.0, 2.0"],
    "HalfCauchy": ["2.0"],
    "HalfNormal": ["2.0", "A([1e-12, 1e12])"],
    "HalfStudentT": ["3.0, 2.0", "0.3, 1.0"],
    "InverseGamma": ["2.0, 3.0", "1e-3, 1e-3"],
    "KroneckerNormal": ["np.zeros(4), covs=[COV, COV], sigma=0.5"],
    "Kumaraswamy": ["2.0, 3.0", "0.01, 0.01"],
    "LKJCholeskyCov": [
        "eta=2.0, n=2, sd_dist=pm.Exponential.dist(1.0), compute_corr=False",
        "eta=1.0, n=3, sd_dist=pm.LogNormal.dist(0, 0.3), compute_corr=False",
    ],
    "LKJCorr": ["n=3, eta=2.0", "n=2, eta=0.5"],
    "Laplace": ["1.0, 2.0"],
    "LogNormal": ["1.0, 2.0", "0.0, 1000.0"],
    "Logistic": ["1.0, 2.0"],
    "LogitNormal": ["1.0, 2.0"],
    "MatrixNormal": ["np.ones((2, 2)), rowcov=COV, colcov=2 * COV"],
    "Mixture": [
        "W, [pm.Uniform.dist(0, 1), pm.Uniform.dist(-2, 10)]",
        "W, [pm.Gamma.dist(2, 1), pm.Exponential.dist(5)], shape=2",
        "W, [pm.HalfNormal.dist(1), pm.Normal.dist(0, 3)]",
    ],
    "Moyal": ["1.0, 2.0"],
    "MvGaussianRandomWalk": ["np.ones(2), cov=COV, init_dist=pm.MvNormal.dist(0, COV), steps=1"],
    "MvNormal": ["np.ones(2), COV", "np.ones(2), tau=1e12 * COV"],
    "MvStudentT": ["4.0, mu=np.ones(2), scale=COV"],
    "MvStudentTRandomWalk": [
        "nu=4.0, mu=np.ones(2), scale=COV, init_dist=pm.MvNormal.dist(0, COV), steps=1"
    ],
    "Normal": ["1.0, 2.0", "1e9, 1e-3"],
    "NormalMixture": ["W, 0.0, A([0.1, 3.0])"],
    "Pareto": ["2.0, 3.0", "1e-3, 1e-3"],
    "RandomWalk": ["innovation_dist=pm.Laplace.dist(0, 1), init_dist=pm.Normal.dist(), steps=2"],
    "Rice": ["2.0, 1.0"],
    "SkewNormal": ["mu=1.0, sigma=2.0, alpha=3.0", "alpha=-100.0"],
    "SkewStudentT": ["2.0, 4.0, mu=1.0, sigma=2.0"],
    "StickBreakingWeights": ["2.0, 3", "0.02, 2"],
    "StudentT": ["3.0, mu=1.0, sigma=2.0", "0.3"],
    "Triangular": ["-1.0, 3.0, 0.5"],
    "Truncated": ["pm.Exponential.dist(1.0), 0.5, 3.0", "pm.StudentT.dist(3.0), lower=0.0"],
    "TruncatedNormal": ["0.0, 2.0, lower=-1.0, upper=3.0", "0.0, 1.0, lower=12.0"],
    "Uniform": ["-1.0, 3.0"],
    "VonMises": ["3.0, 2.0"],
    "Wald": ["2.0, 3.0", "2.0, 3.0, alpha=1.0"],
    "Weibull": ["2.0, 3.0", "0.002, 1.0"],
    "Wishart": ["4.0, COV"],
    "ZeroSumNormal": ["2.0, shape=3", "2.0, shape=(2, 3), n_zerosum_axes=2"],
}
REFUSED = {
    "CAR": "np.zeros(3), RING, 0.5, 1.0",
    "Censored": "pm.Normal.dist(), -1.0, 1.0",
    "DiracDelta": "1.0",
    "Flat": "",
    "Geometric": "0.3",
    "HalfFlat": "",
    "HurdleGamma": "0.3, 2.0, 1.0",
    "HurdleLogNormal": "0.3, 0.0, 1.0",
    "ICAR": "RING",
    "Interpolated": "A([0.0, 1.0, 2.0]), A([0.0, 1.0, 0.0])",
    "PolyaGamma": "1.0, 0.0",
    "Simulator": "lambda rng, size: rng.normal(size=size)",
    "DirichletMultinomial": "4, np.ones(3)",
    "DiscreteWeibull": "0.5, 1.0",
    "HurdleNegativeBinomial": "0.3, 2.0, 1.0",
    "HurdlePoisson": "0.3, 2.0",
    "Multinomial": "4, np.ones(3) / 3",
    "NegativeBinomial": "2.0, 1.0",
    "OrderedMultinomial": "0.0, A([-1.0, 1.0]), 4",
    "Poisson": "2.0",
    "ZeroInflatedBinomial": "0.3, 4, 0.5",
    "ZeroInflatedNegativeBinomial": "0.3, 2.0, 1.0",
    "ZeroInflatedPoisson": "0.3, 2.0",
}
# With the mean of each, from its closed form.
SUMMED = {
    "Bernoulli": ("1e-9", 1e-9),
    "BetaBinomial": ("alpha=0.01, beta=0.03, n=6", 1.5),
    "Binomial": ("40, 0.999", 39.96),
    "Categorical": ("A([0.2, 0.0, 0.8])", 1.6),
    "DiscreteUniform": ("-7, -2", -4.5),
    "HyperGeometric": ("N=20, k=5, n=8", 2.0),
    "OrderedLogistic": ("0.0, A([-1.0, 2.0])", special.expit([1, -2]).sum()),
    "OrderedProbit": ("0.0, A([-1.0, 2.0])", stats.norm.sf([-1, 2]).sum()),
    "Truncated": ("pm.Poisson.dist(1.0), upper=2", 0.8),
}
# Base classes, second names, and a helper that makes normal and chi-squared variables.
NOT_FAMILIES = {
    *("Continuous", "Discrete", "Distribution", "SymbolicRandomVariable"),
    *("DensityDist", "Lognormal", "WishartBartlett"),
}
QUICK = {"Beta(0.01, 0.01)", "NormalMixture(W, 0.0, A([0.1, 3.0]))", "LKJCorr(n=3, eta=2.0)"}


def model_of(name, arguments, tilted=False):
    with pm.Model() as model:
        x = eval(f"pm.{name}('x', {arguments})")
        if tilted:
            pm.Potential("tilt", pm.math.log(10 + x))
    return model


def test_every_family_is_classified():
    assert {*RIGHT, *REFUSED, *SUMMED, *NOT_FAMILIES} == set(pm.distributions.__all__)


def test_only_audited_families_are_taken_as_normalised():
    from jti.frontends.pymc import families

    models = (model_of(name, members[0]) for name, members in RIGHT.items())
    assert {families.family(model.free_RVs[0]) for model in models} >= families.VERIFIED


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        pytest.param(name, rest, marks=[] if f"{name}({rest})" in QUICK else pytest.mark.slow)
        for name, members in RIGHT.items()
        for rest in members
    ],
)
def test_sampler_density_and_mass_agree(name, arguments):
    audit(jti.from_pymc(model_of(name, arguments)), 4096)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["Beta", "Dirichlet", "Gamma", "InverseGamma", "Kumaraswamy", "LogNormal", "Pareto"]
    + ["StickBreakingWeights", "Weibull"],
)
def test_own_charts_are_pymcs_coordinates(name):
    model = model_of(name, RIGHT[name][0])
    traced = Traced(jti.from_pymc(model))
    state = np.random.default_rng(0).normal(size=(1, traced.density.size))
    [value] = model.value_vars
    point = {value: state[0] if value.ndim else state[0, 0]}
    theirs = model.varlogp.eval(point, mode="FAST_COMPILE")
    np.testing.assert_allclose(traced.log_prior(state), theirs, rtol=1e-6)


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in REFUSED])
def test_refused_by_name(name, key):
    with pytest.raises(jti.ModelError, match="'x'"):
        jti.evidence(key, jti.from_pymc(model_of(name, REFUSED[name], tilted=True)))


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in SUMMED])
def test_enumerable_families_have_their_means(name):
    arguments, mean = SUMMED[name]
    traced = Traced(jti.from_pymc(model_of(name, arguments, tilted=True)))
    np.testing.assert_allclose(traced.log_likelihood(np.zeros((1, 1))), np.log(10 + mean), 1e-6)
