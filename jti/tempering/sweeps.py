"""Running chunks. The chains stay on the devices, and the host gets their totals by rung."""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np

from jti.runtime.devices import Grouped, Program, together
from jti.runtime.particles import Particles
from jti.support.errors import KernelError
from jti.support.trees import Tree
from jti.tempering.chunk import (
    CHUNK,
    EXACT_DRAW,
    Chains,
    Noise,
    Record,
    Schedule,
    Settings,
    Slots,
    Totals,
    draw_noise,
    running_totals,
)
from jti.tempering.jumps import Jumps, draw_jumps
from jti.tempering.kernels import Metric
from jti.tempering.path import Path
from jti.tempering.sampler import HEAVY_NUMBERS, PRIOR_PATH, Sampler, add_slices


class Batch(NamedTuple):
    """How a group's slots are used: rung r of ladder l is slot `r * ladders + l`."""

    path: Path
    slots: Slots
    num_steps: int
    ladders: int  # 0 for chains that never swap
    last_slots: np.ndarray  # of each run of slots that the host wants totals for


class Swept(NamedTuple):
    chains: Grouped[Chains]
    records: Grouped[Record]
    totals: Totals  # by group, and run of slots


def _settings(sampler: Sampler, settings: Settings, rungs: np.ndarray) -> Settings:
    return sampler.devices.share(sampler.floats(settings), rungs)


