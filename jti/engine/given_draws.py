"""Posterior draws that the user already has, as starts for the search and for chains.

They are never trusted: a poor start costs only time.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jti.model.density import Data
from jti.runtime.devices import Program
from jti.runtime.particles import Plan
from jti.support.trees import Array, Tree, choose, concatenate, dotted_name
from jti.tempering.sampler import Sampler

_STATES_PER_GROUP = 16
_NEWTON_STEPS = 80
_SOLVER_STEPS = 8
_MATCHED = 1e-6  # the mean squared miss, in the draws' standard deviations


def _by_name(tree: Tree) -> dict[str, Tree]:
    return {dotted_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def checked_draws(sampler: Sampler, draws: Any) -> dict[str, np.ndarray]:
    """The model's continuous parameters by name, with all draws on one first axis."""
    if not sampler.density.continuous:
        raise ValueError("A model with its own kernel takes no draws=.")
    reported, own = _by_name(sampler.density.reported.outputs), isinstance(draws, Mapping)
    if hasattr(draws, "get_samples"):  # NumPyro's MCMC
        given, own = draws.get_samples(), False
    elif hasattr(draws, "posterior") or hasattr(draws, "data_vars"):  # ArviZ, or one of its groups
        group, own = getattr(draws, "posterior", draws), False
        given = {
            name: array.transpose("chain", "draw", ...).values
            for name, array in group.data_vars.items()
        }
    else:
        lists = isinstance(sampler.density.reported.outputs, list)
        given = jax.tree.map(np.asarray, draws, is_leaf=lambda x: isinstance(x, list) and not lists)
    given = _by_name(given)
    latent = [name for name in _by_name(sampler.density.values.outputs) if name in reported]
    needed = [name for name in latent or reported if reported[name].dtype.kind == "f"]
    missing = [name for name in needed if name not in given]
    unknown = [name for name in given if name not in reported]
    if missing or (own and unknown):
        faults = [f"lacks {missing}"] * bool(missing) + [f"has {unknown}"] * bool(unknown)
        raise ValueError(f"draws {' and '.join(faults)}. The model's parameters are {needed}.")
    arrays = {}
    for name in needed:
        array, shape = np.asarray(given[name], float), reported[name].shape
        leading = array.ndim - len(shape)
        if leading not in (1, 2) or array.shape[leading:] != shape or array.size == 0:
            raise ValueError(
                f"draws[{name!r}] is shaped {array.shape}, but one draw of it is shaped {shape}. "
                "Put the draws, or the chains and then the draws, on the first axes."
            )
        if not np.isfinite(array).all():
            raise ValueError(f"draws[{name!r}] holds NaN or an infinity.")
        arrays[name] = array.reshape(-1, *shape)
    if len({len(array) for array in arrays.values()}) > 1:
        counts = {name: len(array) for name, array in arrays.items()}
        raise ValueError(f"draws has different numbers of each parameter: {counts}.")
    return arrays


def _invert(plan: Plan, shared: tuple[Data, Array], group: tuple[Array, Array]) -> Array:
    """The states that report the targets. No front end need give an inverse for this."""
    data, scales = shared

    def one(start: Array, target: Tree) -> Array:
        def misses(state: Tree) -> Array:
            found = _by_name(plan.density.report(data, state))
            parts = [jnp.ravel((found[name] - target[name]) / scales[name]) for name in target]
            return jnp.concatenate(parts)

        def newton(carry: tuple[Tree, ...]) -> tuple[Tree, ...]:
            step, state, loss, stride, direction = carry
            trial = state + stride * direction
            miss, forward = jax.linearize(misses, trial)
            backward = jax.linear_transpose(forward, trial)
            # Most transforms act on each coordinate alone, and then this is the exact diagonal.
            diagonal = jnp.abs(backward(forward(jnp.ones_like(trial)))[0]) + 1e-30
            onward, _ = jax.scipy.sparse.linalg.cg(
                lambda move: backward(forward(move))[0],
                backward(-miss)[0],
                maxiter=_SOLVER_STEPS,
                M=lambda move: move / diagonal,
            )
            new_loss = jnp.mean(miss**2)
            # An exponential overshoots wildly, so a long step is tried short at first.
            reach = jnp.minimum(1, (3 + jnp.abs(trial).max()) / jnp.abs(onward).max())
            better = trial, new_loss, reach, onward
            return step + 1, *choose(new_loss < loss, better, (state, loss, stride / 4, direction))

        unit = jnp.ones((), start.dtype)
        return jax.lax.while_loop(
            lambda carry: (carry[0] < _NEWTON_STEPS) & (carry[2] > _MATCHED),
            newton,
            (0, start, math.inf * unit, unit, 0 * start),
        )[1]

    return plan.over_chains(one, *group)


def states_at(sampler: Sampler, draws: dict[str, np.ndarray], start: np.ndarray) -> np.ndarray:
    """Unconstrained states for a fresh random few of `draws`, found from the state `start`."""
    count, width = len(next(iter(draws.values()), [])), _STATES_PER_GROUP
    if count == 0:
        return np.zeros((0, len(start)))
    scales = {
        name: array.std(0) + 1e-6 * np.abs(array).mean(0) + 1e-30 for name, array in draws.items()
    }
    groups = [
        (np.tile(start, (width, 1)), {name: array[rows] for name, array in draws.items()})
        for rows in sampler.rng.integers(count, size=(sampler.devices.groups, width))
    ]
    found = sampler.map(
        Program(_invert), (sampler.data, sampler.floats(scales)), sampler.floats(groups)
    )
    return sampler.evaluate(concatenate(found)).usable().state
