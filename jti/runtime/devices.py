"""Independent groups of chains, run side by side. `threads.py` and `mesh.py` say where."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from types import ModuleType
from typing import Protocol

import jax
import numpy as np

from jti.runtime.budget import Budget
from jti.runtime.compiling import collector_paused, compiler_options, kept_in_persistent_cache
from jti.runtime.particles import Plan
from jti.support.trees import Tree

_KEPT_PROGRAMS = 192  # each holds memory maps, of which a process may have only so many
_compiled: OrderedDict[Hashable, Future[jax.stages.Compiled]] = OrderedDict()
_tracing = threading.RLock()


@cache
def workers() -> ThreadPoolExecutor:
    """With threads to spare, so that a call left behind holds up no later run."""
    return ThreadPoolExecutor(32 + 4 * (os.cpu_count() or 1), thread_name_prefix="jti")


@dataclass(frozen=True)
class Program:
    """`function(plan, shared, group)`, which holds some of the model and so must be compiled."""

    function: Callable[[Plan, Tree, Tree], Tree]
    seldom: bool = False  # on a cheap model, optimising it would take longer than it ever runs
    has_draft: bool = False  # whether it is `seldom` in a sampler's first evaluations
    plain: bool = False  # nothing in it is fused, so that it can vouch for the others
    careful: bool = False  # compiled with no short cuts


@dataclass(frozen=True)
class Grouped[Part]:
    """A tree of arrays for each group, left on the devices. Only `Devices` reads the arrays."""

    parts: Sequence[Part]

    def select[Other](self, fields: Callable[[Part], Other]) -> Grouped[Other]:
        """Picks or regroups whole arrays."""
        return Grouped(list(map(fields, self.parts)))


def together(*grouped: Grouped[Tree]) -> Grouped[Tree]:
    return Grouped(list(zip(*(each.parts for each in grouped))))


class Generator(Protocol):
    """As much of NumPy's as `Devices.arrange` offers everywhere."""

    def standard_normal(self, size: tuple[int, ...], dtype: Tree) -> Tree: ...
    def random(self, size: tuple[int, ...]) -> Tree: ...
    def chisquare(self, df: Tree) -> Tree: ...
    def integers(self, low: int, *, size: tuple[int, ...], dtype: Tree) -> Tree: ...


@dataclass(frozen=True)
class Arrays:
    """What a function given to `Devices.arrange` computes with."""

    xp: ModuleType
    generator: Callable[[Tree], Generator]  # from a seed of two 32-bit words
    worth_making: Callable[[int, int], int]  # how many rows to make, if so many of so many are read
    padded: Callable[[Tree, int], Tree]  # an array with zeros after it, up to so many rows
    extended: Callable[[Tree, int], Tree]  # the same with anything after it, which is never read


class Devices(ABC):
    """Every host gets the same summaries, and so makes the same decisions."""

    lockstep: bool  # whether every group runs, even one that has no work

    def __init__(self, devices: Sequence[jax.Device], groups: int) -> None:
        self.devices, self.groups = tuple(devices), groups

    @abstractmethod
    def bucket(self, rows: int) -> int:
        """`rows` or more, so that few shapes arise where each must be compiled for."""

    @abstractmethod
    def share(self, tree: Tree, rows: np.ndarray | None = None) -> Tree:
        """Copies arrays to every device. Any `rows` are taken there, since they may repeat."""

    @abstractmethod
    def scatter[Part](self, parts: Sequence[Part]) -> Grouped[Part]:
        """One part for each of the first groups. The other groups' results mean nothing."""

    @abstractmethod
    def gather[Part](self, grouped: Grouped[Part], rows: int | None = None) -> list[Part]:
        """Brings each group's arrays, or their first `rows`, to the host."""

    @abstractmethod
    def collect[Part](self, buffers: Sequence[Grouped[Part]], places: np.ndarray) -> Grouped[Part]:
        """New groups, from `places[group, row]`: a buffer, a group in it and a row in that."""

    @abstractmethod
    def arrange[Other](
        self,
        function: Callable[..., Other],
        grouped: Grouped[Tree],
        *shared: Tree,
        heavy: bool = False,
        **static: Tree,
    ) -> Grouped[Other]:
        """`function(arrays, group, *shared, **static)`, for work that holds none of the model.

        It is `heavy` if it would repay a thread for each group.
        """

    @abstractmethod
    def run(
        self, program: Program, plan: Plan, shared: Tree, grouped: Grouped[Tree], budget: Budget
    ) -> Grouped[Tree]:
        """Runs a program for each group, and waits until it has finished."""

    @abstractmethod
    def _traced(
        self, function: Callable[[Tree, Tree], Tree], shared: Tree, group: Tree
    ) -> jax.stages.Traced:
        """Reads only the shapes of its arguments."""

    def compile(
        self, program: Program, plan: Plan, shared: Tree, grouped: Grouped[Tree]
    ) -> Future[jax.stages.Compiled]:
        """Starts compiling in the background, unless these shapes have been seen."""
        group = grouped.parts[0]
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves((shared, group)))
        key = program, plan, type(self), self.devices, shapes
        if (future := _compiled.get(key)) is None:
            with _tracing:  # which two threads may have reached for the same program
                future = _compiled.get(key) or self._start_compiling(program, plan, shared, group)
                _compiled[key] = future
                if len(_compiled) > _KEPT_PROGRAMS:
                    _compiled.popitem(last=False)
        with suppress(KeyError):  # another thread may just have dropped it
            _compiled.move_to_end(key)
        return future

    def _start_compiling(
        self, program: Program, plan: Plan, shared: Tree, group: Tree
    ) -> Future[jax.stages.Compiled]:
        on_cpu = self.devices[0].platform == "cpu"
        with jax.default_matmul_precision("highest"), collector_paused():
            lowered = self._traced(partial(program.function, plan), shared, group).lower()
        options = compiler_options(
            quick=plan.density.continuous and not program.careful,
            unoptimised=program.seldom and plan.cheap,
            plain=program.plain,
        )

        def build() -> jax.stages.Compiled:
            with kept_in_persistent_cache():
                return lowered.compile(options if on_cpu else None)

        return workers().submit(build)


def described(tree: Tree, sharding: jax.sharding.Sharding) -> Tree:
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree
    )
