"""A NumPyro model as functions of its continuous latents, on unconstrained scales."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jti.frontends.numpyro.discrete import Elimination, joint_domains
from jti.frontends.numpyro.replay import (
    Position,
    Site,
    Trace,
    is_discrete,
    is_latent,
    note,
    notes,
    replay,
)
from jti.frontends.numpyro.stand_ins import RATIO_SUFFIX, StandIns
from jti.model import scoring
from jti.model.assembly import Values
from jti.model.coordinates import chart_of
from jti.model.summing import draw_assignment, key_of, sum_out
from jti.support.errors import ModelError
from jti.support.families import is_normalized

_WRAPPERS = (dist.MaskedDistribution, dist.ExpandedDistribution, dist.Independent)


def _entry(values: Values, site: Site, position: Position) -> Array:
    if site["name"] not in values:
        raise ModelError(
            f"There is no value for the site {site['name']!r}. If a scope around its scan renames "
            "it, move the scope inside the scan."
        )
    return values[site["name"]][position] if position else values[site["name"]]


def _total(trace: Trace) -> Array:
    return sum(map(jnp.sum, notes(trace).values()), jnp.zeros(()))


def _log_likelihood(trace: Trace) -> Array:
    total = jnp.zeros(())
    for site in trace.values():
        if site["type"] == "sample" and site["is_observed"]:
            scale = 1.0 if site["scale"] is None else site["scale"]
            total += jnp.sum(scale * scoring.log_prob(site["fn"], site["value"]))
    return total


def _observations(site: Site) -> Array:
    """A site's data, with NaN for those that a mask hides."""
    distribution, shown = site["fn"], jnp.asarray(True)
    value = jnp.asarray(site["value"], float)
    shape = jnp.broadcast_shapes(value.shape, distribution.shape())
    while isinstance(distribution, _WRAPPERS):
        if isinstance(distribution, dist.MaskedDistribution):
            shown &= jnp.expand_dims(distribution._mask, range(-distribution.event_dim, 0))
        distribution = distribution.base_dist
    return jnp.ravel(jnp.where(shown, jnp.broadcast_to(value, shape), jnp.nan))


class NumPyroSource:
    """`inputs` is the model's `(args, kwargs)`, or nothing if they are bound to `function`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.normalized: bool | None = None
        self.improper: dict[str, str] = {}

    def _model(self, args: tuple[Any, ...] = (), kwargs: Any = None) -> Callable[[], Any]:
        return StandIns(lambda: self.function(*args, **(kwargs or {})), self.improper)

    def survey(self, *inputs: Any) -> None:
        trace = self._forward(jax.random.key(0), inputs)
        if any(is_latent(site) and is_discrete(site) for site in trace.values()):
            self.terms(notes(trace), *inputs)

    def _forward(self, key: Array, inputs: tuple[Any, ...]) -> Trace:
        verified = []

        def draw(site: Site, _: Position) -> Array | None:
            if is_discrete(site):
                return None
            verified.append(is_normalized(site["fn"]))
            chart = chart_of(site["fn"])
            free = chart.draw(site["kwargs"]["rng_key"], site["fn"].batch_shape)
            note(site, free)
            return chart.value(free)

        trace = replay(self._model(*inputs), draw, key)
        if self.normalized is None:
            self.normalized = all(verified)
        if self.normalized and not all(verified):
            raise ModelError("The model's priors have changed family. Call from_numpyro again.")
        return trace

    def sample(self, key: Array, *inputs: Any) -> Values:
        return notes(self._forward(key, inputs))

    def _at(
        self, free: Values, inputs: tuple[Any, ...], jacobian: bool, assignment: Values
    ) -> Trace:
        """The trace, with each log prior as a note. Unassigned discrete sites are arbitrary."""

        def score(site: Site, position: Position) -> Array | None:
            if is_discrete(site):
                if site["name"] not in assignment:
                    return None
                value = _entry(assignment, site, position)
                note(site, scoring.log_prob(site["fn"], value))
                return value
            # A support can depend on other latents, so each chart is made during the replay.
            chart, point = chart_of(site["fn"]), _entry(free, site, position)
            value = chart.value(point)
            note(site, chart.log_density(point) if jacobian else site["fn"].log_prob(value))
            return value

        return replay(self._model(*inputs), score)

    def _joint(
        self, free: Values, inputs: tuple[Any, ...], jacobian: bool, assignment: Values
    ) -> tuple[Array, Array]:
        trace = self._at(free, inputs, jacobian, assignment)
        return _total(trace), _log_likelihood(trace)

    def terms(self, free: Values, *inputs: Any, jacobian: bool = True) -> tuple[Array, Array]:
        trace = self._at(free, inputs, jacobian, {})
        domains = joint_domains(trace)
        if domains is None:
            return _total(trace), Elimination(self._model(*inputs), trace).log_likelihood()
        if domains:
            return sum_out(partial(self._joint, free, inputs, jacobian), domains)
        return _total(trace), _log_likelihood(trace)

    def report(self, free: Values, *inputs: Any) -> Values:
        trace = self._at(free, inputs, True, {})
        domains = joint_domains(trace)
        if domains is None:
            assignment = Elimination(self._model(*inputs), trace).draw(key_of(free))
            trace = self._at(free, inputs, True, assignment)
        elif domains:
            joint = partial(self._joint, free, inputs, True)
            trace = self._at(free, inputs, True, draw_assignment(key_of(free), joint, domains))
        return {
            name: site["value"]
            for name, site in trace.items()
            if is_latent(site) or site["type"] == "deterministic"
        }

    def reported_log_prob(self, draw: Values, *inputs: Any) -> Array:
        def score(site: Site, position: Position) -> Array | None:
            if site["name"] not in draw:
                if is_discrete(site):
                    return None
                raise ModelError(f"The draws have no site {site['name']!r}.")
            value = _entry(draw, site, position)
            note(site, scoring.log_prob_of_draw(site["fn"], value))
            return value

        return _total(replay(self._model(*inputs), score))

    def factors(self, free: Values, *inputs: Any) -> Values:
        return {
            name: jnp.sum(site["fn"].log_prob(site["value"]))
            for name, site in self._at(free, inputs, True, {}).items()
            if site.get("infer", {}).get("is_auxiliary") and not name.endswith(RATIO_SUFFIX)
        }

    def observed(self, *inputs: Any) -> np.ndarray | None:
        def at_a_draw(key: Array) -> Array | None:
            trace = self._forward(key, inputs).values()
            sites = [site for site in trace if site["type"] == "sample" and site["is_observed"]]
            if not (sites := [site for site in sites if not site["infer"].get("is_auxiliary")]):
                return None
            return jnp.sort(jnp.concatenate(list(map(_observations, sites))))

        found = jax.jit(jax.vmap(at_a_draw))(jax.random.split(jax.random.key(0)))
        if found is None:
            return None
        first, second = np.asarray(found)  # which differ if `obs` depends on a latent
        return first[~np.isnan(first)] if np.array_equal(first, second, equal_nan=True) else None
