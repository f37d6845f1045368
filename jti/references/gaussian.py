"""Gaussians whose factor is a matrix or, in many dimensions, a vector of scales."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jti.support.trees import in_blocks


def times(factor: Any, vectors: Any) -> Any:
    """Applies a factor to each vector along the last axis."""
    return vectors @ factor.mT if factor.ndim > 1 else vectors * factor


def inverse(factor: np.ndarray) -> np.ndarray:
    return np.linalg.inv(factor) if factor.ndim == 2 else 1 / factor


def robust_scale(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median, and a scale that equals the standard deviation for Gaussian draws."""
    count = len(points)

    def quantiles(columns: np.ndarray) -> np.ndarray:
        ordered = columns.copy("C")
        ordered.sort()
        return ordered[..., [count * 16 // 100, count // 2, -1 - count * 16 // 100]]

    low, middle, high = in_blocks(quantiles, points.T).T
    return middle, (high - low) / 2


@dataclass(frozen=True, eq=False)
class Gaussian:
    """The law of `mean + times(factor, z)` for standard normal z."""

    mean: np.ndarray
    factor: np.ndarray

    @cached_property
    def whitener(self) -> np.ndarray:
        return inverse(self.factor)

    @cached_property
    def log_volume(self) -> float:
        if self.factor.ndim == 2:
            return float(np.linalg.slogdet(self.factor)[1])
        return float(np.log(self.factor).sum())

    @cached_property
    def scales(self) -> np.ndarray:
        """Each coordinate's standard deviation."""
        return np.linalg.norm(self.factor, axis=1) if self.factor.ndim == 2 else self.factor

    def whiten(self, points: np.ndarray) -> np.ndarray:
        return times(self.whitener, points - self.mean)

    def squared_distance(self, points: np.ndarray) -> np.ndarray:
        whitener = self.whitener

        def of_block(block: np.ndarray) -> np.ndarray:
            white = times(whitener, block - self.mean)
            return np.einsum("...i,...i", white, white)

        return in_blocks(of_block, points)
