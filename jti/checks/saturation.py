"""Refusing a posterior that lies where floating point no longer tells its values apart.

Far along a coordinate, a transform's value stops changing: a sigmoid reaches 1, an exponential 0.
That does no harm if the log prior and the log likelihood go on as they did before that wall. So
each is extrapolated from short of the wall, and the mass that this gives is compared with the mass
that the model gives.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from scipy.special import ndtri

from jti.checks.thresholds import MAX_SATURATION_ERROR
from jti.support.errors import ModelError

# A value counts as saturated if it ignores a step of this many posterior standard deviations,
_STEP = 0.1
# or this share of the coordinate, if that is less.
_RELATIVE_STEP = 0.01
# The terms are extrapolated from these shares of the way to the wall, where rounding is slight.
_ANCHORS = np.array([0.7, 0.8, 0.9])
# A prior that is within this many nats of its extrapolation, this far out, has not met the wall.
_KINK, _PROBE = 0.05, 1.15
_GRID = 24
_BATCH = 128

Evaluate = Callable[[np.ndarray], tuple[Any, Any]]
Report = Callable[[np.ndarray], Any]


@dataclass(frozen=True)
class _Line:
    """The outward half of one coordinate's axis, through the draw that lies farthest along it."""

    origin: np.ndarray
    coordinate: int
    sign: float
    draws: np.ndarray  # the distance of every draw along it
    end: float
    step: float

    def at(self, distances: Any) -> np.ndarray:
        points = np.tile(self.origin, (np.size(distances), 1))
        points[:, self.coordinate] = self.sign * np.asarray(distances)
        return points


def check_saturation(states: np.ndarray, evaluate: Evaluate, report: Report) -> None:
    """Raises a `ModelError` if the posterior leans on a transform that has saturated.

    Args:
        states: Posterior draws in unconstrained coordinates, shaped (draws, size).
        evaluate: Gives the log prior and the log likelihood of each of a batch of states.
        report: Gives a batch of states in the user's coordinates, as a pytree.
    """
    states = states[np.isfinite(states).all(1)]
    if len(states) < 2:
        return
    # The first transform to saturate is the normal CDF, a little beyond this.
    near = float(-ndtri(1000 * np.finfo(states.dtype).eps))
    lines = list(_far_lines(states, near))
    if not lines or not _any_saturates(lines, near, report):
        return
    errors = {}
    for start in range(0, len(lines), _BATCH):
        batch = lines[start : start + _BATCH]
        ends = np.concatenate([line.at([line.end, line.end + line.step]) for line in batch])
        for line, saturated in zip(batch, _all_saturated(report, ends)):
            if saturated and (wall := _wall(line, near, report)):
                errors[line.coordinate, line.sign] = _error(line, wall, evaluate), line, wall
    if sum(error for error, *_ in errors.values()) > MAX_SATURATION_ERROR:
        _, line, wall = max(errors.values(), key=lambda found: found[0])
        raise ModelError(_message(line, wall, report))


def _far_lines(states: np.ndarray, near: float) -> Iterator[_Line]:
    spreads = states.std(0)
    for sign in (1.0, -1.0):
        ends = (sign * states).max(0) + spreads
        for coordinate in np.flatnonzero((ends > near) & (spreads > 0)).tolist():
            draws, end = sign * states[:, coordinate], ends[coordinate]
            step = min(_STEP * spreads[coordinate], _RELATIVE_STEP * end)
            yield _Line(states[draws.argmax()], coordinate, sign, draws, end, step)


def _values(report: Report, states: np.ndarray) -> np.ndarray:
    """Shaped (states, numbers). Discrete variables may be drawn afresh, so they are left out."""
    leaves = [np.reshape(leaf, (len(states), -1)) for leaf in jax.tree.leaves(report(states))]
    floats = [leaf for leaf in leaves if leaf.dtype.kind in "fc"]
    return np.concatenate([np.zeros((len(states), 0)), *floats], 1)


