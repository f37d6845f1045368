"""The partitions that hold a sharp posterior, and the checks that a result has covered them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from scipy.special import logsumexp, softmax

import jti
from jti.apps.structure.blocks import block_neighbours
from jti.apps.structure.genotypes import Genotypes
from jti.apps.structure.partitions import RIVALRY, Fit, aligned, is_sharp, variational_fits
from jti.apps.structure.peaks import Landscape, Peak, in_order

MAX_RIVALS = 256  # a sweep scores every state against each of them
MAX_SEARCHES = 6
CLIMB = 10.0  # nats that a start may lie below the peak that it leads to
NEARBY = 3.0  # nats within which one peak's shares propose another often enough
UNCONFIRMED = 0.005  # share of the mass that only one search found, which estimates what none did
NEGLIGIBLE = 1e-4  # share of the mass that the start may leave out
MIN_VISITS = 100  # draws at known peaks that measure log Z to about 0.1


@dataclass(frozen=True)
class Rivals:
    """What the search learned.

    Attributes:
        floor: A proven lower bound on the log evidence.
        fits: Where the path should start. With none, it starts from the prior.
        unsettled: The peaks found, if the posterior is sharp but they may not be all.
    """

    floor: float
    fits: list[Fit] = field(default_factory=list)
    unsettled: list[Peak] = field(default_factory=list)

    def problems(self, result: jti.Result) -> list[jti.Problem]:
        problems = []
        if result.log_evidence < self.floor - 4 * result.std_error - NEGLIGIBLE:
            detail = f"The partitions found prove that log Z is at least {self.floor:.2f}."
            problems.append(jti.Problem("missed a partition", detail, "Raise max_evaluations."))
        if self.unsettled and not _draws_confirm(self.unsettled, result):
            problems.append(
                jti.Problem(
                    "partitions not covered",
                    "Independent searches did not settle on the same rival partitions, and the "
                    "draws do not confirm those found.",
                    "Keep one of each group of close relatives, or lower K.",
                )
            )
        return problems


def _draws_confirm(peaks: list[Peak], result: jti.Result) -> bool:
    """Draws must land on the peaks as often as their exact heights and log Z imply."""
    if result.draws is None:
        return False
    heights = {in_order(peak.owners).tobytes(): peak.height for peak in peaks}
    visits = np.array([in_order(draw).tobytes() in heights for draw in result.draws])
    if visits.sum() < MIN_VISITS:
        return False
    by_chain = [visits[chain :: result.chains].mean() for chain in range(result.chains)]
    variance = max(np.var(by_chain) / result.chains, visits.var() / len(visits))
    error = np.hypot(np.sqrt(variance) / visits.mean(), result.std_error)
    implied = logsumexp(list(heights.values())) - np.log(visits.mean())
    return bool(abs(implied - result.log_evidence) < 4 * error + NEGLIGIBLE)


def _proposes(peak: Peak, other: Peak) -> bool:
    """Whether chains that start from `peak` reach `other` with no barrier to cross."""
    names = np.eye(peak.log_shares.shape[1])
    owners = aligned(names[other.owners], names[peak.owners]).argmax(1)
    return (peak.log_shares.max(1) - peak.log_shares[range(len(owners)), owners]).sum() < NEARBY


class _Census:
    """Distinct peaks, and the searches that found each."""

    def __init__(self) -> None:
        self.peaks: list[Peak] = []
        self.finders: list[set[int]] = []
        self.top = -np.inf
        self._places: dict[bytes, int] = {}

    def record(self, peak: Peak, search: int) -> None:
        if peak.log_mass < self.top - RIVALRY:
            return
        self.top = max(self.top, peak.log_mass)
        if (name := in_order(peak.owners).tobytes()) not in self._places:
            self._places[name] = self._place(peak)
        self.finders[self._places[name]].add(search)

    def _place(self, peak: Peak) -> int:
        for place, known in enumerate(self.peaks):
            heavier, lighter = sorted([known, peak], key=lambda one: -round(one.log_mass, 3))
            if _proposes(heavier, lighter):
                self.peaks[place] = heavier
                return place
        self.peaks.append(peak)
        self.finders.append(set())
        return len(self.peaks) - 1

    @property
    def shares(self) -> np.ndarray:
        return softmax([peak.log_mass for peak in self.peaks])

    def rivals(self) -> list[int]:
        """The places of the peaks that hold all but a negligible share, heaviest first."""
        order = np.argsort(-self.shares, kind="stable")
        return order[np.cumsum(self.shares[order][::-1])[::-1] > NEGLIGIBLE].tolist()

    def recaptured(self) -> bool:
        return self.shares[[len(found) == 1 for found in self.finders]].sum() < UNCONFIRMED


def _explore(
    rng: np.random.Generator,
    landscape: Landscape,
    starts: Iterable[np.ndarray],
    census: _Census,
    search: int,
) -> None:
    """Climbs from `starts`, and then from the block neighbours of each rival that it finds."""
    explored: set[int] = set()
    while True:
        for start in starts:
            census.record(landscape.climb(start), search)
        rivals = census.rivals()
        fresh = [at for at in rivals if search in census.finders[at] and at not in explored]
        if not fresh or len(explored) > MAX_RIVALS:
            return
        explored.add(fresh[0])
        peak = census.peaks[fresh[0]]
        reach = RIVALRY + CLIMB - (census.top - peak.log_mass)
        starts = block_neighbours(rng, landscape, peak.owners, reach)


def find_rivals(
    rng: np.random.Generator, genotypes: Genotypes, populations: int, concentration: float
) -> Rivals:
    """Searches from fresh starts until nearly all the mass found has been found twice."""
    landscape, census, floor = Landscape(genotypes, populations, concentration), _Census(), -np.inf
    for search in range(MAX_SEARCHES):
        fits = variational_fits(rng, genotypes, populations, concentration)
        leads, floor = fits[0].bound > floor, max(floor, fits[0].bound)
        # A diffuse posterior spreads over partitions that are no peak, which a start would miss.
        if leads and not is_sharp(genotypes, concentration, fits[0].shares):
            return Rivals(floor)
        _explore(rng, landscape, (fit.shares.argmax(1) for fit in fits), census, search)
        floor = max(floor, logsumexp([peak.height for peak in census.peaks]))
        if len(census.rivals()) > MAX_RIVALS:
            break
        if census.recaptured():
            peaks = [census.peaks[place] for place in census.rivals()]
            return Rivals(floor, [_as_fit(peak, census.top) for peak in peaks])
    return Rivals(floor, unsettled=census.peaks)


def _as_fit(peak: Peak, top: float) -> Fit:
    """Rounded, so that a resumed run builds the identical model."""
    return Fit(round(peak.log_mass - top, 1) + 0.0, np.exp(peak.log_shares).round(4))
