"""Reading `Layers` off the way in which a log density's Hessian changes with each scale."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jti.references.drivers import Sample
from jti.references.gaussian import Gaussian
from jti.references.layers import Layers

MAX_SCALES = 5
MAX_UPPER = 40  # a gradient costs about 0.1 ms with so many, and grows as their cube
_PLACES = 4  # their number is rounded up, so that a refit needs no new compilation
_WEAKEST_POWER = 0.02  # for each standard deviation of a driver that counts as a scale
_LEAST_PRECISION = 1e-6
_TRIED, _EXACT_NATS = 64, 0.03  # draws, and the usual error at them that only rounding explains

# At a point in whitened coordinates: the log density's negative Hessian, and its gradient.
Expansion = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class _Term(NamedTuple):
    power: np.ndarray
    precision: np.ndarray
    pull: np.ndarray


def fit_layers(sample: Sample, axes: Gaussian, drivers: list[int]) -> tuple[Layers | None, bool]:
    """In the coordinates of `axes`, and whether they are exact.

    There are none for a prior with one scale, where some basis does as well.
    """
    size = len(axes.mean)
    steps = axes.factor * ~np.isin(np.arange(size), drivers)
    points = axes.mean + np.vstack([np.zeros(size), np.diag(axes.factor)[drivers]])
    pulls = sample.gradients_at(points + steps * sample.rng.normal(size=size))[:, 0] * steps
    if np.sum(np.abs(pulls[1:] - pulls[0]).max(1) > _WEAKEST_POWER * np.abs(pulls[0]).mean()) < 2:
        return None, False

    def expand(white: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        state = axes.mean + axes.factor * white
        [slopes] = sample.gradients_at(state[None])
        return sample.hessians(state, np.diag(steps)).sum(0), slopes.sum(0) * steps

    if (layers := _read_off(expand, size, drivers, sample.gradients.dtype)) is None:
        return None, False
    # Along any line in their coordinates, the density should slope as a standard normal's does.
    white, scores = axes.whiten(sample.states[:_TRIED]), sample.gradients[:_TRIED].sum(1) * steps
    normal, lines = layers.inverse(white)[0], sample.rng.normal(size=white.shape) * (steps > 0)
    errors = np.vecdot(scores, layers.forward(normal + lines)[0] - white) + np.vecdot(normal, lines)
    return layers, bool(np.median(np.abs(errors)) < _EXACT_NATS)


def _read_off(expand: Expansion, size: int, drivers: list[int], dtype: np.dtype) -> Layers | None:
    """None if too many coordinates are coupled. `expand` gives zeros for the drivers."""
    epsilon = float(np.finfo(dtype).eps)
    noise = epsilon**0.35  # a little above the error of a difference of gradients
    hessian, slope = expand(np.zeros(size))
    upper = _upper_coordinates(hessian, noise)
    if not 0 < len(upper) <= MAX_UPPER:
        return None
    terms = [_term(expand, axis, hessian, slope) for axis in np.eye(size)[drivers]]
    terms += [_Term(0 * slope, 0 * hessian, 0 * slope)] * (MAX_SCALES - len(terms))
    if not all(np.isfinite(part).all() for term in terms for part in term):
        return None
    picks = np.zeros((size, -(-len(upper) // _PLACES) * _PLACES))
    picks[upper, range(len(upper))] = 1
    _, precisions, pulls = zip(*terms)
    # Drivers, and the places that nothing fills, get a precision of 1 from the constant term.
    held, spare = picks.any(1) | np.isin(range(size), drivers), np.diag(~picks.any(0))
    rest = _Term(0 * slope, hessian - sum(precisions), slope - sum(pulls))
    fields = zip(*(_split(term, picks, noise, epsilon) for term in [rest, *terms]))
    layers = Layers(picks, *map(np.array, fields))
    layers.diagonal[0] += np.where(held, 1, _LEAST_PRECISION)
    layers.upper_precision[0] += np.where(spare, 1, _LEAST_PRECISION * np.eye(len(spare)))
    return layers


def _upper_coordinates(hessian: np.ndarray, noise: float) -> np.ndarray:
    """Given which the others are independent. The least connected are made lower first."""
    scales = np.sqrt(np.abs(np.diag(hessian)))
    linked = np.abs(hessian) > noise * np.outer(scales, scales)
    lower = np.zeros(len(hessian), bool)
    for index in np.argsort(linked.sum(1), kind="stable"):
        lower[index] = not linked[index, lower].any()
    return np.flatnonzero(~lower)


def _term(expand: Expansion, axis: np.ndarray, hessian: np.ndarray, slope: np.ndarray) -> _Term:
    """A term that grows by some factor in one step changes that much more than in a step back."""
    (ahead, slope_ahead), (behind, _) = expand(axis), expand(-axis)
    up, down = ahead - hessian, behind - hessian
    growth = -np.vdot(up, down) / max(np.vdot(down, down), 1e-300)
    if not (growth > 0 and abs(np.log(growth)) > _WEAKEST_POWER):
        return _Term(0 * axis, 0 * up, 0 * slope)
    return _Term(np.log(growth) * axis, up / (growth - 1), (slope_ahead - slope) / (growth - 1))


def _split(term: _Term, picks: np.ndarray, noise: float, epsilon: float) -> tuple[np.ndarray, ...]:
    """Its fields in `Layers`. In a neck rounding would be multiplied without bound, so the
    precision is made exactly semidefinite, and the pull is kept within its range.
    """
    floor, diagonal = noise * np.abs(term.precision).max(), np.diag(term.precision)
    real = (diagonal > floor) & ~picks.any(1)
    coupling, pull = picks.T @ term.precision * real, term.pull * real
    slopes = coupling / np.where(real, diagonal, 1)
    values, vectors = np.linalg.eigh(picks.T @ term.precision @ picks - slopes @ coupling.T)
    values, vectors = values[values > floor], vectors[:, values > floor]
    upper = vectors * values @ vectors.T + slopes @ coupling.T
    # So that the factor exists, however far one term outweighs the others.
    upper += 100 * epsilon * np.trace(upper) * np.diag(picks.any(0))
    upper_pull = vectors @ (vectors.T @ (term.pull @ picks - slopes @ pull)) + slopes @ pull
    return term.power, diagonal * real, pull, coupling, upper, upper_pull
