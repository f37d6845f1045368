"""Making a solver built on Equinox, such as Diffrax's, return NaN where it would raise."""

from __future__ import annotations

import functools
import sys
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

# JAX keys its caches on this, so the user's own calls of the same solver still raise.
_tolerant = jax.make_user_context(default_value=False)


def failures_as_nan() -> AbstractContextManager[Any]:
    errors = sys.modules.get("equinox._errors")
    if not hasattr(errors, "branched_error_if_impl_jit"):
        return nullcontext()
    _intercept(errors)
    return _tolerant(True)


@functools.cache
def _intercept(errors: ModuleType) -> None:
    """Equinox's own EQX_ON_ERROR=nan will not do: one failure there spoils a whole batch."""
    raising = errors.branched_error_if_impl_jit

    def error_if(result: Any, failed: Any, *args: Any, **kwargs: Any) -> Any:
        if not _tolerant.value or not any(map(_can_be_nan, jax.tree.leaves(result))):
            return raising(result, failed, *args, **kwargs)
        return jax.tree.map(
            lambda leaf: jnp.where(jnp.any(failed), jnp.nan, leaf) if _can_be_nan(leaf) else leaf,
            result,
        )

    vars(errors)["branched_error_if_impl_jit"] = error_if


def _can_be_nan(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)
