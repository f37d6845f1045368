"""The shortest run, for a whole stack of models at once.

It takes a full run's steps, without its repairs: the search, a Laplace fit, chains from the prior,
and a reference leg of one rung. A model that shows any sign of trouble is left for a full run.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jti.checks import thresholds
from jti.checks.convergence import series_problems
from jti.checks.densities import plain_evaluation_problems
from jti.checks.saturation import check_saturation
from jti.engine.rounds import growth_to_reach
from jti.engine.state import REFERENCE
from jti.estimators.guarded import Estimate, estimate
from jti.model.density import Data
from jti.modes import surprise
from jti.modes.climb import MAX_STEPS, climb
from jti.modes.laplace import differences
from jti.references.fitting import mixture_of
from jti.references.gaussian import Gaussian
from jti.references.mixture import PackedMixture
from jti.results.result import ModeResult, Result, Search
from jti.runtime.particles import SENTINEL, Particles, Plan, cleaned, finite_or_zero
from jti.support.errors import ModelError
from jti.support.trees import Array, Tree, take
from jti.tempering.ladder import effective_share
from jti.tempering.stack import ROWS, Stack, over_models
from jti.tempering.walk import resample

MAX_SIZE = 32
PRIOR_DRAWS = 512
FIRST_DRAWS, MOST_DRAWS, KEPT_DRAWS = 2048, 2**16, 512
WARMING_SWEEPS, SETTLING_SWEEPS, SWEEPS = 12, 4, 16
_NUM_STEPS = 3
_LADDER = np.array([0.0, 1.0])


class _Fits(NamedTuple):
    """By model, a Laplace fit in whose axes the prior is uncorrelated too."""

    model: np.ndarray
    mean: np.ndarray
    factor: np.ndarray
    prior_curvature: np.ndarray  # along each axis
    chains: Particles

    def whiten(self, states: np.ndarray) -> np.ndarray:
        return (states - self.mean[:, None]) @ np.linalg.inv(self.factor).mT


def _rank(plan: Plan, data: Data, common: Tree, own: Tree) -> tuple[Array, Array]:
    (lanes, rounds), (origin, pools, height, mean, whitener) = common, own
    known = PackedMixture(1, None, height[None], mean[None], whitener[None])
    sieve = surprise.Sieve(data, pools, known, *rounds)
    return surprise.rank(plan, sieve, lanes._replace(origin=origin))


_RANK = over_models(_rank)


def short_runs(stack: Stack, models: np.ndarray, tolerance: float) -> dict[int, Result]:
    """Results for those of `models` whose posterior proves to be one nearly Gaussian mode."""
    with np.errstate(all="ignore"):
        draws = stack.evaluate_raw(models, stack.draw_prior_states(models, PRIOR_DRAWS))
        if not (ordinary := _are_ordinary(draws)).any():
            return {}
        fits = _search(stack, models[ordinary], draws.take(ordinary))
        return _integrate(stack, fits, tolerance) if len(fits.model) else {}


def _centre_and_scale(draws: Particles) -> tuple[np.ndarray, np.ndarray]:
    centre = draws.state.mean(1, keepdims=True)
    return centre, np.abs(draws.state - centre).mean(1, keepdims=True)


def _are_ordinary(draws: Particles) -> np.ndarray:
    """Whether the model works at every prior draw, and the draws follow the prior's density."""
    centre, scale = _centre_and_scale(draws)
    bounded, slopes = np.tanh((draws.state - centre) / scale), draws.prior_gradient * scale
    stein = np.concatenate([slopes, bounded * slopes + 1 - bounded**2], 2)  # of mean zero
    follow = stein.mean(1) ** 2 * PRIOR_DRAWS < thresholds.ALARM**2 * stein.var(1)
    finite = ((draws.terms > SENTINEL) & (draws.terms < np.inf)).all((1, 2))
    return finite & np.isfinite(draws.gradients).all((1, 2, 3)) & follow.all(1)


def _climb(
    stack: Stack,
    models: np.ndarray,
    starts: np.ndarray,
    scale: np.ndarray,
    prior_weight: Tree = 1,
    seen: Callable[[Particles, np.ndarray], Particles] = lambda found, places: found,
    steps: int = MAX_STEPS,
) -> np.ndarray:
    """`seen` makes another surface from the terms, given each one's place among `models`."""
    trials = starts.copy()

    def evaluate(states: np.ndarray, climbers: np.ndarray) -> Particles:
        places, row = np.divmod(climbers, ROWS)
        trials[places, row], (busy, place) = states, np.unique(places, return_inverse=True)
        found = stack.evaluate_raw(models[busy], trials[busy]).take((place, row))
        return seen(cleaned(found, np), places)

    weights = np.tile([1.0, 1.0, 0.0], (len(models), ROWS, 1))
    weights[..., 0] = prior_weight
    units = np.repeat(scale[:, 0], ROWS, 0)
    ends = climb(evaluate, starts.reshape(units.shape), weights.reshape(-1, 3), units, steps)
    return ends.reshape(starts.shape)


