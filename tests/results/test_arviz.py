import numpy as np
import pytest

import jti


def test_awkward_names_are_kept():
    pytest.importorskip("arviz")
    names = ["a/x", "a.x", "draw", "chain", "draw_"]
    draws = {name: np.full(16, float(place)) for place, name in enumerate(names)}
    posterior = jti.Result(0.0, 0.0, 0.0, draws=draws, chains=4).to_arviz().posterior
    found = {name: float(values.mean()) for name, values in posterior.data_vars.items()}
    assert found == {"a.x_": 0, "a.x": 1, "draw__": 2, "chain_": 3, "draw_": 4}
