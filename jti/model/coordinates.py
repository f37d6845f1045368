"""The unconstrained coordinates of any continuous NumPyro distribution."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import Distribution, constraints, transforms
from numpyro.distributions.util import sum_rightmost

from jti.model import charts, scoring
from jti.model.charts import Chart, Shape
from jti.model.clipping import clipped_exp, clipped_sigmoid
from jti.support.families import is_builtin, layers, parts

# Families that can have real mass beyond floating point, with the parameters of their charts.
_EXACT: dict[type, tuple[Callable[..., Chart], str]] = {
    dist.Beta: (charts.beta, "concentration1 concentration0"),
    dist.BetaProportion: (charts.beta, "concentration1 concentration0"),
    dist.Chi2: (charts.gamma, "concentration rate"),
    dist.Dagum: (charts.dagum, "concentration sharpness scale"),
    dist.Dirichlet: (lambda alpha: charts.sticks(*charts.dirichlet_sticks(alpha)), "concentration"),
    dist.Gamma: (charts.gamma, "concentration rate"),
    dist.InverseGamma: (charts.inverse_gamma, "concentration rate"),
    dist.Kumaraswamy: (charts.kumaraswamy, "concentration1 concentration0"),
    dist.LogNormal: (charts.log_normal, "loc scale"),
    dist.Pareto: (charts.pareto, "scale alpha"),
    dist.Weibull: (charts.weibull, "scale concentration"),
}
# Families that take the coordinates of the distribution that they transform.
_TRANSFORMED = (
    dist.TransformedDistribution,
    dist.RelaxedBernoulliLogits,
    dist.LKJ,
    dist.Wishart,
    dist.InverseWishart,
)
_CLIPPED = {transforms.ExpTransform: clipped_exp, transforms.SigmoidTransform: clipped_sigmoid}


def chart_of(distribution: Distribution) -> Chart:
    kind = type(distribution)  # a subclass may have another density
    if kind is dist.ExpandedDistribution:
        return chart_of(distribution.base_dist)
    if kind is dist.Independent:
        return _regrouped(distribution, distribution.base_dist, chart_of(distribution.base_dist))
    if kind in _EXACT:
        build, names = _EXACT[kind]
        arguments = (jnp.asarray(getattr(distribution, name), float) for name in names.split())
        return _where_valid(distribution, build(*arguments))
    if kind is dist.LKJCholesky:
        concentration = jnp.asarray(distribution.concentration, float)
        chart = charts.lkj_cholesky(distribution.dimension, concentration)
        return _where_valid(distribution, chart)
    if kind in _TRANSFORMED and is_builtin(distribution):
        return _transformed(distribution)
    if kind in (dist.MixtureGeneral, dist.MixtureSameFamily):
        return _mixture(distribution)
    log_prob = distribution.log_prob
    if kind is dist.TwoSidedTruncatedDistribution:
        log_prob = functools.partial(scoring.log_prob, distribution)
    return _on_support(distribution, distribution.support, log_prob)


def _where_valid(distribution: Distribution, chart: Chart) -> Chart:
    invalid = scoring.is_invalid(distribution)
    return chart._replace(
        log_density=lambda free: jnp.where(invalid, -jnp.inf, chart.log_density(free))
    )


def _on_support(
    distribution: Distribution, support: constraints.Constraint, log_prob: Callable[[Array], Array]
) -> Chart:
    transform = dist.biject_to(support)

    def log_density(free: Array) -> Array:
        value = transform(free)
        jacobian = transform.log_abs_det_jacobian(free, value)
        return log_prob(value) + sum_rightmost(jacobian, distribution.event_dim - support.event_dim)

    return Chart(
        lambda key, shape: transform.inv(distribution.expand(shape).sample(key)),
        log_density,
        transform,
    )


def _regrouped(distribution: Distribution, base: Distribution, chart: Chart) -> Chart:
    """The chart of a distribution whose events take in the last batch axes of its base."""
    absorbed = base.batch_shape[len(distribution.batch_shape) :]
    return Chart(
        lambda key, shape: chart.draw(key, shape + absorbed),
        lambda free: sum_rightmost(chart.log_density(free), len(absorbed)),
        chart.value,
    )


def _scalar_support(support: constraints.Constraint) -> constraints.Constraint:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def _transformed(distribution: Distribution) -> Chart:
    """Its declared support is that of its last transform, whatever came before."""
    base, steps = distribution.base_dist, list(distribution.transforms)
    # Steps from the real line onto itself are part of the coordinates, as they are in NumPyro.
    on_line = _is_real(base.support) and _declares_its_support(base)
    while on_line and steps and _maps_onto_line(steps[0]):
        base = dist.TransformedDistribution(base, steps.pop(0))
    if base is distribution.base_dist:
        chart = chart_of(base)
    else:
        chart = _on_support(base, base.support, base.log_prob)

    def value(free: Array) -> Array:
        found = chart.value(free)
        for step in steps:
            found = _CLIPPED.get(type(step), step)(found)
        return found

    return _regrouped(distribution, base, chart._replace(value=value))


def _is_real(support: constraints.Constraint) -> bool:
    return _scalar_support(support) is constraints.real


def _maps_onto_line(step: transforms.Transform) -> bool:
    inner = getattr(step, "parts", [])
    return _is_real(step.domain) and _is_real(step.codomain) and all(map(_maps_onto_line, inner))


def _declares_its_support(distribution: Distribution) -> bool:
    misleading = (dist.TransformedDistribution, dist.MixtureGeneral)
    return not any(type(layer) in misleading for layer in layers(distribution))


def _mixture(distribution: Distribution) -> Chart:
    components = parts(distribution)
    supports = [_scalar_support(component.support) for component in components]
    declared = all(map(_declares_its_support, components))
    if declared and all(
        isinstance(support, constraints.ParameterFreeConstraint) and support is supports[0]
        for support in supports
    ):
        return _mixture_of_charts(distribution, list(map(chart_of, components)))
    if declared:
        support = _hull(supports)
    elif all(support is constraints.simplex for support in supports):
        support = constraints.simplex
    else:
        support = constraints.real
    return _on_support(distribution, support, functools.partial(_mixture_log_prob, distribution))


def _mixture_log_prob(distribution: Distribution, value: Array) -> Array:
    if type(distribution) is dist.MixtureGeneral:
        return scoring.log_prob(distribution, value)
    value = jnp.expand_dims(value, distribution.mixture_dim)
    terms = scoring.log_prob_within_support(distribution.component_distribution, value)
    return scoring.mix(distribution.mixing_distribution, terms)


def _hull(supports: list[constraints.Constraint]) -> constraints.Constraint:
    """The least interval that holds all the supports."""
    lows: list[Any] = [getattr(support, "lower_bound", None) for support in supports]
    highs: list[Any] = [getattr(support, "upper_bound", None) for support in supports]
    low = None if any(x is None for x in lows) else functools.reduce(jnp.minimum, lows)
    high = None if any(x is None for x in highs) else functools.reduce(jnp.maximum, highs)
    if low is None:
        return constraints.real if high is None else constraints.less_than(high)
    return constraints.greater_than(low) if high is None else constraints.interval(low, high)


def _mixture_of_charts(distribution: Distribution, components: list[Chart]) -> Chart:
    """Components with one support share their coordinates, so they can be mixed there."""
    weights, size = distribution.mixing_distribution, distribution.mixture_size
    free_dim = dist.biject_to(parts(distribution)[0].support).domain.event_dim
    axis = -1 - free_dim

    def draw(key: Array, shape: Shape) -> Array:
        choice_key, *keys = jax.random.split(key, 1 + len(components))
        if type(distribution) is dist.MixtureSameFamily:
            draws = components[0].draw(keys[0], (*shape, size))
        else:
            draws = jnp.stack([part.draw(k, shape) for part, k in zip(components, keys)], axis)
        choice = jnp.expand_dims(weights.expand(shape).sample(choice_key), range(axis, 0))
        return jnp.take_along_axis(draws, choice, axis).squeeze(axis)

    def log_density(free: Array) -> Array:
        if type(distribution) is dist.MixtureSameFamily:
            return scoring.mix(weights, components[0].log_density(jnp.expand_dims(free, axis)))
        return scoring.mix(weights, jnp.stack([part.log_density(free) for part in components], -1))

    return Chart(draw, log_density, components[0].value)
