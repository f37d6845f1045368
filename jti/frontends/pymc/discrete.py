"""The values that PyMC's discrete free variables can take."""

from __future__ import annotations

import numpy as np
import pymc as pm
from pytensor.graph import Constant, Variable, ancestors, graph_inputs
from pytensor.tensor import TensorVariable

from jti.frontends.pymc.families import family
from jti.frontends.pymc.graphs import SharedData, static_shape, with_data
from jti.model.summing import MAX_ASSIGNMENTS, Domain
from jti.support.errors import ModelError

# Where the greatest value lies among the parameters of a family that counts from zero.
_TRIALS = {"Binomial": 0, "BetaBinomial": 0, "HyperGeometric": 2}


def has_dependents(model: pm.Model, variable: TensorVariable) -> bool:
    """If not, as for a missing count, it sums to 1 whatever its range."""
    others = [other for other in model.basic_RVs if other is not variable]
    return variable in set(ancestors(others + model.potentials))


def domain_of(variable: TensorVariable, data: SharedData) -> Domain:
    low, high = _bounds(variable, data)
    if not high - low < MAX_ASSIGNMENTS:
        raise ModelError(
            f"The free variable {variable.name!r} is discrete and cannot be summed out: it needs "
            f"fixed bounds, fewer than {MAX_ASSIGNMENTS:,} apart. pm.Truncated can give it some."
        )
    return Domain(np.arange(low, high + 1).astype(variable.dtype), static_shape(variable, data))


def _bounds(variable: TensorVariable, data: SharedData) -> tuple[float, float]:
    def extreme(bound: Variable, sign: int) -> float:
        [bound] = with_data([bound], data)
        if not all(isinstance(node, Constant) for node in graph_inputs([bound])):
            return sign * np.inf
        return sign * np.max(sign * np.asarray(bound.eval(mode="FAST_COMPILE"), float))

    name, node = family(variable), variable.owner
    if name == "Bernoulli":
        return 0, 1
    if name == "Categorical":
        return 0, static_shape(node.inputs[-1], data)[-1] - 1
    if name in _TRIALS:
        return 0, extreme(node.op.dist_params(node)[_TRIALS[name]], 1)
    if name in ("DiscreteUniform", "Truncated"):
        low, high = extreme(node.inputs[-2], -1), extreme(node.inputs[-1], 1)
        counts = name == "Truncated" and node.op.base_rv_op.name in ("poisson", "negative_binomial")
        return np.ceil(max(low, 0) if counts else low), np.floor(high)
    return -np.inf, np.inf
