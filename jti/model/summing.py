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

    values: np.ndarray
    shape: tuple[int, ...]


def count_assignments(domains: Mapping[str, Domain]) -> int:
    return math.prod(len(domain.values) ** math.prod(domain.shape) for domain in domains.values())


def all_assignments(domains: Mapping[str, Domain]) -> Assignment:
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


def joint_terms(log_prior: Array, log_likelihood: Array) -> Array:
    """Outside the prior, the likelihood may be undefined."""
    return jnp.where(jnp.isneginf(log_prior), -jnp.inf, log_prior + log_likelihood)


def marginal_terms(log_prior: Array, log_likelihood: Array) -> tuple[Array, Array]:
    """The log prior and the log likelihood once the last axis is summed out."""
    total, joint = log_sum_exp(log_prior), log_sum_exp(joint_terms(log_prior, log_likelihood))
    return total, jnp.where(jnp.isneginf(total), -jnp.inf, joint - total)


def sum_out(terms: JointTerms, domains: Mapping[str, Domain]) -> tuple[Array, Array]:
    """The log prior and the log likelihood of the continuous variables alone."""
    return marginal_terms(*jax.vmap(terms)(all_assignments(domains))) if domains else terms({})


def draw_assignment(key: Array, terms: JointTerms, domains: Mapping[str, Domain]) -> Assignment:
    """A draw of the discrete variables from their posterior, given the continuous ones."""
    if not domains:
        return {}
    assignments = all_assignments(domains)
    chosen = jax.random.categorical(key, joint_terms(*jax.vmap(terms)(assignments)))
    return {name: values[chosen] for name, values in assignments.items()}


def key_of(free: object) -> Array:
    """A key from the bits of a state, whose last digits are as good as random."""
    bits = jax.lax.bitcast_convert_type(ravel_pytree(free)[0], np.uint32)
    return jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), bits.sum(dtype=np.uint32))
