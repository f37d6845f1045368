"""Refusing, before any long work, a model that has no evidence as written."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from jti.model.definition import Model
from jti.model.density import Data, is_traced
from jti.references.gaussian import robust_scale
from jti.runtime.particles import SENTINEL, Particles, cleaned
from jti.support.errors import ModelError
from jti.support.trees import concatenate
from jti.tempering import tuning
from jti.tempering.path import Path
from jti.tempering.sampler import PRIOR_PATH, Sampler
from jti.tempering.walk import move_population

MAX_PRIOR_DRAWS = 2**17


def checked_prior_draws(sampler: Sampler, model: Model, count: int) -> tuple[Particles, int]:
    """Prior draws that pass the checks, and how many overflowed.

    Draws of zero likelihood are kept only from the first `count`.
    """
    raw = sampler.evaluate_raw(sampler.draw_prior_states(count))
    overflowed = _check_prior(sampler, model, raw) + _check_likelihood(
        sampler, model, raw, "prior draws"
    )
    draws, tried = cleaned(raw, np), count
    while (usable := int(np.isfinite(draws.terms[:, 0]).sum())) < 32 and tried < MAX_PRIOR_DRAWS:
        if usable == 0:
            _refuse_nan_data(sampler, model)
        more = sampler.draw_base(PRIOR_PATH, count)
        draws, tried = concatenate([draws, more.take(np.isfinite(more.terms[:, 0]))]), tried + count
    if usable == 0:
        raise ModelError(
            f"The likelihood is zero at all {tried:,} prior draws tried. Check that the data lie "
            "in the likelihood's support, and move hard constraints into the prior."
        )
    return draws, overflowed


def _describe(
    sampler: Sampler, particles: Particles, faulty: np.ndarray, kind: str = "prior draws"
) -> str:
    point = sampler.report(particles.take(np.flatnonzero(faulty)[:1]).state)
    shown = jax.tree.map(
        lambda leaf: np.array2string(leaf[0], precision=4, threshold=8, separator=", "), point
    )
    return f"{faulty.mean():.1%} of {kind}, such as " + str(shown).replace("'", "")


def _refuse_nan_data(sampler: Sampler, model: Model) -> None:
    named = [
        *(
            ("args" + jax.tree_util.keystr(path), leaf)
            for path, leaf in jax.tree.leaves_with_path(model.args)
        ),
        *(
            ("an array that the model closes over", leaf)
            for leaf in jax.tree.leaves(sampler.data.captured)
        ),
    ]
    for name, leaf in named:
        if is_traced(leaf) and np.isnan(np.asarray(leaf)).any():
            where = np.argwhere(np.isnan(np.atleast_1d(leaf)))
            raise ModelError(
                f"The data contain NaN: {name} has {len(where)}, the first at index "
                f"{where[0].tolist()}. Drop those entries, or replace them with a number and "
                "mask their terms."
            )


def _undefined(raw: Particles) -> np.ndarray:
    """Draws inside the prior whose likelihood or, where that is not zero, gradient is NaN."""
    prior, likelihood = raw.terms[:, 0], raw.terms[:, 1]
    faulty = np.isnan(likelihood)
    if raw.gradients is not None:
        faulty |= (likelihood > SENTINEL) & ~np.isfinite(raw.gradients).all((1, 2))
    return faulty & np.isfinite(prior)


def _check_prior(sampler: Sampler, model: Model, raw: Particles) -> int:
    outside = ~np.isfinite(raw.terms[:, 0])
    if outside.all() or (outside.any() and not sampler.density.normalized):
        _refuse_nan_data(sampler, model)
        raise ModelError(
            "The prior's log_prob is not finite at its own draws: "
            f"{_describe(sampler, raw, outside)}. Check its parameters, and that sample and "
            "log_prob describe the same distribution."
        )
    return int(outside.sum())


def check_near_posterior(sampler: Sampler, model: Model, draws: Particles) -> None:
    """NaN beside the posterior would cut it short, and prior draws may never have come near."""
    states = draws.state[np.isfinite(draws.terms[:, 0])]
    nearby = states + (np.roll(states, 1, 0) - np.roll(states, 2, 0)) / 2
    _check_likelihood(sampler, model, sampler.evaluate_raw(nearby), "points near the posterior")


def _check_likelihood(sampler: Sampler, model: Model, raw: Particles, kind: str) -> int:
    infinite, undefined = (
        (raw.terms[:, 1] == np.inf) & np.isfinite(raw.terms[:, 0]),
        _undefined(raw),
    )
    faulty = infinite | undefined
    if faulty.any() and not _is_overflow(sampler, raw, faulty):
        _refuse_nan_data(sampler, model)
        if infinite.any():
            raise ModelError(
                f"log_likelihood is +inf at {_describe(sampler, raw, infinite, kind)}."
            )
        if (values := np.isnan(raw.terms[:, 1]) & undefined).any():
            raise ModelError(
                f"log_likelihood is NaN at {_describe(sampler, raw, values, kind)}. "
                "Restrict the prior, or return -inf where the likelihood is zero."
            )
        raise ModelError(
            f"The gradient is NaN at {_describe(sampler, raw, undefined, kind)}. A usual cause is "
            "jnp.where(x > 0, jnp.sqrt(x), 0), whose unused branch is still differentiated: write "
            "jnp.sqrt(jnp.where(x > 0, x, 1)) inside it. Or pass kernel='random_walk'."
        )
    return int(faulty.sum())


def _is_overflow(sampler: Sampler, raw: Particles, faulty: np.ndarray) -> bool:
    """Whether faults come from the limits of floating point, where the likelihood is negligible."""
    likelihood = np.where(faulty, -np.inf, cleaned(raw, np).terms[:, 1])
    if not sampler.density.continuous or not np.isfinite(likelihood.max()):
        return False
    bad = raw.state[faulty & np.isfinite(raw.state).all(1)][: sampler.plan.width]
    good = np.tile(raw.state[np.argmax(likelihood)], (len(bad), 1))
    example, edge = bad[0], np.full(len(bad), likelihood.max())
    for _ in range(16):
        middle = sampler.evaluate_raw((good + bad) / 2)
        fails = _undefined(middle) | (middle.terms[:, 1] == np.inf)
        bad = np.where(fails[:, None], middle.state, bad)
        good = np.where(fails[:, None], good, middle.state)
        edge = np.where(fails, edge, middle.terms[:, 1])
    if edge.max() > likelihood.max() - 15:
        return False
    # The likelihood also vanishes next to log(-1), but there NaN appears before any infinity.
    data = jax.tree.map(np.asarray, sampler.data)
    try:
        with jax.debug_infs(True), jax.debug_nans(True):
            jax.grad(lambda state: sampler.density.log_likelihood(data, state))(example)
    except FloatingPointError as error:
        return "(nan)" not in str(error)
    return True


def check_sample_matches_log_prob(sampler: Sampler, draws: Particles) -> None:
    """Moves prior draws with a kernel that keeps `log_prob` invariant; they must not drift."""
    path, count = Path(likelihood=False), sampler.population
    before = sampler.evaluate(draws.state[: max(1024, count)], path)
    before = before.take(np.arange(len(before.terms) // sampler.plan.width * sampler.plan.width))
    metric, step_size = (
        tuning.fit_metric(sampler, path, 0.0, before, None),
        tuning.first_step_size(sampler),
    )
    for _ in range(3):
        _, acceptance = move_population(
            sampler, path, 0.0, before.take(slice(count)), step_size, metric
        )
        step_size = float(tuning.adapt_step_size(sampler, step_size, acceptance, longest=0.9))
    after, _ = move_population(sampler, path, 0.0, before, step_size, metric, sweeps=3)
    columns = [np.column_stack([part.state, part.terms[:, 0]]) for part in (before, after)]
    centre, scale = robust_scale(np.concatenate(columns))
    old, new = (
        np.tanh((part - centre) / np.maximum(scale, 1e-9 * (1 + np.abs(centre))))
        for part in columns
    )
    changes = np.stack([new - old, new**2 - old**2])
    drift = (np.abs(changes.sum(1)) / np.sqrt((changes**2).sum(1) + 1e-6)).max(0)
    if drift.max() > 6:
        raise ModelError(
            "The prior's sample disagrees with its log_prob, or log_prob is improper: draws of "
            f"{_name_of(sampler, before, drift)} drift by {drift.max():.0f} standard errors under "
            "MCMC on log_prob. A missing Jacobian is a common cause."
        )


def _name_of(sampler: Sampler, draws: Particles, drift: np.ndarray) -> str:
    """The parameter that changes with the coordinate of greatest drift."""
    pair = np.repeat(draws.state[:1], 2, 0)
    pair[1, np.argmax(drift[:-1])] += 1
    for path, leaf in jax.tree.leaves_with_path(sampler.report(pair)):
        if np.any(leaf[0] != leaf[1]):
            return "params" + jax.tree_util.keystr(path)
    return "params"


def check_kernel_terms(sampler: Sampler, draws: Particles, tolerance: float) -> None:
    """A model's own kernel must report the terms of the state that it returns."""
    expected = sampler.evaluate(draws.state).terms
    for column, name in enumerate(("prior", "likelihood")):
        if not np.allclose(draws.terms[:, column], expected[:, column], rtol=0, atol=tolerance / 4):
            raise ModelError(f"The kernel's Terms.{name} is not the log {name} of its new state.")


def check_rounding(sampler: Sampler, data: Data, draws: Particles, tolerance: float) -> None:
    """Refuses float32 if one rounding of the data, the state or log L would show in log Z."""
    rng = np.random.default_rng(0)

    def nudged(leaf: Any) -> Any:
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

    shifts = [float(np.spacing(np.float32(np.abs(draws.terms[:, :2]).max())))]
    for _ in range(4):
        other = Sampler(sampler.plan, jax.tree.map(nudged, data), sampler.devices, rng)
        other.basis = sampler.basis
        change = other.evaluate(jax.tree.map(nudged, draws.state)).terms - draws.terms
        shifts.append(float(np.median(np.abs(change[:, :2].sum(1)))))
    if (shift := max(shifts)) > tolerance / 2:
        raise ModelError(
            f"Rounding to float32 moves the log density by about {shift:.2g} nats, which matters "
            f"at tolerance={tolerance}. Use float64, or centre and scale the data."
        )