def _search(stack: Stack, models: np.ndarray, draws: Particles) -> _Fits:
    """Fits for the models whose climbs, from blind and from surprising points, end in one mode."""
    centre, scale = _centre_and_scale(draws)
    starts = _climb(stack, models, draws.state[:, :ROWS], scale, np.arange(ROWS) % 2)
    ends = cleaned(stack.evaluate_raw(models, _climb(stack, models, starts, scale)), np)
    best = ends.take((np.arange(len(models)), ends.log_posterior.argmax(1)))
    mean, axes = best.state, np.eye(scale.shape[2])
    factor, peaked = axes * scale / 100, np.ones(len(models), bool)
    for _ in range(2):  # the first fit gives the second its step
        hessians = differences(partial(stack.evaluate_raw, models), mean, factor, axes)
        curvature, turn = np.linalg.eigh(_symmetric(hessians.sum(0)))
        peaked &= (curvature > 0).all(1)
        change = turn / np.sqrt(np.where(peaked[:, None], curvature, 1))[:, None]
        factor = factor @ change
    prior_curvature, turn = np.linalg.eigh(_symmetric(change.mT @ hessians[0] @ change))
    fits = _Fits(models, mean, factor @ turn, prior_curvature, draws.take(np.s_[:, :ROWS]))

    starts = _surprising_points(stack, fits, best.log_posterior, draws.state, centre)
    everyone = np.concatenate([ends.state, _climb(stack, models, starts, scale)], 1)
    alone = ((fits.whiten(everyone) ** 2).sum(2) < 1).all(1)
    # A prior's tails can be far wider than its curvature at the mode says.
    widest = fits.whiten(draws.state).var(1)
    fits = fits._replace(prior_curvature=np.clip(np.maximum(prior_curvature, 1 / widest), 1e-30, 1))
    return take(fits, peaked & alone)


def _surprising_points(
    stack: Stack, fits: _Fits, heights: np.ndarray, prior_states: np.ndarray, centre: np.ndarray
) -> np.ndarray:
    sampler, models, whiteners = stack.sampler, fits.model, np.linalg.inv(fits.factor)
    count = surprise.LANES_PER_GROUP
    lanes, pulls = surprise.lay_lanes(sampler.rng, count, *prior_states.shape[1:])
    each_round = count * surprise.points_per_round(sampler.plan)
    rounds = math.ceil(_ranked_points(stack) / each_round)
    origin = centre + pulls[:, None] * (fits.mean[:, None] - centre)
    pools = surprise.pools_of(sampler.rng, prior_states - centre, fits.factor)
    common = sampler.floats(lanes), np.array([0, rounds], np.int32)
    own = origin, pools, heights, fits.mean, whiteners
    states, surprises = stack.map(_RANK, models, common, own, each_round)
    stack.evaluations[models] += rounds * each_round

    def excess(found: Particles, places: np.ndarray) -> Particles:
        white = np.einsum("nij,nj->ni", whiteners[places], found.state - fits.mean[places])
        slope = -np.einsum("nij,ni->nj", whiteners[places], white)
        return surprise.log_excess(found, heights[places] - np.vecdot(white, white) / 2, slope)

    starts = surprise.leaders(states, surprises, ROWS // surprises.shape[1])
    unit = surprise.EXCESS_UNIT * np.linalg.norm(fits.factor, axis=2)[:, None]
    return _climb(stack, models, starts, unit, seen=excess, steps=surprise.EXCESS_STEPS)


def _ranked_points(stack: Stack) -> int:
    return int(surprise.points_to_rank(stack.sampler.plan, 1, math.inf))


def _symmetric(matrices: np.ndarray) -> np.ndarray:
    return finite_or_zero(matrices + matrices.mT) / 2


def _witnesses(stack: Stack, fits: _Fits) -> Particles:
    """Chains from the prior, which find mass where no climb ends, such as a base under a spike."""
    chains, curvature = fits.chains, fits.prior_curvature
    for remaining in [*np.linspace(1, 0, WARMING_SWEEPS), *[0] * SETTLING_SWEEPS]:
        betas = curvature.min(1) ** remaining
        scale = (curvature + betas[:, None] * (1 - curvature)) ** -0.5
        chains = stack.move(fits.model, chains, betas, fits.factor, scale, _NUM_STEPS)
    return chains


def _probes(stack: Stack, fits: _Fits) -> Particles:
    """Points round the mode at every scale up to the prior's. Chains may freeze outside a base."""
    draws = stack.draw_prior_states(fits.model, PRIOR_DRAWS)
    narrowest = np.sqrt(fits.prior_curvature.min(1))[:, None, None]
    spread = narrowest ** np.linspace(0, 1, PRIOR_DRAWS)[:, None]
    states = fits.mean[:, None] + spread * (draws - np.median(draws, 1, keepdims=True))
    return cleaned(stack.evaluate_raw(fits.model, states), np)


def _top_rung(stack: Stack, fits: _Fits, chains: Particles) -> Particles:
    """By model, and then sweep and chain."""
    kept, ones = [], np.ones_like(fits.mean)
    for _ in range(1 + SWEEPS):
        chains = stack.move(fits.model, chains, ones[:, 0], fits.factor, ones, _NUM_STEPS)
        kept.append(chains.without_gradients())
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, 1), *kept[1:])


