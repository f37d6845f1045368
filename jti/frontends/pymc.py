"""PyMC models, converted to JAX by PyTensor."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jti.model.definition import Model, Prior
from jti.support.errors import ModelError
from jti.support.extras import require

MAX_REJECTIONS = 100_000
_IMPROPER = {"FlatRV", "HalfFlatRV", "ICARRV"}


def from_pymc(model: Any) -> Model:
    """A `Model` from a PyMC model, with its data as they stand now.

    Free variables make the prior. Observed variables and Potentials make the likelihood. A prior
    that a transform restricts, as `ordered` does, is normalised over what remains.
    """
    pymc = require("pymc", "pymc")
    if not isinstance(model, pymc.Model):
        raise TypeError(f"model must be a pymc.Model, not {type(model).__name__}.")
    if not model.free_RVs:
        raise ModelError("The model has no free variable, so there is nothing to integrate.")
    for variable in model.free_RVs:
        _require_proper(variable)
    names = [variable.name for variable in model.free_RVs]
    inputs = [model.rvs_to_values[variable] for variable in model.free_RVs]
    reported = model.free_RVs + model.deterministics
    prior, likelihood, values = (
        _to_jax(inputs, outputs)
        for outputs in ([model.varlogp], [model.datalogp], model.replace_rvs_by_values(reported))
    )
    # PyMC leaves an angle on the whole line, where its periodic density has no finite mass.
    angles = [
        variable.name
        for variable in model.free_RVs
        if _transform_name(model, variable) == "circular"
    ]

    def log_prob(params: dict[str, Any]) -> Any:
        inside = jnp.array([jnp.all(jnp.abs(params[name]) <= math.pi) for name in angles], bool)
        return jnp.where(inside.all(), prior(*map(params.get, names))[0], -jnp.inf)

    def log_likelihood(params: dict[str, Any]) -> Any:
        return likelihood(*map(params.get, names))[0]

    def report(params: dict[str, Any]) -> dict[str, Any]:
        return {
            variable.name: value
            for variable, value in zip(reported, values(*map(params.get, names)))
        }

    def log_jacobian(params: dict[str, Any]) -> Any:
        return _to_jax(inputs, [model.varlogp - model.varlogp_nojac])(*map(params.get, names))[0]

    normalized = all(_is_normalized(model, variable) for variable in model.free_RVs)
    whole_prior = Prior(
        log_prob, _sampler(model), normalized=normalized, report=report, log_jacobian=log_jacobian
    )
    return Model(whole_prior, log_likelihood)


def _require_proper(variable: Any) -> None:
    if type(variable.owner.op).__name__ in _IMPROPER:
        raise ModelError(
            f"The prior of {variable.name!r} is improper, so the model has no evidence."
        )
    if not variable.dtype.startswith("float"):
        raise ModelError(f"The free variable {variable.name!r} is discrete. Marginalise it out.")


def _transform_name(model: Any, variable: Any) -> str:
    return getattr(model.rvs_to_transforms[variable], "name", "")


def _is_normalized(model: Any, variable: Any) -> bool:
    """True for the standard families under their default transforms. Others' mass is estimated."""
    from pymc.distributions.transforms import _default_transform

    op = variable.owner.op
    default = _default_transform(op, variable)
    family = type(op).__module__ in (
        "pytensor.tensor.random.basic",
        "pymc.distributions.continuous",
    )
    family |= type(op).__name__ == "ZeroSumNormalRV"
    transform = model.rvs_to_transforms[variable]
    return family and (transform is default or _same_default(transform, default))


def _same_default(transform: Any, default: Any) -> bool:
    return type(transform) is type(default) and vars(transform) == vars(default)


def _to_jax(inputs: list[Any], outputs: list[Any]) -> Callable[..., Any]:
    import pytensor.tensor as pt
    from pymc.logprob.utils import local_check_parameter_to_ninf_switch
    from pytensor.compile import SharedVariable, mode
    from pytensor.graph import FunctionGraph, clone_replace, graph_inputs
    from pytensor.graph.rewriting.basic import in2out

    shared = [node for node in graph_inputs(outputs) if isinstance(node, SharedVariable)]
    outputs = clone_replace(outputs, [(node, pt.constant(node.get_value())) for node in shared])
    graph = FunctionGraph(inputs, outputs, clone=True)
    # JAX would drop the checks, and score a Bernoulli with p = 2.
    in2out(local_check_parameter_to_ninf_switch).rewrite(graph)
    mode.JAX.optimizer.rewrite(graph)
    try:
        return _jax_backend().jax_funcify(graph)
    except NotImplementedError as error:
        raise ModelError(f"PyTensor cannot convert this model to JAX: {error}") from error


