"""Summing discrete variables out of a model, by visiting every assignment of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

# Each assignment costs an evaluation of the model, and they are all held in memory together.
MAX_ASSIGNMENTS = 10_000

Assignment = dict[str, Array]
# The log prior of all the variables, and the log likelihood.
JointTerms = Callable[[Assignment], tuple[Array, Array]]


class Domain(NamedTuple):
    """The values that each element of a discrete variable can take, and the variable's shape."""

    values: Array | np.ndarray
    shape: tuple[int, ...]


def count_assignments(domains: Mapping[str, Domain]) -> int:
    return math.prod(len(domain.values) ** math.prod(domain.shape) for domain in domains.values())


def _assignments(domains: Mapping[str, Domain]) -> Assignment:
    """Every assignment, along a first axis."""
    count, found = count_assignments(domains), {}
    number = np.arange(count)
    for name, (values, shape) in domains.items():
        digits = np.empty((count, math.prod(shape)), int)
        for column in digits.T:
            number, column[:] = np.divmod(number, len(values))
        found[name] = jnp.asarray(values)[digits.reshape(count, *shape)]
    return found


def log_sum_exp(terms: Array) -> Array:
    """Over the last axis. Where every term is minus infinity, the gradient is zero, not NaN."""
    empty = jnp.isneginf(terms).all(-1)
    return jnp.where(empty, -jnp.inf, jax.nn.logsumexp(jnp.where(empty[..., None], 0, terms), -1))


def _weights(terms: JointTerms, assignments: Assignment) -> tuple[Array, Array]:
    log_prior, log_likelihood = jax.vmap(terms)(assignments)
    return log_prior, jnp.where(jnp.isneginf(log_prior), -jnp.inf, log_prior + log_likelihood)


def sum_out(terms: JointTerms, domains: Mapping[str, Domain]) -> tuple[Array, Array]:
    """The log prior and the log likelihood of the continuous variables alone."""
    if not domains:
        return terms({})
    log_prior, log_joint = map(log_sum_exp, _weights(terms, _assignments(domains)))
    return log_prior, jnp.where(jnp.isneginf(log_prior), -jnp.inf, log_joint - log_prior)


def draw_assignment(key: Array, terms: JointTerms, domains: Mapping[str, Domain]) -> Assignment:
    """A draw of the discrete variables from their posterior, given the continuous ones."""
    if not domains:
        return {}
    assignments = _assignments(domains)
    chosen = jax.random.categorical(key, _weights(terms, assignments)[1])
    return {name: values[chosen] for name, values in assignments.items()}


def key_of(free: object) -> Array:
    """A key from the bits of a state, whose last digits are as good as random."""
    bits = jax.lax.bitcast_convert_type(ravel_pytree(free)[0], np.uint32)
    return jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), bits.sum(dtype=np.uint32))
