"""A run never hangs, can be stopped, and leaves the process as it found it."""

import _thread
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import threadpoolctl
from scipy import special, stats

import jti
from benchmarks.problems import gaussian, normal
from jti.runtime import budget
from jti.runtime.blas import single_threaded_blas

THREE_FACTORISATIONS = """
import jax, jax.numpy as jnp, numpy as np, numpyro.distributions as dist, jti
jax.config.update("jax_enable_x64", True)
def log_likelihood(log_variance):
    covariances = jnp.exp(log_variance) * np.arange(1, 4)[:, None, None] * np.eye(40)
    zeros = jnp.zeros(40)
    return sum(dist.MultivariateNormal(zeros, part).log_prob(zeros + 1) for part in covariances)
result = jti.evidence(jax.random.key(0), jti.Model(dist.Normal(0, 1), log_likelihood))
print(result.log_evidence, result.std_error)
"""


def test_factorisations_side_by_side_do_not_deadlock(python):
    process = python(THREE_FACTORISATIONS)
    try:
        value, error = map(float, process.communicate(timeout=300)[0].split())
    finally:
        process.kill()
    logs = np.linspace(-3, 3, 6001)
    terms = 40 * stats.norm.logpdf(1, 0, np.sqrt(np.exp(logs) * np.arange(1, 4)[:, None])).sum(0)
    assert (
        abs(value - special.logsumexp(terms + stats.norm.logpdf(logs)) - np.log(1e-3)) < 4 * error
    )


@pytest.fixture
def stuck():
    """A model whose likelihood, once entered, returns only when the test is over."""
    entered, released = threading.Event(), threading.Event()

    def wait(x):
        entered.set()
        released.wait(120)
        return x

    def log_likelihood(x):
        return normal(0, jax.pure_callback(wait, x, x, vmap_method="expand_dims"), 1)

    yield jti.Model(dist.Normal(0, 1), log_likelihood), entered
    released.set()


def test_max_seconds_ends_a_call_that_does_not_return(stuck, key, capsys):
    model, entered = stuck
    options = {"kernel": "random_walk", "throw": False, "progress": True}
    for seconds in (2, 4, 8, 16, 32):  # until compiling is out of the way
        result = jti.evidence(key, model, max_seconds=seconds, **options)
        if entered.is_set():
            break
    assert entered.is_set()
    assert result.evaluations == 0
    assert not result.reliable
    assert capsys.readouterr().err.startswith("jti: compiling")


def test_ctrl_c_ends_a_call_that_does_not_return(stuck, key, request):
    # A shell starts a background job with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    model, entered = stuck
    threading.Thread(target=lambda: entered.wait(60) and _thread.interrupt_main()).start()
    with pytest.raises(KeyboardInterrupt):
        jti.evidence(key, model, kernel="random_walk")


def test_where_calls_are_cut_changes_no_number(key, monkeypatch):
    whole = jti.evidence(key, gaussian(2).model)
    monkeypatch.setattr(budget, "CALL_SECONDS", 0)
    cut = jti.evidence(key, gaussian(2).model)
    assert (cut.log_evidence, cut.evaluations) == (whole.log_evidence, whole.evaluations)
    np.testing.assert_array_equal(cut.draws, whole.draws)


def test_overlapping_runs_restore_the_blas_threads():
    def threads():
        return {
            pool["num_threads"]
            for pool in threadpoolctl.threadpool_info()
            if pool["user_api"] == "blas"
        }

    with single_threaded_blas():  # loads the libraries
        pass
    with threadpoolctl.threadpool_limits(2, "blas"):
        first, second = single_threaded_blas(), single_threaded_blas()
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert threads() == {1}
        second.__exit__(None, None, None)
        assert threads() == {2}


def test_a_sum_over_many_rows_is_compiled_right(key, assert_right):
    rows = np.random.default_rng(1).normal(size=(17_000, 3))
    factor = np.linalg.cholesky(np.eye(3) + 0.3)

    def log_likelihood(t, rows, factor):
        squares = jax.vmap(lambda row: jnp.sum((factor @ row) ** 2))(rows)
        return jnp.sum(1.5 * t - 3 * jnp.log1p(jnp.exp(t) * squares))

    grid, squares = np.linspace(-1.6, -0.6, 501), ((rows @ factor.T) ** 2).sum(1)
    terms = [np.sum(1.5 * t - 3 * np.log1p(np.exp(t) * squares)) for t in grid]
    model = jti.Model(dist.Normal(0, 1), log_likelihood, (rows, factor))
    truth = special.logsumexp(terms + stats.norm.logpdf(grid)) + np.log(0.002)
    assert_right(jti.evidence(key, model, path="reference"), truth)
