"""A scan for the lesser peaks of a rugged surface, which annealed chains pass over."""

from __future__ import annotations

import math

import numpy as np

from jti.modes.atlas import Mode
from jti.tempering.sampler import Sampler

_POINTS_PER_CELL = 10  # for each coordinate that is redrawn beside the rugged one
_MOST_PARTNERS, _MOST_POINTS = 4, 2**20
_MOST_UNREST = 10.0  # so that a second period does not crowd out the phases
_BLOCK = 24  # neighbouring points, of which a few have a phase that fits
_PROMINENCE = 3.0  # in nats, above the scatter of a wide peak's blocks


def unrest(peaks: list[Mode]) -> np.ndarray:
    """By coordinate, about how many of its own widths it differs by from peak to peak."""
    spread = np.std([mode.shape.mean for mode in peaks], 0)
    return np.clip(spread / np.median([mode.shape.scales for mode in peaks], 0), 1, _MOST_UNREST)


def scan_for_peaks(
    sampler: Sampler,
    top: np.ndarray,
    coordinate: int,
    cells: float,
    prior_states: np.ndarray,
    odds: np.ndarray,
) -> np.ndarray:
    """Peaks, highest first, as one coordinate of `top` is swept finely across its prior.

    Another peak has another phase, so each point also redraws one other coordinate, by its `odds`.
    """
    from scipy.signal import find_peaks  # which is slow to import

    partners = int(np.clip(len(top) - 1, 1, _MOST_PARTNERS))
    count = _BLOCK * math.ceil(min(_POINTS_PER_CELL * cells * partners, _MOST_POINTS) / _BLOCK)
    rows, points = np.arange(count), np.tile(top, (count, 1))
    odds = odds * (np.arange(len(top)) != coordinate) if len(top) > 1 else odds
    others = sampler.rng.choice(len(top), count, p=odds / odds.sum())
    points[rows, others] = prior_states[sampler.rng.integers(len(prior_states), size=count), others]
    ladder = np.sort(prior_states[:, coordinate])
    points[:, coordinate] = np.interp(rows, np.linspace(0, count, len(ladder)), ladder)
    heights = sampler.evaluate(points).log_posterior
    best = rows[::_BLOCK] + heights.reshape(-1, _BLOCK).argmax(1)
    peaks = best[find_peaks(np.nan_to_num(heights[best]), prominence=_PROMINENCE)[0]]
    return points[peaks[np.argsort(-heights[peaks])]]
