"""Learning a `Bend` from draws, by maximum likelihood.

Given the directions that it reads, the layer is a linear regression. So only those directions are
optimised, which takes tens of steps where training every weight would take thousands.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, optimize

from jti.references.bend import Bend, feature_slopes, features

MAX_SIZE = 64  # the search for thin directions costs the sixth power of the size
_FEW = 8  # with no more coordinates, each is tried as the thin one, and a bend reads all the others
_MAX_READ = 32
_ROOM = 64  # inputs come in multiples of this, so that most refits share a compilation
_DRAWS_PER_TERM, _FEWEST_DRAWS = 8, 2048
# By the number of directions read. They follow a line or a surface to a thousandth. In more
# directions no number of them would, and the squares must do the work.
_HINGES, _FEWEST_HINGES = {1: 56, 2: 184, 3: 184, 4: 176}, 32
_SHARPNESS = 0.3, 4.0  # of the hinges, in inverse standard deviations
_MOST_STEPS = 30
_SCALE_PENALTY = 0.5  # keeps the noise in a log scale's law to about a twentieth


def draws_needed(size: int) -> int:
    return max(_DRAWS_PER_TERM * size * (size + 1) // 2, _FEWEST_DRAWS)


@dataclass(frozen=True)
class _Split:
    """Whitened draws, and a layer on them. Directions are columns."""

    white: np.ndarray
    thin: np.ndarray
    read: np.ndarray
    idle: np.ndarray
    weights: np.ndarray  # by input and direction read
    biases: np.ndarray

    @property
    def hinges(self) -> int:
        return _HINGES.get(self.read.shape[1], _FEWEST_HINGES)

    @cached_property
    def kept(self) -> np.ndarray:
        return np.hstack([self.read, self.idle])

    @cached_property
    def inputs(self) -> np.ndarray:
        return self.white @ self.read @ self.weights.T + self.biases

    @cached_property
    def regression(self) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients of the features, the kept directions and a constant; and residuals."""
        targets = self.white @ self.thin
        linear = np.column_stack([self.white @ self.kept, np.ones(len(targets))])
        design = np.hstack([features(self.inputs, self.hinges), linear])
        gram, cross, residuals = design.T @ design, design.T @ targets, targets
        for _ in range(3):  # a standard normal prior on coefficients keeps the ends of a curve tame
            penalty = np.mean(residuals**2) + 1e-13 * np.trace(gram)
            coefficients = np.linalg.solve(gram + penalty * np.eye(len(gram)), cross)
            residuals = targets - design @ coefficients
        return coefficients, residuals

    @cached_property
    def scatter(self) -> np.ndarray:
        residuals = self.regression[1]
        return residuals.T @ residuals / len(residuals) + 1e-24 * np.eye(residuals.shape[1])

    @property
    def entropy(self) -> float:
        """Of the flattened draws, less that of the draws themselves, if both were Gaussian."""
        parts = self.scatter, self.kept.T @ self.kept
        return float(sum(np.linalg.slogdet(part)[1] for part in parts) / 2)

    @property
    def entropy_slope(self) -> np.ndarray:
        """In the directions read. The coefficients are at their best, so they count as fixed."""
        (coefficients, residuals), count = self.regression, self.read.shape[1]
        pull = residuals @ np.linalg.inv(self.scatter) @ coefficients.T / len(residuals)
        curved, linear = np.split(pull, [len(self.biases)], 1)
        pull = (curved * feature_slopes(self.inputs, self.hinges)) @ self.weights + linear[
            :, :count
        ]
        return np.linalg.pinv(self.kept).T[:, :count] - self.white.T @ pull


def fit_bend(points: np.ndarray, draws: int, rng: np.random.Generator) -> Bend:
    """The first `points` are `draws`. The rest are guides, which show no width."""
    centre = points.mean(0)
    scale = points.std(0)
    values, axes = np.linalg.eigh(np.cov((points / scale).T))
    whitener = (axes / np.sqrt(np.maximum(values, 1e-14))).T / scale
    white = (points - centre) @ whitener.T
    splits = (_layer(white, *parts, rng) for parts in _directions(white, whitener))
    return _as_bend(_turned(min(splits, key=lambda split: split.entropy)), draws, centre, whitener)


