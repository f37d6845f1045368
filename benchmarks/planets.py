"""The EPRV3 evidence challenge (Nelson et al. 2020), and the agreement of jti's seeds on it.

python -m benchmarks.planets --planets 1 2 --seeds 10
python -m benchmarks.planets --planets 3 --priors broad --seeds 5
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jti
from benchmarks.common import machine, parser_for, print_header, print_row, timed
from benchmarks.problems import Problem, normal, read

PERIODS = {
    "narrow": [(39.8107, 44.6684), (11.4815, 12.8825), (10.0, 10.7152)],
    "broad": [(1.25, 1e4)] * 3,
}
# Where the challenge's importance samplers agree. The broad values follow from the narrow ones.
PUBLISHED = {
    (1, "narrow"): (-441.60, 0.01),
    (1, "broad"): (-445.95, 0.02),
    (2, "narrow"): (-390.78, 0.05),
    (2, "broad"): (-398.80, 0.05),
}
ECCENTRICITY_SCALE = 0.2  # of a Rayleigh distribution, cut at 1
NEWTON_STEPS = 5


def _eccentric_anomaly(mean, eccentricity):
    """Only the last of Newton's steps is differentiated, which at the root is exact."""

    def improved(anomaly):
        gap = anomaly - eccentricity * jnp.sin(anomaly) - mean
        return anomaly - gap / (1 - eccentricity * jnp.cos(anomaly))

    start = mean + 0.85 * eccentricity * jnp.sign(jnp.sin(mean))
    root = jax.lax.fori_loop(1, NEWTON_STEPS, lambda _, anomaly: improved(anomaly), start)
    return improved(jax.lax.stop_gradient(root))


def _log_likelihood(params, times, velocities, variances, axes):
    orbit = {name: values[:, None] for name, values in params["orbit"].items()}
    kept = -math.expm1(-0.5 / ECCENTRICITY_SCALE**2)
    e = ECCENTRICITY_SCALE * jnp.sqrt(-2 * jnp.log1p(-kept * orbit["eccentricity quantile"]))
    anomaly = _eccentric_anomaly(2 * math.pi * times / orbit["period"] + orbit["phase"], e)
    across, along = jnp.sqrt(1 - e**2) * jnp.sin(anomaly), (1 - e**2) * jnp.cos(anomaly)
    shape = along * jnp.cos(orbit["periastron"]) - across * jnp.sin(orbit["periastron"])
    signal = ((orbit["1 + amplitude"] - 1) * shape / (1 - e * jnp.cos(anomaly))).sum(0)
    scales = jnp.sqrt(variances + (params["1 + jitter"] - 1) ** 2)
    return normal((velocities - params["offset"] - signal) @ axes, 0, scales).sum()


def planets(count, priors):
    """The star's activity is a fixed Gaussian process, so its covariance is diagonalised once."""
    times, velocities, errors = read("eprv3/rvs_0001.csv").T
    lags = np.subtract.outer(times, times)
    covariance = 3 * np.exp(-2 * np.sin(math.pi * lags / 20) ** 2 - (lags / 50) ** 2 / 2)
    angle = dist.Uniform(0, 2 * math.pi).expand([count])
    prior = {
        "offset": dist.Uniform(-1000, 1000),
        "1 + jitter": dist.LogUniform(1.0, 100.0),
        "orbit": {
            "period": dist.LogUniform(*np.transpose(PERIODS[priors][:count])),
            "1 + amplitude": dist.LogUniform(1.0, 1000.0).expand([count]),
            "eccentricity quantile": dist.Uniform().expand([count]),
            "periastron": angle,
            "phase": angle,
        },
    }
    data = times, velocities, *np.linalg.eigh(covariance + np.diag(errors**2))
    truth = PUBLISHED.get((count, priors), (math.nan, math.nan))
    return Problem(jti.Model(prior, _log_likelihood, data), *truth)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--planets", type=int, nargs="+", default=[1, 2], choices=[1, 2, 3])
    parser.add_argument("--priors", nargs="+", default=list(PERIODS), choices=PERIODS)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    given = parser.parse_args()
    print(machine(), end="\n\n")
    print_header("planets", "priors", "seed", "published", "log Z", "reliable", "seconds")
    seeds = range(given.first_seed, given.first_seed + given.seeds)
    for count, priors, seed in itertools.product(given.planets, given.priors, seeds):
        problem = planets(count, priors)
        result, seconds = timed(jti.evidence, jax.random.key(seed), problem.model, throw=False)
        found = f"{result.log_evidence:.3f} ± {result.std_error:.3f}"
        print_row(count, priors, seed, f"{problem.truth:.2f}", found, result.reliable, seconds)


if __name__ == "__main__":
    main()
