"""The checks that a leg must pass by itself."""

from __future__ import annotations

import math

import numpy as np

from jti.checks import thresholds
from jti.checks.agreement import importance_floor
from jti.checks.parameters import Parameters
from jti.checks.problems import MORE, REPARAMETERISE
from jti.estimators.guarded import Discrepancy, Estimate
from jti.estimators.mixing import r_hat_and_drift
from jti.estimators.ratios import pareto_k
from jti.support.errors import Problem
from jti.tempering.leg import Leg

_MOST_RANKED = 2**22  # numbers, which take about a second
_SHORT_LEG = 32  # sweeps; in a longer one, a high R-hat may call for other remedies than length
_FEW_ROUND_TRIPS = "too few round trips"


def series_problems(
    name: str, betas: np.ndarray, estimate: Estimate, sweeps: int, chains: int
) -> list[Problem]:
    """What the integrand's draws alone can show, whichever sampler made them."""
    problems = []

    def is_real(found: Discrepancy) -> bool:
        return abs(found.value) > thresholds.ALARM * found.error + estimate.std_error / 2 + 1e-6

    worst = int(np.argmin(estimate.overlap))
    if estimate.overlap[worst] * sweeps * chains < thresholds.MIN_OVERLAPPING_DRAWS:
        detail = (
            f"On the {name} leg, draws at β = {betas[worst]:.3g} and {betas[worst + 1]:.3g} "
            "barely overlap, so neither the FHW rule nor the ratios can be trusted there."
        )
        advice = "Add rungs between them, or make more draws."
        problems.append(Problem("ladder too coarse", detail, advice))
    times = max(
        thresholds.MIN_AUTOCORRELATION_TIMES, thresholds.MIN_POOLED_AUTOCORRELATION_TIMES / chains
    )
    if sweeps < estimate.autocorrelation * times:
        detail = (
            f"On the {name} leg, chains keep their differences for about "
            f"{estimate.autocorrelation:.0f} of their {sweeps} sweeps."
        )
        problems.append(Problem("chains disagree", detail, REPARAMETERISE))
    if is_real(estimate.drift):
        detail = (
            f"On the {name} leg, the estimate moves by {estimate.drift.value:+.2g} from the first "
            "half of the sweeps to the second."
        )
        problems.append(Problem("drift", detail, f"{MORE}."))
    if is_real(estimate.imbalance):
        detail = (
            f"On the {name} leg, two bridges between the same rungs differ by "
            f"{abs(estimate.imbalance.value):.2g}, so some draws are not from their rung."
        )
        advice = f"{MORE}. If the kernel is your own, check that it keeps each rung's density."
        problems.append(Problem("rungs inconsistent", detail, advice))
    return problems


def leg_problems(name: str, leg: Leg, parameters: Parameters) -> list[Problem]:
    tally = leg.tally
    problems = series_problems(
        name, np.append(0, leg.betas), leg.estimate(), leg.sweeps, leg.ladders
    )
    if tally.round_trips < (needed := _needed_round_trips(leg)):
        detail = (
            f"On the {name} leg, {tally.round_trips} states travelled from β = 0 to 1, of the "
            f"{needed} needed."
        )
        advice = f"{MORE}, and leave the ladder to adapt."
        problems.append(Problem(_FEW_ROUND_TRIPS, detail, advice))
    if has_divergences(leg):
        detail = (
            f"On the {name} leg, {tally.divergences} of {leg.sweeps * leg.ladders} moves at "
            "β = 1 diverged."
        )
        problems.append(Problem("divergences", detail, REPARAMETERISE))
    if has_uneven_weights(leg):
        detail = f"On the {name} leg, a few exact draws point to mass that the reference lacks."
        problems.append(Problem("uneven weights", detail, REPARAMETERISE))
    return problems + mixing_problems(name, leg, parameters)


def _needed_round_trips(leg: Leg) -> int:
    return max(thresholds.MIN_ROUND_TRIPS, leg.ladders)


def sweeps_to_enough_round_trips(leg: Leg) -> int:
    """How many more it would take, if the leg lacks nothing else and has a third of them. Or 0."""
    share = leg.tally.round_trips / _needed_round_trips(leg)
    if [problem.name for problem in leg.problems or ()] != [_FEW_ROUND_TRIPS] or share < 1 / 3:
        return 0
    return math.ceil(leg.sweeps * (1.1 / share - 1))


def sweeps_to_try_next(leg: Leg) -> int:
    """Twice as many, or four times if a short leg's R-hat shows that twice would fail too."""
    excess = (leg.r_hat**2 - 1) / (thresholds.MAX_R_HAT**2 - 1)  # which falls as 1 / sweeps
    return leg.sweeps * (4 if excess > 2 and leg.sweeps < _SHORT_LEG else 2)


def has_divergences(leg: Leg) -> bool:
    allowed = thresholds.MAX_DIVERGENT_SHARE * leg.sweeps * leg.ladders
    return leg.tally.divergences > max(allowed, thresholds.MAX_HARMLESS_DIVERGENCES)


def has_uneven_weights(leg: Leg) -> bool:
    """Whether a reference's draws have a heavy tail of weights, or outweigh the whole estimate."""
    if leg.path.reference is None:
        return False
    estimate, log_weights = leg.estimate(), leg.betas[0] * leg.base
    margin = thresholds.ALARM * estimate.std_error + thresholds.SLACK
    largest = math.exp(log_weights.max() - np.logaddexp.reduce(log_weights))
    return importance_floor(leg) > estimate.value + margin or (
        largest > thresholds.MAX_WEIGHT_SHARE and pareto_k(log_weights) > thresholds.MAX_PARETO_K
    )


def mixing_problems(name: str, leg: Leg, parameters: Parameters) -> list[Problem]:
    """The ladders' draws at β = 1 must agree on every parameter, and hold steady."""
    draws = leg.chain_draws()
    columns = parameters.columns(draws.state)
    if len(columns.values) < 4 * leg.watched:
        return []  # so short a leg has too few round trips
    series = columns.values.reshape(-1, leg.watched, columns.values.shape[1])
    thinning = max(min(series.size // _MOST_RANKED, len(series) // 8), 1)
    spread, chance = r_hat_and_drift(series[::thinning])
    leg.r_hat = float(spread.max())
    if leg.r_hat > thresholds.MAX_R_HAT:
        detail = (
            f"On the {name} leg, {columns.name(int(spread.argmax()))} has an R-hat of "
            f"{leg.r_hat:.2f}."
        )
        return [Problem("chains disagree", detail, REPARAMETERISE)]
    if chance.min() < thresholds.DRIFT_CHANCE / len(chance):
        detail = f"On the {name} leg, {columns.name(int(chance.argmin()))} is still moving."
        return [Problem("drift", detail, f"{MORE}.")]
    return []
