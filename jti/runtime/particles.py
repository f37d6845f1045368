"""States with their terms, and the evaluation that produces them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jti.model.density import Data, Density
from jti.references.labels import Labelling
from jti.references.mixture import PackedMixture, log_density_and_gradient
from jti.references.warp import Warp
from jti.support.errors import ModelError
from jti.support.trees import Array, Tree, length, take

# Users write -1e30 and below to mean zero likelihood.
SENTINEL = -0.99e30


class Particles(NamedTuple):
    """States, their three terms, and for a continuous state each term's gradient."""

    state: Tree
    terms: np.ndarray
    gradients: Tree  # None if they are not kept, or the state is not continuous

    @property
    def log_prior(self) -> np.ndarray:
        return self.terms[..., 0]

    @property
    def log_likelihood(self) -> np.ndarray:
        return self.terms[..., 1]

    @property
    def log_posterior(self) -> np.ndarray:
        """Up to the evidence."""
        return self.log_prior + self.log_likelihood

    @property
    def model_terms(self) -> np.ndarray:
        """The log prior and the log likelihood, which mean the same on every path."""
        return self.terms[..., :2]

    @property
    def model_gradients(self) -> np.ndarray:
        return self.gradients[..., :2, :]

    @property
    def prior_gradient(self) -> np.ndarray:
        return self.gradients[..., 0, :]

    @property
    def posterior_gradient(self) -> np.ndarray:
        return self.model_gradients.sum(-2)

    @property
    def length(self) -> int:
        return len(self.terms)

    def usable(self) -> Particles:
        """Those of some prior density and likelihood, once `cleaned`."""
        finite = np.isfinite(self.log_prior)
        return self if finite.all() else self.take(finite)

    def without_gradients(self) -> Particles:
        return self._replace(gradients=None)

    def take(self, index: Tree) -> Particles:
        return take(self, index)


@dataclass(frozen=True)
class Plan:
    """All that a compiled program depends on, apart from shapes."""

    density: Density
    kernel: str
    width: int  # chains in a group, unless a ladder needs more
    block: int  # the most chains whose intermediate arrays fit in memory together
    together: int  # the states that are evaluated at once outside a chunk
    room: int  # the states that a group has room for in one call
    sweeps: int  # the most in a chunk
    cheap: bool  # whether every call is sure to be short
    operations: frozenset[str]  # the names of the model's JAX primitives

    @property
    def uses_gradients(self) -> bool:
        return self.kernel in ("hmc", "nuts")

    def over_chains(self, function: Callable[..., Tree], *batches: Tree) -> Tree:
        if length(batches) <= self.block:
            return jax.vmap(function)(*batches)
        return jax.lax.map(lambda row: function(*row), batches, batch_size=self.block)


class Context(NamedTuple):
    """The arrays that all chains share. A model's own kernel has only the first two."""

    data: Data
    with_likelihood: Array
    reference: PackedMixture | None
    basis: Tree
    whitener: Tree
    warp: Warp | None = None  # from the chains' coordinates to the model's
    labelling: Labelling | None = None  # whose weight is part of the prior's term


@partial(jax.jit, static_argnums=0)  # so that the programs share one trace
def evaluate_raw(plan: Plan, context: Context, state: Tree) -> Particles:
    """One state's terms and gradients, exactly as the model returns them."""
    density, point = plan.density, state
    if context.warp:
        (point, log_jacobian), pull_back = jax.vjp(partial(context.warp.forward, xp=jnp), state)

    def term(function: Callable[..., Tree]) -> tuple[Tree, Tree]:
        if plan.uses_gradients:
            try:
                return jax.value_and_grad(partial(function, context.data))(point)
            except (ValueError, NotImplementedError) as error:  # the function itself has traced
                advice = "JAX cannot differentiate this model. Pass kernel='random_walk'."
                raise ModelError(f"{advice} JAX says: {error}") from error
        return function(context.data, point), jnp.zeros_like(point) if density.continuous else None

    def log_prior(data: Data, point: Tree) -> Tree:
        value = density.log_prior(data, point)
        return value + context.labelling.log_weight(point, jnp) if context.labelling else value

    prior = term(log_prior)
    nothing = jax.tree.map(jnp.zeros_like, prior)
    likelihood = jax.lax.cond(
        context.with_likelihood, lambda: term(density.log_likelihood), lambda: nothing
    )
    if context.warp:
        # Every warped rung weighs the two terms alike, so their gradients need no parting. Only a
        # warp that is fitted on top of seams needs each.
        [both] = pull_back((prior[1] + likelihood[1], jnp.ones_like(log_jacobian)))
        own = (
            pull_back((likelihood[1], jnp.zeros_like(log_jacobian)))[0]
            if context.warp.seams
            else nothing[1]
        )
        prior, likelihood = (prior[0] + log_jacobian, both - own), (likelihood[0], own)
    reference = nothing
    if density.untransformed_prior:
        reference = term(density.log_prior_of_values)
    elif context.reference:
        reference = log_density_and_gradient(context.reference, state)
    values, gradients = zip(prior, likelihood, reference)
    return Particles._make(
        [state, jnp.stack(values), jnp.stack(gradients) if density.continuous else None]
    )


def cleaned(particles: Particles, xp: ModuleType = jnp) -> Particles:
    """Gives zero likelihood to sentinels, to overflow and to states outside the prior."""
    terms = particles.terms
    usable = ((terms > SENTINEL) & (terms < np.inf)).all(-1, keepdims=True)
    return particles._replace(
        terms=xp.where(usable, terms, xp.asarray([-np.inf, -np.inf, 0], terms.dtype))
    )


def finite_or_zero(gradients: np.ndarray) -> np.ndarray:
    """`nan_to_num` takes several times as long."""
    finite = np.isfinite(gradients)
    return gradients if finite.all() else np.where(finite, gradients, 0)


def evaluate(plan: Plan, context: Context, state: Tree) -> Particles:
    return cleaned(evaluate_raw(plan, context, state))


def key_from(seed: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(seed, impl="threefry2x32")
