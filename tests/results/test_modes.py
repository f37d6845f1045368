import numpy as np
import numpyro.distributions as dist
import pytest

import jti
from benchmarks.problems import bumps
from jti.results.result import Search


def test_each_modes_place_and_share_are_reported_saved_and_drawn(key, tmp_path):
    # The modes are equally wide and equally far out, so the prior leaves their weights as given.
    result = jti.evidence(key, bumps(2, 1, [0.7, 0.3], [0.6, -0.6], [0.05, 0.05]).model)
    result.save(tmp_path / "result")
    for found in result, jti.load(tmp_path / "result"):
        assert [mode.share for mode in found.modes] == pytest.approx([0.7, 0.3], abs=0.06)
        places = [mode.place for mode in found.modes]
        np.testing.assert_allclose(places, np.outer([0.6, -0.6], [1, 1]) / 1.0025, atol=1e-3)
        assert found.search.points > 30_000
        assert str(found.search) in str(found)
    pytest.importorskip("matplotlib")
    assert [axis.get_xlabel()[0] for axis in jti.plots.modes(result).axes] == ["x", "x"]


@pytest.mark.slow
def test_a_peak_on_the_seams_of_many_angles_is_one_mode(key, assert_right):
    def log_likelihood(angles):
        return dist.VonMises(angles, 300.0).log_prob(np.linspace(-0.03, 0.03, 10)).sum()

    result = jti.evidence(key, jti.Model(dist.Uniform(0, 2 * np.pi).expand([10]), log_likelihood))
    assert_right(result, -10 * np.log(2 * np.pi))
    assert (result.leading_leg, result.modes_found) == ("reference", 1)


def test_the_reach_is_the_share_that_blind_points_miss_one_time_in_twenty():
    assert (1 - Search(64, 90_000).reach) ** 30_000 == pytest.approx(0.05, abs=0.001)
