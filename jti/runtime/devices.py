"""Running independent groups of chains side by side, on threads, devices or hosts."""

from __future__ import annotations

import importlib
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
from threadpoolctl import ThreadpoolController

from jti.runtime.particles import Plan

Program = Callable[[Plan, Any, Any], Any]

# Compiling takes most of a small model's first run. These cut it by a third for about a tenth of
# the sampling speed. XLA dropped the first option after JAX 0.10.
_QUICK_CPU_COMPILATION = (
    {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 2}
    if jax.__version_info__ < (0, 11)
    else {"xla_backend_optimization_level": 1}
)
# Splitting a large operation between threads gives wrong numbers inside a loop on JAX 0.10.
_SAFE_CPU_COMPILATION = (
    {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    if jax.__version_info__ < (0, 12)
    else {}
)
_KEPT_PROGRAMS = 192
_compiled: OrderedDict[Any, Future] = OrderedDict()
_lock = threading.Lock()


@cache
def workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(os.cpu_count() or 1, 4), thread_name_prefix="jti")


@cache
def _blas() -> ThreadpoolController:
    importlib.import_module("scipy.linalg")  # XLA loads SciPy's BLAS only when first needed
    return ThreadpoolController().select(user_api="blas")


def single_threaded_blas() -> Any:
    """A context for a round of work. The groups fill the cores, and BLAS threads would spin."""
    return _blas().limit(limits=1)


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

    def map(self, program: Program, plan: Plan, shared: Any, groups: list[Any]) -> list[Any]:
        """`program(plan, shared, group)` for each group, as NumPy arrays."""
        compiled = self.compile(program, plan, shared, groups[0]).result()
        if self.sharded:
            padded = groups + groups[:1] * (self.groups - len(groups))
            stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *padded)
            split = NamedSharding(self.mesh, PartitionSpec("groups"))
            results = _to_host(compiled(self.share(shared), self._place(stacked, split)))
            return [jax.tree.map(lambda leaf, i=i: leaf[i], results) for i in range(len(groups))]

        def run(group: Any) -> Any:
            return _to_host(compiled(shared, group))

        others = [workers().submit(run, group) for group in groups[1:]]
        return [run(groups[0]), *(other.result() for other in others)]

    def is_new(self, program: Program, plan: Plan) -> bool:
        with _lock:
            return not any(key[0] is program and key[1] == plan for key in _compiled)

    def compile(self, program: Program, plan: Plan, shared: Any, group: Any) -> Future:
        """Starts compiling in the background, unless these shapes have been seen."""
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves((shared, group)))
        key = program, plan, self.devices, shapes
        with _lock:
            if key not in _compiled:
                lowered = self._lower(partial(program, plan), shared, group)
                _compiled[key] = workers().submit(lowered.compile, self._options(plan))
                if len(_compiled) > _KEPT_PROGRAMS:
                    _compiled.popitem(last=False)
            _compiled.move_to_end(key)
            return _compiled[key]

    def _options(self, plan: Plan) -> dict[str, Any]:
        if not self.on_cpu:
            return {}
        return {
            **_SAFE_CPU_COMPILATION,
            **(_QUICK_CPU_COMPILATION if plan.density.continuous else {}),
        }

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
            return jitted.lower(described(shared, self.everywhere), group)

    @staticmethod
    def _place(tree: Any, sharding: Any) -> Any:
        def place(leaf: Any) -> Any:
            if getattr(leaf, "sharding", None) == sharding:
                return leaf
            array = np.asarray(leaf)
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        return jax.tree.map(place, tree)


def _to_host(tree: Any) -> Any:
    return jax.tree.map(np.asarray, tree)
