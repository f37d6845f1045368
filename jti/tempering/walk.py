"""Warm-up: one population walks the path, and leaves a ladder with each rung's tuning.

Stepping by the weights' effective size finds the scale of β in one pass, be it 1e-24. None of
the walk's draws enters an estimate.
"""

from __future__ import annotations

from dataclasses import dataclass

import jax
import numpy as np

from jti.estimators.mixing import is_steady, normal_scores
from jti.runtime.memory import LARGE_SIZE
from jti.runtime.population import Population, even_rows
from jti.support.budgets import USUAL_CHAINS
from jti.support.errors import ModelError
from jti.support.trees import take
from jti.tempering import tuning
from jti.tempering.chunk import Settings
from jti.tempering.jumps import Jumps
from jti.tempering.kernels import Metric
from jti.tempering.ladder import MAX_RUNGS, next_beta
from jti.tempering.path import Path
from jti.tempering.sampler import Sampler
from jti.tempering.sweeps import as_chains, jump, side_by_side, sweep

STEP_SHARE = 0.35
# Exact draws are so cheap that a reference with this effective share needs no rung in between.
DIRECT_SHARE = 0.04
MAX_MOVES = 4
MAX_CATCH_UPS, CATCH_UP_SWEEPS = 24, 4
NEAR_THE_END = 0.98  # where they catch up, so that the last resampling can drop any that cannot
LONGEST_STEP = 0.9  # in a rung's own scales; a longer one would step over its shape


@dataclass
class Rungs:
    """Tuning and some draws for each rung above β = 0, with the metrics stacked."""

    betas: np.ndarray
    step_size: np.ndarray
    metric: Metric | None
    draws: list[Population]


