"""The entry points that compute one evidence."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jti.checks.convergence import series_problems
from jti.engine.checkpoint import Checkpoint
from jti.engine.options import Options
from jti.engine.run import Run
from jti.estimators.guarded import estimate
from jti.model.definition import Model
from jti.results.result import Result, effective_sizes, summarize_leg
from jti.runtime.particles import SENTINEL
from jti.support.errors import ConvergenceError
from jti.support.progress import Progress
from jti.tempering.ladder import checked_betas


def evidence(
    key: jax.Array,
    model: Model,
    *,
    tolerance: float = Options.tolerance,
    kernel: str | None = None,
    ladder: Any = None,
    path: str = Options.path,
    search: float = Options.search,
    max_evaluations: float = Options.max_evaluations,
    max_seconds: float = math.inf,
    precision: str = Options.precision,
    improper: Sequence[str] = (),
    draws: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    throw: bool = True,
) -> Result:
    """The log evidence of `model`, run until its standard error is under `tolerance`.

    Args:
        key: A JAX random key. The same key gives the same result on the same devices.
        model: The prior, the likelihood and the data.
        tolerance: The standard error to reach, in nats.
        kernel: "hmc" (the default), "nuts", or "random_walk" for a model without gradients.
        ladder: A number of rungs or the values of β, from 2 to 1,024. By default it adapts. It
            applies to the prior leg, or with `path="reference"` to that leg.
        path: "both" takes its number from a fitted reference and checks it from the prior.
            "prior" is the textbook power-posterior method. "reference" skips the check, and
            most of the search for other modes.
        search: The effort of the mode search, as a multiple of the default.
        max_evaluations: The budget, in evaluations of the model and its gradient. By default 50
            million for each 128 chains.
        max_seconds: A time limit. A run that reaches it is not reproducible.
        precision: "float64" or "float32", which is refused where its rounding would matter.
        improper: The parameters with flat or Jeffreys priors, which are otherwise refused.
        draws: Posterior draws that you have: arrays by name, a NumPyro `MCMC` or an ArviZ object.
            They only start the search and the chains, so wrong ones cannot bias the result.
        checkpoint: A file to write after each round, and to resume from if it exists.
        progress: Whether to show the current estimate. By default, only if someone can see it.
        throw: Whether an unreliable result is raised inside a `ConvergenceError`, or returned.

    Raises:
        ModelError: The model has no evidence as written.
        ConvergenceError: The budget ended with a check failing.
    """
    options = Options(
        tolerance, kernel, ladder, path, search, max_evaluations, max_seconds, precision, improper
    )
    with Progress(progress) as display:
        display.show(lambda: "jti: compiling")
        run = Run(key, model, options)
        run.start_from(draws)
        result = finish(run, display, None if checkpoint is None else Checkpoint(checkpoint, run))
    return checked(result, throw)


def finish(
    run: Run, display: Progress, store: Checkpoint | None = None, label: str = "jti"
) -> Result:
    """Advances a run until it needs no more work or has no more budget."""
    run.sampler.budget.on_progress = lambda: display.show(lambda: f"{label}: {run.describe()}")
    while run.advance():
        if store:
            store.write()
    return run.result()


def checked(result: Result, throw: bool) -> Result:
    if throw and not result.reliable:
        raise ConvergenceError(result)
    return result


def integrate(betas: Any, log_likelihoods: Any, *, throw: bool = True) -> Result:
    """The log evidence from power-posterior draws made by any sampler.

    Args:
        betas: The rungs, in increasing order from 0 to 1.
        log_likelihoods: The untempered log likelihood of each draw after warm-up, shaped
            (rungs, draws) or (rungs, chains, draws), in the order that they were made.
        throw: As for `evidence`.
    """
    betas = checked_betas(betas, "betas")
    values = np.array(log_likelihoods, float)
    if values.ndim not in (2, 3) or len(values) != len(betas) or values.shape[-1] < 8:
        raise ValueError(
            f"log_likelihoods must be shaped ({len(betas)}, draws) or ({len(betas)}, chains, "
            f"draws), with at least 8 draws, not {values.shape}."
        )
    values[values <= SENTINEL] = -np.inf
    if not (np.isfinite(values[1:]).all() and (values[0] < np.inf).all()):
        raise ValueError("log_likelihoods must be finite, except for -inf at β = 0.")
    series = values.reshape(len(betas), -1, values.shape[-1]).swapaxes(1, 2)
    found = estimate(betas, series[0], series[1:])
    ess = effective_sizes(np.maximum(series, series[np.isfinite(series)].min()))
    leg = summarize_leg(betas, found, ess, np.full(len(betas) - 1, np.nan), 0)
    problems = tuple(series_problems("prior", betas, found, *series.shape[1:]))
    errors = found.monte_carlo_error, found.quadrature_error
    return checked(Result(found.value, *errors, problems, legs={"prior": leg}), throw)
