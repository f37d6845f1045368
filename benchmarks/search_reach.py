"""How often a narrow mode is counted, by its place, its width, the dimension and the prior.

python -m benchmarks.search_reach [--seeds 10]
"""

import argparse
import itertools
import math

import jax

import jti
from benchmarks.common import machine, print_header, print_row
from benchmarks.problems import bumps
from benchmarks.rugged import in_a_box

SIZES, RATIOS, PRIOR_SCALE = (2, 3, 5, 10, 20), (3, 10, 30), 5
# Each coordinate of the narrow mode's centre. The wide mode is a standard normal.
PLACES = {"on the flank": lambda size: 3 / math.sqrt(size), "apart": lambda size: 4.0}


def is_counted(case, seed):
    result = jti.evidence(jax.random.key(seed), case.model, throw=False)
    return result.reliable and abs(result.log_evidence - case.truth) < 4 * result.std_error


def two_modes(prior, size, centre, ratio):
    """Of about the same mass."""
    # This makes up for a normal prior's fall.
    weight = math.exp(size * centre**2 / PRIOR_SCALE**2 / 2) if prior == "normal" else 1
    case = bumps(size, PRIOR_SCALE, [1, weight], [0, centre], [1, 1 / ratio])
    return case if prior == "normal" else in_a_box(case, 2.0 * PRIOR_SCALE)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = range(parser.parse_args().seeds)
    print(machine(), end="\n\n")
    titles = (f"{place}, {ratio} ×" for place in PLACES for ratio in RATIOS)
    print_header("prior", "dimensions", *titles)
    for prior, size in itertools.product(("normal", "uniform"), SIZES):
        cells = []
        for place, ratio in itertools.product(PLACES.values(), RATIOS):
            case = two_modes(prior, size, place(size), ratio)
            cells.append(f"{sum(is_counted(case, seed) for seed in seeds) / len(seeds):.0%}")
        print_row(prior, size, *cells)


if __name__ == "__main__":
    main()
