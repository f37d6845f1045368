"""The log density of a value under a NumPyro distribution, with what NumPyro leaves unchecked."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import sum_rightmost

from jti.model.clipping import is_clipped
from jti.model.summing import log_sum_exp
from jti.support.families import parts

# A computed probability may pass 0 or 1 by this many roundings and still be meant as valid.
_ROUNDINGS = 16


def log_prob(distribution: Distribution, value: Array) -> Array:
    """As `distribution.log_prob`, but minus infinity where a parameter is invalid."""
    kind = type(distribution)
    if kind is dist.ExpandedDistribution:
        found = log_prob(distribution.base_dist, value)
        return jnp.broadcast_to(found, jnp.broadcast_shapes(found.shape, distribution.batch_shape))
    if kind is dist.Independent:
        found = log_prob(distribution.base_dist, value)
        return sum_rightmost(found, distribution.reinterpreted_batch_ndims)
    if kind is dist.MaskedDistribution:
        return dist.MaskedDistribution(
            Checked(distribution.base_dist), distribution._mask
        ).log_prob(value)
    if kind is dist.MixtureGeneral:  # NumPyro cuts it to the support of its first component
        terms = [log_prob_within_support(part, value) for part in parts(distribution)]
        weights = distribution.mixing_distribution
        found = mix(weights, jnp.stack(jnp.broadcast_arrays(*terms), -1))
        return jnp.where(is_invalid(weights), -jnp.inf, found)
    if kind is dist.TwoSidedTruncatedDistribution and type(distribution.base_dist) is dist.Normal:
        found = _truncated_normal(distribution, value)
    else:
        found = distribution.log_prob(value)
    if distribution._validate_args is None and Distribution._validate_args:
        # NumPyro's check of the support is lost when a distribution passes through a scan.
        found = jnp.where(_contains(distribution, jnp.asarray(value)), found, -jnp.inf)
    return jnp.where(_fitted(is_invalid(distribution), jnp.shape(found)), -jnp.inf, found)


def _truncated_normal(distribution: Distribution, value: Array) -> Array:
    """NumPyro's constant cancels to zero far above the mean, so that case is mirrored."""
    base, low, high = distribution.base_dist, distribution.low, distribution.high
    sign = jnp.where(low > base.loc, -1, 1)
    bounds = jnp.where(sign < 0, -high, low), jnp.where(sign < 0, -low, high)
    mirrored = dist.TwoSidedTruncatedDistribution(
        dist.Normal(sign * base.loc, base.scale, validate_args=False), *bounds
    )
    return mirrored.log_prob(sign * value)


class Checked(Distribution):
    """A distribution that is scored by `log_prob` above."""

    pytree_data_fields = ("base_dist",)

    def __init__(self, base_dist: Distribution) -> None:
        self.base_dist, self._support = base_dist, base_dist.support
        self.has_enumerate_support = base_dist.has_enumerate_support
        super().__init__(base_dist.batch_shape, base_dist.event_shape, validate_args=False)

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        return log_prob(self.base_dist, value)

    def enumerate_support(self, expand: bool = True) -> Array:
        return self.base_dist.enumerate_support(expand)


def mix(weights: Distribution, terms: Array) -> Array:
    """A mixture's log density, from its components' along the last axis."""
    return log_sum_exp(jax.nn.log_softmax(weights.logits) + terms)


def log_prob_of_draw(distribution: Distribution, value: Array) -> Array:
    """The log density of a reported value, or NaN if clipping has lost the true one."""
    if distribution.support.is_discrete:
        return jnp.sum(
            jnp.where(_contains(distribution, value), log_prob(distribution, value), -jnp.inf)
        )
    found = jnp.sum(log_prob_within_support(distribution, value))
    return jnp.where(is_clipped(value).any(), jnp.nan, found)


