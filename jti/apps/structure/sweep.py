"""The evidence and the memberships for a range of K."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jti
from jti.apps.slots import active_slots
from jti.apps.structure import no_admixture, outputs
from jti.apps.structure.assumptions import Assumptions
from jti.apps.structure.exact import exact_log_evidence
from jti.apps.structure.genotypes import Genotypes
from jti.apps.structure.models import population_model
from jti.apps.structure.partitions import aligned, best_partitions
from jti.engine.options import Options
from jti.support.validation import generator_from

TOLERANCE = 0.1
MAX_SWEEPS = 2_000_000
MAX_GENE_COPIES = 20_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """`comparison` is by K. `memberships[K]` has a row for each individual, summing to 1."""

    comparison: jti.Comparison
    memberships: dict[int, np.ndarray]

    def __repr__(self) -> str:
        return repr(self.comparison)

    def _repr_html_(self) -> str:
        return self.comparison._repr_html_()


def sweep(
    key: Any,
    genotypes: Genotypes,
    ks: Iterable[int],
    assumptions: Assumptions | None = None,
    *,
    tolerance: float = TOLERANCE,
    max_evaluations: float = MAX_SWEEPS,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
    on_result: Callable[[int, jti.Result], None] = lambda k, result: None,
) -> Sweep:
    """The evidence for each number of populations in `ks`.

    Args:
        key: A JAX random key.
        genotypes: The data.
        ks: The values of K.
        assumptions: The model. By default, no admixture.
        tolerance: The standard error to reach for each K.
        max_evaluations: The budget for each K, in Gibbs sweeps.
        out: A folder for tables, plots and checkpoints. The same call resumes from it.
        overwrite: Whether to replace another run's results in `out`.
        progress: As for `jti.evidence`.
        on_result: Called as each K finishes.
    """
    assumptions, ks = assumptions or Assumptions(), sorted(set(map(int, ks)))
    if not ks:
        raise ValueError("Give at least one value of K.")
    for k in ks:
        active_slots(k)
    if genotypes.alleles.size > MAX_GENE_COPIES:
        raise ValueError(
            f"The data have {genotypes.alleles.size:,} gene copies; the limit is "
            f"{MAX_GENE_COPIES:,}. Thin the loci."
        )
    options: dict[str, Any] = {"tolerance": tolerance, "max_evaluations": max_evaluations}
    Options(**options)
    folder = None if out is None else Path(out)
    if folder:
        outputs.claim(
            folder, genotypes, assumptions, ks, int(generator_from(key).integers(2**62)), overwrite
        )
    results: dict[int, jti.Result] = {}
    memberships: dict[int, np.ndarray] = {}
    for k in ks:
        checkpoint = outputs.checkpoint_path(folder, k) if folder else None
        settings = {**options, "progress": progress, "checkpoint": checkpoint, "throw": False}
        results[k] = _evidence(jax.random.fold_in(key, k), genotypes, k, assumptions, settings)
        if results[k].reliable:
            anchor = next(reversed(memberships.values()), None)
            memberships[k] = _memberships(results[k].draws, len(genotypes.alleles), k, anchor)
        on_result(k, results[k])
    failures: dict[Any, Exception] = {
        k: jti.ConvergenceError(result) for k, result in results.items() if not result.reliable
    }
    comparison = jti.Comparison(tuple(ks), results, failures, dict.fromkeys(ks, 1.0))
    if folder:
        outputs.write(folder, genotypes, comparison, memberships)
    return Sweep(comparison, memberships)


def _evidence(
    key: Any, genotypes: Genotypes, k: int, assumptions: Assumptions, settings: dict[str, Any]
) -> jti.Result:
    if k == 1:
        return jti.Result(exact_log_evidence(genotypes, 1, assumptions), 0.0, 0.0)
    if assumptions.admixture:
        return jti.evidence(key, population_model(genotypes, k, assumptions), **settings)
    bound, fits = best_partitions(generator_from(key), genotypes, k, assumptions.concentration)
    model = no_admixture.build(genotypes, k, assumptions.concentration, fits)
    result = jti.evidence(key, model, **settings)
    if result.log_evidence < bound - 4 * result.std_error:
        problem = jti.Problem(
            "missed a partition",
            f"A variational fit proves that log Z is at least {bound:.1f}.",
            "Raise max_evaluations.",
        )
        return replace(result, problems=(*result.problems, problem))
    return result


def _memberships(draws: Any, individuals: int, k: int, anchor: np.ndarray | None) -> np.ndarray:
    """The mean of draws relabelled to agree with it, with columns in the order of `anchor`'s."""
    if k == 1:
        return np.ones((individuals, 1))
    shares = (
        draws["ancestry"][..., :k]
        if isinstance(draws, dict)
        else np.eye(k, dtype=np.float32)[draws]
    )
    mean = shares[-1]
    for _ in range(4):
        mean = sum(aligned(draw, mean).astype(float) for draw in shares) / len(shares)
    return mean if anchor is None else aligned(mean, anchor)
