import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import jti
from tests.prior_audit import Traced


def test_a_failed_solve_is_nan_for_its_own_chain_alone():
    diffrax = pytest.importorskip("diffrax")

    def solution(start):
        """Of y' = y², which blows up before t = 1 if it starts above 1."""
        term = diffrax.ODETerm(lambda t, y, _: y**2)
        steps = diffrax.PIDController(rtol=1e-8, atol=1e-8)
        found = diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0.0, 1.0, 0.1, start, stepsize_controller=steps, max_steps=64
        )
        return found.ys[-1]

    traced = Traced(jti.Model(dist.Normal(0.0, 1.0), solution))
    value_and_grad = jax.value_and_grad(lambda x: traced.density.log_likelihood(traced.data, x))
    values, gradients = jax.jit(jax.vmap(value_and_grad))(np.array([[0.5], [2.0]]))
    np.testing.assert_allclose(values, [1, np.nan], 1e-6)
    np.testing.assert_allclose(gradients[0], 4, 1e-5)
    assert "callback" in str(jax.make_jaxpr(solution)(jnp.array(2.0)))  # the user's own call raises
