"""The evidence for each number K of components in a Gaussian mixture."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jti
from jti.apps.slots import active_slots

__all__ = ["mixture_model", "sweep"]


def _log_likelihood(params: dict[str, Any], data: Any, active: Any) -> Any:
    log_weights = jnp.where(active, jnp.log(params["mass"]), -jnp.inf)
    variance = jnp.broadcast_to(params["variance"], params["mean"].shape)
    heights = (
        log_weights - jax.nn.logsumexp(log_weights) - jnp.log(2 * jnp.pi * variance).sum(1) / 2
    )
    distances = ((data - params["mean"][:, None]) ** 2 / variance[:, None]).sum(2)
    return jnp.sum(jax.nn.logsumexp(heights[:, None] - distances / 2, 0))


def mixture_model(
    data: Any, components: int, *, mean: Any, variance: Any, shared_variance: bool = False
) -> jti.Model:
    """A mixture with diagonal covariances and Dirichlet(1, ..., 1) weights.

    Draws hold `mean`, `variance` and `mass`, of which only the first `components` slots are part
    of the model. The weights are those masses over their sum.

    Args:
        data: Shaped (points,) or (points, dimensions).
        components: K.
        mean: A NumPyro prior for a component's mean, as a scalar or one for each dimension.
        variance: The same for its variance.
        shared_variance: Whether all components have the same variance.
    """
    data, active = np.asarray(data, float), active_slots(components)
    if data.ndim not in (1, 2) or data.size == 0:
        raise ValueError(
            f"data must be shaped (points,) or (points, dimensions), not {data.shape}."
        )
    data = data.reshape(len(data), -1)
    prior = {
        "mean": mean.expand([len(active), data.shape[1]]),
        "variance": variance.expand([1 if shared_variance else len(active), data.shape[1]]),
        "mass": dist.Exponential(1.0).expand([len(active)]),
    }
    return jti.Model(prior, _log_likelihood, (data, active), exchangeable=components)


def sweep(
    key: jax.Array,
    data: Any,
    ks: Iterable[int],
    *,
    mean: Any,
    variance: Any,
    shared_variance: bool = False,
    **options: Any,
) -> jti.Comparison:
    """`jti.compare` over `mixture_model` for each K in `ks`, with its `options`."""
    priors = {"mean": mean, "variance": variance, "shared_variance": shared_variance}
    return jti.compare(key, {k: mixture_model(data, k, **priors) for k in ks}, **options)
