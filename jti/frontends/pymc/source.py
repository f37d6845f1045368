"""A PyMC model whose conversion keeps up with its data."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pymc as pm
from jax import Array
from pytensor.graph import Constant, graph_inputs
from scipy import sparse

from jti.frontends.pymc import families
from jti.frontends.pymc.conversion import Conversion
from jti.frontends.pymc.graphs import shared_data, with_data
from jti.model.assembly import Values
from jti.support.errors import ModelError

# By the identity of a model, the source that follows its data.
_followers: WeakValueDictionary[int, PyMCSource] = WeakValueDictionary()


def source_of(model: pm.Model) -> PyMCSource:
    """Converting after each `set_data` is how several data sets are compared, so each is kept."""
    source = _followers.get(id(model))
    if source is None or source.has_new_variables() or source.has_new_data():
        source = _followers[id(model)] = PyMCSource(model)
    return source


class PyMCSource:
    def __init__(self, model: pm.Model) -> None:
        families.require_usable(model)
        self.model, self.names = model, list(model.named_vars)
        self.transforms = dict(model.rvs_to_transforms)
        self.converted = Conversion(model, shared_data(model))
        continuous = self.converted.continuous
        self.normalized = all(families.is_normalized(model, variable) for variable in continuous)

    def has_new_variables(self) -> bool:
        model = self.model
        return list(model.named_vars) != self.names or model.rvs_to_transforms != self.transforms

    def has_new_data(self) -> bool:
        data = self.converted.data
        return not all(_same(node.get_value(borrow=True), data[node]) for node in data)

    def current(self) -> Conversion:
        if _followers.get(id(self.model)) is self:
            if self.has_new_variables():
                raise ModelError("The PyMC model has new variables. Call from_pymc again.")
            if self.has_new_data():
                self.converted = Conversion(self.model, shared_data(self.model))
        return self.converted

    def sample(self, key: Array, *_: object) -> Values:
        return self.current().sample(key)

    def terms(self, free: Values, *_: object, jacobian: bool = True) -> tuple[Array, Array]:
        return self.current().terms(free, jacobian)

    def report(self, free: Values, *_: object) -> Values:
        return self.current().report(free)

    def reported_log_prob(self, draw: Values, *_: object) -> Array:
        return self.current().reported_log_prob(draw)

    def factors(self, free: Values, *_: object) -> Values:
        return self.current().potentials(free)

    def observed(self, *_: object) -> np.ndarray | None:
        model, data = self.current().model, self.current().data
        values = with_data([model.rvs_to_values[rv] for rv in model.observed_RVs], data)
        fixed = all(isinstance(node, Constant) for node in graph_inputs(values))
        if not values or not fixed:
            return None
        arrays = [np.ravel(value.eval(mode="FAST_COMPILE")) for value in values]
        return np.sort(np.concatenate(arrays).astype(float))

    def labels(self) -> dict[str, Any]:
        """In plain lists, which a saved result can hold."""
        model = self.current().model
        dims = {name: list(axes) for name, axes in model.named_vars_to_dims.items()}
        coords = {
            name: [label if isinstance(label, int | float) else str(label) for label in plain]
            for name, values in model.coords.items()
            if values is not None
            and (plain := [x.item() if isinstance(x, np.number) else x for x in values])
        }
        return {"dims": dims, "coords": coords}


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    if sparse.issparse(first):
        return first.shape == second.shape and (first != second).nnz == 0
    return np.array_equal(first, second, equal_nan=True)
