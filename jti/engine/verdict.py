"""Judging one attempt: which checks fail, and which round of work answers the first of them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from jti.checks import problems, thresholds
from jti.checks.agreement import Coverage, coverage, importance_floor
from jti.checks.convergence import leg_problems, series_problems
from jti.engine.rounds import FIRST_SWEEPS, MAX_REPAIRS, Rounds
from jti.engine.state import MASS, PRIOR, REFERENCE, Attempt
from jti.runtime.particles import Particles
from jti.support.errors import Problem

MULTIMODAL_CHECK_SWEEPS = 128


class Verdict(NamedTuple):
    problems: list[Problem]
    work: Callable[[], None] | None


PASSED = Verdict([], None)


def judge_attempt(rounds: Rounds) -> Verdict:
    attempt = rounds.attempt
    if attempt.faults:
        return Verdict(attempt.faults, None)
    if (work := preparation(rounds)) is not None:
        return Verdict([problems.UNFINISHED], work)
    verdicts = [_coverage(rounds), *(_leg(rounds, name) for name in attempt.counted)]
    if attempt.counted == [PRIOR]:
        verdicts += [_floor(rounds), _reach(rounds)]
    elif PRIOR in attempt.legs:
        verdicts.append(_agreement(rounds))
    if attempt.atlas and not attempt.atlas.recaptured:
        verdicts.append(Verdict([problems.NOT_RECAPTURED], None))
    work = next((verdict.work for verdict in verdicts if verdict.work), None)
    return Verdict([problem for verdict in verdicts for problem in verdict.problems], work)


def prior_leg_runs_low(attempt: Attempt) -> bool:
    if PRIOR not in attempt.legs or REFERENCE not in attempt.counted:
        return False
    gap, error = attempt.gap()
    return gap < -thresholds.LEGS_DIFFER * error - thresholds.SLACK


def coverage_by(attempt: Attempt, witnesses: Particles) -> Coverage:
    """A leading prior leg has no reference that could miss them."""
    if REFERENCE not in attempt.counted:
        return Coverage(np.zeros(witnesses.length, bool), 0.0)
    assert attempt.log_prior_mass is not None
    return coverage(attempt.legs[REFERENCE], witnesses, attempt.log_prior_mass)


def tolerable_share(attempt: Attempt) -> float:
    """Of missed draws, which lower log Z by as much."""
    bounds = thresholds.HARMLESS_MISSED_SHARE, thresholds.MAX_MISSED_SHARE
    return float(np.clip(attempt.reading().std_error, *bounds))


def preparation(rounds: Rounds) -> Callable[[], None] | None:
    attempt, path = rounds.attempt, rounds.options.path
    if attempt.prior_draws is None:
        return rounds.survey
    if PRIOR not in attempt.legs and (path != "reference" or attempt.abandoned):
        return rounds.start_prior_leg
    if path == "prior" or rounds.model.kernel or attempt.abandoned:
        return None
    if REFERENCE not in attempt.legs:
        return rounds.start_reference_leg
    return rounds.start_mass_leg if attempt.log_prior_mass is None else None


def _leg(rounds: Rounds, name: str) -> Verdict:
    leg = rounds.attempt.legs[name]
    if leg.problems is None:
        leg.problems = leg_problems(name, leg, rounds.parameters)
    return Verdict(leg.problems, partial(rounds.improve, name)) if leg.problems else PASSED


def _coverage(rounds: Rounds) -> Verdict:
    """Posterior draws made without the reference must lie where its leg goes."""
    attempt = rounds.attempt
    if (witnesses := attempt.all_witnesses()) is None:
        return PASSED
    missed, error = coverage_by(attempt, witnesses).stranded, attempt.reading().std_error
    found = [problems.reference_misses(float(missed.mean()))]
    if (
        attempt.repairs < MAX_REPAIRS
        and missed.mean() > min(error, thresholds.MAX_MISSED_SHARE) / 2
    ):
        return Verdict(found, partial(rounds.repair, witnesses.take(missed)))
    if missed.mean() > tolerable_share(attempt):
        reason = "no reference could cover every mode"
        return Verdict(found, partial(rounds.abandon_reference, reason))
    return PASSED


def _floor(rounds: Rounds) -> Verdict:
    """An abandoned reference may miss mass, but it cannot invent any."""
    attempt = rounds.attempt
    if REFERENCE not in attempt.legs or attempt.log_prior_mass is None:
        return PASSED
    floor = importance_floor(attempt.legs[REFERENCE]) - attempt.log_prior_mass
    value, error = attempt.reading().log_evidence, attempt.reading().std_error
    if value >= floor - thresholds.LEGS_DIFFER * error - thresholds.SLACK:
        return PASSED
    return Verdict([problems.legs_disagree(value, floor, error)], partial(rounds.improve, PRIOR))


def _reach(rounds: Rounds) -> Verdict:
    """A prior leg that leads must get to every heavy mode that the search found."""
    if count := rounds.unreached_modes():
        return Verdict([problems.mode_unreached(count)], partial(rounds.improve, PRIOR))
    return PASSED


def _agreement(rounds: Rounds) -> Verdict:
    """The prior leg against the leading reference leg. A low one is left to a replicate."""
    attempt = rounds.attempt
    assert attempt.atlas is not None
    prior, value, (gap, error) = attempt.legs[PRIOR], attempt.reading().log_evidence, attempt.gap()
    improve_prior = partial(rounds.improve, PRIOR)
    if abs(gap) > thresholds.LEGS_DIFFER * error + thresholds.SLACK:
        found = [problems.legs_disagree(value + gap, value, error)]
        betas = np.append(0, prior.betas)
        steady = not series_problems(PRIOR, betas, prior.estimate(), prior.sweeps, prior.ladders)
        # Only the reference leg counts the prior's mass, so a false promise of 1 parts them.
        if (
            steady
            and prior.tally.round_trips >= thresholds.MIN_ROUND_TRIPS
            and MASS not in attempt.legs
        ):
            return Verdict(found, rounds.start_mass_leg)
        if gap < 0:
            return PASSED
        # Until many round trips have set its modes' weights, a high prior leg proves nothing.
        convincing = (
            prior.tally.round_trips > thresholds.CONVINCING_ROUND_TRIPS
            and prior.sweeps > thresholds.CONVINCING_SWEEPS
        )
        if convincing and gap > thresholds.ALARM * error and not _leg(rounds, PRIOR).problems:
            reason = "it holds mass that the reference leg misses"
            return Verdict(found, partial(rounds.abandon_reference, reason))
        return Verdict(found, improve_prior)
    # With one mode and every witness covered, a long prior leg has little left to find.
    longest = FIRST_SWEEPS if attempt.atlas.pieces <= 1 else MULTIMODAL_CHECK_SWEEPS
    check_error = prior.estimate(controlled=True).std_error
    if check_error > thresholds.CHECK_ERROR and prior.sweeps < longest:
        return Verdict([problems.too_rough("the prior leg", check_error)], improve_prior)
    return PASSED
