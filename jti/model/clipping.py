"""Maps from the real line that stop short of zero, one and infinity.

A vague prior has real mass where a value would underflow. Its density there is computed from the
unconstrained coordinate, and the user's functions receive the nearest value that they can use.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike


def log_floor(dtype: DTypeLike) -> float:
    """The log of the least positive value, with room to scale it down before it underflows."""
    limits = jnp.finfo(dtype)
    return math.log(limits.tiny) - math.log(limits.eps)


def logit_ceiling(dtype: DTypeLike) -> float:
    """The logit of the greatest probability."""
    return -math.log(jnp.finfo(dtype).eps)


def _clip(x: Array, low: float, high: float) -> Array:
    # jnp.clip multiplies the gradient by zero, which turns an infinite one into NaN.
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def clipped_exp(x: Array) -> Array:
    return jnp.exp(_clip(x, log_floor(x.dtype), -log_floor(x.dtype)))


def clipped_sigmoid(x: Array) -> Array:
    return jax.nn.sigmoid(_clip(x, log_floor(x.dtype), logit_ceiling(x.dtype)))


def clipped_weights(log_weights: Array) -> Array:
    dtype = log_weights.dtype
    return jnp.exp(_clip(log_weights, log_floor(dtype), -float(jnp.finfo(dtype).eps)))


def is_clipped(value: ArrayLike) -> Array:
    """Whether a value may have come from the flat part of one of these maps."""
    value = jnp.asarray(value)
    extreme = (value > 0) & (jnp.abs(jnp.log(value)) > -log_floor(value.dtype) - 1)
    return extreme | ((value < 1) & (value >= 1 - 2 * jnp.finfo(value.dtype).eps))
