import numpy as np
import pytest

from jti.estimators.mixing import chance_of_drift, normal_scores, r_hat
from jti.estimators.ratios import pareto_k


@pytest.mark.parametrize("seed", range(5))
def test_only_the_faulty_parameters_stand_out(seed):
    rng = np.random.default_rng(seed)
    draws = rng.standard_cauchy((16, 64, 6))
    draws[..., 1] += rng.normal(0, 3, 64)  # chains differ in place
    draws[..., 2] *= np.exp(rng.normal(0, 2, 64))  # in scale
    draws[8:, :, 3] += 1.5
    draws[..., 4] = 7
    draws[..., 5] = np.arange(64) == 0  # too rare to judge
    scores = normal_scores(draws)
    assert np.flatnonzero(r_hat(scores) > 1.1).tolist() == [1, 2]
    assert np.flatnonzero(chance_of_drift(scores) < 1e-5).tolist() == [3]


@pytest.mark.parametrize("shape", [-0.5, 0.2, 0.5, 1.0])
def test_pareto_k_recovers_a_known_tail(shape):
    weights = (np.random.default_rng(0).random(200_000) ** -shape - 1) / shape
    assert pareto_k(np.log(weights)) == pytest.approx(shape, abs=0.12)
