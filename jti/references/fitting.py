"""Fitting a reference to draws from its target and their scores."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from jti.estimators.ratios import log_mean_exp
from jti.references.gaussian import Gaussian, robust_scale, times
from jti.references.mixture import Mixture, capacity

# Spread evenly over the components, so that a mode whose mass was underrated is still visited.
DEFENSIVE_SHARE = 0.1
_STEEPEST = 1e30  # a score from deep in a neck would overflow when squared


def mixture_of(components: list[Gaussian], masses: np.ndarray) -> Mixture:
    """A mixture of as many of the heaviest components as fit."""
    size = len(components[0].mean)
    kept = np.argsort(-masses, kind="stable")[: capacity(size, components[0].factor.ndim == 2)]
    shares = masses[kept] / masses[kept].sum()
    weights = (1 - DEFENSIVE_SHARE) * shares + DEFENSIVE_SHARE / len(kept)
    return Mixture([components[index] for index in kept], weights, dof=8.0 * size + 20)


def cloud(points: np.ndarray, basis: Gaussian) -> Gaussian:
    """A first Gaussian for a few points: their median, and their scale along each basis vector."""
    centre, scale = robust_scale(basis.whiten(points))
    scale = np.where(scale > 0, scale, 1.0)
    return Gaussian(basis.mean + times(basis.factor, centre), basis.factor * scale)


def refit(
    mixture: Mixture, points: np.ndarray, log_target: np.ndarray, scores: np.ndarray, *, grow: bool
) -> Mixture:
    """Expectation-maximisation from `mixture`, after splitting its components if `grow`."""
    if grow:
        mixture = _split(mixture, points)
    for _ in range(8 if grow else 2 if len(mixture.components) > 1 else 1):
        shares = _responsibilities(mixture, points)
        components = list(mixture.components)
        # A component's own target is its share of the whole, whose score has these extra terms.
        excess = scores.copy()
        members = [np.flatnonzero(share > 1e-3) for share in shares]
        whites = [part.whiten(points[rows]) for part, rows in zip(components, members)]
        for part, share, rows, white in zip(components, shares, members, whites):
            excess[rows] += share[rows, None] * times(part.whitener.T, white)
        for index, (share, rows, white) in enumerate(zip(shares, members, whites)):
            if share.sum() >= 16:
                part = components[index]
                score = times(part.factor.T, excess[rows]) - white
                components[index] = _update(part, white, score, share[rows], rows % 2 == 0)
        mixture = mixture_of(components, shares.sum(1))
    return _with_best_tails(mixture, points, log_target)


def _responsibilities(mixture: Mixture, points: np.ndarray) -> np.ndarray:
    logits = mixture.heights()[:, None] - mixture.squared_distances(points) / 2
    shares = np.exp(logits - logits.max(0))
    return shares / shares.sum(0)


def _update(
    part: Gaussian, white: np.ndarray, score: np.ndarray, share: np.ndarray, even: np.ndarray
) -> Gaussian:
    """Matches moments in whitened coordinates, with the score as a control variate.

    For a Gaussian target the control removes all noise, so far fewer draws than dimensions
    squared will do. The change is shrunk by how well two halves of the draws agree on it.
    """
    size, dense = white.shape[1], part.factor.ndim == 2
    score = np.clip(np.nan_to_num(score), -_STEEPEST, _STEEPEST)
    distance = np.einsum("ij,ij->i", white, white)
    limit = 4 * np.median(distance) + 20  # a heavy tail has no covariance to match
    share = share * limit / np.maximum(distance, limit)
    count, share = share.sum(), share / share.sum()
    centred = white - share @ white
    gain = 0.0
    if count < 100 * size:
        weighted = share[:, None] * (score - share @ score)
        gain = max(-np.vdot(weighted, centred) / max(np.vdot(weighted, score), 1e-300), 0.0)
    shift = share @ (white + gain * score)
    residual = centred + gain * (score - share @ score)

    def change(rows: np.ndarray) -> np.ndarray:
        left = centred[rows] * (share[rows] / max(share[rows].sum(), 1e-300))[:, None]
        if not dense:
            return (left * residual[rows]).sum(0) + gain - 1
        moment = left.T @ residual[rows]
        return (moment + moment.T) / 2 + (gain - 1) * np.eye(size)

    first, second = change(even), change(~even)
    both = (first + second) / 2
    both *= np.clip(np.vdot(first, second) / max(np.vdot(both, both), 1e-300), 0, 1)
    mean = part.mean + times(part.factor, shift)
    if not dense:
        return Gaussian(mean, part.factor * np.sqrt(np.maximum(1 + both, 0.05)))
    values, vectors = np.linalg.eigh(both)
    return Gaussian(mean, part.factor @ (vectors * np.sqrt(np.maximum(1 + values, 0.05))))


def _split(mixture: Mixture, points: np.ndarray) -> Mixture:
    """Halves each component that has draws to spare, along the direction of its skew."""
    components, masses = [], []
    room = capacity(mixture.size, mixture.components[0].factor.ndim == 2) - len(mixture.weights)
    for part, share in zip(mixture.components, _responsibilities(mixture, points)):
        halves = [part]
        if room > 0 and part.factor.ndim == 2 and share.sum() > mixture.size * (mixture.size + 20):
            white = part.whiten(points)
            white -= np.average(white, 0, share)
            skew = (share * np.einsum("ij,ij->i", white, white)) @ white
            skew /= max(float(np.linalg.norm(skew)), 1e-300)
            along = part.factor @ skew
            factor = part.factor - 0.3 * np.outer(along, skew)
            halves = [Gaussian(part.mean + sign * along, factor) for sign in (-0.7, 0.7)]
            room -= 1
        components += halves
        masses += [share.sum() / len(halves)] * len(halves)
    return mixture_of(components, np.array(masses))


def _with_best_tails(mixture: Mixture, points: np.ndarray, log_target: np.ndarray) -> Mixture:
    """The degrees of freedom and spread with the least Rényi divergence of order 3/2."""
    stride = -(-len(points) // 1024)
    distances, log_target = mixture.squared_distances(points[::stride]), log_target[::stride]
    stretch = 1 + 0.2 / math.sqrt(mixture.size)
    candidates = [
        replace(mixture, dof=dof, spread=math.sqrt(1 - 1.5 / dof) * stretch**power)
        for dof in (3.0, 7.0, 10.0 + mixture.size, 20.0 + 8 * mixture.size)
        for power in (-1, 0, 1)
    ]
    return min(
        candidates,
        key=lambda option: float(log_mean_exp((log_target - option.log_density(distances)) / 2)),
    )


def balanced_gaussian(points: np.ndarray, scores: np.ndarray, *, dense: bool) -> Gaussian:
    """The Gaussian of least Fisher divergence: between the draws' spread and the scores' inverse.

    It needs no start, and is exact for a Gaussian once there are more draws than dimensions.
    """
    (centre, spread), (_, steepness) = robust_scale(points), robust_scale(scores)
    known = (spread > 0) & (steepness > 0)
    scale = np.sqrt(
        np.divide(spread, steepness, out=np.where(spread > 0, spread**2, 1), where=known)
    )
    scale = np.where(known, np.minimum(scale, 2 * spread), scale)  # a flat top has no steepness
    if not dense:
        return Gaussian(centre, scale)
    values, axes = np.linalg.eigh(_tamed_covariance((points - centre) / scale))
    root = scale[:, None] * axes * np.sqrt(values)
    values, axes = np.linalg.eigh(_tamed_covariance(scores @ root))
    return Gaussian(centre, root @ axes * np.maximum(values, 1 / 16) ** -0.25)


def aligned_with_scores(shape: Gaussian, scores: np.ndarray) -> Gaussian:
    """The same Gaussian, on axes along which the scores too are uncorrelated."""
    if shape.factor.ndim == 1:
        return shape
    axes = np.linalg.eigh(_tamed_covariance(scores @ shape.factor))[1]
    return Gaussian(shape.mean, shape.factor @ axes)


def _tamed_covariance(rows: np.ndarray) -> np.ndarray:
    """With far outliers drawn in, and shrunk enough to be definite however few the rows."""
    rows = np.clip(np.nan_to_num(rows - np.median(rows, 0)), -_STEEPEST, _STEEPEST)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    limit = 3 * np.median(lengths) + 1
    rows = rows * limit / np.maximum(lengths, limit)
    count, size = rows.shape
    covariance = np.atleast_2d(np.cov(rows.T))
    floor = (1e-8 if count > 2 * size else 0.1) + 1e-12 * np.trace(covariance)
    return covariance + floor * np.eye(size)