def _jax_backend() -> Any:
    """Importing PyTensor's backend sets JAX's x64 flag, which is the user's to choose."""
    before = jax.config.values["jax_enable_x64"]
    try:
        return require("pytensor.link.jax.dispatch", "pymc")
    finally:
        jax.config.update("jax_enable_x64", before)


def _sampler(model: Any) -> Callable[[Any], dict[str, Any]]:
    """Ancestral draws on the transformed scales, redrawn until each transform accepts its value."""
    generators, draws = _ancestral_graph(model)
    try:
        forward = _drawn_in_jax(generators, draws)
    except (ModelError, NotImplementedError):  # PyTensor lacks JAX samplers for some families
        forward = _drawn_on_host(generators, draws)
    names = [variable.name for variable in model.free_RVs]

    def rejected(carry: tuple[Any, list[Any]]) -> Any:
        invalid = jnp.array([jnp.isnan(value).any() for value in carry[1]]).any()
        return invalid & (carry[0] < MAX_REJECTIONS)

    def sample(key: Any) -> dict[str, Any]:
        def redraw(carry: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            return carry[0] + 1, forward(jax.random.fold_in(key, carry[0]))

        start = [jnp.full(leaf.shape, jnp.nan, leaf.dtype) for leaf in jax.eval_shape(forward, key)]
        return dict(zip(names, jax.lax.while_loop(rejected, redraw, (0, start))[1]))

    return jax.jit(sample)


def _ancestral_graph(model: Any) -> tuple[list[Any], list[Any]]:
    """The free variables' transformed values, as functions of random generators."""
    import pytensor.tensor as pt
    from pymc.pytensorf import toposort_replace
    from pytensor.graph import FunctionGraph, clone_replace, graph_inputs
    from pytensor.tensor.random.type import RandomType

    draws = []
    for variable in model.free_RVs:
        transform = model.rvs_to_transforms[variable]
        draws.append(transform.forward(variable, *variable.owner.inputs) if transform else variable)
    graph = FunctionGraph(outputs=draws + model.free_RVs, clone=True)
    # Sorting is exact for these, and K! times cheaper than rejection.
    sorted_pairs = [
        (clone, pt.sort(clone.owner.clone().outputs[clone.index], axis=-1))
        for variable, clone in zip(model.free_RVs, graph.outputs[len(draws) :])
        if _is_ordered_iid(model, variable)
    ]
    toposort_replace(graph, sorted_pairs, reverse=True)
    draws = graph.outputs[: len(draws)]
    shared = [node for node in graph_inputs(draws) if isinstance(node.type, RandomType)]
    generators = [node.type() for node in shared]
    return generators, clone_replace(draws, dict(zip(shared, generators)))


def _drawn_in_jax(generators: list[Any], draws: list[Any]) -> Callable[[Any], list[Any]]:
    function = _to_jax(generators, draws)
    wrapped = isinstance(_jax_backend().jax_typify(np.random.default_rng(0)), dict)

    def forward(key: Any) -> list[Any]:
        keys = jax.random.split(key, len(generators))
        return list(function(*({"jax_state": key} if wrapped else key for key in keys)))

    jax.eval_shape(forward, jax.random.key(0))
    return forward


def _drawn_on_host(generators: list[Any], draws: list[Any]) -> Callable[[Any], list[Any]]:
    import pytensor

    function, lock = pytensor.function(generators, draws, mode="FAST_COMPILE"), threading.Lock()

    def draw(seed: Any) -> list[Any]:
        with lock:
            return function(*np.random.default_rng(np.ravel(seed)).spawn(len(generators)))

    shapes = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in draw(0)]
    return lambda key: jax.pure_callback(
        draw, shapes, jax.random.key_data(key), vmap_method="sequential"
    )


def _is_ordered_iid(model: Any, variable: Any) -> bool:
    transform, op = model.rvs_to_transforms[variable], variable.owner.op
    chain = getattr(transform, "transform_list", [transform])
    if getattr(chain[-1], "name", "") != "ordered" or not getattr(chain[-1], "ascending", True):
        return False
    if getattr(chain[-1], "positive", False) or getattr(op, "ndim_supp", 1) != 0:
        return False
    return all(all(part.type.broadcastable[-1:]) for part in op.dist_params(variable.owner))
