"""From starts to modes: climbs, and a fit for each end that is new."""

from __future__ import annotations

import numpy as np

from jti.checks.thresholds import NEGLIGIBLE
from jti.modes.atlas import Atlas, Mode
from jti.modes.climb import climb_from
from jti.modes.laplace import fit_mode, needs_dense_basis
from jti.references.gaussian import Gaussian
from jti.runtime.memory import LARGE_SIZE
from jti.runtime.particles import Particles
from jti.tempering.sampler import Sampler

MAX_FAILED_FITS = 4
MAX_RIDGE_POINTS = 16  # they serve only as starts for chains
POSTERIOR, _LIKELIHOOD = np.array([1.0, 1.0, 0.0]), np.array([0.0, 1.0, 0.0])
_ALONG_CHORD = np.array([0.02, 0.1, 0.3, 0.6])[:, None, None]


def explore(
    sampler: Sampler, atlas: Atlas, starts: np.ndarray, *, first: bool = False
) -> list[Mode]:
    """Climbs from `starts`; adds the modes that are new to the atlas, and returns them."""
    if not sampler.plan.uses_gradients or len(starts) == 0:
        return []
    if first:  # the prior can steer every climb past a spike in the likelihood
        mixed = np.where(np.arange(len(starts))[:, None] % 2, _LIKELIHOOD, POSTERIOR)
        starts = climb_from(sampler, starts, mixed, atlas.scale)
    return climb_and_fit(sampler, atlas, starts, first=first)[0]


def climb_and_fit(
    sampler: Sampler, atlas: Atlas, starts: np.ndarray, *, first: bool = False
) -> tuple[list[Mode], Particles]:
    atlas.starts += len(starts)
    states = climb_from(sampler, starts, np.tile(POSTERIOR, (len(starts), 1)), atlas.scale)
    ends = sampler.evaluate(atlas.in_order(states))
    heights = ends.log_posterior
    pending = np.isfinite(heights)
    if first and not atlas.dense:
        point = ends.state[np.argmax(heights)].astype(float)
        if needs_dense_basis(sampler, point, atlas.scale):
            atlas.basis = Gaussian(atlas.basis.mean, np.diag(atlas.basis.factor))
    pending &= ends.log_prior < atlas.densest_prior
    sound = pending.copy()
    for known in atlas.modes:
        pending &= ~known.covers(ends.state, heights)
    found: list[Mode] = []
    failures, wary = 0, not atlas.dense or len(atlas.scale) > LARGE_SIZE
    for index in np.argsort(-heights):
        most_mass = ends.log_likelihood[index] + atlas.log_prior_mass
        if not pending[index] or most_mass < atlas.sure_log_mass - NEGLIGIBLE:
            continue
        if failures >= MAX_FAILED_FITS:
            break
        if wary and _is_on_a_slope(sampler, atlas, ends.take(index[None])):
            continue
        if len(atlas.modes) >= 2 * atlas.capacity:
            lightest = min(atlas.modes, key=lambda mode: mode.log_mass)
            if heights[index] < lightest.height + 1:
                break
            atlas.modes.remove(lightest)
        mode = fit_mode(sampler, atlas, ends.state[index].astype(float))
        if mode is None or any(
            old.covers(mode.shape.mean, np.array(mode.height)) for old in atlas.modes
        ):
            failures += 1
            continue
        on_ridges = [old for old in atlas.modes if old.curved]
        if mode.curved and len(on_ridges) >= MAX_RIDGE_POINTS:
            failures += 1
            lowest = min(on_ridges, key=lambda old: old.height)
            if mode.height < lowest.height + 1:
                continue
            atlas.modes.remove(lowest)
        atlas.modes.append(mode)
        found.append(mode)
        pending &= ~mode.covers(ends.state, heights)
    if atlas.modes:
        _note_optima(sampler, atlas, ends.take(sound))
    return found, ends


def _cut_off(sampler: Sampler, mode: Mode, ends: Particles) -> np.ndarray:
    """Which ends have a dip between them and the mode."""
    chords = ends.state + _ALONG_CHORD * (mode.shape.mean - ends.state)
    along = sampler.evaluate(chords.reshape(-1, chords.shape[-1])).log_posterior
    return along.reshape(len(chords), -1).min(0) < np.minimum(ends.log_posterior, mode.height) - 0.5


def _is_on_a_slope(sampler: Sampler, atlas: Atlas, end: Particles) -> bool:
    """Of a known mode.

    A diagonal fit would crawl a little way up it and call that a new mode, and a large dense one
    would take seconds to find the old.
    """
    higher = (mode for mode in atlas.modes if mode.height > end.log_posterior[0])
    return any(not _cut_off(sampler, mode, end)[0] for mode in higher)


def _note_optima(sampler: Sampler, atlas: Atlas, ends: Particles) -> None:
    """Records the ends that a dip cuts off from the heaviest mode."""
    top = atlas.heaviest
    ends = ends.take(~top.covers(ends.state, ends.log_posterior))
    if ends.length == 0:
        return
    apart = _cut_off(sampler, top, ends)
    for level, state in zip(ends.log_likelihood[apart], ends.state[apart]):
        atlas.add_optimum(float(level), state.astype(float))
