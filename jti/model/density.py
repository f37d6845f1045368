"""A model traced into pure functions of `(data, state)`, which is all that the engine sees.

Every call traces the model afresh and passes the arrays that it closes over as data. A compiled
program is therefore reused only for the same computation, and never with a stale global.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jti.model.definition import Model, Prior, scalar
from jti.model.distributions import IndependentPrior, leaf_names
from jti.model.fingerprint import fingerprint
from jti.model.kernel import Kernel, Terms, Tuning
from jti.model.solvers import failures_as_nan
from jti.model.summed_prior import with_continuous_state
from jti.model.tracing import one_model
from jti.support.errors import ModelError


class Data(NamedTuple):
    """The arrays of a model: those of its prior and `args`, and those its functions close over."""

    leaves: list[Any]
    captured: dict[str, list[Any]]


@dataclass(frozen=True)
class Function:
    """A traced function of `(data, *inputs)`. Equal signatures mean an equal computation."""

    name: str
    signature: Hashable
    jaxpr: Any = field(compare=False, repr=False)
    outputs: Any = field(compare=False, repr=False)

    def __call__(self, data: Data, *inputs: Any) -> Any:
        inputs = tuple(jax.tree.leaves((data.leaves, inputs)))
        flat = jax.core.eval_jaxpr(self.jaxpr.jaxpr, data.captured[self.name], *inputs)
        return jax.tree.unflatten(jax.tree.structure(self.outputs), flat)


@dataclass(frozen=True)
class Density:
    """The static half of a model. A continuous state is one flat, unconstrained vector."""

    sample: Function
    log_prior: Function
    values: Function  # the parameters that the user's functions receive
    likelihood: Function
    reported: Function
    step: Function | None
    kernel: Kernel | None = field(compare=False)  # the programs hold only its `step`
    normalized: bool
    untransformed_prior: Function | None  # only for annealing, where it is the third term

    def log_likelihood(self, data: Data, state: Any) -> Any:
        return self.likelihood(data, self.values(data, state))

    def log_prior_of_values(self, data: Data, state: Any) -> Any:
        assert self.untransformed_prior
        return self.untransformed_prior(data, self.values(data, state))

    def report(self, data: Data, state: Any) -> Any:
        return self.reported(data, self.values(data, state))

    @property
    def continuous(self) -> bool:
        return self.step is None

    @property
    def size(self) -> int:
        return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(self.sample.outputs))

    @property
    def dtype(self) -> np.dtype:
        return self.log_prior.outputs.dtype


_DIFFERENTIATED = frozenset(["log_prob", "values", "log_likelihood", "untransformed_prior"])
_numpyro_priors: dict[Any, tuple[Function, Function, Function]] = {}


def is_traced(leaf: Any) -> bool:
    return isinstance(leaf, float) or (
        hasattr(leaf, "__array__") and np.asarray(leaf).dtype.kind in "biufc"
    )


def as_jax(args: Any) -> Any:
    """Arguments as a traced model sees them. A NumPy array would refuse a traced index."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf) if is_traced(leaf) else leaf, args)


def _as_array(leaf: Any, dtype: np.dtype) -> np.ndarray:
    if np.ma.is_masked(leaf):
        raise ModelError("args holds a masked array. Pass its values and its mask separately.")
    array = np.asarray(leaf)
    return array.astype(dtype, copy=False) if array.dtype.kind == "f" else array


