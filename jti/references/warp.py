"""A change of coordinates that straightens funnels, curves and skewed margins."""

from __future__ import annotations

from types import ModuleType
from typing import NamedTuple

import numpy as np

from jti.references.bend import Bend
from jti.references.gaussian import times
from jti.references.layers import Layers
from jti.references.seams import Seams
from jti.support.trees import in_blocks

_MAX_LOG_PRECISION = 100.0  # keeps the far tail of a reference finite in single precision
_MAX_LOG_RATIO = 40.0  # beyond which the smaller of two pulls is lost in rounding


def _bounded(values: np.ndarray, limit: float, xp: ModuleType) -> np.ndarray:
    """Unlike `clip`, this has a gradient without divisions."""
    return xp.where(values > limit, limit, xp.where(values < -limit, -limit, values))


class Margins(NamedTuple):
    """The sinh-arcsinh map of Jones and Pewsey (2009), for each coordinate."""

    shift: np.ndarray
    scale: np.ndarray
    skew: np.ndarray
    power: np.ndarray  # above 1 for tails heavier than a Gaussian's

    def forward(self, normal: np.ndarray, xp: ModuleType = np) -> tuple[np.ndarray, np.ndarray]:
        """The values and their slopes. XLA's own sinh and arcsinh take three times as long."""
        sign, root = xp.where(normal < 0, -1, 1).astype(normal.dtype), xp.sqrt(1 + normal**2)
        up = xp.exp(self.power * sign * xp.log(sign * normal + root) + self.skew)
        down, half = 1 / up, self.scale / 2
        return self.shift + half * (up - down), half * self.power * (up + down) / root

    def inverse(self, values: np.ndarray) -> np.ndarray:
        return np.sinh((np.arcsinh((values - self.shift) / self.scale) - self.skew) / self.power)


class Conditionals(NamedTuple):
    """Each coordinate's location and scale, given a few others that drive them.

    A coordinate is pulled by the prior and by the likelihood. Each pull has a log precision and a
    centre that are linear in the drivers, which is exact for a centred Gaussian layer. A
    non-centred layer is centred first, by multiplying it by its scale: the gain.
    """

    drivers: np.ndarray  # their indices; they are themselves left as they are
    slopes: np.ndarray  # by driver, then the five linear terms, then coordinate
    offsets: np.ndarray  # by linear term and coordinate

    def __call__(self, values: np.ndarray, xp: ModuleType = np) -> tuple[np.ndarray, ...]:
        """The locations, scales and log gains."""
        prior, data, prior_centre, data_shift, log_gain = self.linear(values, slice(5), xp)
        # The sum of the precisions is `base` × (1 + ratio), which needs no logarithm.
        ratio = xp.exp(_bounded(data - prior, _MAX_LOG_RATIO, xp))
        base = xp.where(data - prior < _MAX_LOG_RATIO, prior, data - _MAX_LOG_RATIO)
        root = 1 / xp.sqrt(1 + ratio)
        scale = root * xp.exp(-_bounded(base, _MAX_LOG_PRECISION, xp) / 2)
        return prior_centre + data_shift * ratio * root**2, scale, log_gain

    def linear(self, values: np.ndarray, terms: slice, xp: ModuleType = np) -> list[np.ndarray]:
        """By term. The gradient of one stacked product, or of an index, is slow on a CPU."""
        picks = xp.arange(values.shape[-1])[:, None] == self.drivers
        given = values @ picks.astype(values.dtype)
        return [given @ self.slopes[:, term] + self.offsets[term] for term in range(5)[terms]]


class Warp(NamedTuple):
    """From nearly Gaussian coordinates to the model's, through the margins, any bend, any
    layers, the conditionals, the basis and any seams.
    """

    margins: Margins | None
    conditionals: Conditionals
    centre: np.ndarray
    factor: np.ndarray
    whitener: np.ndarray
    log_volume: np.ndarray
    seams: Seams | None = None
    bend: Bend | None = None
    layers: Layers | None = None

    def forward(self, normal: np.ndarray, xp: ModuleType = np) -> tuple[np.ndarray, np.ndarray]:
        """The model's state, and the log Jacobian of this map."""
        values, slopes = self.margins.forward(normal, xp) if self.margins else (normal, 1)
        values, bending = self.bend.forward(values, xp) if self.bend else (values, 0)
        values, stacking = self.layers.forward(values, xp) if self.layers else (values, 0)
        location, scale, log_gain = self.conditionals(values, xp)
        centred = self.centre + times(self.factor, location + scale * values)
        log_jacobian = self.log_volume + (xp.log(slopes * scale) - log_gain).sum(-1)
        state = centred * xp.exp(-log_gain)
        state, turning = self.seams.forward(state, xp) if self.seams else (state, 0)
        return state, log_jacobian + bending + stacking + turning

    def inverse(self, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The warped coordinates, and the log Jacobian of `forward` there."""
        return in_blocks(self._inverse, state)

    def _inverse(self, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(all="ignore"):  # a vague prior's draws can overflow
            state, turning = self.seams.inverse(state) if self.seams else (state, 0)
            # A driver with a gain is neither rotated nor multiplied, so it can be read off first.
            [log_gain] = self.conditionals.linear(
                times(self.whitener, state - self.centre), slice(4, 5)
            )
            white = times(self.whitener, state * np.exp(log_gain) - self.centre)
            location, scale, _ = self.conditionals(white)
            normal = (white - location) / scale
            normal, stacking = self.layers.inverse(normal) if self.layers else (normal, 0)
            normal, bending = self.bend.inverse(normal) if self.bend else (normal, 0)
            normal = self.margins.inverse(normal) if self.margins else normal
            slopes = self.margins.forward(normal)[1] if self.margins else 1
            log_jacobian = self.log_volume + (np.log(slopes * scale) - log_gain).sum(-1)
            return normal, log_jacobian + bending + stacking + turning
