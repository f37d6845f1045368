"""Drawing one PyMC variable from its prior, given its parents."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from jax import Array
from pytensor.graph import Variable, clone_replace, graph_inputs
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.type import RandomType

from jti.frontends.pymc.backend import jax_backend
from jti.frontends.pymc.families import family, is_discrete
from jti.frontends.pymc.graphs import SharedData, static_shape, to_jax, used_inputs, with_data
from jti.model.assembly import Values
from jti.support.errors import ModelError

Draw = Callable[[Array, Values], Array]


def transform_name(model: pm.Model, variable: TensorVariable) -> str:
    return getattr(model.rvs_to_transforms[variable], "name", "")


def _is_ordered_iid(model: pm.Model, variable: TensorVariable) -> bool:
    transform, op = model.rvs_to_transforms[variable], variable.owner.op
    chain = getattr(transform, "transform_list", [transform])
    if getattr(chain[-1], "name", "") != "ordered" or not getattr(chain[-1], "ascending", True):
        return False
    if getattr(chain[-1], "positive", False) or getattr(op, "ndim_supp", 1) != 0:
        return False
    if family(variable) == "Mixture":  # whose weights and components do not show their batch axes
        return False
    return all(all(part.type.broadcastable[-1:]) for part in op.dist_params(variable.owner))


def _finite(bound: TensorVariable) -> TensorVariable:
    if not bound.dtype.startswith("float"):
        return bound
    far = np.finfo(bound.dtype).max ** 0.4  # whose square is finite
    return pt.clip(bound, -far, far).astype(bound.dtype)


def _transformed_draw(model: pm.Model, variable: TensorVariable) -> TensorVariable:
    """A fresh draw on the transformed scale, which is NaN if the transform rules it out."""
    inputs, transform = list(variable.owner.inputs), model.rvs_to_transforms[variable]
    if family(variable) == "Truncated" and not is_discrete(variable):
        # Some distribution functions are NaN at infinity, so an open end is brought in.
        inputs[-2:] = map(_finite, inputs[-2:])
    draw = variable.owner.clone_with_new_inputs(inputs).outputs[variable.index]
    if _is_ordered_iid(model, variable):  # sorting is exact, and K! times cheaper than rejection
        draw = pt.sort(draw, axis=-1)
    if transform:
        draw = transform.forward(draw, *variable.owner.inputs)
    if transform_name(model, variable) == "circular":
        draw = pt.switch(pt.abs(draw) > math.pi, np.nan, draw)
    return pt.as_tensor(draw, allow_xtensor_conversion=True)


def sampler(
    model: pm.Model,
    variable: TensorVariable,
    inputs: dict[str, Variable],
    examples: dict[str, np.ndarray],
    data: SharedData,
) -> tuple[Draw, np.ndarray]:
    """`draw(key, parents)`, and zeros shaped like a draw. Observed parents stay at their data."""
    fresh = _transformed_draw(model, variable)
    example = np.zeros(static_shape(fresh, data), fresh.dtype)
    [draw] = with_data(model.replace_rvs_by_values([fresh]), data)
    shared = [node for node in graph_inputs([draw]) if isinstance(node.type, RandomType)]
    generators = {f"generator {place}": node.type() for place, node in enumerate(shared)}
    draw = clone_replace(draw, dict(zip(shared, generators.values())))
    parents = used_inputs(inputs, [draw])
    try:
        function = _in_jax(parents, generators, draw)
        jax.eval_shape(function, jax.random.key(0), examples)
    except (ModelError, NotImplementedError, TypeError):  # not every family has a JAX sampler
        function = _on_host(variable.name, parents, generators, draw, examples, example)
    return function, example


def _in_jax(
    parents: dict[str, Variable], generators: dict[str, Variable], draw: TensorVariable
) -> Draw:
    function = to_jax(parents | generators, [draw], {})
    wrapped = isinstance(jax_backend().jax_typify(np.random.default_rng(0)), dict)

    def sample(key: Array, values: Values) -> Array:
        keys = jax.random.split(key, len(generators))
        states: list[Any] = [{"jax_state": key} if wrapped else key for key in keys]
        return function(values | dict(zip(generators, states)))[0]

    return sample


def _on_host(
    name: str,
    parents: dict[str, Variable],
    generators: dict[str, Variable],
    draw: TensorVariable,
    examples: dict[str, np.ndarray],
    example: np.ndarray,
) -> Draw:
    inputs = [*parents.values(), *generators.values()]
    function, lock = pytensor.function(inputs, draw, mode="FAST_COMPILE"), threading.Lock()

    def one(seed: np.ndarray, *values: np.ndarray) -> np.ndarray:
        try:
            with np.errstate(all="ignore"):
                return function(*values, *np.random.default_rng(seed).spawn(len(generators)))
        except (ValueError, OverflowError):  # an invalid parameter
            return np.full_like(example, np.nan if example.dtype.kind == "f" else -1)

    def batch(seeds: np.ndarray, *values: np.ndarray) -> np.ndarray:
        seeds, *arrays = map(np.asarray, (seeds, *values))
        rows = np.ndindex(seeds.shape[:-1])
        with lock:
            draws = [one(seeds[row], *(array[row] for array in arrays)) for row in rows]
        return np.asarray(draws, example.dtype).reshape(seeds.shape[:-1] + example.shape)

    try:
        one(np.zeros(2, int), *(examples[parent] for parent in parents))
    except NotImplementedError as error:
        raise ModelError(
            f"The prior of {name!r} has no sampler. Give a CustomDist `dist` or `random`."
        ) from error
    return lambda key, values: jax.pure_callback(
        batch,
        example,
        jax.random.key_data(key),
        *(values[parent] for parent in parents),
        vmap_method="broadcast_all",
    )
