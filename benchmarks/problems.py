"""Models whose evidence is known from a closed form, quadrature or a publication."""

import math
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln, logsumexp
from scipy import integrate, special, stats

import jti


@dataclass(frozen=True)
class Problem:
    model: jti.Model
    truth: float
    truth_error: float = 1e-6  # the reference's own standard error and rounding


class MissingData(Exception):
    pass


def public_file(name):
    path = Path(os.environ.get("JTI_DATA", "")) / name
    if "JTI_DATA" not in os.environ or not path.exists():
        raise MissingData(f"needs {name} in the folder that JTI_DATA names")
    return path


def read(name):
    return np.loadtxt(public_file(name), delimiter=",", skiprows=1)


def normal(value, mean, scale):
    return -0.5 * ((value - mean) / scale) ** 2 - jnp.log(scale) - 0.5 * math.log(2 * math.pi)


def gaussian_likelihood(x, mean, scale):
    return jnp.sum(normal(x, mean, scale))


def gaussian(size=1, prior_scale=10.0, observed=0.0, noise=1.0):
    prior = dist.Normal(0.0, prior_scale).expand([size])
    truth = size * stats.norm.logpdf(observed, 0, math.hypot(prior_scale, noise))
    return Problem(jti.Model(prior, gaussian_likelihood, (observed, noise)), truth)


# Real data


def _radiata_likelihood(params, x, y):
    # The conjugate prior makes the coefficients' scale depend on the precision.
    scale = params["precision"] ** -0.5
    intercept = 3000 + params["coef"][0] * scale / math.sqrt(0.06)
    slope = 185 + params["coef"][1] * scale / math.sqrt(6)
    return jnp.sum(normal(y, intercept + slope * x, scale))


def radiata(covariate):
    data = read("radiata_pine_row9_variant.csv")
    x = data[:, covariate] - data[:, covariate].mean()
    prior = {"precision": dist.Gamma(3.0, 180000.0), "coef": dist.Normal(0, 1).expand([2])}
    truth = {1: -310.128286, 2: -301.704602}[covariate]
    return Problem(jti.Model(prior, _radiata_likelihood, (x, data[:, 0])), truth)


def logistic_likelihood(coef, design, y):
    logits = design @ coef
    return jnp.sum(y * logits - jnp.logaddexp(0, logits))


def _with_intercept(columns, ddof):
    scaled = (columns - columns.mean(0)) / columns.std(0, ddof=ddof)
    return np.column_stack([np.ones(len(columns)), scaled])


def pima(with_age):
    data = read("pima.csv")
    design = _with_intercept(data[:, [0, 1, 4, 5, 6][: 4 + with_age]], ddof=1)
    prior = dist.Normal(0, 10).expand([design.shape[1]])
    truth = (-259.8576, 1.1e-4) if with_age else (-257.233, 1.1e-3)
    return Problem(jti.Model(prior, logistic_likelihood, (design, data[:, 7])), *truth)


def german_credit():
    data = read("german_credit.csv")
    design = data[:, 1:]
    rows, size = design.shape
    covariance = math.pi**2 * rows / (3 * size) * np.linalg.inv(design.T @ design)
    prior = dist.MultivariateNormal(np.zeros(size), scale_tril=np.linalg.cholesky(covariance))
    return Problem(jti.Model(prior, logistic_likelihood, (design, data[:, 0])), -517.920, 0.004)


def sonar():
    data = read("sonar.csv")
    args = _with_intercept(data[:, 1:], ddof=0), data[:, 0]
    return Problem(
        jti.Model(dist.Normal(0, 1).expand([61]), logistic_likelihood, args), -108.385, 0.012
    )


def mixture_likelihood(params, y):
    parts = jnp.log(params["weight"]) + normal(
        y[:, None], params["mean"], params["variance"] ** 0.5
    )
    return jnp.sum(logsumexp(parts, axis=1))


def galaxy_model(components, variances):
    prior = {
        "weight": dist.Dirichlet(np.ones(components)),
        "mean": dist.Normal(20, 10).expand([components]),
        "variance": dist.InverseGamma(3.0, 20.0).expand([variances]),
    }
    return jti.Model(prior, mixture_likelihood, (read("galaxies.csv") / 1000,))


