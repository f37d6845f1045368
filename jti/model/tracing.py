"""Sharing one trace between the functions of a model, without keeping stale globals."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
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

    key = function, structure, tuple((place, id(leaf)) for place, leaf in static.items())
    arrays = {place: leaf for place, leaf in enumerate(leaves) if place not in static}
    return shared.setdefault(key, jax.jit(flat))(arrays)
