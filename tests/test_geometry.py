"""Posteriors whose mass is not at a mode, or whose modes are many or hard to find."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from scipy import integrate, special, stats

import jti
from benchmarks import gallery
from benchmarks.hierarchies import many_groups, random_hierarchy
from benchmarks.problems import (
    bananas,
    bimodal_product,
    cauchy_product,
    normal,
    product_sheet,
    ring,
    shells,
    uneven_product,
)
from benchmarks.rugged import period_search, random_period_search

slow = pytest.mark.slow


@pytest.mark.parametrize("seed", [0, 9, *(pytest.param(seed, marks=slow) for seed in range(1, 9))])
def test_hierarchies_centred_or_not(seed, key, assert_right):
    case = random_hierarchy(seed)
    assert_right(jti.evidence(key, case.model), case.truth, case.truth_error)


@slow
def test_a_hierarchy_with_a_binary_likelihood(key, assert_right):
    case = gallery.problem(gallery.item_response)
    assert_right(jti.evidence(key, case.model), case.truth, case.truth_error, within=0.04)


@pytest.mark.parametrize(("groups", "centred"), [(900, False), pytest.param(400, True, marks=slow)])
def test_many_groups_need_no_matrix_and_few_rungs(groups, centred, key, assert_right):
    case = many_groups(groups, centred)
    result = jti.evidence(key, case.model, max_evaluations=2e6 if centred else 4e5)
    assert_right(result, case.truth)
    assert result.modes_found <= 1
    assert len(result.legs["reference"].betas) <= 3


@pytest.mark.parametrize("seed", [22112, *(pytest.param(n, marks=slow) for n in (22023, 22132))])
def test_nested_layers_keep_the_mass_in_both_necks(seed, assert_right):
    """A lost neck makes every run a few hundredths low, which only their mean shows."""
    case = random_hierarchy(seed)
    results = [jti.evidence(jax.random.key(run), case.model) for run in range(4)]
    for result in results:
        assert_right(result, case.truth, case.truth_error)
    assert np.mean([one.log_evidence for one in results]) == pytest.approx(case.truth, abs=0.018)


@slow
@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_nested_layers_resume(precision, key, assert_right, tmp_path):
    case, options = (
        random_hierarchy(22112),
        {"precision": precision, "checkpoint": tmp_path / "run"},
    )
    assert_right(jti.evidence(key, case.model, **options), case.truth, case.truth_error)
    finer = jti.evidence(key, case.model, tolerance=0.005, **options)
    assert_right(finer, case.truth, case.truth_error)


def test_a_run_is_never_reliable_and_wrong_wherever_the_budget_ends(key, assert_right):
    case, verdicts = random_hierarchy(0), set()
    for budget in np.geomspace(3e4, 1e6, 6):
        result = jti.evidence(key, case.model, max_evaluations=budget, throw=False)
        verdicts.add(result.reliable)
        if result.reliable:
            assert_right(result, case.truth, case.truth_error)
    assert verdicts == {True, False}


def test_a_sign_symmetry_above_a_funnel_keeps_both_halves(key, assert_right):
    """No climb ends in a mode, so only chains from the prior can find the two signs."""
    y = np.random.default_rng(0).normal(0, 1.3, 20)

    def log_prob(x):
        return normal(x[:2], 0, 1).sum() + normal(x[2:], 0, jnp.exp(3 * x[1])).sum()

    def sample(key):
        z = jax.random.normal(key, (22,))
        return z.at[2:].multiply(jnp.exp(3 * z[1]))

    def log_likelihood(x):
        return jax.nn.logsumexp(normal(np.array([1, -1]), x[0], 0.03)) + normal(y, x[2:], 1).sum()

    grid = np.linspace(-8, 3, 2201)
    terms = stats.norm.logpdf(y, 0, np.hypot(1, np.exp(3 * grid))[:, None]).sum(1)
    truth = special.logsumexp(terms + stats.norm.logpdf(grid)) + np.log(2 * 0.005)
    truth += stats.norm.logpdf(1, 0, np.hypot(1, 0.03))
    model = jti.Model(jti.Prior(log_prob, sample, normalized=True), log_likelihood)
    assert_right(jti.evidence(key, model), truth)


@slow
@pytest.mark.parametrize(
    ("build", "size"),
    [
        (bimodal_product, 9),
        (bimodal_product, 30),
        (uneven_product, 30),
        (cauchy_product, 50),
        (shells, 100),
    ],
)
def test_more_modes_than_can_be_listed_and_other_shapes_far_from_gaussian(
    build, size, key, assert_right
):
    case = build(size)
    assert_right(jti.evidence(key, case.model), case.truth)


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=slow)])
def test_a_thin_sheet_is_one_piece_of_mass_and_loses_none_of_it(size, assert_right):
    """A reference that is too thin somewhere makes every run low, so their mean is tested too."""
    case = product_sheet(size, 0.01)
    results = [jti.evidence(jax.random.key(seed), case.model) for seed in range(3)]
    for result in results:
        assert_right(result, case.truth, within=0.05)
        assert result.modes_found == 1
    assert np.mean([result.log_evidence for result in results]) > case.truth - 0.025


@slow
@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_turned_bananas_are_flattened_and_resume(precision, key, assert_right, tmp_path):
    case, options = bananas(5, 0.07), {"precision": precision, "checkpoint": tmp_path / "run"}
    result = jti.evidence(key, case.model, **options)
    assert_right(result, case.truth)
    assert len(result.legs["reference"].betas) <= 3
    assert_right(jti.evidence(key, case.model, tolerance=0.01, **options), case.truth, within=0.05)


@slow
def test_a_ring_that_no_bend_can_flatten(key, assert_right):
    case = ring(10, 0.01)
    assert_right(jti.evidence(key, case.model), case.truth)


@pytest.mark.parametrize(("seed", "period"), [(2, 3.7), (3, 0.61), (4, 88.0)])
def test_a_period_search(seed, period, key, assert_right):
    case = period_search(seed, period)
    assert_right(jti.evidence(key, case.model), case.truth, case.truth_error)


@slow
@pytest.mark.parametrize("amplitude", [0.0, 1.0])
def test_a_period_search_that_detects_little_or_nothing(amplitude, key, assert_right):
    case = period_search(5, 1.3, amplitude)
    result = jti.evidence(key, case.model)
    assert_right(result, case.truth, case.truth_error)
    assert result.modes_found > 100


@slow
def test_a_narrow_top_that_barely_stands_above_the_other_peaks(key, assert_right):
    case = random_period_search(40018)
    assert_right(jti.evidence(key, case.model), case.truth, case.truth_error)


def test_a_cholesky_that_fails_far_from_the_posterior_counts_as_zero(key, assert_right):
    times = np.linspace(0, 1, 12)
    shape, y = np.exp(-((times[:, None] - times) ** 2)), np.sin(5 * times)

    def log_likelihood(log_signal):
        factor = jnp.linalg.cholesky(jnp.exp(log_signal) * shape + 0.01 * np.eye(12))
        white = jax.scipy.linalg.solve_triangular(factor, y, lower=True)
        return normal(white, 0, 1).sum() - jnp.log(jnp.diag(factor)).sum()

    values, axes = np.linalg.eigh(shape)
    grid = np.linspace(-5, 20, 2501)
    scales = np.sqrt(np.exp(grid)[:, None] * values.clip(0) + 0.01)
    terms = stats.norm.logpdf(y @ axes, 0, scales).sum(1) + stats.norm.logpdf(grid, 0, 30)
    result = jti.evidence(key, jti.Model(dist.Normal(0, 30), log_likelihood))
    assert_right(result, special.logsumexp(terms) + np.log(0.01))
    assert "made a solver fail" in result.notes[0]


@slow
def test_a_tinygp_model_as_its_manual_writes_it(key, assert_right):
    tinygp = pytest.importorskip("tinygp")
    times = np.sort(np.random.default_rng(0).uniform(0, 10, 20))
    y, gaps = np.sin(times), np.abs(times[:, None] - times)

    def log_likelihood(scale):
        kernel = tinygp.kernels.quasisep.Exp(scale=scale)
        return tinygp.GaussianProcess(kernel, times, diag=0.01).log_probability(y)

    def joint(scale):
        covariance = np.exp(-gaps / scale) + 0.01 * np.eye(20)
        return stats.multivariate_normal.pdf(y, cov=covariance) * stats.lognorm.pdf(scale, 1)

    truth = np.log(integrate.quad(joint, 0.01, 100, points=[1, 5], epsabs=0)[0])
    assert_right(jti.evidence(key, jti.Model(dist.LogNormal(0, 1), log_likelihood)), truth)


@slow
def test_an_ode_that_blows_up_on_part_of_the_prior(key, assert_right):
    times = np.array([0.0, 0.5, 1.0])
    seen = -np.log1p(0.5 * times)  # z' = rate z² from z = 1, which explodes before 1 if rate > 1

    def log_likelihood(rate):
        path = odeint(lambda z, _: rate * z**2, 1.0, times, mxstep=200)
        return normal(seen, jnp.log(path), 0.1).sum()

    def joint(rate):
        return stats.norm.pdf(seen, -np.log1p(-rate * times), 0.1).prod() * stats.norm.pdf(rate)

    truth = np.log(integrate.quad(joint, -4, 0.9, points=[-0.5])[0])
    assert_right(jti.evidence(key, jti.Model(dist.Normal(0, 1), log_likelihood)), truth)