def log_prob_within_support(distribution: Distribution, value: Array) -> Array:
    """`log_prob` for a value that may lie anywhere, with a finite gradient outside the support."""
    inside = _contains(distribution, jnp.asarray(value))
    events = jnp.expand_dims(inside, range(-distribution.event_dim, 0))
    # Unlike a product with zero, a selection stops the NaN that may flow back from outside.
    shielded = jnp.where(events, value, _inner_point(distribution, value))
    return jnp.where(inside, log_prob(distribution, shielded), -jnp.inf)


def _inner_point(distribution: Distribution, like: Array) -> Array:
    if type(distribution) is not dist.TransformedDistribution:
        return distribution.support.feasible_like(like).astype(jnp.result_type(like))
    base = distribution.base_dist
    point = _inner_point(base, jnp.zeros(base.shape()))
    return dist.transforms.ComposeTransform(distribution.transforms)(point)


def _contains(distribution: Distribution, value: Array) -> Array:
    """Mixtures and transformed distributions declare a support that need not be theirs."""
    kind = type(distribution)
    if kind is dist.MixtureGeneral:
        found = (_contains(part, value) for part in parts(distribution))
        return functools.reduce(jnp.logical_or, found)
    if kind not in (dist.ExpandedDistribution, dist.Independent, dist.TransformedDistribution):
        return jnp.asarray(distribution.support(value))
    base, declared = distribution.base_dist, jnp.asarray(True)
    if kind is dist.TransformedDistribution:
        declared = distribution.support(value)
        value = dist.transforms.ComposeTransform(distribution.transforms).inv(value)
    extra = len(base.batch_shape) - len(distribution.batch_shape)
    return declared & _contains(base, value).all(range(-extra, 0))


def is_invalid(distribution: Distribution) -> Array:
    """Where a parameter breaks its constraint. NaN does not count: it is a fault to report."""
    arguments = {
        name: jax.lax.stop_gradient(jnp.asarray(value, float))
        for name, value in vars(distribution).items()
        if name in distribution.arg_constraints and hasattr(value, "__float__")
    }
    found = [_breaks(distribution.arg_constraints[name], arguments[name]) for name in arguments]
    for part in filter(
        None, [*parts(distribution), getattr(distribution, "mixing_distribution", None)]
    ):
        invalid, extra = is_invalid(part), len(part.batch_shape) - len(distribution.batch_shape)
        found.append(invalid.any(range(-min(extra, invalid.ndim), 0)))
    shape = distribution.batch_shape
    fitted = (_fitted(invalid, shape) for invalid in found)
    return functools.reduce(jnp.logical_or, fitted, jnp.asarray(False))


def _fitted(invalid: Array, shape: tuple[int, ...]) -> Array:
    """Flags that broadcast to `shape`. Those of another shape speak for the whole batch."""
    sizes = zip(invalid.shape[::-1], shape[::-1])
    fits = invalid.ndim <= len(shape) and all(size in (1, full) for size, full in sizes)
    return invalid if fits else invalid.any()


def _breaks(constraint: constraints.Constraint, value: Array) -> Array:
    base = constraint
    while isinstance(base, constraints.independent):
        base = base.base_constraint
    if constraints.is_dependent(base) or base.is_discrete or base is constraints.real:
        return jnp.asarray(False)
    eps = jnp.finfo(value.dtype).eps
    if base in (constraints.positive_definite, constraints.corr_matrix):
        # A matrix that is singular only by rounding stays NaN, and so cannot pass unseen.
        padded = value * (1 + jnp.sqrt(eps) * jnp.eye(value.shape[-1]))
        valid = jnp.isfinite(jnp.linalg.cholesky(padded)).all((-2, -1))
    elif base in (constraints.lower_cholesky, constraints.corr_cholesky):
        valid = (jnp.diagonal(value, axis1=-2, axis2=-1) > 0).all(-1)
    elif base is constraints.simplex or isinstance(base, constraints.interval):
        valid = constraint(value + _ROUNDINGS * eps * (base.feasible_like(value) - value))
    else:
        valid = constraint(value)
    return ~valid & ~jnp.isnan(value).any(range(-constraint.event_dim, 0))
