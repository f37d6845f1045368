"""A model whose prior is a fitted start, and whose likelihood is the posterior over that start.

Given the frequencies, individuals are independent, and given the ancestries, loci are. So every
individual, and then every locus, makes its own Metropolis move at once. The moves keep the start,
so a rung accepts them on its power of the ratio alone.

The start fits one mode in one labelling. The target is therefore weighted by K! r, where r is the
chance that a randomised matching gives a state to that mode and labelling. Over all of them r sums
to 1, so the modes' evidences add up.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

import jti
from jti.apps.structure.assumptions import MAX_ALPHA
from jti.apps.structure.gibbs import added, as_float32, chains_last
from jti.apps.structure.summed.copula import Copula
from jti.apps.structure.summed.panel import Panel
from jti.support.trees import Array, Tree

_RIDGE_STEP = 2.3  # the length at which about two such moves in five are accepted
_NEGLIGIBLE_LOGIT = 6.0  # a share of a quarter of a percent, which few data sets can tell from none
_SHORT_BELOW = 0.064  # a squared normal deviate, one time in five


class Layers[Part](NamedTuple):
    """Shares are the logits of stick-breaking fractions, by coordinate and then block."""

    ancestry: Part  # by stick and individual
    frequencies: Part  # by population, and stick and locus together
    alpha: Part  # one number, the logit of α's place in its prior; unused if α is fixed


class Ridges(NamedTuple):
    """Directions in which many blocks wander together, such as a stretch of every ancestry."""

    axes: Layers[Array]  # unit vectors, on a last axis
    variances: Array  # under the posterior; the start's are 1


class Data(NamedTuple):
    panel: Panel
    start: Layers[Copula]
    ridges: Ridges
    affinity: Array  # by population and individual, scores that match ancestries to the start's
    rivals: Array  # each mode's mean ancestries, with this one's first
    alpha: float | None
    concentration: float


class _Shares(NamedTuple):
    """Simplexes, with each block's terms in the ratio."""

    values: Array
    log_product: Array
    surprise: Array  # minus the log density of the start


def _log_shares(sticks: Array, used: Array | bool = True) -> Array:
    """Along the first axis. Where sticks are not `used`, the next share takes all that is left."""
    log_larger = -jnp.log1p(jnp.exp(-jnp.abs(sticks)))
    taken, left = (
        jnp.where(used, log_larger + jnp.minimum(side, 0), 0) for side in (sticks, -sticks)
    )
    zeros = jnp.zeros_like(taken[:1])
    return jnp.concatenate([taken, zeros]) + jnp.concatenate([zeros, jnp.cumsum(left, 0)])


def _shares(sticks: Array, surprise: Array, exists: Array) -> _Shares:
    logs = _log_shares(sticks, exists[1:])
    values = jnp.where(exists, jnp.exp(logs), 0)
    return _Shares(
        values / added(values),  # a bias in exp would add up over a million gene copies
        added(jnp.where(exists, logs, 0)),
        added(jnp.where(exists[1:], surprise, 0)),
    )


def _with_tails(sticks: Array, factor: Array) -> Array:
    inner = sticks.clip(-_NEGLIGIBLE_LOGIT, _NEGLIGIBLE_LOGIT)
    return inner + factor * (sticks - inner)


@jax.jit
def _tail_factor(logit: Array, start: Copula) -> Array:
    """The log of a negligible share goes as 1 / α. A start that did not would make a funnel."""
    middle = start.forward(jnp.zeros((1, 1, 1), jnp.float32))[0]
    return jax.nn.sigmoid(middle) / jax.nn.sigmoid(logit)


def _ancestry_sticks(state: Layers[Array], data: Data) -> tuple[Array, Array]:
    sticks, surprise = data.start.ancestry.forward(state.ancestry)
    if data.alpha is not None:
        return sticks, surprise
    factor = _tail_factor(data.start.alpha.forward(state.alpha)[0], data.start.alpha)
    stretch = jnp.where(jnp.abs(sticks) > _NEGLIGIBLE_LOGIT, jnp.log(factor), 0)
    return _with_tails(sticks, factor), surprise + stretch


