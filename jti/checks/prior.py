"""Holding a prior's sampler against its density, whoever wrote them."""

from __future__ import annotations

import numpy as np

from jti.checks.parameters import name_of_coordinate
from jti.checks.thresholds import PRIOR_DRIFT
from jti.references.gaussian import Gaussian, robust_scale
from jti.runtime.memory import USUAL_WIDTH
from jti.runtime.particles import Particles
from jti.runtime.population import Population
from jti.support.errors import ModelError
from jti.support.trees import in_blocks
from jti.tempering.path import Path
from jti.tempering.sampler import Sampler
from jti.tempering.walk import Walker

AUDITED_DRAWS = 1024


def check_sample_matches_log_prob(sampler: Sampler, draws: Particles, basis: Gaussian) -> None:
    """Moves prior draws with a kernel that keeps `log_prob` invariant; they must not drift."""
    path = Path(basis, likelihood=False)
    before = sampler.evaluate(draws.state[:AUDITED_DRAWS], path).usable()
    if before.length < USUAL_WIDTH:
        return  # the rest overflowed, and count as zero likelihood
    starts = Population.from_host(sampler.devices, before)
    walker = Walker(sampler, path, starts)
    walker.go_to(0.0)
    for _ in range(3):  # to find the step size
        walker.population = starts.take(slice(sampler.population))
        walker.move()
    walker.population = starts
    walker.move(sweeps=3)
    after = walker.population.on_host(gradients=False)
    columns = [np.column_stack([part.state, part.log_prior]) for part in (before, after)]
    drift = in_blocks(_drift, np.concatenate(columns).T)
    if drift.max() > PRIOR_DRIFT:
        name = name_of_coordinate(sampler, before.state[0], int(np.argmax(drift[:-1])))
        raise ModelError(
            "The prior's sample disagrees with its log_prob, or log_prob is improper: draws of "
            f"{name} drift by {drift.max():.0f} standard errors under MCMC on log_prob. A missing "
            "Jacobian is a common cause, and so is a distribution that declares the wrong support."
        )


def _drift(columns: np.ndarray) -> np.ndarray:
    """In standard errors, from the first half of each row to the second, in either moment."""
    centre, scale = robust_scale(columns.T)
    old, new = np.split(
        np.tanh((columns.T - centre) / np.maximum(scale, 1e-9 * (1 + np.abs(centre)))), 2
    )
    changes = np.stack([new - old, new**2 - old**2])
    return (np.abs(changes.sum(1)) / np.sqrt((changes**2).sum(1) + 1e-6)).max(0)
