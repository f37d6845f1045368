"""PyTensor's JAX backend, with three gaps filled."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from pytensor.scalar.math import Erfcx
from pytensor.tensor.random.basic import CategoricalRV
from pytensor.tensor.random.op import RandomVariable

from jti.support.extras import require


def _categorical(key: Array, size: tuple[int, ...] | None, dtype: str, weights: Array) -> Array:
    return jax.random.categorical(key, jnp.log(weights), shape=size).astype(dtype)


def _with_own_generator(convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """PyTensor advances a generator in place, so a draw that its graph repeats comes out anew."""
    sample = convert(*args, **kwargs)
    return lambda generator, *inputs: sample(copy.copy(generator), *inputs)


@functools.cache
def jax_backend() -> ModuleType:
    before = jax.config.values["jax_enable_x64"]
    try:
        backend = require("pytensor.link.jax.dispatch", "pymc")
    finally:  # the import sets this flag, which is the user's to choose
        jax.config.update("jax_enable_x64", before)
    # A truncated or censored normal needs this, which PyTensor would take from TensorFlow.
    backend.jax_funcify.register(Erfcx, lambda *_, **__: jax.scipy.special.erfcx)
    # PyTensor's own takes logit(p) for log(p), and so draws mixtures with the wrong weights.
    backend.random.jax_sample_fn.register(CategoricalRV, lambda *_, **__: _categorical)
    convert = backend.jax_funcify.dispatch(RandomVariable)
    backend.jax_funcify.register(RandomVariable, functools.partial(_with_own_generator, convert))
    return backend
