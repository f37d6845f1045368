"""Judging a run: at any sign of trouble, an independent attempt must reproduce the leader."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from jti.checks import problems, thresholds
from jti.checks.agreement import fits_hopelessly
from jti.engine.overlap import can_overlap, overlapped
from jti.engine.rounds import Rounds
from jti.engine.state import INHERITED, PRIOR, REFERENCE, Attempt, State
from jti.engine.verdict import (
    PASSED,
    Verdict,
    coverage_by,
    judge_attempt,
    preparation,
    prior_leg_runs_low,
    tolerable_share,
)
from jti.estimators.mixing import r_hat_and_drift
from jti.runtime.particles import Particles
from jti.support.trees import concatenate

COMPARED_DRAWS = 1024
_DISAGREED = "two attempts disagreed"


def judge(state: State, rounds_for: Callable[[Attempt], Rounds]) -> Verdict:
    """Depends on the state alone, so a resumed run goes on as the unbroken one would."""
    if _one_is_outclassed(state, rounds_for):
        problem = problems.unreplicated(_DISAGREED, state.disagreements + 1)
        return Verdict([problem], partial(_merge, state, rounds_for))
    leader = rounds_for(state.leader)
    verdict, tolerance = judge_attempt(leader), leader.options.tolerance
    if verdict.problems:
        if state.doubt == INHERITED and REFERENCE in state.leader.legs:
            return Verdict(verdict.problems, partial(_start_again, state))
        if verdict.work and can_overlap(leader.sampler.budget) and _foresees_trouble(state, leader):
            return Verdict(verdict.problems, partial(_work_on_both, state, rounds_for))
        return verdict
    error, sharpen = state.leader.reading().std_error, partial(leader.reduce_error, tolerance)
    if error > max(tolerance, thresholds.MAX_UNFINISHED_ERROR):
        return Verdict([problems.too_rough("the estimate", error)], sharpen)
    if reason := trouble(state, leader.options.path):
        verdict = _replication(state, rounds_for, reason)
        if verdict.problems or verdict.work:
            return verdict
    return Verdict([], sharpen if error > tolerance else None)


def trouble(state: State, path: str) -> str:
    """Why the leader needs a replicate, if it does."""
    attempt = state.leader
    if state.doubt or path != "both":
        return state.doubt
    if attempt.atlas and (attempt.atlas.optima or attempt.atlas.pieces > 1):
        return "the search found a second optimum"
    if REFERENCE not in attempt.counted:
        doubtful = len(attempt.leading.betas) > thresholds.MAX_PLAIN_RUNGS or state.replicate
        return "no other leg checks the prior leg" if doubtful else ""
    if prior_leg_runs_low(attempt):
        return "the prior leg runs low"
    rough = attempt.legs[PRIOR].estimate(controlled=True).std_error > thresholds.POWERLESS_ERROR
    if rough and not (attempt.atlas and attempt.atlas.concave):
        return "the prior leg is too rough to check the reference leg"
    leg = attempt.leading
    if attempt.repairs or leg.path.warp or leg.barrier > thresholds.MAX_PLAIN_BARRIER:
        return "the posterior is far from Gaussian"
    return "the first modes fitted the posterior badly" if state.replicate else ""


def _one_is_outclassed(state: State, rounds_for: Callable[[Attempt], Rounds]) -> bool:
    """Whether an attempt has missed nearly all that the other has soundly measured.

    Its chains may never settle, so it is not first made to pass its own checks.
    """
    if state.replicate is None:
        return False
    lower, higher = sorted([state.leader, state.replicate], key=Attempt.reading)
    low, high = lower.reading(), higher.reading()
    margin = thresholds.NEGLIGIBLE + thresholds.ALARM * low.std_error
    if not high.log_evidence - low.log_evidence > margin or preparation(rounds_for(lower)):
        return False
    return not judge_attempt(rounds_for(higher)).problems


def _foresees_trouble(state: State, leader: Rounds) -> bool:
    """Whether a replicate is so likely to be needed that it should not wait for the leader."""
    atlas, witnesses = state.leader.atlas, state.leader.witnesses
    if state.doubt or leader.options.path != "both" or not leader.sampler.plan.uses_gradients:
        return False
    if state.replicate or atlas is None:
        return atlas is not None
    if atlas.optima or atlas.pieces != 1 or atlas.heaviest.curved or state.leader.poor_mode:
        return True
    if witnesses is None or REFERENCE in state.leader.legs:
        return False
    return fits_hopelessly(atlas.heaviest, witnesses)


def _work_on_both(state: State, rounds_for: Callable[[Attempt], Rounds]) -> None:
    def work(rounds: Rounds) -> None:
        """A round or, since they differ so in length, all that it takes to lay the legs."""
        step = judge_attempt(rounds).work
        while step:
            step()
            step = preparation(rounds)

    if state.replicate is None:
        _begin_replicate(state)
    assert state.replicate
    overlapped(work, rounds_for(state.leader), rounds_for(state.replicate))


def _replication(state: State, rounds_for: Callable[[Attempt], Rounds], reason: str) -> Verdict:
    pending = [problems.unreplicated(reason, state.disagreements)]
    if prior_leg_runs_low(state.leader):
        (gap, error), value = state.leader.gap(), state.leader.reading().log_evidence
        pending.append(problems.legs_disagree(value + gap, value, error))
    if state.replicate is None:
        hopeless = state.disagreements >= thresholds.MAX_REPLICATES
        return Verdict(pending, None if hopeless else partial(_begin_replicate, state))
    rounds = rounds_for(state.replicate)
    verdict, tolerance = judge_attempt(rounds), rounds.options.tolerance
    if verdict.problems:
        return Verdict(pending + ([] if verdict.work else verdict.problems), verdict.work)
    # Twice the leader's error costs a quarter of its draws.
    error, leaders = (attempt.reading().std_error for attempt in (state.replicate, state.leader))
    enough = max(tolerance, thresholds.CHECK_ERROR)
    sharpen = partial(rounds.reduce_error, min(2 * tolerance, enough))
    if error > enough:
        return Verdict(pending, sharpen)
    if not _agree(state.leader, rounds):
        pending[0] = problems.unreplicated(reason, state.disagreements + 1)
        return Verdict(pending, partial(_merge, state, rounds_for))
    return Verdict([], sharpen) if error > 2 * max(tolerance, leaders) else PASSED


def _draws(attempt: Attempt) -> Particles:
    draws = attempt.leading.posterior_draws()
    return draws.take(np.linspace(0, draws.length - 1, COMPARED_DRAWS).astype(int))


def _values_agree(first: Attempt, second: Attempt) -> bool:
    one, other = first.reading(), second.reading()
    error = math.hypot(one.std_error, other.std_error)
    return abs(one.log_evidence - other.log_evidence) <= thresholds.LEGS_DIFFER * error + 1e-6


def _covers(attempt: Attempt, draws: Particles) -> bool:
    """Whether its leading leg goes where another attempt's draws are, and as often."""
    stranded, undervisited_share = coverage_by(attempt, draws)
    return bool(
        stranded.mean() <= tolerable_share(attempt)
        and undervisited_share <= thresholds.MAX_UNDERVISITED_SHARE
    )


