"""The search for modes, which feeds the reference and sets the prior leg's basis."""

from __future__ import annotations

import math

import numpy as np

from jti.checks.thresholds import NEGLIGIBLE, RECAPTURES
from jti.modes import ruggedness
from jti.modes.atlas import Atlas, Mode
from jti.modes.climb import climb_from
from jti.modes.coordinate_annealing import anneal_coordinates
from jti.modes.laplace import fit_mode, needs_dense_basis, shared_basis
from jti.modes.surprise import points_to_rank, surprising_points
from jti.references.gaussian import Gaussian, robust_scale
from jti.runtime.particles import Particles
from jti.support.budgets import USUAL_CHAINS
from jti.tempering.sampler import ALWAYS_DENSE, PRIOR_PATH, Sampler

WIDEST_IF_IMPROPER = 1e12  # a stand-in's scale says nothing of the data's units
CLIMBS = 32
CHORD_ENDS = 512
MAX_SEARCHES = 12
BARREN_SEARCHES = 3
MAX_FAILED_FITS = 4
MAX_RIDGE_POINTS = 16  # they serve only as starts for chains
# About half of one in `cells` jumps lands on a given peak with the other coordinates fit to use.
EVALUATIONS_PER_CELL = 12
_SHORT_OF_THE_TOP = 2.0  # nats by which a climb along a ridge may stop short
SMOOTH_JUMPS = 0.2  # the share of jumps that go to the coordinates that are not rugged
ANNEALING_LENGTHS = (1, 1, 2, 4, 8)
_POSTERIOR, _LIKELIHOOD = np.array([1.0, 1.0, 0.0]), np.array([0.0, 1.0, 0.0])
_ALONG_CHORD = np.array([0.02, 0.1, 0.3, 0.6])[:, None, None]


def begin_search(
    sampler: Sampler, prior_draws: Particles, effort: float, *, improper: bool
) -> Atlas:
    """Climbs from a few prior draws, and takes the basis from the heaviest mode."""
    usable, size = prior_draws.usable(), sampler.density.size
    scale = robust_scale(usable.state[:512].astype(float))[1]
    scale = np.where(scale > 0, scale, 1.0)
    atlas = Atlas(scale, sampler.basis(PRIOR_PATH))
    if improper:
        atlas.widest = WIDEST_IF_IMPROPER
    # A Gaussian's peak is half a nat a dimension above its draws.
    atlas.densest_prior = float(np.quantile(usable.log_prior, 0.999)) + 2 * size + 10
    atlas.concave = sampler.plan.uses_gradients and _is_concave(usable.take(slice(CHORD_ENDS)))
    if not sampler.density.normalized:
        atlas.log_prior_mass = float(np.median(usable.log_prior) + np.log(10 * scale).sum())
    explore(sampler, atlas, usable.state[: _climbs(effort)], first=True)
    if atlas.modes and not atlas.heaviest.curved:
        atlas.basis = shared_basis(sampler, atlas.heaviest)
    return atlas


def _is_concave(draws: Particles) -> bool:
    """Whether every draw lies under the tangent plane at every other: evidence of one mode."""
    heights, slopes = draws.log_posterior, draws.posterior_gradient
    with np.errstate(all="ignore"):
        planes = (heights - np.vecdot(slopes, draws.state))[:, None] + slopes @ draws.state.T
        return bool((heights <= planes + 1e-6 * (1 + np.abs(planes))).all())