def galaxies(components, variances):
    truth = {(2, 1): (-239.763, 0.002), (3, 1): (-226.812, 0.002), (3, 3): (-226.787, 0.007)}
    return Problem(galaxy_model(components, variances), *truth[components, variances])


def _cox_likelihood(field, counts):
    return jnp.sum(counts * field - jnp.exp(field) / counts.size)


def cox_process():
    cells = read("finnish_pines_counts_30.csv")
    distance = np.linalg.norm(cells[:, None, :2] - cells[None, :, :2], axis=-1)
    factor = np.linalg.cholesky(1.91 * np.exp(-33 * distance / 30))
    prior = dist.MultivariateNormal(np.full(900, math.log(126) - 1.91 / 2), scale_tril=factor)
    return Problem(jti.Model(prior, _cox_likelihood, (cells[:, 2],)), 497.621, 0.003)


SCHOOLS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def _schools_likelihood(params, y, errors):
    return gaussian_likelihood(params["mu"] + jnp.exp(params["log_tau"]) * params["z"], y, errors)


def eight_schools():
    prior = {
        "mu": dist.Normal(0, 5),
        "log_tau": dist.Normal(1.5, 1),
        "z": dist.Normal(0, 1).expand([8]),
    }
    return Problem(jti.Model(prior, _schools_likelihood, SCHOOLS), -31.2157, 5e-5)


def _funnel_log_prob(x, *_):
    return (
        normal(x[0], 0, 5) + normal(x[1], 1.5, 1) + gaussian_likelihood(x[2:], x[0], jnp.exp(x[1]))
    )


def _funnel_sample(key, *_):
    z = jax.random.normal(key, (10,))
    mu, log_tau = 5 * z[0], 1.5 + z[1]
    return jnp.concatenate([jnp.stack([mu, log_tau]), mu + jnp.exp(log_tau) * z[2:]])


def _funnel_likelihood(x, y, errors):
    return gaussian_likelihood(x[2:], y, errors)


def centred_funnel():
    prior = jti.Prior(_funnel_log_prob, _funnel_sample)
    return Problem(jti.Model(prior, _funnel_likelihood, SCHOOLS), -31.2157, 5e-5)


# Generated data


def _log_integral(log_integrand, low, high):
    grid = np.linspace(low, high, 20001)
    values = log_integrand(grid)
    return values.max() + math.log(integrate.simpson(np.exp(values - values.max()), x=grid))


def _regression_likelihood(params, design, y):
    return gaussian_likelihood(y, design @ params["coef"], jnp.exp(params["log_sigma"]))


def regression(size, rows, seed=0):
    rng = np.random.default_rng(seed)
    design = rng.normal(size=(rows, size)) + rng.normal(0, 0.8, (rows, 1))
    y = design @ rng.normal(size=size) + rng.normal(0, 0.7, rows)
    axes, singular, _ = np.linalg.svd(design, full_matrices=False)
    along = axes.T @ y

    def marginal(log_sigma):
        noise = np.exp(2 * log_sigma)
        explained = stats.norm.logpdf(along, 0, np.sqrt(4 * singular**2 + noise[:, None])).sum(1)
        rest = (rows - size) * np.log(2 * math.pi * noise) + (y @ y - along @ along) / noise
        return explained - rest / 2 + stats.norm.logpdf(log_sigma)

    prior = {"coef": dist.Normal(0, 2).expand([size]), "log_sigma": dist.Normal(0, 1)}
    return Problem(
        jti.Model(prior, _regression_likelihood, (design, y)), _log_integral(marginal, -3, 2)
    )


def _bumps_likelihood(x, log_weights, centres, scales):
    return logsumexp(log_weights + normal(x, centres, scales[:, None]).sum(1))


def bumps(size, prior_scale, weights, centres, scales):
    """A likelihood of isotropic Gaussian bumps."""
    centres = np.broadcast_to(np.reshape(centres, (len(weights), -1)), (len(weights), size))
    spreads = np.hypot(prior_scale, scales)[:, None]
    truth = special.logsumexp(stats.norm.logpdf(centres, 0, spreads).sum(1), b=weights)
    args = np.log(weights), centres.astype(float), np.array(scales, float)
    return Problem(
        jti.Model(dist.Normal(0, prior_scale).expand([size]), _bumps_likelihood, args), truth
    )


