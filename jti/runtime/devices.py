"""Running independent groups of chains side by side, on threads, devices or hosts."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jti.runtime.budget import Budget
from jti.runtime.particles import Plan, evaluate_plainly
from jti.runtime.workarounds import compiler_options, lower_for_cpu

Program = Callable[[Plan, Any, Any], Any]

_KEPT_PROGRAMS = 192  # each holds memory maps, of which a process may have only so many
_compiled: OrderedDict[Any, Future] = OrderedDict()
_lock = threading.Lock()


@cache
def workers() -> ThreadPoolExecutor:
    """With threads to spare, so that a call left behind holds up no later run."""
    return ThreadPoolExecutor(32 + (os.cpu_count() or 1), thread_name_prefix="jti")


class Devices:
    """Maps a program over groups. All hosts get every result, and so make the same decisions."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.devices = tuple(devices)
        self.on_cpu = self.devices[0].platform == "cpu"
        self.sharded = len(self.devices) > 1
        # Even one device takes two groups, for a second core or to overlap copies with work.
        self.groups = max(len(self.devices), 2)
        self.mesh = Mesh(np.array(self.devices), ("groups",))
        self.everywhere = NamedSharding(self.mesh, PartitionSpec())

    def share(self, tree: Any) -> Any:
        """Copies arrays to every device, once, for use in many calls."""
        if self.sharded:
            return self._place(tree, self.everywhere)
        return jax.device_put(tree, self.everywhere)

    def map(
        self, program: Program, plan: Plan, shared: Any, groups: list[Any], budget: Budget
    ) -> list[Any]:
        """`program(plan, shared, group)` for each group, as NumPy arrays."""
        compiled = budget.wait(self.compile(program, plan, shared, groups[0]))

        def start(shared: Any, group: Any) -> Future:
            return workers().submit(lambda: jax.tree.map(np.asarray, compiled(shared, group)))

        if not self.sharded:
            return list(map(budget.wait, [start(shared, group) for group in groups]))
        padded = groups + groups[:1] * (self.groups - len(groups))
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *padded)
        split = NamedSharding(self.mesh, PartitionSpec("groups"))
        results = budget.wait(start(self.share(shared), self._place(stacked, split)))
        return [jax.tree.map(lambda leaf, i=i: leaf[i], results) for i in range(len(groups))]

    def compile(self, program: Program, plan: Plan, shared: Any, group: Any) -> Future:
        """Starts compiling in the background, unless these shapes have been seen."""
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves((shared, group)))
        key = program, plan, self.devices, shapes
        with _lock:
            if key not in _compiled:
                lowered = self._lower(partial(program, plan), shared, group)
                _compiled[key] = workers().submit(lowered.compile, self._options(program, plan))
                if len(_compiled) > _KEPT_PROGRAMS:
                    _compiled.popitem(last=False)
            _compiled.move_to_end(key)
            return _compiled[key]

    def _options(self, program: Program, plan: Plan) -> dict[str, Any]:
        if not self.on_cpu:
            return {}
        return compiler_options(
            quick=plan.density.continuous,
            plain=program is evaluate_plainly,
            has_fft="fft" in plan.operations,
        )

    def _lower(self, function: Callable[[Any, Any], Any], shared: Any, group: Any) -> Any:
        def described(tree: Any, sharding: Any, leading: tuple[int, ...] = ()) -> Any:
            return jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct(
                    leading + leaf.shape, leaf.dtype, sharding=sharding
                ),
                tree,
            )

        def on_one_device(shared: Any, groups: Any) -> Any:
            result = function(shared, jax.tree.map(lambda leaf: leaf[0], groups))
            return jax.tree.map(lambda leaf: leaf[None], result)

        whole: Any = function
        if self.sharded:
            split = PartitionSpec("groups")
            whole = jax.shard_map(
                on_one_device,
                mesh=self.mesh,
                in_specs=(PartitionSpec(), split),
                out_specs=split,
                check_vma=False,
            )
            group = described(group, NamedSharding(self.mesh, split), (self.groups,))
        else:
            group = described(group, self.everywhere)
        with jax.default_matmul_precision("highest"):
            jitted = jax.jit(whole, out_shardings=self.everywhere)
            traced = jitted.trace(described(shared, self.everywhere), group)
            return lower_for_cpu(traced) if self.on_cpu else traced.lower()

    @staticmethod
    def _place(tree: Any, sharding: Any) -> Any:
        def place(leaf: Any) -> Any:
            if getattr(leaf, "sharding", None) == sharding:
                return leaf
            array = np.asarray(leaf)
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        return jax.tree.map(place, tree)
