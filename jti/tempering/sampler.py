"""The host's handle on the model's programs: it feeds them, and counts what they spend."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from jti.model.density import Data
from jti.references.gaussian import Gaussian
from jti.references.mixture import Drawable, PackedMixture, capacity, draw_from, pack
from jti.runtime.budget import Budget
from jti.runtime.devices import Arrays, Devices, Grouped, Program, together
from jti.runtime.memory import HUGE_SIZE
from jti.runtime.particles import Context, Particles, Plan, cleaned, evaluate_raw, key_from
from jti.runtime.population import Population, as_slice, even_rows
from jti.support.trees import Tree, concatenate, gathered, length, take
from jti.tempering.path import Path

ALWAYS_DENSE = 128  # parameters up to which a matrix product costs no more than the rest of a step
HEAVY_NUMBERS = 2**14  # making this many takes longer than handing the work to a thread
PRIOR_PATH = Path()
_REPORTED_AT_ONCE = 512


def _over_blocks(plan: Plan, function: Callable[[Tree], Tree], rows: Tree, span: jax.Array) -> Tree:
    """Maps the blocks of rows from `span[0]` to `span[1]`, and leaves zeros elsewhere."""
    blocks = jax.tree.map(lambda leaf: leaf.reshape(-1, plan.together, *leaf.shape[1:]), rows)
    apply = jax.jit(lambda index: jax.vmap(function)(take(blocks, index)))  # to trace it once

    def add_block(index: jax.Array, results: Tree) -> Tree:
        return jax.tree.map(lambda old, new: old.at[index].set(new), results, apply(index))

    results = jax.tree.map(
        lambda leaf: jnp.zeros((length(blocks), *leaf.shape), leaf.dtype), apply.eval_shape(span[0])
    )
    results = jax.lax.fori_loop(span[0], span[1], add_block, results)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), results)


def _sample(plan: Plan, shared: tuple[Data, jax.Array], seeds: jax.Array) -> Tree:
    data, span = shared
    return _over_blocks(plan, lambda seed: plan.density.sample(data, key_from(seed)), seeds, span)


def _evaluate(plan: Plan, shared: tuple[Context, jax.Array], states: Tree) -> Particles:
    context, span = shared
    return _over_blocks(
        plan, lambda state: evaluate_raw(plan, context, state)._replace(state=None), states, span
    )


def _report(plan: Plan, data: Data, states: Tree) -> Tree:
    return plan.over_chains(lambda state: plan.density.report(data, state), states)


def _evaluate_plainly(plan: Plan, data: Data, state: Tree) -> tuple[jax.Array, jax.Array]:
    """One state's log prior and likelihood, with no batch and no gradient."""
    return plan.density.log_prior(data, state), plan.density.log_likelihood(data, state)


SAMPLE, EVALUATE = Program(_sample, seldom=True), Program(_evaluate, has_draft=True)
REPORT, PLAIN = Program(_report, seldom=True), Program(_evaluate_plainly, plain=True)


def _filled(arrays: Arrays, states: Tree, used: int, *, room: int) -> Tree:
    """A solver might never finish on a state of zeros, so the `used` rows repeat real ones."""
    rows = arrays.xp.arange(arrays.worth_making(used, room)) % length(states)
    return jax.tree.map(lambda leaf: arrays.padded(leaf[rows], room), states)


def _seeds(arrays: Arrays, seed: jax.Array, used: int, *, room: int) -> jax.Array:
    shape = arrays.worth_making(used, room), 2
    return arrays.padded(arrays.generator(seed).integers(2**32, size=shape, dtype=np.uint32), room)


def _reference_states(
    arrays: Arrays, seed: jax.Array, source: Drawable, used: int, *, room: int, antithetic: bool
) -> jax.Array:
    count, rng = arrays.worth_making(used, room), arrays.generator(seed)
    return arrays.padded(draw_from(source, rng, count, antithetic=antithetic, xp=arrays.xp), room)


def _with_states(arrays: Arrays, group: tuple[Tree, Particles]) -> Particles:
    return cleaned(group[1]._replace(state=group[0]), arrays.xp)


