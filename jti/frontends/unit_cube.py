"""Priors written as a transform of the unit cube, as nested samplers take them."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.scipy.special import ndtr
from jax.scipy.stats import norm

from jti.model.definition import Model, Prior
from jti.support.errors import ModelError


def _uniform(normal: jax.Array) -> jax.Array:
    """Short of 0 and 1, where a transform is infinite. A posterior that leans there is refused."""
    limits = jnp.finfo(normal.dtype)
    return jnp.clip(ndtr(normal), limits.tiny, 1 - limits.epsneg)


@dataclass(frozen=True)
class _OnCube:
    """A function of the transformed cube, as a function of standard normal variables."""

    transform: Callable[[Array], Array]
    function: Callable[[Array], Array] | None = None

    def __call__(self, normal: Array, ndim: int) -> Array:
        params = self.transform(_uniform(normal))
        return self.function(params) if self.function else params


@dataclass(frozen=True)
class _LogJacobian:
    report: _OnCube

    def __call__(self, normal: Array, ndim: int) -> Array:
        matrix = jax.jacfwd(lambda point: ravel_pytree(self.report(point, ndim))[0])(normal)
        if len(matrix) != ndim:
            raise ModelError(
                f"prior_transform gives {len(matrix)} numbers from {ndim}, so they have no density."
            )
        return jnp.linalg.slogdet(matrix)[1]


def _log_prob(normal: Array, ndim: int) -> Array:
    return jnp.sum(norm.logpdf(normal))


def _sample(key: jax.Array, ndim: int) -> Array:
    return jax.random.normal(key, (ndim,))


def from_unit_cube(
    prior_transform: Callable[[Array], Array], log_likelihood: Callable[[Array], Array], ndim: int
) -> Model:
    """A model from dynesty-style functions, written in JAX.

    `prior_transform` maps a vector of `ndim` uniform numbers to the parameters, which
    `log_likelihood` takes and `Result.draws` holds.
    """
    if not isinstance(ndim, numbers.Integral) or int(ndim) < 1:
        raise ValueError(f"ndim must be a positive integer, not {ndim!r}.")
    report = _OnCube(prior_transform)
    prior = Prior(
        _log_prob, _sample, normalized=True, report=report, log_jacobian=_LogJacobian(report)
    )
    return Model(prior, _OnCube(prior_transform, log_likelihood), (int(ndim),))
