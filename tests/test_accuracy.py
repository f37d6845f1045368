"""Known evidences, with default settings unless a test is about another."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jti
from benchmarks import problems
from benchmarks.problems import HARD, HELD_OUT, REGULAR, random_model


@pytest.mark.parametrize("name", REGULAR)
def test_regular_problems(name, problem, key, assert_right):
    case = problem(name)
    tolerance, within = (0.01, 0.05) if name.startswith(("sonar", "regression")) else (0.005, 0.02)
    precise = jti.evidence(key, case.model, tolerance=tolerance)
    assert precise.std_error <= tolerance
    assert_right(precise, case.truth, case.truth_error, within)
    assert_right(jti.evidence(key, case.model), case.truth, case.truth_error)
    textbook = jti.evidence(key, case.model, path="prior", tolerance=0.25)
    assert_right(textbook, case.truth, case.truth_error, within=1)


@pytest.mark.parametrize("name", [*HARD, *HELD_OUT])
@pytest.mark.slow
def test_hard_models(name, problem, key, assert_right):
    case = problem(name)
    assert_right(jti.evidence(key, case.model), case.truth, case.truth_error)


@pytest.mark.slow
def test_cox_process(problem, key, assert_right):
    case = problem("cox process")
    assert_right(jti.evidence(key, case.model), case.truth, case.truth_error)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_random_models(seed, key, assert_right):
    case = problems.random_model(seed)
    assert_right(jti.evidence(key, case.model), case.truth)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("eight schools", "nuts"),
        ("regression 4", "nuts"),
        ("plateau", "random_walk"),
        ("labels", "random_walk"),
    ],
)
@pytest.mark.slow
def test_other_kernels(name, kernel, problem, key, assert_right):
    case = problem(name)
    for path in ("both", "prior"):
        assert_right(
            jti.evidence(key, case.model, kernel=kernel, path=path), case.truth, case.truth_error
        )


def test_a_mode_in_the_shadow_of_a_wider_one(key, assert_right):
    case = problems.bumps(20, 1, [0.8, 0.2], [0.5, -0.5], [0.2, 0.1])
    result = jti.evidence(key, case.model)
    assert result.modes_found == 2
    assert_right(result, case.truth)


@pytest.mark.parametrize(("mass", "width"), [(2.950595, 0.01), (0.3, 0.02), (0.05, 0.003)])
@pytest.mark.slow
def test_a_spike_and_its_base_are_both_kept_whatever_the_seed(mass, width, assert_right):
    case = problems.bumps(10, 1, [1, mass], [0, 0], [0.5, width])
    for seed in range(40):
        assert_right(jti.evidence(jax.random.key(seed), case.model), case.truth)


def test_undeclared_symmetry_of_four_labels(key, assert_right):
    y = np.array([-9.0, -3, 3, 9])

    def log_likelihood(means):
        return jnp.sum(jax.nn.logsumexp(problems.normal(y[:, None], means, 0.3), 1) - np.log(4))

    # Any labelling but one mean for each point is over 90 nats less likely.
    truth = np.log(24 / 4**4) + stats.norm.logpdf(y, 0, np.hypot(6, 0.3)).sum()
    assert_right(jti.evidence(key, jti.Model(dist.Normal(0, 6).expand([4]), log_likelihood)), truth)


def test_a_likelihood_that_is_zero_on_most_of_the_prior(key, assert_right):
    model = jti.Model(dist.Normal(0, 1), lambda x: jnp.where(x > 3.2, 0.0, -jnp.inf))
    assert_right(jti.evidence(key, model), stats.norm.logsf(3.2))


def test_overflow_in_a_vague_prior_counts_as_zero_likelihood(key, assert_right):
    def log_likelihood(log_rate):
        rate = jnp.exp(log_rate)
        return 3 * jnp.log(rate) - rate - np.log(6)

    result = jti.evidence(key, jti.Model(dist.Normal(0, 1000), log_likelihood))
    assert_right(result, stats.norm.logpdf(0, 0, 1000) - np.log(3), truth_error=1e-5)
    assert "overflowed" in result.notes[0]


def test_constrained_priors_get_their_jacobians(key, assert_right):
    counts = np.array([3.0, 0, 7])
    model = jti.Model(
        {"p": dist.Dirichlet(np.full(3, 0.5)), "rate": (dist.Gamma(2.0, 3.0),)},
        lambda params: counts @ jnp.log(params["p"]) + dist.Poisson(params["rate"][0]).log_prob(4),
    )
    truth = special.gammaln(counts + 0.5).sum() - 3 * special.gammaln(0.5)
    truth += special.gammaln(1.5) - special.gammaln(11.5) + stats.nbinom.logpmf(4, 2, 3 / 4)
    result = jti.evidence(key, model)
    assert_right(result, truth)
    np.testing.assert_allclose(result.draws["p"].mean(0), (counts + 0.5) / 11.5, atol=0.03)
    assert result.draws["rate"][0].mean() == pytest.approx(6 / 4, abs=0.12)


@pytest.mark.parametrize("budget", [1, 3000, 10_000, 60_000, 250_000])
@pytest.mark.parametrize("name", ["phase transition", "two unequal modes"])
def test_a_short_budget_raises_or_stays_honest(name, budget, problem, key, assert_right):
    case = problem(name)
    try:
        result = jti.evidence(key, case.model, max_evaluations=budget)
    except jti.ConvergenceError as error:
        assert not error.result.reliable
        assert "max_evaluations" in str(error)
    else:
        assert_right(result, case.truth)


@pytest.mark.slow
def test_a_narrow_mode_beside_a_wide_one_is_found_whatever_the_seed(assert_right):
    case = random_model(110)  # one mode's basin holds 5e-6 of the prior
    for seed in range(6):
        assert_right(jti.evidence(jax.random.key(seed), case.model), case.truth)
