"""The compiled chunk: sweeps of kernel moves and swaps over a fixed number of slots.

A slot holds one chain at one rung. Everything that adapts is an argument, so warm-up and
sampling share one compilation. The rung at β = 0 needs no slot: its exact draws arrive as offers.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jti.model.kernel import Tuning, weigh
from jti.runtime.devices import Arrays, Program
from jti.runtime.particles import Context, Particles, Plan
from jti.support.trees import Tree, choose, take
from jti.tempering import kernels

EXACT_DRAW = -1  # the partner of the lowest chain


class Settings(NamedTuple):
    """By rung on the host, and by slot on the devices."""

    beta: np.ndarray
    weights: np.ndarray
    step_size: np.ndarray
    metric: kernels.Metric | None


class Slots(NamedTuple):
    """What each slot does, in every group."""

    settings: Settings
    ladder: np.ndarray  # which independent ladder the slot belongs to
    partners: np.ndarray  # in even and in odd sweeps; a slot that sits out names itself
    top: np.ndarray  # whether the slot is at β = 1
    tops: np.ndarray  # those slots, by ladder, and then any others


class Schedule(NamedTuple):
    first_sweep: jax.Array
    last_sweep: jax.Array
    num_steps: jax.Array
    ladders: jax.Array
    watched: jax.Array  # the ladders whose draws at the top are recorded


class Noise(NamedTuple):
    """By sweep and slot. A generator inside the chunk would be compiled again for every model."""

    chance: kernels.Kick | jax.Array  # for a kernel other than HMC, a seed
    jitter: jax.Array  # a factor on the step size
    swap: jax.Array


class Chains(NamedTuple):
    particles: Particles
    from_base: Tree  # whether the state has been at β = 0 since it was last at the top


class Totals(NamedTuple):
    """Sums over sweeps."""

    acceptance: np.ndarray
    evaluations: np.ndarray
    divergences: np.ndarray
    failures: np.ndarray
    swaps: np.ndarray  # the probability of swapping with the rung below
    round_trips: np.ndarray


class Record(NamedTuple):
    """Zero at sweeps not run, so the records of a chunk's slices add up."""

    series: jax.Array  # the integrand and its control variate, by sweep and slot
    totals: jax.Array  # by slot, in the order of `Totals`
    draws: Particles  # from the top rung, by sweep and then watched ladder, without gradients


def draw_noise(
    arrays: Arrays,
    group: tuple[jax.Array, jax.Array],
    sweeps: int,
    *,
    shape: tuple[int, int, int],
    dtype: np.dtype,
    kernel: str,
) -> Noise:
    """The jitter is usually near 1, and one time in eight small enough for a funnel's neck."""
    (seed, caution), (room, width, size) = group, shape
    rng, made = arrays.generator(seed), (arrays.worth_making(sweeps, room), width)
    share, accept, swap = rng.random((3, *made))
    jitter = arrays.xp.where(share > 0.125, 0.65 + 0.6 * share, 0.7 * (0.1 + 7.2 * share) ** 2)
    jitter = arrays.xp.ones_like(jitter) if kernel == "own" else caution * jitter
    if kernel == "hmc":
        chance = kernels.Kick(rng.standard_normal((*made, size), dtype), accept.astype(dtype))
    else:
        chance = rng.integers(2**32, size=(*made, 2), dtype=np.uint32)
    noise = Noise(chance, jitter.astype(dtype), swap.astype(dtype))
    return jax.tree.map(lambda leaf: arrays.extended(leaf, room), noise)


def running_totals(arrays: Arrays, totals: jax.Array, last_slots: jax.Array) -> jax.Array:
    return totals.cumsum(0)[last_slots]


def _written(buffers: Tree, rows: Tree, start: jax.Array) -> Tree:
    """Unlike a scatter, this is no loop on a CPU."""
    return jax.tree.map(
        lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, start, 0), buffers, rows
    )


def _run_chunk(
    plan: Plan,
    shared: tuple[Context, Slots, jax.Array, Schedule],
    group: tuple[Noise, Chains, Particles],
) -> tuple[Chains, Record]:
    """Advances one group. `offers` holds an exact draw for each ladder and each even sweep."""
    (context, slots, direction, schedule), (noise, chains, offers) = shared, group
    settings = slots.settings
    width, dtype = len(slots.top), plan.density.dtype
    own = jnp.arange(width)

    def integrand(particles: Particles) -> jax.Array:
        return weigh(direction, particles.terms.T)

    def move(chance: Tree, particle: Particles, settings: Settings, jitter: jax.Array) -> Tree:
        tuning = Tuning(settings.step_size * jitter, schedule.num_steps, settings.metric)
        return kernels.step(plan, context, chance, particle, settings.weights, tuning)

    def sweep(index: jax.Array, carry: tuple[Chains, Record]) -> tuple[Chains, Record]:
        (particles, from_base), record, now = *carry, take(noise, index)
        particles, info = plan.over_chains(move, now.chance, particles, settings, now.jitter)
        values, top = integrand(particles), particles.without_gradients().take(slots.tops)
        top = choose(own < schedule.watched, top, jax.tree.map(jnp.zeros_like, top))
        draws = _written(record.draws, top, index * schedule.watched)

        partner = slots.partners[:, index & 1]
        exact = partner == EXACT_DRAW
        offer = offers.take((index >> 1) * schedule.ladders + slots.ladder)
        other = choose(exact, offer, particles.take(partner))
        gap = settings.beta - jnp.where(exact, 0, settings.beta[partner])
        chance = jnp.exp(jnp.minimum(gap * (integrand(other) - values), 0))
        # Both halves of a pair compute the same chance and read the same uniform.
        swap = (gap != 0) & (now.swap[jnp.maximum(own, partner)] < chance)
        from_base = jnp.where(swap, exact | from_base[partner], from_base)
        counted = [info.acceptance, info.evaluations, info.divergent, info.failed]
        counted += [jnp.where(gap > 0, chance, 0), from_base & slots.top]
        series = _written(record.series, jnp.stack([values, info.control], 1)[None], index)
        moved = Chains(choose(swap, other, particles), from_base & ~slots.top)
        return moved, Record(series, record.totals + jnp.stack(counted, 1, dtype=dtype), draws)

    empty = Record(
        jnp.zeros((plan.sweeps, width, 2), dtype),
        jnp.zeros((width, len(Totals._fields)), dtype),
        jax.tree.map(
            lambda leaf: jnp.zeros((plan.room + width, *leaf.shape[1:]), leaf.dtype),
            offers.without_gradients(),
        ),
    )
    return jax.lax.fori_loop(schedule.first_sweep, schedule.last_sweep, sweep, (chains, empty))


CHUNK = Program(_run_chunk, has_draft=True)
