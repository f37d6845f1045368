"""A change of coordinates that straightens funnels, curves and skewed margins."""

from __future__ import annotations

from types import ModuleType
from typing import NamedTuple

import numpy as np

from jti.references.bend import Bend
from jti.references.gaussian import times
from jti.references.seams import Seams
from jti.support.trees import in_blocks

_MAX_LOG_PRECISION = 120.0  # keeps the far tail of a reference finite in single precision
_MAX_LOG_RATIO = 40.0  # beyond which the smaller of two pulls is lost in rounding


class Margins(NamedTuple):
    """The sinh-arcsinh map of Jones and Pewsey (2009), for each coordinate."""

    shift: np.ndarray
    scale: np.ndarray
    skew: np.ndarray
    power: np.ndarray  # above 1 for tails heavier than a Gaussian's

    def forward(self, normal: np.ndarray, xp: ModuleType = np) -> tuple[np.ndarray, np.ndarray]:
        """The values, and the log of their slopes."""
        bent = xp.sinh(self.power * xp.arcsinh(normal) + self.skew)
        stretch = xp.log((1 + bent**2) / (1 + normal**2)) / 2
        return self.shift + self.scale * bent, xp.log(self.scale * self.power) + stretch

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
        """The locations, log scales and log gains."""
        prior, data, prior_centre, data_shift, log_gain = self.linear(values, slice(5), xp)
        # NumPy's logaddexp is several times slower than this, and the share needs the same ratio.
        gap = xp.clip(data - prior, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        ratio = xp.exp(gap)
        total = xp.where(gap < _MAX_LOG_RATIO, prior + xp.log1p(ratio), data)
        log_scale = -xp.clip(total, -_MAX_LOG_PRECISION, _MAX_LOG_PRECISION) / 2
        return prior_centre + data_shift / (1 + 1 / ratio), log_scale, log_gain

    def linear(self, values: np.ndarray, terms: slice, xp: ModuleType = np) -> np.ndarray:
        """By term, on a first axis."""
        found = xp.tensordot(values[..., self.drivers], self.slopes[:, terms], 1)
        return xp.moveaxis(found + self.offsets[terms], -2, 0)


class Warp(NamedTuple):
    """From nearly Gaussian coordinates to the model's, through the margins, any bend, the
    conditionals, the basis and any seams.
    """

    margins: Margins | None
    conditionals: Conditionals
    centre: np.ndarray
    factor: np.ndarray
    whitener: np.ndarray
    log_volume: np.ndarray
    seams: Seams | None = None
    bend: Bend | None = None

    def forward(self, normal: np.ndarray, xp: ModuleType = np) -> tuple[np.ndarray, np.ndarray]:
        """The model's state, and the log Jacobian of this map."""
        values, log_slopes = self.margins.forward(normal, xp) if self.margins else (normal, 0)
        values, bending = self.bend.forward(values, xp) if self.bend else (values, 0)
        location, log_scale, log_gain = self.conditionals(values, xp)
        centred = self.centre + times(self.factor, location + xp.exp(log_scale) * values)
        log_jacobian = self.log_volume + (log_slopes + log_scale - log_gain).sum(-1)
        state = centred * xp.exp(-log_gain)
        state, turning = self.seams.forward(state, xp) if self.seams else (state, 0)
        return state, log_jacobian + bending + turning

    def inverse(self, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The warped coordinates, and the log Jacobian of `forward` there."""
        return in_blocks(self._inverse, state)

    def _inverse(self, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(over="ignore", invalid="ignore"):  # a vague prior's draws can overflow
            state, turning = self.seams.inverse(state) if self.seams else (state, 0)
            # A driver with a gain is neither rotated nor multiplied, so it can be read off first.
            [log_gain] = self.conditionals.linear(
                times(self.whitener, state - self.centre), slice(4, 5)
            )
            white = times(self.whitener, state * np.exp(log_gain) - self.centre)
            location, log_scale, _ = self.conditionals(white)
            normal = (white - location) * np.exp(-log_scale)
            normal, bending = self.bend.inverse(normal) if self.bend else (normal, 0)
            normal = self.margins.inverse(normal) if self.margins else normal
            log_slopes = self.margins.forward(normal)[1] if self.margins else 0
            log_jacobian = self.log_volume + (log_slopes + log_scale - log_gain).sum(-1)
            return normal, log_jacobian + bending + turning
