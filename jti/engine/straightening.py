"""Giving a frame a bend, when its posterior is a thin sheet that curves."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from jti.engine.posterior_frame import KEPT_SWEEPS, Frame, fit_frame, separate_clusters
from jti.modes.climb import climb
from jti.modes.exploring import POSTERIOR
from jti.references import bend_fitting
from jti.references.fitting import mixture_of
from jti.references.gaussian import robust_scale
from jti.references.warp_fitting import bent_warp, log_density_under
from jti.runtime.particles import Particles
from jti.runtime.population import Population
from jti.support.budgets import USUAL_CHAINS
from jti.support.trees import concatenate
from jti.tempering.path import Path
from jti.tempering.sampler import Sampler
from jti.tempering.sweeps import blank_chunk
from jti.tempering.trials import best_effort
from jti.tempering.walk import Walker

# The spread of the draws times that of their scores, which is 1 for a Gaussian.
THIN = 2.5
FIRST_GAIN, LATER_GAIN = 0.7, 0.3  # in nats; the first bend must be compiled
MOST_FITS = 8  # chains that start bunched spread a little further with each
# For each fit. Chains that have not spread over the sheet teach a bend that fails between them.
MOST_MOVES = 2**16
_TUNING_SWEEPS = 4
_BEYOND = 0.7  # how much wider guides are spread than draws, in one dimension
_BELOW_DRAWS = 3.0  # in nats; a lower guide has found no sheet, or a part that holds no mass


def straightened(sampler: Sampler, frame: Frame) -> Frame | None:
    """The frame in coordinates with a bend, unless none would help."""
    if not (sampler.plan.uses_gradients and 1 < sampler.density.size <= bend_fitting.MAX_SIZE):
        return None
    if not _is_thin(frame):
        return None
    start, best = frame.path.warp, None
    for fit in range(MOST_FITS):
        path = frame.path
        states = path.to_model(_more_draws(sampler, frame)).state.astype(float)
        guides = _guides(sampler, frame, len(states)) if best else states[:0]
        warp = bent_warp(states, guides, start, sampler.rng)
        gain = log_density_under(warp, states) - log_density_under(path.warp, states)
        luck = np.count_nonzero(warp.bend.locations) / len(states) if warp.bend else 0
        if not (best or gain - luck > FIRST_GAIN):
            return None
        sampler.start_compiling(*blank_chunk(sampler, replace(path, warp=warp)))
        best = frame = _frame_of(sampler, replace(path, warp=warp), states)
        if fit > 1 and gain - luck < LATER_GAIN:  # chains have had the use of the guides
            break
    return best


def _is_thin(frame: Frame) -> bool:
    """Within its largest cluster, since the gap between two modes is no sheet."""
    basis, rows = frame.path.basis, max(separate_clusters(frame), key=len, default=slice(None))
    assert basis
    spread = robust_scale(basis.whiten(frame.draws.state[rows]))[1]
    return bool(np.max(spread * robust_scale(frame.scores[rows] @ basis.factor)[1]) > THIN)


def _more_draws(sampler: Sampler, frame: Frame) -> Particles:
    """By sweep and then chain."""
    last = frame.chains_on(frame.path)
    chains = sampler.evaluate(last[np.arange(USUAL_CHAINS) % len(last)], frame.path)
    walker = Walker(sampler, frame.path, Population.from_host(sampler.devices, chains))
    walker.go_to(1.0)
    for _ in range(_TUNING_SWEEPS):
        walker.move()
    needed = bend_fitting.draws_needed(sampler.density.size)
    walker.effort, kept = best_effort(walker, MOST_MOVES // needed), []
    for _ in range(-(-needed // USUAL_CHAINS)):
        walker.move()
        kept.append(walker.population.on_host(gradients=False))
    return concatenate(kept)


def _guides(sampler: Sampler, frame: Frame, count: int) -> np.ndarray:
    """States on the sheet's crest, between and beyond the chains, for a frame that has a bend.

    Where a bend is far off the sheet, chains cannot enter, so their draws would never mend it.
    """
    path = frame.path
    assert path.basis and path.warp and path.warp.bend
    starts = mixture_of([path.basis], np.ones(1)).draw(sampler.rng, count, antithetic=False)
    thin, middle = path.warp.bend.thin, path.basis.mean
    starts[:, thin] = middle[thin]
    starts = middle + (starts - middle) * (1 + _BEYOND / np.sqrt(len(middle)))

    def across(values: np.ndarray, rows: np.ndarray) -> Particles:
        starts[np.ix_(rows, thin)] = values
        found = sampler.evaluate(starts[rows], path)
        return found._replace(gradients=found.gradients[..., thin])

    ends = climb(across, starts[:, thin], np.tile(POSTERIOR, (count, 1)), np.ones(1))
    found = path.to_model(across(ends, np.arange(count)))
    lowest = np.quantile(path.to_model(frame.draws).log_posterior, 0.01) - _BELOW_DRAWS
    return found.state[found.log_posterior > lowest].astype(float)


def _frame_of(sampler: Sampler, path: Path, states: np.ndarray) -> Frame:
    """From evenly spaced sweeps of the model's `states`."""
    assert path.warp
    sweeps = states.reshape(-1, USUAL_CHAINS, states.shape[1])
    some = sweeps[np.linspace(0, len(sweeps) - 1, KEPT_SWEEPS).astype(int)]
    draws = sampler.evaluate(path.warp.inverse(np.concatenate(some))[0], path)
    draws = draws.take(np.resize(np.flatnonzero(np.isfinite(draws.log_prior)), draws.length))
    return fit_frame(sampler, path, draws, np.arange(draws.length), warped=False)