def _ellipsoids_likelihood(x, heights, centres, whiteners):
    return logsumexp(heights - 0.5 * (jnp.einsum("kij,kj->ki", whiteners, x - centres) ** 2).sum(1))


def random_model(seed):
    """1 to 5 correlated modes in 2, 5 or 12 dimensions, in units from 1e-6 to 1e6."""
    rng = np.random.default_rng([2027, seed])
    size, count = rng.choice([2, 5, 12]), rng.integers(1, 6)
    units = 10 ** rng.uniform(-6, 6, size)
    narrowness = 10 ** rng.uniform(-3, -0.7)
    centres = rng.normal(size=(5, size))
    masses = np.log(rng.dirichlet(np.full(5, 2.0)))
    heights, whiteners = np.full(5, -1e3), np.zeros((5, size, size))
    for index in range(5):
        scales = narrowness * 10 ** (rng.uniform(-0.2, 0.2) + rng.uniform(-0.5, 0.5, size))
        factor = stats.ortho_group.rvs(size, random_state=rng) * scales
        whiteners[index] = np.linalg.inv(factor) / units
        spread = np.eye(size) + factor @ factor.T
        overlap = stats.multivariate_normal.logpdf(centres[index], cov=spread)
        heights[index] = masses[index] - overlap - np.log(scales * math.sqrt(2 * math.pi)).sum()
    heights[count:] = -np.inf  # unused modes keep the shapes, and so the compilation, the same
    model = jti.Model(
        dist.Normal(0, units), _ellipsoids_likelihood, (heights, centres * units, whiteners)
    )
    return Problem(model, special.logsumexp(masses[:count]))


def _eggbox_likelihood(x):
    return (2 + jnp.cos(x[0] / 2) * jnp.cos(x[1] / 2)) ** 5


def eggbox():
    return Problem(
        jti.Model(dist.Uniform(0, 10 * math.pi).expand([2]), _eggbox_likelihood), 235.855940
    )


def _many_factors_likelihood(x, noise):
    return normal(5.0, x.prod(), noise)


def product_sheet(size, noise):
    """Only the product is measured. Minus the log of a uniform's product is a Gamma variable."""
    products, step = np.linspace(5 - 10 * noise, 5 + 10 * noise, 2001, retstep=True)
    log_density = stats.gamma.logpdf(np.log(10.0**size / products), size) - np.log(products)
    truth = special.logsumexp(stats.norm.logpdf(5, products, noise) + log_density) + np.log(step)
    prior = dist.Uniform(0.0, 10.0).expand([size])
    return Problem(jti.Model(prior, _many_factors_likelihood, (noise,)), truth)


def _ring_likelihood(x, noise):
    return normal(2.0, jnp.linalg.norm(x), noise)


def ring(size, noise):
    radii, step = np.linspace(2 - 10 * noise, 2 + 10 * noise, 2001, retstep=True)
    terms = stats.norm.logpdf(2, radii, noise) + stats.chi.logpdf(radii, size)
    model = jti.Model(dist.Normal().expand([size]), _ring_likelihood, (noise,))
    return Problem(model, special.logsumexp(terms) + np.log(step))


def _banana_likelihood(x, rotation, noise):
    along, across = (rotation @ x).reshape(2, -1)
    return normal(1.0, along, 0.7).sum() + normal(along**2, across, noise).sum()


def bananas(pairs, noise):
    """Rosenbrock's valleys, turned so that no coordinate shows one."""
    along, step = np.linspace(-8, 8, 4001, retstep=True)
    terms = stats.norm.logpdf(1, along, 0.7) + stats.norm.logpdf(along, 0, 5)
    terms += stats.norm.logpdf(along**2, 0, np.hypot(5, noise))
    rotation = stats.special_ortho_group.rvs(2 * pairs, random_state=pairs)
    model = jti.Model(dist.Normal(0, 5).expand([2 * pairs]), _banana_likelihood, (rotation, noise))
    return Problem(model, pairs * (special.logsumexp(terms) + np.log(step)))


def _two_ways_likelihood(x, centre, scale):
    return jnp.sum(jnp.logaddexp(normal(x, centre, scale), normal(x, -centre, scale)))


