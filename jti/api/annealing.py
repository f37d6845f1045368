"""The mode of a model, by cooling a population of chains past β = 1."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from jti.checks.densities import check_kernel_terms
from jti.engine.options import Options
from jti.engine.survey import PRIOR_DRAWS, compile_ahead, new_sampler, survey
from jti.model.definition import Model
from jti.modes.climb import climb_from
from jti.runtime.blas import single_threaded_blas
from jti.runtime.particles import Particles
from jti.runtime.population import Population
from jti.support.errors import ModelError
from jti.support.progress import Progress
from jti.support.tables import text_table
from jti.support.trees import concatenate
from jti.tempering.difference_moves import move_by_differences
from jti.tempering.ladder import effective_share, next_beta
from jti.tempering.path import Path
from jti.tempering.sampler import Sampler
from jti.tempering.walk import Walker

COLDEST = 1e4
LEAPS = 4
POLISHED = 16  # the chains that climb to their peaks at the end
MIN_CONTINUOUS_CHAINS = 32


@dataclass(frozen=True, eq=False, repr=False)
class Annealed:
    """The best state that annealing found.

    Attributes:
        state: NumPy arrays shaped like the prior, in the user's coordinates.
        log_density: Its log prior plus log likelihood, in those coordinates.
        betas: The schedule.
        trace: The best log density so far, after each β. A last climb may add to it.
    """

    state: Any
    log_density: float
    betas: np.ndarray
    trace: np.ndarray
    evaluations: int
    seconds: float

    def __repr__(self) -> str:
        with np.printoptions(threshold=12, precision=5, linewidth=1000, legacy="1.25"):
            state = str(self.state).replace("\n", "")
        cost = f"{self.evaluations:,} evaluations in {self.seconds:.2f} s"
        rows = [["log density", f"{self.log_density:.6g}"], ["state", state], ["cost", cost]]
        return text_table(rows)


@dataclass(frozen=True, eq=False)
class _Cooling(Path):
    """The prior leg up to β = 1, and then powers of the whole density, without its Jacobian."""

    transformed: bool = True

    @property
    def whole(self) -> np.ndarray:
        return np.array([0.0, 1.0, 1.0] if self.transformed else [1.0, 1.0, 0.0])

    def weights(self, betas: Any) -> np.ndarray:
        return super().weights(min(betas, 1)) + max(betas - 1, 0) * self.whole

    def heights(self, particles: Particles) -> np.ndarray:
        return particles.terms[:, self.whole != 0].sum(1)

    def best(self, *batches: Particles) -> Particles:
        pooled = concatenate(batches)
        return pooled.take([np.argmax(self.heights(pooled))])


def anneal(
    key: jax.Array,
    model: Model,
    *,
    schedule: Any = "geometric",
    steps: int = 300,
    chains: int | None = None,
    kernel: str | None = None,
    precision: str = Options.precision,
    progress: bool | None = None,
) -> Annealed:
    """The state of greatest prior × likelihood, in the coordinates that the model is written in.

    Args:
        key: A JAX random key.
        model: As for `evidence`. It may bring its own kernel.
        schedule: "geometric" cools to β = 10,000, and "logarithmic" as β = log(e + step). Both
            first spend half their steps on the way from the prior to β = 1. Or the values of β.
        steps: How many values of β a named schedule has.
        chains: The size of the population. By default, as many as `evidence` runs.
        kernel: As for `evidence`.
        precision: "float64" or "float32".
        progress: As for `evidence`.

    Raises:
        ModelError: The model is refused as `evidence` would refuse it, or its density is unbounded.
    """
    began, continuous = time.monotonic(), not getattr(model, "kernel", None)
    options = Options(kernel=kernel, precision=precision, max_evaluations=math.inf)
    _require_count("steps", steps, 2)
    if chains is not None:
        _require_count("chains", chains, MIN_CONTINUOUS_CHAINS if continuous else 1)
    _require_schedule(schedule)
    sampler, _ = new_sampler(key, model, options, annealing=True, chains=chains)
    with Progress(progress) as display, single_threaded_blas():
        display.show(lambda: "jti: compiling")
        if continuous:
            compile_ahead(sampler, ranking=False)
        count = max(sampler.population, PRIOR_DRAWS * continuous)
        draws, atlas, _ = survey(sampler, model, count, 1.0)
        path = _Cooling(atlas.basis if atlas else None, transformed=continuous)
        betas = _betas(schedule, steps, draws)
        best = at_one = path.best(draws)
        trace = []
        for step, particles in enumerate(_cool(sampler, path, draws, betas)):
            best = path.best(best, particles)
            at_one = best if step == 0 or betas[step] <= 1 else at_one
            trace.append(path.heights(best)[0])
            line = "jti: {:.0%} cooled, best log density {:.6g}"
            display.show(partial(line.format, step / len(betas), trace[-1]))
        if continuous:
            _require_bounded(sampler, path, at_one, best)
        else:
            check_kernel_terms(sampler, best, 0.01 + 1e-4 * abs(trace[-1]))
        if sampler.plan.uses_gradients:
            best = _polished(sampler, path, best, particles)
        state = jax.tree.map(lambda leaf: leaf[0], sampler.report(best.state))
    height, seconds = float(path.heights(best)[0]), time.monotonic() - began
    return Annealed(state, height, betas, np.array(trace), sampler.budget.evaluations, seconds)


def _require_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= 10**6:
        raise ValueError(f"{name} must be a whole number from {least} to 1,000,000, not {value!r}.")


def _require_schedule(schedule: Any) -> None:
    if isinstance(schedule, str):
        valid = schedule in ("geometric", "logarithmic")
    else:
        betas = np.asarray(schedule, float)
        valid = betas.ndim == 1 and len(betas) > 0 and np.isfinite(betas).all().item()
        valid = valid and betas[0] > 0 and (np.diff(betas) >= 0).all().item()
    if not valid:
        raise ValueError(
            "schedule must be 'geometric', 'logarithmic', or positive values of β that never fall."
        )


def _betas(schedule: Any, steps: int, draws: Particles) -> np.ndarray:
    if not isinstance(schedule, str):
        return np.array(schedule, float)
    hottest = min(next_beta(0.0, draws.log_likelihood, 0.7, 0.7), 0.5)
    warm = np.geomspace(hottest, 1, steps // 2, endpoint=False)
    later = np.arange(steps - len(warm))
    if schedule == "geometric":
        return np.append(warm, COLDEST ** ((later + 1) / len(later)))
    return np.append(warm, np.log(math.e + later))


def _cool(
    sampler: Sampler, path: _Cooling, draws: Particles, betas: np.ndarray
) -> Iterator[Particles]:
    """The population after each β. Chains are resampled when their weights grow uneven."""
    draws = draws.usable()
    walker = Walker(sampler, path, Population.from_host(sampler.devices, draws))
    log_weights, previous = np.zeros(draws.length), path.start
    for beta in betas:
        weights = path.weights(beta)
        log_weights = log_weights + walker.population.terms @ (weights - previous)
        if len(log_weights) != sampler.population or effective_share(log_weights) < 0.6:
            walker.resample(log_weights)
            log_weights = np.zeros(sampler.population)
        walker.go_to(beta)
        walker.move()
        particles, previous = walker.population.on_host(), weights
        if path.transformed:
            for _ in range(LEAPS):
                particles = move_by_differences(sampler, weights, particles, draws.state)
            walker.population = Population.from_host(sampler.devices, particles)
        yield particles


def _require_bounded(sampler: Sampler, path: _Cooling, at_one: Particles, best: Particles) -> None:
    """Past β = 1, a true mode adds about half a nat for each parameter."""
    rise = (path.heights(best) - path.heights(at_one))[0]
    towards_an_edge = (at_one.terms - best.terms)[0] @ [1, 0, -1]
    if rise > 30 + 3 * sampler.density.size and towards_an_edge > 30:
        raise ModelError(
            "The density grows without bound at the edge of its support, so it has no mode. A "
            "centred hierarchy does so as its scale falls to 0: write it non-centred. So does a "
            "Gamma, Beta or Dirichlet prior with a concentration under 1."
        )


def _polished(sampler: Sampler, path: _Cooling, best: Particles, particles: Particles) -> Particles:
    starts = concatenate([best, particles]).state[:POLISHED]
    scale = np.maximum(particles.state.std(0), 1e-9 * (1 + np.abs(starts[0])))
    ends = climb_from(sampler, starts, np.tile(COLDEST * path.whole, (len(starts), 1)), scale)
    return path.best(best, sampler.evaluate(ends))
