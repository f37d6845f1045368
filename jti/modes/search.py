"""The search for modes, which feeds the reference and sets the kernels' shared basis."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from jti.references.gaussian import Gaussian, robust_scale, times
from jti.references.mixture import capacity
from jti.runtime.memory import CPU_WIDTH, work_per_draw
from jti.runtime.particles import Particles, Plan
from jti.tempering.sampler import Sampler

NEGLIGIBLE = 12.0  # nats below the total mass
MAX_DENSE = 2048
SIFTING_WORK = 3e7  # numbers computed, so a cheap likelihood gets a wider search
MAX_SEARCHES = 12
BARREN_SEARCHES = 3
_POSTERIOR, _LIKELIHOOD = np.array([1.0, 1.0, 0.0]), np.array([0.0, 1.0, 0.0])
_PROBE = 0.1  # finite differences span this many standard deviations
_STRIDES = np.append(0, 2.0 ** np.arange(2, -13, -1))[:, None]


@dataclass(frozen=True, eq=False)
class Mode:
    shape: Gaussian
    height: float

    @property
    def log_mass(self) -> float:
        """The Laplace approximation."""
        return (
            self.height + self.shape.log_volume + len(self.shape.mean) / 2 * math.log(2 * math.pi)
        )

    def covers(self, points: np.ndarray, heights: np.ndarray) -> np.ndarray:
        """Whether points lie within this mode, and are not a spike on it."""
        inside = self.shape.squared_distance(points) < len(self.shape.mean) + 8
        return inside & (heights < self.height + 0.5)


@dataclass
class Atlas:
    """The modes found so far."""

    scale: np.ndarray  # of the prior
    modes: list[Mode] = field(default_factory=list)
    starts: int = 0

    @property
    def log_mass(self) -> float:
        return float(np.logaddexp.reduce([-np.inf, *(mode.log_mass for mode in self.modes)]))

    def significant(self) -> list[Mode]:
        floor = self.log_mass - NEGLIGIBLE
        return [mode for mode in self.modes if mode.log_mass > floor]


def begin_search(sampler: Sampler, prior_draws: Particles, effort: float) -> Atlas:
    """Climbs from a few prior draws, and takes the basis from the heaviest mode."""
    usable = prior_draws.state[np.isfinite(prior_draws.terms[:, 0])]
    scale = robust_scale(usable[:512].astype(float))[1]
    atlas = Atlas(np.where(scale > 0, scale, 1.0))
    explore(sampler, atlas, usable[: climbs(sampler, effort)], likelihood_first=True)
    if atlas.modes:
        sampler.basis = _shared_basis(sampler, max(atlas.modes, key=lambda mode: mode.log_mass))
    return atlas


def widen_search(sampler: Sampler, atlas: Atlas, tempered: np.ndarray, effort: float) -> None:
    """Climbs from the prior draws that known modes explain worst, until that finds nothing new.

    Judging a draw takes one evaluation and climbing takes dozens, so this reaches far smaller
    basins than random starts would. A second mode is a sign of more, and earns more rounds.
    """
    blind, barren = sampler.rng.permutation(tempered), 0
    for attempt in range(MAX_SEARCHES):
        known = len(atlas.significant())
        if not 0 < known < _capacity(sampler):
            return
        each = max(climbs(sampler, effort) // 2, known * min(attempt, 1))
        sifted = _sifted(
            sampler,
            atlas,
            sifting_draws(sampler.plan, effort, multimodal=attempt > 0),
            pulled=attempt > 0,
        )
        # Half the starts are blind, since a heavy tail is surprising everywhere.
        explore(sampler, atlas, np.concatenate([sifted[:each], blind[:each]]))
        barren = barren + 1 if len(atlas.significant()) <= known else 0
        if barren >= (1 if len(atlas.modes) == 1 else BARREN_SEARCHES):
            return
        blind = sampler.draw_prior_states(max(each, 2 * known))


def sifting_draws(plan: Plan, effort: float = 1.0, *, multimodal: bool = False) -> float:
    affordable = SIFTING_WORK * (12 if multimodal else 1) / work_per_draw(plan.density)
    most = 2**19 if multimodal else 2**17
    return effort * plan.width / CPU_WIDTH * float(np.clip(affordable, 2**11, most))


def climbs(sampler: Sampler, effort: float) -> int:
    return 2 * math.ceil(effort * sampler.plan.width / 4)


def _sifted(sampler: Sampler, atlas: Atlas, draws: float, *, pulled: bool) -> np.ndarray:
    """Surprising draws, most surprising first.

    With `pulled`, half are moved towards a known mode, whose neighbours have small basins.
    """
    modes = sorted(atlas.modes, key=lambda mode: -mode.log_mass)[: _capacity(sampler)]
    lanes = sampler.sifting_lanes * sampler.devices.groups
    anchors = sampler.rng.choice([mode.shape.mean for mode in modes], lanes)
    pulls = np.minimum(sampler.rng.uniform(0.2, 1.8, lanes), 1) if pulled else np.ones(lanes)
    shapes, heights = [mode.shape for mode in modes], [mode.height for mode in modes]
    states, surprise = sampler.sift(shapes, heights, anchors, pulls, math.ceil(draws / lanes))
    return states[np.argsort(-surprise)]


def explore(
    sampler: Sampler, atlas: Atlas, starts: np.ndarray, *, likelihood_first: bool = False
) -> list[Mode]:
    """Climbs from `starts`; adds the modes that are new to the atlas, and returns them."""
    if not sampler.plan.uses_gradients or len(starts) == 0:
        return []
    atlas.starts += len(starts)
    weights = np.tile(_POSTERIOR, (len(starts), 1))
    if likelihood_first:  # the prior can steer every climb past a spike in the likelihood
        mixed = np.where(np.arange(len(starts))[:, None] % 2, _LIKELIHOOD, weights)
        starts = sampler.climb(starts, mixed, atlas.scale)
    ends = sampler.evaluate(sampler.climb(starts, weights, atlas.scale))
    heights = ends.terms @ _POSTERIOR
    pending = np.isfinite(heights)
    for known in atlas.modes:
        pending &= ~known.covers(ends.state, heights)
    found: list[Mode] = []
    repeats = 0
    for index in np.argsort(-heights):
        # A mode's mass is at most its likelihood.
        if not pending[index] or ends.terms[index, 1] < atlas.log_mass - NEGLIGIBLE:
            continue
        if repeats >= 4 or len(atlas.modes) >= 2 * _capacity(sampler):
            break
        mode = _laplace(
            sampler, ends.state[index].astype(float), atlas.scale, first=not atlas.modes
        )
        if mode is None or any(
            old.covers(mode.shape.mean, np.array(mode.height)) for old in atlas.modes
        ):
            repeats += 1
            continue
        atlas.modes.append(mode)
        found.append(mode)
        pending &= ~mode.covers(ends.state, heights)
    return found


def _capacity(sampler: Sampler) -> int:
    return capacity(sampler.density.size, sampler.basis.factor.ndim == 2)


def _differences(sampler: Sampler, shape: Gaussian, probes: np.ndarray) -> np.ndarray:
    """How each term's gradient changes along each probe, in whitened coordinates."""
    moves = _PROBE * times(shape.factor, probes)
    ends = sampler.evaluate(shape.mean + np.concatenate([moves, -moves]))
    forward, backward = np.split(np.nan_to_num(ends.gradients[:, :2], posinf=0, neginf=0), 2)
    return times(shape.factor.T, (backward - forward).swapaxes(0, 1) / (2 * _PROBE))


