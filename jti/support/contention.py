"""Which of several models are worth more effort."""

from __future__ import annotations

import math
from collections.abc import Mapping

FIRST_TOLERANCE = 0.5
# A model is in contention unless it is this many nats behind, even at four standard errors.
CONTENTION = math.log(1000)


def contenders[Name](scores: Mapping[Name, tuple[float, float]]) -> list[Name]:
    """From each model's log evidence and its error."""
    lead = max((value - 4 * error for value, error in scores.values()), default=0.0)
    return [
        name for name, (value, error) in scores.items() if value + 4 * error > lead - CONTENTION
    ]
