"""Checks on arguments that several entry points share."""

from __future__ import annotations

import numbers
from typing import Any

import jax
import numpy as np


def require_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ValueError(f"{name} must be a positive number, not {value!r}.")


def generator_from(key: jax.Array) -> np.random.Generator:
    """The host's random stream, which also seeds every compiled call."""
    typed = isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    if typed and key.shape == ():
        return np.random.default_rng(np.asarray(jax.random.key_data(key)))
    if getattr(key, "dtype", None) == np.uint32 and key.shape == (2,):
        return np.random.default_rng(np.asarray(key))
    raise TypeError(f"key must be one JAX random key, such as jax.random.key(0), not {key!r}.")
