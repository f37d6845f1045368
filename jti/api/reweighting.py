"""The evidence under another prior, from the draws of a finished run."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jti.estimators.ratios import log_mean_exp
from jti.estimators.series import variance_of_mean
from jti.model.definition import Model, Prior
from jti.model.density import as_jax
from jti.model.distributions import IndependentPrior
from jti.model.improper import improper_forms
from jti.model.scoring import log_prob_of_draw
from jti.model.summed_prior import with_continuous_state
from jti.results.result import Result
from jti.support.errors import ConvergenceError, ModelError
from jti.tempering.ladder import effective_share

MAX_PARETO_K = 0.5
MIN_EFFECTIVE_DRAWS = 100


class Reweighted(NamedTuple):
    log_evidence: float
    std_error: float
    effective_draws: float


def _functions(model: Model) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """A prior's sampler and log density, in the coordinates of `Result.draws`."""
    if improper_forms(model):
        raise ModelError("Reweighting needs proper priors. Run jti.evidence with the other one.")
    prior, args = with_continuous_state(model).prior, as_jax(model.args)
    if not isinstance(prior, Prior):
        independent = IndependentPrior(prior, transformed=not model.kernel)

        def sample(key: jax.Array) -> Any:
            return independent.evaluate(independent.sample(key))[0]

        def log_prob(draw: Any) -> jax.Array:
            leaves = independent.structure.flatten_up_to(draw)
            return jnp.array(list(map(log_prob_of_draw, independent.parts, leaves))).sum()

        if independent.normalized:
            return sample, log_prob
    elif prior.normalized and (
        density := prior.reported_log_prob if prior.report else prior.log_prob
    ):
        report = prior.report or (lambda params, *_: params)
        return lambda key: report(prior.sample(key, *args), *args), lambda draw: density(
            draw, *args
        )
    raise ModelError(
        "Reweighting needs each prior's normalised density on the reported draws: NumPyro "
        "distributions, a NumPyro or PyMC model, or a jti.Prior with normalized=True."
    )


def reweight(result: Result, model: Model, prior: Any) -> Reweighted:
    """log Z with `model`'s prior replaced by `prior`, without sampling again.

    Args:
        result: A finished run of `model`.
        model: The model that was run.
        prior: The other prior, or a `Model` whose prior to take. The likelihood stays the same.

    Raises:
        ValueError: The other prior is too different for these draws to speak for it.
    """
    from blackjax.diagnostics import pareto_khat

    if not result.reliable:
        raise ConvergenceError(result)
    if result.draws is None:
        raise ValueError("This result holds no draws to reweight.")
    other = prior
    if not isinstance(other, Model):
        other = Model(prior, model.log_likelihood, model.args, kernel=model.kernel)
    (old_sample, old), (new_sample, new) = _functions(model), _functions(other)
    key = jax.random.key(0)
    shapes = [
        jax.tree.map(jnp.shape, jax.eval_shape(sample, key)) for sample in (old_sample, new_sample)
    ]
    if shapes[0] != shapes[1]:
        raise ModelError(f"The priors have different parameters: {shapes[0]} and {shapes[1]}.")

    @jax.jit
    def evaluate(draws: Any) -> tuple[Any, Any]:
        covered = jax.vmap(lambda key: old(new_sample(key)))(jax.random.split(key, 4096))
        return jax.vmap(lambda draw: new(draw) - old(draw))(draws), covered

    log_weights, covered = map(np.asarray, evaluate(result.draws))
    if np.isnan(log_weights).any():
        raise ValueError(
            "Some draws lie too close to a bound for floating point, so their weights are lost. "
            "Run jti.evidence with the other prior."
        )
    if np.any(covered == -np.inf):
        raise ValueError(
            "The other prior has mass where the first has none. Run jti.evidence on it."
        )
    shift = float(log_mean_exp(log_weights))
    effective = (
        float(effective_share(log_weights)) * len(log_weights) if np.isfinite(shift) else 0.0
    )
    if effective >= MIN_EFFECTIVE_DRAWS:
        weights = np.exp(log_weights - shift)
        # The tail's shape matters only if some weight is large.
        if weights.max() < 5 or pareto_khat(weights, "right") <= MAX_PARETO_K:
            variance = variance_of_mean(weights.reshape(-1, result.chains))
            return Reweighted(
                result.log_evidence + shift, math.sqrt(result.std_error**2 + variance), effective
            )
    raise ValueError(
        f"The weights are too uneven to trust: {len(log_weights):,} draws are worth "
        f"{effective:.0f}, or their tail is too heavy. Run jti.evidence with the other prior."
    )
