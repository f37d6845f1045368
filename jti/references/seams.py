"""Moving the seam of an angle to where the posterior is not.

A box cuts a peak on its seam in two. Turning a uniform coordinate round its circle keeps the
prior, so the turn is exact whether or not the likelihood is truly periodic.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
import numpy as np
import scipy.special

_EDGE = 1e-7  # how near each end of its circle a coordinate is tried
_SAME = 1e-3  # the most that the likelihood differs between the ends, as against half way round
_CROWDED_SEAM = 0.02  # the share of draws within `_NEAR` of a seam that makes it worth moving
_NEAR = 0.05
_SHEAR_GAIN = 0.15  # in mean resultant length


def _special(xp: ModuleType) -> ModuleType:
    return scipy.special if xp is np else jax.scipy.special


class Seams(NamedTuple):
    """Angles, as shares of a turn, become `(angles @ shear + turn) % 1`.

    A shear by whole numbers also joins up a band that winds round two angles, as when the data
    measure only their sum.
    """

    members: np.ndarray  # by angle and coordinate, 1 where they are the same
    is_normal: np.ndarray  # whether the prior of the coordinate is normal, and not logistic
    shear: np.ndarray
    turn: np.ndarray

    def angles(self, states: np.ndarray, xp: ModuleType = np) -> np.ndarray:
        values, special = states @ self.members.T, _special(xp)
        return xp.where(self.is_normal, special.ndtr(values), special.expit(values))

    def forward(self, states: np.ndarray, xp: ModuleType = np) -> tuple[np.ndarray, np.ndarray]:
        """The model's states, and the log Jacobian of this map."""
        return self._placed(states, self.angles(states, xp) @ self.shear + self.turn, xp)

    def inverse(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The turned states, and the log Jacobian of `forward` there."""
        angles = (self.angles(states) - self.turn) @ np.rint(np.linalg.inv(self.shear))
        turned, log_jacobian = self._placed(states, angles, np)
        return turned, -log_jacobian

    def _placed(
        self, states: np.ndarray, angles: np.ndarray, xp: ModuleType
    ) -> tuple[np.ndarray, np.ndarray]:
        special, tiny = _special(xp), np.finfo(angles.dtype).eps
        angles = xp.clip(angles % 1, tiny, 1 - tiny)
        old = states @ self.members.T
        new = xp.where(self.is_normal, special.ndtri(angles), special.logit(angles))
        before, after = (
            -xp.where(self.is_normal, part**2 / 2, xp.logaddexp(0, part) + xp.logaddexp(0, -part))
            for part in (old, new)
        )
        return states + (new - old) @ self.members, (before - after).sum(-1)


def fit_seams(
    states: np.ndarray, prior_slopes: np.ndarray, log_likelihood: Callable[[np.ndarray], np.ndarray]
) -> Seams | None:
    """For the coordinates that prove to be angles, unless every seam is clear already."""
    normal, logistic = (
        np.isclose(prior_slopes, slopes, atol=1e-4).all(0)
        for slopes in (-states, -np.tanh(states / 2))
    )
    uniform = np.flatnonzero(normal | logistic)
    if len(uniform) == 0:
        return None
    members = np.eye(states.shape[1])[uniform]
    shares = np.array([_EDGE, 1 - _EDGE, 0.5])[:, None]
    places = np.where(normal[uniform], scipy.special.ndtri(shares), scipy.special.logit(shares))
    probes = np.where(members > 0, places[..., None], states[-1])
    low, high, middle = log_likelihood(probes.reshape(-1, states.shape[1])).reshape(places.shape)
    with np.errstate(invalid="ignore"):
        circular = np.abs(high - low) < _SAME * np.abs(middle - low)
    count = int(circular.sum())
    seams = Seams(members[circular], normal[uniform][circular], np.eye(count), np.zeros(count))
    angles = seams.angles(states)
    if not (np.mean(np.abs(angles - 0.5) > 0.5 - _NEAR, 0) > _CROWDED_SEAM).any():
        return None
    unshear = _unshear(angles)
    turned = np.sort(angles @ unshear % 1, 0)
    # The new seam goes in the middle of the widest stretch that holds next to no draws.
    skipped = len(turned) // 100 + 1
    widths = (np.roll(turned, -skipped, 0) - turned) % 1
    emptiest = np.take_along_axis(turned + widths / 2, widths.argmax(0)[None], 0)[0]
    shear = np.rint(np.linalg.inv(unshear))
    return seams._replace(shear=shear, turn=emptiest @ shear % 1)


def _unshear(angles: np.ndarray) -> np.ndarray:
    """Replaces one angle of a pair by their sum or difference, where that is more concentrated."""
    arrows, count = np.exp(2j * math.pi * angles), angles.shape[1]
    alone = np.abs(arrows.mean(0))
    together = {1: np.abs(arrows.T @ arrows), -1: np.abs(arrows.T @ arrows.conj())}
    gains = [
        (together[sign][one, other] / len(angles) - alone[one], one, other, sign)
        for (one, other), sign in itertools.product(
            itertools.permutations(range(count), 2), together
        )
    ]
    matrix, used = np.eye(count), set[int]()
    for gain, one, other, sign in sorted(gains, reverse=True):
        paired = gain + alone[one] > alone[one] * alone[other] + _SHEAR_GAIN
        if gain > _SHEAR_GAIN and paired and not used & {one, other}:
            matrix[other, one] = sign
            used |= {one, other}
    return matrix
