"""A narrow mode on the flank of a wide one, which no blind climb finds."""

import jax
import numpy as np
import pytest

import jti
from benchmarks.problems import bumps
from benchmarks.rugged import in_a_box
from jti.engine.options import Options
from jti.engine.run import Run
from jti.engine.short_run import short_runs
from jti.model.density import matching_leaves
from jti.tempering.stack import Stack

FLANKS = {
    "seen only by its tail": bumps(6, 5, [0.1, 0.9], [0, 2], [1, 0.1]),
    "among heavy tails": in_a_box(bumps(4, 5, [0.5, 0.5], [0, 2], [1, 0.1]), 10.0),
    "under a vague prior": bumps(4, 1000, [0.5, 0.5], [0, 2], [1, 0.1]),
}


@pytest.mark.parametrize("name", FLANKS)
def test_it_is_counted(name, assert_right):
    for seed in range(3):
        assert_right(jti.evidence(jax.random.key(seed), FLANKS[name].model), FLANKS[name].truth)


@pytest.mark.slow
@pytest.mark.parametrize("name", FLANKS)
def test_no_short_run_of_a_batch_passes_over_it(name, key):
    models = [FLANKS[name].model] * 4
    stack = Stack(Run(key, models[0], Options()).sampler, matching_leaves(models, np.dtype(float)))
    assert short_runs(stack, np.arange(len(models)), 0.05) == {}
