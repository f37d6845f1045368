"""The host's handle on the compiled programs: it feeds them, and counts what they spend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jti.model.density import Data
from jti.references.gaussian import Gaussian
from jti.references.mixture import pack
from jti.runtime.budget import Budget
from jti.runtime.devices import Devices, Program
from jti.runtime.particles import Context, Particles, Plan, cleaned, evaluate_plainly, evaluate_raw
from jti.support.errors import KernelError
from jti.tempering.chunk import (
    Chains,
    Noise,
    Record,
    Schedule,
    Slots,
    draw_noise,
    key_from,
    run_chunk,
)
from jti.tempering.kernels import Metric
from jti.tempering.path import Path

ALWAYS_DENSE = 128  # parameters up to which a matrix product costs no more than the rest of a step
PRIOR_PATH = Path()


def _over_used_blocks(plan: Plan, function: Callable[[Any], Any], rows: Any, count: Any) -> Any:
    """Maps only the blocks that hold one of the first `count` rows, and leaves zeros after."""
    blocks = jax.tree.map(lambda leaf: leaf.reshape(-1, plan.width, *leaf.shape[1:]), rows)
    apply = jax.jit(  # so that it is traced once
        lambda index: plan.over_chains(function, jax.tree.map(lambda leaf: leaf[index], blocks))
    )

    def add_block(index: Any, results: Any) -> Any:
        return jax.tree.map(lambda old, new: old.at[index].set(new), results, apply(index))

    results = jax.tree.map(
        lambda leaf: jnp.zeros((plan.batches, *leaf.shape), leaf.dtype), apply.eval_shape(count)
    )
    results = jax.lax.fori_loop(jnp.zeros_like(count), -(-count // plan.width), add_block, results)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), results)


def _sample_program(plan: Plan, data: Data, group: tuple[Any, Any]) -> Any:
    return _over_used_blocks(plan, lambda seed: plan.density.sample(data, key_from(seed)), *group)


def _report_program(plan: Plan, data: Data, group: tuple[Any, Any]) -> Any:
    return plan.over_chains(lambda state: plan.density.report(data, state), group[0])


def _evaluate_program(plan: Plan, context: Context, group: tuple[Any, Any]) -> Any:
    return _over_used_blocks(plan, lambda state: evaluate_raw(plan, context, state)[1:], *group)


class Sampler:
    """One model on one set of devices, with its random stream and its budget."""

    def __init__(
        self, plan: Plan, data: Data, devices: Devices, rng: np.random.Generator, budget: Budget
    ) -> None:
        self.plan, self.density, self.devices = plan, plan.density, devices
        self.data, self.rng, self.budget = devices.share(data), rng, budget
        size = self.density.size if self.density.continuous else 0
        self._axes = Gaussian(
            np.zeros(size), np.eye(size) if size <= ALWAYS_DENSE else np.ones(size)
        )
        self._context: tuple[Path, Context] | None = None
        self._blanks: dict[int, Particles] = {}

    @property
    def population(self) -> int:
        return self.plan.width * self.devices.groups

    def basis(self, path: Path) -> Gaussian:
        return path.basis or self._axes

    def compile_ahead(self, *others: tuple[Program, Any, Any]) -> None:
        """Compiles the programs of a usual run side by side, in the order they will be needed."""
        room = self.blank(self.plan.batches * self.plan.width)
        rows, seeds = (room.state, np.int32(0)), np.zeros((room.length, 2), np.uint32)
        programs: list[tuple[Program, Any, Any]] = [
            (_sample_program, self.data, (seeds, np.int32(0))),
            (_evaluate_program, self.context(PRIOR_PATH), rows),
            *others,
            (_report_program, self.data, rows),
            (evaluate_plainly, self.data, room.take(0).state),
        ]
        for program in programs:
            self.start_compiling(*program)

    def start_compiling(self, program: Program, shared: Any, group: Any) -> None:
        self.budget.require()
        self.devices.compile(program, self.plan, shared, group)

    def seeds(self, count: int) -> np.ndarray:
        return self.rng.integers(2**32, size=(count, 2), dtype=np.uint32)

    def draw_prior_states(self, count: int) -> Any:
        return self._map_rows(_sample_program, self.data, self.seeds(count), self.budget)

    def draw_base(self, path: Path, count: int, *, antithetic: bool = False) -> Particles:
        """Exact draws from the start of a path."""
        if not path.reference:
            return self.evaluate(self.draw_prior_states(count), path)
        states = path.reference.draw(self.rng, count, antithetic=antithetic)
        if "while" not in self.plan.operations:
            return self.evaluate(states, path)
        # A block waits for its slowest solve, so the far draws share as few blocks as they can.
        order = np.argsort(path.reference.squared_distances(states).min(0))
        return self.evaluate(states[order], path).take(np.argsort(order))

    def evaluate(self, states: Any, path: Path = PRIOR_PATH) -> Particles:
        return cleaned(self.evaluate_raw(states, path), np)

    def evaluate_raw(self, states: Any, path: Path = PRIOR_PATH) -> Particles:
        self.budget.require()
        states, context = self.as_states(states), self.context(path)
        terms, gradients = self._map_rows(
            _evaluate_program, context, states, self.budget, path.likelihood
        )
        self.budget.evaluations += len(terms)
        return Particles(states, terms, gradients)

    def report(self, states: Any) -> Any:
        """States in the user's coordinates, even when the budget is spent."""
        return self._map_rows(_report_program, self.data, self.as_states(states), Budget())

    def advance(
        self,
        path: Path,
        chains: list[Chains],
        slots: list[Slots],
        sweeps: int,
        num_steps: int,
        ladders: int = 0,
    ) -> tuple[list[Chains], list[Record]]:
        """Runs one chunk in every group, offering exact draws to its `ladders`."""
        width = len(slots[0].beta)
        offers = [self.blank(self.plan.batches * width)] * len(chains)
        if each := ladders * -(-sweeps // 2):
            drawn = self.draw_base(path, each * len(chains))
            rows = np.arange(offers[0].length) % each
            offers = [drawn.take(rows + each * group) for group in range(len(chains))]
        else:
            self.budget.require()
        slots, noises = self.floats(slots), [self._noise(self.rng, width) for _ in chains]
        task, records = (run_chunk, path.likelihood), None
        for ends in self.budget.slices(task, sweeps, weight=num_steps * width * len(chains)):
            counts = np.array([*ends, num_steps, ladders], np.int32)
            shared = self.context(path), Schedule(self.floats(path.direction), *counts)
            groups = list(zip(noises, chains, slots, offers))
            chains, new = map(list, zip(*self.map(run_chunk, shared, groups)))
            records = jax.tree.map(np.add, records, new) if records else new
        assert records
        self.budget.evaluations += int(sum(record.info.evaluations.sum() for record in records))
        if self.density.kernel and any(record.info.failed.any() for record in records):
            raise KernelError(self.density.kernel.failure)
        return chains, records

    def context(self, path: Path) -> Context:
        if self._context is None or self._context[0] is not path:
            shape: Any = None, None, None
            if self.density.continuous:
                basis, mixture = self.basis(path), path.reference
                reference = (
                    pack(mixture.components, mixture.heights(), basis.factor, mixture.radial())
                    if mixture
                    else pack([], [], basis.factor)
                )
                shape = self.floats((reference, basis.factor, basis.whitener, path.warp))
            shared = self.devices.share((np.bool_(path.likelihood), *shape))
            self._context = path, Context(self.data, *shared)
        return self._context[1]

    def blank(self, count: int) -> Particles:
        """Particles full of zeros, for arguments that a call will not read."""
        if count not in self._blanks:
            size, dtype = self.density.size, self.density.dtype
            self._blanks[count] = Particles(
                jax.tree.map(
                    lambda leaf: np.zeros((count, *leaf.shape), leaf.dtype),
                    self.density.sample.outputs,
                ),
                np.zeros((count, 3), dtype),
                np.zeros((count, 3, size), dtype) if self.density.continuous else None,
            )
        return self._blanks[count]

    def blank_chunk(self, path: Path = PRIOR_PATH) -> tuple[Program, Any, Any]:
        """A built-in kernel's chunk, with arguments of the right shapes."""
        width = self.plan.width
        chains, offers = self.blank(width), self.blank(self.plan.batches * width)
        number, index, flag = chains.log_prior, np.zeros(width, np.int32), np.zeros(width, bool)
        metric, pairs = Metric(*[chains.state] * 4), np.stack([index, index], 1)
        slots = Slots(number, chains.terms, number, metric, index, pairs, flag)
        noise = self._noise(np.random.default_rng(0), width)
        shared = self.context(path), Schedule(chains.terms[0], *index[:4])
        return run_chunk, shared, (noise, Chains(chains, flag), slots, offers)

    def floats(self, tree: Any) -> Any:
        """In the run's precision."""
        dtype = self.density.dtype
        return jax.tree.map(
            lambda leaf: leaf.astype(dtype, copy=False) if leaf.dtype.kind == "f" else leaf, tree
        )

    def map(
        self, program: Program, shared: Any, groups: list[Any], budget: Budget | None = None
    ) -> list[Any]:
        at_once = self.devices.groups
        return [
            result
            for start in range(0, len(groups), at_once)
            for result in self.devices.map(
                program, self.plan, shared, groups[start : start + at_once], budget or self.budget
            )
        ]

    def _noise(self, rng: np.random.Generator, width: int) -> Noise:
        return self.floats(draw_noise(rng, width, jittered=self.density.continuous))

    def as_states(self, states: Any) -> Any:
        return self.floats(states) if self.density.continuous else states

    def _map_rows(
        self, program: Program, shared: Any, states: Any, budget: Budget, costly: bool = True
    ) -> Any:
        """Applies a program of fixed size to any number of states, shared evenly by the groups."""
        count, width = len(jax.tree.leaves(states)[0]), self.plan.width
        blocks, parts = -(-count // self.population), []
        for first, last in budget.slices((program, costly), blocks, most=self.plan.batches):
            each, groups = (last - first) * width, []
            for start in range(first * self.population, min(last * self.population, count), each):
                rows = np.minimum(start + np.arange(self.plan.batches * width), count - 1)
                padded = jax.tree.map(lambda leaf, rows=rows: leaf[rows], states)
                groups.append((padded, np.int32(min(each, count - start))))
            results = self.map(program, shared, groups, budget)
            parts += jax.tree.map(lambda leaf, each=each: leaf[:each], results)
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *parts)
