"""Laplace fits, with curvature from differences of gradients so that nothing new is compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from jti.modes.atlas import Atlas, Mode
from jti.references.gaussian import Gaussian, times
from jti.runtime.memory import LARGE_SIZE, USUAL_WIDTH
from jti.runtime.particles import Particles, finite_or_zero
from jti.tempering.sampler import Sampler

MAX_DENSE = 2048
MAX_NEWTON_STEPS = 12
# Two standard deviations out, a Gaussian falls 2 nats. One that falls this far both ways has left
# a ridge along its tangent.
CURVED_FALL = 30.0
_COUPLED = 0.5  # about the sum of all squared partial correlations
_MOST_HUBS = 6  # as many as a light warp can take, beside two scales
_SETTLED_GAIN = 1e-4
_ROUGH_GAIN = 0.05  # a diagonal Newton step never gets closer
_PROBE = 0.1  # finite differences span this many standard deviations
_STRIDES = np.append(0, 2.0 ** np.arange(2, -13, -1))[:, None]


def differences(
    evaluate: Callable[[np.ndarray], Particles],
    mean: np.ndarray,
    factor: np.ndarray,
    probes: np.ndarray,
) -> np.ndarray:
    """How each term's gradient changes along each probe, in whitened coordinates.

    `mean` and a dense `factor` may have a first axis of models, which follows that of the terms.
    """
    moves = _PROBE * times(factor, probes)
    ends = evaluate(mean[..., None, :] + np.concatenate([moves, -moves], -2))
    gradients = np.moveaxis(finite_or_zero(ends.model_gradients), -2, 0)
    forward, backward = np.split(gradients, 2, -2)
    return times(factor.mT if factor.ndim > 1 else factor, (backward - forward) / (2 * _PROBE))


def _differences(sampler: Sampler, shape: Gaussian, probes: np.ndarray) -> np.ndarray:
    return differences(sampler.evaluate, shape.mean, shape.factor, probes)


def _diagonal_products(sampler: Sampler, shape: Gaussian, held: Sequence[int] = ()) -> np.ndarray:
    """Rows whose mean is the Hessian's diagonal, and whose scatter comes from the rest of it."""
    probes = sampler.rng.choice([-1.0, 1.0], (32, len(shape.mean)))
    probes[:, list(held)] = 0
    return _differences(sampler, shape, probes).sum(0) * probes


def needs_dense_basis(sampler: Sampler, point: np.ndarray, scale: np.ndarray) -> bool:
    """Whether the curvature at a point shows correlations that a matrix could afford to remove.

    A large model needs none for those that run through a few hubs, which a light warp removes.
    """
    if len(point) > MAX_DENSE:
        return False
    shape, hubs = Gaussian(point, scale / 100), list[int]()
    while True:
        products = _diagonal_products(sampler, shape, hubs)
        couplings = products.var(0) / np.maximum((products**2).mean(0), 1e-300)
        if not couplings.sum() > _COUPLED:
            return False
        # A few coordinates that are coupled only to each other are no hubs.
        among_few = not hubs and np.sort(couplings)[:-_MOST_HUBS].sum() < _COUPLED
        if len(point) <= LARGE_SIZE or among_few or len(hubs) == _MOST_HUBS:
            return True
        hubs.append(int(products.var(0).argmax()))


def fit_mode(sampler: Sampler, atlas: Atlas, point: np.ndarray) -> Mode | None:
    """Newton's method from `point`. There is no mode if it runs on down a funnel's neck."""
    scale, size = atlas.scale, len(point)
    shape = Gaussian(point, np.diag(scale / 100) if atlas.dense else scale / 100)
    for _ in range(MAX_NEWTON_STEPS):
        with np.errstate(over="ignore", invalid="ignore"):
            if atlas.dense:
                hessian = _differences(sampler, shape, np.eye(size)).sum(0)
                if not np.isfinite(hessian + hessian.T).all():
                    return None
                curvature, axes = np.linalg.eigh((hessian + hessian.T) / 2)
                factor = shape.factor @ axes
                in_prior_units = np.abs(factor / scale[:, None]).max(0)
            else:
                curvature = np.sqrt((_diagonal_products(sampler, shape) ** 2).mean(0))
                factor, in_prior_units = shape.factor, shape.factor / scale
            # A flat direction is no wider than the prior allows.
            curvature = np.maximum(np.abs(curvature), (in_prior_units / atlas.widest) ** 2)
            factor = factor / np.sqrt(curvature)
            gradient = sampler.evaluate(shape.mean[None]).posterior_gradient[0]
            line = sampler.evaluate(
                shape.mean + _STRIDES * times(factor, times(factor.T, gradient))
            )
        best = line.take(int(np.argmax(line.log_posterior)))
        shape = Gaussian(best.state.astype(float), factor)
        if not -np.inf < best.log_prior < atlas.densest_prior or not np.isfinite(factor).all():
            return None
        gain = best.log_posterior - line.log_posterior[0]
        # Even a little way off a curved ridge, its flank looks like a peak.
        settled = gain < _SETTLED_GAIN and np.abs(np.log(curvature)).max() < 1
        if settled or (
            not atlas.dense and gain < _ROUGH_GAIN and np.median(np.abs(np.log(curvature))) < 0.1
        ):
            break
    # The squared slope, in standard deviations, is a few at a wall and far more in a neck.
    if not (
        np.isfinite(shape.log_volume) and np.sum(times(factor.T, gradient) ** 2) < 20 + size / 4
    ):
        return None
    height = float(best.log_posterior)
    return Mode(shape, height, atlas.dense and (not settled or _is_curved(sampler, shape, height)))


def _is_curved(sampler: Sampler, shape: Gaussian, height: float) -> bool:
    """Tries the widest axes, on which a ridge's tangent would lie."""
    widest = np.argsort(np.linalg.norm(shape.factor, axis=0))[-USUAL_WIDTH:]
    moves = 2 * shape.factor.T[widest]
    sides = sampler.evaluate(shape.mean + np.vstack([moves, -moves])).log_posterior
    return bool((sides.reshape(2, -1).max(0) < height - CURVED_FALL).any())


def shared_basis(sampler: Sampler, mode: Mode) -> Gaussian:
    """Axes along which both the prior and the posterior are uncorrelated at a mode.

    Every Gaussian rung between them then has a diagonal metric, so all chains share one matrix
    product and each rung needs only a vector of scales.
    """
    shape = mode.shape
    if shape.factor.ndim == 1:
        return shape
    hessian = _differences(sampler, shape, np.eye(len(shape.mean)))[0]
    return Gaussian(shape.mean, shape.factor @ np.linalg.eigh(hessian + hessian.T)[1])