def _laplace(sampler: Sampler, point: np.ndarray, scale: np.ndarray, *, first: bool) -> Mode | None:
    """Newton's method with curvature from differences of gradients, so nothing new is compiled.

    In many dimensions the curvature is diagonal, unless the `first` mode shows that it is not.
    """
    size, dense = len(point), sampler.basis.factor.ndim == 2
    shape = Gaussian(point, np.diag(scale / 100) if dense else scale / 100)
    height = -math.inf
    for _ in range(12):
        if dense:
            hessian = _differences(sampler, shape, np.eye(size)).sum(0)
            curvature, axes = np.linalg.eigh((hessian + hessian.T) / 2)
            factor = shape.factor @ axes
            in_prior_units = np.abs(factor / scale[:, None]).max(0)
        else:
            probes = sampler.rng.choice([-1.0, 1.0], (32, size))
            products = _differences(sampler, shape, probes).sum(0) * probes
            curvature, factor = np.sqrt((products**2).mean(0)), shape.factor
            in_prior_units = factor / scale
            coupling = (products.var(0) / np.maximum(curvature**2, 1e-300)).sum()
            if first and size <= MAX_DENSE and coupling > 0.5:
                sampler.basis = Gaussian(np.zeros(size), np.eye(size))
                return _laplace(sampler, shape.mean, scale, first=False)
        # A flat direction is no wider than the prior allows.
        curvature = np.maximum(np.abs(curvature), (in_prior_units / 2) ** 2)
        factor = factor / np.sqrt(curvature)
        gradient = _POSTERIOR[:2] @ sampler.evaluate(shape.mean[None]).gradients[0, :2]
        line = sampler.evaluate(shape.mean + _STRIDES * times(factor, times(factor.T, gradient)))
        heights = line.terms @ _POSTERIOR
        best = int(np.argmax(heights))
        if not (np.isfinite(heights[best]) and np.isfinite(factor).all()):
            return None
        shape, height = Gaussian(line.state[best].astype(float), factor), float(heights[best])
        if height - heights[0] < 0.05 and np.abs(np.log(curvature)).max() < 1:
            break
    return Mode(shape, height)


def _shared_basis(sampler: Sampler, mode: Mode) -> Gaussian:
    """Axes along which both the prior and the posterior are uncorrelated at a mode.

    Every Gaussian rung between them then has a diagonal metric, so all chains share one matrix
    product and each rung needs only a vector of scales.
    """
    shape = mode.shape
    if shape.factor.ndim == 1:
        return shape
    hessian = _differences(sampler, shape, np.eye(len(shape.mean)))[0]
    return Gaussian(shape.mean, shape.factor @ np.linalg.eigh(hessian + hessian.T)[1])
