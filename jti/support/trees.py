"""Batches held as pytrees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def concatenate(batches: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches)


def choose(condition: Any, first: Any, second: Any) -> Any:
    """`where` over pytrees, with the condition on the leading axes."""

    def pick(one: Any, other: Any) -> Any:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, one.ndim)), one, other)

    return jax.tree.map(pick, first, second)
