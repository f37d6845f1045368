"""Refusing a posterior that an improper prior leaves with infinite mass."""

from __future__ import annotations

from collections.abc import Collection

import jax
import numpy as np

from jti.checks.thresholds import MAX_ELONGATION, MAX_LOG_RANGE, MAX_MAGNITUDE
from jti.references.gaussian import robust_scale
from jti.runtime.particles import Particles, finite_or_zero
from jti.support.budgets import USUAL_CHAINS
from jti.support.errors import ModelError
from jti.support.trees import dotted_name
from jti.tempering.sampler import Sampler

_DISTANCES = np.array([0.0, 16, 64, 256])  # in units of the draws' own spread
_MAX_RAYS = 256
_FLATTEST = 4


def check_draws_are_bounded(sampler: Sampler, draws: Particles, names: Collection[str]) -> None:
    """Chains in an improper posterior run off, over many orders of magnitude or along a ridge.

    On a ridge only rounding stops them, and by then no tail can be followed.
    """
    for path, leaf in jax.tree.leaves_with_path(sampler.report(draws.state)):
        name = dotted_name(path)
        if name in names:
            low, high = np.quantile(np.log(np.abs(leaf) + 1e-300), [0.1, 0.9], 0)
            if np.any(high - low > MAX_LOG_RANGE) or np.any(high > np.log(MAX_MAGNITUDE)):
                raise _refusal([name])
    some = sampler.evaluate(draws.state[-USUAL_CHAINS:])
    steepness = np.median(np.abs(some.posterior_gradient), 0)
    if np.any(robust_scale(some.state)[1] * steepness > MAX_ELONGATION):
        raise _refusal(names)


def check_tails_fall(sampler: Sampler, draws: Particles, names: Collection[str]) -> None:
    """Follows the axes and the flattest directions out from a draw. The mass must end."""
    start = draws.state[np.argsort(draws.log_posterior)[draws.length // 2]].astype(float)
    spread, size = np.maximum(draws.state.std(0), 1e-12), len(start)
    rays = np.eye(size)[np.argsort(-spread)[:_MAX_RAYS]]
    if size <= _MAX_RAYS:
        probes = start + 1e-3 * np.vstack([np.zeros(size), np.diag(spread)])
        slopes = np.nan_to_num(sampler.evaluate(probes).posterior_gradient) * spread
        hessian = finite_or_zero(slopes[0] - slopes[1:])
        values, axes = np.linalg.eigh(hessian / 2 + hessian.T / 2)
        rays = np.vstack([rays, axes.T[np.argsort(np.abs(values))[:_FLATTEST]]])
    points = start + _DISTANCES[:, None, None] * np.vstack([rays, -rays]) * spread
    heights = sampler.evaluate(points.reshape(-1, size)).log_posterior.reshape(len(points), -1)
    # The mass for each doubling of the distance, which a proper tail makes fall.
    masses = heights + np.log(np.maximum(_DISTANCES, 1))[:, None]
    with np.errstate(invalid="ignore"):
        level = (np.diff(masses[1:], axis=0) > -0.05).all(0) & (masses[1] > masses[0] - 5)
    if level.any():
        raise _refusal(names)


def _refusal(names: Collection[str]) -> ModelError:
    return ModelError(
        f"The posterior is improper: the data do not pin down {' and '.join(map(repr, names))}, "
        "so the evidence is infinite. Use a proper prior."
    )
