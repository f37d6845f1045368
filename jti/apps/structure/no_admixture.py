"""Each individual comes from one population. Gibbs sampling, with the frequencies summed out.

The path starts from independent assignments: the prior, or one of a few fitted partitions. A fit
has one labelling, so the target is weighted by K! r, where r is the chance that a randomised
matching gives a state its own fit, and pairs each population with that fit's own. Over all fits
and relabellings r sums to 1, so the evidence is unchanged.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from scipy.special import log_softmax

import jti
from jti.apps.slots import active_slots
from jti.apps.structure.genotypes import Genotypes
from jti.apps.structure.gibbs import (
    Marginal,
    as_float32,
    chains_last,
    indicators,
    marginal_of,
    pick,
    redraw,
    update_in_turn,
)
from jti.apps.structure.partitions import Fit
from jti.support.trees import Array, Tree

_NATS_PER_MEMBER = 15  # so that even a population of one leaves no weight on other labellings
_START_POWER = 0.75  # wider than the shares; at 0.5 the estimate has twice the variance


class _Data(NamedTuple):
    counts: Array
    marginal: Marginal
    # By individual: for each gene copy, its allele's and its locus's row of the table, and what
    # to add to each for the prior and the individual's earlier copies.
    rows: Array
    offsets: Array
    own: Array
    log_odds: Array  # by fit
    log_start: Array  # by fit, individual and population
    affinity: Array  # the same; scores that match populations to a fit's
    active: Array


class _State(NamedTuple):
    fit: Array  # the one that this chain came from
    assignment: Array


def _predictive_terms(genotypes: Genotypes, prior_counts: np.ndarray) -> tuple[np.ndarray, ...]:
    """Shaped (individuals, groups, 2, factors). A missing copy has row 0 above and below."""
    indices, loci = genotypes.numbered
    seen = indices >= 0
    earlier = np.tri(indices.shape[2], k=-1, dtype=bool) & seen[:, :, None, :]
    repeats = (earlier & (indices[..., None] == indices[:, :, None, :])).sum(-1)
    locus_rows = np.broadcast_to(len(loci) + np.arange(indices.shape[1])[:, None], indices.shape)
    rows: np.ndarray = np.stack([indices * seen, locus_rows * seen], 1).reshape(len(indices), 2, -1)
    before: np.ndarray = np.stack([repeats * seen, earlier.sum(-1) * seen], 1).reshape(rows.shape)
    # A group's factors share one logarithm, and their product must stay within float32's range.
    digits = math.log10((prior_counts.max() + indices[:, 0].size + 1) / min(prior_counts.min(), 1))
    groups = -(-rows.shape[2] // min(int(36 / digits), 10))
    padding = (0, 0), (0, 0), (0, -rows.shape[2] % groups)
    rows, before = (
        np.pad(part, padding).reshape(len(rows), 2, groups, -1).swapaxes(1, 2)
        for part in (rows, before)
    )
    own = genotypes.counts[np.arange(len(rows))[:, None, None, None], rows]
    return rows.astype(np.int32), prior_counts[rows] + before, own * (rows[:, :, 1:] > 0)


def _members(assignment: Array, data: _Data) -> Array:
    return jax.nn.one_hot(assignment, len(data.active), dtype=data.counts.dtype)


def _log_start(state: _State, data: _Data) -> Array:
    shares = data.log_start[state.fit] * _members(state.assignment, data)
    return data.log_odds[state.fit] + jnp.sum(shares)


def _log_labelling(state: _State, data: _Data) -> Array:
    """log(K! r), from each population's affinity to each of every fit's."""
    scores = _members(state.assignment, data).T @ data.affinity
    likeness = scores.max(1).sum(1) + scores.max(2).sum(1)
    to_fit = jax.nn.log_softmax(likeness, where=jnp.isfinite(data.log_odds))[state.fit]
    unmatched = jnp.tri(len(data.active), dtype=bool) & data.active[:, None]
    chances = jnp.diag(scores[state.fit]) - jax.nn.logsumexp(scores[state.fit], 0, where=unmatched)
    return to_fit + jnp.sum(chances, where=data.active) + gammaln(data.active.sum() + 1.0)


def _log_ratio(state: _State, data: _Data, table: Array | None = None) -> Array:
    """The log of the target over the start."""
    if table is None:
        table = data.counts.T @ _members(state.assignment, data)
    log_joint = data.marginal(table) - len(state.assignment) * jnp.log(data.active.sum())
    if data.affinity is not None:
        log_joint += _log_labelling(state, data)
    return log_joint - _log_start(state, data)


def _sample(key: jax.Array, data: _Data) -> _State:
    uniforms = jax.random.uniform(key, (len(data.counts) + 1,))
    fit = jnp.asarray(pick(list(jnp.exp(data.log_odds)), jnp.isfinite(data.log_odds), uniforms[0]))
    shares = jnp.exp(data.log_start[fit]) * data.active
    return _State(fit, pick(list(shares.T), data.active, uniforms[1:]).astype(jnp.int8))


def _report(state: _State, data: _Data) -> Array:
    return state.assignment


def _log_predictive(table: jax.Array, was: Array, individual: Tree, data: _Data) -> Array:
    """By population and chain, the log chance of an individual's genotype given the others'."""

    def add_group(total: jax.Array, group: Tree) -> tuple[jax.Array, None]:
        rows, offsets, own = group
        counts = table.at[rows].get(mode="promise_in_bounds")
        above, below = (
            math.prod(count - mine * was + offset for count, mine, offset in zip(*side))
            for side in zip(counts, own, offsets)
        )
        return total + jnp.log(above / below), None

    groups = data.rows[individual], *as_float32((data.offsets[individual], data.own[individual]))
    return jax.lax.scan(add_group, jnp.zeros_like(was), groups, unroll=2)[0]


@chains_last
def _sweep(key: jax.Array, data: _Data, chains: tuple[_State, Array]) -> tuple[_State, Array]:
    """The new state, and its counts."""
    (fit, assignment), beta, slots = chains[0], as_float32(chains[1]), len(data.active)
    starts = jnp.moveaxis(as_float32(data.log_start), 0, -1)
    starts = starts if starts.shape[-1] == 1 else starts[..., fit]
    uniforms = jax.random.uniform(key, (len(assignment) + 2, len(beta)), jnp.float32)

    def draw(table: jax.Array, step: Tree) -> tuple[Array, Array, Array]:
        old, (individual, uniform) = step
        predictive = _log_predictive(table, indicators(old, slots), individual, data)
        logits = [
            jnp.where(on, beta * value + (1 - beta) * start, -jnp.inf)
            for on, value, start in zip(data.active, predictive, starts[individual])
        ]
        top = reduce(jnp.maximum, logits)
        new = redraw(old, [jnp.exp(logit - top) for logit in logits], data.active, uniform)
        return new, data.rows[individual], data.own[individual] > 0

    # A random direction makes the whole sweep reversible, so one Metropolis test can cover r.
    order = jnp.arange(len(assignment))
    order = jnp.where(uniforms[-1, 0] < 0.5, order, order[::-1])
    before = jnp.tensordot(as_float32(data.counts), indicators(assignment, slots), (0, 0))
    table, moved = update_in_turn(draw, before, assignment[order], (order, uniforms[:-2]))
    moved = moved[order]
    if data.affinity is not None:
        labelling = jax.vmap(_log_labelling, (-1, None))
        gain = labelling(_State(fit, moved), data) - labelling(chains[0], data)
        accept = jnp.log(uniforms[-2]) < beta * gain
        moved, table = jnp.where(accept, moved, assignment), jnp.where(accept, table, before)
    return _State(fit, moved), table


def _gibbs(
    key: jax.Array, state: _State, weights: jti.Terms, _: Tree, args: tuple[_Data]
) -> tuple[_State, jti.Terms, jti.StepInfo]:
    (data,) = args
    state, table = _sweep(key, data, (state, weights.likelihood))
    return state, jti.Terms(_log_start(state, data), _log_ratio(state, data, table)), jti.StepInfo()


def _start(fits: Sequence[Fit], slots: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`log_odds`, `log_start` and `affinity`, padded so that few numbers of fits compile."""
    heights = np.array([fit.bound for fit in fits])
    # Matching takes populations in order, and an empty one must not choose before the others.
    shares = np.array([fit.shares[:, np.argsort(-fit.shares.sum(0))] for fit in fits])
    padding = (
        (0, 4 ** math.ceil(math.log(len(fits), 4)) - len(fits)),
        (0, 0),
        (0, slots - shares.shape[2]),
    )
    # Masses are rough, and shares hold the others in place, so the start is wider than both.
    floor = (
        np.minimum(1 - shares.max(2).mean(1), 0.2) * 0.6 / shares.shape[2] + 0.2 / shares[0].size
    )
    start = shares**_START_POWER + floor[:, None, None]
    return (
        np.pad(log_softmax(heights / 2), padding[0], constant_values=-np.inf),
        np.pad(np.log(start / start.sum(2, keepdims=True)), padding),
        np.pad(_NATS_PER_MEMBER * shares, padding),
    )


def build(
    genotypes: Genotypes, populations: int, concentration: float, fits: Sequence[Fit] = ()
) -> jti.Model:
    """The model, whose draws are each individual's population. Its path starts from any `fits`."""
    active = active_slots(populations)
    uniform = np.full((1, len(genotypes.alleles), len(active)), -math.log(populations))
    start = _start(fits, len(active)) if fits else (np.zeros(1), uniform, None)
    terms = _predictive_terms(genotypes, genotypes.dirichlet(concentration)[0])
    data = _Data._make(
        [genotypes.counts, marginal_of(genotypes, concentration), *terms, *start, active]
    )
    prior = jti.Prior(_log_start, _sample, normalized=True, report=_report)
    return jti.Model(
        prior, _log_ratio, (data,), kernel=jti.Kernel(_gibbs), exchangeable=populations
    )
