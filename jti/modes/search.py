"""The search for modes, which feeds the reference and sets the prior leg's basis."""

from __future__ import annotations

import math

import numpy as np

from jti.modes.atlas import Atlas
from jti.modes.exploring import explore
from jti.modes.laplace import shared_basis
from jti.modes.recapture import anneal_until_recaptured
from jti.modes.surprise import points_to_rank, surprising_points
from jti.modes.symmetry import find_blocks
from jti.references.gaussian import robust_scale
from jti.runtime.particles import Particles
from jti.tempering.sampler import ALWAYS_DENSE, PRIOR_PATH, Sampler

WIDEST_IF_IMPROPER = 1e12  # a stand-in's scale says nothing of the data's units
CLIMBS = 32
CHORD_ENDS = 512
MAX_SEARCHES = 12
BARREN_SEARCHES = 3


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


def merge_declared_copies(
    sampler: Sampler, atlas: Atlas, prior_draws: Particles, labels: int
) -> None:
    """If the labels move whole coordinates, and not a simplex's, each mode is listed once."""
    if len(atlas.modes) < 2 or len(atlas.scale) > ALWAYS_DENSE:
        return
    blocks = find_blocks(sampler, prior_draws.usable().state, atlas.places, labels)
    if blocks is not None:
        shape = atlas.heaviest.shape
        gaps = np.diff(np.sort(shape.mean[blocks], 0), axis=0) / np.median(shape.scales[blocks], 0)
        atlas.merge_copies(blocks, int(np.median(gaps, 0).argmax()))


def widen_search(
    sampler: Sampler, atlas: Atlas, prior_draws: Particles, tempered: np.ndarray, effort: float
) -> None:
    """Climbs from the points that known modes explain worst, until that finds nothing new.

    A second mode is a sign of more, and earns more rounds.
    """
    pool = _finite(prior_draws.state)
    if anneal_until_recaptured(sampler, atlas, pool, effort):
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
        pool = _finite(sampler.draw_prior_states(len(prior_draws.state)))
        blind = pool[: max(each, 2 * known)]
    if len(atlas.optima) > optima:
        anneal_until_recaptured(sampler, atlas, pool, effort)


def _finite(states: np.ndarray) -> np.ndarray:
    finite = np.isfinite(states).all(1)
    return states if finite.all() else states[finite]


def _climbs(effort: float) -> int:
    return 2 * math.ceil(effort * CLIMBS / 2)
