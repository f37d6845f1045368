"""What a run may spend, and waiting for compiled calls without losing control."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent import futures
from dataclasses import dataclass, field

import jax

# A compiled call cannot be stopped, so each is kept to about this long.
CALL_SECONDS = 0.5
POLL_SECONDS = 0.1


class BudgetSpent(Exception):
    """Interrupts a round that the budget cannot pay for."""


@dataclass
class Budget:
    max_evaluations: float = math.inf
    deadline: float = math.inf  # on the monotonic clock
    evaluations: int = 0
    on_progress: Callable[[], None] = lambda: None
    _seconds_each: dict[Hashable, float] = field(default_factory=dict)

    @property
    def exhausted(self) -> bool:
        return self.evaluations >= self.max_evaluations or time.monotonic() >= self.deadline

    def require(self) -> None:
        if self.exhausted:
            raise BudgetSpent
        self.on_progress()

    def wait[Value](self, future: futures.Future[Value]) -> Value:
        """A call that is left behind, at the deadline or on Ctrl-C, finishes on its own thread."""
        while True:
            try:
                future.exception(POLL_SECONDS)
            except TimeoutError:
                if time.monotonic() >= self.deadline:
                    raise BudgetSpent from None
                self.on_progress()
            else:
                return future.result()

    def slices(
        self, task: Hashable, total: int, *, weight: float = 1.0, most: float = math.inf
    ) -> Iterator[tuple[int, int]]:
        """Cuts `total` units of work into short calls, by how long the task's last call took.

        The result of the work must not depend on where the cuts fall.
        """
        start = 0
        while start < total:
            if time.monotonic() >= self.deadline:
                raise BudgetSpent
            self.on_progress()
            count = CALL_SECONDS / (weight * self._seconds_each.get(task, math.inf))
            if jax.process_count() > 1:  # hosts must make the same calls
                count = math.inf
            stop, began = start + max(int(min(count, most, total - start)), 1), time.monotonic()
            yield start, stop
            seconds = max(time.monotonic() - began, 1e-6)
            self._seconds_each[task], start = seconds / weight / (stop - start), stop
