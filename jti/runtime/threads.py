"""Groups on a CPU's threads.

Its memory is the host's, so NumPy reads and writes the programs' arrays where they lie, and work
that holds none of the model compiles nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jti.runtime.budget import Budget
from jti.runtime.devices import Arrays, Devices, Grouped, Program, described, workers
from jti.runtime.particles import Plan
from jti.support.trees import Tree, take

_ALIGNMENT = 64  # in bytes; XLA copies any argument that does not start on such a boundary


def _aligned_empty(rows: int, like: np.ndarray) -> np.ndarray:
    shape = rows, *like.shape[1:]
    size = math.prod(shape) * like.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(like.dtype).reshape(shape)


def _extended(array: np.ndarray, rows: int) -> np.ndarray:
    whole = _aligned_empty(rows, array)
    whole[: len(array)] = array
    return whole


def _padded(array: np.ndarray, rows: int) -> np.ndarray:
    whole = _extended(array, rows)
    whole[len(array) :] = 0
    return whole


_NUMPY = Arrays(np, np.random.default_rng, min, _padded, _extended)


class Threads(Devices):
    lockstep = False

    def __init__(self, devices: Sequence[jax.Device], groups: int) -> None:
        super().__init__(devices[:1], groups)
        self._sharding = NamedSharding(Mesh(np.array(self.devices), ("one",)), PartitionSpec())

    def bucket(self, rows: int) -> int:
        return rows

    def share(self, tree: Tree, rows: np.ndarray | None = None) -> Tree:
        def aligned(leaf: Tree) -> Tree:
            if not isinstance(leaf, np.ndarray):
                return jax.device_put(leaf, self._sharding)
            return _extended(leaf, len(leaf)) if leaf.size > 256 else leaf

        return jax.tree.map(aligned, tree if rows is None else take(tree, rows))

    def scatter(self, parts: Sequence[Tree]) -> Grouped[Tree]:
        return Grouped(parts)

    def gather(self, grouped: Grouped[Tree], rows: int | None = None) -> list[Tree]:
        return [part if rows is None else take(part, slice(rows)) for part in grouped.parts]

    def collect(self, buffers: Sequence[Grouped[Tree]], places: np.ndarray) -> Grouped[Tree]:
        buffer, group, row = places.reshape(-1, 3).T
        sources = buffer * self.groups + group
        whole = jax.tree.map(partial(_aligned_empty, len(row)), buffers[0].parts[0])
        for source in np.unique(sources):
            wanted, part = (
                sources == source,
                buffers[source // self.groups].parts[source % self.groups],
            )
            for target, leaf in zip(*map(jax.tree.leaves, (whole, part))):
                target[wanted] = leaf[row[wanted]]
        each = places.shape[1]
        return Grouped([take(whole, slice(at, at + each)) for at in range(0, len(row), each)])

    def arrange(
        self,
        function: Callable[..., Tree],
        grouped: Grouped[Tree],
        *shared: Tree,
        heavy: bool = False,
        **static: Tree,
    ) -> Grouped[Tree]:
        def apply(part: Tree) -> Tree:
            with np.errstate(all="ignore"):
                return function(_NUMPY, part, *shared, **static)

        if not heavy:
            return grouped.select(apply)
        others = workers().map(apply, grouped.parts[1:])
        return Grouped([apply(grouped.parts[0]), *others])

    def run(
        self, program: Program, plan: Plan, shared: Tree, grouped: Grouped[Tree], budget: Budget
    ) -> Grouped[Tree]:
        compiled = budget.wait(self.compile(program, plan, shared, grouped))

        def apply(part: Tree) -> Tree:
            return jax.tree.map(np.asarray, compiled(shared, part))

        # This thread must stay free for Ctrl-C and the deadline, unless the call is surely short.
        own = int(plan.cheap)
        others = [workers().submit(apply, part) for part in grouped.parts[own:]]
        return Grouped([*map(apply, grouped.parts[:own]), *map(budget.wait, others)])

    def _traced(
        self, function: Callable[[Tree, Tree], Tree], shared: Tree, group: Tree
    ) -> jax.stages.Traced:
        return jax.jit(function).trace(*described((shared, group), self._sharding))
