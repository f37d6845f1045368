"""Distributions on the unconstrained line, exact even where their values underflow."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import log_sigmoid, softplus
from jax.scipy.special import gammaln
from jax.scipy.stats import norm
from numpyro.distributions.util import vec_to_tril_matrix

from jti.model.clipping import clipped_exp, clipped_sigmoid, clipped_weights, log_floor

Shape = tuple[int, ...]


class Chart(NamedTuple):
    """A distribution in unconstrained coordinates, which are called `free`.

    Attributes:
        draw: `draw(key, batch_shape)`, an exact draw of `free`.
        log_density: The log density of `free`, for each member of the batch.
        value: The value that `free` stands for.
    """

    draw: Callable[[Array, Shape], Array]
    log_density: Callable[[Array], Array]
    value: Callable[[Array], Array]


def _log_of(standard: Chart, shift: Array, power: Array | float) -> Chart:
    """The positive variable for which `power * (free - shift)` follows `standard`."""
    return Chart(
        lambda key, shape: shift + standard.draw(key, shape) / power,
        lambda free: standard.log_density(power * (free - shift)) + jnp.log(jnp.abs(power)),
        clipped_exp,
    )


def _standard_gamma(concentration: Array | float) -> Chart:
    return Chart(
        lambda key, shape: jax.random.loggamma(key, concentration, shape),
        lambda free: concentration * free - jnp.exp(free) - gammaln(concentration),
        clipped_exp,
    )


def gamma(concentration: Array, rate: Array) -> Chart:
    return _log_of(_standard_gamma(concentration), -jnp.log(rate), 1.0)


def inverse_gamma(concentration: Array, rate: Array) -> Chart:
    return _log_of(_standard_gamma(concentration), jnp.log(rate), -1.0)


def weibull(scale: Array, concentration: Array) -> Chart:
    return _log_of(_standard_gamma(1.0), jnp.log(scale), concentration)


def log_normal(loc: Array, scale: Array) -> Chart:
    return _log_of(Chart(jax.random.normal, norm.logpdf, clipped_exp), loc, 1 / scale)


def beta(first: Array | float, second: Array | float) -> Chart:
    def draw(key: Array, shape: Shape) -> Array:
        one, other = jax.random.split(key)
        return jax.random.loggamma(one, first, shape) - jax.random.loggamma(other, second, shape)

    def log_density(free: Array) -> Array:
        return first * log_sigmoid(free) + second * log_sigmoid(-free) - _log_beta(first, second)

    return Chart(draw, log_density, clipped_sigmoid)


def _log_beta(first: Array | float, second: Array | float) -> Array:
    return gammaln(first) + gammaln(second) - gammaln(first + second)


def dagum(concentration: Array, sharpness: Array, scale: Array) -> Chart:
    return _log_of(beta(concentration, 1.0), jnp.log(scale), sharpness)


def pareto(scale: Array, alpha: Array) -> Chart:
    excess = _log_of(beta(1.0, alpha), jnp.log(scale), 1.0)
    return excess._replace(value=lambda free: scale + clipped_exp(free))


def kumaraswamy(first: Array, second: Array) -> Chart:
    """Its value to the power `first` follows Beta(1, second)."""
    powered = beta(1.0, second)

    def draw(key: Array, shape: Shape) -> Array:
        return _logit_of_power(powered.draw(key, shape), 1 / first)

    def log_density(free: Array) -> Array:
        log_rest = log_sigmoid(-_logit_of_power(free, first))
        powers = first * log_sigmoid(free) + (second - 1) * log_rest
        return jnp.log(first * second) + powers + log_sigmoid(-free)

    return Chart(draw, log_density, clipped_sigmoid)


def _logit_of_power(logit: Array, power: Array) -> Array:
    # Close to 1, 1 - p**power is power * (1 - p).
    close = logit > -log_floor(logit.dtype) / 2
    log_value = power * log_sigmoid(jnp.where(close, 0, logit))
    return jnp.where(close, logit - jnp.log(power), log_value - jnp.log(-jnp.expm1(log_value)))


def sticks(first: Array, second: Array) -> Chart:
    """A simplex whose sticks take independent Beta shares of what is left, in NumPyro's chart."""
    shares, count = beta(first, second), first.shape[-1]
    offset = np.log(np.arange(count, 0, -1)).astype(first.dtype)
    return Chart(
        lambda key, shape: shares.draw(key, (*shape, count)) + offset,
        lambda free: shares.log_density(free - offset).sum(-1),
        lambda free: clipped_weights(log_stick_weights(free - offset)),
    )


def log_stick_weights(logits: Array) -> Array:
    """The log weights of a simplex, from the logit of the share that each stick takes."""
    zero = jnp.zeros_like(logits, shape=(*logits.shape[:-1], 1))
    left = jnp.concatenate([zero, jnp.cumsum(log_sigmoid(-logits), -1)], -1)
    return left + jnp.concatenate([log_sigmoid(logits), zero], -1)


def dirichlet_sticks(concentration: Array) -> tuple[Array, Array]:
    """The Beta parameters of a Dirichlet's sticks."""
    later = jax.lax.cumsum(concentration, concentration.ndim - 1, reverse=True)
    return concentration[..., :-1], later[..., 1:]


def lkj_cholesky(dimension: int, concentration: Array) -> Chart:
    """The partial correlations `tanh(free)` are independent Beta variables on (-1, 1)."""
    columns = np.tril_indices(dimension, -1)[1]
    shape_parameter = concentration[..., None] + (dimension - 2 - columns) / 2
    partial = beta(shape_parameter, shape_parameter)

    def value(free: Array) -> Array:
        # Each row keeps 1 - tanh² of its length, which in logs never rounds to zero.
        log_kept = vec_to_tril_matrix(jnp.log(2.0) - free - softplus(-2 * free), -1)
        lengths = clipped_exp(jnp.cumsum(log_kept, -1) - log_kept)
        return (vec_to_tril_matrix(jnp.tanh(free), -1) + jnp.eye(dimension)) * lengths

    return Chart(
        lambda key, shape: partial.draw(key, (*shape, len(columns))) / 2,
        lambda free: (partial.log_density(2 * free) + jnp.log(2.0)).sum(-1),
        value,
    )
