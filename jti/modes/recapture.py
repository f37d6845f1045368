"""The search of a rugged surface, which ends when fresh chains find nothing new."""

from __future__ import annotations

import math

import numpy as np

from jti.checks.thresholds import RECAPTURES
from jti.modes import ruggedness
from jti.modes.aliases import scan_for_peaks, unrest
from jti.modes.atlas import Atlas, Mode
from jti.modes.climb import climb_from
from jti.modes.coordinate_annealing import anneal_coordinates
from jti.modes.exploring import POSTERIOR, climb_and_fit
from jti.modes.symmetry import find_symmetry
from jti.support.budgets import USUAL_CHAINS
from jti.tempering.sampler import ALWAYS_DENSE, Sampler

# About half of one in `cells` jumps lands on a given peak with the other coordinates fit to use.
EVALUATIONS_PER_CELL = 12
_SHORT_OF_THE_TOP = 2.0  # nats by which a climb along a ridge may stop short
# The seams of angles cut a peak into pieces, which are lower by as much as the prior thins there.
_PIECE_NATS, _PEAK_WIDTHS = 6.0, 4.0
RIVALRY = 15.0  # in nats; aliases come in families, so one with weight has cousins within this
MAX_SCANS, SCAN_CLIMBS = 8, 64
BARREN_SHARE = 0.002  # of the mass; a peak that is lost with less is within any run's error
SMOOTH_JUMPS = 0.2  # the share of jumps that go to the coordinates that are not rugged
SMOOTH_CELLS = 10  # about how many of a smooth coordinate's posteriors fit in its prior
RUGGED_CLIMB_STEPS = 200
# The length of each annealing, and its teams' size. Lone chains show more of the lesser peaks.
ANNEALINGS = ((1, 1), (1, 1), (1, 16), (2, 16), (2, 16), (4, 16), (8, 16))
_OUT_OF_REACH = 50.0  # nats below the best end, which no climb makes up


