"""Keeping one of the K! copies of a posterior whose blocks of coordinates can change places.

The density is weighted by K! r, where r is the chance that a randomised matching leaves every block
in its place. Over a state's relabellings r sums to 1, so the evidence is unchanged.
"""

from __future__ import annotations

import math
from types import ModuleType
from typing import NamedTuple

import numpy as np

from jti.references.gaussian import Gaussian
from jti.references.relabelling import Symmetry

_STEEPNESS = 4.0  # with which a score falls as a Gaussian's of variance 1/2, near its centre


class Labelling(NamedTuple):
    """Each place in turn chooses, among the blocks left, one that is like its own centre."""

    symmetry: Symmetry
    centres: np.ndarray
    scales: np.ndarray

    def log_weight(self, states: np.ndarray, xp: ModuleType = np) -> np.ndarray:
        count = len(self.centres)
        scores = xp.where(np.tri(count, dtype=bool).T, self._scores(states), -np.inf)
        scores = scores - scores.max(-1, keepdims=True)
        chances = xp.diagonal(scores, 0, -2, -1) - xp.log(xp.exp(scores).sum(-1))
        return math.lgamma(count + 1) + chances.sum(-1)

    def matchings(self, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """An order for each state, drawn with the chance r that it would give."""
        scores = np.nan_to_num(self._scores(states))
        scores += rng.gumbel(size=scores.shape)
        orders = np.zeros(scores.shape[:2], int)
        for place in range(len(self.centres)):
            orders[:, place] = scores[:, place].argmax(1)
            scores[np.arange(len(states)), :, orders[:, place]] = -np.inf
        return orders

    def matched(self, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.symmetry.relabelled(states, self.matchings(states, rng))

    def _scores(self, states: np.ndarray) -> np.ndarray:
        """By place and block. They fall slowly, so that a narrow coordinate outvotes an angle."""
        offsets = states[..., None, self.symmetry.blocks] - self.centres[:, None]
        return -_STEEPNESS * ((1 + (offsets / self.scales[:, None]) ** 2) ** 0.25).sum(-1)


def labelling_at(shape: Gaussian, symmetry: Symmetry) -> Labelling:
    """The best measured blocks choose first, so one that the data ignore takes what is left."""
    blocks = symmetry.blocks[np.argsort(np.log(shape.scales[symmetry.blocks]).sum(1))]
    return Labelling(symmetry._replace(blocks=blocks), shape.mean[blocks], shape.scales[blocks])
