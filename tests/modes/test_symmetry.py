"""Posteriors with K! copies, of which the reference leg keeps one."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jti
from benchmarks.problems import normal
from jti.apps.mixtures import mixture_model
from jti.engine.options import Options
from jti.engine.run import Run
from jti.modes.symmetry import find_symmetry
from jti.references.labels import Labelling
from jti.references.relabelling import Simplex, Symmetry


def sampler_of(model):
    return Run(jax.random.key(0), model, Options()).sampler


@pytest.mark.parametrize("seed", range(3))
def test_a_states_relabellings_share_a_weight_of_one_and_are_drawn_by_it(seed):
    rng = np.random.default_rng(seed)
    blocks, orders = (
        rng.permutation(7)[:6].reshape(3, 2),
        np.array([*itertools.permutations(range(3))]),
    )
    labelling = Labelling(Symmetry(blocks), rng.normal(size=(3, 2)), rng.uniform(1, 3, (3, 2)))
    states = np.tile(rng.normal(size=7), (20_000, 1))
    chances = np.exp(labelling.log_weight(Symmetry(blocks).relabelled(states[:6], orders))) / 6
    assert chances.sum() == pytest.approx(1)
    drawn = (labelling.matchings(states, rng)[:, None] == orders).all(2).mean(0)
    np.testing.assert_allclose(drawn, chances, atol=0.015)


def test_blocks_are_found_among_idle_slots_and_not_where_a_label_is_special():
    data = np.random.default_rng(0).normal(size=30)
    model = mixture_model(data, 5, mean=dist.Normal(0, 3), variance=dist.InverseGamma(3.0, 1.0))
    sampler = sampler_of(model)
    states = sampler.draw_prior_states(64)
    blocks = find_symmetry(sampler, states, states[:1], lambda alike: len(alike) == 5).blocks
    assert blocks.tolist() == [[label, 6 + label, 12 + label] for label in range(5)]

    def lopsided(x):
        return -((x.sum() - 1) ** 2) + jnp.where(x[0] > 1, -1.0, 0.0)

    sampler = sampler_of(jti.Model(dist.Normal(0, 1).expand([4]), lopsided))
    states = sampler.draw_prior_states(64)
    assert find_symmetry(sampler, states, states[:1], lambda _: True) is None


def test_six_separate_clusters_cost_one_mode_and_keep_the_reference_leg(
    key, assert_right, tmp_path
):
    y = 6.0 * np.arange(-3, 3)[:, None] + np.random.default_rng(0).normal(0, 0.5, (6, 8))
    truth = stats.multivariate_normal.logpdf(y, cov=0.25 * np.eye(8) + 400).sum()
    truth += math.lgamma(7) - y.size * math.log(6)

    def log_likelihood(means):
        return (jax.nn.logsumexp(normal(y.reshape(-1, 1), means, 0.5), 1) - math.log(6)).sum()

    model = jti.Model(dist.Normal(0, 20).expand([6]), log_likelihood, exchangeable=6)
    result = jti.evidence(key, model, checkpoint=tmp_path / "run.npz")
    assert_right(result, truth)
    assert (result.leading_leg, result.modes_found) == ("reference", 1)
    assert np.bincount(result.draws.argmax(1), minlength=6).min() > len(result.draws) / 10
    assert (
        jti.evidence(key, model, checkpoint=tmp_path / "run.npz").log_evidence
        == result.log_evidence
    )


@pytest.mark.parametrize("seed", range(3))
def test_weights_follow_their_blocks_in_any_order_of_rows(seed):
    rng = np.random.default_rng(seed)
    simplex = Simplex(np.arange(4, 7), np.array(True))
    symmetry = Symmetry(rng.permutation(4)[:, None], simplex)
    states = rng.normal(0, 2, (8, 7))
    moved = symmetry.shuffled(states, rng)

    def weights_by_mean(states):
        weights = dist.transforms.StickBreakingTransform()(states[:, 4:])
        return np.take_along_axis(np.array(weights), states[:, :4].argsort(1), 1)

    assert (moved[:, :4] != states[:, :4]).any()
    np.testing.assert_allclose(weights_by_mean(moved), weights_by_mean(states), rtol=1e-9)


SIZES = np.array([6, 9, 12, 15, 18])
CLUSTERS = [
    8.0 * (label - 2) + np.random.default_rng(label).normal(0, 0.5, size)
    for label, size in enumerate(SIZES)
]


def in_numpyro(y, concentration):
    def model(y):
        weights = numpyro.sample("weights", dist.Dirichlet(concentration))
        means = numpyro.sample("means", dist.Normal(0, 20).expand([5]))
        parts = dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(means, 0.5))
        numpyro.sample("y", parts, obs=y)

    return jti.from_numpyro(model, y)


def in_pymc(y, concentration):
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        weights = pm.Dirichlet("weights", concentration)
        pm.NormalMixture("y", weights, pm.Normal("means", 0, 20, shape=5), 0.5, observed=y)
    return jti.from_pymc(model)


@pytest.mark.parametrize("written", [in_numpyro, pytest.param(in_pymc, marks=pytest.mark.slow)])
def test_a_mixture_with_dirichlet_weights_needs_no_declaration(written, key, assert_right):
    truth = sum(stats.multivariate_normal.logpdf(y, cov=np.eye(len(y)) / 4 + 400) for y in CLUSTERS)
    truth += math.lgamma(6) + math.lgamma(10) - math.lgamma(10 + SIZES.sum())
    truth += special.gammaln(SIZES + 2).sum()
    result = jti.evidence(key, written(np.concatenate(CLUSTERS), np.full(5, 2.0)))
    assert_right(result, truth)
    assert (result.leading_leg, result.modes_found) == ("reference", 1)
    by_mean = np.take_along_axis(result.draws["weights"], result.draws["means"].argsort(1), 1)
    np.testing.assert_allclose(by_mean.mean(0), (SIZES + 2) / (SIZES + 2).sum(), atol=0.01)


def test_weights_that_favour_a_label_allow_no_symmetry():
    sampler = sampler_of(in_numpyro(np.concatenate(CLUSTERS), np.array([2.0, 2, 2, 2, 2.01])))
    states = sampler.draw_prior_states(64)
    assert find_symmetry(sampler, states, states[:1], lambda _: True) is None


@pytest.mark.slow
def test_two_signals_in_either_order_on_a_rugged_surface(key, assert_right):
    """The amplitudes integrate in closed form, which leaves a grid of two frequencies."""
    rng = np.random.default_rng(0)
    times = np.sort(rng.uniform(-15, 15, 40))
    y = 2 * np.cos(2.1 * times) + 1.5 * np.cos(4.7 * times) + rng.normal(0, 0.7, 40)

    def log_likelihood(params):
        waves = params["amplitude"] @ jnp.cos(params["frequency"][:, None] * times)
        return normal(y, waves, 0.7).sum()

    grid = np.linspace(1, 8, 2801)
    waves = np.cos(grid[:, None] * times) * 2 / 0.7
    cross, fit = waves @ waves.T, waves @ y / 0.7
    own = np.diag(cross) + 1
    determinant = np.outer(own, own) - cross**2
    explained = np.outer(fit**2, own) + np.outer(own, fit**2) - 2 * cross * np.outer(fit, fit)
    truth = special.logsumexp(explained / determinant / 2 - np.log(determinant) / 2)
    truth += stats.norm.logpdf(y, 0, 0.7).sum() - 2 * math.log(len(grid) - 1)
    prior = {
        "amplitude": dist.Normal(0, 2).expand([2]),
        "frequency": dist.Uniform(1, 8).expand([2]),
    }
    result = jti.evidence(key, jti.Model(prior, log_likelihood))
    assert_right(result, truth, 1e-3)
    assert result.modes[0].share > 0.99
    assert np.mean(np.diff(result.draws["frequency"]) > 0) == pytest.approx(0.5, abs=0.1)
