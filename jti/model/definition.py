"""A model as the user writes it."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jti.model.kernel import Kernel
from jti.support.errors import ModelError


@dataclass(frozen=True)
class Prior:
    """A prior given as JAX functions of an unconstrained pytree.

    Args:
        log_prob: `log_prob(params, *args)`, a scalar.
        sample: `sample(key, *args)`, one exact draw.
        normalized: Promises that `log_prob` integrates to 1. Otherwise the prior's mass is
            estimated and divided out.
        report: `report(params, *args)`, what `Result.draws` holds in place of `params`.
        reported_log_prob: With `report`, the log density of what it returns. Only `reweight`
            needs it.
        log_jacobian: With `report`, `log_jacobian(params, *args)` is the part of `log_prob` that
            comes from that change of coordinates. Only `anneal` needs it.
    """

    log_prob: Callable[..., Any]
    sample: Callable[..., Any]
    _: KW_ONLY
    normalized: bool = False
    report: Callable[..., Any] | None = None
    reported_log_prob: Callable[..., Any] | None = None
    log_jacobian: Callable[..., Any] | None = None


@dataclass(frozen=True, eq=False)
class Model:
    """A prior and a likelihood.

    Args:
        prior: A pytree of NumPyro distributions, which may be empty, or a `Prior`. Discrete
            distributions are summed out, unless there is a `kernel`.
        log_likelihood: `log_likelihood(params, *args)`, a scalar with its constants included.
        args: Data. Arrays and floats are traced, so new values of the same shape compile nothing.
            Integers, strings and other objects are static.
        kernel: A `Kernel` to use in place of the built-in ones. The state may then be discrete,
            and it is never transformed.
        exchangeable: The number of labels, such as a mixture's components, that can be permuted
            without changing the prior or the likelihood.
    """

    prior: Any
    log_likelihood: Callable[..., Any]
    args: tuple[Any, ...] = ()
    _: KW_ONLY
    kernel: Kernel | None = None
    exchangeable: int = 1

    def __post_init__(self) -> None:
        if not callable(self.log_likelihood):
            raise ModelError("log_likelihood must be a function of (params, *args).")
        if not isinstance(self.args, tuple):
            raise ModelError("args must be a tuple. For one argument, write args=(data,).")
        if not isinstance(self.kernel, Kernel | None):
            raise ModelError("A model's kernel must be a jti.Kernel.")
        if not isinstance(self.exchangeable, numbers.Integral) or self.exchangeable < 1:
            raise ModelError(f"exchangeable must be a number of labels, not {self.exchangeable!r}.")


def scalar(name: str, value: Any, dtype: DTypeLike) -> jax.Array:
    """What one of the user's functions returned, once it is clear that it is a real scalar."""
    if not isinstance(value, int | float) and getattr(value, "shape", None) != ():
        found = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
        raise ModelError(f"{name} must return a scalar, not {found}. Sum its terms with jnp.sum.")
    if jnp.iscomplexobj(value):
        raise ModelError(f"{name} must return a real scalar, not a complex one.")
    return jnp.asarray(value, dtype)
