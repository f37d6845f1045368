"""The discrete latents of a NumPyro model: their values, and their sum by variable elimination."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.primitives import Messenger

from jti.frontends.numpyro.replay import (
    Position,
    Site,
    Trace,
    is_discrete,
    is_latent,
    is_stacked,
    visited,
)
from jti.model.scoring import Checked
from jti.model.summing import MAX_ASSIGNMENTS, Domain, count_assignments
from jti.support.errors import ModelError
from jti.support.extras import require


class TracedBoundsError(ModelError):
    """A discrete site's range is not known while the model is traced."""


def _base(distribution: dist.Distribution) -> dist.Distribution:
    while isinstance(distribution, dist.ExpandedDistribution | dist.Independent):
        distribution = distribution.base_dist
    return distribution


def values_of(site: Site) -> np.ndarray:
    """The values that each element of a discrete site can take."""
    base = _base(site["fn"])
    try:
        if base.event_shape:
            raise NotImplementedError("Its values are not scalars.")
        with jax.ensure_compile_time_eval():
            return np.ravel(base.enumerate_support(expand=False))
    except (NotImplementedError, TypeError) as error:
        raise TracedBoundsError(
            f"The discrete site {site['name']!r} cannot be summed out. Its range must be the same "
            f"for every element, and given by Python or NumPy numbers. NumPyro says: {error}"
        ) from error


def joint_domains(trace: Trace) -> dict[str, Domain] | None:
    """The discrete sites, or None if plates and scans let them be summed out more cheaply."""
    sites = [site for site in trace.values() if is_latent(site) and is_discrete(site)]
    if any(map(is_stacked, sites)):
        return None
    domains = {site["name"]: Domain(values_of(site), site["fn"].shape()) for site in sites}
    plated = any(frame.size > 1 for site in sites for frame in site["cond_indep_stack"])
    return None if plated or count_assignments(domains) > MAX_ASSIGNMENTS else domains


class _Scored(Messenger):
    """Leaves the continuous prior out of the total, and checks the other sites' parameters."""

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "sample":
            continuous = is_latent(msg) and not is_discrete(msg)
            msg["fn"] = msg["fn"].mask(False) if continuous else Checked(msg["fn"])


class Elimination:
    """A model's discrete latents under funsor, with its continuous ones as they are in `trace`."""

    def __init__(self, model: Callable[[], Any], trace: Trace) -> None:
        require("funsor", "enumeration")
        _require_plates(trace)
        self.trace, self.values = trace, dict[str, Array]()
        self.model = _Scored(visited(model, self._visit))
        frames = [frame for site in trace.values() for frame in site.get("cond_indep_stack", ())]
        self.first_dim = min((frame.dim for frame in frames), default=0) - 1

    def _visit(self, site: Site, position: Position) -> Array | None:
        name, distribution = site["name"], site["fn"]
        if is_discrete(site):
            site["infer"]["enumerate"] = "parallel"
            if not _counts_from_zero(distribution):  # as funsor takes for granted
                values = values_of(site)
                site["values_by_index"] = tuple(values.tolist())
                columns = jnp.expand_dims(values, range(-len(distribution.batch_shape), 0))
                logits = jnp.moveaxis(distribution.log_prob(columns), 0, -1)
                site["fn"] = dist.CategoricalLogits(logits, validate_args=False)
            return None
        value = self.trace[name]["value"][position] if position else self.trace[name]["value"]
        if math.prod(distribution.shape()) != value.size:
            raise ModelError(
                f"The prior of {name!r} depends on a discrete latent in a plate or a scan. Write "
                "it as a mixture distribution instead."
            )
        return value

    def log_likelihood(self) -> Array:
        from numpyro.contrib.funsor import enum, log_density

        return log_density(enum(self.model, self.first_dim), (), {}, {})[0]


def _counts_from_zero(distribution: dist.Distribution) -> bool:
    base = _base(distribution)
    own = type(base).__module__.startswith("numpyro.")
    return own and not isinstance(base, dist.DiscreteUniform)


def _require_plates(trace: Trace) -> None:
    """Funsor would take an axis outside any plate for the values of a discrete site."""
    for name, site in trace.items():
        if site["type"] != "sample":
            continue
        distribution, shape = site["fn"], jnp.shape(site["value"])
        events = shape[: len(shape) - distribution.event_dim]
        batch = jnp.broadcast_shapes(distribution.batch_shape, events)[is_stacked(site) :]
        plated = {frame.dim for frame in site["cond_indep_stack"]}
        unplated = any(batch[dim] > 1 and dim not in plated for dim in range(-len(batch), 0))
        if unplated or (is_latent(site) and is_discrete(site) and distribution.event_shape):
            raise ModelError(
                f"The site {name!r} has an axis outside any plate, so the discrete latents cannot "
                "be summed out. Put it in a numpyro.plate."
            )
