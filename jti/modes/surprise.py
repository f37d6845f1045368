"""Sifting many prior draws for those that the known modes explain worst."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jti.model.density import Data
from jti.references.gaussian import times
from jti.references.mixture import PackedMixture
from jti.runtime.particles import Plan
from jti.support.trees import choose
from jti.tempering.chunk import key_from


class Sieve(NamedTuple):
    data: Data
    modes: PackedMixture  # with each mode's log density as its height
    rounds: Any


def sift(plan: Plan, sieve: Sieve, group: tuple[Any, Any, Any]) -> tuple[Any, Any]:
    """Each lane's most surprising draw, and its surprise.

    A lane moves its prior draws to `anchor + pull * (draw - anchor)`.
    """
    density, modes = plan.density, sieve.modes

    def lane(seed: Any, anchor: Any, pull: Any) -> tuple[Any, Any]:
        state = anchor + pull * (density.sample(sieve.data, key_from(seed)) - anchor)
        height = density.log_prior(sieve.data, state) + density.log_likelihood(sieve.data, state)

        def compare(index: Any, least: Any) -> Any:
            fall = jnp.sum(times(modes.whiteners[index], state - modes.means[index]) ** 2) / 2
            return jnp.minimum(least, (height - modes.heights[index] + fall) / (10 + fall))

        return state, jax.lax.fori_loop(0, modes.used, compare, jnp.full_like(height, jnp.inf))

    def draw(index: Any, best: tuple[Any, Any]) -> tuple[Any, Any]:
        # Threefry gives independent streams for distinct keys, however alike they are.
        new = plan.over_chains(lane, seeds + index.astype(seeds.dtype), anchors, pulls)
        return choose(new[1] > best[1], new, best)

    seeds, anchors, pulls = group
    return jax.lax.fori_loop(0, sieve.rounds, draw, (anchors, jnp.full_like(pulls, -jnp.inf)))
