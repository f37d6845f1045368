"""Choosing moves by trying them, and measuring how far the slowest coordinates get."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from jti.references.gaussian import Gaussian, robust_scale
from jti.tempering.jumps import KINDS, Jumps
from jti.tempering.walk import Walker

# Squared distance grows with the square of a free flight's length, and in proportion to a random
# walk's. A longer move is taken only if it is well on the way to the former.
_POWER = 1.3
_GIVE_UP = 0.75  # of the best worth so far, which allows for noise
_FURTHEST = 3.0  # in the chains' spread; a longer way counts for no more
_TRIED_JUMPS = 32
_WORTHWHILE = 2.5  # jumps double a sweep's cost, so they must more than double its effect
_LEAST_SHARE = 0.05


def _travel(walker: Walker, move: Callable[[], None], axes: Gaussian | None = None) -> np.ndarray:
    """The mean squared distance that `move` takes the chains along each axis, in their spread."""

    def positions() -> np.ndarray:
        states = walker.population.on_host(gradients=False).state
        return axes.whiten(states) if axes else states

    before = positions()
    move()
    distances = np.abs(positions() - before) / (robust_scale(before)[1] + 1e-300)
    return np.mean(np.minimum(distances, _FURTHEST) ** 2, 0) + 1e-30


def _pace(travel: np.ndarray) -> float:
    """The harmonic mean, which the slowest axes set."""
    return float(1 / np.mean(1 / travel))


def best_effort(walker: Walker, most: int) -> int:
    """The factor on HMC's usual number of steps that is worth most for its cost.

    The usual number suits a rung's narrowest shape. Along a thin sheet that curves, such moves
    make a random walk, and one of ten times the length goes as far as a hundred of them.
    """
    basis, worth = walker.sampler.basis(walker.path), dict[int, float]()
    for effort in (2**doublings for doublings in range(most.bit_length())):
        walker.effort = effort
        worth[effort] = _pace(_travel(walker, walker.move, basis)) / effort**_POWER
        if worth[effort] < _GIVE_UP * max(worth.values()):
            break
    return max(worth, key=worth.__getitem__)


def best_jumps(walker: Walker, pool: np.ndarray, num_steps: int) -> Jumps | None:
    """Jumps that favour the coordinates HMC is slow in, and the kinds that are accepted there."""
    flown = _travel(walker, walker.move)
    slowness = 1 / np.maximum(flown, 1e-3)
    odds, kinds = slowness / slowness.sum(), np.eye(KINDS)
    trials = (partial(walker.jump, Jumps(pool, odds, kind), _TRIED_JUMPS) for kind in kinds)
    jumped = np.array([_travel(walker, trial) for trial in trials]) * num_steps / _TRIED_JUMPS
    gains = np.array([_pace(flown + travel) / _pace(flown) - 1 for travel in jumped]) + 1e-9
    shares = np.maximum(gains / gains.sum(), _LEAST_SHARE)
    shares /= shares.sum()
    worthwhile = _pace(flown + shares @ jumped) > _WORTHWHILE * _pace(flown)
    return Jumps(pool, odds, shares) if worthwhile else None
