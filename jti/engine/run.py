"""A run: rounds of work, each chosen from what the earlier rounds measured."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jti.engine.options import Options
from jti.engine.rounds import Rounds
from jti.engine.state import PRIOR, REFERENCE, State
from jti.engine.verdict import judge
from jti.model.definition import Model
from jti.model.density import Data, trace_model
from jti.results.result import LegResult, Result, effective_sizes, summarize_leg
from jti.runtime.devices import Devices, single_threaded_blas
from jti.runtime.memory import plan_batch
from jti.support.validation import generator_from
from jti.tempering.sampler import BudgetSpent, Sampler

# A reference needs a component for each of a mode's K! copies. The prior leg needs none of them:
# the copies have the same likelihood, so chains that never switch labels still give the right Z.
MAX_COPIED_LABELS = 3


def new_sampler(
    key: Any, model: Model, options: Options, *, annealing: bool = False, chains: int | None = None
) -> tuple[Sampler, Data]:
    rng = generator_from(key)
    density, data = trace_model(model, options.dtype, annealing=annealing)
    if model.kernel and options.kernel:
        raise ValueError("A model with its own kernel takes no kernel=.")
    default = jax.default_device.value
    devices = Devices([default] if isinstance(default, jax.Device) else jax.devices(default))
    plan = plan_batch(
        density, data, "own" if model.kernel else options.kernel or "hmc", devices, chains
    )
    sampler = Sampler(plan, data, devices, rng)
    sampler.max_evaluations = options.max_evaluations
    return sampler, data


class Run(Rounds):
    def __init__(self, key: Any, model: Model, options: Options) -> None:
        began = time.monotonic()
        sampler, data = new_sampler(key, model, options)
        if model.kernel and options.path == "reference":
            raise ValueError("A model with its own kernel has no path='reference'.")
        if model.kernel or (options.path == "both" and model.exchangeable > MAX_COPIED_LABELS):
            options = replace(options, path="prior")
        state = State(sampler.density.normalized, seconds=time.monotonic() - began)
        super().__init__(model, data, options, sampler, state)

    def advance(self) -> bool:
        """Does one round of work. Returns False if none is needed, or the budget is spent."""
        began, state = time.monotonic(), self.state
        self.sampler.deadline = began + self.options.max_seconds - state.seconds
        work = judge(self).work
        if work is None or self.sampler.exhausted:
            return False
        try:
            with single_threaded_blas():
                work()
            reading = state.reading()
        except BudgetSpent:
            return False
        finally:
            state.seconds += time.monotonic() - began
        if not math.isnan(reading.log_evidence):
            state.history.append(
                (self.sampler.evaluations, reading.log_evidence, reading.std_error)
            )
        return True

    def result(self) -> Result:
        state, problems = self.state, judge(self).problems
        leading = state.legs[state.counted[0]] if state.counted else None
        return Result(
            *state.reading(),
            problems=tuple(problems),
            notes=self._notes(reliable=not problems),
            draws=self.sampler.report(leading.tally.draws.state) if leading else None,
            chains=leading.ladders if leading else 0,
            legs={name: self._summary(name) for name in state.legs},
            leading_leg=state.counted[0] if leading else PRIOR,
            history=np.array(state.history).reshape(-1, 3),
            search_starts=state.atlas.starts if state.atlas else 0,
            modes_found=len(state.atlas.significant()) if state.atlas else 0,
            evaluations=self.sampler.evaluations,
            seconds=state.seconds,
        )

    def _summary(self, name: str) -> LegResult:
        state, leg = self.state, self.state.legs[name]
        return summarize_leg(
            np.append(0, leg.betas),
            leg.estimate(controlled=name == PRIOR and name not in state.counted),
            np.append(len(leg.base), effective_sizes(leg.tally.integrand)),
            leg.swap_rate,
            leg.tally.round_trips,
            (state.log_prior_mass or 0.0) if name == REFERENCE else 0.0,
        )

    def _notes(self, *, reliable: bool) -> tuple[str, ...]:
        state, notes, tolerance = self.state, list(self.state.notes), self.options.tolerance
        if state.abandoned:
            notes.append(f"The estimate comes from the prior leg, since {state.abandoned}.")
        if reliable and state.prior_leg_runs_low():
            notes.append("The prior leg runs low. Exact draws confirm the reference leg's value.")
        if reliable and state.reading().std_error > tolerance:
            notes.append(f"The budget ended before the error reached tolerance={tolerance}.")
        return tuple(notes)