def widen_search(
    sampler: Sampler, atlas: Atlas, prior_draws: Particles, tempered: np.ndarray, effort: float
) -> None:
    """Climbs from the points that known modes explain worst, until that finds nothing new.

    A second mode is a sign of more, and earns more rounds.
    """
    pool = prior_draws.state[np.isfinite(prior_draws.state).all(1)]
    if _anneal_until_recaptured(sampler, atlas, pool, effort):
        return
    optima = len(atlas.optima)
    blind, barren = tempered, 0
    points = points_to_rank(
        sampler.plan,
        effort,
        sampler.budget.max_evaluations,
        concave=atlas.concave and not atlas.optima,
    )
    for attempt in range(MAX_SEARCHES):
        known = atlas.pieces
        if not 0 < known < atlas.capacity:
            break
        each = max(_climbs(effort) // 2, known * min(attempt, 1))
        surprising = surprising_points(sampler, atlas, pool, points)
        # Half the starts are blind, since a heavy tail is surprising everywhere.
        explore(sampler, atlas, np.concatenate([surprising[:each], blind[:each]]))
        barren = barren + 1 if atlas.pieces <= known else 0
        if barren >= (1 if len(atlas.modes) == 1 else BARREN_SEARCHES):
            break
        pool = sampler.draw_prior_states(len(prior_draws.state))
        pool = pool[np.isfinite(pool).all(1)]
        blind = pool[: max(each, 2 * known)]
    if len(atlas.optima) > optima:
        _anneal_until_recaptured(sampler, atlas, pool, effort)


def _climbs(effort: float) -> int:
    return 2 * math.ceil(effort * CLIMBS / 2)


def _anneal_until_recaptured(
    sampler: Sampler, atlas: Atlas, prior_states: np.ndarray, effort: float
) -> bool:
    """On a rugged surface, runs ever longer chains until fresh ones find what the last found.

    Returns whether the surface is rugged.
    """
    if not atlas.optima or len(atlas.scale) > ALWAYS_DENSE:
        return False
    cells = ruggedness.cells(sampler, atlas, prior_states)
    if not cells.any():
        return False
    jump_odds = cells + SMOOTH_JUMPS * cells.mean()
    settling = 128 * min(len(cells), 16)
    steps = effort * max(settling, EVALUATIONS_PER_CELL * cells.sum() / USUAL_CHAINS)
    for attempt, length in enumerate(ANNEALING_LENGTHS):
        depth = max(atlas.optima) - float(np.median(list(atlas.optima)))
        ends = anneal_coordinates(sampler, atlas.scale, jump_odds, depth, math.ceil(steps * length))
        highest, mass = max(mode.height for mode in atlas.modes), atlas.sure_log_mass
        heights = _explore(sampler, atlas, ends)[1].log_posterior
        # Points on a ridge add up without end, so for them only a greater height is news.
        news = heights.max() > highest + 1 or atlas.sure_log_mass > max(
            mass + 0.1, atlas.log_mass - 2
        )
        # Among many peaks of like mass, no one need be found again.
        top = atlas.heaviest
        hits = int((heights > top.height - _SHORT_OF_THE_TOP).sum())
        again, atlas.annealed = hits >= RECAPTURES, atlas.annealed + len(ends)
        atlas.recaptures = 0 if news else atlas.recaptures + hits
        atlas.recaptured = bool(not news and (again or top.log_mass < atlas.log_mass - 2))
        if attempt > 0 and atlas.recaptured:
            break
    return True


def explore(
    sampler: Sampler, atlas: Atlas, starts: np.ndarray, *, first: bool = False
) -> list[Mode]:
    """Climbs from `starts`; adds the modes that are new to the atlas, and returns them."""
    if not sampler.plan.uses_gradients or len(starts) == 0:
        return []
    if first:  # the prior can steer every climb past a spike in the likelihood
        mixed = np.where(np.arange(len(starts))[:, None] % 2, _LIKELIHOOD, _POSTERIOR)
        starts = climb_from(sampler, starts, mixed, atlas.scale)
    return _explore(sampler, atlas, starts, first=first)[0]


def _explore(
    sampler: Sampler, atlas: Atlas, starts: np.ndarray, *, first: bool = False
) -> tuple[list[Mode], Particles]:
    atlas.starts += len(starts)
    states = climb_from(sampler, starts, np.tile(_POSTERIOR, (len(starts), 1)), atlas.scale)
    ends = sampler.evaluate(states)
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
    failures = 0
    for index in np.argsort(-heights):
        most_mass = ends.log_likelihood[index] + atlas.log_prior_mass
        if not pending[index] or most_mass < atlas.sure_log_mass - NEGLIGIBLE:
            continue
        if failures >= MAX_FAILED_FITS:
            break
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


def _note_optima(sampler: Sampler, atlas: Atlas, ends: Particles) -> None:
    """Records the ends that a dip cuts off from the heaviest mode."""
    top = atlas.heaviest
    ends = ends.take(~top.covers(ends.state, ends.log_posterior))
    if ends.length == 0:
        return
    chords = ends.state + _ALONG_CHORD * (top.shape.mean - ends.state)
    along = sampler.evaluate(chords.reshape(-1, len(atlas.scale))).log_posterior
    apart = along.reshape(len(chords), -1).min(0) < np.minimum(ends.log_posterior, top.height) - 0.5
    for level, state in zip(ends.log_likelihood[apart], ends.state[apart]):
        atlas.add_optimum(float(level), state.astype(float))