class _Tracer:
    """Traces functions of `(prior, args, *inputs)` and collects their arrays."""

    def __init__(self, model: Model, dtype: np.dtype) -> None:
        tree = None if isinstance(model.prior, Prior) else model.prior
        if model.kernel is None:  # Normal(0, 1) and Normal(0.0, 2.5) share a compilation
            tree = jax.tree.map(lambda leaf: float(leaf) if type(leaf) is int else leaf, tree)
        self.dtype, self.continuous = dtype, model.kernel is None
        self.leaves, self.structure = jax.tree.flatten((tree, model.args))
        self.traced = [index for index, leaf in enumerate(self.leaves) if is_traced(leaf)]
        # Hosts that ordered their arguments differently would compile different programs.
        self.traced.sort(key=list(leaf_names((tree, model.args))).__getitem__)
        self.data = Data([_as_array(self.leaves[index], dtype) for index in self.traced], {})

    def trace(self, name: str, function: Callable[..., Any], *inputs: Any) -> Function:
        def flat(arrays: list[Any], inputs: tuple[Any, ...]) -> Any:
            given = dict(zip(self.traced, arrays))
            leaves = [given.get(index, leaf) for index, leaf in enumerate(self.leaves)]
            return function(*jax.tree.unflatten(self.structure, leaves), *inputs)

        try:
            with jax.default_matmul_precision("highest"), failures_as_nan():
                jaxpr, outputs = jax.make_jaxpr(flat, return_shape=True)(self.data.leaves, inputs)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ModelError(
                f"{name} applies NumPy or Python control flow to a traced value. Use jax.numpy "
                f"for NumPy, and jnp.where for `if` and for masks. JAX says: {error}"
            ) from error
        self.data.captured[name] = list(jaxpr.consts)
        signature = (
            fingerprint(jaxpr, differentiated=self.continuous and name in _DIFFERENTIATED),
            jax.tree.structure(outputs),
        )
        return Function(name, signature, jaxpr, outputs)


@one_model()
def trace_model(model: Model, dtype: np.dtype, *, annealing: bool = False) -> tuple[Density, Data]:
    """Splits a model into code and arrays, refusing what tracing alone shows to be wrong."""
    model = with_continuous_state(model)
    own = model.prior if isinstance(model.prior, Prior) else None
    normalized = (own or IndependentPrior(model.prior, transformed=not model.kernel)).normalized
    tracer = _Tracer(model, dtype)
    if own or model.kernel or not normalized:
        prior = _trace_prior(tracer, own, continuous=not model.kernel)
    else:
        prior = _trace_numpyro_prior(tracer)
    sample, log_prior, values = prior
    tracer.data.captured.update({function.name: function.jaxpr.consts for function in prior})

    def log_likelihood(_: Any, args: Any, params: Any) -> Any:
        return scalar("log_likelihood", model.log_likelihood(params, *args), dtype)

    def report(_: Any, args: Any, params: Any) -> Any:
        return own.report(params, *args) if own and own.report else params

    def untransformed_prior(tree: Any, args: Any, params: Any) -> Any:
        if own is None:
            return IndependentPrior(tree, transformed=False).evaluate(params)[1].astype(dtype)
        if own.report and not own.log_jacobian:
            raise ModelError("To find its mode, a Prior with report also needs log_jacobian.")
        jacobian = own.log_jacobian(params, *args) if own.log_jacobian else 0
        return scalar("log_jacobian", own.log_prob(params, *args) - jacobian, dtype)

    state = _strongly_typed(sample.outputs)
    density = Density(
        sample,
        log_prior,
        values,
        tracer.trace("log_likelihood", log_likelihood, values.outputs),
        tracer.trace("report", report, values.outputs),
        _trace_kernel(tracer, model.kernel, state, dtype) if model.kernel else None,
        model.kernel,
        normalized,
        tracer.trace("untransformed_prior", untransformed_prior, values.outputs)
        if annealing and not model.kernel
        else None,
    )
    return density, tracer.data


def _functions(model: Model) -> tuple[Any, ...]:
    return (
        model.log_likelihood,
        model.prior.log_prob if isinstance(model.prior, Prior) else None,
        model.kernel,
    )


