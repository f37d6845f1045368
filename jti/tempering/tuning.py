"""Step sizes, trajectory lengths and metrics, learnt on the host between chunks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy.special import ndtri

from jti.references.gaussian import robust_scale, times
from jti.runtime.particles import Particles, finite_or_zero
from jti.tempering.kernels import TARGET_ACCEPTANCE, Metric
from jti.tempering.path import Path
from jti.tempering.sampler import Sampler

# A quarter of an oscillation takes a Gaussian draw to an independent one.
TRAJECTORY = math.pi / 2
# Chains near the posterior give the number and have few rungs, so they can afford more steps.
PATIENCE = 3
METRIC_DRAWS = 128  # enough for scales good to a tenth


def first_step_size(sampler: Sampler) -> float:
    if not sampler.density.continuous:
        return 1.0
    return min(0.8, 1.3 * sampler.density.size ** (-0.25 if sampler.plan.uses_gradients else -0.5))


def choose_num_steps(
    sampler: Sampler, step_size: float, effort: int = 1, *, patient: bool = False
) -> int:
    """The steps in a move. A batch shares one count, so that no chain waits for another."""
    size = sampler.density.size
    if not sampler.density.continuous:
        return effort
    if not sampler.plan.uses_gradients:
        return effort * min(4 + 2 * size, 128)
    most = (2 + 1.5 * size**0.25) * (PATIENCE if patient else 1)
    return effort * int(np.clip(round(TRAJECTORY / step_size), 2, most))


def adapt_step_size(
    sampler: Sampler,
    step_size: Any,
    acceptance: Any,
    *,
    longest: float = math.inf,
    caution: int = 0,
) -> Any:
    """Moves towards the target acceptance, whose shortfall from 1 each `caution` halves."""
    own = sampler.density.kernel
    target = own.target_acceptance if own else TARGET_ACCEPTANCE[sampler.plan.kernel]
    if target is None:
        return step_size
    # Acceptance is 2Φ(−cε²) for HMC and 2Φ(−cε) for a random walk (Beskos et al. 2013).
    ratio = ndtri((1 - (1 - target) / 2**caution) / 2) / ndtri(np.clip(acceptance, 1e-6, 0.99) / 2)
    if not sampler.plan.uses_gradients:
        return step_size * np.clip(ratio, 0.2, 2)
    return np.minimum(step_size * np.clip(np.sqrt(ratio), 0.2, 1.5), longest)


def fit_metric(
    sampler: Sampler, path: Path, beta: float, particles: Particles, previous: Metric | None
) -> Metric | None:
    """A rung's metric from draws near it, along the shared basis."""
    if not sampler.density.continuous:
        return None
    basis, rows = sampler.basis(path), slice(METRIC_DRAWS)
    position = times(basis.whitener, particles.state[rows].astype(float))
    gradients = finite_or_zero(particles.gradients[rows].astype(float, copy=False))
    score = times(basis.factor.T, path.weights(beta) @ gradients)
    slope = times(basis.factor.T, path.direction @ gradients)
    (centre, _, typical_slope), (spread, steepness, _) = (
        part.reshape(3, -1) for part in robust_scale(np.hstack([position, score, slope]))
    )
    # Exact for a Gaussian. The bounds hold it near one mode's width, and near a flat top's.
    with np.errstate(divide="ignore", invalid="ignore"):
        scale = np.minimum(np.sqrt(spread / steepness), np.minimum(2 / steepness, 1.5 * spread))
    scale = np.where(scale > 0, scale, previous.scale if previous else 1.0)
    if not sampler.plan.uses_gradients:
        return Metric(scale / 1.5, centre, 0 * scale, 0 * scale)
    offset = position - centre
    curvature = np.sign(offset) * (slope - typical_slope)
    curvature = curvature.mean(0) / np.maximum(np.abs(offset).mean(0), 1e-300)
    return Metric(scale, centre, typical_slope * scale**2, curvature * scale**2 / 2)
