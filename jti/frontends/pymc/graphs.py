"""PyTensor graphs as JAX functions of a model's free variables."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import pymc as pm
import pytensor.tensor as pt
from jax import Array
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pymc.pytensorf import constant_fold
from pytensor.compile import SharedVariable, mode
from pytensor.graph import FunctionGraph, Variable, clone_replace, graph_inputs
from pytensor.graph.rewriting.basic import in2out
from pytensor.tensor.random.type import RandomType

from jti.frontends.pymc.backend import jax_backend
from jti.model.assembly import Values
from jti.support.errors import ModelError

SharedData = dict[SharedVariable, Any]


def shared_data(model: pm.Model) -> SharedData:
    """A copy of what the model's `pm.Data` and dimensions hold now."""
    roots = [*model.basic_RVs, *model.rvs_to_values.values(), *model.potentials]
    return {
        node: node.get_value()
        for node in graph_inputs(roots + model.deterministics)
        if isinstance(node, SharedVariable) and not isinstance(node.type, RandomType)
    }


def view_of(model: pm.Model, **replaced: Any) -> pm.Model:
    """The model as it stands, with some attributes replaced. `clone` refuses initial values."""
    view = object.__new__(type(model))
    for name, value in (vars(model) | replaced).items():
        if isinstance(value, list | dict):
            value = list(value) if isinstance(value, list) else dict(value)
        vars(view)[name] = value
    return view


def with_data(outputs: Sequence[Variable], data: SharedData) -> list[Variable]:
    used = [node for node in graph_inputs(outputs) if node in data]
    constants = [(node, node.type.make_constant(data[node])) for node in used]
    return clone_replace(list(outputs), constants)


def static_shape(variable: Variable, data: SharedData) -> tuple[int, ...]:
    sizes = with_data([variable.shape[axis] for axis in range(variable.ndim)], data)
    folded = constant_fold(sizes, raise_not_constant=False) if sizes else ()
    return tuple(int(x.eval(mode="FAST_COMPILE") if isinstance(x, Variable) else x) for x in folded)


def used_inputs(inputs: Mapping[str, Variable], outputs: Sequence[Variable]) -> dict[str, Variable]:
    used = set(graph_inputs(outputs))
    return {name: node for name, node in inputs.items() if node in used}


def to_jax(
    inputs: Mapping[str, Variable], outputs: Sequence[Variable], data: SharedData
) -> Callable[[Values], list[Array]]:
    """A function of a dict, which must hold those of `inputs` that `outputs` depend on."""
    if not outputs:
        return lambda _: []
    outputs = with_data([pt.as_tensor(x, allow_xtensor_conversion=True) for x in outputs], data)
    inputs = used_inputs(inputs, outputs)
    graph = FunctionGraph(list(inputs.values()), outputs, clone=True)
    # JAX would drop the checks, and score a Bernoulli with p = 2.
    in2out(local_check_parameter_to_ninf_switch).rewrite(graph)
    backend = jax_backend()
    mode.JAX.optimizer.rewrite(graph)
    try:
        with jax.core.eval_context():  # its constants outlive any trace that is under way
            function = backend.jax_funcify(graph)
    except NotImplementedError as error:
        raise ModelError(f"PyTensor cannot convert this model to JAX: {error}") from error

    def call(values: Values) -> list[Array]:
        arguments = [values[name] for name in inputs]
        try:
            return list(map(jnp.asarray, function(*arguments)))
        except TypeError:  # a shape that the graph computes, as that of a scan does
            with jax.ensure_compile_time_eval():
                return list(map(jnp.asarray, function(*arguments)))

    return call
