"""The host's handle on the compiled programs: it feeds them, and counts what they spend."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jti.model.density import Data
from jti.modes.climb import climb
from jti.modes.surprise import Sieve, sift
from jti.references.gaussian import Gaussian
from jti.references.mixture import pack
from jti.runtime.devices import Devices, Program
from jti.runtime.particles import Context, Particles, Plan, cleaned, evaluate_raw
from jti.support.errors import KernelError
from jti.support.trees import concatenate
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

BLOCKS_PER_CALL = 8
ALWAYS_DENSE = 128
PRIOR_PATH = Path()


class BudgetSpent(Exception):
    """Interrupts a round that the budget cannot pay for."""


def _over_used_blocks(plan: Plan, function: Callable[[Any], Any], rows: Any, count: Any) -> Any:
    """Maps only the blocks that hold one of the first `count` rows, and leaves zeros after."""
    blocks = jax.tree.map(lambda leaf: leaf.reshape(-1, plan.width, *leaf.shape[1:]), rows)
    apply = jax.jit(  # so that it is traced once
        lambda index: plan.over_chains(function, jax.tree.map(lambda leaf: leaf[index], blocks))
    )

    def add_block(index: Any, results: Any) -> Any:
        return jax.tree.map(lambda old, new: old.at[index].set(new), results, apply(index))

    results = jax.tree.map(
        lambda leaf: jnp.zeros((BLOCKS_PER_CALL, *leaf.shape), leaf.dtype), apply.eval_shape(count)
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

    def __init__(self, plan: Plan, data: Data, devices: Devices, rng: np.random.Generator) -> None:
        self.plan, self.density, self.devices, self.rng = plan, plan.density, devices, rng
        self.data = devices.share(data)
        self.evaluations = 0
        self.max_evaluations = math.inf
        self.deadline = math.inf
        self.on_progress: Callable[[], None] = lambda: None
        size = self.density.size
        self.basis = Gaussian(
            np.zeros(size), np.eye(size) if size <= ALWAYS_DENSE else np.ones(size)
        )
        self._context: tuple[Path, Gaussian, Context] | None = None
        self._blanks: dict[int, Particles] = {}

    @property
    def population(self) -> int:
        return self.plan.width * self.devices.groups

    @property
    def sifting_lanes(self) -> int:
        return 2 * self.plan.width

    @property
    def exhausted(self) -> bool:
        return self.evaluations >= self.max_evaluations or time.monotonic() >= self.deadline

    def compile_ahead(self, *, sifting: bool) -> None:
        """Compiles the programs of a usual run side by side, in the order they will be needed."""
        plan, width = self.plan, self.plan.width
        if not self.devices.is_new(_sample_program, plan):
            return
        room, context = self.blank(BLOCKS_PER_CALL * width), self.context(PRIOR_PATH)
        rows = room.state, np.int32(0)
        seeds = np.zeros((len(room.terms), 2), np.uint32)
        self.devices.compile(_sample_program, plan, self.data, (seeds, np.int32(0)))
        self.devices.compile(_evaluate_program, plan, context, rows)
        if self.density.continuous and self.density.size <= ALWAYS_DENSE:
            if plan.uses_gradients:
                few = self.blank(width // 4)
                self.devices.compile(climb, plan, (context, few.state[0]), few[:2])
            self.devices.compile(run_chunk, plan, *self.blank_chunk())
            if sifting and plan.uses_gradients and context.reference:
                lanes = self.blank(self.sifting_lanes)
                seeds = np.zeros((self.sifting_lanes, 2), np.uint32)
                sieve = Sieve(self.data, context.reference, np.int32(0))
                self.devices.compile(sift, plan, sieve, (seeds, lanes.state, lanes.terms[:, 0]))
        self.devices.compile(_report_program, plan, self.data, rows)

    def draw_prior_states(self, count: int) -> Any:
        seeds = self.rng.integers(2**32, size=(count, 2), dtype=np.uint32)
        return self._map_rows(_sample_program, self.data, seeds)

    def draw_base(self, path: Path, count: int, *, antithetic: bool = False) -> Particles:
        """Exact draws from the start of a path."""
        if path.reference:
            return self.evaluate(path.reference.draw(self.rng, count, antithetic=antithetic), path)
        return self.evaluate(self.draw_prior_states(count), path)

    def evaluate(self, states: Any, path: Path = PRIOR_PATH) -> Particles:
        return cleaned(self.evaluate_raw(states, path), np)

    def evaluate_raw(self, states: Any, path: Path = PRIOR_PATH) -> Particles:
        self._require_budget()
        states = self._as_states(states)
        terms, gradients = self._map_rows(_evaluate_program, self.context(path), states)
        self.evaluations += len(terms)
        return Particles(states, terms, gradients)

    def report(self, states: Any) -> Any:
        """States in the user's coordinates."""
        return self._map_rows(_report_program, self.data, self._as_states(states))

    def climb(self, starts: np.ndarray, weights: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """The end of a climb from each start, with `scale` as the unit of length."""
        self._require_budget()
        width = self.plan.width // 4
        rows = np.arange(-(-len(starts) // width) * width).reshape(-1, width) % len(starts)
        groups = [self._floats((starts[row], weights[row])) for row in rows]
        ends, costs = zip(*self.map(climb, (self.context(PRIOR_PATH), self._floats(scale)), groups))
        self.evaluations += int(sum(costs))
        return np.concatenate(ends)[: len(starts)]

    def sift(
        self,
        modes: list[Gaussian],
        heights: list[float],
        anchors: np.ndarray,
        pulls: np.ndarray,
        rounds: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each lane, the most surprising of `rounds` prior draws, and its surprise."""
        self._require_budget()
        affordable = (self.max_evaluations - self.evaluations) / len(pulls)
        rounds = math.ceil(min(rounds, affordable))
        sieve = Sieve(
            self.data, self._floats(pack(modes, heights, self.basis.factor)), np.int32(rounds)
        )
        seeds = self.rng.integers(2**32, size=(len(pulls), 2), dtype=np.uint32)
        parts = (
            np.split(part, self.devices.groups) for part in (seeds, *self._floats((anchors, pulls)))
        )
        self.evaluations += rounds * len(pulls)
        return concatenate(self.map(sift, sieve, list(zip(*parts))))

    def advance(
        self,
        path: Path,
        chains: list[Chains],
        slots: Slots,
        sweeps: int,
        num_steps: int,
        ladders: int = 0,
    ) -> tuple[list[Chains], list[Record]]:
        """Runs one chunk in every group, offering exact draws to its `ladders`."""
        offers = [self.blank(BLOCKS_PER_CALL * len(slots.beta))] * len(chains)
        if each := ladders * -(-sweeps // 2):
            drawn = self.draw_base(path, each * len(chains))
            rows = np.arange(len(offers[0].terms)) % each
            offers = [drawn.take(rows + each * group) for group in range(len(chains))]
        else:
            self._require_budget()
        counts = np.array([sweeps, num_steps, ladders], np.int32)
        shared = self.context(path), Schedule(self._floats(path.direction), *counts)
        slots = self._floats(slots)
        groups = [
            (self._noise(self.rng, len(slots.beta)), chain, slots, offer)
            for chain, offer in zip(chains, offers)
        ]
        moved, records = zip(*self.map(run_chunk, shared, groups))
        self.evaluations += int(sum(record.info.evaluations.sum() for record in records))
        if self.density.kernel and any(record.info.failed.any() for record in records):
            raise KernelError(self.density.kernel.failure)
        return list(moved), list(records)

    def context(self, path: Path) -> Context:
        if self._context is None or self._context[:2] != (path, self.basis):
            shape: Any = None, None, None
            if self.density.continuous:
                factor, mixture = self.basis.factor, path.reference
                reference = (
                    pack(mixture.components, mixture.heights(), factor, mixture.radial())
                    if mixture
                    else pack([], [], factor)
                )
                shape = self._floats((reference, factor, self.basis.whitener))
            shared = self.devices.share((np.bool_(path.likelihood), *shape))
            self._context = path, self.basis, Context(self.data, *shared)
        return self._context[2]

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

    def blank_chunk(self) -> tuple[Any, Any]:
        """Arguments of the right shapes for a built-in kernel's `run_chunk`."""
        width = self.plan.width
        chains, offers = self.blank(width), self.blank(BLOCKS_PER_CALL * width)
        number, index, flag = chains.terms[:, 0], np.zeros(width, np.int32), np.zeros(width, bool)
        metric, pairs = Metric(*[chains.state] * 4), np.stack([index, index], 1)
        slots = Slots(number, chains.terms, number, metric, index, pairs, flag)
        noise = self._noise(np.random.default_rng(0), width)
        shared = self.context(PRIOR_PATH), Schedule(chains.terms[0], *index[:3])
        return shared, (noise, Chains(chains, flag), slots, offers)

    def _require_budget(self) -> None:
        if self.exhausted:
            raise BudgetSpent
        self.on_progress()

    def _noise(self, rng: np.random.Generator, width: int) -> Noise:
        return self._floats(draw_noise(rng, width, jittered=self.density.continuous))

    def _floats(self, tree: Any) -> Any:
        dtype = self.density.dtype
        return jax.tree.map(
            lambda leaf: leaf.astype(dtype, copy=False) if leaf.dtype.kind == "f" else leaf, tree
        )

    def _as_states(self, states: Any) -> Any:
        return self._floats(states) if self.density.continuous else states

    def map(self, program: Program, shared: Any, groups: list[Any]) -> list[Any]:
        at_once = self.devices.groups
        return [
            result
            for start in range(0, len(groups), at_once)
            for result in self.devices.map(
                program, self.plan, shared, groups[start : start + at_once]
            )
        ]

    def _map_rows(self, program: Program, shared: Any, states: Any) -> Any:
        """Applies a program of fixed size to any number of states, shared evenly by the groups."""
        count, width = len(jax.tree.leaves(states)[0]), self.plan.width
        room = BLOCKS_PER_CALL * width
        each = min(room, -(-count // self.population) * width)
        groups = []
        for start in range(0, count, each):
            rows = np.minimum(start + np.arange(room), count - 1)
            padded = jax.tree.map(lambda leaf, rows=rows: leaf[rows], states)
            groups.append((padded, np.int32(min(each, count - start))))
        return jax.tree.map(
            lambda *leaves: np.concatenate([leaf[:each] for leaf in leaves])[:count],
            *self.map(program, shared, groups),
        )
