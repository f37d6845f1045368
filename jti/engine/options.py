"""The settings of a run, validated."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jti.runtime.budget import Budget
from jti.runtime.devices import workers
from jti.support.budgets import USUAL_CHAINS, PerUsualBatch
from jti.support.validation import require_positive
from jti.tempering.ladder import MAX_RUNGS, checked_betas

DEFAULT_BUDGET = PerUsualBatch(50_000_000)


def _require_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        listed = ", ".join(repr(choice) for choice in choices if choice)
        raise ValueError(f"{name} must be one of {listed}, not {value!r}.")


@dataclass
class Options:
    """See `jti.evidence`."""

    tolerance: float = 0.05
    kernel: str | None = None
    ladder: Any = None
    path: str = "both"
    search: float = 1.0
    max_evaluations: float = DEFAULT_BUDGET
    max_seconds: float = math.inf
    precision: str = "float64"
    improper: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("tolerance", "search", "max_evaluations", "max_seconds"):
            require_positive(name, getattr(self, name))
        _require_choice("kernel", self.kernel, (None, "hmc", "nuts", "random_walk"))
        _require_choice("path", self.path, ("both", "prior", "reference"))
        _require_choice("precision", self.precision, ("float64", "float32"))
        names = self.improper
        if not isinstance(names, list | tuple | set) or not all(isinstance(x, str) for x in names):
            raise ValueError(f"improper must be a list of parameters' names, not {names!r}.")
        if self.search > 1000:
            raise ValueError(f"search must be at most 1000, not {self.search}.")
        if self.ladder is not None:
            counted = isinstance(self.ladder, numbers.Integral)
            self.ladder = int(self.ladder) if counted else checked_betas(self.ladder)
            rungs = self.ladder if counted else len(self.ladder)
            if not 2 <= rungs <= MAX_RUNGS:
                raise ValueError(f"ladder must have from 2 to {MAX_RUNGS:,} rungs, not {rungs:,}.")
        if self.precision == "float64" and not _x64_is_global():
            raise ValueError(
                "jti needs float64, but JAX's x64 mode is off. Before making any array, add\n\n"
                '    jax.config.update("jax_enable_x64", True)\n\n'
                "A `with jax.enable_x64()` block is not enough, since arrays made outside it are "
                "already rounded. To run in single precision, pass precision='float32'."
            )
        if self.max_seconds < math.inf and jax.process_count() > 1:
            raise ValueError("max_seconds cannot be used on several hosts, whose clocks differ.")

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.precision)

    def budget_for(self, chains: int) -> Budget:
        limit = self.max_evaluations
        return Budget(limit.total(chains) if isinstance(limit, PerUsualBatch) else limit)

    @property
    def affordable_chains(self) -> float:
        """More cores must not leave the chains fewer steps of a budget that the user has set."""
        limit = self.max_evaluations
        return (
            math.inf if isinstance(limit, PerUsualBatch) else USUAL_CHAINS * limit / DEFAULT_BUDGET
        )


def _x64_is_global() -> bool:
    """A scoped setting is local to its thread, so another thread sees the global one."""

    def enabled() -> bool:
        return jax.dtypes.canonicalize_dtype(np.float64) == np.float64

    return enabled() and workers().submit(enabled).result()