def bimodal_product(size, centre=1.0, scale=0.25):
    """Every coordinate has two modes, so the modes cannot be listed."""
    truth = size * (math.log(2) + stats.norm.logpdf(centre, 0, math.hypot(1, scale)))
    prior = dist.Normal(0, 1).expand([size])
    return Problem(jti.Model(prior, _two_ways_likelihood, (centre, scale)), truth)


def _uneven_likelihood(x, log_weights, centres, scales):
    return logsumexp(log_weights + normal(x, centres, scales), 0).sum()


def uneven_product(size, seed=0):
    """Every coordinate has two modes, of its own weights, places and widths."""
    rng = np.random.default_rng(seed)
    log_weights = np.log(rng.dirichlet([4, 4], size).T)
    centres, scales = (
        [[1], [-1]] * rng.uniform(0.5, 1.5, (2, size)),
        rng.uniform(0.05, 0.2, (2, size)),
    )
    terms = log_weights + stats.norm.logpdf(centres, 0, np.hypot(1, scales))
    model = jti.Model(
        dist.Normal(0, 1).expand([size]), _uneven_likelihood, (log_weights, centres, scales)
    )
    return Problem(model, special.logsumexp(terms, 0).sum())


def _cauchy_likelihood(x, centres):
    return dist.Cauchy(centres, 0.1).log_prob(x).sum()


def cauchy_product(size, seed=0):
    """Heavy tails in every coordinate, of both the prior and the likelihood."""
    centres = np.random.default_rng(seed).normal(0, 2, size)
    model = jti.Model(dist.Cauchy(0, 3).expand([size]), _cauchy_likelihood, (centres,))
    return Problem(model, stats.cauchy.logpdf(centres, 0, 3.1).sum())


def _shells_likelihood(x):
    radii = jnp.sqrt((x[0] - jnp.array([-3.5, 3.5])) ** 2 + jnp.sum(x[1:] ** 2))
    return logsumexp(normal(radii, 2, 0.1))


def shells(size):
    sphere = math.log(2) + size / 2 * math.log(math.pi) - math.lgamma(size / 2)
    radial = _log_integral(lambda r: (size - 1) * np.log(r) + stats.norm.logpdf(r, 2, 0.1), 1, 4)
    truth = math.log(2) + sphere + radial - size * math.log(12)
    return Problem(jti.Model(dist.Uniform(-6, 6).expand([size]), _shells_likelihood), truth, 5e-5)


# Small models, one for each kind of fault


def _simple(prior, log_likelihood, truth, *args):
    return lambda: Problem(jti.Model(prior(), log_likelihood, args), truth)


def _half_line(x, outside):
    return jnp.where(x > 0, normal(0, x, 1), outside)


def _labels(means):
    y = jnp.array([-5.0, -5, 5, 5])[:, None]
    return jnp.sum(logsumexp(normal(y, means, 1), axis=1) - math.log(2))


def _ordered_prior():
    return jti.Prior(_ordered_log_prob, _ordered_sample)


def _ordered_log_prob(x, *_):
    return jnp.where(jnp.all(jnp.diff(x) > 0), gaussian_likelihood(x, 0, 1), -jnp.inf)


def _ordered_sample(key, *_):
    return jnp.sort(jax.random.normal(key, (3,)))


def _unnormalised_prior():
    return jti.Prior(_raised_log_prob, _wide_sample)


def _raised_log_prob(x, *_):
    return normal(x, 0, 10) + 5


def _wide_sample(key, *_):
    return 10 * jax.random.normal(key)


_standard = partial(dist.Normal, 0, 1)

