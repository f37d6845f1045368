"""Judging a run: which checks fail, and which round of work answers the first of them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from jti.checks import convergence as diagnostics
from jti.engine.reference_leg import stranded
from jti.engine.rounds import FIRST_SWEEPS, MAX_REPAIRS, Rounds
from jti.engine.state import PRIOR, REFERENCE
from jti.support.errors import Problem

# Small enough to show the loss of one of two equal modes, log 2, as four standard errors.
CHECK_ERROR = 0.17
MULTIMODAL_CHECK_SWEEPS = 128


class Verdict(NamedTuple):
    problems: list[Problem]
    work: Callable[[], None] | None


_PASSED = Verdict([], None)


def judge(rounds: Rounds) -> Verdict:
    """Depends on the state alone, so a resumed run goes on as the unbroken one would."""
    if (preparation := _preparation(rounds)) is not None:
        return Verdict([diagnostics.UNFINISHED], preparation)
    state = rounds.state
    verdicts = [_coverage(rounds), *(_leg(rounds, name) for name in state.counted)]
    if PRIOR in state.legs and REFERENCE in state.legs:
        verdicts.append(_floor(rounds) if state.abandoned else _agreement(rounds))
    work = next((verdict.work for verdict in verdicts if verdict.work), None)
    if work is None and state.reading().std_error > rounds.options.tolerance:
        work = rounds.reduce_error
    return Verdict([problem for verdict in verdicts for problem in verdict.problems], work)


def _preparation(rounds: Rounds) -> Callable[[], None] | None:
    state, path = rounds.state, rounds.options.path
    if state.prior_draws is None:
        return rounds.survey
    if PRIOR not in state.legs and (path != "reference" or state.abandoned):
        return rounds.start_prior_leg
    if path == "prior" or state.abandoned:
        return None
    if REFERENCE not in state.legs:
        return rounds.start_reference_leg
    return rounds.start_mass_leg if state.log_prior_mass is None else None


def _leg(rounds: Rounds, name: str) -> Verdict:
    problems = diagnostics.leg_problems(name, rounds.state.legs[name])
    return Verdict(problems, partial(rounds.improve, name)) if problems else _PASSED


def _coverage(rounds: Rounds) -> Verdict:
    """The prior leg's posterior draws must lie where the reference leg goes."""
    state = rounds.state
    if REFERENCE not in state.counted or (witnesses := state.all_witnesses()) is None:
        return _PASSED
    missed, error = stranded(state.legs[REFERENCE], witnesses), state.reading().std_error
    problems = [diagnostics.reference_misses(float(missed.mean()))]
    if state.repairs < MAX_REPAIRS and missed.mean() > min(error, 0.05) / 2:
        return Verdict(problems, partial(rounds.repair, witnesses.take(missed)))
    # One slow chain in a far tail can strand a few draws whatever the reference.
    if missed.mean() > np.clip(error, 0.01, 0.05):
        reason = "no reference could cover every mode"
        return Verdict(problems, partial(rounds.abandon_reference, reason))
    return _PASSED


def _floor(rounds: Rounds) -> Verdict:
    """An abandoned reference may miss mass, but it cannot invent any."""
    state = rounds.state
    if state.log_prior_mass is None:
        return _PASSED
    floor = diagnostics.importance_floor(state.legs[REFERENCE]) - state.log_prior_mass
    value, error = state.reading().log_evidence, state.reading().std_error
    if value >= floor - 4 * error - 0.1:
        return _PASSED
    return Verdict([diagnostics.legs_disagree(value, floor, error)], partial(rounds.improve, PRIOR))


def _agreement(rounds: Rounds) -> Verdict:
    state = rounds.state
    assert state.atlas is not None and state.log_prior_mass is not None
    prior, reading, (gap, error) = state.legs[PRIOR], state.reading(), state.gap()
    value, improve_prior = reading.log_evidence, partial(rounds.improve, PRIOR)
    disagreement = [diagnostics.legs_disagree(value + gap, value, error)]
    if gap > 3 * error + 0.05:
        # Until many round trips have set its modes' weights, a high prior leg proves nothing.
        long_enough = prior.tally.round_trips > 1000 and prior.sweeps > 1024
        if gap > 5 * error and long_enough and not diagnostics.leg_problems(PRIOR, prior):
            reason = "it holds mass that the reference leg misses"
            return Verdict(disagreement, partial(rounds.abandon_reference, reason))
        return Verdict(disagreement, improve_prior)
    if state.prior_leg_runs_low():
        # Tempering lags behind a phase transition. Exact draws can show that this is the cause.
        floor = diagnostics.importance_floor(state.legs[REFERENCE]) - state.log_prior_mass
        if floor < value + max(gap / 2, -1):
            weaker = REFERENCE if reading.std_error > error / 2 else PRIOR
            return Verdict(disagreement, partial(rounds.improve, weaker))
    # With one mode and every witness covered, a long prior leg has little left to find.
    longest = FIRST_SWEEPS if len(state.atlas.significant()) == 1 else MULTIMODAL_CHECK_SWEEPS
    check_error = prior.estimate(controlled=True).std_error
    if check_error > CHECK_ERROR and prior.sweeps < longest:
        return Verdict([diagnostics.unchecked(check_error)], improve_prior)
    return _PASSED
