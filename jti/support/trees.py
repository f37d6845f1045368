"""Batches held as pytrees."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jti.support.cores import on_all_cores

type Tree = Any  # any nesting of containers round arrays, which Python's types cannot say
type Array = jax.Array | np.ndarray  # the same code often runs on the host and on a device
_BLOCK_NUMBERS = 2**17


def concatenate[Batch](batches: Sequence[Batch]) -> Batch:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches)


def gathered[Batch](batches: Iterable[Batch], rows: int) -> Batch:
    """`concatenate` for batches of so many rows in all, each of which is dropped once copied."""
    whole: Tree = None
    done = 0
    for batch in batches:
        if whole is None:
            whole = jax.tree.map(lambda leaf: np.empty((rows, *leaf.shape[1:]), leaf.dtype), batch)
        leaves = jax.tree.leaves(batch)  # of which a model without parameters reports none
        for target, leaf in zip(jax.tree.leaves(whole), leaves):
            target[done : done + len(leaf)] = leaf
        done += max(map(len, leaves), default=0)
    return whole


def take[Batch](batch: Batch, rows: Tree) -> Batch:
    return jax.tree.map(lambda leaf: leaf[rows], batch)


def in_blocks[Batch](function: Callable[[np.ndarray], Batch], rows: np.ndarray) -> Batch:
    """For work that is done row by row. Huge temporaries take longer to allocate than to fill."""
    if rows.ndim < 2 or rows.size < 2 * _BLOCK_NUMBERS:
        return function(rows)
    return over_rows(lambda some: function(rows[some]), len(rows), rows[0].size)


def over_rows[Batch](function: Callable[[slice], Batch], count: int, numbers_each: int) -> Batch:
    """`in_blocks` for a function that takes its own rows."""
    if (step := -(-_BLOCK_NUMBERS // numbers_each)) * 2 > count:
        return function(slice(None))
    blocks = [slice(start, start + step) for start in range(0, count, step)]
    return gathered(on_all_cores(function, blocks), count)


def length(batch: Tree) -> int:
    return len(jax.tree.leaves(batch)[0])


def choose[Batch](condition: Tree, first: Batch, second: Batch, xp: ModuleType = jnp) -> Batch:
    """`where` over pytrees, with the condition on the leading axes."""

    def pick(one: jax.Array, other: jax.Array) -> jax.Array:
        trailing = (1,) * (jnp.ndim(one) - condition.ndim)
        return xp.where(condition.reshape(condition.shape + trailing), one, other)

    return jax.tree.map(pick, first, second)


def dotted_name(path: Sequence[Any]) -> str:
    """A parameter's name in `draws=`, `improper=` and ArviZ. A lone array is "x"."""
    return jax.tree_util.keystr(tuple(path), simple=True, separator=".") or "x"
