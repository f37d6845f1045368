"""Sharing one trace between the functions of a model, without keeping stale globals."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax

_shared: ContextVar[dict[Any, Callable[..., Any]] | None] = ContextVar("shared", default=None)


@contextlib.contextmanager
def one_model() -> Iterator[None]:
    """The span in which a model's globals cannot change, so its functions may share a trace."""
    token = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(token)


def traced_once(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, traced only once inside `one_model`, and never kept beyond it."""
    shared = _shared.get()
    if shared is None:
        return function(*args)
    leaves, structure = jax.tree.flatten(args)
    static = {place: leaf for place, leaf in enumerate(leaves) if not isinstance(leaf, jax.Array)}

    def flat(arrays: dict[int, jax.Array]) -> Any:
        given = arrays | static
        return function(*jax.tree.unflatten(structure, [given[place] for place in sorted(given)]))

    identities = tuple((place, id(leaf)) for place, leaf in static.items())
    arrays = {place: leaf for place, leaf in enumerate(leaves) if place not in static}
    key = function, structure, identities, tuple(map(jax.typeof, arrays.values()))
    if key not in shared:
        shared[key] = _with_constants_outside(flat, arrays)
    return shared[key](arrays)


def _with_constants_outside(function: Callable[[Any], Any], example: Any) -> Callable[[Any], Any]:
    """Like `jit`, which would compile in the arrays that `function` closes over."""
    traced, outputs = jax.make_jaxpr(function, return_shape=True)(example)
    jitted = jax.jit(partial(jax.core.eval_jaxpr, traced.jaxpr))
    structure = jax.tree.structure(outputs)
    return lambda arrays: jax.tree.unflatten(
        structure, jitted(traced.consts, *jax.tree.leaves(arrays))
    )
