"""Do the error bars hold? Many seeds on problems with exact answers, stopping rule included.

python -m benchmarks.calibration [--seeds 50] [--budgets]
"""

import argparse
import re

import jax
import numpy as np

import jti
from benchmarks.applied import APPLIED
from benchmarks.common import machine, print_header, print_row
from benchmarks.hierarchies import random_hierarchy
from benchmarks.problems import PROBLEMS, MissingData, random_model
from benchmarks.rugged import random_narrow_mode, random_period_search
from jti.runtime import memory

GENERATORS = {
    "random models": random_model,
    "random hierarchies": random_hierarchy,
    "random period searches": random_period_search,
    "random narrow modes": random_narrow_mode,
}
NAMES = [
    "radiata 1",
    "pima 2",
    "eight schools",
    "regression 4",
    "regression 50",
    "32 dimensions",
    "vague prior",
    "infinite mean",
    "heavy-tailed prior",
    "zero likelihood",
    "plateau",
    "narrow and wide mode",
    "labels",
    "ordered prior",
    "phase transition",
    "centred funnel",
    "two unequal modes",
    "eggbox",
    "shells 10",
    "galaxies 3 pooled",
    *GENERATORS,
    *APPLIED,
]


def study(name, seeds, **options):
    """A row for each seed: error, combined standard error, reliable, evaluations."""
    fixed = None if name in GENERATORS else (PROBLEMS | APPLIED)[name]()
    rows = []
    for seed in seeds:
        problem = fixed or GENERATORS[name](seed)
        key = jax.random.fold_in(jax.random.key(seed), sum(name.encode()))
        result = jti.evidence(key, problem.model, throw=False, **options)
        error = np.hypot(result.std_error, problem.truth_error)
        rows.append(
            (result.log_evidence - problem.truth, error, result.reliable, result.evaluations)
        )
    return np.array(rows)


def report(label, rows):
    errors, bars, _, costs = rows[rows[:, 2] == 1].T
    raised = f"{1 - rows[:, 2].mean():.1%}"
    if len(errors) == 0:
        return print_row(label, len(rows), raised, *["–"] * 6)
    scores = errors / bars
    wrong = int(((np.abs(scores) > 5) & (np.abs(errors) > 0.1)).sum())
    covered = f"{(np.abs(scores) <= 2).mean():.1%}"
    rmse = np.sqrt((errors**2).mean())
    print_row(
        label,
        len(rows),
        raised,
        covered,
        wrong,
        f"{scores.mean():+.2f}",
        f"{np.abs(scores).max():.1f}",
        f"{rmse:.4f}",
        f"{costs.mean():,.0f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--first-seed", type=int, default=20_000)
    parser.add_argument("--only", default="", help="a pattern for the problems' names")
    parser.add_argument("--tolerance", type=float, default=0.05)
    parser.add_argument("--budgets", action="store_true", help="cut the budget ever shorter")
    parser.add_argument(
        "--as-accelerator", action="store_true", help="with a GPU's width and arrays"
    )
    given = parser.parse_args()
    if given.as_accelerator:
        memory.is_accelerator = lambda device: True
    seeds = range(given.first_seed, given.first_seed + given.seeds)
    names = [name for name in NAMES if re.search(given.only, name)]
    print(machine(), end="\n\n")
    print_header(
        "", "runs", "raised", "within 2 SE", "wrong", "mean z", "worst z", "RMSE", "evaluations"
    )
    for budget in (1_000_000, 300_000, 100_000, 30_000, 10_000) if given.budgets else (None,):
        pooled = []
        for name in names:
            limit = {"max_evaluations": budget} if budget else {}
            try:
                pooled.append(study(name, seeds, tolerance=given.tolerance, **limit))
            except MissingData as reason:
                print_row(name, f"skipped: {reason}")
                continue
            if not budget:
                report(name, pooled[-1])
        report(f"budget {budget:,}" if budget else "**pooled**", np.concatenate(pooled))


if __name__ == "__main__":
    main()
