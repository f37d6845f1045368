"""The discrete latents of a NumPyro model: their values, and their sum by variable elimination."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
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
from jti.model.families import elementary, values_of
from jti.model.scoring import Checked
from jti.model.summing import MAX_ASSIGNMENTS, Domain, count_assignments
from jti.support.errors import ModelError
from jti.support.extras import require

# Drawing takes a pass of funsor for each site, and would take one for each step of a scan.
MAX_DRAWN_SITES = 8


def _discrete_sites(trace: Trace) -> list[Site]:
    return [site for site in trace.values() if is_latent(site) and is_discrete(site)]


def _domain(site: Site) -> Domain:
    return Domain(values_of(repr(site["name"]), site["fn"]), site["fn"].shape())


def joint_domains(trace: Trace) -> dict[str, Domain] | None:
    """The discrete sites, or None if plates and scans let them be summed out more cheaply."""
    sites = _discrete_sites(trace)
    if any(map(is_stacked, sites)):
        return None
    domains = {site["name"]: _domain(site) for site in sites}
    plated = any(frame.size > 1 for site in sites for frame in site["cond_indep_stack"])
    return None if plated or count_assignments(domains) > MAX_ASSIGNMENTS else domains


class _Tilted(Checked):
    """A discrete site with a number added to the log probability of each of its values."""

    def __init__(self, base_dist: dist.Distribution, tilt: Array) -> None:
        super().__init__(base_dist)
        self.tilt = tilt

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        chosen = value[..., None] == jnp.arange(self.tilt.shape[-1])
        return super().log_prob(value) + jnp.where(chosen, self.tilt, 0).sum(-1)


class _Scored(Messenger):
    """Leaves the continuous prior out of the total, and checks the other sites' parameters."""

    def __init__(self, fn: Callable[[], Any], tilts: dict[str, Array]) -> None:
        self.tilts = tilts
        super().__init__(fn)

    def process_message(self, msg: Site) -> None:
        if msg["type"] != "sample":
            return
        if is_latent(msg) and not is_discrete(msg):
            msg["fn"] = msg["fn"].mask(False)
        elif msg["name"] in self.tilts:
            msg["fn"] = _Tilted(msg["fn"], self.tilts[msg["name"]])
        else:
            msg["fn"] = Checked(msg["fn"])


class Elimination:
    """A model's discrete latents under funsor, with its continuous ones as they are in `trace`."""

    def __init__(self, model: Callable[[], Any], trace: Trace) -> None:
        require("funsor", "enumeration")
        _require_plates(trace)
        self.model, self.trace = model, trace
        frames = [frame for site in trace.values() for frame in site.get("cond_indep_stack", ())]
        self.first_dim = min((frame.dim for frame in frames), default=0) - 1

    def _visit(self, site: Site, position: Position) -> Array | None:
        name, distribution = site["name"], site["fn"]
        if is_discrete(site):
            site["infer"]["enumerate"] = "parallel"
            if not _counts_from_zero(distribution):  # as funsor takes for granted
                values = _domain(site).values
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

    def log_likelihood(self, tilts: dict[str, Array] | None = None) -> Array:
        from numpyro.contrib.funsor import enum, log_density

        model = _Scored(visited(self.model, self._visit), tilts or {})
        return log_density(enum(model, self.first_dim), (), {}, {})[0]

    def draw(self, key: Array) -> dict[str, Array] | None:
        """The discrete sites from their posterior, or None if that would cost too much.

        A site's probabilities are the gradient of the log likelihood in its tilt. Once the sites
        outside its plates are fixed, its elements are independent.
        """
        sites = _discrete_sites(self.trace)
        if len(sites) > MAX_DRAWN_SITES or any(map(is_stacked, sites)):
            return None
        tilts, drawn = dict[str, Array](), dict[str, Array]()
        for site in sorted(sites, key=lambda site: len(site["cond_indep_stack"])):
            name, (values, shape) = site["name"], _domain(site)
            level = {name: jnp.zeros((*shape, len(values)))}
            shares = jax.grad(lambda own: self.log_likelihood(tilts | own))(level)[name]
            index = jax.random.categorical(jax.random.fold_in(key, len(drawn)), jnp.log(shares))
            tilts[name] = jnp.log(jax.nn.one_hot(index, len(values)))
            drawn[name] = jnp.asarray(values)[index]
        return drawn


def _counts_from_zero(distribution: dist.Distribution) -> bool:
    base = elementary(distribution)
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
