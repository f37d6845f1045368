"""A coupling layer that lays a thin, curved posterior flat, in whatever directions it curves."""

from __future__ import annotations

from types import ModuleType
from typing import NamedTuple

import numpy as np

from jti.references.gaussian import times

_MAX_LOG_SCALE = 8.0  # far from the draws, a fitted law means nothing


def features(inputs: np.ndarray, hinges: int, xp: ModuleType = np) -> np.ndarray:
    """Smooth hinges of the first inputs, and squares of the rest, which give any parabola."""
    return xp.concatenate([xp.sqrt(1 + inputs[..., :hinges] ** 2), inputs[..., hinges:] ** 2], -1)


def feature_slopes(inputs: np.ndarray, hinges: int) -> np.ndarray:
    bent, squared = np.split(inputs, [hinges], -1)
    return np.concatenate([bent / np.sqrt(1 + bent**2), 2 * squared], -1)


class Bend(NamedTuple):
    """The thin coordinates get a location and a scale from the others, which stay as they are."""

    weights: np.ndarray  # by input and coordinate, and zero for the thin ones
    biases: np.ndarray
    locations: np.ndarray  # by coordinate and feature, and zero but for the thin ones
    log_scales: np.ndarray  # the same, for the hinges
    log_scale_offset: np.ndarray
    centre: np.ndarray
    factor: np.ndarray
    whitener: np.ndarray
    log_volume: np.ndarray

    @property
    def thin(self) -> np.ndarray:
        return np.flatnonzero(self.locations.any(1))

    def forward(self, flat: np.ndarray, xp: ModuleType = np) -> tuple[np.ndarray, np.ndarray]:
        """The curved values, and the log Jacobian of this map."""
        location, log_scale = self._law(flat, xp)
        curved = self.centre + times(self.factor, location + xp.exp(log_scale) * flat)
        return curved, self.log_volume + log_scale.sum(-1)

    def inverse(self, curved: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The flat values, and the log Jacobian of `forward` there."""
        white = times(self.whitener, curved - self.centre)
        location, log_scale = self._law(white, np)
        return (white - location) * np.exp(-log_scale), self.log_volume + log_scale.sum(-1)

    def _law(self, values: np.ndarray, xp: ModuleType) -> tuple[np.ndarray, np.ndarray]:
        hinges = self.log_scales.shape[1]
        found = features(times(self.weights, values) + self.biases, hinges, xp)
        log_scale = self.log_scale_offset + times(self.log_scales, found[..., :hinges])
        return times(self.locations, found), xp.clip(log_scale, -_MAX_LOG_SCALE, _MAX_LOG_SCALE)
