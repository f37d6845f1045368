"""The protocol between the engine and a Markov kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp


class Terms(NamedTuple):
    """The parts of a rung's log density, or the rung's weights on those parts."""

    prior: Any
    likelihood: Any
    reference: Any = 0.0


class Tuning(NamedTuple):
    """One rung's settings. `metric` is None except for the built-in kernels."""

    step_size: Any
    num_steps: Any
    metric: Any = None


class StepInfo(NamedTuple):
    """What a step reports.

    `acceptance` drives the step size, and `evaluations` is charged to the budget. `control` is
    an optional control variate: a function of the new state with mean zero at this rung.
    `failed` says that the step could not be made correctly, and stops the run.
    """

    acceptance: Any = 1.0
    evaluations: Any = 1
    divergent: Any = False
    control: Any = 0.0
    failed: Any = False


@dataclass(frozen=True)
class Kernel:
    """A model's own Markov kernel, for states that HMC cannot move.

    `step(key, state, weights, tuning, args)` moves one chain and returns
    `(state, Terms, StepInfo)`. It must leave `exp(weigh(weights, terms))` invariant and keep the
    state's shapes and dtypes. With a `target_acceptance`, each rung's `tuning.step_size` is
    adapted to reach it. `failure` is the message of the `KernelError` that a failed step raises.
    """

    step: Callable[..., tuple[Any, Terms, StepInfo]]
    target_acceptance: float | None = None
    failure: str = "The model's kernel reported a failed step."


def weigh(weights: Any, terms: Any) -> Any:
    """A rung's log density. A zero weight drops its term, even one of minus infinity."""
    return sum(jnp.where(weight == 0, 0, weight * term) for weight, term in zip(weights, terms))
