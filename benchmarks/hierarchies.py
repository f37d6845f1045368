"""Random hierarchical models whose evidence is exact.

Given its scales, each model is linear and Gaussian, so only two or three scales are integrated
numerically. A seed sets the kind, the strength of the data and whether it is written centred.
"""

import itertools

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample
from scipy import special, stats

import jti
from benchmarks.problems import Problem

KINDS = ("intercepts", "nested", "crossed", "slopes", "series")
MEAN_SCALE = 5.0
SCALE_PRIORS = (
    (dist.HalfNormal(1.0), stats.halfnorm()),
    (dist.HalfCauchy(1.0), stats.halfcauchy()),
    (dist.Exponential(1.0), stats.expon()),
)


def _designs(kind, groups, rng):
    """For each layer of effects, the matrix that takes them to the observations."""
    member = np.repeat(np.arange(groups), 1 if kind == "series" else rng.integers(1, 7, groups))
    own = np.eye(groups)[member]
    if kind == "series":
        return [np.tri(groups)]
    if kind == "nested":
        return [np.eye(groups // 4)[member // 4], own]
    if kind == "crossed":
        return [own, np.eye(8)[rng.integers(8, size=len(member))]]
    if kind == "slopes":
        return [own, own * rng.normal(size=(len(member), 1))]
    return [own]


def _model(y, designs, kind, centred, prior):
    mean, noise = sample("mean", dist.Normal(0, MEAN_SCALE)), sample("noise", prior)
    scales = [sample(f"scale{layer}", prior) for layer in range(len(designs))]
    sizes = [design.shape[1] for design in designs]

    def effects(layer, location=0.0):
        if centred:
            return sample(
                f"effects{layer}", dist.Normal(location, scales[layer]).expand([sizes[layer]])
            )
        return location + scales[layer] * sample(f"z{layer}", dist.Normal().expand([sizes[layer]]))

    if kind == "series" and centred:
        fitted = mean + sample("walk", dist.GaussianRandomWalk(scales[0], sizes[0]))
    elif kind == "series":
        fitted = mean + jnp.cumsum(effects(0))
    elif kind == "nested":
        fitted = designs[1] @ effects(1, jnp.repeat(effects(0, mean), 4))
    else:
        fitted = designs[0] @ effects(0, mean)
        fitted += designs[1] @ effects(1) if len(designs) > 1 else 0
    sample("y", dist.Normal(fitted, noise), obs=y)


def exact_evidence(y, designs, prior):
    """A midpoint rule in the logs of the scales, laid twice so that it fits the posterior."""
    grams = [design @ design.T for design in designs]

    def log_joint(axes):
        values = np.empty([len(axis) for axis in axes])
        for index in itertools.product(*map(range, values.shape[:-1])):
            parts = (np.exp(2 * axis[at]) * gram for axis, at, gram in zip(axes, index, grams))
            spectrum, vectors = np.linalg.eigh(MEAN_SCALE**2 + sum(parts))
            variance = spectrum.clip(0) + np.exp(2 * axes[-1])[:, None]
            values[index] = (
                -(np.log(2 * np.pi * variance) + (y @ vectors) ** 2 / variance).sum(1) / 2
            )
        return values + sum(prior.logpdf(np.exp(logs)) + logs for logs in np.ix_(*axes))

    axes = [np.linspace(-10, 5, 16)] * len(designs) + [np.linspace(-10, 5, 200)]
    heavy = (values := log_joint(axes)) > values.max() - 14
    for place, (axis, rows) in enumerate(zip(axes, np.nonzero(heavy))):
        step = 0.2 if place < len(designs) else 0.04
        axes[place] = np.arange(axis[rows.min()] - 1, axis[rows.max()] + 1, step)
    return special.logsumexp(log_joint(axes)) + sum(np.log(axis[1] - axis[0]) for axis in axes)


def linear_hierarchy(y, designs, kind, centred, prior, twin):
    """Every scale has the `prior`, whose `twin` is SciPy's."""
    model = jti.from_numpyro(_model, y, designs, kind, centred, prior)
    return Problem(model, exact_evidence(y, designs, twin), 1e-3)


def random_hierarchy(seed):
    rng = np.random.default_rng([2027, 1, seed // 2])
    kind, groups = KINDS[seed // 2 % len(KINDS)], int(rng.choice([8, 16, 32]))
    designs = _designs(kind, groups, rng)
    strength = 10 ** rng.uniform(-1, 1)  # of the effects against the noise
    noise = min(0.7, 1 / strength)
    y = rng.normal() + noise * rng.normal(size=len(designs[0]))
    for design in designs:
        y += design @ rng.normal(0, noise * strength * rng.uniform(0.5, 1.5), design.shape[1])
    priors = SCALE_PRIORS[rng.integers(len(SCALE_PRIORS))]
    return linear_hierarchy(y, designs, kind, seed % 2 == 0, *priors)


def many_groups(groups, centred=True, true_spread=1.0):
    """One observation of known noise in each group, so only the spread needs a quadrature."""
    y = 1 + np.random.default_rng(groups).normal(0, np.hypot(1, true_spread), groups)

    def model(y):
        mean, spread = (
            sample("mean", dist.Normal(0, MEAN_SCALE)),
            sample("spread", dist.HalfNormal()),
        )
        if centred:
            effects = sample("effects", dist.Normal(mean, spread).expand([groups]))
        else:
            effects = mean + spread * sample("z", dist.Normal().expand([groups]))
        sample("y", dist.Normal(effects), obs=y)

    spread, step = np.linspace(0, 3, 30_001, retstep=True)
    variance = 1 + spread**2
    within = -((groups - 1) * np.log(2 * np.pi * variance) + groups * y.var() / variance) / 2
    between = stats.norm.logpdf(y.mean(), 0, np.sqrt(MEAN_SCALE**2 + variance / groups))
    terms = within + between - np.log(groups) / 2 + stats.halfnorm.logpdf(spread)
    return Problem(jti.from_numpyro(model, y), special.logsumexp(terms) + np.log(step))
