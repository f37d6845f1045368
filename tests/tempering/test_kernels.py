import itertools
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special

import jti
from benchmarks.problems import gaussian
from jti.runtime import devices
from jti.tempering import kernels

COUPLING = np.random.default_rng(0).normal(0, 0.6, (8, 8))
STATES = np.array(list(itertools.product([0, 1], repeat=8)))


def energy(spins, coupling):
    return spins @ coupling @ spins


TRUTH = special.logsumexp([energy(state, COUPLING) for state in STATES]) - 8 * np.log(2)


def spin_model(power=1.0, misreport=0.0):
    def step(key, spins, weights, tuning, args):
        site_key, accept_key = jax.random.split(key)
        flipped = spins ^ (jnp.arange(8) == jax.random.randint(site_key, (), 0, 8))
        gain = power * weights.likelihood * (energy(flipped, *args) - energy(spins, *args))
        spins = jnp.where(jnp.log(jax.random.uniform(accept_key)) < gain, flipped, spins)
        return spins, jti.Terms(-8 * np.log(2), energy(spins, *args) + misreport), jti.StepInfo()

    return jti.Model(dist.Bernoulli(0.5).expand([8]), energy, (COUPLING,), kernel=jti.Kernel(step))


def test_a_discrete_kernel_matches_enumeration_and_resumes(key, assert_right, tmp_path):
    result = jti.evidence(key, spin_model(), tolerance=0.02, checkpoint=tmp_path / "run")
    assert_right(result, TRUTH)
    assert result.draws.dtype.kind == "i"
    finer = jti.evidence(key, spin_model(), tolerance=0.005, checkpoint=tmp_path / "run")
    assert_right(finer, TRUTH, within=0.02)


def assert_wrong_and_flagged(result, truth):
    """The accuracy check would fail on the number alone, and the run itself says so."""
    assert abs(result.log_evidence - truth) > 4 * result.std_error
    assert "rungs inconsistent" in [problem.name for problem in result.problems]


def test_a_kernel_at_the_wrong_temperature_is_wrong_and_flagged(key):
    result = jti.evidence(key, spin_model(power=1.5), max_evaluations=2e6, throw=False)
    assert_wrong_and_flagged(result, TRUTH)


def test_broken_hmc_is_wrong_and_flagged(key, monkeypatch):
    sound, case = kernels.step, gaussian(4)

    def overheated(plan, context, key, particle, weights, tuning):
        return sound(plan, context, key, particle, weights.at[1].multiply(0.4), tuning)

    monkeypatch.setattr(kernels, "step", overheated)
    monkeypatch.setattr(devices, "_compiled", OrderedDict())
    result = jti.evidence(key, case.model, path="prior", throw=False, max_evaluations=1e6)
    assert_wrong_and_flagged(result, case.truth)


def test_a_kernel_that_misreports_its_terms_is_refused(key):
    with pytest.raises(jti.ModelError, match="Terms.likelihood"):
        jti.evidence(key, spin_model(misreport=1.0))


def test_a_kernel_that_changes_the_states_type_is_refused(key):
    kernel = jti.Kernel(lambda key, spins, *_: (spins / 2, jti.Terms(0.0, 0.0), jti.StepInfo()))
    with pytest.raises(jti.ModelError, match="into one of float64"):
        jti.evidence(key, jti.Model(spin_model().prior, energy, (COUPLING,), kernel=kernel))


def test_a_zero_weight_drops_an_infinite_term():
    assert jti.weigh(jti.Terms(1.0, 0.0), jti.Terms(-2.0, -np.inf)) == -2
