"""Changing the labels of a model's components, in its unconstrained coordinates."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, log_softmax

from jti.references.gaussian import Gaussian

_NUDGE = 1e-4  # in standard deviations, for the slopes of a change of labels


class Simplex(NamedTuple):
    """The K weights of the labels, held in K - 1 coordinates. Zeros give equal weights.

    In either chart the Jacobian is the weights' product, so reordering them keeps volumes.
    """

    coordinates: np.ndarray
    is_sticks: np.ndarray  # as in NumPyro; or else PyMC's log weights less their mean

    def log_weights(self, states: np.ndarray) -> np.ndarray:
        free = states[:, self.coordinates]
        if not self.is_sticks:
            return log_softmax(np.column_stack([free, -free.sum(1)]), 1)
        logits, zeros = free - self._offsets, np.zeros(len(free))
        left = np.column_stack([zeros, log_expit(-logits).cumsum(1)])
        return left + np.column_stack([log_expit(logits), zeros])

    def free(self, log_weights: np.ndarray) -> np.ndarray:
        if not self.is_sticks:
            return (log_weights - log_weights.mean(1, keepdims=True))[:, :-1]
        later = np.logaddexp.accumulate(log_weights[:, :0:-1], 1)[:, ::-1]
        return log_weights[:, :-1] - later + self._offsets

    def slopes_of_log_product(self, states: np.ndarray) -> np.ndarray:
        weights, count = np.exp(self.log_weights(states)), len(self.coordinates) + 1
        if not self.is_sticks:
            return count * (weights[:, -1:] - weights[:, :-1])
        shares = expit(states[:, self.coordinates] - self._offsets)
        return 1 - shares * np.arange(count, 1, -1)

    @property
    def _offsets(self) -> np.ndarray:
        return np.log(np.arange(len(self.coordinates), 0, -1))


class Symmetry(NamedTuple):
    """A row of coordinates for each label. Any weights are in the order of those coordinates."""

    blocks: np.ndarray
    simplex: Simplex | None = None

    def relabelled(self, states: np.ndarray, orders: np.ndarray) -> np.ndarray:
        """Each state with block `orders[k]` moved to place k."""
        moved = states.copy()
        moved[:, self.blocks] = np.take_along_axis(states[:, self.blocks], orders[..., None], 1)
        if self.simplex:
            rows = self.blocks.min(1).argsort()  # by weight
            sources = rows.argsort()[orders[:, rows]]
            with np.errstate(invalid="ignore"):  # a vague prior's draws can overflow
                log_weights = np.take_along_axis(self.simplex.log_weights(states), sources, 1)
                moved[:, self.simplex.coordinates] = self.simplex.free(log_weights)
        return moved

    def shuffled(self, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.relabelled(states, rng.random((len(states), len(self.blocks))).argsort(1))

    def relabelled_shape(self, shape: Gaussian, order: np.ndarray) -> Gaussian:
        """To first order, which is exact without weights."""
        orders = np.tile(order, (len(shape.mean), 1))
        [mean] = self.relabelled(shape.mean[None], orders[:1])
        axes = Symmetry(self.blocks).relabelled(shape.factor.T, orders)
        if self.simplex:
            slopes = (self.relabelled(shape.mean + _NUDGE * shape.factor.T, orders) - mean) / _NUDGE
            axes[:, self.simplex.coordinates] = slopes[:, self.simplex.coordinates]
        return Gaussian(mean, axes.T)
