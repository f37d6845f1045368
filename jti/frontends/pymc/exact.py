"""PyMC families that jti draws and scores itself, in PyMC's coordinates.

PyMC computes their densities from values that may have underflowed.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pymc as pm
import pytensor.tensor as pt
from jax import Array
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable

from jti.frontends.pymc.families import family, has_default_transform
from jti.model import charts
from jti.model.charts import Chart, Shape
from jti.model.clipping import log_floor, logit_ceiling
from jti.model.coordinates import chart_of


def _log_ratios(first: Array, second: Array) -> Chart:
    """A simplex of Beta sticks, as its log weights less their mean, without the last."""
    shares, count = charts.beta(first, second), first.shape[-1]

    def draw(key: Array, shape: Shape) -> Array:
        log_weights = charts.log_stick_weights(shares.draw(key, (*shape, count)))
        return (log_weights - log_weights.mean(-1, keepdims=True))[..., :-1]

    def log_weights(free: Array) -> Array:
        return jnp.concatenate([free, -free.sum(-1, keepdims=True)], -1)

    def log_density(free: Array) -> Array:
        later = jax.lax.cumlogsumexp(log_weights(free), free.ndim - 1, reverse=True)[..., 1:]
        found = shares.log_density(free - later).sum(-1) + np.log(count + 1)
        return jnp.where(((first > 0) & (second > 0)).all(-1), found, -jnp.inf)

    return Chart(draw, log_density, lambda free: jax.nn.softmax(log_weights(free)))


def _stick_breaking(size: int, alpha: Array, _: Array) -> Chart:
    return _log_ratios(jnp.ones(size - 1), alpha[..., None])


# Each takes the length of the variable's last axis, and then the parameters of its PyTensor op.
_CHARTS: dict[str, Callable[..., Chart]] = {
    "Beta": lambda _, alpha, beta: chart_of(dist.Beta(alpha, beta)),
    "Dirichlet": lambda _, alpha: _log_ratios(*charts.dirichlet_sticks(alpha)),
    "Gamma": lambda _, alpha, scale: chart_of(dist.Gamma(alpha, 1 / scale)),
    "InvGamma": lambda _, alpha, beta: chart_of(dist.InverseGamma(alpha, beta)),
    "Kumaraswamy": lambda _, a, b: chart_of(dist.Kumaraswamy(a, b)),
    "LogNormal": lambda _, mu, sigma: chart_of(dist.LogNormal(mu, sigma)),
    "Pareto": lambda _, alpha, m: chart_of(dist.Pareto(m, alpha)),
    "StickBreakingWeights": _stick_breaking,
    "WeibullBeta": lambda _, alpha, beta: chart_of(dist.Weibull(beta, alpha)),
}


def is_exact(model: pm.Model, variable: TensorVariable) -> bool:
    return family(variable) in _CHARTS and has_default_transform(model, variable)


def exact_chart(variable: TensorVariable, shape: Shape, parameters: list[Array]) -> Chart:
    parameters = [jnp.asarray(parameter, float) for parameter in parameters]
    return _CHARTS[family(variable)](shape[-1] if shape else 1, *parameters)


def _clip(x: TensorVariable, low: float, high: float) -> TensorVariable:
    least, most = (pt.constant(bound, dtype=x.dtype) for bound in (low, high))
    return pt.switch(x < least, least, pt.switch(x > most, most, x))


class Clipped(Transform):
    """A default transform whose values stop where those of `jti.model.clipping` do."""

    def __init__(self, inner: Transform) -> None:
        self.inner, self.name, self.ndim_supp = inner, inner.name, inner.ndim_supp

    def forward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return self.inner.forward(value, *inputs)

    def backward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        floor = log_floor(value.dtype)
        if self.name == "simplex":
            ceiling = 1 - np.finfo(value.dtype).eps
            return _clip(self.inner.backward(value, *inputs), np.exp(floor), ceiling)
        ceiling = logit_ceiling(value.dtype) if self.name == "logodds" else -floor
        return self.inner.backward(_clip(value, floor, ceiling), *inputs)

    def log_jac_det(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return self.inner.log_jac_det(value, *inputs)
