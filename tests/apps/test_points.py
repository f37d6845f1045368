import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import gammaln, logsumexp

import jti
from jti.apps.points import gibbs, point_process, strauss

BOX = [(0, 2), (-1, 2)]


def drift_from_poisson(key):
    """The smallest p-value of the count, a coordinate and the mark, after many moves."""
    model = point_process(BOX, 1.0, marks=dist.Gamma(2.0, 1.0))

    def chain(key):
        def step(pattern, key):
            return model.kernel.step(key, pattern, jti.Terms(1, 1), None, model.args)[0], None

        keys = jax.random.split(key, 4)
        return jax.lax.scan(step, model.prior.sample(keys[0], *model.args), keys[1:])[0]

    (locations, marks), present = jax.jit(jax.vmap(chain))(jax.random.split(key, 4000))
    observed = np.bincount(np.clip(present.sum(1), 1, 12))[1:]
    expected = 4000 * np.diff([0, *stats.poisson.cdf(range(1, 12), 6), 1])
    return min(
        stats.chisquare(observed, expected).pvalue,
        stats.kstest(locations[present][:, 1], stats.uniform(-1, 3).cdf).pvalue,
        stats.kstest(marks[present], stats.gamma(2).cdf).pvalue,
    )


def test_the_kernel_keeps_a_poisson_process_and_a_broken_one_does_not(key, monkeypatch):
    assert drift_from_poisson(key) > 0.001
    jump = gibbs.jump
    monkeypatch.setattr(gibbs, "jump", lambda *args: jump(*args[:-1], 1.1 * args[-1]))
    assert drift_from_poisson(key) < 1e-6


@pytest.mark.parametrize(
    ("marks", "mean_factor"),
    [(dist.Normal(0.0, 1.0), math.exp(0.125)), (dist.Bernoulli(0.3), 0.7 + 0.3 * math.exp(0.5))],
)
def test_a_marked_inhomogeneous_poisson_constant(marks, mean_factor, key, assert_right):
    def single(point):
        return point.mark / 2 - point.location[0]

    result = jti.evidence(key, point_process(BOX, 2.0, single=single, marks=marks), tolerance=0.02)
    assert_right(result, 2 * (3 * (1 - math.exp(-2)) * mean_factor - 6))


@pytest.mark.parametrize(("rate", "beta"), [(0.3, 0.5), (0.8, 20.0)])
@pytest.mark.slow
def test_hard_rods_match_tonks(rate, beta, key, assert_right):
    length, counts = 20, np.arange(21)
    free = length - np.maximum(counts - 1, 0)
    truth = logsumexp(counts * np.log(beta * free) - gammaln(counts + 1)) - rate * length
    result = jti.evidence(key, strauss([(0, length)], rate, beta=beta, gamma=0, radius=1))
    assert_right(result, truth)
    (locations, _), present = result.draws
    assert all(np.all(np.diff(np.sort(x[on, 0])) > 1) for x, on in zip(locations, present))


def test_new_parameters_compile_nothing(key, compilations):
    jti.evidence(key, strauss(BOX, 1.0, beta=1.0, gamma=0.5, radius=0.5))
    compilations()
    jti.evidence(key, strauss(BOX, 1.1, beta=2.0, gamma=0.2, radius=0.4))
    assert compilations() == 0


def test_a_term_of_the_whole_pattern(key, assert_right):
    model = point_process(BOX, 1.0, whole=lambda pattern: -((pattern.present.sum() - 10.0) ** 2))
    counts = np.arange(60)
    truth = logsumexp(stats.poisson.logpmf(counts, 6) - (counts - 10) ** 2)
    assert_right(jti.evidence(key, model), truth)


def test_a_full_array_raises(key):
    with pytest.raises(jti.KernelError, match="capacity of 64"):
        jti.evidence(key, point_process(BOX, 1.0, single=lambda point: 3.0))


def test_annealing_puts_one_point_on_each_peak(key):
    def single(point):
        return 5 - 100 * jnp.min((point.location[0] - jnp.array([1.0, 4.0, 7.0])) ** 2)

    def pair(point, other):
        return jnp.where(jnp.abs(point.location - other.location)[0] < 1, -jnp.inf, 0)

    (locations, _), present = jti.anneal(
        key, point_process([(0, 8)], 0.5, single=single, pair=pair), steps=100
    ).state
    np.testing.assert_allclose(np.sort(locations[present, 0]), [1, 4, 7], atol=0.02)


@pytest.mark.parametrize(
    "change", [{"window": [(1, 0)]}, {"window": [1, 2, 3]}, {"rate": 0}, {"capacity": 8}]
)
def test_a_bad_argument_is_named(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        point_process(**{"window": BOX, "rate": 1.0, **change})