HARD = {
    "32 dimensions": partial(gaussian, 32),
    "1000 dimensions": partial(gaussian, 1000),
    "vague prior": partial(gaussian, prior_scale=1e4),
    "infinite mean": _simple(partial(dist.HalfNormal, 1), lambda s: normal(1, 0, s), -2.009794),
    "heavy-tailed prior": _simple(
        partial(dist.Cauchy, 0, 1), gaussian_likelihood, -2.640688, 2.0, 0.5
    ),
    "zero likelihood": _simple(_standard, _half_line, -1.958659, -math.inf),
    **{
        f"sentinel {value:g}": _simple(_standard, _half_line, -1.958659, value)
        for value in (-1e10, -1e30, -1e100, -1e300)
    },
    "plateau": _simple(
        lambda: dist.Uniform(-3, 3).expand([2]),
        lambda x: jnp.where(jnp.sum(x**2) < 1, math.log(10), 0.0),
        0.579641,
    ),
    "constant likelihood": _simple(partial(dist.Cauchy, 0, 1), lambda x: -3.5, -3.5),
    "narrow and wide mode": partial(bumps, 1, 10, [0.5, 0.5], [5, -5], [0.1, 1]),
    "labels": _simple(lambda: dist.Normal(0, 5).expand([2]), _labels, -10.667413),
    "ordered prior": _simple(_ordered_prior, gaussian_likelihood, -3.796536, 0.0, 1.0),
    "unnormalised prior": _simple(_unnormalised_prior, gaussian_likelihood, -3.226499, 0.0, 1.0),
    "jacobian": _simple(
        partial(dist.Exponential, 1),
        lambda rate: 3 * jnp.log(rate) - rate - gammaln(4.0),
        -2.772589,
    ),
    "prior far from data": partial(gaussian, prior_scale=0.5, observed=100.0, noise=0.5),
    "large log likelihood": _simple(
        partial(dist.Normal, 0, 10), lambda x: normal(0, x, 1) - 1.4e6, -1400003.226499
    ),
    "phase transition": partial(bumps, 10, 1, [1, 2.950595], [0, 0], [0.5, 0.01]),
    "centred funnel": centred_funnel,
    "two unequal modes": partial(bumps, 10, 1, [0.7, 0.3], [0.6, -0.6], [0.1, 0.15]),
    "eggbox": eggbox,
    **{f"shells {size}": partial(shells, size) for size in (2, 10, 30)},
    "galaxies 2": partial(galaxies, 2, 1),
    "galaxies 3 pooled": partial(galaxies, 3, 1),
    "galaxies 3": partial(galaxies, 3, 3),
}

REGULAR = {
    "radiata 1": partial(radiata, 1),
    "radiata 2": partial(radiata, 2),
    "pima 1": partial(pima, False),
    "pima 2": partial(pima, True),
    "german credit": german_credit,
    "eight schools": eight_schools,
    "sonar": sonar,
    "regression 4": partial(regression, 3, 50),
    "regression 50": partial(regression, 49, 200),
}


def _poisson_likelihood(params, counts):
    rates = params["level"] + params["spread"] * params["z"]
    return jnp.sum(counts * rates - jnp.exp(rates) - gammaln(counts + 1))


def poisson_hierarchy():
    rng = np.random.default_rng(5)
    counts = rng.poisson(np.exp(1 + 0.5 * rng.normal(size=20))).astype(float)
    nodes, weights = special.roots_hermitenorm(120)
    level, spread = np.linspace(-3, 4, 281), np.linspace(0, 4, 201)
    rates = np.exp(level[:, None, None] + spread[:, None] * nodes)
    values = stats.norm.logpdf(level, 0, 2)[:, None] + stats.halfnorm.logpdf(spread)
    for count, times in zip(*np.unique(counts, return_counts=True)):
        values = values + times * np.log(stats.poisson.pmf(count, rates) @ weights / weights.sum())
    truth = math.log(integrate.simpson(integrate.simpson(np.exp(values), x=spread), x=level))
    prior = {
        "level": dist.Normal(0, 2),
        "spread": dist.HalfNormal(1),
        "z": dist.Normal(0, 1).expand([20]),
    }
    return Problem(jti.Model(prior, _poisson_likelihood, (counts,)), truth, 1e-4)


def _log_gamma_likelihood(point):
    x, y = (30 * (value - jnp.array([1 / 3, 2 / 3])) for value in point)
    return logsumexp(x - jnp.exp(x)) + logsumexp(normal(y, 0, 1)) + 2 * math.log(15)


def log_gamma():
    return Problem(jti.Model(dist.Uniform(0, 1).expand([2]), _log_gamma_likelihood), 0.0, 3e-5)


# No default was tuned on these.
HELD_OUT = {
    "poisson hierarchy": poisson_hierarchy,
    "log-gamma": log_gamma,
    "regression 16": partial(regression, 15, 2000, seed=3),
}

PROBLEMS = {**REGULAR, **HARD, **HELD_OUT, "cox process": cox_process}