def _directions(white: np.ndarray, whitener: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Choices of thin directions, and of others to read. A thin one is nearly a parabola."""
    count, size = white.shape
    first, second = np.triu_indices(size)
    products = white[:, first] * white[:, second] - (first == second)
    cross = products.T @ white
    slopes = np.linalg.solve(products.T @ products + 1e-6 * np.eye(len(first)), cross)
    unexplained, axes = np.linalg.eigh(np.eye(size) - cross.T @ slopes / count)
    unexplained = np.maximum(unexplained, 1e-12)
    for thin in 1 + np.argsort(unexplained[:-1] / unexplained[1:])[:2]:
        others = axes[:, thin:]
        if size > _FEW:
            forms = np.zeros((thin, size, size))
            forms[:, first, second] = (slopes @ axes[:, :thin]).T
            forms = others.T @ (forms + forms.mT) @ others
            effects, turn = np.linalg.eigh((forms @ forms).sum(0))
            matters = effects >= min(unexplained[thin - 1], effects[-1])
            others = (others @ turn)[:, matters][:, -_MAX_READ:]
        yield axes[:, :thin], others
    if size <= _FEW:
        for row in whitener.T / np.linalg.norm(whitener, axis=0)[:, None]:
            yield row[:, None], linalg.null_space(row[None])


def _layer(
    white: np.ndarray, thin: np.ndarray, read: np.ndarray, rng: np.random.Generator
) -> _Split:
    """With each hinge through a draw, and a square for each pair of the directions read."""
    count = read.shape[1]
    hinges = rng.standard_normal((_HINGES.get(count, _FEWEST_HINGES), count))
    hinges *= (np.geomspace(*_SHARPNESS, len(hinges)) / np.linalg.norm(hinges, axis=1))[:, None]
    through = np.vecdot(hinges, rng.choice(white, len(hinges)) @ read)
    pairs = np.eye(count)[np.array(np.triu_indices(count))].mean(0)
    idle = linalg.null_space(np.hstack([thin, read]).T)
    biases = np.append(-through, np.zeros(len(pairs)))
    return _Split(white, thin, read, idle, np.vstack([hinges, pairs]), biases)


def _turned(start: _Split) -> _Split:
    """Leans the directions read towards the others, which keeps the volume."""
    others = np.hstack([start.thin, start.idle])

    def leaning(by: np.ndarray) -> _Split:
        return replace(start, read=start.read + others @ by.reshape(others.shape[1], -1))

    def entropy_and_slope(by: np.ndarray) -> tuple[float, np.ndarray]:
        split = leaning(by)
        return split.entropy, (others.T @ split.entropy_slope).ravel()

    upright = np.zeros(others.shape[1] * start.read.shape[1])
    options = {"maxfun": _MOST_STEPS, "ftol": 1e-3}
    found = optimize.minimize(
        entropy_and_slope, upright, jac=True, method="L-BFGS-B", options=options
    )
    return leaning(found.x)


def _log_scale_law(hinges: np.ndarray, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Slopes and offsets, by Fisher scoring with outliers held back."""
    middle, spread = hinges.mean(0), hinges.std(0) + 1e-12
    design = np.hstack([(hinges - middle) / spread, np.ones((len(hinges), 1))])
    penalty = (
        _SCALE_PENALTY
        * residuals.shape[1]
        * len(middle)
        * np.append(np.ones_like(middle), 0)[:, None]
    )
    inverse = np.linalg.inv(2 * design.T @ design + np.diagflat(penalty))
    law = np.zeros((len(penalty), residuals.shape[1]))
    for _ in range(8):
        excess = np.minimum((residuals * np.exp(-design @ law)) ** 2 - 1, 10)
        law += inverse @ (design.T @ excess - penalty * law)
    slopes = law[:-1].T / spread
    return slopes, law[-1] - slopes @ middle


def _as_bend(split: _Split, draws: int, centre: np.ndarray, whitener: np.ndarray) -> Bend:
    """The coordinates are the directions read, the idle ones, and then the thin residuals."""
    (coefficients, residuals), (used, read) = split.regression, split.weights.shape
    size, kept = split.kept.shape
    values, axes = np.linalg.eigh(residuals[:draws].T @ residuals[:draws] / draws)
    standardise = axes / np.sqrt(np.maximum(values, 1e-24))
    curved, linear, constant = np.split(coefficients @ standardise, [used, -1])
    rows = np.hstack([split.kept, split.thin @ standardise - split.kept @ linear]).T @ whitener
    factor, spare = np.linalg.inv(rows), -used % _ROOM
    slopes, offsets = _log_scale_law(
        features(split.inputs[:draws, : split.hinges], split.hinges),
        residuals[:draws] @ standardise,
    )
    return Bend(
        np.pad(split.weights, ((0, spare), (0, size - read))),
        np.pad(split.biases, (0, spare)),
        np.pad(curved.T, ((kept, 0), (0, spare))),
        np.pad(slopes, ((kept, 0), (0, 0))),
        np.pad(offsets, (kept, 0)),
        centre + factor[:, kept:] @ constant[0],
        factor,
        rows,
        np.array(np.linalg.slogdet(factor)[1]),
    )
