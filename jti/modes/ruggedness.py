"""Which coordinates have many peaks along them, and how many."""

from __future__ import annotations

import numpy as np

from jti.modes.atlas import Atlas
from jti.tempering.sampler import Sampler

SCAN_POINTS = 48
# Points scattered over many peaks show a third as many. A mixture's mean shows one a cluster.
RUGGED_PEAKS = 8
PROMINENCE = 0.1  # in nats, above an adaptive solver's noise
MAX_CELLS = 100_000
_SCANNED_OPTIMA, _MEASURED_OPTIMA = 3, 32


def cells(sampler: Sampler, atlas: Atlas, prior_states: np.ndarray) -> np.ndarray:
    """By coordinate, how many of the narrower peaks would fit in the prior, or 0 if smooth."""
    size = len(atlas.scale)
    lesser = [state for _, state in sorted(atlas.optima.items(), reverse=True)]
    optima = np.array([atlas.heaviest.shape.mean, *lesser])
    values = np.sort(prior_states[:SCAN_POINTS], 0)[:, :, None]
    lines = np.where(np.eye(size, dtype=bool), values, optima[:_SCANNED_OPTIMA, None, None])
    heights = sampler.evaluate(lines.reshape(-1, size)).log_likelihood.reshape(lines.shape[:-1])
    peaks = heights[:, 1:-1] > np.maximum(heights[:, :-2], heights[:, 2:]) + PROMINENCE
    rugged = np.flatnonzero(peaks.sum(1).max(0) >= RUGGED_PEAKS)
    found = np.zeros(size)
    if len(rugged):
        step = np.finfo(sampler.density.dtype).eps ** 0.5
        moves = np.vstack([np.zeros(size), np.diag(step * atlas.scale)[rugged]])
        probes = optima[:_MEASURED_OPTIMA, None] + moves
        gradients = sampler.evaluate(probes.reshape(-1, size)).posterior_gradient
        slopes = np.nan_to_num(gradients * atlas.scale).reshape(probes.shape)[..., rugged]
        curvature = np.abs(np.diagonal(slopes[:, 1:], 0, 1, 2) - slopes[:, 0]) / step
        found[rugged] = np.clip(np.quantile(curvature, 0.9, 0) ** 0.5, RUGGED_PEAKS, MAX_CELLS)
    return found