def anneal_until_recaptured(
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
    if atlas.symmetry is None and (
        symmetry := find_symmetry(
            sampler, prior_states, atlas.places, lambda alike: cells[alike].any()
        )
    ):
        cells[symmetry.blocks] = cells[symmetry.blocks].max(0)
        atlas.merge_copies(symmetry, int(cells[symmetry.blocks[0]].argmax()))
    atlas.cells = float(cells.sum())
    atlas.jump_odds = jump_odds = cells + SMOOTH_JUMPS * cells.mean()
    settling = 128 * min(len(cells), 16)
    steps = effort * max(settling, EVALUATIONS_PER_CELL * cells.sum() / USUAL_CHAINS)
    for attempt, (length, team) in enumerate(ANNEALINGS):
        depth = max(atlas.optima) - float(np.median(list(atlas.optima)))
        ends = anneal_coordinates(
            sampler, atlas.scale, jump_odds, depth, math.ceil(steps * length), team
        )
        known, mass = list(atlas.modes), atlas.sure_log_mass
        ends, heights = _climb_from_ends(sampler, atlas, ends, cells)
        news = _is_news(atlas, known, mass, ends, heights, cells > 0)
        top = atlas.heaviest
        found = _at_peak(top, ends, heights, cells > 0) | (heights > top.height - _SHORT_OF_THE_TOP)
        hits = int(found.reshape(-1, team).any(1).sum())
        atlas.annealed += len(ends)
        atlas.recaptures = 0 if news else atlas.recaptures + hits
        # Among many peaks of like mass, no one need be found again.
        atlas.recaptured = bool(
            not news and (hits >= RECAPTURES or top.log_mass < atlas.log_mass - 2)
        )
        # Lone chains can all stop at the first of two planets, and so agree.
        deep = team > 1 or np.count_nonzero(cells) == 1
        if attempt > 0 and deep and atlas.recaptured:
            break
    if _has_rivals(sampler, atlas, cells > 0):
        _scan_until_barren(sampler, atlas, cells, effort, prior_states)
    return True


def _scan_until_barren(
    sampler: Sampler, atlas: Atlas, cells: np.ndarray, effort: float, prior_states: np.ndarray
) -> None:
    """Each scan starts from another of the heaviest peaks, and climbs only those that are new.

    A lone rugged coordinate keeps nothing of the peak that its scan starts from. Such scans can
    then recapture a top that stands too little above the floor to attract annealed chains.
    """
    rugged, hits = cells > 0, 0
    lone = rugged.sum() == 1
    for attempt in range(MAX_SCANS):
        known = sorted(atlas.modes, key=lambda mode: -mode.log_mass)
        top, start = known[0], known[attempt % min(atlas.pieces, len(known))]
        peaks, odds = [mode for mode in known if not mode.curved], unrest(known)
        for coordinate in np.flatnonzero(rugged).tolist():
            fineness = effort * cells[coordinate]
            found = scan_for_peaks(
                sampler, start.shape.mean, coordinate, fineness, prior_states, odds
            )
            found = atlas.in_order(found)
            hits += start is not top and bool(_on_peak(top, found[:SCAN_CLIMBS], rugged).any())
            for mode in peaks:
                found = found[~_on_peak(mode, found, rugged)]
            if len(found):
                _climb_from_ends(sampler, atlas, found[:SCAN_CLIMBS], cells)
        new = [mode.log_mass for mode in atlas.modes if mode not in known and not mode.curved]
        barren = max(new, default=-math.inf) < atlas.sure_log_mass + math.log(BARREN_SHARE)
        hits *= atlas.heaviest is top
        atlas.recaptured |= bool(lone and barren and hits >= RECAPTURES)
        if barren and (atlas.recaptured or not lone):
            return


def _has_rivals(sampler: Sampler, atlas: Atlas, rugged: np.ndarray) -> bool:
    """Whether another peak is so near the top that there may be more of some weight."""
    states = atlas.in_order(np.array(list(atlas.optima.values())))
    levels, top = np.array(list(atlas.optima)), atlas.heaviest
    [top_likelihood] = sampler.evaluate(top.shape.mean[None]).log_likelihood
    elsewhere = ~_on_peak(top, states, rugged)
    return bool((levels[elsewhere] > top_likelihood - RIVALRY).any())


def _on_peak(mode: Mode, states: np.ndarray, rugged: np.ndarray) -> np.ndarray:
    """A peak is known by its rugged coordinates. Chains at β = 1 will find the rest of it."""
    near = np.abs(states - mode.shape.mean) < _PEAK_WIDTHS * mode.shape.scales
    return near[:, rugged].all(1)


def _at_peak(mode: Mode, states: np.ndarray, heights: np.ndarray, rugged: np.ndarray) -> np.ndarray:
    """On it, and about as high."""
    return _on_peak(mode, states, rugged) & (np.abs(heights - mode.height) < _PIECE_NATS)


def _is_news(
    atlas: Atlas,
    known: list[Mode],
    known_mass: float,
    ends: np.ndarray,
    heights: np.ndarray,
    rugged: np.ndarray,
) -> bool:
    """Whether peaks that were not `known` are higher than those, or add to their mass."""

    def unknown(states: np.ndarray, heights: np.ndarray) -> np.ndarray:
        return ~np.any([_at_peak(mode, states, heights, rugged) for mode in known], 0)

    if (unknown(ends, heights) & (heights > max(mode.height for mode in known) + 1)).any():
        return True
    # Points on a ridge add up without end, so for them only a greater height is news.
    fresh = unknown(atlas.places, np.array([mode.height for mode in atlas.modes]))
    masses = [mode.log_mass for mode, new in zip(atlas.modes, fresh) if new and not mode.curved]
    return np.logaddexp.reduce([known_mass, *masses]) > max(known_mass + 0.1, atlas.log_mass - 2)


def _climb_from_ends(
    sampler: Sampler, atlas: Atlas, ends: np.ndarray, cells: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Adds the modes above annealed chains to the atlas. Returns each chain's top and height."""
    heights, ends = sampler.evaluate(ends).log_posterior, ends.copy()
    near = heights >= heights.max() - _OUT_OF_REACH
    # In the prior's units a narrow peak is so ill-conditioned that a climb stops short.
    unit = atlas.scale / np.maximum(cells / SMOOTH_CELLS, 1)
    weights = np.tile(POSTERIOR, (near.sum(), 1))
    tops = climb_from(sampler, ends[near], weights, unit, RUGGED_CLIMB_STEPS)
    found = climb_and_fit(sampler, atlas, tops)[1]
    ends[near], heights[near] = found.state, found.log_posterior
    return ends, heights
