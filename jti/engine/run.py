"""A run: rounds of work, each chosen from what the earlier rounds measured."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jti.checks import thresholds
from jti.engine.findings import modes_of, search_of
from jti.engine.given_draws import checked_draws
from jti.engine.options import Options
from jti.engine.replication import judge, trouble
from jti.engine.rounds import FIRST_SWEEPS, Rounds
from jti.engine.state import MASS, PRIOR, REFERENCE, Attempt, State
from jti.engine.survey import PRIOR_DRAWS, compile_ahead, new_sampler
from jti.engine.verdict import Verdict, prior_leg_runs_low
from jti.model.assembly import labels_of
from jti.model.definition import Model
from jti.results.result import LegResult, Result, effective_sizes, summarize_leg, with_error
from jti.runtime.blas import single_threaded_blas
from jti.runtime.budget import BudgetSpent

_SKIPPED_BY_PATH = {
    "prior": "the wider search for modes, the reference leg and any replicate",
    "reference": "the wider search for modes, the prior leg and any replicate",
}


class Run:
    def __init__(
        self, key: jax.Array, model: Model, options: Options, on: Sequence[jax.Device] = ()
    ) -> None:
        began = time.monotonic()
        self.model, self.options = model, options
        self.sampler, self.data = new_sampler(key, model, options, on=on)
        if model.kernel and options.path == "reference":
            raise ValueError("A model with its own kernel has no path='reference'.")
        self.given_draws: dict[str, np.ndarray] = {}
        leader = Attempt(self.sampler.density.normalized)
        self.state = State(leader, seconds=time.monotonic() - began)

    def start_from(self, draws: Any) -> None:
        """Takes the user's own posterior draws, if there are any."""
        if draws is not None:
            self.given_draws = checked_draws(self.sampler, draws)

    def compile_ahead(self) -> None:
        """Starts the compilations that the first round needs. Any fault is left for that round."""
        if self.state.leader.prior_draws is None:
            with suppress(Exception):
                compile_ahead(self.sampler, ranking=self.options.path == "both")

    def stop(self) -> None:
        """Ends the round that another thread is doing, and any later one."""
        self.options.max_seconds = self.sampler.budget.deadline = 0

    def advance(self) -> bool:
        """Does one round of work. Returns False if none is needed, or the budget is spent."""
        began, state, budget = time.monotonic(), self.state, self.sampler.budget
        budget.deadline = began + self.options.max_seconds - state.seconds
        try:
            with single_threaded_blas():
                work = self._verdict().work
                if work is None or budget.exhausted:
                    return False
                work()
                if self.options.improper and self._has_settled():
                    self._rounds(state.leader).require_proper_posterior()
        except BudgetSpent:
            return False
        finally:
            state.seconds += time.monotonic() - began
        reading = state.leader.reading()
        if not math.isnan(reading.log_evidence):
            state.history.append((budget.evaluations, reading.log_evidence, reading.std_error))
        return True

    def describe(self) -> str:
        history = self.state.history
        estimate = f"log Z = {with_error(*history[-1][1:])}" if history else "warming up"
        return f"{estimate}, {self.sampler.budget.evaluations:,} evaluations"

    def result(self) -> Result:
        state, attempt, problems = self.state, self.state.leader, self._verdict().problems
        names = _best_legs(attempt) if problems else attempt.counted
        leading = attempt.legs[names[0]] if names else None
        draws = leading.posterior_draws() if leading else None
        atlases = [one.atlas for one in (attempt, state.replicate) if one and one.atlas]
        warp = leading.path.warp if leading else None
        modes = (
            modes_of(self.sampler, attempt.atlas, draws, warp) if attempt.atlas and draws else ()
        )
        return Result(
            *attempt.reading(names),
            problems=tuple(problems),
            notes=self._notes(names, reliable=not problems),
            draws=self.sampler.report(draws.state) if draws else None,
            chains=leading.watched if leading else 0,
            legs={name: _summary(attempt, name, name in names) for name in attempt.legs},
            leading_leg=names[0] if leading else PRIOR,
            history=np.array(state.history).reshape(-1, 3),
            search_starts=attempt.atlas.starts if attempt.atlas else 0,
            modes_found=len(modes) or (attempt.atlas.pieces if attempt.atlas else 0),
            evaluations=self.sampler.budget.evaluations,
            seconds=state.seconds,
            labels=labels_of(self.model),
            modes=modes,
            search=search_of(atlases) if atlases else None,
        )

    def _has_settled(self) -> bool:
        """Whether the leader has draws from more than the prior leg's first walk."""
        legs = self.state.leader.legs
        return REFERENCE in legs or (PRIOR in legs and legs[PRIOR].sweeps > FIRST_SWEEPS)

    def _verdict(self) -> Verdict:
        return judge(self.state, self._rounds)

    def _rounds(self, attempt: Attempt) -> Rounds:
        first = attempt is self.state.leader and not self.state.replicate
        return Rounds(
            self.model, self.data, self.options, self.sampler, self.given_draws, attempt, first
        )

    def _notes(self, names: list[str], *, reliable: bool) -> tuple[str, ...]:
        state, attempt, options, notes = self.state, self.state.leader, self.options, []
        if options.improper:
            notes.append(
                f"The prior of {' and '.join(map(repr, options.improper))} is improper, so this "
                "evidence is defined only up to a constant. Bayes factors against models that "
                "share it stand."
            )
        if attempt.failed_draws:
            notes.append(
                f"{attempt.failed_draws} of {PRIOR_DRAWS} prior draws "
                "overflowed or made a solver fail, far from the posterior. They count as zero "
                "likelihood."
            )
        if options.path != "both":
            notes.append(f"path={options.path!r} leaves out {_SKIPPED_BY_PATH[options.path]}.")
        if attempt.abandoned and names == [PRIOR]:
            notes.append(f"The estimate comes from the prior leg, since {attempt.abandoned}.")
        if reliable and (reason := trouble(state, options.path)) and state.replicate:
            again = state.replicate.reading()
            reason = "the prior leg runs low" if prior_leg_runs_low(attempt) else reason
            notes.append(
                f"Since {reason}, the run was repeated from fresh draws. The replicate agrees, at "
                f"{with_error(again.log_evidence, again.std_error)}."
            )
        if reliable and attempt.reading().std_error > options.tolerance:
            notes.append(
                f"The budget ended before the error reached tolerance={options.tolerance}."
            )
        return tuple(notes)


def _best_legs(attempt: Attempt) -> list[str]:
    """For an unreliable result. Missed mass makes a leg low, so the surely higher one is shown."""
    if not (PRIOR in attempt.legs and REFERENCE in attempt.legs) or attempt.log_prior_mass is None:
        return attempt.counted

    def surely_above(names: list[str]) -> float:
        reading = attempt.reading(names)
        return reading.log_evidence - thresholds.LEGS_DIFFER * reading.std_error

    return max(
        [name for name in (REFERENCE, MASS) if name in attempt.legs], [PRIOR], key=surely_above
    )


def _summary(attempt: Attempt, name: str, counted: bool) -> LegResult:
    leg = attempt.legs[name]
    return summarize_leg(
        np.append(0, leg.betas),
        leg.estimate(controlled=name == PRIOR and not counted),
        np.append(len(leg.base), effective_sizes(leg.tally.integrand)),
        leg.swap_rate,
        leg.tally.round_trips,
        (attempt.log_prior_mass or 0.0) if name == REFERENCE else 0.0,
    )