def _integrate(stack: Stack, fits: _Fits, tolerance: float) -> dict[int, Result]:
    rng, size = stack.sampler.rng, fits.mean.shape[1]
    standard = mixture_of([Gaussian(np.zeros(size), np.ones(size))], np.ones(1))

    def integrand(fits: _Fits, white: np.ndarray, found: Particles) -> np.ndarray:
        log_reference = standard.log_density(np.vecdot(white, white).reshape(1, -1))
        volumes = np.linalg.slogdet(fits.factor)[1][:, None]
        return found.log_posterior - log_reference.reshape(white.shape[:2]) + volumes

    def exact(fits: _Fits, count: int) -> tuple[Particles, np.ndarray]:
        white = standard.draw(rng, len(fits.model) * count, antithetic=True).reshape(
            -1, count, size
        )
        drawn = stack.evaluate_raw(fits.model, fits.mean[:, None] + white @ fits.factor.mT)
        return drawn, integrand(fits, white, drawn)

    witnesses = _witnesses(stack, fits), _probes(stack, fits)
    highest = np.hstack([integrand(fits, fits.whiten(one.state), one) for one in witnesses]).max(1)
    drawn, values = exact(fits, ROWS**2)
    starts = np.array([resample(rng, row, ROWS) for row in np.nan_to_num(values, nan=-1e30)])
    chains = _top_rung(stack, fits, drawn.take((np.arange(len(starts))[:, None], starts)))
    series = integrand(fits, fits.whiten(chains.state), chains).reshape(-1, 1, SWEEPS, ROWS)
    base: list[list[np.ndarray]] = [[] for _ in fits.model]
    wanted, passed = np.full(len(base), FIRST_DRAWS), {}
    while len(rows := np.flatnonzero(wanted)):
        drawn, values = exact(take(fits, rows), FIRST_DRAWS)
        for place, (row, new) in enumerate(zip(rows, values)):
            base[row].append(np.where(new <= SENTINEL, -np.inf, new))
            if (count := len(base[row]) * FIRST_DRAWS) < wanted[row]:
                continue
            wanted[row] = 0
            found = _checked_estimate(np.concatenate(base[row]), series[row], highest[row])
            if found and found.std_error > tolerance and count < MOST_DRAWS:
                wanted[row] = min(count * growth_to_reach(tolerance, found.std_error), MOST_DRAWS)
            elif found and found.std_error <= tolerance:
                draws = drawn.take((place, resample(rng, base[row][-1], KEPT_DRAWS)))
                if _is_sound(stack, fits.model[row], draws):
                    passed[int(fits.model[row])] = found, draws.state
    if not passed:
        return {}
    reported = stack.report(np.array(list(passed)), np.stack([each[1] for each in passed.values()]))
    peaks = stack.report(
        np.array(list(passed)), fits.mean[np.searchsorted(fits.model, list(passed)), None]
    )
    return {
        model: Result(
            found.value,
            found.monte_carlo_error,
            found.quadrature_error,
            draws=take(reported, place),
            chains=1,
            leading_leg=REFERENCE,
            search_starts=2 * ROWS,
            modes_found=1,
            modes=(ModeResult(take(peaks, (place, 0)), 1.0),),
            search=Search(2 * ROWS, _ranked_points(stack)),
            evaluations=int(stack.evaluations[model]),
        )
        for place, (model, (found, _)) in enumerate(passed.items())
    }


def _checked_estimate(
    base: np.ndarray, series: np.ndarray, highest_witness: float
) -> Estimate | None:
    """None also if the model failed anywhere, since a full run judges whether that matters."""
    if not ((base < np.inf).all() and np.isfinite(series).all()):
        return None
    if not effective_share(base) > thresholds.MIN_SHORT_RUN_SHARE:
        return None
    found = estimate(_LADDER, base, series)
    stranded = highest_witness > found.value + thresholds.ABOVE_BULK
    return None if stranded or series_problems(REFERENCE, _LADDER, found, SWEEPS, ROWS) else found


def _is_sound(stack: Stack, model: int, draws: Particles) -> bool:
    """Whether a model passes the checks that a full run makes at posterior draws."""
    one = np.array([model])
    try:
        check_saturation(
            draws.state,
            lambda states: tuple(stack.evaluate_raw(one, states[None]).model_terms[0].T),
            lambda states: take(stack.report(one, states[None]), 0),
        )
    except ModelError:
        return False
    return not plain_evaluation_problems(stack.sampler, stack.data(model), draws)