def _saturated(report: Report, pairs: np.ndarray) -> np.ndarray:
    """For each pair of neighbouring states, which numbers are the same in both."""
    values = _values(report, pairs)
    return (values[::2] == values[1::2]) | (np.isnan(values[::2]) & np.isnan(values[1::2]))


def _all_saturated(report: Report, pairs: np.ndarray) -> np.ndarray:
    return np.asarray(_saturated(report, pairs).all(1))


def _any_saturates(lines: list[_Line], near: float, report: Report) -> bool:
    """Follows all the lines at once, which clears an ordinary model in eight evaluations."""
    points = np.tile(lines[0].origin, (2, 4, 1))
    for line in lines:
        distances = [line.end, line.end + line.step, near / 2, near / 2 + line.step]
        points[int(line.sign > 0), :, line.coordinate] = line.sign * np.array(distances)
    same = _saturated(report, points.reshape(8, -1))
    return bool((same[::2] & ~same[1::2]).any())


def _wall(line: _Line, near: float, report: Report) -> float | None:
    """Where the values stop changing. None if that is too soon for rounding to be the cause."""
    low, high = near * _ANCHORS[0], line.end
    for _ in range(2):
        grid = np.geomspace(low, high, _GRID // 2)
        steps = np.minimum(line.step, _RELATIVE_STEP * grid)
        saturated = _all_saturated(report, line.at(np.ravel([grid, grid + steps], "F")))
        if saturated[0]:
            return None
        first = int(saturated.argmax()) if saturated.any() else len(grid) - 1
        low, high = grid[first - 1], grid[first]
    return float(high)


def _error(line: _Line, wall: float, evaluate: Evaluate) -> float:
    """The share of the posterior's mass that the wall adds or takes away."""
    anchors = wall * _ANCHORS
    # The draws may all lie in one narrow stretch, which a grid alone would miss.
    among = np.quantile(line.draws, [0.1, 0.5, 0.9, 1]).clip(anchors[-1])
    grid = np.union1d(np.geomspace(anchors[-1], line.end, _GRID), among)
    points = np.array([*anchors, *grid, _PROBE * wall])
    prior, likelihood = (np.asarray(term, float) for term in evaluate(line.at(points)))
    if not np.isfinite(prior[:3] + likelihood[:3]).all():
        return 0.0  # a constraint of the model's own lies in between
    # Tails are normal or exponential in these coordinates, and likelihoods flat or powers.
    expected = np.polyval(np.polyfit(_ANCHORS, prior[:3], 2), points / wall)
    if abs(expected[-1] - prior[-1]) < _KINK:
        expected = prior
    expected = expected + np.polyval(np.polyfit(_ANCHORS[1:], likelihood[1:3], 1), points / wall)
    expected, actual = (
        np.where(np.isfinite(total), total, -np.inf)[3:-1]
        for total in (expected, prior + likelihood)
    )
    top = max(actual.max(), expected.max())
    expected, actual = np.exp(expected - top), np.exp(actual - top)
    misplaced = np.trapezoid(np.abs(expected - actual) * (grid >= wall), grid)
    share = np.mean(line.draws >= anchors[-1])
    with np.errstate(divide="ignore", over="ignore"):
        return float(share * misplaced / np.trapezoid(actual, grid)) if share else 0.0


def _message(line: _Line, wall: float, report: Report) -> str:
    name, value = "a parameter", ""
    for path, leaf in jax.tree.leaves_with_path(report(line.at([wall * _ANCHORS[0], wall]))):
        changed = np.argwhere(np.atleast_1d(leaf[0] != leaf[1]))
        if leaf.dtype.kind == "f" and len(changed):
            place = changed[0].tolist() if leaf.ndim > 1 else []
            name = f"params{jax.tree_util.keystr(path)}{place or ''}"
            value = f" at {float(leaf[1][tuple(place)])!r}"
            break
    return (
        f"The posterior of {name} leans on the limit of floating point: its transform saturates"
        f"{value}, and the density beyond that cannot be computed. Give it a prior on a scale "
        "that reaches the data, or work with its logarithm or logit as the parameter."
    )
