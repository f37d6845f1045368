"""What a run has learnt so far, and the estimate that follows from it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jti.modes.atlas import Atlas
from jti.runtime.particles import Particles
from jti.support.errors import Problem
from jti.support.trees import concatenate
from jti.tempering.leg import Leg

PRIOR, REFERENCE, MASS = "prior", "reference", "prior mass"
INHERITED = "it began under an earlier version's checks"


class Reading(NamedTuple):
    log_evidence: float
    monte_carlo_error: float
    quadrature_error: float

    @property
    def std_error(self) -> float:
        return math.hypot(self.monte_carlo_error, self.quadrature_error)


@dataclass
class Attempt:
    """One search, one fit and their legs. Attempts share the model and nothing else."""

    normalized: bool  # whether the prior is taken to have mass 1
    effort: float = 1.0  # of the search, as a multiple of the option
    prior_draws: Particles | None = None
    atlas: Atlas | None = None
    legs: dict[str, Leg] = field(default_factory=dict)
    witnesses: Particles | None = None  # posterior draws from the walk, and from other attempts
    given_states: np.ndarray | None = None  # at some of the user's own draws
    poor_mode: bool = False  # whether a large model is nothing like its heaviest mode's fit
    repairs: int = 0
    abandoned: str = ""  # why the reference leg does not lead
    failed_draws: int = 0  # of the prior's, which count as zero likelihood
    faults: list[Problem] = field(default_factory=list)  # that no more work would mend

    @property
    def log_prior_mass(self) -> float | None:
        if MASS in self.legs:
            return self.legs[MASS].estimate().value
        return 0.0 if self.normalized else None

    @property
    def counted(self) -> list[str]:
        """The legs that make up the estimate, with the leading one first."""
        if REFERENCE in self.legs and not self.abandoned and self.log_prior_mass is not None:
            return [name for name in (REFERENCE, MASS) if name in self.legs]
        return [PRIOR] if PRIOR in self.legs else []

    @property
    def leading(self) -> Leg:
        return self.legs[self.counted[0]]

    def reading(self, names: list[str] | None = None) -> Reading:
        parts = {name: self.legs[name].estimate() for name in names or self.counted}
        if not parts:
            return Reading(math.nan, math.inf, 0.0)
        return Reading(
            sum(-part.value if name == MASS else part.value for name, part in parts.items()),
            math.hypot(*(part.monte_carlo_error for part in parts.values())),
            math.hypot(*(part.quadrature_error for part in parts.values())),
        )

    def gap(self) -> tuple[float, float]:
        """The prior leg less the leading reference leg, and the error of that."""
        check, reading = self.legs[PRIOR].estimate(controlled=True), self.reading()
        return check.value - reading.log_evidence, math.hypot(check.std_error, reading.std_error)

    def all_witnesses(self) -> Particles | None:
        """Posterior draws that were made without the reference."""
        if PRIOR not in self.legs:
            return None
        return concatenate([self.witnesses, self.legs[PRIOR].posterior_draws()])


@dataclass
class State:
    """A checkpoint holds all of this, so a change here or in a field's type needs a migration."""

    leader: Attempt  # which gives the number
    replicate: Attempt | None = None
    disagreements: int = 0  # between attempts, each of which dropped one
    doubt: str = ""  # a reason for a replicate that the leader itself does not show
    history: list[tuple[float, float, float]] = field(default_factory=list)
    seconds: float = 0.0
