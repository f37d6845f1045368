"""Groups on accelerators, or on several hosts. Every array has a first axis of groups."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jti.runtime.budget import Budget
from jti.runtime.devices import Arrays, Devices, Grouped, Program, described, workers
from jti.runtime.particles import Plan, key_from
from jti.support.trees import Tree, choose, length, take


class _KeyStream:
    def __init__(self, seed: jax.Array) -> None:
        self._key = key_from(seed)

    def _next(self) -> jax.Array:
        self._key, key = jax.random.split(self._key)
        return key

    def standard_normal(self, size: tuple[int, ...], dtype: np.dtype) -> jax.Array:
        return jax.random.normal(self._next(), size, dtype)

    def random(self, size: tuple[int, ...]) -> jax.Array:
        return jax.random.uniform(self._next(), size)

    def chisquare(self, df: jax.Array) -> jax.Array:
        return jax.random.chisquare(self._next(), df)

    def integers(self, low: int, *, size: tuple[int, ...], dtype: np.dtype) -> jax.Array:
        assert low == np.iinfo(dtype).max + 1
        return jax.random.bits(self._next(), size, dtype)


def _padded(array: jax.Array, rows: int) -> jax.Array:
    return jnp.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1))


_JAX = Arrays(jnp, _KeyStream, lambda _, room: room, _padded, _padded)


@cache
def _jitted(
    function: Callable[..., Tree], sharding: NamedSharding, *static: tuple[str, Tree]
) -> Callable[..., Tree]:
    return jax.jit(partial(function, **dict(static)), out_shardings=sharding)


def _first_rows(tree: Tree, *, rows: int | None) -> Tree:
    return tree if rows is None else take(tree, np.s_[:, :rows])


def _overwritten(target: Tree, source: Tree, rows: jax.Array) -> Tree:
    """Takes `rows`, counted through all the source's groups, where they are not negative."""
    found = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[rows], source)
    return found if target is None else choose(rows >= 0, found, target)


def _in_each_group(tree: Tree, *shared: Tree, work: Callable[..., Tree], **static: Tree) -> Tree:
    with jax.default_matmul_precision("highest"):
        return jax.vmap(lambda group: work(_JAX, group, *shared, **static))(tree)


class Mesh(Devices):
    lockstep = True

    def __init__(self, devices: Sequence[jax.Device], groups: int) -> None:
        super().__init__(devices, groups)
        mesh = jax.sharding.Mesh(np.array(self.devices), ("groups",))
        self._everywhere = NamedSharding(mesh, PartitionSpec())
        self._split = NamedSharding(mesh, PartitionSpec("groups"))

    def bucket(self, rows: int) -> int:
        return 1 << (rows - 1).bit_length()

    def share(self, tree: Tree, rows: np.ndarray | None = None) -> Tree:
        if rows is None:
            return self._upload(tree, self._everywhere)
        count = length(tree)
        tree = take(tree, np.arange(self.bucket(count)) % count)
        return _jitted(take, self._everywhere)(*self.share((tree, rows.astype(np.int32))))

    def scatter(self, parts: Sequence[Tree]) -> Grouped[Tree]:
        parts = [*parts] + [parts[0]] * (self.groups - len(parts))
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *parts)
        return Grouped([self._upload(stacked, self._split)])

    def gather(self, grouped: Grouped[Tree], rows: int | None = None) -> list[Tree]:
        [tree], kept = grouped.parts, rows and self.bucket(rows)
        longer = kept is not None and any(leaf.shape[1] > kept for leaf in jax.tree.leaves(tree))
        if longer or jax.process_count() > 1:  # otherwise there is nothing worth a compilation
            tree = _jitted(_first_rows, self._everywhere, ("rows", kept))(tree)
        stacked = _first_rows(self._download(tree), rows=rows)
        return [take(stacked, group) for group in range(self.groups)]

    def collect(self, buffers: Sequence[Grouped[Tree]], places: np.ndarray) -> Grouped[Tree]:
        buffer, group, row = np.moveaxis(np.resize(places, (self.groups, *places.shape[1:])), 2, 0)
        collected = None
        for index in np.unique(buffer):
            [source] = buffers[index].parts
            each = jax.tree.leaves(source)[0].shape[1]
            rows = np.where(buffer == index, group * each + row, -1).astype(np.int32)
            overwritten = _jitted(_overwritten, self._split)
            collected = overwritten(collected, source, self._upload(rows, self._split))
        return Grouped([collected])

    def arrange(
        self,
        function: Callable[..., Tree],
        grouped: Grouped[Tree],
        *shared: Tree,
        heavy: bool = False,
        **static: Tree,
    ) -> Grouped[Tree]:
        jitted = _jitted(_in_each_group, self._split, ("work", function), *static.items())
        return Grouped([jitted(*grouped.parts, *self.share(shared))])

    def run(
        self, program: Program, plan: Plan, shared: Tree, grouped: Grouped[Tree], budget: Budget
    ) -> Grouped[Tree]:
        compiled = budget.wait(self.compile(program, plan, shared, grouped))
        arguments = self.share(shared), *grouped.parts
        running = workers().submit(lambda: jax.block_until_ready(compiled(*arguments)))
        return Grouped([budget.wait(running)])

    def _traced(
        self, function: Callable[[Tree, Tree], Tree], shared: Tree, group: Tree
    ) -> jax.stages.Traced:
        whole = jax.shard_map(
            jax.vmap(function, (None, 0)),
            mesh=self._split.mesh,
            in_specs=(self._everywhere.spec, self._split.spec),
            out_specs=self._split.spec,
            check_vma=False,
        )
        arguments = described(shared, self._everywhere), described(group, self._split)
        return jax.jit(whole, out_shardings=self._split).trace(*arguments)

    # All that passes between the host and the devices goes through these two.

    def _upload(self, tree: Tree, sharding: NamedSharding) -> Tree:
        def place(leaf: Tree) -> jax.Array:
            if isinstance(leaf, jax.Array) and leaf.sharding == sharding:
                return leaf
            array = np.asarray(leaf)
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        return jax.tree.map(place, tree)

    def _download(self, tree: Tree) -> Tree:
        return jax.device_get(tree)
