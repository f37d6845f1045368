import numpy as np
import pytest

import jti
from benchmarks.problems import bumps, gaussian, regression
from jti.engine.options import Options
from jti.engine.run import Run
from jti.engine.short_run import short_runs
from jti.model.density import matching_leaves
from jti.tempering.stack import Stack


def test_error_bars_hold_over_a_stack_and_its_height_compiles_nothing(key, compilations):
    cases = [regression(3, 50, seed) for seed in range(150)]
    jti.evidence_batch(key, [case.model for case in cases[:3]])
    jti.evidence(key, cases[0].model)
    compilations()
    results = jti.evidence_batch(key, [case.model for case in cases], tolerance=0.01)
    assert compilations() == 0
    scores = np.array([(r.log_evidence - c.truth) / r.std_error for r, c in zip(results, cases)])
    assert np.abs(scores).max() < 4
    assert np.mean(np.abs(scores) < 2) > 0.9
    assert max(result.std_error for result in results) <= 0.01
    assert np.mean([not result.legs for result in results]) > 0.9
    assert results[0].draws["coef"].shape[1:] == (3,)


def test_hard_members_get_a_full_run(key, assert_right):
    cases = [
        bumps(10, 1, [0.7, 0.3], [0.6, 0.6], [0.1, 0.1]),
        bumps(10, 1, [0.7, 0.3], [0.6, -0.6], [0.1, 0.15]),
        bumps(10, 1, [1, 2.950595], [0, 0], [0.5, 0.01]),
        bumps(10, 1, [0.8, 0.2], [0.5, -0.5], [0.2, 0.09]),
    ]
    results = jti.evidence_batch(key, [case.model for case in cases])
    for result, case in zip(results, cases):
        assert_right(result, case.truth)
    assert [bool(result.legs) for result in results] == [False, True, True, True]


def test_no_short_run_settles_a_spike_on_a_base(key):
    cases = [bumps(10, 1, [1, weight], [0, 0], [0.5, 0.01]) for weight in np.geomspace(1, 10, 40)]
    models = [case.model for case in cases]
    stack = Stack(Run(key, models[0], Options()).sampler, matching_leaves(models, np.dtype(float)))
    assert short_runs(stack, np.arange(len(models)), 0.05) == {}


def test_hyperparameters_vary_and_one_bad_member_loses_nothing(key, assert_right):
    cases = [gaussian(prior_scale=scale) for scale in (0.1, 10.0, 1e4)]
    broken, *results = jti.evidence_batch(
        key, [gaussian(observed=np.nan).model, *(case.model for case in cases)]
    )
    assert not broken.reliable
    assert "NaN" in str(broken)
    for result, case in zip(results, cases):
        assert_right(result, case.truth)


def test_models_of_different_form_are_refused(key):
    with pytest.raises(jti.ModelError, match=r"models\[1\].*shapes"):
        jti.evidence_batch(key, [regression(3, 50).model, regression(3, 51).model])


def test_other_options_give_each_member_a_full_run(key, assert_right):
    case = gaussian(prior_scale=1.0)
    (result,) = jti.evidence_batch(key, [case.model], ladder=[0, 0.5, 1])
    assert_right(result, case.truth)
    assert result.legs["prior"].betas.tolist() == [0, 0.5, 1]
