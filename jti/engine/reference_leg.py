"""Building a leg from a fitted reference: sample, refit, and repeat while that pays."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from jti.checks.agreement import stranded
from jti.checks.thresholds import MAX_PLAIN_BARRIER
from jti.engine.posterior_frame import Frame, find_frame, fit_frame
from jti.modes.atlas import Atlas, Mode
from jti.modes.search import explore
from jti.references.fitting import aligned_with_scores, cloud, mixture_of, refit
from jti.references.gaussian import Gaussian
from jti.references.mixture import Mixture
from jti.runtime.particles import Particles
from jti.support.trees import concatenate
from jti.tempering.ladder import effective_share
from jti.tempering.leg import Leg, restarted, start_leg
from jti.tempering.path import Path
from jti.tempering.sampler import Sampler
from jti.tempering.walk import DIRECT_SHARE, resample

FIRST_DRAWS = 1024
MAX_FITS = 12
MAX_SPLIT_SIZE = 40  # in more dimensions, halving a component gains too little
GOOD_BARRIER, FAIR_BARRIER = 0.3, 1.5
LOST_MODE_NATS = 6.0  # a lighter mode than this is left to the heavy tails


@dataclass(frozen=True)
class ReferenceBuilder:
    """`witnesses` are posterior draws that owe nothing to a reference."""

    sampler: Sampler
    atlas: Atlas
    witnesses: Particles | None
    tolerance: float
    ladder: int | np.ndarray | None

    def for_posterior(self, prior_draws: Particles) -> Leg | None:
        """The best leg found, or None if no reference meets the posterior at all."""
        sampler, modes = self.sampler, self.atlas.significant()
        starts = (self.witnesses or prior_draws.usable()).state
        at_modes = None
        if modes:
            path = Path(self.atlas.basis, _mixture_at(modes))
            exact = sampler.draw_base(path, FIRST_DRAWS)
            log_weights = path.integrand(exact.terms)
            if np.isfinite(log_weights).any():
                if effective_share(log_weights) > DIRECT_SHARE:
                    at_modes = self._best_from(path, exact)
                if not self.witnesses:
                    starts = exact.state[resample(sampler.rng, log_weights / 4, sampler.population)]
        if at_modes and not self._score(at_modes) > (False, MAX_PLAIN_BARRIER):
            return self._finished(at_modes)
        frame = find_frame(sampler, starts, self.atlas.basis)
        legs = filter(None, [at_modes, self._best_from(self._by_mass(frame, modes))])
        return self._finished(min(legs, key=self._score, default=None))

    def for_prior(self, prior_draws: Particles) -> Leg | None:
        """A leg to the prior, which measures its mass."""
        path = Path(self.atlas.basis, likelihood=False)
        frame = fit_frame(self.sampler, path, self.sampler.evaluate(prior_draws.state, path))
        return self._finished(
            self._best_from(self._by_mass(Frame(frame.path, frame.draws.usable()), []))
        )

    def covering(self, leg: Leg, missed: Particles) -> Leg | None:
        """A leg whose reference is refitted, and also covers the `missed` draws."""
        return self._finished(self._best_from(self._improved(leg, missed)))

    def _by_mass(self, frame: Frame, modes: list[Mode]) -> Path:
        """One component in the frame's coordinates or, if that fits worse, one for each mode."""
        basis = self.sampler.basis(frame.path)
        path = _refitted(
            Frame(replace(frame.path, reference=mixture_of([basis], np.ones(1))), frame.draws)
        )
        log_total = float(np.mean(path.log_weights(frame.draws)))
        if len(modes) > 1:
            plain = Path(self.atlas.basis)
            draws = self.sampler.evaluate(frame.path.to_model(frame.draws).state, plain).usable()
            peaks = _mixture_at(modes)
            parts = [*peaks.components, cloud(draws.state, self.atlas.basis)]
            start = replace(plain, reference=mixture_of(parts, np.append(peaks.weights, 0.5)))
            other = _refitted(Frame(start, draws))
            # The mean log weight is log Z plus a divergence, so the lower is the better fit.
            if (other_total := float(np.mean(other.log_weights(draws)))) < log_total:
                path, log_total = other, other_total
        return _with_lost_modes(path, modes, log_total)

    def _improved(self, leg: Leg, missed: Particles | None, *, grow: bool = False) -> Path:
        """The leg's reference refitted to its draws, with new components for those it `missed`."""
        sampler, path, draws = self.sampler, leg.path, leg.tally.draws
        assert path.reference is not None
        if missed is not None and missed.length:
            missed = missed.take(sampler.rng.permutation(missed.length)[: draws.length])
            modes = explore(sampler, self.atlas, missed.state[: sampler.plan.width])
            missed = sampler.evaluate(path.from_model(missed).state, path).usable()
            added = [_seen_from(path, mode).shape for mode in modes]
            if not added and missed.length:
                added = [cloud(missed.state, sampler.basis(path))]
            old = path.reference
            masses = np.append(old.weights, np.full(len(added), old.weights.mean()))
            path = replace(path, reference=mixture_of(old.components + added, masses))
            draws = concatenate([draws, missed])
        path = _refitted(Frame(path, draws), grow=grow, passes=1)
        modes = self.atlas.significant() if path.likelihood else []
        return _with_lost_modes(path, modes, leg.estimate().value)

    def _trial(
        self, path: Path, exact: Particles | None = None, ladder: int | np.ndarray | None = None
    ) -> Leg | None:
        assert path.reference is not None
        exact = exact or self.sampler.draw_base(path, FIRST_DRAWS)
        if not np.isfinite(path.integrand(exact.terms)).any():
            return None
        leg, _ = start_leg(self.sampler, path, exact, ladder)
        leg.add_base(self.sampler, 2 * FIRST_DRAWS * min(len(path.reference.weights), 4))
        leg.extend(self.sampler, int(np.clip(FIRST_DRAWS // leg.ladders, 8, 64)))
        return leg

    def _missed(self, leg: Leg) -> Particles | None:
        return self.witnesses and self.witnesses.take(stranded(leg, self.witnesses))

    def _score(self, leg: Leg) -> tuple[bool, float]:
        missed = self._missed(leg)
        return missed is not None and missed.length > 0, leg.barrier

    def _best_from(self, path: Path, exact: Particles | None = None) -> Leg | None:
        best: Leg | None = None
        best_score, size = (True, math.inf), self.sampler.density.size
        grow, stalls = False, 0
        for attempt in range(MAX_FITS):
            leg = self._trial(path, None if attempt else exact)
            if leg is None:
                break
            misses, barrier = score = self._score(leg)
            stalls = 0 if best_score[0] or barrier < 0.8 * best_score[1] else stalls + 1
            if score < best_score or best_score[0]:
                best, best_score = leg, score
            # In few dimensions a poor fit hides tails, and more components are a cheap cure.
            splittable = size <= MAX_SPLIT_SIZE
            if not misses:
                nearly_done = leg.estimate().std_error < 1.7 * self.tolerance
                if barrier < GOOD_BARRIER or (
                    nearly_done and (barrier < FAIR_BARRIER or size > FIRST_DRAWS // 4)
                ):
                    break
                patience = 3 if splittable and barrier > FAIR_BARRIER else 1
                if stalls >= patience and (grow or not splittable):
                    break
            grow = attempt > 0 and not misses and splittable
            if grow:
                leg.extend(self.sampler, leg.sweeps)
            path = self._improved(leg, self._missed(leg), grow=grow)
        if best and attempt > 1:  # the best of several is the one that happened to miss the tails
            sweeps, best = best.sweeps, restarted(self.sampler, best)
            best.base = np.zeros(0)
            best.add_base(self.sampler, 8 * FIRST_DRAWS)
            best.extend(self.sampler, 2 * sweeps)
        return best

    def _finished(self, leg: Leg | None) -> Leg | None:
        return self._trial(leg.path, None, self.ladder) if leg and self.ladder is not None else leg


def _mixture_at(modes: list[Mode]) -> Mixture:
    log_masses = np.array([mode.log_mass for mode in modes])
    return mixture_of([mode.shape for mode in modes], np.exp(log_masses - log_masses.max()))


def _refitted(frame: Frame, *, grow: bool = False, passes: int = 2) -> Path:
    """The frame's reference fitted to its draws. A lone component also becomes the basis."""
    path, draws, scores = frame.path, frame.draws, frame.scores
    reference = path.reference
    assert reference is not None
    for _ in range(passes):
        reference = refit(
            reference, draws.state.astype(float), draws.log_posterior, scores, grow=grow
        )
    if len(reference.components) == 1:
        path = replace(path, basis=aligned_with_scores(reference.components[0], scores))
    return replace(path, reference=reference)


def _seen_from(path: Path, mode: Mode) -> Mode:
    """A mode in the path's coordinates, to first order."""
    if path.warp is None:
        return mode
    shape, step = mode.shape, 1e-3
    factor = shape.factor if shape.factor.ndim == 2 else np.diag(shape.factor)
    points, log_jacobian = path.warp.inverse(np.vstack([shape.mean, shape.mean + step * factor.T]))
    factor = (points[1:] - points[0]).T / step
    factor = factor if shape.factor.ndim == 2 else np.linalg.norm(factor, axis=1)
    return Mode(Gaussian(points[0], factor), mode.height + float(log_jacobian[0]))


def _with_lost_modes(path: Path, modes: list[Mode], log_total: float) -> Path:
    """Restores modes that a fit dropped because its draws happened to lie elsewhere."""
    reference = path.reference
    assert reference is not None
    modes = [_seen_from(path, mode) for mode in modes if mode.log_mass > log_total - LOST_MODE_NATS]
    lost = []
    for mode in filter(lambda mode: np.isfinite(mode.log_mass), modes):
        offered = reference.log_density(reference.squared_distances(mode.shape.mean[None]))[0]
        if mode.height - offered - log_total > 4 + reference.size / 4:
            lost.append(mode)
    if not lost:
        return path
    masses = [math.exp(min(mode.log_mass - log_total, 0)) for mode in lost]
    parts = reference.components + [mode.shape for mode in lost]
    return replace(path, reference=mixture_of(parts, np.append(reference.weights, masses)))
