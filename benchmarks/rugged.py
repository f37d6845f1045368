"""Period searches and narrow modes whose evidence is exact, and generators of their relatives."""

import math

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special, stats

import jti
from benchmarks.problems import Problem, bumps, gaussian_likelihood

VISITS, DAYS, SCALE = 36, 800, 3.0  # the scale is that of every linear coefficient's prior
SHORTEST, LONGEST = 0.5, 400.0


def _nightly(rng, nights=DAYS):
    return rng.choice(nights, VISITS, replace=False) - DAYS / 2 + rng.normal(0, 0.05, VISITS)


CADENCES = {
    "nightly": _nightly,
    "seasonal": lambda rng: _nightly(rng, np.flatnonzero(np.arange(DAYS) % 365 < 100)),
    "irregular": lambda rng: rng.uniform(-DAYS / 2, DAYS / 2, VISITS),
}


def _sinusoid_likelihood(params, times, powers, y):
    angles = 2 * math.pi * times / params["period"] + params.get("phase", 0.0)
    trend = powers @ params["trend"] if "trend" in params else 0.0
    return gaussian_likelihood(y, params["amplitude"] * jnp.cos(angles) + trend, 1)


def period_search(seed, period, amplitude=2.0, size=3, cadence="nightly"):
    """A sinusoid with `size` parameters: a known phase at 2, and a polynomial trend above 3.

    The quadratures and the trend have independent normal priors, so given the period it is a
    regression.
    """
    rng = np.random.default_rng([2027, 2, seed])
    times, phase = CADENCES[cadence](rng), rng.uniform(0, 6) * (size > 2)
    y = amplitude * np.cos(2 * math.pi * times / period + phase) + rng.normal(size=VISITS)
    powers = np.vander(2 * times / DAYS, max(size - 3, 0))
    y += powers @ rng.normal(size=powers.shape[1])
    (frequencies, step), terms = np.linspace(1 / LONGEST, 1 / SHORTEST, 200_001, retstep=True), []
    for part in np.array_split(frequencies, 20):
        angles = 2 * math.pi * part[:, None] * times
        columns = np.broadcast_arrays(np.cos(angles), np.sin(angles), *powers.T)
        design = SCALE * np.stack(columns[: size - 1], 1)
        precision = design @ design.swapaxes(1, 2) + np.eye(size - 1)
        projected = design @ y[:, None]
        explained = (projected * np.linalg.solve(precision, projected)).sum((1, 2))
        terms.append((explained - np.linalg.slogdet(precision)[1]) / 2 - np.log(part))
    truth = stats.norm.logpdf(y).sum() + special.logsumexp(np.concatenate(terms))
    truth += math.log(step / math.log(LONGEST / SHORTEST))
    prior = {"period": dist.LogUniform(SHORTEST, LONGEST), "amplitude": dist.Normal(0, SCALE)}
    if size > 2:
        prior["amplitude"] = dist.Weibull(SCALE * math.sqrt(2), 2.0)
        prior["phase"] = dist.Uniform(0, 2 * math.pi)
    if size > 3:
        prior["trend"] = dist.Normal(0, SCALE).expand([size - 3])
    return Problem(jti.Model(prior, _sinusoid_likelihood, (times, powers, y)), truth, 1e-4)


def random_period_search(seed):
    rng = np.random.default_rng([2027, 3, seed])
    period, amplitude = np.exp(rng.uniform(np.log([0.6, 1.2]), np.log([200, 4])))
    return period_search(seed, period, amplitude, 2 + seed % 5, rng.choice(list(CADENCES)))


def in_a_box(problem, half_width):
    """`bumps` under a uniform prior, whose logit makes no mode Gaussian and every tail heavy."""
    log_weights, centres, scales = problem.model.args
    inside = stats.norm.cdf(half_width, [centres, -centres], scales[:, None]).sum(0) - 1
    truth = special.logsumexp(log_weights + np.log(inside / (2 * half_width)).sum(1))
    prior = dist.Uniform(-half_width, half_width).expand(centres.shape[1:])
    return Problem(jti.Model(prior, problem.model.log_likelihood, problem.model.args), truth)


def random_narrow_mode(seed):
    """A mode 5 to 12 times narrower than a wide one, and 3 to 5 of its widths from it."""
    rng, size = np.random.default_rng([2027, 4, seed]), 2 + seed % 5
    direction = rng.normal(size=size)
    centre = rng.uniform(3, 5) * direction / np.linalg.norm(direction)
    share = rng.uniform(0.3, 0.9)
    return bumps(size, 5, [1 - share, share], [0 * centre, centre], [1, 1 / rng.uniform(5, 12)])
