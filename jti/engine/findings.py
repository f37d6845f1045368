"""What a result says of the search: the modes that it found, and how far it reached."""

from __future__ import annotations

import math

import numpy as np
from scipy.sparse.csgraph import connected_components

from jti.modes.atlas import Atlas, Mode
from jti.references.seams import Seams
from jti.references.warp import Warp
from jti.results.result import ModeResult, Search
from jti.runtime.particles import Particles
from jti.support.trees import take
from jti.tempering.sampler import Sampler

_DOF = 10  # a draw goes to the mode that explains it best as a t density, so tails go to wide ones
_SAME_PEAK = 4.0  # in standard deviations; a part that is further from the top holds nothing


def search_of(atlases: list[Atlas]) -> Search:
    return Search(
        sum(atlas.starts for atlas in atlases),
        sum(atlas.ranked for atlas in atlases),
        sum(atlas.annealed for atlas in atlases),
        sum(atlas.recaptures for atlas in atlases),
    )


def modes_of(
    sampler: Sampler, atlas: Atlas, draws: Particles, warp: Warp | None
) -> tuple[ModeResult, ...]:
    """Heaviest first. All points on ridges are one piece of mass, placed at the highest, and so
    are the parts of a peak that the warp's seams have joined.
    """
    modes = sorted(atlas.significant(), key=lambda mode: -mode.height)
    if not modes or not draws.length:
        return ()
    ridge = next((place for place, mode in enumerate(modes) if mode.curved), 0)
    piece = np.array([ridge if mode.curved else place for place, mode in enumerate(modes)])
    if warp and warp.seams:
        piece = piece[_highest_across_seams(modes, warp.seams)]
    states = atlas.in_order(draws.state)
    owners = piece[np.argmax([_explained(mode, states) for mode in modes], 0)]
    shares = np.bincount(owners, minlength=len(modes)) / draws.length
    for place in np.flatnonzero(shares == 0):  # too light for any draw, so the Laplace fit tells
        shares[place] = min(math.exp(modes[place].log_mass - atlas.log_mass), 1 / draws.length)
    kept = sorted(set(piece), key=lambda place: -shares[place])
    places = sampler.report(np.array([modes[place].shape.mean for place in kept]))
    return tuple(
        ModeResult(take(places, row), float(shares[place] / shares[kept].sum()))
        for row, place in enumerate(kept)
    )


def _highest_across_seams(modes: list[Mode], seams: Seams) -> np.ndarray:
    """For each of `modes`, which are highest first, the first that is part of the same peak."""
    means = np.array([mode.shape.mean for mode in modes])
    scales = np.array([mode.shape.scales for mode in modes])
    angles, others = seams.angles(means), ~seams.members.any(0)
    widths = (seams.angles(means + scales) - seams.angles(means - scales)) / 2
    turns, widths = np.abs(angles[:, None] - angles), np.hstack([widths, scales[:, others]])
    gaps = np.dstack([np.minimum(turns, 1 - turns), np.abs(means[:, None] - means)[..., others]])
    near = (gaps < _SAME_PEAK * np.hypot(widths[:, None], widths)).all(2)
    labels = connected_components(near & (turns > 0.5).any(2))[1]
    return (labels[:, None] == labels).argmax(1)


def _explained(mode: Mode, states: np.ndarray) -> np.ndarray:
    distances = mode.shape.squared_distance(states)
    return mode.height - (_DOF + states.shape[1]) / 2 * np.log1p(distances / _DOF)
