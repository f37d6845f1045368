import time

import jax
import pytest

import jti
from benchmarks.problems import bumps, gaussian
from jti.engine import rounds
from jti.engine.options import Options
from jti.engine.run import Run
from jti.runtime.budget import Budget

TWO_MODES = bumps(2, 1, [0.7, 0.3], [0.6, -0.6], [0.05, 0.05])


def test_the_result_does_not_depend_on_which_attempt_is_quicker(key, monkeypatch, assert_right):
    usual, require, slowed = jti.evidence(key, TWO_MODES.model), Budget.require, []

    def slowly(budget):
        slowed.append(budget)
        time.sleep(0.005 * (budget is slowed[0]))
        require(budget)

    monkeypatch.setattr(Budget, "require", slowly)
    other = jti.evidence(key, TWO_MODES.model)
    assert len(set(map(id, slowed))) > 1
    assert (other.log_evidence, other.evaluations) == (usual.log_evidence, usual.evaluations)
    assert "replicate agrees" in other.notes[0]
    assert_right(other, TWO_MODES.truth)


@pytest.mark.parametrize("budget", [120_000, 200_000])
def test_two_attempts_share_one_budget(budget, key):
    result = jti.evidence(key, TWO_MODES.model, max_evaluations=budget, throw=False)
    assert result.reliable or result.evaluations >= budget
    assert result.evaluations < budget + 70_000  # a search's points are spent at once


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator has its own width")
@pytest.mark.parametrize(("case", "chains"), [(gaussian(2), 64), (TWO_MODES, 128)])
def test_a_costly_model_has_fewer_chains_only_if_it_is_concave(case, chains, key, monkeypatch):
    monkeypatch.setattr(rounds, "COSTLY_WORK", 0)
    run = Run(key, case.model, Options())
    run.advance()
    assert run.sampler.population == chains
