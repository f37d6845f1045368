"""The exact law of several Gaussian layers, given their scales.

No fixed basis makes nested layers independent at every value of their scales. But the lowest layer
is independent given the upper ones, and those are few enough for a Cholesky factor.
"""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import numpy as np

_MAX_LOG_FACTOR = 60.0


class Layers(NamedTuple):
    """The precision and the pull are sums of fixed terms, each times a power of one scale.

    All but `picks` are by term. The drivers, which are the scales' logs, are left as they are.
    """

    picks: np.ndarray  # by coordinate and place, 1 for an upper one; spare places have none
    powers: np.ndarray
    diagonal: np.ndarray  # the lower coordinates' precision
    pull: np.ndarray
    coupling: np.ndarray  # by place and lower coordinate
    upper_precision: np.ndarray
    upper_pull: np.ndarray

    def forward(self, normal: np.ndarray, xp: ModuleType = np) -> tuple[np.ndarray, np.ndarray]:
        """The values, and the log Jacobian of this map."""
        law = self._law(normal, xp)
        upper = _solved(law.root.mT, law.shift + normal @ self.picks, xp, lower=False)
        lower = law.centre - _product(upper, law.slopes) + law.scale * normal
        return xp.where(self.picks.any(1), upper @ self.picks.T, lower), law.log_jacobian

    def inverse(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The normal coordinates, and the log Jacobian of `forward` there."""
        law, upper = self._law(values, np), values @ self.picks
        lower = (values - law.centre + _product(upper, law.slopes)) / law.scale
        upper = _product(upper, law.root) - law.shift
        return np.where(self.picks.any(1), upper @ self.picks.T, lower), law.log_jacobian

    def _law(self, values: np.ndarray, xp: ModuleType) -> _Law:
        logs = xp.nan_to_num(values @ self.powers.T)
        summed = partial(xp.tensordot, xp.exp(logs.clip(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)), axes=1)
        diagonal, coupling = summed(self.diagonal), summed(self.coupling)
        centre, slopes = summed(self.pull) / diagonal, coupling / diagonal[..., None, :]
        root = xp.linalg.cholesky(summed(self.upper_precision) - slopes @ coupling.mT)
        pull = summed(self.upper_pull) - _product(centre, coupling.mT)
        volume = xp.log(diagonal).sum(-1) / 2 + xp.log(xp.diagonal(root, 0, -2, -1)).sum(-1)
        shift = _solved(root, pull, xp, lower=True)
        return _Law(root, shift, centre, slopes, 1 / xp.sqrt(diagonal), -volume)


class _Law(NamedTuple):
    """Of the upper coordinates by themselves, and of the lower ones given those."""

    root: np.ndarray  # of the precision
    shift: np.ndarray
    centre: np.ndarray
    slopes: np.ndarray
    scale: np.ndarray
    log_jacobian: np.ndarray


def _product(vector: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return (vector[..., None, :] @ matrix)[..., 0, :]


def _solved(triangle: np.ndarray, vector: np.ndarray, xp: ModuleType, *, lower: bool) -> np.ndarray:
    if xp is np:
        return np.linalg.solve(triangle, vector[..., None])[..., 0]
    return xp.asarray(jax.scipy.linalg.solve_triangular(triangle, vector, lower=lower))
