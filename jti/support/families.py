"""Which of NumPyro's distributions can be priors, and which are known to integrate to 1."""

from __future__ import annotations

from collections.abc import Iterator

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution

from jti.support.errors import ModelError

# The tests hold each of these families' sampler, density and transform against each other. Any
# other family has its mass estimated and divided out.
VERIFIED = frozenset(
    """
    AsymmetricLaplace AsymmetricLaplaceQuantile Beta BetaProportion CAR Cauchy Chi2 CirculantNormal
    Dagum Dirichlet DoublyTruncatedPowerLaw ExpandedDistribution Exponential FoldedDistribution
    Gamma GaussianCopula GaussianRandomWalk GaussianStateSpace Gompertz Gumbel
    HalfCauchy HalfNormal Independent InverseGamma InverseWishart InverseWishartCholesky
    Kumaraswamy LKJ LKJCholesky Laplace LeftTruncatedDistribution LeftTruncatedGamma Levy LogNormal
    LogUniform Logistic LowRankMultivariateNormal LowerTruncatedPowerLaw MatrixNormal
    MixtureGeneral MixtureSameFamily MultivariateNormal MultivariateStudentT Normal Pareto
    RelaxedBernoulliLogits RightTruncatedDistribution RightTruncatedGamma SineBivariateVonMises
    SineSkewed SoftLaplace StudentT TransformedDistribution
    TwoSidedTruncatedDistribution TwoSidedTruncatedGamma Uniform VonMises Weibull Wishart
    WishartCholesky ZeroSumNormal
    """.split()  # noqa: SIM905
)
_IMPROPER = (dist.ImproperUniform, dist.Unit, dist.MaskedDistribution)
_WITH_ATOMS = (
    dist.Delta,
    dist.HurdleProbs,
    dist.discrete.ZeroInflatedProbs,
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)
_PART_FIELDS = ("base_dist", "component_distribution", "marginal_dist", "init_dist")


def is_distribution(node: object) -> bool:
    return isinstance(node, Distribution)


def parts(distribution: Distribution) -> list[Distribution]:
    """The distributions that this one is made from."""
    found = [getattr(distribution, field, None) for field in _PART_FIELDS]
    found += getattr(distribution, "component_distributions", [])
    return [part for part in found if isinstance(part, Distribution)]


def layers(distribution: Distribution) -> Iterator[Distribution]:
    """A distribution, then all that it is made from, at any depth."""
    yield distribution
    for part in parts(distribution):
        yield from layers(part)


def elementary(distribution: Distribution) -> Distribution:
    """The distribution whose copies make up this one."""
    while isinstance(distribution, dist.ExpandedDistribution | dist.Independent):
        distribution = distribution.base_dist
    return distribution


class UnknownRangeError(ModelError):
    """A discrete variable's values cannot be listed, perhaps because its bounds are traced."""


def values_of(name: str, distribution: Distribution) -> np.ndarray:
    """The values that each element of a discrete variable can take."""
    base = elementary(distribution)
    try:
        if base.event_shape:
            raise NotImplementedError("Its values are not scalars.")
        with jax.ensure_compile_time_eval():
            return np.ravel(base.enumerate_support(expand=False))
    except (NotImplementedError, TypeError) as error:
        raise UnknownRangeError(
            f"The discrete variable {name} cannot be summed out. Its range must be the same for "
            f"every element, and given by Python or NumPy numbers. NumPyro says: {error}"
        ) from error


def is_builtin(instance: object) -> bool:
    """Whether NumPyro itself defines this distribution or transform."""
    if isinstance(inverted := getattr(instance, "_inv", None), dist.transforms.Transform):
        instance = inverted
    inner = getattr(instance, "parts", None) or getattr(instance, "transforms", [])
    own = type(instance).__module__.startswith("numpyro.distributions")
    return own and all(map(is_builtin, inner))


def is_normalized(distribution: Distribution) -> bool:
    return all(
        is_builtin(layer) and type(layer).__name__ in VERIFIED for layer in layers(distribution)
    )


def require_proper(name: str, distribution: Distribution, *, continuous: bool = True) -> None:
    if not is_distribution(distribution):
        raise ModelError(
            f"The prior of {name} is a {type(distribution).__name__}. Give a NumPyro "
            "distribution, such as dist.Normal(0, 1), or a jti.Prior."
        )
    for layer in layers(distribution):
        if isinstance(layer, dist.Levy):  # which loses its support when it is traced
            layer._support = dist.constraints.greater_than(layer.loc)
        if isinstance(layer, _IMPROPER):
            advice = "Give it a proper distribution."
            if isinstance(layer, dist.MaskedDistribution):
                advice = "Remove the mask. To impute missing data, observe them with obs_mask."
            raise ModelError(
                f"The prior of {name} is improper ({type(layer).__name__}), so the model has no "
                f"evidence. {advice}"
            )
    if continuous:
        _require_density(name, distribution)


def _require_density(name: str, distribution: Distribution) -> None:
    if distribution.support.is_discrete:
        raise ModelError(
            f"The prior of {name} is discrete. Sum it out in the likelihood, or give the model a "
            "jti.Kernel that can move it."
        )
    for layer in layers(distribution):
        family = type(layer).__name__
        if isinstance(layer, _WITH_ATOMS) or layer.support.is_discrete:
            raise ModelError(
                f"The prior of {name} has a point mass ({family}). Pass a fixed value as data, or "
                "compare the models with and without the parameter."
            )
        if layer.support is dist.constraints.sphere:
            raise ModelError(
                f"The prior of {name} lies on a sphere ({family}), which has no unconstrained "
                "coordinates. Draw a normal vector and divide it by its length, as "
                "ProjectedNormalReparam does."
            )
        if isinstance(layer, dist.TruncatedPolyaGamma):
            raise ModelError(f"The prior of {name} has only an approximate sampler ({family}).")
        if type(layer).sample is Distribution.sample:
            raise ModelError(f"The prior of {name} has no sampler ({family}). Define `sample`.")