def forward(state: Layers[Array], data: Data) -> tuple[Layers[Array], Array]:
    """The logits, and minus the log of their density under the start."""
    others = (part.forward(normal) for part, normal in zip(data.start[1:], state[1:]))
    values, surprises = zip(_ancestry_sticks(state, data), *others)
    alpha = values[2] * (data.alpha is None)  # or its noise would pass for a ridge
    return Layers(values[0], values[1], alpha), added(part.sum((0, 1)) for part in surprises)


def for_copulas(values: Layers[np.ndarray], alpha: Copula | None) -> Layers[np.ndarray]:
    """Logits with the effect of a free α undone."""
    if alpha is None:
        return values
    factor = np.asarray(_tail_factor(values.alpha, alpha))
    return values._replace(ancestry=np.asarray(_with_tails(values.ancestry, 1 / factor)))


def _ancestry(state: Layers[Array], data: Data) -> _Shares:
    exists = np.ones((len(state.ancestry) + 1, 1, 1), bool)
    return _shares(*_ancestry_sticks(state, data), exists)


def _frequencies(normal: Array, data: Data) -> _Shares:
    shape = len(normal), -1, data.panel.exists.shape[1], normal.shape[-1]
    found = data.start.frequencies.forward(normal)
    sticks, surprise = (part.reshape(shape).swapaxes(0, 1) for part in found)
    values, *terms = _shares(sticks, surprise, data.panel.exists[:, None, :, None])
    return _Shares(values, *map(added, terms))


def _alpha(normal: Array, data: Data) -> tuple[Array, Array]:
    """α, and the log of its prior over its start."""
    if data.alpha is not None:
        return jnp.full(normal.shape[-1], data.alpha), jnp.zeros(normal.shape[-1])
    logit, surprise = (part[0, 0].astype(float) for part in data.start.alpha.forward(normal))
    return MAX_ALPHA * jax.nn.sigmoid(logit), _log_shares(logit[None]).sum(0) + surprise


def _log_dirichlet_constant(sizes: Array | int, concentration: Array | float) -> Array:
    return gammaln(sizes * concentration) - sizes * gammaln(concentration)


def _log_claim(ancestry: Array, data: Data) -> Array:
    """log(K! r). The nearest mode claims a state, and its populations choose theirs in turn."""
    ancestry = ancestry.astype(float)
    scores = jnp.einsum("ki,jic->kjc", data.affinity, ancestry)
    chances = (row[place] - jax.nn.logsumexp(row[place:], 0) for place, row in enumerate(scores))
    value = added(chances) + math.lgamma(len(scores) + 1)
    if len(data.rivals) > 1:  # by who shares ancestry with whom, which needs no labels
        nearness = (jnp.einsum("mki,jic->mkjc", data.rivals, ancestry) ** 2).sum((1, 2))
        nearness -= ((data.rivals @ data.rivals.mT) ** 2).sum((1, 2))[:, None] / 2
        value += jax.nn.log_softmax(nearness, 0)[0]
    return value


def _locus_terms(ancestry: _Shares, frequencies: _Shares, data: Data) -> Array:
    likelihood = data.panel.by_locus(ancestry.values, data.panel.table(frequencies.values))
    return likelihood + data.concentration * frequencies.log_product + frequencies.surprise


def _total(state: Layers[Array], ancestry: _Shares, locus_terms: Array, data: Data) -> Array:
    (alpha, log_ratio), populations = _alpha(state.alpha, data), len(ancestry.values)
    constants = _log_dirichlet_constant(data.panel.exists.sum(0), data.concentration)
    individual_terms = alpha * ancestry.log_product + ancestry.surprise
    return (
        (locus_terms + populations * constants[:, None]).sum(0)
        + (individual_terms + _log_dirichlet_constant(populations, alpha)).sum(0)
        + _log_claim(ancestry.values, data)
        + log_ratio
        + data.panel.offset
    )


