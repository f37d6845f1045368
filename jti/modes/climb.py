"""A batch of L-BFGS climbs.

They are steered on the host, and need only the program that evaluates the model. Optax's L-BFGS
would be one more program to compile for every model, and SciPy's takes one start at a time.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from jti.runtime.particles import Particles
from jti.support.trees import over_rows
from jti.tempering.sampler import Sampler

MAX_STEPS = 60
MEMORY = 5
_SETTLED = 1e-3  # in nats, both of the last step's gain and of the next one's
_SHORTEST_STRIDE = 1e-9


def _newton_direction(slope: np.ndarray, moves: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """The two-loop recursion (Nocedal 1980). The newest pair is first, and unused ones are zero."""
    products = np.vecdot(moves, changes)[..., None]
    inverses = np.where(products != 0, 1 / products, 0)
    direction, amounts = slope.copy(), []
    for move, change, inverse in zip(moves, changes, inverses):
        amounts.append(inverse * np.vecdot(move, direction)[:, None])
        direction -= amounts[-1] * change
    squared = np.vecdot(changes[0], changes[0])[:, None]
    unit = np.minimum(1, 1 / np.linalg.norm(slope, axis=1, keepdims=True))
    direction *= np.where(squared > 0, products[0] / squared, unit)
    for move, change, inverse, amount in zip(
        *(part[::-1] for part in (moves, changes, inverses, amounts))
    ):
        direction += move * (amount - inverse * np.vecdot(change, direction)[:, None])
    return direction


def _newton_directions(
    slopes: np.ndarray, moves: np.ndarray, changes: np.ndarray, rows: np.ndarray, newest: np.ndarray
) -> np.ndarray:
    """For some `rows` of the rings of past steps."""

    def of_block(some: slice) -> np.ndarray:
        by_age = (newest[some] + np.arange(MEMORY)[:, None]) % MEMORY, rows[some]
        return _newton_direction(slopes[some], moves[by_age], changes[by_age])

    return over_rows(of_block, len(rows), MEMORY * slopes.shape[1])


def climb(
    evaluate: Callable[[np.ndarray, np.ndarray], Particles],
    starts: np.ndarray,
    weights: np.ndarray,
    scale: np.ndarray,
    steps: int = MAX_STEPS,
) -> np.ndarray:
    """Each climb's end, on its own weighting of the terms, with `scale` as the unit of length.

    `evaluate(states, climbers)` is told which climbers are still going. A line search would make
    them all wait for the slowest, so each tries one step at a time and shortens it after a failure.
    """
    count, scale = len(starts), np.broadcast_to(scale, starts.shape)
    position, height = starts / scale, np.full(count, -np.inf)
    direction, slope = np.zeros((2, *starts.shape))
    moves, changes = np.zeros((2, MEMORY, *starts.shape))
    newest = np.zeros(count, int)  # each climb's place in those rings
    stride, reach = np.ones((2, count))  # the share of `direction` to try, and the longest step
    going, remembers = np.ones(count, bool), np.zeros((count, 1), bool)
    for _ in range(steps):
        if len(rows := np.flatnonzero(going)) == 0:
            break
        with np.errstate(all="ignore"):
            move = stride[rows, None] * direction[rows]
            found, used = evaluate((position[rows] + move) * scale[rows], rows), weights[rows]
            new_height = np.where(used != 0, used * found.terms, 0).sum(1)
            better = new_height > height[rows]
            failed = rows[~better]
            going[failed] = (stride[failed] >= _SHORTEST_STRIDE) & (height[failed] > -np.inf)
            stride[failed] /= 4

            rows, move, used = rows[better], move[better], used[better, :, None]
            new_slope = (used * found.gradients[better]).sum(1, where=used != 0) * scale[rows]
            newest[rows] = (newest[rows] - 1) % MEMORY
            moves[newest[rows], rows] = np.where(remembers[rows], move, 0)
            changes[newest[rows], rows] = np.where(remembers[rows], slope[rows] - new_slope, 0)
            onward = _newton_directions(new_slope, moves, changes, rows, newest[rows])
            uphill = np.vecdot(onward, new_slope) > 0  # fails where the density is not log-concave
            moved = np.linalg.norm(move, axis=1)
            steepest = new_slope * (2 * moved / np.linalg.norm(new_slope, axis=1))[:, None]
            onward = np.where(uphill[:, None], onward, steepest)
            moves[:, rows[~uphill]] = changes[:, rows[~uphill]] = 0
            gain = np.maximum(new_height[better] - height[rows], np.vecdot(onward, new_slope))
            length = np.linalg.norm(onward, axis=1)
            reach[rows] = np.maximum(reach[rows], 2 * moved)
            stride[rows] = np.minimum(1, reach[rows] / length)
            going[rows], remembers[rows, 0] = (gain >= _SETTLED) & (length > 0), uphill
            position[rows] += move
            height[rows], slope[rows], direction[rows] = new_height[better], new_slope, onward
    return position * scale


def climb_from(
    sampler: Sampler,
    starts: np.ndarray,
    weights: np.ndarray,
    scale: np.ndarray,
    steps: int = MAX_STEPS,
) -> np.ndarray:
    return climb(lambda states, _: sampler.evaluate(states), starts, weights, scale, steps)