def move_population(
    sampler: Sampler,
    path: Path,
    beta: float,
    population: Population,
    step_size: float,
    metric: Metric | None,
    sweeps: int = 1,
    *,
    patient: bool = False,
    effort: int = 1,
    caution: np.ndarray | None = None,
) -> tuple[Population, np.ndarray]:
    """Moves independent chains at one β; returns them and the mean acceptance of each group.

    With `caution`, a factor on each chain's step, it returns each chain's acceptance.
    """
    devices, width = sampler.devices, sampler.plan.width
    num_steps = tuning.choose_num_steps(
        sampler,
        step_size * (1 if caution is None else caution.max()),
        effort,
        patient=patient or bool(path.reference),
    )
    settings = Settings(np.array(beta), path.weights(beta), np.array(step_size), metric)
    moved, acceptance = [], []
    for start in range(0, population.length, sampler.population):
        count = min(population.length - start, sampler.population)
        members, each = start + even_rows(count, devices.groups, width), -(-count // devices.groups)
        last_slots = np.array([each - 1]) if caution is None else np.arange(each)
        chains, _, totals = sweep(
            sampler,
            side_by_side(sampler, path, settings, num_steps, last_slots),
            as_chains(sampler, population.in_groups(members), width),
            sweeps,
            caution=None if caution is None else caution[members],
        )
        ends = Population.of(devices, chains.select(lambda chains: chains.particles), each)
        moved.append(ends.take(slice(count)))
        acceptance.append(totals.acceptance.ravel()[:count] * len(last_slots) / (each * sweeps))
    return Population.joined(moved), np.concatenate(acceptance)


class Walker:
    """A population at one β after another, whose metric and step size follow it."""

    def __init__(self, sampler: Sampler, path: Path, population: Population) -> None:
        self.sampler, self.path, self.population = sampler, path, population
        self.step_size = tuning.first_step_size(sampler)
        self.beta, self.effort = 0.0, 1
        self.metric: Metric | None = None

    def resample(self, log_weights: np.ndarray) -> None:
        members = resample(self.sampler.rng, log_weights, self.sampler.population)
        self.population = self.population.take(members)

    def go_to(self, beta: float) -> None:
        self.beta = beta
        if self.sampler.density.continuous:
            some = self.population.take(slice(tuning.METRIC_DRAWS)).on_host()
            self.metric = tuning.fit_metric(self.sampler, self.path, beta, some, self.metric)

    def jump(self, jumps: Jumps, count: int) -> None:
        """For no more than the sampler's population."""
        sampler, beta, length = self.sampler, self.beta, self.population.length
        groups, width = sampler.devices.groups, sampler.plan.width
        settings = Settings(np.array(beta), self.path.weights(beta), np.zeros(()), self.metric)
        batch = side_by_side(sampler, self.path, settings, 1, np.zeros(0))
        chains = self.population.in_groups(even_rows(length, groups, width))
        ends = jump(sampler, batch, as_chains(sampler, chains, width), jumps, count)
        particles = ends.select(lambda chains: chains.particles)
        everyone = Population.of(sampler.devices, particles, -(-length // groups))
        self.population = everyone.take(slice(length))

    def move(self, sweeps: int = 1) -> None:
        sampler = self.sampler
        self.population, acceptance = move_population(
            sampler,
            self.path,
            self.beta,
            self.population,
            self.step_size,
            self.metric,
            sweeps,
            effort=self.effort,
        )
        adapted = tuning.adapt_step_size(
            sampler, self.step_size, acceptance.mean(), longest=LONGEST_STEP
        )
        self.step_size = float(adapted)


def retrace(sampler: Sampler, path: Path, rungs: Rungs, chains: Population) -> Population:
    """Takes chains up known rungs without resampling, so each ends in the basin it came upon."""
    for rung, (beta, step_size) in enumerate(zip(rungs.betas, rungs.step_size)):
        metric = take(rungs.metric, rung)
        chains, _ = move_population(sampler, path, beta, chains, step_size, metric, sweeps=3)
    return chains


def resample(rng: np.random.Generator, log_weights: np.ndarray, count: int) -> np.ndarray:
    """Systematic resampling, in random order."""
    cumulative = np.cumsum(np.exp(log_weights - log_weights.max(), dtype=float))
    marks = (np.arange(count) + rng.random()) / count * cumulative[-1]
    return rng.permutation(np.searchsorted(cumulative, marks))


def _still_remembers(before: np.ndarray, after: np.ndarray) -> bool:
    if np.ptp(before) == 0 or np.ptp(after) == 0:
        return False
    ranks = np.argsort(np.argsort([before, after]))
    return bool(np.min(np.corrcoef(ranks)) > 0.5)


def _catch_up(walker: Walker) -> None:
    """Moves a large model's chains until no coordinate drifts.

    A scale that thousands of others depend on can lag far behind while the likelihood mixes well.
    """

    def states() -> np.ndarray:
        return walker.population.take(slice(USUAL_CHAINS)).on_host(gradients=False).state

    for _ in range(MAX_CATCH_UPS):
        before = states()
        walker.go_to(walker.beta)
        walker.move(CATCH_UP_SWEEPS)
        if is_steady(normal_scores(np.stack([before, states()]))):
            break


def walk(sampler: Sampler, path: Path, exact: Population) -> Rungs:
    """Walks from exact draws at β = 0 to β = 1."""
    walker = Walker(sampler, path, exact)
    stages: list[tuple[float, float, Metric | None, Population]] = []
    large = sampler.plan.uses_gradients and sampler.density.size > LARGE_SIZE
    may_lag = large and path.reference is None
    while walker.beta < 1:
        if len(stages) >= 4 * MAX_RUNGS:
            raise ModelError(
                f"The ladder has reached only β = {walker.beta:.3g} after {len(stages)} steps. The "
                "likelihood is unbounded, or thousands of prior standard deviations from the prior."
            )
        integrand = path.integrand(walker.population.terms)
        final_share = DIRECT_SHARE if path.reference and walker.beta == 0 else STEP_SHARE
        beta = next_beta(walker.beta, integrand, STEP_SHARE, final_share)
        if pausing := may_lag and 0 < walker.beta < NEAR_THE_END <= beta:
            beta = NEAR_THE_END
        walker.resample((beta - walker.beta) * integrand)
        walker.go_to(beta)
        before = path.integrand(walker.population.terms)
        for _ in range(MAX_MOVES):
            walker.move()
            if not _still_remembers(before, path.integrand(walker.population.terms)):
                break
        if pausing:
            _catch_up(walker)
        # The longer the ladder, the fewer chains each rung will have.
        count = len(before) if beta == 1 else max(2 * len(before) // (len(stages) + 2), 4)
        kept = walker.population.take(slice(count)).compacted()
        stages.append((beta, walker.step_size, walker.metric, kept))
    betas, step_sizes, metrics, draws = zip(*stages)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *metrics)
    return Rungs(np.array(betas), np.array(step_sizes), stacked, list(draws))
