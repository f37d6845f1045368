"""Finding where the mass is, and coordinates in which it is nearly Gaussian.

A mode can be far from the mass, or missing: a centred hierarchy's density grows without bound as
its scale falls. So chains run at β = 1, and their coordinates are refitted until they agree.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from jti.checks.thresholds import MAX_R_HAT
from jti.estimators.mixing import is_steady, normal_scores, r_hat
from jti.references import warp_fitting
from jti.references.fitting import balanced_gaussian
from jti.references.gaussian import Gaussian
from jti.references.seams import Seams, fit_seams
from jti.runtime.memory import LARGE_SIZE
from jti.runtime.particles import Particles, finite_or_zero
from jti.runtime.population import Population
from jti.support.budgets import USUAL_CHAINS
from jti.support.trees import choose, concatenate
from jti.tempering import tuning
from jti.tempering.path import Path
from jti.tempering.sampler import Sampler
from jti.tempering.sweeps import blank_chunk
from jti.tempering.walk import LONGEST_STEP, move_population

# Sweeps between kept draws, window by window. Early windows are short since they are soon refitted.
_WINDOWS = (1, 1, 1, 1, 2, 2, 4)
KEPT_SWEEPS = 8  # draws from each chain in a window
# A warp must be compiled. One with drivers follows necks, so it is worth having for less.
_WORTHWHILE_NATS, _WORTHWHILE_NATS_WITH_DRIVERS = 0.4, 0.1
_GRACE = 2  # windows in which a lagging chain may yet find a mode of its own
_QUORUM = 0.9
_GAP = 3.0  # between clusters of chains, in the frame's units
_GOOD_MISFIT = 1.0  # such a reference needs one rung, whose swaps mix faster than a frame does
_FITTED_DRAWS, _FITTED_NUMBERS = 2048, 2**21


class Frame(NamedTuple):
    """A path with a basis and perhaps a warp but no reference yet, and draws in its coordinates."""

    path: Path
    draws: Particles

    @property
    def scores(self) -> np.ndarray:
        return finite_or_zero(self.path.end @ self.draws.gradients)

    def chains_on(self, path: Path) -> np.ndarray:
        """A found frame's last states, for a path that has its warp or none."""
        last = self.draws.take(slice(-(self.draws.length // KEPT_SWEEPS), None))
        return (last if path.warp is self.path.warp else self.path.to_model(last)).state


def find_frame(
    sampler: Sampler,
    starts: np.ndarray,
    path: Path,
    stir: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Frame:
    """Runs chains on the posterior, from `starts` in the model's coordinates. `path` has no warp.

    The frame's draws are by sweep and then chain. `stir` makes other moves between the windows,
    in the model's coordinates.
    """
    step_size, count = tuning.first_step_size(sampler), len(starts)
    chains = sampler.evaluate(path.labelled(starts), path).usable()
    chains, caution = chains.take(np.arange(count) % chains.length), np.ones(count)
    for window, thinning in enumerate(_WINDOWS):
        if stir:
            stirred = sampler.evaluate(stir(path.to_model(chains).state))
            stirred = sampler.evaluate(path.from_model(stirred).state, path)
            chains = choose(np.isfinite(stirred.log_prior), stirred, chains, np)
        kept, moving = [], Population.from_host(sampler.devices, chains)
        for draw in range(KEPT_SWEEPS):
            if draw % 4 == 0:
                leaders = chains.take(~_lagging(chains))
                metric = tuning.fit_metric(sampler, path, 1.0, leaders, None)
            moving, acceptance = move_population(
                sampler,
                path,
                1.0,
                moving,
                step_size,
                metric,
                thinning,
                patient=True,
                caution=caution,
            )
            chains = moving.on_host()
            usual = float(np.quantile(acceptance, 0.4))
            step_size = float(
                tuning.adapt_step_size(sampler, step_size, usual, longest=LONGEST_STEP)
            )
            # A chain on a steep slope takes smaller steps until it is free.
            caution = np.clip(caution * np.where(acceptance < usual / 20, 0.25, 2), 1e-6, 1)
            kept.append(chains)
        draws, ahead = concatenate(kept), np.flatnonzero(~_lagging(chains))
        rows = count * np.arange(KEPT_SWEEPS)[:, None] + ahead
        fits = path.warp and _misfit(sampler, path, draws.take(rows.ravel())) < _GOOD_MISFIT
        path, draws = fit_frame(sampler, path, draws, rows.ravel(), warped=window > 0)
        rows = rows[:, np.isfinite(draws.log_prior[rows]).all(0)]
        chains = draws.take(slice(-count, None))
        if window >= _GRACE or not np.isfinite(chains.log_prior).all():
            chains = draws.take(np.resize(rows[-1], count))
        scores = normal_scores(draws.state[rows])
        steady = is_steady(scores)
        everyone = window >= _GRACE or len(ahead) > _QUORUM * count
        if window > 0 and everyone and steady and (fits or r_hat(scores).max() < MAX_R_HAT):
            break
    return Frame(path, draws.take(rows.ravel()))


def _misfit(sampler: Sampler, path: Path, draws: Particles) -> float:
    """The scatter in nats of the draws' log density about a Gaussian's, in a path's coordinates."""
    shape = fit_frame(sampler, path, draws, np.arange(draws.length), warped=False).path.basis
    assert shape
    return float(np.std(draws.log_posterior + shape.squared_distance(draws.state) / 2))


def _lagging(chains: Particles) -> np.ndarray:
    """Chains at which there is no mass to speak of.

    In a neck the density is high, but the slopes show how little room there is. Elsewhere a chain
    must be far below the others in both likelihood and density, since either alone can hide mass.
    """
    size = chains.state.shape[1]
    # An ordinary chain's squeeze is a ninth of the size, which passes the root in the hundreds.
    margin = max(10 + 3 * np.sqrt(size), size / 5)
    slopes = np.nan_to_num(np.abs(chains.posterior_gradient), nan=np.inf)
    squeeze = np.log1p(slopes / (10 * np.median(slopes, 0) + 1e-30)).sum(1)
    rise = chains.log_posterior - np.median(chains.log_posterior)
    in_neck = squeeze > np.maximum(rise, 0) + margin
    levels = np.stack([chains.log_likelihood, chains.log_posterior])
    best = np.quantile(levels[:, squeeze <= np.quantile(squeeze, 0.75)], 0.9, 1, keepdims=True)
    lagging = in_neck | (levels < best - margin).all(0)
    return lagging & ~lagging.all()


def separate_clusters(frame: Frame) -> list[np.ndarray]:
    """The rows of a found frame's draws, in groups of chains that a wide gap parts.

    There are none if many chains stand alone, since the next chain would then stand alone too.
    """
    assert frame.path.basis
    white = frame.path.basis.whiten(frame.draws.state)
    means = white.reshape(KEPT_SWEEPS, -1, white.shape[1]).mean(0)
    if len(means) < 3:
        return []
    tree = linkage(means, "single", "chebyshev")
    # Chains scattered along one ridge leave gaps of every size, and so no jump between sizes.
    below, above = tree[:-1, 2], tree[1:, 2]
    jumps = np.flatnonzero((above > _GAP) & (above > 2 * below))
    if len(jumps) == 0:
        return []
    labels = fcluster(tree, below[jumps[0]], "distance")
    if np.sum(np.bincount(labels) == 1) > (1 - _QUORUM) * len(labels):
        return []
    return [np.flatnonzero(np.tile(labels == label, KEPT_SWEEPS)) for label in np.unique(labels)]


def fit_frame(
    sampler: Sampler, path: Path, draws: Particles, rows: np.ndarray, *, warped: bool = True
) -> Frame:
    """New coordinates for `draws`, which are given in those of `path`. Only `rows` are fitted."""
    dense = sampler.basis(path).factor.ndim == 2
    if warped and sampler.plan.uses_gradients:
        path, draws = _rewarped(sampler, path, draws, rows)
    usable = Frame(path, draws.take(rows).usable())
    points, old = usable.draws.state.astype(float), sampler.basis(path)
    if dense and len(points) < 2 * len(old.mean):  # too few to fit correlations afresh
        axes = Gaussian(0 * old.mean, np.eye(len(old.mean))) if path.warp else old
        along = balanced_gaussian(axes.whiten(points), usable.scores @ axes.factor, dense=False)
        basis = Gaussian(axes.mean + axes.factor @ along.mean, axes.factor * along.factor)
    else:
        basis = balanced_gaussian(points, usable.scores, dense=dense)
    return Frame(replace(path, basis=basis), draws)


def seams_for(sampler: Sampler, draws: Particles, path: Path) -> Seams | None:
    """Better ones for any angles, given posterior draws on a path without a warp."""
    if draws.state.shape[1] > warp_fitting.MAX_ROTATED:  # each coordinate must be tried
        return None
    bare = path.labelling or draws.gradients is None
    slopes = (sampler.evaluate(draws.state) if bare else draws).prior_gradient
    return fit_seams(draws.state, slopes, lambda at: sampler.evaluate(at, path).log_likelihood)


def _rewarped(sampler: Sampler, path: Path, draws: Particles, rows: np.ndarray) -> Frame:
    """Moves the seams of any angles, and then fits a warp if one is worth compiling."""
    states, plain = path.to_model(draws).state, replace(path, reference=None, warp=None)
    draws = sampler.evaluate(states, plain) if path.warp else draws
    count = int(np.clip(_FITTED_NUMBERS // states.shape[1], USUAL_CHAINS, _FITTED_DRAWS))

    def sound(draws: Particles) -> Particles:
        some = draws.take(rows[-count:]).usable()
        return some.take(np.isfinite(some.gradients).all((1, 2)))

    def gradients_at(states: np.ndarray) -> np.ndarray:
        return finite_or_zero(sampler.evaluate(states, plain).model_gradients)

    def log_density_at(states: np.ndarray) -> np.ndarray:
        return sampler.evaluate(states, plain).log_posterior

    some = sound(draws)
    seams = seams_for(sampler, some, plain)
    if seams:
        plain = replace(
            plain, warp=warp_fitting.identity_warp(states.shape[1])._replace(seams=seams)
        )
        draws = sampler.evaluate(seams.inverse(states)[0], plain)
        some = sound(draws)
    size, diagonal = states.shape[1], sampler.basis(path).factor.ndim == 1
    light = size > (LARGE_SIZE if diagonal else warp_fitting.MAX_ROTATED)
    warp, gain, driven = warp_fitting.fit_warp(
        some.state.astype(float),
        some.model_gradients,
        gradients_at,
        log_density_at,
        sampler.rng,
        light=light,
    )
    if gain <= (_WORTHWHILE_NATS_WITH_DRIVERS if driven else _WORTHWHILE_NATS):
        return Frame(plain, draws)
    warp = warp._replace(seams=seams)
    path = replace(plain, warp=warp)
    sampler.start_compiling(*blank_chunk(sampler, path))
    return Frame(path, sampler.evaluate(warp.inverse(states)[0], path))