def add_slices(arrays: Arrays, pair: tuple[Tree, Tree]) -> Tree:
    return jax.tree.map(arrays.xp.add, *pair)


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
        self._contexts: WeakKeyDictionary[Path, Context] = WeakKeyDictionary()
        self._drawables: WeakKeyDictionary[Path, Drawable] = WeakKeyDictionary()
        self.drafts_left = 0  # the evaluations that unoptimised programs are still to make
        self._blanks: dict[int, Grouped[Particles]] = {}

    @property
    def population(self) -> int:
        return self.plan.width * self.devices.groups

    def basis(self, path: Path) -> Gaussian:
        return path.basis or self._axes

    def compile_ahead(self, *others: tuple[Program, Tree, Grouped[Tree]]) -> None:
        """Compiles the programs of a usual run side by side, with the slowest among `others`."""
        span, room = np.zeros(2, np.int32), self.plan.room
        states = self.blank(room).select(lambda particles: particles.state)
        one, seed = self.devices.scatter([self._blank_state()]), self.seeds_by_group(blank=True)
        self.start_compiling(PLAIN, self.data, one)
        self.start_compiling(
            SAMPLE, (self.data, span), self.devices.arrange(_seeds, seed, 0, room=room)
        )
        self.start_compiling(EVALUATE, (self.context(PRIOR_PATH), span), states)
        few = self.blank(self._room_for_few()).select(lambda particles: particles.state)
        self.start_compiling(EVALUATE, (self.context(PRIOR_PATH), span), few)
        for program in others:
            self.start_compiling(*program)
        few = self.blank(min(room, _REPORTED_AT_ONCE)).select(lambda particles: particles.state)
        self.start_compiling(REPORT, self.data, few)

    def start_compiling(self, program: Program, shared: Tree, grouped: Grouped[Tree]) -> None:
        self.budget.require()
        self.devices.compile(self._version(program), self.plan, shared, grouped)

    def seeds(self, count: int) -> np.ndarray:
        return self.rng.integers(2**32, size=(count, 2), dtype=np.uint32)

    def seeds_by_group(self, *, blank: bool = False) -> Grouped[np.ndarray]:
        groups = self.devices.groups
        seeds = np.zeros((groups, 2), np.uint32) if blank else self.seeds(groups)
        return self.devices.scatter(list(seeds))

    def draw_prior_states(self, count: int) -> Tree:
        parts = [
            self.devices.gather(self._prior_states(each), each) for each in self._shares(count)
        ]
        return take(concatenate(sum(parts, [])), slice(count))

    def draw_base(self, path: Path, count: int, *, antithetic: bool = False) -> Population:
        """Exact draws from the start of a path."""
        parts = [
            Population.of(
                self.devices, self.draw_in_groups(path, each, antithetic=antithetic), each
            )
            for each in self._shares(count)
        ]
        return Population.joined(parts).take(slice(count))

    def draw_in_groups(
        self, path: Path, each: int, *, antithetic: bool = False
    ) -> Grouped[Particles]:
        """A room for each group, with `each` exact draws at its start."""
        self.budget.require()
        groups, room, used = self.devices.groups, self.plan.room, self._whole_blocks(each)
        if not path.reference:
            states = self._prior_states(each)
        elif "while" in self.plan.operations:
            # A block waits for its slowest solve, so far draws share as few blocks as they can.
            points = path.reference.draw(
                self.rng, groups * (each + each % 2), antithetic=antithetic
            )
            order = np.argsort(path.reference.squared_distances(points).min(0))
            drawn = Population.from_host(self.devices, self.evaluate(points[order], path))
            return drawn.in_groups(np.argsort(order)[even_rows(len(points), groups, room)])
        else:
            if path not in self._drawables:
                source = path.reference.drawable(self.devices.bucket(len(path.reference.weights)))
                self._drawables[path] = self.devices.share(self.floats(source))
            states = self.devices.arrange(
                _reference_states,
                self.seeds_by_group(),
                self._drawables[path],
                used,
                heavy=used * self.density.size > HEAVY_NUMBERS,
                room=room,
                antithetic=antithetic,
            )
        found = self._in_slices(EVALUATE, self.context(path), states, each, path.likelihood)
        self.spend(each * groups)
        return self.devices.arrange(_with_states, together(states, found))

    def evaluate(self, states: Tree, path: Path = PRIOR_PATH) -> Particles:
        return cleaned(self.evaluate_raw(states, path), np)

    def evaluate_raw(self, states: Tree, path: Path = PRIOR_PATH) -> Particles:
        self.budget.require()
        states, context = self.as_states(states), self.context(path)
        # Only the search makes so many small calls that a second compilation pays.
        few = path.warp is None and length(states) < self.plan.room
        found = self._map_rows(
            lambda rows, each: self._in_slices(EVALUATE, context, rows, each, path.likelihood),
            states,
            self._room_for_few() if few else self.plan.room,
        )
        self.spend(found.length)
        return found._replace(state=states)

    def report(self, states: Tree) -> Tree:
        """States in the user's coordinates, even when the budget is spent."""
        room = min(self.plan.room, _REPORTED_AT_ONCE)
        return self._map_rows(
            lambda rows, _: self.devices.run(REPORT, self.plan, self.data, rows, Budget()),
            self.as_states(states),
            room,
        )

    def context(self, path: Path) -> Context:
        if path not in self._contexts:
            shape: Tree = None, None, None
            if self.density.continuous:
                basis, mixture = self.basis(path), path.reference
                components = (mixture.components, mixture.heights()) if mixture else ([], [])
                reference = self.packed(*components, basis, mixture.radial() if mixture else None)
                axes = self.floats((basis.factor, basis.whitener, path.warp, path.labelling))
                shape = reference, *self.devices.share(axes)
            flag = self.devices.share(np.array(path.likelihood))
            self._contexts[path] = Context(self.data, flag, *shape)
        return self._contexts[path]

    def packed(
        self, parts: list[Gaussian], heights: Tree, like: Gaussian, radial: np.ndarray | None = None
    ) -> PackedMixture:
        """A mixture on the devices, padded so that more components compile nothing."""
        mixture = self.floats(pack(parts, heights, like.factor, radial))
        rows = np.arange(capacity(len(like.mean), like.factor.ndim == 2)) % len(mixture.heights)
        components = self.devices.share((mixture.heights, mixture.means, mixture.whiteners), rows)
        return PackedMixture(*self.devices.share((mixture.used, mixture.radial)), *components)

    def blank(self, rows: int) -> Grouped[Particles]:
        """Particles full of zeros, for arguments that a call will not read."""
        if rows not in self._blanks:
            size, dtype = self.density.size, self.density.dtype
            gradients = np.zeros((3, size), dtype) if self.density.continuous else None
            one = take(Particles(self._blank_state(), np.zeros(3, dtype), gradients), np.newaxis)
            everyone = self.devices.scatter([one] * self.devices.groups)
            self._blanks[rows] = self.devices.arrange(_filled, everyone, 1, room=rows)
        return self._blanks[rows]

    def floats(self, tree: Tree) -> Tree:
        """In the run's precision."""
        dtype = self.density.dtype
        return jax.tree.map(
            lambda leaf: leaf.astype(dtype, copy=False) if leaf.dtype.kind == "f" else leaf, tree
        )

    def as_states(self, states: Tree) -> Tree:
        return self.floats(states) if self.density.continuous else states

    def run(self, program: Program, shared: Tree, grouped: Grouped[Tree]) -> Grouped[Tree]:
        return self.devices.run(self._version(program), self.plan, shared, grouped, self.budget)

    def map(self, program: Program, shared: Tree, parts: Sequence[Tree]) -> list[Tree]:
        """Runs a program on any number of groups from the host, and brings back the results."""
        devices, results = self.devices, []
        for start in range(0, len(parts), devices.groups):
            some = parts[start : start + devices.groups]
            results += devices.gather(self.run(program, shared, devices.scatter(some)))[: len(some)]
        return results

    def spend(self, evaluations: int) -> None:
        self.budget.evaluations += evaluations
        self.drafts_left -= evaluations

    def _version(self, program: Program) -> Program:
        """Chosen by counts, not by times, since versions round differently."""
        drafted = program.has_draft and self.drafts_left > 0
        return replace(program, seldom=True) if drafted else program

    def _room_for_few(self) -> int:
        """A whole room of huge states takes longer to clear than a few take to evaluate."""
        room = self.plan.room
        return min(2 * self.plan.together, room) if self.density.size > HUGE_SIZE else room

    def _blank_state(self) -> Tree:
        outputs = self.density.sample.outputs
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), outputs)

    def _shares(self, count: int) -> list[int]:
        """Each group's rows in each call. They are even, which keeps antithetic pairs whole."""
        each, room = 2 * -(-count // (2 * self.devices.groups)), self.plan.room
        return [min(room, each - done) for done in range(0, each, room)]

    def _whole_blocks(self, rows: int) -> int:
        step = max(self.plan.together, 2)
        return -(-rows // step) * step

    def _prior_states(self, each: int) -> Grouped[Tree]:
        used, room = self._whole_blocks(each), self.plan.room
        seeds = self.devices.arrange(_seeds, self.seeds_by_group(), used, room=room)
        return self._in_slices(SAMPLE, self.data, seeds, each)

    def _in_slices(
        self, program: Program, shared: Tree, rows: Grouped[Tree], each: int, kind: Hashable = None
    ) -> Grouped[Tree]:
        """Runs a program on the first `each` rows of every group, in calls that stay short."""
        total = None
        for span in self.budget.slices((program, kind), -(-each // self.plan.together)):
            new = self.run(program, (shared, np.array(span, np.int32)), rows)
            total = self.devices.arrange(add_slices, together(total, new)) if total else new
        assert total
        return total

    def _map_rows(
        self, apply: Callable[[Grouped[Tree], int], Grouped[Tree]], states: Tree, room: int
    ) -> Tree:
        """Applies a program of fixed size to any number of states, shared evenly by the groups."""
        devices, count = self.devices, length(states)

        def parts() -> Iterator[Tree]:
            for start in range(0, count, room * devices.groups):
                now = min(count - start, room * devices.groups)
                block = 1 if devices.lockstep else min(self.plan.together, room)
                busy = min(devices.groups, -(-now // block))
                each = -(-now // busy)
                rows = start + even_rows(now, busy, devices.bucket(each))
                grouped = devices.scatter([take(states, as_slice(part)) for part in rows])
                grouped = devices.arrange(_filled, grouped, self._whole_blocks(each), room=room)
                for group, found in enumerate(devices.gather(apply(grouped, each), each)[:busy]):
                    yield take(found, slice(max(now - group * each, 0)))

        return gathered(parts(), count)
