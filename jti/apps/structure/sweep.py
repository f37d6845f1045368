"""The evidence and the memberships for a range of K."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jti
from jti.apps.slots import active_slots
from jti.apps.structure import no_admixture, outputs
from jti.apps.structure.assumptions import Assumptions
from jti.apps.structure.exact import exact_log_evidence
from jti.apps.structure.folders import Folder, claimed
from jti.apps.structure.genotypes import Genotypes
from jti.apps.structure.models import population_model
from jti.apps.structure.partitions import aligned
from jti.apps.structure.rivals import Rivals, find_rivals
from jti.support.budgets import PerUsualBatch
from jti.support.progress import status
from jti.support.validation import generator_from, require_positive

TOLERANCE = 0.1
MAX_SWEEPS = PerUsualBatch(2_000_000)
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
    key: jax.Array,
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
        overwrite: Whether to replace another run's results in `out`. The same run still resumes.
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
    for name, value in options.items():
        require_positive(name, value)
    if not isinstance(progress, bool | None):
        raise ValueError(f"progress must be True, False or None, not {progress!r}.")
    if not jax.enable_x64.value:
        raise ValueError(
            'jti needs float64. Before making any array, add jax.config.update("jax_enable_x64", '
            "True)."
        )
    options.update(progress=progress, throw=False)
    seed = int(generator_from(key).integers(2**62))
    results: dict[int, jti.Result] = {}
    memberships: dict[int, np.ndarray] = {}
    with ExitStack() as stack:
        folder = None
        if out is not None:
            claim = claimed(Path(out), genotypes, assumptions, ks, seed, overwrite)
            folder = stack.enter_context(claim)
        for k in ks:
            own_key = jax.random.fold_in(key, k)
            results[k] = _evidence(own_key, genotypes, k, assumptions, folder, options)
            if results[k].reliable:
                anchor = next(reversed(memberships.values()), None)
                memberships[k] = _memberships(results[k].draws, len(genotypes.alleles), k, anchor)
            on_result(k, results[k])
        failures: dict[Any, Exception] = {
            k: jti.ConvergenceError(result) for k, result in results.items() if not result.reliable
        }
        comparison = jti.Comparison(tuple(ks), results, failures, dict.fromkeys(ks, 1.0))
        if folder:
            with status("Writing tables and pictures", progress):
                outputs.write(folder.path, genotypes, comparison, memberships)
    return Sweep(comparison, memberships)


def _evidence(
    key: jax.Array,
    genotypes: Genotypes,
    k: int,
    assumptions: Assumptions,
    folder: Folder | None,
    options: dict[str, Any],
) -> jti.Result:
    if k == 1:
        with status("K = 1: closed form", options["progress"]):
            return jti.Result(exact_log_evidence(genotypes, 1, assumptions), 0.0, 0.0)
    if assumptions.admixture:
        with status(f"K = {k}: building the model", options["progress"]):
            model, rivals = population_model(genotypes, k, assumptions), Rivals(-np.inf)
    else:
        with status(f"K = {k}: searching for partitions", options["progress"]):
            rivals = find_rivals(generator_from(key), genotypes, k, assumptions.concentration)
            model = no_admixture.build(genotypes, k, assumptions.concentration, rivals.fits)
    run = partial(jti.evidence, key, model, **options)
    result = folder.resume(k, run) if folder else run()
    return replace(result, problems=(*result.problems, *rivals.problems(result)))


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