def log_ratios(state: Layers[Array], data: Data) -> Array:
    """The log of the target over the start, by chain."""
    ancestry, frequencies = _ancestry(state, data), _frequencies(state.frequencies, data)
    return _total(state, ancestry, _locus_terms(ancestry, frequencies, data), data)


class _Noise(NamedTuple):
    """For one layer's Crank–Nicolson steps, of which most are fresh draws."""

    normal: Array
    fresh: Array  # by block, the weight of `normal` in the offer
    allowance: Array  # by block, the fall in log density that it may make

    def offer(self, normal: Array) -> Array:
        return jnp.sqrt(1 - self.fresh**2) * normal + self.fresh * self.normal


def _exponential(pair: Array) -> Array:
    return (pair[0] ** 2 + pair[1] ** 2) / 2


def _noise(key: jax.Array, layers: list[Array], spare: int) -> tuple[list[_Noise], Array]:
    """Also `spare` rows of normal deviates. Each separate draw would take a second to compile."""
    counts, chains = [(len(layer) + 3) * layer.shape[1] for layer in layers], layers[0].shape[2]
    normal = jax.random.normal(key, (sum(counts) + spare, chains), jnp.float32)
    *parts, last = jnp.split(normal, np.cumsum(counts))
    parts = [part.reshape(-1, *layer.shape[1:]) for part, layer in zip(parts, layers)]
    return [
        _Noise(part[3:], jnp.minimum(part[2] ** 2 / _SHORT_BELOW, 1), _exponential(part))
        for part in parts
    ], last


def _move_ancestry(
    noise: _Noise,
    allowance: Array,
    state: Layers[Array],
    table: list[Array],
    beta: Array,
    data: Data,
) -> tuple[Array, _Shares]:
    offer, alpha = noise.offer(state.ancestry), _alpha(state.alpha, data)[0]
    old, new = (_ancestry(one, data) for one in (state, state._replace(ancestry=offer)))
    gain = data.panel.gain_by_individual(old.values, new.values, table)
    gain += alpha * (new.log_product - old.log_product) + new.surprise - old.surprise
    accept = beta * gain > -noise.allowance
    # The moves together are reversible, so one more test covers r.
    gain = _log_claim(jnp.where(accept, new.values, old.values), data)
    accept &= beta * (gain - _log_claim(old.values, data)) > -allowance
    return jax.tree.map(partial(jnp.where, accept), (offer, new), (state.ancestry, old))


