"""One model over many data sets or hyperparameters."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jti.api.evidence import finish
from jti.engine.options import Options
from jti.engine.run import Run
from jti.engine.short_run import MAX_SIZE, short_runs
from jti.model.definition import Model
from jti.model.density import matching_leaves
from jti.results.result import Result
from jti.runtime.blas import single_threaded_blas
from jti.support.errors import ModelError, Problem
from jti.support.progress import Progress
from jti.tempering.stack import Stack

MODELS_AT_ONCE = 256  # which bounds the memory that their draws take


def evidence_batch(
    key: jax.Array, models: Sequence[Model], *, progress: bool | None = None, **options: Any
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
                results = _settle(Stack(first.sampler, leaves), settings.tolerance, display)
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


def _settle(stack: Stack, tolerance: float, display: Progress) -> dict[int, Result]:
    """Results for the models that a short run settles."""
    count = len(stack.leaves)
    results: dict[int, Result] = {}
    for start in range(0, count, MODELS_AT_ONCE):
        line = partial("jti: {} of {} models".format, start, count)
        stack.sampler.budget.on_progress = partial(display.show, line)
        began, models = time.monotonic(), np.arange(start, min(start + MODELS_AT_ONCE, count))
        found = short_runs(stack, models, tolerance)
        seconds = (time.monotonic() - began) / len(models)
        results |= {model: replace(result, seconds=seconds) for model, result in found.items()}
    return results
