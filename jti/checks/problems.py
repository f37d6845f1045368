"""What a user is told when a check fails."""

from __future__ import annotations

from jti.support.errors import Problem

MORE = "Raise max_evaluations or max_seconds"
REPARAMETERISE = f"{MORE}, or reparameterise."

UNFINISHED = Problem(
    "unfinished", "The budget ended before every leg had been sampled and checked.", f"{MORE}."
)
NOT_RECAPTURED = Problem(
    "search unfinished",
    "The posterior has many peaks, and fresh searches still found heavier ones or lost the best.",
    "Raise search, or narrow the prior.",
)


def too_rough(what: str, error: float) -> Problem:
    return Problem(
        "unfinished",
        f"The error of {what} is still {error:.2f}, too wide to show a lost mode.",
        f"{MORE}.",
    )


def legs_disagree(prior: float, reference: float, error: float) -> Problem:
    return Problem(
        "legs disagree",
        f"The prior leg gives {prior:.3f} and the reference leg {reference:.3f}, with an error of "
        f"{error:.3f} on the difference. One of them is missing mass.",
        f"{MORE}, and search.",
    )


def reference_misses(share: float) -> Problem:
    return Problem(
        "reference misses mass",
        f"{share:.1%} of the posterior draws made without the reference lie where its leg never "
        "goes.",
        f"{MORE}, and search.",
    )


def mode_unreached(count: int) -> Problem:
    return Problem(
        "mode not reached",
        f"The search found {count} heavy modes whose height the prior leg's chains never reach.",
        f"{MORE}.",
    )


def unreplicated(reason: str, failures: int) -> Problem:
    if failures:
        detail = f"Independent replicates differed in log Z or in their draws, {failures} times."
        return Problem("replicates disagree", detail, f"{MORE}, and search.")
    detail = f"The run needs an independent replicate, since {reason}, and none has finished."
    return Problem("unfinished", detail, f"{MORE}.")


def densities_differ(gap: float) -> Problem:
    return Problem(
        "densities differ",
        f"At a posterior draw, the compiled log density is {gap:.3g} nats from a plain evaluation.",
        "Tighten any solver's tolerances, add jitter to a covariance, or try another version of "
        "JAX.",
    )
