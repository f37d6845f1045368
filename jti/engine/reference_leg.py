"""Building a leg from a fitted reference: sample, refit, and repeat while that pays."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from jti.checks.agreement import coverage, fits_hopelessly, is_surely_higher
from jti.checks.thresholds import MAX_PLAIN_BARRIER, NEGLIGIBLE
from jti.engine.posterior_frame import Frame, find_frame, fit_frame, separate_clusters
from jti.engine.straightening import straightened
from jti.modes.atlas import Atlas, Mode
from jti.modes.coordinate_annealing import roam
from jti.modes.exploring import explore
from jti.references.fitting import aligned_with_scores, balanced_gaussian, cloud, mixture_of, refit
from jti.references.gaussian import Gaussian
from jti.references.labels import labelling_at
from jti.references.mixture import Mixture
from jti.runtime.memory import LARGE_SIZE, USUAL_WIDTH
from jti.runtime.particles import Particles
from jti.runtime.population import Population
from jti.support.trees import concatenate
from jti.tempering.ladder import effective_share
from jti.tempering.laying import lengthened, start_leg
from jti.tempering.leg import MAX_WATCHED, Leg, restarted
from jti.tempering.path import Path
from jti.tempering.sampler import Sampler
from jti.tempering.walk import STEP_SHARE, retrace

FIRST_DRAWS = 1024
MAX_FITS = 12
MAX_SPLIT_SIZE = 40  # in more dimensions, halving a component gains too little
MAX_RIDGE_PIECES = 4
PROMISING_RUNGS = 4
BEND_RUNGS_PER_SIZE = 0.5  # a bend takes longer to learn in more dimensions, so it must save more
GOOD_BARRIER, FAIR_BARRIER = 0.3, 1.5
BROAD_ODDS = 0.4  # of each broad component, against all the listed peaks
# Only a draw that falls on an unlisted peak can show it, so the draws' own scatter is too small.
# With 16 draws a cell, estimates were 0.004 to 0.023 low, which this makes an error of 0.015.
UNSEEN_VARIANCE_PER_CELL = 0.0036
ROAMING_STEPS = 256  # between windows; some dozens redraw each rugged coordinate
LOST_MODE_NATS = 6.0  # a lighter mode than this is left to the heavy tails


@dataclass(frozen=True)
class ReferenceBuilder:
    """`witnesses` are posterior draws that owe nothing to a reference."""

    sampler: Sampler
    atlas: Atlas
    witnesses: Particles | None
    given_states: np.ndarray | None
    tolerance: float
    ladder: int | np.ndarray | None

    def for_posterior(self, prior_draws: Particles, prior_leg: Leg | None) -> Leg | None:
        """The best leg found, or None if no reference meets the posterior at all."""
        modes, at_modes, plain = self.atlas.listed(), None, Path(self.atlas.basis)
        if self.atlas.symmetry:
            labelling = labelling_at(self.atlas.heaviest.shape, self.atlas.symmetry)
            plain = replace(plain, labelling=labelling)
        if prior_leg and self.sampler.density.normalized:  # a neck can hold many points on ridges
            floor = prior_leg.estimate().value - NEGLIGIBLE
            modes = [mode for mode in modes if not mode.curved or mode.log_mass > floor]
        # In many dimensions a dense Laplace fit knows more of the correlations than draws can show.
        large = self.sampler.density.size > LARGE_SIZE
        ridges = [mode.log_mass for mode in modes if mode.curved]
        if modes and max(ridges, default=-math.inf) < self.atlas.sure_log_mass - LOST_MODE_NATS:
            copies = _copies(plain, modes)
            broad = self._broad(copies, prior_draws) if self.atlas.is_forest else []
            path = replace(plain, reference=_mixture_at(copies, broad))
            exact = self.sampler.draw_base(path, FIRST_DRAWS)
            log_weights = path.integrand(exact.terms)
            far = large and self.witnesses and fits_hopelessly(self.atlas.heaviest, self.witnesses)
            if _is_promising(log_weights) or (large and self.atlas.dense and not far):
                at_modes = self._best_from(path, exact)
            elif large:
                at_modes = self._best_from(self._at_witnesses(path))
        # Without a warp, a frame would offer nothing that refitting has not tried.
        enough = MAX_PLAIN_BARRIER if self.sampler.plan.uses_gradients and not large else math.inf
        if at_modes and not ridges and self._score(at_modes) <= (False, enough):
            return self._finished(at_modes)
        stir = None if self.atlas.jump_odds is None else self._roamed
        frame = find_frame(self.sampler, self._starts(modes, prior_draws, prior_leg), plain, stir)
        legs = [at_modes, self._from_frame(frame, modes)]
        return self._finished(min(filter(None, legs), key=self._score, default=None))

    def for_prior(self, prior_draws: Particles) -> Leg | None:
        """A leg to the prior, which measures its mass."""
        path = Path(self.atlas.basis, likelihood=False)
        draws = self.sampler.evaluate(prior_draws.state, path)
        path, draws = fit_frame(self.sampler, path, draws, np.arange(draws.length))
        shape = self.sampler.basis(path)
        return self._finished(self._best_from(_fitted(Frame(path, draws.usable()), [shape])[1]))

    def covering(self, leg: Leg, missed: Particles) -> Leg | None:
        """A leg whose reference is refitted, and also covers the `missed` draws."""
        path = self._improved(leg, missed)
        return self._finished(self._best_from(path, top=leg.tally.draws.state[-leg.watched :]))

    def _from_frame(self, frame: Frame, modes: list[Mode]) -> Leg | None:
        """With a bend, if the frame's own reference would need a long ladder and a bend helps."""
        path = self._by_mass(frame, modes)
        exact = self.sampler.draw_base(path, FIRST_DRAWS)
        affordable = max(PROMISING_RUNGS, BEND_RUNGS_PER_SIZE * self.sampler.density.size)
        short = _is_promising(path.integrand(exact.terms), affordable)
        bent = None
        if not short and (flat := straightened(self.sampler, frame)):
            flattened = self._by_mass(flat, modes)
            bent = self._best_from(flattened, top=flat.chains_on(flattened))
            if bent and not self._score(bent)[0]:
                return bent
        unbent = self._best_from(path, exact, frame.chains_on(path))
        # A bend may miss a straggler, but a leg that is far lower has missed much more.
        return bent if bent and (unbent is None or is_surely_higher(bent, unbent)) else unbent

    def _at_witnesses(self, path: Path) -> Path:
        """A lone component fitted to them. In many dimensions, a mode can be far from the mass."""
        assert path.reference is not None
        if self.witnesses is None or len(path.reference.components) > 1:
            return path
        plain = replace(path, reference=None)
        draws = self.sampler.evaluate(self.witnesses.state, plain).usable()
        frame = fit_frame(self.sampler, plain, draws, np.arange(draws.length))
        return _fitted(Frame(frame.path, frame.draws.usable()), [self.sampler.basis(frame.path)])[1]

    def _broad(self, modes: list[Mode], prior_draws: Particles) -> list[Gaussian]:
        """For a forest's unlisted peaks, which are like the listed ones, and for its floor."""
        noise = self.sampler.rng.standard_normal((len(modes), 8, len(self.atlas.scale)))
        peaks = [mode.shape.mean + mode.shape.scales * own for mode, own in zip(modes, noise)]
        axes = Gaussian(0 * self.atlas.scale, np.diag(self.atlas.scale))
        return [cloud(points, axes) for points in (np.vstack(peaks), prior_draws.usable().state)]

    def _starts(
        self, modes: list[Mode], prior_draws: Particles, prior_leg: Leg | None
    ) -> np.ndarray:
        """For a frame's chains: at modes and draws, and wherever chains from the prior end."""
        sampler, count = self.sampler, min(self.sampler.population, MAX_WATCHED)
        usable = prior_draws.usable()
        fresh = usable.take(sampler.rng.integers(usable.length, size=count))
        peaks = sorted(modes, key=lambda mode: -mode.log_mass)[: count // 4]
        starts = [mode.shape.mean[None] for mode in peaks] * max(
            count // 8 // max(len(peaks), 1), 1
        )
        if self.given_states is not None:
            starts.append(self.given_states[: count // 4])
        if prior_leg and self.witnesses:
            starts.append(sampler.rng.choice(self.witnesses.state, count // 4))
            chains, rungs = Population.from_host(sampler.devices, fresh), prior_leg.rungs(sampler)
            fresh = retrace(sampler, prior_leg.path, rungs, chains).on_host(gradients=False)
        return np.concatenate([*starts, fresh.state])[:count]

    def _roamed(self, states: np.ndarray) -> np.ndarray:
        assert self.atlas.jump_odds is not None
        return roam(self.sampler, self.atlas.scale, self.atlas.jump_odds, states, ROAMING_STEPS)

    def _by_mass(self, frame: Frame, modes: list[Mode]) -> Path:
        """The best fit of one component, one for each cluster of chains, or one for each mode."""
        basis, draws, scores = self.sampler.basis(frame.path), frame.draws, frame.scores
        fits, dense = [_fitted(frame, [basis])], basis.factor.ndim == 2
        if len(clusters := separate_clusters(frame)) > 1:
            parts = [
                balanced_gaussian(draws.state[rows].astype(float), scores[rows], dense=dense)
                for rows in clusters
            ]
            fits.append(_fitted(frame, parts))
        plain = Path(self.atlas.basis, labelling=frame.path.labelling)
        if len(peaks := [mode.shape for mode in _copies(plain, modes) if not mode.curved]) > 1:
            draws = self.sampler.evaluate(frame.path.to_model(draws).state, plain).usable()
            fits.append(
                _fitted(Frame(plain, draws), [*peaks, cloud(draws.state, self.atlas.basis)])
            )
        log_total, path = min(fits, key=lambda fit: fit[0])
        return _with_lost_modes(path, modes, log_total)

    def _improved(self, leg: Leg, missed: Particles | None, *, grow: bool = False) -> Path:
        """The leg's reference refitted to its draws, with new components for those it `missed`."""
        sampler, path = self.sampler, leg.path
        assert path.reference is not None
        draws = sampler.evaluate(leg.tally.draws.state, path)  # for their gradients
        if missed is not None and missed.length:
            missed = missed.take(sampler.rng.permutation(missed.length)[: draws.length])
            starts = missed.state[: USUAL_WIDTH * (self.atlas.pieces < self.atlas.capacity)]
            modes = _copies(path, explore(sampler, self.atlas, starts))
            missed = sampler.evaluate(path.from_model(missed).state, path).usable()
            added = [_seen_from(path, mode).shape for mode in modes if not mode.curved]
            if not added and missed.length:
                added = [cloud(missed.state, sampler.basis(path))]
            old = path.reference
            masses = np.append(old.weights, np.full(len(added), old.weights.mean()))
            path = replace(path, reference=mixture_of(old.components + added, masses))
            draws = concatenate([draws, missed])
        path = _refitted(Frame(path, draws), grow=grow, passes=1)
        modes = self.atlas.listed() if path.likelihood else []
        return _with_lost_modes(path, modes, leg.estimate().value)

    def _trial(
        self,
        path: Path,
        exact: Population | None,
        top: np.ndarray | None,
        ladder: int | np.ndarray | None = None,
    ) -> Leg | None:
        assert path.reference is not None
        exact = exact or self.sampler.draw_base(path, FIRST_DRAWS)
        if not np.isfinite(path.integrand(exact.terms)).any():
            return None
        if ladder is None and path.likelihood and self.atlas.is_forest and path.warp is None:
            ladder = 2  # beyond a rung in between, exact draws could not stand in for the chains
        leg, _ = start_leg(self.sampler, path, exact, ladder, top)
        leg.add_base(self.sampler, 2 * FIRST_DRAWS * min(len(path.reference.weights), 4))
        leg.extend(self.sampler, int(np.clip(FIRST_DRAWS // leg.watched, 8, 64)))
        return leg

    def _missed(self, leg: Leg) -> Particles | None:
        return self.witnesses and self.witnesses.take(
            coverage(leg, self.witnesses, self.atlas.log_prior_mass).stranded
        )

    def _score(self, leg: Leg) -> tuple[bool, float]:
        missed = self._missed(leg)
        return missed is not None and missed.length > 0, leg.barrier

    def _best_from(
        self, path: Path, exact: Population | None = None, top: np.ndarray | None = None
    ) -> Leg | None:
        """The best of a series of refits. Each one's top rung starts at any states in `top`.

        Chains that start from a reference take thousands of sweeps to find the mass that it is
        too thin for. Until then they all agree, on too low a value.
        """
        best: Leg | None = None
        best_score, size = (True, math.inf), self.sampler.density.size
        grow, stalls = False, 0
        for attempt in range(MAX_FITS):
            leg = self._trial(path, None if attempt else exact, top)
            if leg is None:
                break
            misses, barrier = score = self._score(leg)
            stalls = 0 if best_score[0] or barrier < 0.8 * best_score[1] else stalls + 1
            if score < best_score or best_score[0]:
                best, best_score = leg, score
            # In few dimensions a poor fit hides tails, and more components are a cheap cure.
            splittable = size <= MAX_SPLIT_SIZE and not self._would_leave_gaps(leg)
            if not misses:
                nearly_done = leg.estimate().std_error < 1.7 * self.tolerance
                if barrier < GOOD_BARRIER or (
                    nearly_done and (barrier < FAIR_BARRIER or size > LARGE_SIZE)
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

    def _would_leave_gaps(self, leg: Leg) -> bool:
        """Thin pieces of a ridge, or of a crowd of modes, have gaps that chains seldom count."""
        assert leg.path.reference is not None
        atlas = self.atlas
        spread = atlas.pieces >= atlas.capacity or any(mode.curved for mode in atlas.significant())
        return spread and 2 * len(leg.path.reference.weights) > MAX_RIDGE_PIECES

    def _finished(self, leg: Leg | None) -> Leg | None:
        if leg and self.ladder is not None:
            leg = self._trial(leg.path, None, leg.tally.draws.state, self.ladder)
        if leg and leg.barrier > FAIR_BARRIER and not self.atlas.cells:  # peaks need jumps instead
            leg = lengthened(self.sampler, leg)
        if leg and leg.path.likelihood and self.atlas.is_forest:
            leg = replace(leg, unseen_variance=UNSEEN_VARIANCE_PER_CELL * self.atlas.cells)
        return leg


def _is_promising(log_weights: np.ndarray, rungs: float = PROMISING_RUNGS) -> bool:
    """Whether a few rungs would span the gap, so that refitting is cheaper than a new frame."""
    met = np.isfinite(log_weights).any()
    return bool(met and effective_share(log_weights / rungs) > STEP_SHARE)


def _copies(path: Path, modes: list[Mode]) -> list[Mode]:
    return [copy for mode in modes for copy in mode.copies(path.labelling)]


def _mixture_at(modes: list[Mode], broad: list[Gaussian]) -> Mixture:
    masses = np.append(softmax([mode.log_mass for mode in modes]), [BROAD_ODDS] * len(broad))
    return mixture_of([mode.shape for mode in modes] + broad, masses)


def _fitted(frame: Frame, components: list[Gaussian]) -> tuple[float, Path]:
    """The mean log weight, which is log Z plus the misfit, of a reference begun at `components`."""
    start = replace(frame.path, reference=mixture_of(components, np.ones(len(components))))
    path = _refitted(Frame(start, frame.draws))
    return float(np.mean(path.log_weights(frame.draws))), path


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
    moves, dense = shape.factor.T, shape.factor.ndim == 2
    if not dense:  # a few dozen probes give each coordinate's scale to a tenth
        moves = shape.factor * np.random.default_rng(0).choice([-1, 1], (64, len(shape.mean)))
    points, log_jacobian = path.warp.inverse(np.vstack([shape.mean, shape.mean + step * moves]))
    factor = (points[1:] - points[0]).T / step
    factor = factor if dense else np.sqrt((factor**2).mean(1))
    return Mode(Gaussian(points[0], factor), mode.height + float(log_jacobian[0]))


def _with_lost_modes(path: Path, modes: list[Mode], log_total: float) -> Path:
    """Restores modes that a fit dropped because its draws happened to lie elsewhere."""
    reference = path.reference
    assert reference is not None
    modes = [
        _seen_from(path, mode)
        for mode in _copies(path, modes)
        if not mode.curved and mode.log_mass > log_total - LOST_MODE_NATS
    ]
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
