"""Bayesian log evidence by thermodynamic integration, in JAX."""

from jti import plots, quadrature
from jti.api.annealing import Annealed, anneal
from jti.api.batch import evidence_batch
from jti.api.compare import compare
from jti.api.evidence import evidence, integrate
from jti.api.reweighting import Reweighted, reweight
from jti.frontends.numpyro import from_numpyro
from jti.frontends.pymc import from_pymc
from jti.frontends.unit_cube import from_unit_cube
from jti.model.definition import Model, Prior
from jti.model.kernel import Kernel, StepInfo, Terms, Tuning, weigh
from jti.results.comparison import Comparison
from jti.results.loading import load
from jti.results.result import LegResult, ModeResult, Result, Search
from jti.support.errors import ConvergenceError, KernelError, ModelError, Problem

__all__ = [
    "Annealed",
    "Comparison",
    "ConvergenceError",
    "Kernel",
    "KernelError",
    "LegResult",
    "ModeResult",
    "Model",
    "ModelError",
    "Prior",
    "Problem",
    "Result",
    "Reweighted",
    "Search",
    "StepInfo",
    "Terms",
    "Tuning",
    "anneal",
    "compare",
    "evidence",
    "evidence_batch",
    "from_numpyro",
    "from_pymc",
    "from_unit_cube",
    "integrate",
    "load",
    "plots",
    "quadrature",
    "reweight",
    "weigh",
]
