"""Refusing a model whose densities are undefined where it matters."""

from __future__ import annotations

from functools import partial

import jax
import numpy as np

from jti.checks.thresholds import FAR_FROM_POSTERIOR
from jti.model.definition import Model
from jti.model.density import is_traced
from jti.runtime.memory import USUAL_WIDTH
from jti.runtime.particles import SENTINEL, Particles, cleaned
from jti.support.errors import ModelError
from jti.support.trees import concatenate
from jti.tempering.sampler import Sampler

MAX_PRIOR_DRAWS = 2**17
FEWEST_USABLE_DRAWS = 32
_BISECTIONS = 16
_OVERFLOWING = 300  # an unconstrained value whose exponential, squared, is nearly too large
# Operations that can fail through no fault of their input's sign: loops, and factorisations.
_SOLVERS = frozenset(
    [
        "while",
        "scan",
        "cholesky",
        "lu",
        "eigh",
        "svd",
        "triangular_solve",
        "custom_linear_solve",
        "pure_callback",
    ]
)


def checked_prior_draws(sampler: Sampler, model: Model, count: int) -> tuple[Particles, Particles]:
    """Prior draws with some likelihood among them, and the first `count` as the model gave them.

    Draws of zero likelihood are kept only from those first.
    """
    raw = sampler.evaluate_raw(sampler.draw_prior_states(count))
    _check_prior(sampler, model, raw)
    draws, tried = cleaned(raw, np), count
    while (usable := np.isfinite(draws.log_prior).sum()) < FEWEST_USABLE_DRAWS:
        if usable == 0:
            _refuse_nan_data(sampler, model)
        if tried >= MAX_PRIOR_DRAWS:
            break
        more = sampler.evaluate(sampler.draw_prior_states(count))
        draws, tried = concatenate([draws, more.usable()]), tried + count
    if usable == 0:
        if _failed(raw).any():
            raise _refusal(sampler, raw, "prior draws")
        raise ModelError(
            f"The likelihood is zero at all {tried:,} prior draws tried. Check that the data lie "
            "in the likelihood's support, and move hard constraints into the prior."
        )
    return draws, raw


def check_failures(
    sampler: Sampler, model: Model, raw: Particles, sound: Particles, kind: str = "prior draws"
) -> int:
    """Counts the states at which the model failed, and refuses it unless they cannot matter.

    `sound` holds states at which it works, with the likeliest known among them.
    """
    failed = _failed(raw)
    if failed.any() and not _is_harmless(sampler, raw.take(failed), sound):
        _refuse_nan_data(sampler, model)
        raise _refusal(sampler, raw, kind)
    return int((failed | ~np.isfinite(raw.log_prior)).sum())


def check_near_posterior(sampler: Sampler, model: Model, draws: Particles) -> None:
    """NaN beside the posterior would cut it short, and prior draws may never have come near."""
    draws = draws.usable()
    nearby = draws.state + (np.roll(draws.state, 1, 0) - np.roll(draws.state, 2, 0)) / 2
    check_failures(sampler, model, sampler.evaluate_raw(nearby), draws, "points near the posterior")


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


def _check_prior(sampler: Sampler, model: Model, raw: Particles) -> None:
    outside = ~np.isfinite(raw.log_prior)
    unexplained = outside
    if sampler.density.continuous and sampler.density.normalized:
        states = raw.state[outside]
        unexplained = np.isnan(states).any(1) & ~(np.abs(states) > _OVERFLOWING).any(1)
    if outside.all() or unexplained.any():
        _refuse_nan_data(sampler, model)
        raise ModelError(
            "The prior's log_prob is not finite at its own draws: "
            f"{_describe(sampler, raw, outside)}. Check its parameters, and that sample and "
            "log_prob describe the same distribution."
        )


def _failed(raw: Particles) -> np.ndarray:
    """Inside the prior, a likelihood of NaN or +∞ or, where it is not zero, such a gradient."""
    failed = ~(raw.log_likelihood < np.inf)
    if raw.gradients is not None:
        failed |= (raw.log_likelihood > SENTINEL) & ~np.isfinite(raw.gradients).all((1, 2))
    return failed & np.isfinite(raw.log_prior)


def _refusal(sampler: Sampler, raw: Particles, kind: str) -> ModelError:
    failed, where = _failed(raw), partial(_describe, sampler, raw, kind=kind)
    if (infinite := failed & (raw.log_likelihood == np.inf)).any():
        return ModelError(f"log_likelihood is +inf at {where(infinite)}.")
    if (undefined := failed & np.isnan(raw.log_likelihood)).any():
        return ModelError(
            f"log_likelihood is NaN at {where(undefined)}. "
            "Restrict the prior, or return -inf where the likelihood is zero."
        )
    return ModelError(
        f"The gradient is NaN at {where(failed)}. A usual cause is "
        "jnp.where(x > 0, jnp.sqrt(x), 0), whose unused branch is still differentiated: write "
        "jnp.sqrt(jnp.where(x > 0, x, 1)) inside it. Or pass kernel='random_walk'."
    )


def _is_harmless(sampler: Sampler, failed: Particles, sound: Particles) -> bool:
    """Whether a solver or floating point gave out, and only where the likelihood is negligible."""
    if not sampler.density.continuous:
        return False
    best = sound.take(int(np.argmax(sound.log_likelihood)))
    bad = failed.state[np.isfinite(failed.state).all(1)][:USUAL_WIDTH]
    if len(bad) == 0:
        return True
    good, example = np.tile(best.state, (len(bad), 1)), bad[0]
    edge = np.full(len(bad), best.log_likelihood)
    for _ in range(_BISECTIONS):
        middle = sampler.evaluate_raw((good + bad) / 2)
        fails = _failed(middle)
        bad = np.where(fails[:, None], middle.state, bad)
        good = np.where(fails[:, None], good, middle.state)
        edge = np.where(fails, edge, middle.log_likelihood)
    if (edge > best.log_likelihood - FAR_FROM_POSTERIOR).any():
        return False
    return bool(sampler.plan.operations & _SOLVERS) or _overflows(sampler, example)


def _overflows(sampler: Sampler, state: np.ndarray) -> bool:
    """The likelihood also vanishes next to log(-1), but there NaN appears before any infinity."""
    data = jax.tree.map(np.asarray, sampler.data)
    try:
        with jax.disable_jit(), jax.debug_infs(True), jax.debug_nans(True):
            jax.grad(partial(sampler.density.log_likelihood, data))(state)
    except Exception as error:  # JAX has a private class as well as FloatingPointError
        if "FloatingPointError" not in type(error).__name__:
            raise
        return "(nan)" not in str(error) and getattr(error, "ty", "") != "nan"
    return True
