"""The discrete latents of a NumPyro model: their values, and their sum by variable elimination."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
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
    replay,
    visited,
)
from jti.model.scoring import Checked
from jti.model.summing import MAX_ASSIGNMENTS, Domain, count_assignments
from jti.support.errors import ModelError
from jti.support.extras import require
from jti.support.families import elementary, values_of
from jti.support.trees import choose

_RULED_OUT = -1e4  # a tilt; minus infinity would make the gradients NaN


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


class _History(Messenger):
    """Finds the most steps that any scan looks back."""

    steps = 1

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "control_flow":
            self.steps = max(self.steps, msg["kwargs"].get("history", 1))


def _turns(sites: list[Site], history: int) -> dict[str, np.ndarray]:
    """By site, and by step in a scan, when it is drawn. Those of one turn are independent.

    A site's elements are so once the sites outside its plates are fixed. Steps are so once
    `history` steps between them are, so a scan is halved again and again.
    """
    orders = {}
    for index, site in enumerate(sites):
        shape, stacked = jnp.shape(site["value"]), is_stacked(site)
        block, offset = np.divmod(np.arange(shape[0] if stacked else 1), history)
        coarseness = (block + 1) & -(block + 1)
        depth = len(site["cond_indep_stack"])
        orders[site["name"]] = [(depth, stacked, -a, b, index) for a, b in zip(coarseness, offset)]
    turn_of = {order: turn for turn, order in enumerate(sorted(set().union(*orders.values())))}
    return {name: np.array([turn_of[order] for order in own]) for name, own in orders.items()}


class _Scored(Messenger):
    """Leaves the continuous prior out of the total, and checks the other sites' parameters."""

    def process_message(self, msg: Site) -> None:
        if msg["type"] != "sample":
            return
        if is_latent(msg) and not is_discrete(msg):
            msg["fn"] = msg["fn"].mask(False)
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

    def _visit(self, tilts: dict[str, Array], site: Site, position: Position) -> Array | None:
        name, distribution = site["name"], site["fn"]
        if is_discrete(site):
            site["infer"]["enumerate"] = "parallel"
            if name in tilts:
                site["tilt"] = tilts[name][position] if position else tilts[name]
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

        model = _Scored(visited(self.model, partial(self._visit, tilts or {})))
        return log_density(enum(model, self.first_dim), (), {}, {})[0]

    def draw(self, key: Array) -> dict[str, Array]:
        """The discrete sites from their joint posterior.

        A tilt is added to the log probability of each value. The log likelihood's gradient in it
        is that value's probability, given the values that earlier tilts have fixed.
        """
        sites = _discrete_sites(self.trace)
        history, values = _History(self.model), dict[str, np.ndarray]()

        def note_values(site: Site, _: Position) -> None:  # which a scan's record has lost
            if is_discrete(site):
                values[site["name"]] = _domain(site).values

        replay(history, note_values)
        turns = _turns(sites, history.steps)

        def take_turn(turn: Array, tilts: dict[str, Array]) -> dict[str, Array]:
            shares, fixed = jax.grad(self.log_likelihood)(tilts), {}
            for name, own_key in zip(
                tilts, jax.random.split(jax.random.fold_in(key, turn), len(tilts))
            ):
                index = jax.random.categorical(own_key, jnp.log(jnp.maximum(shares[name], 0)))
                chosen = _RULED_OUT * (1 - jax.nn.one_hot(index, len(values[name])))
                fixed[name] = choose(jnp.asarray(turns[name] == turn), chosen, tilts[name])
            return fixed

        tilts = {
            name: jnp.zeros((*jnp.shape(self.trace[name]["value"]), len(own)))
            for name, own in values.items()
        }
        count = 1 + max(own.max() for own in turns.values())
        tilts = jax.lax.fori_loop(0, count, take_turn, tilts)
        return {name: jnp.asarray(own)[tilts[name].argmax(-1)] for name, own in values.items()}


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
