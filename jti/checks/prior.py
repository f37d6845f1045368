"""Holding a prior's sampler against its density, whoever wrote them."""

from __future__ import annotations

import numpy as np

from jti.checks.parameters import name_of_coordinate
from jti.checks.thresholds import PRIOR_DRIFT
from jti.references.gaussian import Gaussian, robust_scale
from jti.runtime.particles import Particles
from jti.support.errors import ModelError
from jti.tempering import tuning
from jti.tempering.path import Path
from jti.tempering.sampler import Sampler
from jti.tempering.walk import move_population

AUDITED_DRAWS = 1024


def check_sample_matches_log_prob(sampler: Sampler, draws: Particles, basis: Gaussian) -> None:
    """Moves prior draws with a kernel that keeps `log_prob` invariant; they must not drift."""
    path, count = Path(basis, likelihood=False), sampler.population
    before = sampler.evaluate(draws.state[: max(AUDITED_DRAWS, count)], path).usable()
    if before.length < sampler.plan.width:
        return  # the rest overflowed, and count as zero likelihood
    before = before.take(slice(before.length - before.length % sampler.plan.width))
    metric = tuning.fit_metric(sampler, path, 0.0, before, None)
    step_size = tuning.first_step_size(sampler)
    for _ in range(3):
        _, acceptance = move_population(
            sampler, path, 0.0, before.take(slice(count)), step_size, metric
        )
        step_size = float(
            tuning.adapt_step_size(sampler, step_size, acceptance.mean(), longest=0.9)
        )
    after, _ = move_population(sampler, path, 0.0, before, step_size, metric, sweeps=3)
    columns = [np.column_stack([part.state, part.log_prior]) for part in (before, after)]
    centre, scale = robust_scale(np.concatenate(columns))
    old, new = (
        np.tanh((part - centre) / np.maximum(scale, 1e-9 * (1 + np.abs(centre))))
        for part in columns
    )
    changes = np.stack([new - old, new**2 - old**2])
    drift = (np.abs(changes.sum(1)) / np.sqrt((changes**2).sum(1) + 1e-6)).max(0)
    if drift.max() > PRIOR_DRIFT:
        name = name_of_coordinate(sampler, before.state[0], int(np.argmax(drift[:-1])))
        raise ModelError(
            "The prior's sample disagrees with its log_prob, or log_prob is improper: draws of "
            f"{name} drift by {drift.max():.0f} standard errors under MCMC on log_prob. A missing "
            "Jacobian is a common cause, and so is a distribution that declares the wrong support."
        )
