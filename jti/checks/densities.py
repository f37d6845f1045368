"""Holding the numbers that the compiled chains carry against other evaluations."""

from __future__ import annotations

from dataclasses import replace

import jax
import numpy as np

from jti.checks.problems import densities_differ
from jti.checks.thresholds import MAX_DENSITY_ERROR
from jti.model.density import Data, is_traced
from jti.runtime.budget import Budget
from jti.runtime.particles import Particles
from jti.support.errors import ModelError, Problem
from jti.tempering.sampler import PLAIN, Sampler

PLAIN_DRAWS = 8


def plain_evaluation_problems(sampler: Sampler, data: Data, draws: Particles) -> list[Problem]:
    """Evaluates a few draws again, one at a time and with nothing fused."""
    draws = draws.take(np.linspace(0, draws.length - 1, PLAIN_DRAWS).astype(int))
    states = [sampler.as_states(draws.take(row).state) for row in range(PLAIN_DRAWS)]
    # A quick compilation can itself be wrong, so only a careful one may find fault.
    for program in PLAIN, replace(PLAIN, careful=True):
        plain = np.array(sampler.map(program, data, states))
        gaps = np.abs(draws.model_terms - plain) - 16 * np.spacing(np.abs(plain))
        # The second largest, since rounding can make one draw in a funnel's neck differ.
        if (gap := np.sort(np.nan_to_num(gaps, nan=np.inf).max(1))[-2]) <= MAX_DENSITY_ERROR:
            return []
    return [densities_differ(float(gap))]


def check_kernel_terms(sampler: Sampler, draws: Particles, tolerance: float) -> None:
    """A model's own kernel must report the terms of the state that it returns."""
    expected = sampler.evaluate(draws.state).terms
    for column, name in enumerate(("prior", "likelihood")):
        if not np.allclose(draws.terms[:, column], expected[:, column], rtol=0, atol=tolerance / 4):
            raise ModelError(f"The kernel's Terms.{name} is not the log {name} of its new state.")


def check_rounding(sampler: Sampler, data: Data, draws: Particles, tolerance: float) -> None:
    """Refuses float32 if one rounding of the data, the state or log L would show in log Z."""
    rng = np.random.default_rng(0)

    def nudged(leaf: object) -> object:
        if not is_traced(leaf) or np.asarray(leaf).dtype.kind != "f":
            return leaf
        values = np.asarray(leaf)
        exact = ~np.isfinite(values) | np.all(
            (values == np.rint(values)) & (np.abs(values) < 2**24)
        )
        error = np.spacing(np.nan_to_num(values).astype(np.float32)) * rng.integers(
            -1, 2, values.shape
        )
        return np.where(exact, values, values + error).astype(values.dtype)

    shifts = [float(np.spacing(np.float32(np.abs(draws.model_terms).max())))]
    for _ in range(4):
        budget = Budget(deadline=sampler.budget.deadline)
        other = Sampler(sampler.plan, jax.tree.map(nudged, data), sampler.devices, rng, budget)
        change = other.evaluate(jax.tree.map(nudged, draws.state)).log_posterior
        shifts.append(float(np.median(np.abs(change - draws.log_posterior))))
    if (shift := max(shifts)) > tolerance / 2:
        raise ModelError(
            f"Rounding to float32 moves the log density by about {shift:.2g} nats, which matters "
            f"at tolerance={tolerance}. Use float64, or centre and scale the data."
        )
