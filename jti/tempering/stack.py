"""Models that differ only in their arrays, with each of the engine's steps vmapped over them."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jti.model.density import Data
from jti.model.kernel import Tuning
from jti.runtime.devices import Program
from jti.runtime.particles import Context, Particles, Plan, evaluate_raw, key_from
from jti.support.trees import Tree, concatenate, take
from jti.tempering import kernels
from jti.tempering.sampler import Sampler

_STEP_SIZES = 0.3, 0.9  # three such steps are about a quarter of a Gaussian's oscillation
ROWS = 16  # the states that share one copy of a model's arrays


def over_models(body: Callable[[Plan, Data, Tree, Tree], Tree]) -> Program:
    """`body(plan, data, common, own)` for each model, with its own arrays in `data`."""

    def function(plan: Plan, shared: Tree, group: Tree) -> Tree:
        captured, common = shared
        return jax.vmap(lambda leaves, own: body(plan, Data(leaves, captured), common, own))(*group)

    return Program(function)


def _sample(plan: Plan, data: Data, _: None, seeds: jax.Array) -> jax.Array:
    return jax.vmap(lambda seed: plan.density.sample(data, key_from(seed)))(seeds)


def _evaluate(plan: Plan, data: Data, _: None, states: jax.Array) -> Particles:
    context = Context(data, jnp.array(True), None, None, None)
    return plan.over_chains(lambda state: evaluate_raw(plan, context, state), states)


def _report(plan: Plan, data: Data, _: None, states: jax.Array) -> Tree:
    return plan.over_chains(lambda state: plan.density.report(data, state), states)


def _move(plan: Plan, data: Data, num_steps: jax.Array, own: Tree) -> Particles:
    basis, weights, scale, chains = own
    context = Context(data, jnp.array(True), None, basis, basis)
    metric = kernels.Metric(scale, *[0 * scale] * 3)

    def move(kick: kernels.Kick, particle: Particles, step_size: jax.Array) -> Particles:
        tuning = Tuning(step_size, num_steps, metric)
        return kernels.step(plan, context, kick, particle, weights, tuning)[0]

    return plan.over_chains(move, *chains)


_SAMPLE, _REPORT = over_models(_sample), over_models(_report)
_EVALUATE, _MOVE = over_models(_evaluate), over_models(_move)


class Stack:
    """Its methods take `models`, as indices, and arrays whose first axis runs over those."""

    def __init__(self, sampler: Sampler, leaves: list[list[np.ndarray]]) -> None:
        self.sampler, self.leaves = sampler, leaves
        self.evaluations = np.zeros(len(leaves), int)

    def data(self, model: int) -> Data:
        return self.sampler.data._replace(leaves=self.leaves[model])

    def draw_prior_states(self, models: np.ndarray, count: int) -> np.ndarray:
        seeds = self.sampler.seeds(len(models) * count).reshape(len(models), count, 2)
        return self._by_rows(_SAMPLE, models, seeds)

    def evaluate_raw(self, models: np.ndarray, states: np.ndarray) -> Particles:
        self.evaluations[models] += states.shape[1]
        return self._by_rows(_EVALUATE, models, states)

    def report(self, models: np.ndarray, states: np.ndarray) -> Tree:
        return self._by_rows(_REPORT, models, states)

    def move(
        self,
        models: np.ndarray,
        chains: Particles,
        betas: np.ndarray,
        basis: np.ndarray,
        scale: np.ndarray,
        num_steps: int,
    ) -> Particles:
        """One move of HMC for `ROWS` chains of each model, on its own rung of the prior leg."""
        rng, shape = self.sampler.rng, chains.state.shape
        kicks = kernels.Kick(rng.standard_normal(shape), rng.random(shape[:2]))
        step_size = rng.uniform(*_STEP_SIZES, shape[:2]) * shape[2] ** -0.125
        weights = np.column_stack([betas**0, betas, 0 * betas])
        self.evaluations[models] += ROWS * num_steps
        own = basis, weights, scale, (kicks, chains, step_size)
        return self.map(_MOVE, models, np.array(num_steps, np.int32), own, ROWS)

    def map(self, program: Program, models: np.ndarray, common: Tree, own: Tree, rows: int) -> Tree:
        """Calls have a fixed height, so the number of models compiles nothing."""
        sampler, plan = self.sampler, self.sampler.plan
        height = max(min(plan.block, ROWS * plan.width) // rows, 1)
        own, groups = sampler.floats(own), []
        for start in range(0, len(models), height):
            chosen = np.minimum(start + np.arange(height), len(models) - 1)
            distinct, repeats = np.unique(models[chosen], return_inverse=True)
            leaves = [np.stack(each)[repeats] for each in zip(*(self.leaves[i] for i in distinct))]
            groups.append((leaves, take(own, chosen)))
        found = sampler.map(program, (sampler.data.captured, common), groups)
        return take(concatenate(found), slice(len(models)))

    def _by_rows(self, program: Program, models: np.ndarray, inputs: np.ndarray) -> Tree:
        count = inputs.shape[1]
        blocks = -(-count // ROWS)
        padded = inputs[:, np.arange(blocks * ROWS) % count].reshape(-1, ROWS, inputs.shape[2])
        found = self.map(program, np.repeat(models, blocks), None, padded, ROWS)
        return jax.tree.map(
            lambda leaf: leaf.reshape(len(models), blocks * ROWS, *leaf.shape[2:])[:, :count], found
        )
