"""Holding a traced prior's sampler and density against each other, without running the engine."""

import itertools

import jax
import numpy as np
from scipy import special, stats

from jti.model.density import trace_model

DRAWS = 2**13
# The edges of the proposal's bins, as quantiles of the draws: finer in the tails.
LEVELS = special.expit(np.linspace(-6, 6, 49))


class Traced:
    """A model's functions, on batches of states."""

    def __init__(self, model):
        self.density, self.data = trace_model(model, np.dtype(float))

    def _map(self, function, batch):
        mapped = jax.vmap(lambda row: function(self.data, row))
        quick = {"xla_backend_optimization_level": 0}
        return jax.tree.map(np.asarray, jax.jit(mapped, compiler_options=quick)(batch))

    def sample(self, count=DRAWS):
        return self._map(self.density.sample, jax.random.split(jax.random.key(0), count))

    def log_prior(self, states):
        return self._map(self.density.log_prior, states)

    def log_likelihood(self, states):
        return self._map(self.density.log_likelihood, states)

    def evaluate(self, states):
        return self.log_prior(states), self.log_likelihood(states)

    def report(self, states):
        return self._map(self.density.report, states)

    def on_grid(self, *axes):
        """States on a grid, and the log of the evidence in each one's cell."""
        states = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))
        widths = np.meshgrid(*map(np.gradient, axes), indexing="ij")
        with np.errstate(all="ignore"):
            return states, sum(self.evaluate(states)) + np.log(widths).sum(0).ravel()

    def log_evidence(self, *axes):
        """By quadrature, on the given axes or on one that reaches far beyond floating point."""
        axes = axes or [np.sinh(np.linspace(-14, 14, 2**14))]
        return special.logsumexp(np.nan_to_num(self.on_grid(*axes)[1], nan=-np.inf))

    def posterior(self, *axes, count=256):
        states, cells = self.on_grid(*axes)
        weights = special.softmax(np.nan_to_num(cells, nan=-np.inf))
        return np.random.default_rng(0).choice(states, count, p=weights)


def _features(points, draws):
    """Indicators of each coordinate's quantiles, and of each pair's quadrants and corners."""
    low, first, middle, third, high = np.quantile(draws, [0.05, 0.25, 0.5, 0.75, 0.95], 0)
    found = [points < edge for edge in (low, first, middle, third, high)]
    for side in (points < middle, (points < first) | (points > third)):
        pairs = itertools.combinations(side.T, 2)
        found += [(one & other)[:, None] for one, other in pairs]
    return np.column_stack([np.ones(len(points)), *found])


def audit(model, count=DRAWS):
    """Asserts that the sampler follows the density, and that a claimed mass of 1 is true.

    The density is integrated over a box by importance sampling, and compared with the share of the
    draws in each of several parts of that box.
    """
    traced = Traced(model)
    draws = traced.sample(count)
    assert np.isfinite(draws).all()
    edges = np.quantile(draws, LEVELS, 0)
    uniform = stats.qmc.Sobol(draws.shape[1], seed=0).random(8 * DRAWS)
    levels = LEVELS[0] + uniform * (LEVELS[-1] - LEVELS[0])
    points = np.column_stack([np.interp(u, LEVELS, edge) for u, edge in zip(levels.T, edges.T)])
    stretch = np.diff(edges, axis=0) / np.diff(LEVELS)[:, None] * (LEVELS[-1] - LEVELS[0])
    log_volume = np.log(np.take_along_axis(stretch, LEVELS.searchsorted(levels) - 1, 0)).sum(1)
    log_prior = traced.log_prior(np.concatenate([points, draws]))
    assert np.isfinite(log_prior[len(points) :]).all()
    weights = np.exp(log_prior[: len(points)] + log_volume)
    inside = ((draws >= edges[0]) & (draws <= edges[-1])).all(1)
    if not traced.density.normalized:
        weights *= inside.mean() / weights.mean()
    integrals = weights[:, None] * _features(points, draws)
    shares = inside[:, None] * _features(draws, draws)
    error = np.sqrt(integrals.var(0) / len(points) + shares.var(0) / len(draws))
    assert error.max() < 0.03
    np.testing.assert_array_less(np.abs(integrals.mean(0) - shares.mean(0)), 4.5 * error)
    return traced
