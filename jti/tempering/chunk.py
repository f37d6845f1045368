"""The compiled chunk: sweeps of kernel moves and swaps over a fixed number of slots.

A slot holds one chain at one rung. Everything that adapts is an argument, so warm-up and
sampling share one compilation. The rung at β = 0 needs no slot: its exact draws arrive as offers.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jti.model.kernel import StepInfo, Tuning, weigh
from jti.runtime.particles import Context, Particles, Plan
from jti.support.trees import choose
from jti.tempering import kernels

MAX_SWEEPS = 32
EXACT_DRAW = -1  # the partner of the lowest chain


class Slots(NamedTuple):
    """What each slot does."""

    beta: Any
    weights: Any
    step_size: Any
    metric: Any
    ladder: Any  # which independent ladder the slot belongs to
    partners: Any  # in even and in odd sweeps; a slot that sits out names itself
    top: Any


class Schedule(NamedTuple):
    """What all slots share."""

    direction: Any
    first_sweep: Any
    last_sweep: Any
    num_steps: Any
    ladders: Any


class Noise(NamedTuple):
    """By sweep and slot. Made on the host, since each generator in a program is slow to compile."""

    seeds: Any
    jitter: Any  # a factor on the step size
    uniforms: Any


def draw_noise(rng: np.random.Generator, width: int, *, jittered: bool) -> Noise:
    """The jitter is usually near 1, and one time in eight small enough for a funnel's neck."""
    share, uniforms = rng.random((2, MAX_SWEEPS, width))
    jitter = np.where(share > 0.125, 0.65 + 0.6 * share, 0.7 * (0.1 + 7.2 * share) ** 2)
    seeds = rng.integers(2**32, size=(MAX_SWEEPS, width, 2), dtype=np.uint32)
    return Noise(seeds, jitter if jittered else np.ones_like(jitter), uniforms)


class Chains(NamedTuple):
    particles: Particles
    from_base: Any  # whether the state has been at β = 0 since it was last at the top


class Record(NamedTuple):
    """By sweep and slot, and zero at sweeps not run, so the records of a chunk's slices add up."""

    integrand: Any
    info: StepInfo
    swaps: Any  # probability of swapping with the rung below
    round_trips: Any
    draws: Particles  # from the top rung, by sweep and then ladder


def key_from(seed: Any) -> Any:
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def run_chunk(
    plan: Plan, shared: tuple[Context, Schedule], group: tuple[Noise, Chains, Slots, Particles]
) -> tuple[Chains, Record]:
    """Advances one group. `offers` holds an exact draw for each ladder and each even sweep."""
    context, schedule = shared
    noise, chains, slots, offers = group
    width, room, dtype = len(slots.beta), len(offers.terms), plan.density.dtype
    own = jnp.arange(width)

    def integrand(particles: Particles) -> Any:
        return weigh(schedule.direction, particles.terms.T)

    def move(key: Any, particle: Particles, weights: Any, step_size: Any, metric: Any) -> Any:
        tuning = Tuning(step_size, schedule.num_steps, metric)
        return kernels.step(plan, context, key, particle, weights, tuning)

    def sweep(index: Any, carry: tuple[Chains, Record]) -> tuple[Chains, Record]:
        (particles, from_base), record = carry
        keys, step_size = key_from(noise.seeds[index]), slots.step_size * noise.jitter[index]
        particles, info = plan.over_chains(
            move, keys, particles, slots.weights, step_size, slots.metric
        )
        values = integrand(particles)
        place = jnp.where(slots.top, index * schedule.ladders + slots.ladder, room)
        draws = jax.tree.map(
            lambda kept, new: kept.at[place].set(new, mode="drop"), record.draws, particles
        )

        partner = slots.partners[:, index % 2]
        exact = partner == EXACT_DRAW
        offer = offers.take(index // 2 * schedule.ladders + slots.ladder)
        other = choose(exact, offer, particles.take(partner))
        gap = slots.beta - jnp.where(exact, 0, slots.beta[partner])
        chance = jnp.exp(jnp.minimum(gap * (integrand(other) - values), 0))
        # Both halves of a pair compute the same chance and read the same uniform.
        swap = (gap != 0) & (noise.uniforms[index, jnp.maximum(own, partner)] < chance)
        from_base = jnp.where(swap, exact | from_base[partner], from_base)
        row = values, info, jnp.where(gap > 0, chance, 0), from_base & slots.top
        series = jax.tree.map(lambda old, new: old.at[index].set(new), record[:-1], row)
        moved = Chains(choose(swap, other, particles), from_base & ~slots.top)
        return moved, Record._make([*series, draws])

    zeros = jnp.zeros((MAX_SWEEPS, width), dtype)
    info = jax.tree.map(lambda _: zeros, StepInfo())
    empty = Record(zeros, info, zeros, zeros > 0, jax.tree.map(jnp.zeros_like, offers))
    return jax.lax.fori_loop(schedule.first_sweep, schedule.last_sweep, sweep, (chains, empty))
