"""A leg: independent ladders along one path, and the draws they have made."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from jti.estimators.guarded import Estimate, estimate
from jti.runtime.devices import Grouped, together
from jti.runtime.memory import HUGE_SIZE
from jti.runtime.particles import Particles
from jti.runtime.population import Population
from jti.support.budgets import USUAL_CHAINS
from jti.support.errors import Problem
from jti.support.trees import concatenate
from jti.tempering import tuning
from jti.tempering.chunk import Chains, Record, Settings
from jti.tempering.jumps import Jumps
from jti.tempering.kernels import Metric
from jti.tempering.path import Path
from jti.tempering.sampler import Sampler
from jti.tempering.sweeps import Batch, Swept, in_ladders, jump, sweep
from jti.tempering.walk import Rungs

MAX_DRAWS = 4096
MAX_HUGE_DRAWS = 2048  # still 8 to 16 sweeps of every watched ladder, in half the memory
CONTROLLED_SWEEPS = 256
SWEEPS_BETWEEN_JUMPS = 8
# In nats. On 16 bananas in a box, legs of up to 64 sweeps with a barrier of 4 or 5 were 0.036 low.
UNVISITED_PER_BARRIER, MOST_UNVISITED, UNVISITED_SWEEPS = 0.008, 0.04, 64
# The ladders whose draws are kept. More would leave too few sweeps of each to compare them by.
MAX_WATCHED = USUAL_CHAINS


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
    watched: int = 0  # the ladders that `draws` come from, if not all


@dataclass
class Leg:
    """Slots run rung by rung, ladder by ladder, so rung r of ladder l is slot `r * ladders + l`."""

    path: Path
    betas: np.ndarray  # without the 0
    step_size: np.ndarray
    metric: Metric | None
    num_steps: int
    chains: Grouped[Chains]
    base: np.ndarray  # the integrand at exact draws from β = 0
    tally: Tally
    retunings: int = 0
    caution: int = 0
    unseen_variance: float = 0.0  # of one exact draw, from mass that they may all have missed
    reach: int = 1  # the measured best factor on the usual length of a move
    jumps: Jumps | None = None  # which take as many evaluations as the sweeps do
    # What follows from the draws, kept until there are more of them.
    problems: list[Problem] | None = field(default=None, init=False, repr=False)
    r_hat: float = field(default=1.0, init=False, repr=False)  # the worst, as `problems` found it
    _in_model: tuple[Particles, Particles] | None = field(default=None, init=False, repr=False)
    _estimates: dict[bool, Estimate] = field(default_factory=dict, init=False, repr=False)

    @property
    def width(self) -> int:
        return self.chains.parts[0].from_base.shape[-1]

    @property
    def ladders_per_group(self) -> int:
        return self.width // len(self.betas)

    @property
    def ladders(self) -> int:
        return self.tally.integrand.shape[2]

    @property
    def watched(self) -> int:
        return self.tally.watched or self.ladders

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
            found = estimate(
                np.append(0, self.betas),
                self.base,
                self.tally.integrand,
                controls=self.tally.controls if controlled else None,
            )
            self._estimates[controlled] = replace(
                found,
                base_variance=found.base_variance + self.unseen_variance / len(self.base),
                chain_variance=found.chain_variance + self._unvisited_variance(),
            )
        return self._estimates[controlled]

    def _unvisited_variance(self) -> float:
        """For the ends of a sheet that a bend fits poorly, which chains enter seldom and late."""
        if not (self.path.warp and self.path.warp.bend):
            return 0.0
        error = min(UNVISITED_PER_BARRIER * self.barrier, MOST_UNVISITED)
        return error**2 * min(1, UNVISITED_SWEEPS / self.sweeps)

    @property
    def barrier(self) -> float:
        """The expected number of failed swaps on the way along the leg."""
        rate = np.maximum(self.swap_rate, 1e-3)
        return float(((1 - rate) / rate).sum())

    def posterior_draws(self) -> Particles:
        """The top rung's kept draws, in the model's own coordinates and with any labels."""
        draws, labelling = self.chain_draws(), self.path.labelling
        if labelling is None:
            return draws
        return draws._replace(
            state=labelling.symmetry.shuffled(draws.state, np.random.default_rng(0))
        )

    def chain_draws(self) -> Particles:
        """The same, labelled as the chains had them."""
        if self._in_model is None or self._in_model[0] is not self.tally.draws:
            self._in_model = self.tally.draws, self.path.to_model(self.tally.draws)
        return self._in_model[1]

    def add_base(self, sampler: Sampler, count: int) -> None:
        """Adds exact draws at β = 0. Those made before the budget ends are kept."""
        batch, parts = 4 * sampler.plan.room * sampler.devices.groups, [self.base]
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
        plan, tally, batch, done = sampler.plan, self.tally, self._batch(sampler), self.sweeps
        integrand, controls = [tally.integrand], [tally.controls]
        watched = self.watched // sampler.devices.groups
        longest = min(plan.sweeps, 2 * (plan.room // max(self.ladders_per_group, 2 * watched)))
        if not self.path.likelihood:
            longest = min(longest, 2 * min(len(self.betas), 4))
        if self.jumps:
            longest = min(longest, SWEEPS_BETWEEN_JUMPS)
        end = done + sweeps + sweeps % 2
        self._make_room(sampler, end)
        kept = [tally.draws.without_gradients()]
        try:
            while done < end:
                length, spent = min(longest, end - done), sampler.budget.evaluations
                if self.jumps:
                    count = length * self.num_steps
                    self.chains = jump(sampler, batch, self.chains, self.jumps, count)
                _, records, totals = self._sweep(sampler, batch, length, watched)
                values, control = self._series(sampler, records, length)
                kept += self._draws_to_keep(sampler, records, done, length)
                integrand.append(values)
                if done < CONTROLLED_SWEEPS:
                    controls.append(control)
                tally.swaps = tally.swaps + totals.swaps.sum(0)
                tally.round_trips += round(totals.round_trips.sum())
                tally.divergences += round(totals.divergences[:, -1].sum())
                tally.evaluations += sampler.budget.evaluations - spent
                done += length
        finally:
            tally.draws = concatenate(kept)
            tally.integrand, tally.controls = (
                np.ascontiguousarray(np.concatenate(parts, 1)) for parts in (integrand, controls)
            )
            self.problems, self._estimates = None, {}

    def settle(self, sampler: Sampler, sweeps: int) -> None:
        """Unrecorded sweeps that adapt each rung's step size."""
        totals = self._sweep(sampler, self._batch(sampler), sweeps).totals
        acceptance = totals.acceptance.sum(0) / (sweeps * self.ladders)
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
        return max(2 ** min(max(self.retunings - 1, 0), 4), self.reach)

    def everyone(self, sampler: Sampler) -> Population:
        """The chains, by group and then slot."""
        particles = self.chains.select(lambda chains: chains.particles)
        return Population.of(sampler.devices, particles, self.width)

    def rungs(self, sampler: Sampler) -> Rungs:
        """The present tuning and states, from which another ladder can be laid."""
        each, everyone = self.ladders_per_group, self.everyone(sampler)
        first = (np.arange(sampler.devices.groups)[:, None] * self.width + np.arange(each)).ravel()
        draws = [everyone.take(first + rung * each) for rung in range(len(self.betas))]
        return Rungs(self.betas, self.step_size, self.metric, draws)

    def _batch(self, sampler: Sampler) -> Batch:
        settings = Settings(self.betas, self.path.weights(self.betas), self.step_size, self.metric)
        return in_ladders(sampler, self.path, settings, self.width, self.num_steps)

    def _sweep(self, sampler: Sampler, batch: Batch, sweeps: int, watched: int = 0) -> Swept:
        if not self.path.likelihood:
            self._redraw_top(sampler)
        swept = sweep(sampler, batch, self.chains, sweeps, watched=watched)
        self.chains = swept.chains
        return swept

    def _redraw_top(self, sampler: Sampler) -> None:
        """A path that ends at the prior can draw that end exactly, necks and all."""
        each, everyone = self.ladders_per_group, self.everyone(sampler)
        states, warp = sampler.draw_prior_states(self.ladders), self.path.warp
        drawn = sampler.evaluate(warp.inverse(states)[0] if warp else states, self.path)
        pool = Population.joined([everyone, Population.from_host(sampler.devices, drawn)])
        members, top = np.arange(everyone.length).reshape(-1, self.width), len(self.betas) - 1
        members[:, top * each :][:, :each] = np.arange(everyone.length, pool.length).reshape(
            -1, each
        )
        flags = self.chains.select(lambda chains: chains.from_base)
        self.chains = together(pool.in_groups(members), flags).select(Chains._make)

    def _series(self, sampler: Sampler, records: Grouped[Record], sweeps: int) -> np.ndarray:
        """The integrand and its control variate, each by rung, sweep and ladder."""
        shape = len(self.betas), self.ladders_per_group
        groups = sampler.devices.gather(records.select(lambda record: record.series), sweeps)
        split = [part[:, : math.prod(shape)].reshape(sweeps, *shape, 2) for part in groups]
        return np.concatenate(split, 2, dtype=float).transpose(3, 1, 0, 2)

    def _make_room(self, sampler: Sampler, sweeps: int) -> None:
        """Thins the kept draws until those of so many sweeps would fit."""
        tally, huge = self.tally, sampler.density.size > HUGE_SIZE
        most = max(MAX_HUGE_DRAWS if huge else MAX_DRAWS, self.watched)
        while -(-sweeps // tally.thinning) * self.watched > most:
            tally.draws = tally.draws.take(np.arange(tally.draws.length) // self.watched % 2 == 0)
            tally.thinning *= 2

    def _draws_to_keep(
        self, sampler: Sampler, records: Grouped[Record], done: int, length: int
    ) -> list[Particles]:
        """The top rung's, from every `thinning`-th sweep, by sweep and then group."""
        each = self.watched // sampler.devices.groups
        wanted = np.flatnonzero((done + np.arange(length)) % self.tally.thinning == 0)
        if len(wanted) == 0:
            return []
        draws = records.select(lambda record: record.draws)
        rows = (each * wanted[:, None] + np.arange(each)).ravel()
        groups = [group.take(rows) for group in sampler.devices.gather(draws, length * each)]
        starts = range(0, len(rows), each)
        return [group.take(slice(start, start + each)) for start in starts for group in groups]


def empty_tally(sampler: Sampler, rungs: int, ladders: int) -> Tally:
    series, groups = np.zeros((rungs, 0, ladders)), sampler.devices.groups
    draws = sampler.devices.gather(sampler.blank(1))[0].take(slice(0))
    watched = min(ladders, groups * max(MAX_WATCHED // groups, 1))
    return Tally(series, series, np.zeros(rungs), draws, watched=watched)


def restarted(sampler: Sampler, leg: Leg) -> Leg:
    """The same chains with nothing recorded, so that what went before was burn-in."""
    return replace(leg, tally=empty_tally(sampler, len(leg.betas), leg.ladders))
