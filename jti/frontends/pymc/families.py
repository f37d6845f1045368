"""Which of PyMC's distributions can be priors, and which are known to integrate to 1."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

import pymc as pm
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.simulator import SimulatorRV
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import MeasurableOp
from pytensor.graph import ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.type import RandomType

from jti.model.improper import POSITIVE, REAL
from jti.support.errors import ModelError

# The tests hold each of these families' sampler, density and default transform against each other.
# Any other family has its mass estimated and divided out.
VERIFIED = frozenset(
    """
    AsymmetricLaplace Beta Cauchy Dirichlet ExGaussian Exponential Gamma Gumbel HalfCauchy
    HalfNormal HalfStudentT InvGamma Kumaraswamy LKJCorr Laplace LogNormal Logistic MatrixNormal
    Mixture Moyal MvNormal MvStudentT Normal Pareto RandomWalk SkewNormal SkewStudentT
    StickBreakingWeights StudentT Triangular TruncatedNormal Uniform VonMises Wald WeibullBeta
    ZeroSumNormal
    """.split()  # noqa: SIM905
)
FLAT_SUPPORTS = {"Flat": REAL, "HalfFlat": POSITIVE}
_CUSTOM = (CustomDistRV, CustomSymbolicDistRV)
_IMPROPER = "is improper, so the model has no evidence"
_ATOM = "has a point mass. Pass a fixed value as data, or compare the models with and without it"
_NO_CONSTANT = "lacks its normalising constant in PyMC. Write it as an MvNormal"
_REFUSED_PRIORS = {
    "Flat": _IMPROPER,
    "HalfFlat": _IMPROPER,
    "ICAR": _IMPROPER,
    "Censored": _ATOM,
    "DiracDelta": _ATOM,
    "Hurdle": _ATOM,
}
_REFUSED_ANYWHERE = {
    "CAR": _NO_CONSTANT,
    "ICAR": _NO_CONSTANT,
    "Minibatch": "sees a random part of the data, but the evidence needs all of it",
    "MinibatchIndex": "sees a random part of the data, but the evidence needs all of it",
    "MinibatchRandomVariable": "is scaled by total_size, but the evidence needs all the data",
    "PartialObserved": "is partly imputed, and PyMC gives its missing entries no prior. Observe "
    "the marginal distribution of the entries that are present",
    "Simulator": "has a random likelihood, so the model has no evidence to compute",
}


def family(variable: TensorVariable) -> str:
    """The name of a library's own family, or "" for any other."""
    kind = type(variable.owner.op)
    if issubclass(kind, SimulatorRV):
        return "Simulator"
    own = kind.__module__.startswith(("pymc.", "pytensor.")) and not issubclass(kind, _CUSTOM)
    return kind.__name__.strip("_").removesuffix("RV").removesuffix("Op") if own else ""


def is_discrete(variable: TensorVariable) -> bool:
    return not variable.dtype.startswith("float")


def layers(model: pm.Model, variable: TensorVariable) -> Iterator[TensorVariable]:
    """A variable, and the unnamed distributions and minibatches that it is made from."""
    others = [other for other in model.basic_RVs if other is not variable]
    for node in ancestors([variable, model.rvs_to_values[variable]], blockers=others):
        if not node.owner or node in others or isinstance(node.type, RandomType):
            continue
        if isinstance(node.owner.op, MeasurableOp) or family(node).startswith("Minibatch"):
            yield node


def require_usable(model: pm.Model) -> None:
    for variable in model.basic_RVs:
        prior = variable in model.free_RVs
        if prior and family(variable) in FLAT_SUPPORTS:
            continue
        reasons = _REFUSED_ANYWHERE | (_REFUSED_PRIORS if prior else {})
        for name in map(family, layers(model, variable)):
            if name in reasons and not (reasons[name] is _ATOM and is_discrete(variable)):
                subject = "prior" if prior else "likelihood"
                raise ModelError(f"The {subject} of {variable.name!r} {reasons[name]} ({name}).")
        if prior and family(variable) == "Wishart" and not model.rvs_to_transforms[variable]:
            raise ModelError(
                f"The prior of {variable.name!r} (Wishart) has no transform to keep it positive "
                "definite. Use LKJCholeskyCov."
            )


def has_default_transform(model: pm.Model, variable: TensorVariable) -> bool:
    transform = model.rvs_to_transforms[variable]
    with warnings.catch_warnings(action="ignore"):  # PyMC has given them once already
        default = _default_transform(variable.owner.op, variable)
    if transform is None or type(transform) is not type(default):
        return transform is default
    # Bounds are functions that PyMC makes afresh each time, and sizes are symbolic.
    return all(
        getattr(mine, "__code__", mine) is getattr(theirs, "__code__", theirs)
        or (isinstance(mine, tuple | int) and mine == theirs)
        or isinstance(mine, TensorVariable)
        for mine, theirs in zip(vars(transform).values(), vars(default).values())
    )


def is_normalized(model: pm.Model, variable: TensorVariable) -> bool:
    if family(variable) in FLAT_SUPPORTS:  # which has a stand-in on its transformed scale
        return True
    verified = all(family(layer) in VERIFIED for layer in layers(model, variable))
    return verified and has_default_transform(model, variable)