def _agree(leader: Attempt, rounds: Rounds) -> bool:
    """In log Z, in covering each other's draws, and on every parameter."""
    pair = leader, rounds.attempt
    draws = [_draws(attempt) for attempt in pair]
    if not _values_agree(*pair) or not all(map(_covers, pair, draws[::-1])):
        return False
    columns = np.stack([rounds.parameters.columns(part.state).values for part in draws], 1)
    return bool(r_hat_and_drift(columns)[0].max() <= thresholds.MAX_R_HAT)


def _start_again(state: State) -> None:
    """An earlier version's modes may lie in a neck, where no more sampling would mend them."""
    state.leader, state.replicate, state.doubt = Attempt(state.leader.normalized), None, ""


def _begin_replicate(state: State) -> None:
    """Each disagreement shows that the search was too weak, and doubles it."""
    effort = 2.0 ** min(state.disagreements, 3)
    state.replicate = Attempt(state.leader.normalized, effort, abandoned=state.leader.abandoned)


def _merge(state: State, rounds_for: Callable[[Attempt], Rounds]) -> None:
    """Keeps the higher attempt, since missed mass makes an estimate low, and gives it the other's
    draws to cover. They are then no longer independent, so a fresh replicate must follow.
    """
    assert state.replicate is not None
    dropped, kept = sorted([state.leader, state.replicate], key=Attempt.reading)
    draws = _draws(dropped)
    if coverage_by(kept, draws).stranded.mean() <= tolerable_share(kept):
        rounds_for(kept).improve(kept.counted[0])  # its error bar may have been too small
    if kept.witnesses is not None:
        kept.witnesses = concatenate([kept.witnesses, draws])
    state.leader, state.replicate, state.disagreements = kept, None, state.disagreements + 1
    state.doubt = state.doubt or _DISAGREED
