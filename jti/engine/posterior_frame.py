"""Finding where the mass is, and coordinates in which it is nearly Gaussian.

A mode can be far from the mass, or missing: a centred hierarchy's density grows without bound as
its scale falls. So chains run at β = 1, and their coordinates are refitted until they agree.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jti.checks.thresholds import MAX_R_HAT
from jti.estimators.mixing import chance_of_drift, normal_scores, r_hat
from jti.references import warp_fitting
from jti.references.fitting import balanced_gaussian
from jti.references.gaussian import Gaussian
from jti.runtime.particles import Particles
from jti.support.trees import concatenate
from jti.tempering import tuning
from jti.tempering.path import Path
from jti.tempering.sampler import Sampler
from jti.tempering.walk import move_population

# Sweeps between kept draws, window by window. Early windows are short since they are soon refitted.
_WINDOWS = (1, 1, 1, 1, 2, 2, 4, 4, 8)
_KEPT = 8  # draws from each chain in a window
# A warp must be compiled. One with drivers follows necks, so it is worth having for less.
_WORTHWHILE_NATS, _WORTHWHILE_NATS_WITH_DRIVERS = 0.4, 0.1
_STEADY_CHANCE = 1e-3
_FITTED_DRAWS = 2048


class Frame(NamedTuple):
    """A path with a basis and perhaps a warp but no reference yet, and draws in its coordinates."""

    path: Path
    draws: Particles

    @property
    def scores(self) -> np.ndarray:
        return np.nan_to_num(self.path.end @ self.draws.gradients, posinf=0, neginf=0)


def find_frame(sampler: Sampler, starts: np.ndarray, basis: Gaussian) -> Frame:
    """Runs chains on the posterior, from `starts` in the model's coordinates."""
    path, step_size = Path(basis), tuning.first_step_size(sampler)
    chains = sampler.evaluate(np.resize(starts, (sampler.population, starts.shape[1])), path)
    for window, thinning in enumerate(_WINDOWS):
        kept = []
        for draw in range(_KEPT):
            if draw % 4 == 0:
                metric = tuning.fit_metric(sampler, path, 1.0, chains, None)
            chains, acceptance = move_population(
                sampler, path, 1.0, chains, step_size, metric, thinning, patient=True
            )
            step_size = float(tuning.adapt_step_size(sampler, step_size, acceptance, longest=0.9))
            kept.append(chains)
        draws = concatenate(kept)
        path, draws = fit_frame(sampler, path, draws, warped=window > 0)
        chains = draws.take(slice(-sampler.population, None))
        scores = normal_scores(draws.state.reshape(_KEPT, sampler.population, -1))
        steady = chance_of_drift(scores).min() > _STEADY_CHANCE / sampler.density.size
        if window > 0 and steady and r_hat(scores).max() < MAX_R_HAT:
            break
    return Frame(path, draws.usable())


def fit_frame(sampler: Sampler, path: Path, draws: Particles, *, warped: bool = True) -> Frame:
    """New coordinates for `draws`, which are given in those of `path`."""
    dense = sampler.basis(path).factor.ndim == 2
    if warped and sampler.plan.uses_gradients and sampler.density.size <= warp_fitting.MAX_SIZE:
        plain = Path(path.basis, likelihood=path.likelihood)
        if path.warp:
            draws = sampler.evaluate(path.to_model(draws).state, plain)

        def gradients_at(states: np.ndarray) -> np.ndarray:
            gradients = sampler.evaluate(states, plain).gradients[:, :2]
            return np.nan_to_num(gradients, posinf=0, neginf=0)

        sound = np.isfinite(draws.log_prior) & np.isfinite(draws.gradients).all((1, 2))
        some = draws.take(np.flatnonzero(sound)[-_FITTED_DRAWS:])
        warp, gain, driven = warp_fitting.fit_warp(
            some.state.astype(float), some.gradients[:, :2], gradients_at, sampler.rng
        )
        path = plain
        if gain > (_WORTHWHILE_NATS_WITH_DRIVERS if driven else _WORTHWHILE_NATS):
            path = replace(plain, warp=warp)
            sampler.start_compiling(*sampler.blank_chunk(path))
            draws = sampler.evaluate(warp.inverse(draws.state)[0], path)
    usable = Frame(path, draws.usable())
    basis = balanced_gaussian(usable.draws.state.astype(float), usable.scores, dense=dense)
    return Frame(replace(path, basis=basis), draws)
