"""Metropolis jumps over the barriers that stop HMC, made by the same compiled chunk.

A jump adds the difference of two pooled draws, in one coordinate, a few, or all. Draws from two
modes differ by a step from one to the other. The pool is frozen, so the offer is symmetric.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np

from jti.runtime.devices import Arrays
from jti.tempering.chunk import Noise
from jti.tempering.kernels import Kick

# The coordinates that each kind of jump moves: one, about three, and all.
KINDS = 3
_FEW = 3
_SHRUNK_SHARE, _DECADES = 0.25, 2.0  # some offers are shortened by a factor of every size


class Jumps(NamedTuple):
    pool: np.ndarray
    odds: np.ndarray  # of each coordinate, and they sum to 1
    shares: np.ndarray  # of each kind, and so do they


def draw_jumps(
    arrays: Arrays, seed: jax.Array, jumps: Jumps, sweeps: int, *, shape: tuple[int, int, int]
) -> Noise:
    """A step size of zero tells the kernel to add the momentum to the state."""
    (room, width, size), xp, dtype = shape, arrays.xp, jumps.pool.dtype
    rng, made = arrays.generator(seed), (arrays.worth_making(sweeps, room), width)
    first, second = jumps.pool[(rng.random((2, *made)) * len(jumps.pool)).astype(np.int32)]
    kind, coordinate, shrink, accept = rng.random((4, *made))
    kind = (kind[..., None] > jumps.shares.cumsum()[:-1]).sum(-1, keepdims=True)
    one = (coordinate[..., None] > jumps.odds.cumsum()[:-1]).sum(-1, keepdims=True)
    others = (kind == 1) & (rng.random((*made, size)) < (_FEW - 1) * jumps.odds)
    moved = (xp.arange(size) == one) | others | (kind == 2)
    factor = 10 ** (_DECADES * xp.minimum(shrink / _SHRUNK_SHARE - 1, 0))
    step, zeros = moved * factor[..., None] * (first - second), xp.zeros(made, dtype)
    noise = Noise(Kick(step.astype(dtype), accept.astype(dtype)), zeros, zeros)
    return jax.tree.map(lambda leaf: arrays.extended(leaf, room), noise)
