"""What a run returns."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jti.estimators.guarded import Estimate
from jti.estimators.series import autocorrelation_time
from jti.results.arviz import to_arviz
from jti.support import storage
from jti.support.errors import Problem
from jti.support.tables import html_table, text_table
from jti.support.trees import Tree

_SHOWN_SHARES = 6


@dataclass(frozen=True, eq=False)
class LegResult:
    """One path's estimate. Arrays run over rungs, or over the intervals between them.

    Attributes:
        log_evidence: The guarded estimate, whose error is `std_error`.
        estimates: The value by each rule alone: trapezoid, simpson, fhw, stepping_stone, bennett.
        betas: The rungs.
        mean: The integrand's mean. On the prior leg the integrand is the log likelihood.
        variance: The integrand's variance.
        ess: The integrand's effective sample size.
        swap_rate: The share of swaps accepted in each interval.
        used_fhw: Whether each interval took the FHW rule, and not Bennett's ratio.
        round_trips: How many states travelled from β = 0 to β = 1.
    """

    log_evidence: float
    std_error: float
    estimates: dict[str, float]
    betas: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    ess: np.ndarray
    swap_rate: np.ndarray
    used_fhw: np.ndarray
    round_trips: int


@dataclass(frozen=True, eq=False)
class ModeResult:
    """A peak of the posterior, or a whole ridge.

    Attributes:
        place: Where it is highest on the unconstrained scale, shaped like one of `Result.draws`.
        share: Its part of the posterior mass, counted from those draws.
    """

    place: Tree
    share: float


@dataclass(frozen=True)
class Search:
    """How far the search for modes reached, with any replicate's.

    Attributes:
        climbs: The runs of an optimiser.
        points: Those tried blind, of which the most surprising started climbs.
        annealed: On a rugged surface, the chains cooled by one coordinate at a time.
        recaptures: How many of those ended in the heaviest mode after it was known.
    """

    climbs: int
    points: int = 0
    annealed: int = 0
    recaptures: int = 0

    @property
    def reach(self) -> float:
        """A region with about this share of the prior was tried, 19 times in 20."""
        # A third of the points have the prior's spread, and 3 / n is missed one time in 20.
        return min(3 / max(self.points / 3, self.annealed, self.climbs / 4, 1), 1)

    def __str__(self) -> str:
        if self.annealed:
            return (
                f"{self.annealed:,} annealed chains, of which {self.recaptures:,} found the "
                "heaviest mode again"
            )
        return f"{self.points:,} points, which try any {self.reach:.0e} of the prior"


def effective_sizes(series: np.ndarray) -> np.ndarray:
    """By rung, from series shaped (rungs, sweeps, chains)."""
    return series[0].size / autocorrelation_time(series[:, -4096:, :64])


def summarize_leg(
    betas: np.ndarray,
    estimate: Estimate,
    ess: np.ndarray,
    swap_rate: np.ndarray,
    round_trips: int,
    log_prior_mass: float = 0.0,
) -> LegResult:
    return LegResult(
        estimate.value - log_prior_mass,
        estimate.std_error,
        {rule: value - log_prior_mass for rule, value in estimate.rules.items()},
        betas,
        estimate.mean - log_prior_mass,
        estimate.variance,
        ess,
        swap_rate,
        estimate.used_fhw,
        round_trips,
    )


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A log evidence in nats, with its error and the checks behind it.

    Attributes:
        monte_carlo_error: The part of `std_error` that is sampling noise.
        quadrature_error: The part that is the quadrature's.
        problems: The checks that failed.
        notes: Facts worth knowing that leave the result reliable.
        draws: Posterior draws as NumPy arrays, shaped like the prior, with draws on a first axis.
        chains: How many chains made the draws. Draw i comes from chain `i % chains`.
        legs: Each leg that ran: "prior", "reference" and "prior mass".
        leading_leg: The leg that `log_evidence` comes from.
        history: A row for each round: evaluations so far, estimate, standard error.
        search_starts: The climbs that the mode search made.
        modes_found: The modes it found that hold any real mass.
        modes: Each one's place and share of the mass, heaviest first.
        search: How far the search reached.
        labels: A PyMC model's "dims" and "coords", for `to_arviz`.
    """

    log_evidence: float
    monte_carlo_error: float
    quadrature_error: float
    problems: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()
    draws: Tree = None
    chains: int = 0
    legs: dict[str, LegResult] = field(default_factory=dict)
    leading_leg: str = "prior"
    history: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))
    search_starts: int = 0
    modes_found: int = 0
    evaluations: int = 0
    seconds: float = 0.0
    labels: dict[str, Any] = field(default_factory=dict)
    modes: tuple[ModeResult, ...] = ()
    search: Search | None = None

    @property
    def std_error(self) -> float:
        return math.hypot(self.monte_carlo_error, self.quadrature_error)

    @property
    def reliable(self) -> bool:
        return not self.problems

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for `jti.load`, replacing any old one only once the new one is whole."""
        storage.write(path, {"result": self}, RESULT_RECORDS)

    def to_arviz(self) -> Any:
        """The posterior as ArviZ's `DataTree`."""
        if self.draws is None:
            raise ValueError("This result holds no draws.")
        return to_arviz(self.draws, self.chains, self.labels)

    def _table(self) -> list[list[str]]:
        verdict = "reliable" if self.reliable else "NOT RELIABLE"
        rows = [
            ["log evidence", f"{with_error(self.log_evidence, self.std_error)} nats ({verdict})"]
        ]
        for name, leg in self.legs.items():
            trips = f", {leg.round_trips:,} round trips" if self.evaluations else ""
            value = with_error(leg.log_evidence, leg.std_error)
            rows.append([f"{name} leg", f"{value} from {len(leg.betas)} rungs{trips}"])
        if self.leading_leg in self.legs:
            by_fhw = self.legs[self.leading_leg].used_fhw
            counts = f"{by_fhw.sum()} by FHW, {len(by_fhw) - by_fhw.sum()} by Bennett's ratio"
            rows.append(["intervals", counts])
        if self.search_starts:
            rows.append(["modes", f"{self.modes_found} found from {self.search_starts} starts"])
        if len(self.modes) > 1:
            shares = [f"{mode.share:.2g}" for mode in self.modes[:_SHOWN_SHARES]]
            rows.append(["shares", ", ".join(shares + ["…"] * (len(self.modes) > _SHOWN_SHARES))])
        if self.search and (self.search.points or self.search.annealed):
            rows.append(["search", str(self.search)])
        if self.evaluations:
            rows.append(["cost", f"{self.evaluations:,} evaluations in {self.seconds:.2f} s"])
        rows += [["problem", str(problem)] for problem in self.problems]
        return rows + [["note", note] for note in self.notes]

    def __repr__(self) -> str:
        return text_table(self._table())

    def _repr_html_(self) -> str:
        return html_table(self._table())


RESULT_RECORDS = {
    "Result": Result,
    "LegResult": LegResult,
    "Problem": Problem,
    "ModeResult": ModeResult,
    "Search": Search,
}


def with_error(value: float, error: float) -> str:
    """A value and its error, to two significant digits of the error."""
    digits = int(np.clip(1 - math.floor(math.log10(error)), 0, 6)) if 0 < error < math.inf else 4
    return f"{value:.{digits}f} ± {error:.{digits}f}"
