"""The checks behind `Result.reliable`."""

from __future__ import annotations

import math

import numpy as np

from jti.estimators.guarded import Estimate
from jti.support.errors import Problem
from jti.tempering.leg import Leg

MIN_ROUND_TRIPS = 30
MIN_OVERLAPPING_DRAWS = 50
MAX_REJECTION = 0.9
MAX_DIVERGENT_SHARE = 0.05
_MORE = "Raise max_evaluations"

UNFINISHED = Problem(
    "unfinished",
    "The budget ended before every leg had been sampled and checked.",
    "Raise max_evaluations or max_seconds.",
)


def series_problems(
    name: str, betas: np.ndarray, estimate: Estimate, sweeps: int, chains: int
) -> list[Problem]:
    """What the draws alone can show, whichever sampler made them."""
    problems = []
    worst = int(np.argmin(estimate.overlap))
    if estimate.overlap[worst] * sweeps * chains < MIN_OVERLAPPING_DRAWS:
        problems.append(
            Problem(
                "ladder too coarse",
                f"On the {name} leg, draws at β = {betas[worst]:.3g} and {betas[worst + 1]:.3g} "
                "barely overlap, so neither the FHW rule nor the ratios can be trusted there.",
                "Add rungs between them, or make more draws.",
            )
        )
    if sweeps < estimate.autocorrelation * max(3, 60 / chains):
        problems.append(
            Problem(
                "chains disagree",
                f"On the {name} leg, chains keep their differences for about "
                f"{estimate.autocorrelation:.0f} of their {sweeps} sweeps.",
                "Run for longer, or reparameterise (non-centred, for a hierarchy).",
            )
        )
    return problems


def leg_problems(name: str, leg: Leg) -> list[Problem]:
    tally = leg.tally
    problems = series_problems(
        name, np.append(0, leg.betas), leg.estimate(), leg.sweeps, leg.ladders
    )
    if tally.round_trips < (needed := max(MIN_ROUND_TRIPS, leg.ladders)):
        problems.append(
            Problem(
                "too few round trips",
                f"On the {name} leg, {tally.round_trips} states travelled from β = 0 to 1, of the "
                f"{needed} needed.",
                f"{_MORE}, and leave the ladder to adapt.",
            )
        )
    if has_divergences(leg):
        problems.append(
            Problem(
                "divergences",
                f"On the {name} leg, {tally.divergences} of {leg.sweeps * leg.ladders} moves at "
                "β = 1 diverged.",
                f"{_MORE}, or reparameterise (non-centred, for a hierarchy).",
            )
        )
    return problems


def has_divergences(leg: Leg) -> bool:
    return leg.tally.divergences > max(MAX_DIVERGENT_SHARE * leg.sweeps * leg.ladders, 5)


def legs_disagree(prior: float, reference: float, error: float) -> Problem:
    return Problem(
        "legs disagree",
        f"The prior leg gives {prior:.3f} and the reference leg {reference:.3f}, with an error of "
        f"{error:.3f} on the difference. One of them is missing mass.",
        f"{_MORE} and search.",
    )


def reference_misses(share: float) -> Problem:
    return Problem(
        "reference misses mass",
        f"{share:.1%} of the prior leg's posterior draws lie where the reference leg never goes.",
        f"{_MORE}, or pass path='prior'.",
    )


def unchecked(error: float) -> Problem:
    return Problem(
        "unfinished",
        f"The prior leg's error is still {error:.2f}, too wide to show a lost mode.",
        f"{_MORE}.",
    )


def importance_floor(leg: Leg) -> float:
    """A value that log Z exceeds almost surely, from the exact draws alone.

    Their mean weight is unbiased for Z however badly the chains mix, so it can run low but is
    seldom high. Dropping the largest weights guards against a lucky one.
    """
    kept = np.sort(leg.base)[:-3]
    return float(np.logaddexp.reduce(kept) - math.log(len(leg.base)))
