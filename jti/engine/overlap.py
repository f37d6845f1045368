"""Two attempts at once, so that one's chains run while the host fits the other's reference."""

from __future__ import annotations

import copy
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace

import numpy as np

from jti.engine.rounds import Rounds
from jti.runtime.budget import POLL_SECONDS, Budget, BudgetSpent
from jti.runtime.devices import workers

# Each attempt may spend half of what is left. Once that could cut a round short, they take turns.
_SPENT_SHARE = 0.25


def can_overlap(budget: Budget) -> bool:
    return budget.evaluations < _SPENT_SHARE * budget.max_evaluations


def overlapped(work: Callable[[Rounds], None], first: Rounds, second: Rounds) -> None:
    """Each has its own random stream and budget, so the outcome does not depend on the timing."""
    sampler, budget = first.sampler, first.sampler.budget
    limit, other = budget.max_evaluations, copy.copy(sampler)
    share = (limit - budget.evaluations) / 2
    other.rng = np.random.default_rng(sampler.seeds(1)[0])
    other.budget = replace(budget, max_evaluations=share, evaluations=0, on_progress=lambda: None)

    def within_share(rounds: Rounds) -> None:
        with suppress(BudgetSpent):
            work(rounds)

    budget.max_evaluations, second = limit - share, replace(second, sampler=other)
    try:
        if len(sampler.devices.devices) > 1:  # which must all get their calls in one order
            within_share(first)
            return within_share(second)
        running = workers().submit(within_share, second)
        within_share(first)
        while not wait([running], POLL_SECONDS).done:
            other.budget.deadline = budget.deadline
            budget.on_progress()
        running.result()
    finally:
        other.budget.deadline = 0
        budget.max_evaluations = limit
        budget.evaluations += other.budget.evaluations