def _move_frequencies(
    noise: _Noise, normal: Array, before: Array, ancestry: _Shares, beta: Array, data: Data
) -> tuple[Array, Array]:
    """Also the loci's new terms. A locus of many alleles would refuse a change in all at once."""
    sticks, loci = len(data.panel.exists) - 1, len(before)

    def move_stick(stick: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (normal, before), moving = carry, (np.arange(sticks * loci) // loci == stick)[:, None]
        offer = jnp.where(moving, noise.offer(normal), normal)
        after = _locus_terms(ancestry, _frequencies(offer, data), data)
        accept = beta * (after - before) > -jnp.reshape(noise.allowance, (sticks, loci, -1))[stick]
        moved = jnp.where(jnp.tile(accept, (sticks, 1)), offer, normal)
        return moved, jnp.where(accept, after, before)

    return jax.lax.fori_loop(0, sticks, move_stick, (normal, before))


def _along_ridges(
    normal: Array, state: Layers[Array], beta: Array, ridges: Ridges
) -> Layers[Array]:
    variances = 1 / (1 - beta + beta / ridges.variances[:, None])
    steps, axes = _RIDGE_STEP * jnp.sqrt(variances / variances.sum(0)) * normal, ridges.axes
    return jax.tree.map(lambda part, own: part + as_float32(own) @ as_float32(steps), state, axes)


def _metropolis(
    pair: Array, offer: Layers[Array], chains: tuple[Layers[Array], Array], beta: Array, data: Data
) -> tuple[Layers[Array], Array]:
    """For a symmetric offer that changes every block. `chains` are states and their log ratios."""
    (state, ratios), new = chains, log_ratios(offer, data)
    accept = beta * (new - ratios) + _log_start(offer) - _log_start(state) > -_exponential(pair)
    return jax.tree.map(partial(jnp.where, accept), (offer, new), chains)


def _sweep(
    key: jax.Array, state: Layers[Array], beta: Array, data: Data
) -> tuple[Layers[Array], Array]:
    (by_individual, by_locus), spare = _noise(key, [*state[:2]], 8 + len(data.ridges.variances))
    for_claim, for_alpha, alpha_step, for_ridges, ridge_step = jnp.split(spare, [2, 4, 6, 8])
    old = _frequencies(state.frequencies, data)
    table, allowance = data.panel.table(old.values), _exponential(for_claim)
    moved, ancestry = _move_ancestry(by_individual, allowance, state, table, beta, data)
    terms = _locus_terms(ancestry, old, data)
    frequencies, terms = _move_frequencies(by_locus, state.frequencies, terms, ancestry, beta, data)
    chains = Layers(moved, frequencies, state.alpha), _total(state, ancestry, terms, data)
    if data.alpha is None:  # steps of any scale, since α can be far from where it was fitted
        offer = chains[0]._replace(alpha=state.alpha + jnp.exp(alpha_step[0]) * alpha_step[1])
        chains = _metropolis(for_alpha, offer, chains, beta, data)
    offer = _along_ridges(ridge_step, chains[0], beta, data.ridges)
    return _metropolis(for_ridges, offer, chains, beta, data)


def sweeps(
    key: jax.Array, shared: tuple[Data, Array | int], chains: tuple[Layers[Array], Array]
) -> tuple[Layers[Array], Array, Array]:
    """The states after a number of sweeps, their log densities at the start, and their log ratios.

    Without the loop round it, XLA would work a sweep out again inside the engine's swaps.
    """
    (data, count), (state, beta) = shared, chains
    state, ratios = jax.lax.fori_loop(
        0,
        count,
        lambda index, moved: _sweep(jax.random.fold_in(key, index), moved[0], beta, data),
        (state, beta),
    )
    return state, _log_start(state), ratios


def _log_start(state: Layers[Array]) -> Array:
    return added(jax.scipy.stats.norm.logpdf(layer).sum((0, 1), dtype=float) for layer in state)


def _sample(key: jax.Array, data: Data) -> Layers[Array]:
    sizes = [math.prod(part.shape) for part in data.start]
    parts = jnp.split(jax.random.normal(key, (sum(sizes),), jnp.float32), np.cumsum(sizes))
    return Layers._make(part.reshape(own.shape) for part, own in zip(parts, data.start))


_sweeps_one = chains_last(sweeps)
_log_ratio_one = chains_last(lambda _, data, state: log_ratios(state, data))


@chains_last
def _report_one(_: None, data: Data, state: Layers[Array]) -> dict[str, Tree]:
    ancestry = _ancestry(state, data).values.swapaxes(0, 1)
    return {"ancestry": ancestry, "alpha": _alpha(state.alpha, data)[0]}


def _log_prior(state: Layers[Array], data: Data) -> Array:
    return _log_start(state)


def _log_ratio(state: Layers[Array], data: Data) -> Array:
    return _log_ratio_one(None, data, state)


def _report(state: Layers[Array], data: Data) -> dict[str, Tree]:
    return _report_one(None, data, state)


def _step(
    key: jax.Array, state: Layers[Array], weights: jti.Terms, tuning: jti.Tuning, args: tuple[Data]
) -> tuple[Layers[Array], jti.Terms, jti.StepInfo]:
    state, *terms = _sweeps_one(key, (*args, tuning.num_steps), (state, weights.likelihood))
    return state, jti.Terms(*terms), jti.StepInfo()


def build(data: Data) -> jti.Model:
    """The model, whose draws are α and each individual's ancestry."""
    prior = jti.Prior(_log_prior, _sample, normalized=True, report=_report)
    kernel = jti.Kernel(_step)
    return jti.Model(prior, _log_ratio, (data,), kernel=kernel)
