"""A leg: independent ladders along one path, and the draws they have made."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from jti.estimators.guarded import Estimate, estimate
from jti.runtime.particles import Particles
from jti.support.errors import Problem
from jti.support.trees import concatenate
from jti.tempering import tuning
from jti.tempering.chunk import EXACT_DRAW, MAX_SWEEPS, Chains, Record, Slots
from jti.tempering.kernels import Metric
from jti.tempering.ladder import MAX_RUNGS, spread_evenly
from jti.tempering.path import Path
from jti.tempering.sampler import Sampler
from jti.tempering.walk import Rungs, walk

MAX_DRAWS = 4096
CONTROLLED_SWEEPS = 256
TARGET_REJECTION = 0.5


@dataclass
class Tally:
    """All that a leg has recorded since its tuning was frozen."""

    integrand: np.ndarray  # rungs, sweeps, ladders
    controls: np.ndarray  # the same, for the first CONTROLLED_SWEEPS
    swaps: np.ndarray  # summed probabilities, by interval
    draws: Particles
    thinning: int = 1
    round_trips: int = 0
    divergences: int = 0  # at the top rung
    evaluations: int = 0


@dataclass
class Leg:
    """Slots run rung by rung, ladder by ladder, so rung r of ladder l is slot `r * ladders + l`."""

    path: Path
    betas: np.ndarray  # without the 0
    step_size: np.ndarray
    metric: Metric | None
    num_steps: int
    chains: list[Chains]
    base: np.ndarray  # the integrand at exact draws from β = 0
    tally: Tally
    retunings: int = 0
    caution: int = 0
    # What follows from the draws, kept until there are more of them.
    problems: list[Problem] | None = field(default=None, init=False, repr=False)
    _estimates: dict[bool, Estimate] = field(default_factory=dict, init=False, repr=False)

    @property
    def width(self) -> int:
        return len(self.chains[0].from_base)

    @property
    def ladders_per_group(self) -> int:
        return self.width // len(self.betas)

    @property
    def ladders(self) -> int:
        return self.ladders_per_group * len(self.chains)

    @property
    def sweeps(self) -> int:
        return self.tally.integrand.shape[1]

    @property
    def swap_rate(self) -> np.ndarray:
        return self.tally.swaps / (self.sweeps / 2 * self.ladders)

    @property
    def rejection(self) -> np.ndarray:
        """By interval, leaving out draws of zero likelihood, which no spacing would help."""
        rate = self.swap_rate
        rate[0] /= max(np.isfinite(self.base).mean(), 1e-9)
        return 1 - np.clip(rate, 0.01, 1)

    def estimate(self, *, controlled: bool = False) -> Estimate:
        """With `controlled`, uses control variates while they last and the density has no wall."""
        controlled = controlled and self.sweeps <= CONTROLLED_SWEEPS
        controlled = controlled and all(
            np.isfinite(part).all() for part in (self.base, self.tally.controls)
        )
        if controlled not in self._estimates:
            self._estimates[controlled] = estimate(
                np.append(0, self.betas),
                self.base,
                self.tally.integrand,
                controls=self.tally.controls if controlled else None,
            )
        return self._estimates[controlled]

    @property
    def barrier(self) -> float:
        """The expected number of failed swaps on the way along the leg."""
        rate = np.maximum(self.swap_rate, 1e-3)
        return float(((1 - rate) / rate).sum())

    def posterior_draws(self) -> Particles:
        """The top rung's kept draws, in the model's own coordinates."""
        return self.path.to_model(self.tally.draws)

    def add_base(self, sampler: Sampler, count: int) -> None:
        """Adds exact draws at β = 0. Those made before the budget ends are kept."""
        batch, parts = 4 * sampler.plan.batches * sampler.population, [self.base]
        try:
            for done in range(0, count, batch):
                drawn = sampler.draw_base(
                    self.path, min(batch, count - done + count % 2), antithetic=True
                )
                parts.append(self.path.integrand(drawn.terms))
        finally:
            self.base = np.concatenate(parts)
            self.problems, self._estimates = None, {}

    def extend(self, sampler: Sampler, sweeps: int) -> None:
        """Records more sweeps. Those made before the budget ends are kept."""
        tally, slots, done = self.tally, self._slots(), self.sweeps
        integrand, controls = [tally.integrand], [tally.controls]
        longest = min(MAX_SWEEPS, sampler.plan.batches * len(self.betas))
        if not self.path.likelihood:
            longest = 2 * min(len(self.betas), 4)
        end = done + sweeps + sweeps % 2
        try:
            while done < end:
                length, spent = min(longest, end - done), sampler.budget.evaluations
                records = self._advance(sampler, slots, length)
                info = jax.tree.map(lambda *parts: list(parts), *(part.info for part in records))
                integrand.append(self._by_rung([part.integrand for part in records], length))
                if done < CONTROLLED_SWEEPS:
                    controls.append(self._by_rung(info.control, length))
                swaps = self._by_rung([part.swaps for part in records], length)
                tally.swaps = tally.swaps + swaps.sum((1, 2))
                tally.round_trips += int(sum(part.round_trips.sum() for part in records))
                tally.divergences += int(self._by_rung(info.divergent, length)[-1].sum())
                tally.evaluations += sampler.budget.evaluations - spent
                self._keep_draws(records, done, length)
                done += length
        finally:
            tally.integrand, tally.controls = (
                np.ascontiguousarray(np.concatenate(parts, 1)) for parts in (integrand, controls)
            )
            self.problems, self._estimates = None, {}

    def settle(self, sampler: Sampler, sweeps: int) -> None:
        """Unrecorded sweeps that adapt each rung's step size."""
        records = self._advance(sampler, self._slots(), sweeps)
        acceptance = self._by_rung([part.info.acceptance for part in records], sweeps).mean((1, 2))
        longest = 1.15 * tuning.TRAJECTORY * self.effort / self.num_steps
        adapted = tuning.adapt_step_size(
            sampler, self.step_size, acceptance, longest=min(longest, 1.0), caution=self.caution
        )
        # A rung with few chains has a noisy acceptance rate.
        trust = min(1.0, math.sqrt(sweeps * self.ladders / 64))
        self.step_size = self.step_size * (adapted / self.step_size) ** trust
        if sampler.plan.uses_gradients:
            self.step_size = np.minimum(self.step_size, longest)

    @property
    def effort(self) -> int:
        return 2 ** min(max(self.retunings - 1, 0), 4)

    def rungs(self) -> Rungs:
        """The present tuning and states, from which another ladder can be laid."""
        each = self.ladders_per_group
        everyone = concatenate([chain.particles for chain in self.chains])
        first = (np.arange(len(self.chains))[:, None] * self.width + np.arange(each)).ravel()
        draws = [everyone.take(first + rung * each) for rung in range(len(self.betas))]
        return Rungs(self.betas, self.step_size, self.metric, draws)

    def _advance(self, sampler: Sampler, slots: Slots, sweeps: int) -> list[Record]:
        if not self.path.likelihood:
            self._redraw_top(sampler)
        self.chains, records = sampler.advance(
            self.path,
            self.chains,
            [slots] * len(self.chains),
            sweeps,
            self.num_steps,
            self.ladders_per_group,
        )
        return records

    def _redraw_top(self, sampler: Sampler) -> None:
        """A path that ends at the prior can draw that end exactly, necks and all."""
        each = self.ladders_per_group
        states, warp = sampler.draw_prior_states(self.ladders), self.path.warp
        drawn = sampler.evaluate(warp.inverse(states)[0] if warp else states, self.path)
        rows = np.arange(self.width)
        rows[(len(self.betas) - 1) * each :][:each] = self.width + np.arange(each)
        for group, chain in enumerate(self.chains):
            pool = concatenate([chain.particles, drawn.take(slice(group * each, None))])
            self.chains[group] = chain._replace(particles=pool.take(rows))

    def _slots(self) -> Slots:
        count, each = len(self.betas), self.ladders_per_group
        own = np.arange(self.width, dtype=np.int32)
        rung, active = np.minimum(own // each, count - 1), own < count * each
        below = np.where(rung == 0, EXACT_DRAW, own - each)
        above = np.where(rung == count - 1, own, own + each)
        partners = np.where(rung % 2 == 0, [below, above], [above, below])
        return Slots(
            self.betas[rung],
            self.path.weights(self.betas[rung]),
            self.step_size[rung],
            jax.tree.map(lambda leaf: leaf[rung], self.metric),
            own % each,
            np.where(active, partners, own).T,
            active & (rung == count - 1),
        )

    def _by_rung(self, groups: list[np.ndarray], sweeps: int) -> np.ndarray:
        """From each group's (sweeps, slots) to (rungs, sweeps, ladders)."""
        shape = len(self.betas), self.ladders_per_group
        split = [part[:sweeps, : math.prod(shape)].reshape(sweeps, *shape) for part in groups]
        return np.concatenate(split, -1, dtype=float).swapaxes(0, 1)

    def _keep_draws(self, records: list[Record], done: int, length: int) -> None:
        """Keeps every `thinning`-th sweep of the top rung, thinning further as the run grows."""
        tally, each = self.tally, self.ladders_per_group
        wanted = np.flatnonzero((done + np.arange(length)) % tally.thinning == 0)
        if len(wanted) == 0:
            return
        rows = wanted[:, None] * each + np.arange(each)
        new = jax.tree.map(
            lambda *leaves: np.concatenate([leaf[rows] for leaf in leaves], 1).reshape(
                -1, *leaves[0].shape[1:]
            ),
            *(record.draws for record in records),
        )
        tally.draws = concatenate([tally.draws, new])
        while (count := len(tally.draws.terms)) > max(MAX_DRAWS, self.ladders):
            tally.draws = tally.draws.take(np.arange(count) // self.ladders % 2 == 0)
            tally.thinning *= 2


def _empty_tally(sampler: Sampler, rungs: int, ladders: int) -> Tally:
    series = np.zeros((rungs, 0, ladders))
    return Tally(series, series, np.zeros(rungs), sampler.blank(0))


def restarted(sampler: Sampler, leg: Leg) -> Leg:
    """The same chains with nothing recorded, so that what went before was burn-in."""
    return replace(leg, tally=_empty_tally(sampler, len(leg.betas), leg.ladders))


def _width_for(sampler: Sampler, rungs: int) -> int:
    return max(sampler.plan.width, 2 ** math.ceil(math.log2(rungs)))


def _filling_count(sampler: Sampler, rungs: int) -> int:
    """About `rungs` rungs above zero, in a number that leaves few slots idle."""
    width = _width_for(sampler, math.ceil(min(rungs / 1.3, MAX_RUNGS)))
    return width // max(round(width / rungs), 1)


def _lay(
    sampler: Sampler,
    path: Path,
    source: Rungs,
    betas: np.ndarray,
    base: np.ndarray,
    retunings: int = 0,
    caution: int = 0,
) -> Leg:
    """A leg at `betas`, with tuning interpolated from `source` and states from its nearest rung."""
    place = np.interp(np.log(betas), np.log(source.betas), np.arange(len(source.betas)))
    low, high, share = np.floor(place).astype(int), np.ceil(place).astype(int), place[:, None] % 1

    def between(values: np.ndarray) -> np.ndarray:
        return values[low] * (1 - share) + values[high] * share

    metric = source.metric
    if metric is not None:
        metric = Metric(np.exp(between(np.log(metric.scale))), *map(between, metric[1:]))
    step_size = between(source.step_size[:, None])[:, 0]

    width, groups = _width_for(sampler, len(betas)), sampler.devices.groups
    each = width // len(betas)
    sizes = np.array([len(draws.terms) for draws in source.draws])
    nearest = np.rint(place).astype(int)
    # Rungs that share a source take turns through its draws.
    turn = (np.arange(len(betas)) - np.searchsorted(nearest, nearest)) * each * groups
    rung, ladder = np.minimum(np.arange(width) // each, len(betas) - 1), np.arange(width) % each
    pool, first = concatenate(source.draws), (np.cumsum(sizes) - sizes)[nearest]
    chains = [
        Chains(
            pool.take(first[rung] + (turn[rung] + group * each + ladder) % sizes[nearest][rung]),
            np.zeros(width, bool),
        )
        for group in range(groups)
    ]
    tally = _empty_tally(sampler, len(betas), each * groups)
    leg = Leg(path, betas, step_size, metric, 1, chains, base, tally, retunings, caution)
    leg.num_steps = tuning.choose_num_steps(
        sampler, float(np.median(step_size)), leg.effort, patient=bool(path.reference)
    )
    for _ in range(1 + 2 * retunings):
        leg.settle(sampler, 2 if len(betas) == 1 else 6)
    return leg


def start_leg(
    sampler: Sampler, path: Path, exact: Particles, ladder: int | np.ndarray | None = None
) -> tuple[Leg, Particles]:
    """Walks a path from `exact` draws and lays a ladder: adapted, of a count, or as given.

    Also returns the walk's draws at β = 1.
    """
    source = walk(sampler, path, exact)
    if isinstance(ladder, np.ndarray):
        betas = ladder
    else:
        found = len(source.betas)
        count = ladder or 1 + _filling_count(sampler, found)
        betas = spread_evenly(np.append(0, source.betas), np.ones(found), count)
    return _lay(sampler, path, source, betas[1:], np.zeros(0)), source.draws[-1]


def retune(
    sampler: Sampler, leg: Leg, ladder: int | np.ndarray | None, *, cautious: bool, fewest: int = 1
) -> Leg:
    """The leg afresh, with rejection evened out and, from the second time, longer moves."""
    if isinstance(ladder, np.ndarray):
        betas = ladder
    else:
        # Rejection saturates at 1, so its odds are the better measure of a wide interval.
        distances = np.minimum(leg.rejection / np.sqrt(1 - leg.rejection), 4)
        unit = TARGET_REJECTION / math.sqrt(1 - TARGET_REJECTION)
        count = ladder or 1 + _filling_count(
            sampler, max(math.ceil(distances.sum() / unit), fewest)
        )
        betas = spread_evenly(np.append(0, leg.betas), distances, count)
    return _lay(
        sampler,
        leg.path,
        leg.rungs(),
        betas[1:],
        leg.base,
        leg.retunings + 1,
        leg.caution + cautious,
    )
