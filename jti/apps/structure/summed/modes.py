"""The modes that hold the posterior, each with a model of its own, and the sum over them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import expit, logsumexp, softmax

import jti
from jti.apps.structure.assumptions import MAX_ALPHA
from jti.apps.structure.summed import model
from jti.apps.structure.summed.cloud import CHAINS, squared_distance
from jti.apps.structure.summed.copula import Copula, Pieces
from jti.apps.structure.summed.model import Data, Layers, Ridges
from jti.apps.structure.summed.panel import Panel
from jti.apps.structure.summed.pilot import Mode, Pilot
from jti.support.cores import on_all_cores

MAX_SEARCHES = 4
MAX_TRIED = 6  # of a search's clusters of chains, highest first
MAX_RIVALS = 6  # each costs a whole run
RECAPTURES = 3  # independent chains that must end in the heaviest mode
MAX_OUTLINES = 5
SAME_PLACE = 0.15  # of the ancestries' total variance; modes of linked loci were 0.27 apart or more
RIVALRY = 10.0  # in nats
ROUGH_SLACK = 0.25  # of the gap between bounds; unannealed, their middle was off by half this
BOUNDS_NOISE = 1.0  # in nats; a median passes its bound by log 2 at most, and has noise of its own


class Outline(NamedTuple):
    """What the search learned. A folder keeps it, so a change here needs a migration."""

    fits: list[Data]  # one for each mode, with no panel
    result: jti.Result  # from the bounds alone
    replicate: Sequence[Data] = ()  # the fits of an independent search

    def problems(self, result: jti.Result) -> list[jti.Problem]:
        floor = self.result.log_evidence - 2 * self.result.std_error
        if result.log_evidence < floor - 4 * result.std_error:
            detail = f"Annealing proves that log Z is at least {floor:.1f}."
            return [jti.Problem("below its bound", detail, "Raise max_evaluations.")]
        return []


# The keys are part of the file format.
RECORDS = {
    "outline": Outline,
    "fit": Data,
    "layers": Layers,
    "copula": Copula,
    "pieces": Pieces,
    "ridges": Ridges,
    "Result": jti.Result,
    "Problem": jti.Problem,
}
NOT_COVERED = jti.Problem(
    "modes not covered",
    "Independent searches did not settle on the same few sets of populations.",
    "Keep one of each group of close relatives. With few loci, use the Gibbs form.",
)
DISAGREEMENT = jti.Problem(
    "replicates disagree",
    "Independent searches for the populations gave different values of log Z.",
    "Thin linked loci, and keep one of each group of close relatives.",
)
DRIFTING = jti.Problem(
    "drift",
    "The chains that the path's start is fitted to were still moving together.",
    "Fix alpha, or lower K. With few loci, use the Gibbs form.",
)


def _rivals(modes: list[Mode], slack: float) -> list[Mode]:
    """Those that may matter, heaviest first."""
    ordered = sorted(modes, key=lambda mode: -mode.log_mass)
    floor = max(mode.log_mass - ROUGH_SLACK * mode.doubt for mode in modes) - RIVALRY
    return [mode for mode in ordered if mode.log_mass + slack * mode.doubt >= floor]


def _search(pilot: Pilot, finders: dict[Mode, int]) -> None:
    """Counts, for each mode known or new, the fresh chains that end in it."""
    cloud = pilot.scattered()
    left = np.ones(len(cloud.chain_means), bool)

    def credit(mode: Mode, chains: np.ndarray) -> None:
        finders[mode] = finders.get(mode, 0) + int((chains & left).sum())
        left[chains] = False

    for known in finders:
        credit(known, cloud.near(known.ancestry))
    for _ in range(MAX_TRIED):
        if not left.any():
            return
        highest = np.flatnonzero(left)[np.argmax(cloud.chain_heights[left])]
        cluster = left & cloud.near(cloud.chain_means[highest])
        mode = pilot.mode_of(cloud.of_chains(np.flatnonzero(cluster), pilot.rng))
        mode = next(filter(mode.is_like, finders), mode)
        credit(mode, cluster | cloud.near(mode.ancestry))


def models_of(fits: Sequence[Data], panel: Panel) -> list[jti.Model]:
    return [model.build(fit._replace(panel=panel)) for fit in fits]


def find_modes(pilot: Pilot) -> Outline:
    """The highest of a few independent outlines, which must agree with another.

    The chains of one search share their proposals, so they can all follow a weak signal.
    """
    outlines = _outlines(pilot)
    found = [next(outlines)]
    while found[0].result.reliable:
        if len(found) == MAX_OUTLINES:
            return found[0]._replace(result=replace(found[0].result, problems=(DISAGREEMENT,)))
        found = sorted([*found, next(outlines)], key=lambda one: -one.result.log_evidence)
        if _is_confirmed(*(one.result for one in found)):
            return found[0]._replace(replicate=found[1].fits)
    return found[0]


def _outlines(pilot: Pilot) -> Iterator[Outline]:
    """Two are nearly always needed, and one alone leaves cores idle, so they come in pairs."""
    device = jax.default_device.value  # which is set for each thread

    def outline(rng: np.random.Generator) -> Outline:
        with jax.default_device(device):
            return _outline(replace(pilot, rng=rng))

    while True:
        try:
            pair = list(on_all_cores(outline, pilot.rng.spawn(2)))
        except BaseException:
            pilot.abandoned.set()
            raise
        yield from pair


def _is_confirmed(best: jti.Result, *others: jti.Result) -> bool:
    """Among many close modes, as linked loci make, two can have one value by chance."""
    level = [
        other
        for other in others
        if best.log_evidence - other.log_evidence < min(best.std_error, other.std_error)
    ]
    if len(level) != 1:
        return len(level) > 1
    ours, theirs = (result.draws["ancestry"] for result in (best, *level))
    return squared_distance(ours.mean(0).T, theirs.mean(0).T) < SAME_PLACE * ours.var(0).sum()


def _outline(pilot: Pilot) -> Outline:
    """Searches from fresh starts until every rival has been found again."""
    finders: dict[Mode, int] = {}
    for _ in range(MAX_SEARCHES):
        _search(pilot, finders)
        rivals = _rivals(list(finders), ROUGH_SLACK)
        counts = [finders[rival] for rival in rivals]
        if settled := counts[0] >= RECAPTURES and min(counts) > 1:
            break
    distinct: list[Mode] = []
    for mode in map(pilot.polished, rivals[:MAX_RIVALS]):
        if not any(map(mode.is_like, distinct)):  # a shallow one drains into another
            distinct.append(mode)
    kept = _rivals(distinct, 1.0)
    places = np.array([mode.ancestry for mode in kept])
    fits = [
        mode.data._replace(panel=None, rivals=np.roll(places, -place, 0))  # type: ignore[arg-type]
        for place, mode in enumerate(kept)
    ]
    problems = [NOT_COVERED] * (not settled or len(rivals) > MAX_RIVALS)
    problems += [DRIFTING] * (not all(mode.steady for mode in distinct))
    result = summed_over(list(map(_from_bounds, kept)))
    return Outline(fits, replace(result, problems=tuple(problems)))


def _from_bounds(mode: Mode) -> jti.Result:
    """The error bar reaches to both bounds."""
    ancestry, logits = mode.cloud.ancestry, mode.cloud.values.alpha.ravel()
    draws = {
        "ancestry": ancestry.reshape(*ancestry.shape[:2], -1).T,
        "alpha": np.broadcast_to(mode.data.alpha or MAX_ALPHA * expit(logits), logits.shape),
    }
    return jti.Result(mode.log_mass, mode.doubt / 2 + BOUNDS_NOISE, 0.0, draws=draws, chains=CHAINS)


def summed_over(results: Sequence[jti.Result]) -> jti.Result:
    """The heaviest mode's result, with the evidence and the errors of them all."""
    if len(results) == 1:
        return results[0]
    values = np.nan_to_num([result.log_evidence for result in results], nan=-np.inf)
    shares, heaviest = softmax(values), results[int(np.argmax(values))]
    errors = np.array([(result.monte_carlo_error, result.quadrature_error) for result in results])
    monte_carlo, quadrature = np.sqrt(shares**2 @ errors**2)
    listed = ", ".join(f"{share:.2g}" for share in np.sort(shares)[::-1])
    note = f"This adds up modes with shares of {listed}. The draws and legs are the heaviest one's."
    return replace(
        heaviest,
        log_evidence=float(logsumexp(values)),
        monte_carlo_error=float(monte_carlo),
        quadrature_error=float(quadrature),
        problems=tuple(problem for result in results for problem in result.problems),
        notes=(*heaviest.notes, note),
        evaluations=sum(result.evaluations for result in results),
        seconds=sum(result.seconds for result in results),
    )
