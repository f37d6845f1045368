"""Multilevel and latent-state models of public data, whose evidence a quadrature gives."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample
from scipy import special, stats

import jti
from benchmarks.hierarchies import MEAN_SCALE, exact_evidence, linear_hierarchy
from benchmarks.problems import Problem, bananas, product_sheet, read

HALF_NORMAL = dist.HalfNormal(1.0), stats.halfnorm()


def radon(centred=True):
    """Gelman and Hill's county intercepts."""
    y, _, county = read("radon.csv").T
    members = (county[:, None] == np.unique(county)).astype(float)

    def model(y, member):
        mean, noise = sample("mean", dist.Normal(0, MEAN_SCALE)), sample("noise", dist.HalfNormal())
        scale, shape = sample("scale", dist.HalfNormal()), members.shape[1:]
        if centred:
            levels = sample("levels", dist.Normal(mean, scale).expand(shape))
        else:
            levels = mean + scale * sample("z", dist.Normal().expand(shape))
        sample("y", dist.Normal(levels[member], noise), obs=y)

    truth = exact_evidence(y, [members], stats.halfnorm())
    return Problem(jti.from_numpyro(model, y, members.argmax(1)), truth, 1e-3)


def sleep_study(centred=True):
    """An intercept and a slope for each of the subjects of Belenky et al. (2003)."""
    reaction, day, subject = read("sleepstudy.csv").T
    members = (subject[:, None] == np.unique(subject)).astype(float)
    designs = [members, members * day[:, None] / 9]
    return linear_hierarchy(reaction / 100, designs, "slopes", centred, *HALF_NORMAL)


def nile(centred=True):
    """The river's yearly flow, as a random walk seen with noise."""
    y = (read("nile.csv")[:, 1] - 900) / 100
    return linear_hierarchy(y, [np.tri(len(y))], "series", centred, *HALF_NORMAL)


def volatility(days=150):
    """Returns whose log scale is a random walk. Given its step, a filter on a grid is exact."""
    y = read("sp500.csv")[:days]

    def model(y):
        walk = dist.GaussianRandomWalk(sample("step", dist.LogNormal(-2.5, 0.5)), days)
        sample("y", dist.Normal(0, jnp.exp(sample("log_scale", walk))), obs=y)

    (levels, gap), (steps, stride) = (
        np.linspace(*span, retstep=True) for span in [(-3, 2, 1001), (-4.5, -0.5, 41)]
    )
    seen = stats.norm.pdf(y[:, None], 0, np.exp(levels))

    def filtered(step):
        moves, total = gap * stats.norm.pdf(levels[:, None], levels, step), 0.0
        belief = gap * stats.norm.pdf(levels, 0, step)
        for likelihood in seen:
            total += np.log(chance := belief @ likelihood)
            belief = moves @ (belief * likelihood / chance)
        return total

    terms = [filtered(step) for step in np.exp(steps)] + stats.norm.logpdf(steps, -2.5, 0.5)
    return Problem(jti.from_numpyro(model, y), special.logsumexp(terms) + np.log(stride), 1e-3)


def sparse_means(size=30):
    """The horseshoe of Carvalho, Polson and Scott (2010), centred, on generated data."""
    rng = np.random.default_rng(size)
    y = rng.normal(size=size) + np.where(rng.random(size) < 0.15, 5.0, 0.0)

    def model(y):
        overall = sample("overall", dist.HalfCauchy())
        own = sample("own", dist.HalfCauchy().expand([size]))
        sample("y", dist.Normal(sample("means", dist.Normal(0, overall * own))), obs=y)

    logs, step = np.linspace(-18, 18, 361, retstep=True)
    masses = step / (np.pi * np.cosh(logs))  # the log of a half-Cauchy variable
    spreads = np.sqrt(1 + np.exp(2 * np.add.outer(logs, logs)))
    given = np.log(stats.norm.pdf(y[:, None, None], 0, spreads) @ masses).sum(0)
    return Problem(jti.from_numpyro(model, y), special.logsumexp(given, b=masses), 1e-3)


APPLIED = {
    **{
        f"{name}, {form}": partial(build, form == "centred")
        for name, build in [("radon", radon), ("sleep study", sleep_study), ("Nile", nile)]
        for form in ("centred", "non-centred")
    },
    "volatility": volatility,
    "horseshoe": sparse_means,
    "ridge": partial(product_sheet, 2, 0.005),
    "bananas": partial(bananas, 8, 0.07),
}
