"""Warm-up: one population walks the path, and leaves a ladder with each rung's tuning.

Stepping by the weights' effective size finds the scale of β in one pass, be it 1e-24. None of
the walk's draws enters an estimate.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jti.runtime.particles import Particles
from jti.support.errors import ModelError
from jti.support.trees import concatenate
from jti.tempering import tuning
from jti.tempering.chunk import Chains, Slots
from jti.tempering.kernels import Metric
from jti.tempering.ladder import MAX_RUNGS, next_beta
from jti.tempering.path import Path
from jti.tempering.sampler import Sampler

STEP_SHARE = 0.35
# Exact draws are so cheap that a reference with this effective share needs no rung in between.
DIRECT_SHARE = 0.04
MAX_MOVES = 4


@dataclass
class Rungs:
    """Tuning and some draws for each rung above β = 0, with the metrics stacked."""

    betas: np.ndarray
    step_size: np.ndarray
    metric: Metric | None
    draws: list[Particles]


def move_population(
    sampler: Sampler,
    path: Path,
    beta: float,
    particles: Particles,
    step_size: float | np.ndarray,
    metric: Metric | None,
    sweeps: int = 1,
    *,
    patient: bool = False,
) -> tuple[Particles, np.ndarray]:
    """Moves independent chains at one β; returns them and each one's mean acceptance."""
    width = sampler.plan.width
    own, nobody = np.arange(width, dtype=np.int32), np.zeros(width, bool)
    betas, weights, metrics = jax.tree.map(
        lambda leaf: np.repeat(np.asarray(leaf)[None], width, 0), (beta, path.weights(beta), metric)
    )
    slots = [
        Slots(betas, weights, steps, metrics, own, np.stack([own, own], 1), nobody)
        for steps in np.broadcast_to(step_size, particles.length).reshape(-1, width)
    ]
    starts = range(0, particles.length, width)
    chains = [Chains(particles.take(slice(start, start + width)), nobody) for start in starts]
    num_steps = tuning.choose_num_steps(
        sampler, float(np.max(step_size)), patient=patient or bool(path.reference)
    )
    chains, records = sampler.advance(path, chains, slots, sweeps, num_steps)
    acceptance = np.concatenate([record.info.acceptance[:sweeps].mean(0) for record in records])
    return concatenate([chain.particles for chain in chains]), acceptance


def retrace(sampler: Sampler, path: Path, rungs: Rungs, particles: Particles) -> Particles:
    """Takes chains up known rungs without resampling, so each ends in the basin it came upon."""
    for rung, (beta, step_size) in enumerate(zip(rungs.betas, rungs.step_size)):
        metric = jax.tree.map(lambda leaf, rung=rung: leaf[rung], rungs.metric)
        particles, _ = move_population(sampler, path, beta, particles, step_size, metric, sweeps=3)
    return particles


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


def walk(sampler: Sampler, path: Path, particles: Particles) -> Rungs:
    """Walks from exact draws at β = 0 to β = 1."""
    beta, step_size, metric = 0.0, tuning.first_step_size(sampler), None
    stages: list[tuple[Any, ...]] = []
    while beta < 1:
        if len(stages) >= 4 * MAX_RUNGS:
            raise ModelError(
                f"The ladder has reached only β = {beta:.3g} after {len(stages)} steps. The "
                "likelihood is unbounded, or thousands of prior standard deviations from the prior."
            )
        integrand = path.integrand(particles.terms)
        final_share = DIRECT_SHARE if path.reference and beta == 0 else STEP_SHARE
        previous, beta = beta, next_beta(beta, integrand, STEP_SHARE, final_share)
        particles = particles.take(
            resample(sampler.rng, (beta - previous) * integrand, sampler.population)
        )
        metric = tuning.fit_metric(sampler, path, beta, particles, metric)
        before = path.integrand(particles.terms)
        for _ in range(MAX_MOVES):
            particles, acceptance = move_population(
                sampler, path, beta, particles, step_size, metric
            )
            step_size = float(
                tuning.adapt_step_size(sampler, step_size, acceptance.mean(), longest=0.9)
            )
            if not _still_remembers(before, path.integrand(particles.terms)):
                break
        # The longer the ladder, the fewer chains each rung will have.
        kept = len(before) if beta == 1 else max(2 * len(before) // (len(stages) + 2), 4)
        stages.append((beta, step_size, metric, particles.take(np.arange(kept))))
    betas, step_sizes, metrics, draws = zip(*stages)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *metrics)
    return Rungs(np.array(betas), np.array(step_sizes), stacked, list(draws))
