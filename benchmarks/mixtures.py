"""Gaussian mixtures of the galaxy velocities, for K from 1 to 20.

python -m benchmarks.mixtures
"""

import jax
import numpyro.distributions as dist

import jti
from benchmarks.common import machine, print_header, print_row
from benchmarks.problems import MissingData, read
from jti.apps.mixtures import mixture_model
from jti.results.result import with_error

PRIORS = {"mean": dist.Normal(20, 10), "variance": dist.InverseGamma(3.0, 20.0)}


def main():
    try:
        velocities = read("galaxies.csv") / 1000
    except MissingData as reason:
        return print(f"skipped: {reason}")
    print(machine(), "\n")
    print_header("K", "log Z", "reliable", "seconds")
    for k in range(1, 21):
        model = mixture_model(velocities, k, **PRIORS)
        result = jti.evidence(jax.random.key(k), model, tolerance=0.1, throw=False)
        print_row(
            k, with_error(result.log_evidence, result.std_error), result.reliable, result.seconds
        )


if __name__ == "__main__":
    main()
