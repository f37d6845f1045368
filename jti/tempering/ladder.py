"""Where the rungs go."""

from __future__ import annotations

from typing import Any

import numpy as np

MAX_RUNGS = 1024


def checked_betas(ladder: Any, name: str = "ladder") -> np.ndarray:
    betas = np.asarray(ladder, float)
    if betas.ndim != 1 or len(betas) < 2:
        raise ValueError(f"{name} must be a sequence of at least 2 values of β.")
    if not np.all(np.diff(betas) > 0):
        raise ValueError(f"{name} must be sorted in increasing order, without repeats.")
    if betas[0] != 0 or betas[-1] != 1:
        raise ValueError(f"{name} must run from 0 to 1, not from {betas[0]} to {betas[-1]}.")
    return betas


def effective_share(log_weights: np.ndarray) -> np.ndarray:
    """The effective sample size of importance weights, as a share of their number."""
    weights = np.exp(log_weights - log_weights.max(-1, keepdims=True))
    return weights.mean(-1) ** 2 / (weights**2).mean(-1)


def next_beta(beta: float, integrand: np.ndarray, share: float, final_share: float) -> float:
    """The furthest β at which draws from `beta` keep `share` of their worth.

    The last step, to 1, need keep only `final_share`.
    """
    values = integrand[np.isfinite(integrand)][:1024]
    values = values - values.max()
    if effective_share((1 - beta) * values) >= final_share:
        return 1.0
    low, high = -np.log(-values.min()) - 2, np.log(1 - beta)
    for _ in range(3):
        grid = np.linspace(low, high, 12)
        passing = np.count_nonzero(effective_share(np.exp(grid)[:, None] * values) >= share)
        low, high = grid[np.clip([passing - 1, passing], 0, 11)]
    return float(min(max(beta + np.exp(low), beta * (1 + 1e-9)), 1.0))


def spread_evenly(betas: np.ndarray, distances: np.ndarray, rungs: int) -> np.ndarray:
    """A ladder of `rungs` rungs at equal distances, given the distance across each interval."""
    along = np.append(0, np.cumsum(np.maximum(distances, 1e-3)))
    wanted = np.linspace(0, along[-1], rungs)
    geometric = np.exp(np.interp(wanted, along[1:], np.log(betas[1:])))
    spaced = np.where(wanted < along[1], betas[1] * wanted / along[1], geometric)
    spaced[-1] = 1.0
    return spaced