def matching_leaves(models: Sequence[Model], dtype: np.dtype) -> list[list[np.ndarray]]:
    """Each model's `Data.leaves`, once it is clear that nothing else differs between them."""
    leaves, forms = [], []
    for index, model in enumerate(models):
        if not isinstance(model, Model):
            raise TypeError(f"models[{index}] must be a jti.Model, not {type(model).__name__}.")
        model = with_continuous_state(model)
        tracer = _Tracer(model, dtype)
        shapes = dict(zip(tracer.traced, ((leaf.shape, leaf.dtype) for leaf in tracer.data.leaves)))
        static = [shapes.get(place, leaf) for place, leaf in enumerate(tracer.leaves)]
        own = model.prior if isinstance(model.prior, Prior) else None
        forms.append(
            {
                "functions": (_functions(model), own),
                "structure": tracer.structure,
                "shapes, dtypes or static arguments": static,
            }
        )
        for name, value in forms[-1].items():
            if value != forms[0][name]:
                raise ModelError(
                    f"models[{index}] and models[0] have different {name}. A batch needs the same "
                    "functions, with all that varies passed as arrays in args or in the prior."
                )
        leaves.append(tracer.data.leaves)
    return leaves


def _trace_numpyro_prior(tracer: _Tracer) -> tuple[Function, Function, Function]:
    """NumPyro's own distributions close over nothing, so their shapes settle their trace."""
    shapes = tuple((leaf.shape, leaf.dtype) for leaf in tracer.data.leaves)
    key = tracer.structure, tuple(tracer.traced), shapes, tracer.dtype
    if key not in _numpyro_priors:
        if len(_numpyro_priors) >= 256:
            _numpyro_priors.clear()
        _numpyro_priors[key] = _trace_prior(tracer, None, continuous=True)
    return _numpyro_priors[key]


def _trace_prior(
    tracer: _Tracer, own: Prior | None, *, continuous: bool
) -> tuple[Function, Function, Function]:
    unravel: Callable[[Any], Any] = lambda state: state  # noqa: E731

    def sample(tree: Any, args: Any, key: jax.Array) -> Any:
        nonlocal unravel
        if own:
            params = own.sample(key, *args)
        else:
            params = IndependentPrior(tree, transformed=continuous).sample(key)
        if not continuous:
            return params
        for path, leaf in jax.tree.leaves_with_path(params):
            if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
                raise ModelError(
                    f"params{jax.tree_util.keystr(path)} is discrete. Sum it out in the "
                    "likelihood, or give the model a jti.Kernel that can move it."
                )
        params = jax.tree.map(lambda leaf: jnp.asarray(leaf, tracer.dtype), params)
        state, unravel = ravel_pytree(params)
        if state.size == 0:
            raise ModelError("The prior has no parameters. For a model without any, give {}.")
        return state

    def evaluate(tree: Any, state: Any) -> tuple[Any, Any]:
        return IndependentPrior(tree, transformed=continuous).evaluate(unravel(state))

    def log_prob(tree: Any, args: Any, state: Any) -> Any:
        value = own.log_prob(unravel(state), *args) if own else evaluate(tree, state)[1]
        return scalar("log_prob", value, tracer.dtype)

    def values(tree: Any, args: Any, state: Any) -> Any:
        return unravel(state) if own else evaluate(tree, state)[0]

    draw = tracer.trace("sample", sample, jax.eval_shape(_threefry_key))
    state = _strongly_typed(draw.outputs)
    return draw, tracer.trace("log_prob", log_prob, state), tracer.trace("values", values, state)


def _strongly_typed(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def _threefry_key() -> Any:
    return jax.random.key(0, impl="threefry2x32")


def _trace_kernel(tracer: _Tracer, kernel: Kernel, state: Any, dtype: np.dtype) -> Function:
    def step(_: Any, args: Any, key: jax.Array, state: Any, weights: Terms, tuning: Tuning) -> Any:
        return kernel.step(key, state, weights, tuning, args)

    number = jax.ShapeDtypeStruct((), dtype)
    tuning = Tuning(number, jax.ShapeDtypeStruct((), np.int32))
    key = jax.eval_shape(_threefry_key)
    traced = tracer.trace("kernel", step, key, state, Terms(number, number, number), tuning)
    if not isinstance(traced.outputs, tuple) or len(traced.outputs) != 3:
        raise ModelError("A kernel's step must return (state, jti.Terms, jti.StepInfo).")
    before, after = (
        jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)
        for tree in (state, traced.outputs[0])
    )
    if before != after:
        raise ModelError(f"The kernel's step turns a state of {before} into one of {after}.")
    return traced
