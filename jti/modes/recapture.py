"""The search of a rugged surface, which ends when fresh chains find nothing new."""

from __future__ import annotations

import math

import numpy as np

from jti.checks.thresholds import RECAPTURES
from jti.modes import ruggedness
from jti.modes.atlas import Atlas
from jti.modes.climb import climb_from
from jti.modes.coordinate_annealing import anneal_coordinates
from jti.modes.exploring import POSTERIOR, climb_and_fit
from jti.support.budgets import USUAL_CHAINS
from jti.tempering.sampler import ALWAYS_DENSE, Sampler

# About half of one in `cells` jumps lands on a given peak with the other coordinates fit to use.
EVALUATIONS_PER_CELL = 12
_SHORT_OF_THE_TOP = 2.0  # nats by which a climb along a ridge may stop short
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
    jump_odds = cells + SMOOTH_JUMPS * cells.mean()
    settling = 128 * min(len(cells), 16)
    steps = effort * max(settling, EVALUATIONS_PER_CELL * cells.sum() / USUAL_CHAINS)
    for attempt, (length, team) in enumerate(ANNEALINGS):
        depth = max(atlas.optima) - float(np.median(list(atlas.optima)))
        ends = anneal_coordinates(
            sampler, atlas.scale, jump_odds, depth, math.ceil(steps * length), team
        )
        highest, mass = max(mode.height for mode in atlas.modes), atlas.sure_log_mass
        heights = _climb_from_ends(sampler, atlas, ends, cells).reshape(-1, team).max(1)
        # Points on a ridge add up without end, so for them only a greater height is news.
        news = heights.max() > highest + 1 or atlas.sure_log_mass > max(
            mass + 0.1, atlas.log_mass - 2
        )
        top = atlas.heaviest
        hits = int((heights > top.height - _SHORT_OF_THE_TOP).sum())
        atlas.annealed += len(ends)
        atlas.recaptures = 0 if news else atlas.recaptures + hits
        # Among many peaks of like mass, no one need be found again.
        atlas.recaptured = bool(
            not news and (hits >= RECAPTURES or top.log_mass < atlas.log_mass - 2)
        )
        if attempt > 0 and atlas.recaptured:
            break
    return True


def _climb_from_ends(
    sampler: Sampler, atlas: Atlas, ends: np.ndarray, cells: np.ndarray
) -> np.ndarray:
    """Adds the modes above annealed chains to the atlas, and returns each chain's height."""
    heights = sampler.evaluate(ends).log_posterior
    near = heights >= heights.max() - _OUT_OF_REACH
    # In the prior's units a narrow peak is so ill-conditioned that a climb stops short.
    unit = atlas.scale / np.maximum(cells / SMOOTH_CELLS, 1)
    weights = np.tile(POSTERIOR, (near.sum(), 1))
    tops = climb_from(sampler, ends[near], weights, unit, RUGGED_CLIMB_STEPS)
    heights[near] = climb_and_fit(sampler, atlas, tops)[1].log_posterior
    return heights
