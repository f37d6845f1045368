"""The search for modes, which feeds the reference and sets the prior leg's basis."""

from __future__ import annotations

import math

import numpy as np

from jti.modes.atlas import Atlas
from jti.modes.exploring import explore
from jti.modes.laplace import shared_basis
from jti.modes.recapture import anneal_until_recaptured
from jti.modes.surprise import points_to_rank, surprising_points
from jti.modes.symmetry import find_symmetry
from jti.references.gaussian import robust_scale
from jti.runtime.particles import Particles
from jti.tempering.sampler import ALWAYS_DENSE, PRIOR_PATH, Sampler

WIDEST_IF_IMPROPER = 1e12  # a stand-in's scale says nothing of the data's units
CLIMBS = 32
CHORD_ENDS = 512
MAX_SEARCHES = 12
BARREN_SEARCHES = 3
# A reference holds every copy of a mode under so many labels. Under more it keeps one labelling.
MAX_COPIED_LABELS = 3
_DISTINCT = 2.0  # in standard deviations, between two labels' blocks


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


def merge_copies(
    sampler: Sampler, atlas: Atlas, prior_states: np.ndarray, declared: int | None = None
) -> None:
    """Under many labels, lists each mode once.

    Labels that are not `declared` count only if the top mode tells them all apart. Identical,
    independent coordinates can change places too, but most of their copies coincide.
    """
    if atlas.symmetry or len(atlas.modes) < 2 or len(atlas.scale) > ALWAYS_DENSE:
        return

    def suits(alike: np.ndarray) -> bool:
        return len(alike) == declared if declared else len(alike) > MAX_COPIED_LABELS

    if (symmetry := find_symmetry(sampler, prior_states, atlas.places, suits)) is None:
        return
    top = atlas.heaviest
    centres, scales = top.shape.mean[symmetry.blocks], top.shape.scales[symmetry.blocks]
    apart = np.abs(centres[:, None] - centres) > _DISTINCT * np.hypot(scales[:, None], scales)
    if declared or (not top.curved and (apart.any(2) | np.eye(len(centres), dtype=bool)).all()):
        gaps = np.diff(np.sort(centres, 0), axis=0) / np.median(scales, 0)
        atlas.merge_copies(symmetry, int(np.median(gaps, 0).argmax()))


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
        merge_copies(sampler, atlas, pool)
        known = atlas.pieces
        if not 0 < known < atlas.capacity:
            break
        each = max(_climbs(effort) // 2, known * min(attempt, 1))
        surprising = surprising_points(sampler, atlas, pool, points, each)
        # Some starts are blind, since a heavy tail is surprising everywhere.
        explore(sampler, atlas, np.concatenate([surprising, blind[:each]]))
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
