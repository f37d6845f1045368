"""Float64 sines and logarithms as arithmetic, which a CPU does for many numbers at once.

Before JAX 0.12, XLA calls the C library for each number, and that also keeps the loop around the
call from being vectorised.
"""

from __future__ import annotations

import math

import jax
import numpy as np
from jax import lax

# π/2 in three parts. The first two are short, so that their multiples are exact.
_QUARTER_TURN = 1.570796325802803, 9.920935184482005e-10, 6.123233995736766e-17
# Taylor's series, as long as float64 needs within an eighth of a turn, or a factor √2 of 1.
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(9)]
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(9)]
_TWICE_ARTANH = [2 / (2 * n + 1) for n in range(10)]
_MANTISSA_BITS, _ROOT_HALF = 52, int(np.float64(math.sqrt(0.5)).view(np.int64))


def _series(coefficients: list[float], x: jax.Array) -> jax.Array:
    total = lax.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = lax.add(lax.mul(total, x), coefficient)
    return total


def sin(x: jax.Array, quarters_ahead: int = 0) -> jax.Array:
    """Beyond 1e8, this is the sine of a number within one rounding of `x`."""
    quarters = lax.round(x * (2 / math.pi), lax.RoundingMethod.TO_NEAREST_EVEN)
    for part in _QUARTER_TURN:
        x = x - quarters * part
    x = lax.clamp(-1.0, x, 1.0)  # which only an argument too large to have a phase exceeds
    sine, cosine = x * _series(_SINE, x * x), _series(_COSINE, x * x)
    turns = (quarters + quarters_ahead) / 4
    share = turns - lax.floor(turns)
    value = lax.select((share == 0) | (share == 0.5), sine, cosine)
    return lax.select(share < 0.5, value, -value)


def cos(x: jax.Array) -> jax.Array:
    return sin(x, 1)


def log(x: jax.Array, less_one: jax.Array | None = None) -> jax.Array:
    """`less_one` is `x - 1`, if that is known more exactly."""
    bits = lax.bitcast_convert_type(x, np.int64)
    power = (bits - _ROOT_HALF) >> _MANTISSA_BITS
    excess = lax.bitcast_convert_type(bits - (power << _MANTISSA_BITS), np.float64) - 1
    if less_one is not None:
        excess = lax.select(power == 0, less_one, excess)
    ratio = excess / (2 + excess)
    value = ratio * _series(_TWICE_ARTANH, ratio * ratio)
    value += power.astype(np.int32).astype(np.float64) * math.log(2)
    value = lax.select(x < np.inf, value, x)
    edge = lax.select(x == 0, lax.full_like(x, -np.inf), lax.full_like(x, np.nan))
    return lax.select(x > 0, value, edge)


def log1p(x: jax.Array) -> jax.Array:
    return log(1 + x, x)
