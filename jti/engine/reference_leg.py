"""Building a leg from a fitted reference: sample, refit, and repeat while that pays."""

from __future__ import annotations

import numpy as np

from jti.modes.search import Atlas, Mode, explore
from jti.references.fitting import cloud, mixture_of, refit
from jti.references.mixture import Mixture
from jti.runtime.particles import Particles
from jti.support.trees import concatenate
from jti.tempering.leg import Leg, restarted, start_leg
from jti.tempering.path import Path
from jti.tempering.sampler import Sampler

FIRST_DRAWS = 1024
MAX_FITS = 12
MAX_SPLIT_SIZE = 40


def first_reference(
    sampler: Sampler, modes: list[Mode], draws: Particles, log_total: float = -np.inf
) -> Mixture:
    """The modes by their Laplace masses, and a cloud over `draws` if they fall far short."""
    shapes, log_masses = [mode.shape for mode in modes], [mode.log_mass for mode in modes]
    if not modes or log_total > np.logaddexp.reduce(log_masses) + 2 + sampler.density.size / 4:
        shapes.append(cloud(draws.state, sampler.basis))
        log_masses.append(log_total if modes else 0.0)
    return mixture_of(shapes, np.exp(np.subtract(log_masses, max(log_masses))))


def stranded(leg: Leg, witnesses: Particles) -> np.ndarray:
    """Which independent draws from a leg's target lie where its own chains never go."""
    reference = leg.path.reference
    assert reference is not None
    log_reference = reference.log_density(reference.squared_distances(witnesses.state))
    log_weights = witnesses.terms @ leg.path.end - log_reference
    own = leg.tally.integrand[-1, -256:]
    # A few chains that strayed into a missed mode must not make it look covered.
    middle, high = np.quantile(own, [0.5, 0.95])
    return log_weights > min(own.max() + 2, high + 3 * (high - middle) + 3)


def improved_reference(
    sampler: Sampler, leg: Leg, missed: Particles | None, atlas: Atlas | None, *, grow: bool = False
) -> Mixture:
    """The leg's reference refitted to its draws, with new components for those it `missed`."""
    reference, draws = leg.path.reference, leg.tally.draws
    assert reference is not None
    if missed is not None and len(missed.terms):
        missed = missed.take(sampler.rng.permutation(len(missed.terms))[: len(draws.terms)])
        modes = explore(sampler, atlas, missed.state[: sampler.plan.width]) if atlas else []
        added = [mode.shape for mode in modes] or [cloud(missed.state, sampler.basis)]
        masses = np.append(reference.weights, np.full(len(added), reference.weights.mean()))
        reference = mixture_of(reference.components + added, masses)
        draws = concatenate([draws, missed])
    end = leg.path.end
    scores = np.nan_to_num(end @ draws.gradients, posinf=0, neginf=0)
    reference = refit(reference, draws.state.astype(float), draws.terms @ end, scores, grow=grow)
    if atlas and leg.path.likelihood:
        return _with_lost_modes(reference, atlas.significant(), leg.estimate().value)
    return reference


def _with_lost_modes(reference: Mixture, modes: list[Mode], log_total: float) -> Mixture:
    """Restores modes that a fit dropped because its draws happened to lie elsewhere."""
    modes = [mode for mode in modes if mode.log_mass > log_total - 6]
    if not modes:
        return reference
    peaks = np.array([mode.shape.mean for mode in modes])
    deficits = [mode.height for mode in modes] - reference.log_density(
        reference.squared_distances(peaks)
    )
    lost = [
        mode
        for mode, deficit in zip(modes, deficits)
        if deficit - log_total > 4 + reference.size / 4
    ]
    if not lost:
        return reference
    masses = np.append(
        reference.weights, [np.exp(min(mode.log_mass - log_total, 0)) for mode in lost]
    )
    return mixture_of(reference.components + [mode.shape for mode in lost], masses)


def _trial(sampler: Sampler, path: Path, ladder: int | np.ndarray | None) -> Leg | None:
    assert path.reference is not None
    exact = sampler.draw_base(path, FIRST_DRAWS)
    if not np.isfinite(path.integrand(exact.terms)).any():
        return None
    leg, _ = start_leg(sampler, path, exact, ladder)
    leg.add_base(sampler, 2 * FIRST_DRAWS * min(len(path.reference.weights), 4))
    leg.extend(sampler, int(np.clip(FIRST_DRAWS // leg.ladders, 8, 64)))
    return leg


def _barrier(leg: Leg) -> float:
    """The expected number of failed swaps on the way along a leg."""
    rate = np.maximum(leg.swap_rate, 1e-3)
    return float(((1 - rate) / rate).sum())


def build_reference_leg(
    sampler: Sampler,
    path: Path,
    witnesses: Particles | None,
    atlas: Atlas | None,
    tolerance: float,
    ladder: int | np.ndarray | None = None,
) -> Leg | None:
    """The best leg found from `path`'s reference, or None if that misses the target altogether.

    `witnesses` are draws from the target that owe nothing to the reference.
    """
    best: Leg | None = None
    best_score = (True, np.inf)
    grow, stalls = False, 0
    for attempt in range(MAX_FITS):
        leg = _trial(sampler, path, None)
        if leg is None:
            break
        missed = witnesses.take(stranded(leg, witnesses)) if witnesses else None
        misses = missed is not None and len(missed.terms) > 0
        score = misses, _barrier(leg)
        gained = best_score[0] or score[1] < 0.8 * best_score[1]
        stalls = 0 if gained else stalls + 1
        if score < best_score or best_score[0]:
            best, best_score = leg, score
        # In few dimensions a poor fit hides tails, and more components are a cheap cure.
        splittable = sampler.density.size <= MAX_SPLIT_SIZE
        if not misses:
            nearly_done = leg.estimate().std_error < 1.7 * tolerance
            if score[1] < 0.3 or (
                nearly_done and (score[1] < 1.5 or sampler.density.size > FIRST_DRAWS // 4)
            ):
                break
            if stalls >= (3 if splittable and score[1] > 1.5 else 1) and (grow or not splittable):
                break
        grow = attempt > 0 and not misses and splittable
        if grow:
            leg.extend(sampler, leg.sweeps)
        path = Path(improved_reference(sampler, leg, missed, atlas, grow=grow), path.likelihood)
    if best and ladder is not None:
        return _trial(sampler, best.path, ladder)
    if best and attempt > 1:  # the best of several is the one that happened to miss the tails
        sweeps, best = best.sweeps, restarted(sampler, best)
        best.base = np.zeros(0)
        best.add_base(sampler, 8 * FIRST_DRAWS)
        best.extend(sampler, 2 * sweeps)
    return best
