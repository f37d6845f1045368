"""Which large models are worth a dense basis."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import jti
from benchmarks.problems import normal
from jti.engine.options import Options
from jti.engine.survey import new_sampler
from jti.modes.laplace import needs_dense_basis

SIZE = 300
SHAPES = {
    "independent": (lambda x: x, False),
    "a shared mean and slope": (
        lambda x: x[2:] + x[0] + x[1] * jnp.cos(jnp.arange(2, SIZE)),
        False,
    ),
    "one collinear pair": (lambda x: jnp.append(x[2:], 100 * (x[0] + x[1])), True),
    "a random walk": (jnp.cumsum, True),
}


@pytest.mark.parametrize("name", SHAPES)
def test_correlations_need_a_matrix_unless_they_run_through_hubs(name, key):
    seen, dense = SHAPES[name]
    model = jti.Model(dist.Normal().expand([SIZE]), lambda x: normal(0.0, seen(x), 1.0).sum())
    sampler, _ = new_sampler(key, model, Options())
    assert needs_dense_basis(sampler, np.zeros(SIZE), np.ones(SIZE)) == dense
