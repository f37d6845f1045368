"""Trying warps beyond the draws.

Draws favour the warp that suits their bulk, and say nothing of a neck that they have not entered.
A misfit in the bulk only costs time. One in a neck loses its mass, with no sign in the error.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from jti.references.gaussian import Gaussian
from jti.references.warp import Warp

LogDensity = Callable[[np.ndarray], np.ndarray]

PROBES = 16
_MOST_DRIVERS = 8
_PUSHES = (-4.0, 4.0)  # in the draws' spread; an exponential tail has a hundredth beyond
_SHALLOW_FALL = 5.0  # in nats; a tail that falls further matters so much the less
_REACHED, _LOST = 2.0, 10.0  # nats below the best warp, at which chains still find a tail, or not
_PRICE = 3.0  # of a lost tail, in nats of fit; more than warps differ by in the bulk


def losses(
    warps: list[Warp],
    states: np.ndarray,
    axes: Gaussian,
    drivers: list[int],
    log_density_at: LogDensity,
) -> np.ndarray:
    """For each warp, a price for the tails of the drivers that another follows better."""
    if not drivers or len(warps) == 1:
        return np.zeros(len(warps))
    moved = np.repeat(drivers[:_MOST_DRIVERS], len(_PUSHES))
    places = axes.mean[moved] + np.resize(_PUSHES, len(moved)) * axes.factor[moved]
    picked = (np.arange(len(axes.mean)) == np.append(-1, moved)[:, None])[:, None]
    pushed = np.where(picked, np.append(0, places)[:, None, None], states)

    def falls(warp: Warp) -> np.ndarray:
        """Of the density in its coordinates, as one driver moves and the rest stay put."""
        normal = warp.inverse(pushed.reshape(-1, len(axes.mean)))[0].reshape(pushed.shape)
        probes = np.where(picked, normal, normal[0]).reshape(-1, len(axes.mean))
        with np.errstate(all="ignore"):
            points, log_jacobian = warp.forward(probes)
            heights = (log_density_at(points) + log_jacobian).reshape(len(pushed), -1)
            return np.median(np.nan_to_num(heights[0] - heights[1:], nan=1e30).clip(None, 1e30), 1)

    found = np.array([falls(warp) for warp in warps])
    least = found.min(0)
    weights = np.exp(np.minimum(_SHALLOW_FALL - least, 0))
    return _PRICE * np.interp(found - least, [_REACHED, _LOST], [0, 1]) @ weights
