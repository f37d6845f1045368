"""The shortest ladder, for a whole stack of data sets in one compiled program.

Where a posterior has one mode and is close to its Laplace approximation, a single stepping stone
from that approximation gives log Z. Each data set comes back with a verdict on whether that held.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jti.checks.thresholds import ALARM
from jti.model.density import Data
from jti.model.kernel import Tuning
from jti.modes.climb import climb
from jti.modes.surprise import Lanes, Sieve, rank
from jti.references.mixture import PackedMixture
from jti.runtime.particles import SENTINEL, Context, Plan, evaluate_raw
from jti.tempering import kernels
from jti.tempering.chunk import key_from

CLIMBS = 16
LANES = 256
PRIOR_DRAWS = 512
WITNESS_STEPS = 16


class Survey(NamedTuple):
    """A Laplace approximation, and what is needed to judge it."""

    mean: Any
    factor: Any
    single_mode: Any
    witnesses: Any  # annealed from the prior, in whitened coordinates
    witness_terms: Any


def _context(data: Data, basis: Any = None, whitener: Any = None) -> Context:
    return Context(data, jnp.array(True), None, basis, whitener)


def _survey(plan: Plan, data: Data, seed: Any, lanes: Lanes, pulls: Any, rounds: Any) -> Survey:
    density, size = plan.density, plan.density.size
    context = _context(data)
    draw_key, move_key = jax.random.split(key_from(seed))
    states = jax.vmap(lambda key: density.sample(data, key))(
        jax.random.split(draw_key, PRIOR_DRAWS)
    )
    prior = plan.over_chains(lambda state: evaluate_raw(plan, context, state), states)
    ordinary = (
        (prior.terms > SENTINEL).all()
        & jnp.isfinite(prior.terms).all()
        & jnp.isfinite(prior.gradients).all()
    )
    centre = states.mean(0)
    scale = jnp.abs(states - centre).mean(0)
    # By Stein's identity these have mean zero if the prior's draws follow its density.
    bounded, slopes = jnp.tanh((states - centre) / scale), prior.gradients[:, 0] * scale
    stein = jnp.hstack([slopes, bounded * slopes + 1 - bounded**2])
    ordinary &= (stein.mean(0) ** 2 * PRIOR_DRAWS < ALARM**2 * stein.var(0)).all()

    def log_posterior(state: Any) -> Any:
        return density.log_prior(data, state) + density.log_likelihood(data, state)

    # Three passes, as in a full run: half on the likelihood alone, then on to the posterior's
    # modes, then from the prior draws that the best mode explains worst.
    def search(carry: tuple[Any, Any], index: Any) -> tuple[tuple[Any, Any], Any]:
        on_prior = (index > 0) | (jnp.arange(CLIMBS) % 2 == 0)
        weights = jnp.stack([on_prior, jnp.ones(CLIMBS), jnp.zeros(CLIMBS)], 1).astype(scale.dtype)
        ends, *_ = climb(plan, (context, scale), (carry[0], weights))
        heights = plan.over_chains(log_posterior, ends)
        mode = ends[jnp.argmax(heights)]
        precision = -jax.hessian(log_posterior)(mode)
        whitener = jnp.linalg.cholesky(precision).T
        known = PackedMixture(1, None, heights.max()[None], mode[None], whitener[None])
        sieve = Sieve(data, states - centre, known, 0, jnp.where(index == 1, rounds, 0))
        origin = centre + pulls[:, None] * (mode - centre)
        sifted, surprise = rank(plan, sieve, lanes._replace(origin=origin))
        starts = jnp.where(index == 0, ends, sifted[jax.lax.top_k(surprise, CLIMBS)[1]])
        return (starts, precision), (ends, mode)

    start = states[:CLIMBS], jnp.zeros((size, size), scale.dtype)
    (_, precision), (ends, modes) = jax.lax.scan(search, start, jnp.arange(3))
    mode, lower = modes[-1], jnp.linalg.cholesky(precision)
    factor = jnp.linalg.inv(lower).T
    single_mode = ordinary & ((((ends[1:] - mode) @ lower) ** 2).sum(-1) < 1).all()

    # Witnesses find mass that no climb ends in, such as a broad base under a spike.
    curvature, axes = jnp.linalg.eigh(
        -factor.T @ jax.hessian(lambda state: density.log_prior(data, state))(mode) @ factor
    )
    basis, whitener = factor @ axes, (lower @ axes).T
    widest = ((states - states.mean(0)) @ whitener.T).var(0)
    curvature = jnp.clip(jnp.maximum(curvature, 1 / widest), 1e-30, 1)
    context, zeros = _context(data, basis, whitener), jnp.zeros(size, scale.dtype)

    def anneal(chains: Any, step: tuple[Any, Any]) -> tuple[Any, None]:
        key, remaining = step
        beta = curvature.min() ** remaining
        metric = kernels.Metric((curvature + beta * (1 - curvature)) ** -0.5, zeros, zeros, zeros)
        weights = jnp.array([1, beta, 0], scale.dtype)

        def move(key: Any, chain: Any, step_size: Any) -> Any:
            return kernels.step(plan, context, key, chain, weights, Tuning(step_size, 3, metric))[0]

        step_sizes = (
            jax.random.permutation(key, jnp.linspace(0.3, 0.9, CLIMBS, dtype=scale.dtype))
            * size**-0.125
        )
        return jax.vmap(move)(jax.random.split(key, CLIMBS), chains, step_sizes), None

    remaining = jnp.maximum(jnp.linspace(1, -0.3, WITNESS_STEPS), 0)
    steps = jax.random.split(move_key, WITNESS_STEPS), remaining
    chains, _ = jax.lax.scan(anneal, prior.take(slice(CLIMBS)), steps)
    return Survey(mode, factor, single_mode, (chains.state - mode) @ lower, chains.terms)


def survey_stack(plan: Plan, shared: tuple[Any, ...], group: tuple[Any, Any]) -> Survey:
    """`group` holds each data set's arrays and seed."""
    captured, *search = shared
    return jax.lax.map(lambda row: _survey(plan, Data(row[0], captured), row[1], *search), group)


def evaluate_stack(plan: Plan, captured: Any, group: tuple[Any, Any]) -> Any:
    """Each data set's log prior and log likelihood at its own states, as the model gives them."""

    def one(row: tuple[Any, Any]) -> Any:
        context = _context(Data(row[0], captured))
        return plan.over_chains(lambda state: evaluate_raw(plan, context, state).terms[:2], row[1])

    return jax.lax.map(one, group)


def report_stack(plan: Plan, captured: Any, group: tuple[Any, Any]) -> Any:
    return jax.lax.map(
        lambda row: plan.over_chains(
            lambda state: plan.density.report(Data(row[0], captured), state), row[1]
        ),
        group,
    )


# Spent on each data set, counting every climb at a typical 20 steps.
SURVEY_COST = PRIOR_DRAWS + CLIMBS * 3 * (20 + WITNESS_STEPS)
