"""Finding blocks of coordinates that can change places, as a model's planets or components can."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from jti.references.relabelling import Simplex, Symmetry
from jti.tempering.sampler import Sampler

_TRIED = 32  # prior draws on which a symmetry must hold, besides the modes
_SIMPLEX_PROBES, _SAME_RATIO = 4, 1e-2  # loose, since every candidate is then tested
_Slopes = Callable[[np.ndarray], np.ndarray]


def find_symmetry(
    sampler: Sampler,
    prior_states: np.ndarray,
    modes: np.ndarray,
    suits: Callable[[np.ndarray], bool],
) -> Symmetry | None:
    """`suits` says whether coordinates that are alike could be one of each label's."""
    states = np.vstack([prior_states[:_TRIED], *[modes[:_TRIED]] * 4])
    # Weights come first, since all but the last of PyMC's could pass for part of a block.
    for simplex in [*_simplices(sampler), None]:
        for blocks in _blocks(partial(_slopes, sampler, simplex), prior_states, suits):
            if simplex and len(blocks) != len(simplex.coordinates) + 1:
                continue
            moved = Symmetry(blocks, simplex).shuffled(states, sampler.rng)
            if _alike(*(sampler.evaluate(part).model_terms for part in (states, moved))).all():
                return Symmetry(blocks, simplex)
    return None


def _blocks(
    slopes_at: _Slopes, prior_states: np.ndarray, suits: Callable[[np.ndarray], bool]
) -> Iterator[np.ndarray]:
    """Candidates, with a row of coordinates for each label."""
    classes = _classes(slopes_at, prior_states)
    for first in classes:
        if len(first) < 2 or not suits(first):
            continue
        # Moving one member singles out the rest of its block.
        probes = np.tile(_levelled(prior_states[-1], classes), (len(first), 1))
        probes[range(len(first)), first] = prior_states[-2, first[0]]
        slopes = slopes_at(probes)
        columns = [members[_singled_out(slopes[:, members])] for members in classes]
        blocks = np.array([column for column in columns if len(set(column)) == len(first)]).T
        if blocks.size:
            yield blocks


def _simplices(sampler: Sampler) -> Iterator[Simplex]:
    """Runs of coordinates whose prior has the slopes of a symmetric Dirichlet of 3 or more."""
    size = sampler.density.size
    states = sampler.rng.standard_normal((_SIMPLEX_PROBES, size))
    found = sampler.evaluate_raw(states).prior_gradient
    for count, is_sticks in itertools.product(range(size // 2, 1, -1), (True, False)):
        runs = np.arange(size - count + 1)[:, None] + np.arange(count)
        chart = Simplex(np.arange(count), np.array(is_sticks))
        expected = chart.slopes_of_log_product(states[:, runs].reshape(-1, count))
        with np.errstate(all="ignore"):
            ratios = found[:, runs] / expected.reshape(-1, *runs.shape)
            matching = (np.ptp(ratios, (0, 2)) < _SAME_RATIO * ratios.min((0, 2))).nonzero()[0]
        yield from (chart._replace(coordinates=runs[place]) for place in matching)


def _alike(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    rounding = np.finfo(one.dtype).eps ** 0.6
    return np.isclose(one, other, rtol=rounding, atol=rounding).all(-1)


def _slopes(sampler: Sampler, simplex: Simplex | None, states: np.ndarray) -> np.ndarray:
    """By state, coordinate and term, with any weights made equal."""
    if simplex:
        states = states.copy()
        states[:, simplex.coordinates] = 0
    return sampler.evaluate_raw(states).model_gradients.swapaxes(1, 2)


def _levelled(state: np.ndarray, classes: list[np.ndarray]) -> np.ndarray:
    levelled = state.copy()
    for members in classes:
        levelled[members] = state[members[0]]
    return levelled


def _classes(slopes_at: _Slopes, prior_states: np.ndarray) -> list[np.ndarray]:
    """Coordinates that have the same slopes wherever they are equal."""
    kinds = np.zeros(prior_states.shape[1], int)
    for count, draw in zip((1, 2, 2), prior_states):  # the prior first, which tells their units
        slopes = slopes_at(draw[None, kinds])[0, :, :count]
        same = _alike(slopes[:, None], slopes) & (kinds[:, None] == kinds)
        kinds = (same | np.eye(len(kinds), dtype=bool)).argmax(1)
    return [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]


def _singled_out(slopes: np.ndarray) -> np.ndarray:
    """By probe, the member whose slopes are those of the odd one out in the first probe."""
    alone = _alike(slopes[0, :, None], slopes[0]).sum(1) == 1
    odd = np.argmax(alone & ~_alike(slopes[0], slopes[1]))
    return _alike(slopes, slopes[0, odd]).argmax(1)
