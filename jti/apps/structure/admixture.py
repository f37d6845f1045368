"""Each gene copy has its own population. Gibbs sampling, with ancestry and frequencies summed out.

Copies that share neither an individual nor a locus are independent given the rest, so a whole
diagonal of the genotype matrix is updated at once.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jti
from jti.apps.slots import active_slots
from jti.apps.structure.assumptions import MAX_ALPHA, Assumptions
from jti.apps.structure.genotypes import Genotypes
from jti.apps.structure.gibbs import (
    UNASSIGNED,
    Marginal,
    as_float32,
    chains_last,
    marginal_of,
    redraw,
    update_in_turn,
)
from jti.support.trees import Array, Tree


class _Data(NamedTuple):
    rows: Array  # by diagonal: each copy's individual, allele and locus, as rows of the table
    seen: Array
    prior_counts: Array
    marginal: Marginal
    copies: Array  # by individual
    active: Array
    alpha: Tree  # None if free


class _State(NamedTuple):
    origins: Array  # each copy's population, by diagonal
    table: Array  # counts by population, for each allele, locus and individual
    alpha: Tree


def _diagonals(genotypes: Genotypes) -> tuple[np.ndarray, np.ndarray]:
    indices, allele_loci = genotypes.numbered
    individuals, loci, ploidy = indices.shape
    width = -(-loci // -(-loci // individuals))
    indices = np.pad(indices, ((0, 0), (0, -loci % width), (0, 0)), constant_values=-1)
    block, copy, shift, place = np.indices((indices.shape[1] // width, ploidy, individuals, width))
    individual, locus = (shift + place) % individuals, block * width + place
    allele = indices[individual, locus, copy]
    first_locus = len(allele_loci)
    rows = np.stack([first_locus + loci + individual, allele, first_locus + locus], -2)
    seen = (allele >= 0).reshape(-1, width)
    return (rows.reshape(-1, 3, width) * seen[:, None]).astype(np.int32), seen


def _by_individual(state: _State, data: _Data) -> Array:
    return state.table[-len(data.copies) :]


def _log_prior(state: _State, data: _Data) -> Array:
    counts = jnp.arange(data.seen.size // len(data.copies))

    def log_rising(base: Array, lengths: Array) -> Array:
        by_length = jnp.cumulative_sum(jnp.log(base + counts), include_initial=True)
        return jnp.sum(by_length[lengths.astype(int)])

    value = log_rising(state.alpha, _by_individual(state, data))
    value -= log_rising(state.alpha * data.active.sum(), data.copies)
    if data.alpha is None:
        return jnp.where(state.alpha < MAX_ALPHA, value - np.log(MAX_ALPHA), -jnp.inf)
    return value


def _log_likelihood(state: _State, data: _Data) -> Array:
    return data.marginal(state.table[: -len(data.copies)])


@chains_last
def _sweep(key: jax.Array, data: _Data, chains: tuple[_State, Array]) -> _State:
    state, beta = chains
    alpha, beta, prior_counts = as_float32((state.alpha, beta, data.prior_counts))

    def draw(table: jax.Array, step: Tree) -> tuple[Array, Array, Array]:
        old, (uniforms, rows, seen, prior_counts) = step
        counts = table.at[rows].get(mode="promise_in_bounds")

        def weight(population: int) -> Array:
            individual, allele, locus = (
                part[:, population] - (old == population) for part in counts
            )
            frequency = (allele + prior_counts[0]) / (locus + prior_counts[1])
            share = (individual + alpha) * data.active[population]
            return share * jnp.exp(beta * jnp.log(frequency))

        new = redraw(old, list(map(weight, range(len(data.active)))), data.active, uniforms)
        return jnp.where(seen[:, None], new, UNASSIGNED), rows, seen

    uniforms = jax.random.uniform(key, state.origins.shape, jnp.float32)
    inputs = uniforms, data.rows, data.seen, prior_counts[data.rows[:, 1:], None]
    table, origins = update_in_turn(draw, state.table, state.origins, inputs)
    return _State(origins, table, state.alpha)


def _sample(key: jax.Array, data: _Data) -> _State:
    """A sweep at β = 0 from empty counts is Pólya's urn, and so an exact draw."""
    alpha_key, origin_key = jax.random.split(key)
    alpha = MAX_ALPHA * (1 - jax.random.uniform(alpha_key)) if data.alpha is None else data.alpha
    table = jnp.zeros((len(data.prior_counts) + len(data.copies), len(data.active)), jnp.float32)
    empty = _State(jnp.full(data.seen.shape, UNASSIGNED, jnp.int8), table, alpha)
    return _sweep(origin_key, data, (empty, jnp.zeros(())))


def _move_alpha(
    key: jax.Array, state: _State, step_size: Array, data: _Data
) -> tuple[_State, Tree]:
    step_key, accept_key = jax.random.split(key)
    step = jnp.minimum(step_size, 5) * jax.random.normal(step_key)
    moved = state._replace(alpha=state.alpha * jnp.exp(step))
    chance = jnp.exp(jnp.minimum(_log_prior(moved, data) - _log_prior(state, data) + step, 0))
    alpha = jnp.where(jax.random.uniform(accept_key) < chance, moved.alpha, state.alpha)
    return state._replace(alpha=alpha), chance


def _gibbs(
    key: jax.Array, state: _State, weights: jti.Terms, tuning: jti.Tuning, args: tuple[_Data]
) -> tuple[_State, jti.Terms, jti.StepInfo]:
    (data,) = args
    origin_key, alpha_key = jax.random.split(key)
    state, acceptance = _sweep(origin_key, data, (state, weights.likelihood)), 1.0
    if data.alpha is None:
        state, acceptance = _move_alpha(alpha_key, state, tuning.step_size, data)
    return (
        state,
        jti.Terms(_log_prior(state, data), _log_likelihood(state, data)),
        jti.StepInfo(acceptance),
    )


def _report(state: _State, data: _Data) -> dict[str, Tree]:
    shares = (_by_individual(state, data) + state.alpha) * data.active
    return {
        "ancestry": (shares / shares.sum(1, keepdims=True)).astype(jnp.float32),
        "alpha": state.alpha,
    }


def build(genotypes: Genotypes, populations: int, assumptions: Assumptions) -> jti.Model:
    """The model, whose draws are α and each individual's expected ancestry."""
    alpha = None if assumptions.alpha is None else float(assumptions.alpha)
    copies = (genotypes.alleles >= 0).sum((1, 2))
    prior_counts, _ = genotypes.dirichlet(assumptions.concentration)
    marginal, active = marginal_of(genotypes, assumptions.concentration), active_slots(populations)
    data = _Data(*_diagonals(genotypes), prior_counts, marginal, copies, active, alpha)
    prior = jti.Prior(_log_prior, _sample, normalized=True, report=_report)
    kernel = jti.Kernel(_gibbs, 0.44 if alpha is None else None)
    return jti.Model(prior, _log_likelihood, (data,), kernel=kernel, exchangeable=populations)
