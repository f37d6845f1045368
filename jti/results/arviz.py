"""Posterior draws as ArviZ holds them."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jti.support.extras import require
from jti.support.trees import dotted_name

# Many short chains are joined end to end into this many, the layout that ArviZ expects.
_CHAINS = 4


def to_arviz(draws: Any, chains: int, labels: dict[str, Any] | None = None) -> Any:
    """ArviZ's `DataTree`.

    Args:
        draws: A pytree of arrays, whose draw i comes from chain `i % chains`.
        chains: How many chains made them.
        labels: "dims", the names of each variable's axes, and "coords", the labels along each.
    """
    arviz = require("arviz", "arviz")
    dims, coords = ((labels or {}).get(part, {}) for part in ("dims", "coords"))
    leaves = {dotted_name(path): leaf for path, leaf in jax.tree.leaves_with_path(draws)}
    axes = {"chain", "draw", *(axis for names in dims.values() for axis in names)}
    posterior, renamed_dims = dict[str, np.ndarray](), {}
    for name, leaf in leaves.items():
        usable = _usable(name, axes, {*leaves, *posterior})
        posterior[usable] = _by_chain(leaf, chains)
        if name in dims:
            renamed_dims[usable] = [
                axis or f"{usable}_dim_{i}" for i, axis in enumerate(dims[name])
            ]
    return arviz.from_dict({"posterior": posterior}, dims=renamed_dims, coords=coords)


def _usable(name: str, axes: Collection[str], taken: Collection[str]) -> str:
    """Xarray reads a slash as a path, and drops a variable that is named like an axis."""
    usable = name.replace("/", ".")
    while usable in axes or (usable != name and usable in taken):
        usable += "_"
    return usable


def _by_chain(leaf: np.ndarray, chains: int) -> np.ndarray:
    shape, joined = leaf.shape[1:], _CHAINS if chains % _CHAINS == 0 else chains
    each = len(leaf) // chains
    by_chain = leaf.reshape(each, chains, *shape).swapaxes(0, 1)
    return by_chain.reshape(joined, len(leaf) // joined, *shape)
