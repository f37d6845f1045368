"""One model over many data sets or hyperparameters."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jti.api.evidence import finish
from jti.checks.densities import plain_evaluation_problems
from jti.checks.saturation import check_saturation
from jti.engine import laplace_stack
from jti.engine.options import Options
from jti.engine.run import Run
from jti.estimators.ratios import log_mean_exp
from jti.model.definition import Model
from jti.model.density import matching_leaves
from jti.modes.surprise import lay_lanes, points_to_rank
from jti.references.fitting import mixture_of
from jti.references.gaussian import Gaussian
from jti.results.result import Result
from jti.runtime.blas import single_threaded_blas
from jti.runtime.devices import Program
from jti.runtime.particles import SENTINEL, Particles
from jti.support.errors import ModelError, Problem
from jti.support.progress import Progress
from jti.tempering.ladder import effective_share
from jti.tempering.walk import resample

MAX_SIZE = 32
DRAWS = 1024
MAX_ROUNDS = 64
MIN_SHARE = 0.3


def evidence_batch(
    key: Any, models: Sequence[Model], *, progress: bool | None = None, **options: Any
) -> list[Result]:
    """The evidence of models that differ only in the values of their arrays.

    One compiled batch settles each model whose posterior proves to be a single, nearly Gaussian
    mode. The others get a full run each, which share one more compilation. A model that fails
    gives a result with `reliable` false and the cause in `problems`; nothing else is lost.

    Args:
        key: A JAX random key.
        models: Models with the same functions and shapes.
        progress: As for `evidence`.
        **options: The settings of `evidence` from `tolerance` to `precision`, for each model.
    """
    settings = Options(**options)
    if not isinstance(models, Sequence) or not models:
        raise TypeError("models must be a list of jti.Model objects, with at least one.")
    first = Run(key, models[0], settings)
    leaves = matching_leaves(models, settings.dtype)
    density, results = first.sampler.density, {}
    plain = all(
        np.array_equal(value, getattr(Options, name))
        for name, value in options.items()
        if name != "tolerance"
    )
    with Progress(progress) as display:
        if (
            plain
            and models[0].exchangeable == 1
            and density.continuous
            and density.normalized
            and density.size <= MAX_SIZE
        ):
            with single_threaded_blas():
                results = _Stack(first, leaves, display).settle()
        for index, model in enumerate(models):
            if index not in results:
                try:
                    run = Run(jax.random.fold_in(key, index), model, settings)
                    results[index] = finish(
                        run, display, label=f"model {index + 1} of {len(models)}"
                    )
                except ModelError as error:
                    problem = Problem("model error", str(error), "")
                    results[index] = Result(math.nan, math.inf, 0.0, (problem,))
    return [results[index] for index in range(len(models))]


class _Stack:
    def __init__(self, run: Run, leaves: list[list[np.ndarray]], display: Progress) -> None:
        self.sampler, self.tolerance = run.sampler, run.options.tolerance
        self.leaves, self.display = leaves, display
        self.rounds = math.ceil(
            points_to_rank(self.sampler.plan, 1, math.inf) / laplace_stack.LANES
        )
        size = self.sampler.density.size
        self.standard = mixture_of([Gaussian(np.zeros(size), np.ones(size))], np.ones(1))

    def settle(self) -> dict[int, Result]:
        """Results for the models that pass, a few hundred at a time."""
        results: dict[int, Result] = {}
        for start in range(0, len(self.leaves), 256):
            self.display.show(lambda start=start: f"jti: {start} of {len(self.leaves)} models")  # type: ignore[misc]
            results.update(self._settle(np.arange(start, min(start + 256, len(self.leaves)))))
        return results

    def _settle(self, members: np.ndarray) -> dict[int, Result]:
        began, rng = time.monotonic(), self.sampler.rng
        seeds = self.sampler.seeds(len(members))
        lanes = self.sampler.floats(lay_lanes(rng, laplace_stack.LANES, laplace_stack.PRIOR_DRAWS))
        survey = self._map(
            laplace_stack.survey_stack, members, seeds, *lanes, np.int32(self.rounds)
        )
        members, survey = (
            members[survey.single_mode],
            jax.tree.map(lambda leaf: leaf[survey.single_mode], survey),
        )
        if len(members) == 0:
            return {}
        volumes = np.linalg.slogdet(survey.factor)[1]
        witnesses = (survey.witness_terms.sum(-1) - self._log_reference(survey.witnesses)).max(
            1
        ) + volumes
        weights: list[list[np.ndarray]] = [[] for _ in members]
        passed: dict[int, tuple[float, float, np.ndarray, int]] = {}
        rows = np.arange(len(members))
        for _ in range(MAX_ROUNDS):
            white = self.standard.draw(rng, len(rows) * DRAWS, antithetic=True).reshape(
                len(rows), DRAWS, -1
            )
            states = survey.mean[rows, None] + white @ survey.factor[rows].swapaxes(1, 2)
            terms = self._map(laplace_stack.evaluate_stack, members[rows], states)
            drawn = terms.sum(-1) - self._log_reference(white) + volumes[rows, None]
            unfinished = []
            for row, new, points, own_terms in zip(rows, drawn, states, terms):
                # A full run judges whether a failure of the model can matter.
                if not (new < np.inf).all():
                    continue
                new = np.where(new > SENTINEL, new, -np.inf)
                weights[row].append(new)
                pooled = np.concatenate(weights[row])
                value = float(log_mean_exp(pooled))
                if not effective_share(pooled) > MIN_SHARE or witnesses[row] > value + 3:
                    continue
                pairs = np.exp(pooled - value).reshape(-1, 2).mean(1)
                error = float(pairs.std(ddof=1)) / math.sqrt(len(pairs))
                if error > self.tolerance or len(weights[row]) < 2:
                    unfinished.append(row)
                    continue
                chosen = resample(rng, new, DRAWS // 2)
                if self._is_sound(members[row], Particles(points, own_terms, None).take(chosen)):
                    passed[members[row]] = value, error, points[chosen], len(pooled)
            if len(rows := np.array(unfinished, int)) == 0:
                break
        if not passed:
            return {}
        draws = self._map(
            laplace_stack.report_stack,
            np.array(list(passed)),
            np.stack([found[2] for found in passed.values()]),
        )
        seconds = (time.monotonic() - began) / len(seeds)
        return {
            int(member): Result(
                value,
                error,
                0.0,
                draws=jax.tree.map(lambda leaf, row=row: leaf[row], draws),
                chains=1,
                leading_leg="reference",
                search_starts=2 * laplace_stack.CLIMBS,
                modes_found=1,
                evaluations=laplace_stack.SURVEY_COST + self.rounds * laplace_stack.LANES + count,
                seconds=seconds,
            )
            for row, (member, (value, error, _, count)) in enumerate(passed.items())
        }

    def _is_sound(self, member: int, draws: Particles) -> bool:
        """Whether a model passes the checks that a full run makes at posterior draws."""
        data = self.sampler.data._replace(leaves=self.leaves[member])

        def on(program: Program, room: int, states: np.ndarray) -> Any:
            stacks = np.resize(states, (-(-len(states) // room), room, states.shape[1]))
            found = self._map(program, np.full(len(stacks), member), stacks)
            return jax.tree.map(lambda leaf: np.concatenate(leaf)[: len(states)], found)

        try:
            check_saturation(
                draws.state,
                lambda states: tuple(on(laplace_stack.evaluate_stack, DRAWS, states).T),
                partial(on, laplace_stack.report_stack, DRAWS // 2),
            )
        except ModelError:
            return False
        return not plain_evaluation_problems(self.sampler, data, draws)

    def _log_reference(self, white: np.ndarray) -> np.ndarray:
        distances = np.einsum("...i,...i", white, white)
        return self.standard.log_density(distances.reshape(1, -1)).reshape(distances.shape)

    def _map(self, program: Program, members: np.ndarray, inputs: np.ndarray, *extra: Any) -> Any:
        """Runs a program on stacks of a fixed height, so the number of models compiles nothing."""
        height = self.sampler.plan.width // 16
        groups = []
        for start in range(0, len(members), height):
            rows = np.minimum(start + np.arange(height), len(members) - 1)
            stacked = [
                np.stack(parts) for parts in zip(*(self.leaves[index] for index in members[rows]))
            ]
            groups.append((stacked, inputs[rows]))
        captured = self.sampler.data.captured
        outputs = self.sampler.map(program, (captured, *extra) if extra else captured, groups)
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(members)], *outputs)