def in_ladders(
    sampler: Sampler, path: Path, settings: Settings, width: int, num_steps: int
) -> Batch:
    """As many ladders as fit in `width` slots."""
    count = len(settings.beta)
    own, each = np.arange(width, dtype=np.int32), width // count
    rung, active = np.minimum(own // each, count - 1), own < count * each
    below = np.where(rung == 0, EXACT_DRAW, own - each)
    above = np.where(rung == count - 1, own, own + each)
    partners = np.where(active, np.where(rung % 2 == 0, [below, above], [above, below]), own)
    top, tops = active & (rung == count - 1), np.roll(own, -(count - 1) * each)
    layout = own % each, np.ascontiguousarray(partners.T), top, tops
    slots = Slots(_settings(sampler, settings, rung), *sampler.devices.share(layout))
    return Batch(path, slots, num_steps, each, each * np.arange(1, count + 1) - 1)


def side_by_side(
    sampler: Sampler, path: Path, settings: Settings, num_steps: int, last_slots: np.ndarray
) -> Batch:
    """Independent chains, which all have the settings of one rung."""
    own = np.arange(sampler.plan.width, dtype=np.int32)
    one = jax.tree.map(lambda leaf: np.asarray(leaf)[None], settings)
    slots = Slots(_settings(sampler, one, 0 * own), own, np.stack([own, own], 1), own < 0, own)
    return Batch(path, slots, num_steps, 0, last_slots)


def as_chains(sampler: Sampler, particles: Grouped[Particles], width: int) -> Grouped[Chains]:
    flags = sampler.devices.scatter([np.zeros(width, bool)] * sampler.devices.groups)
    return together(particles, flags).select(Chains._make)


def sweep(
    sampler: Sampler,
    batch: Batch,
    chains: Grouped[Chains],
    sweeps: int,
    *,
    watched: int = 0,
    caution: np.ndarray | None = None,
) -> Swept:
    """Runs one chunk in every group. `caution` is a factor on the step, by group and slot."""
    sampler.budget.require()
    noise = _noise(sampler, sampler.seeds_by_group(), sweeps, len(batch.slots.top), caution)
    return _swept(sampler, batch, chains, noise, sweeps, watched)


def jump(
    sampler: Sampler, batch: Batch, chains: Grouped[Chains], jumps: Jumps, count: int
) -> Grouped[Chains]:
    """Offers each chain `count` jumps, at its own rung and with no swaps."""
    plan, devices, own = (
        sampler.plan,
        sampler.devices,
        np.arange(len(batch.slots.top), dtype=np.int32),
    )
    alone = batch.slots._replace(partners=devices.share(np.stack([own, own], 1)))
    batch, shared = (
        batch._replace(slots=alone, num_steps=1, ladders=0),
        devices.share(sampler.floats(jumps)),
    )
    for done in range(0, count, plan.sweeps):
        sampler.budget.require()
        sweeps, shape = min(plan.sweeps, count - done), (plan.sweeps, len(own), plan.density.size)
        noise = devices.arrange(draw_jumps, sampler.seeds_by_group(), shared, sweeps, shape=shape)
        chains = _swept(sampler, batch, chains, noise, sweeps, 0).chains
    return chains


def _swept(
    sampler: Sampler,
    batch: Batch,
    chains: Grouped[Chains],
    noise: Grouped[Noise],
    sweeps: int,
    watched: int,
) -> Swept:
    devices, path, width = sampler.devices, batch.path, len(batch.slots.top)
    offered = batch.ladders * -(-sweeps // 2)
    offers = sampler.draw_in_groups(path, offered) if offered else sampler.blank(sampler.plan.room)
    task, records = (CHUNK, path.likelihood), None
    for span in sampler.budget.slices(task, sweeps, weight=batch.num_steps * width):
        shared = _shared(sampler, batch, span, watched)
        moved = sampler.run(CHUNK, shared, together(noise, chains, offers))
        chains, new = moved.select(lambda pair: pair[0]), moved.select(lambda pair: pair[1])
        records = devices.arrange(add_slices, together(records, new)) if records else new
    assert records

    count = len(batch.last_slots)
    last_slots = np.full(devices.bucket(count + 1), width - 1, np.int32)
    last_slots[:count] = batch.last_slots
    running = devices.arrange(running_totals, records.select(lambda one: one.totals), last_slots)
    sums = np.moveaxis(np.array(devices.gather(running), float), -1, 0)
    overall = Totals(*sums[..., -1].sum(1))
    sampler.spend(int(overall.evaluations))
    if sampler.density.kernel and overall.failures:
        raise KernelError(sampler.density.kernel.failure)
    return Swept(chains, records, Totals(*np.diff(sums[..., :count], prepend=0)))


def blank_chunk(sampler: Sampler, path: Path = PRIOR_PATH) -> tuple[Program, Tree, Grouped[Tree]]:
    """A built-in kernel's chunk, with arguments of the right shapes."""
    plan, zero = sampler.plan, np.zeros(())
    settings = Settings(zero, np.zeros(3), zero, Metric(*np.zeros((4, plan.density.size))))
    batch = side_by_side(sampler, path, settings, 0, np.zeros(0))
    noise = _noise(sampler, sampler.seeds_by_group(blank=True), 0, plan.width, None)
    chains = as_chains(sampler, sampler.blank(plan.width), plan.width)
    groups = together(noise, chains, sampler.blank(plan.room))
    return CHUNK, _shared(sampler, batch, (0, 0), 0), groups


def _shared(sampler: Sampler, batch: Batch, span: tuple[int, int], watched: int) -> Tree:
    schedule = Schedule(*np.array([*span, batch.num_steps, batch.ladders, watched], np.int32))
    return sampler.context(batch.path), batch.slots, sampler.floats(batch.path.direction), schedule


def _noise(
    sampler: Sampler,
    seeds: Grouped[np.ndarray],
    sweeps: int,
    width: int,
    caution: np.ndarray | None,
) -> Grouped[Noise]:
    devices, plan = sampler.devices, sampler.plan
    factors = np.ones((devices.groups, 1)) if caution is None else caution
    return devices.arrange(
        draw_noise,
        together(seeds, devices.scatter(list(sampler.floats(factors)))),
        sweeps,
        heavy=plan.kernel == "hmc" and sweeps * width * plan.density.size > HEAVY_NUMBERS,
        shape=(plan.sweeps, width, plan.density.size),
        dtype=plan.density.dtype,
        kernel=plan.kernel,
    )
