"""The vectorised functions, as the programs compile them, against NumPy's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jti.runtime import elementary
from jti.runtime.workarounds import compiler_options, lower_for_cpu

RNG = np.random.default_rng(0)
EDGES = np.array([0.0, 1.0, -1.0, -2.0, np.inf, -np.inf, np.nan])


def spread(low, high):
    return 10 ** RNG.uniform(low, high, 2**14)


ANGLES = np.concatenate([spread(-300, 0), spread(-1, 8), np.pi / 4 * np.arange(9)])
ARGUMENTS = {
    "sin": np.concatenate([ANGLES, -ANGLES]),
    "cos": np.concatenate([ANGLES, -ANGLES]),
    "log": np.concatenate([spread(-307, 308), 1 + spread(-16, 0), 1 - spread(-16, 0)]),
    "log1p": np.concatenate([spread(-300, 308), -spread(-20, 0), spread(-16, 0) - 1]),
}


@pytest.mark.parametrize("thorough", [False, True])
@pytest.mark.parametrize("name", ARGUMENTS)
def test_each_is_within_a_few_roundings(name, thorough):
    x = np.concatenate([EDGES, ARGUMENTS[name]])
    options = compiler_options(
        quick=True, thorough=thorough, unoptimised=False, plain=False, has_fft=False
    )
    with np.errstate(all="ignore"), jax.default_device(jax.devices("cpu")[0]):
        for function in getattr(elementary, name), getattr(jnp, name):
            program = lower_for_cpu(jax.jit(function).trace(x), vectorised=True).compile(options)
            np.testing.assert_allclose(program(x), getattr(np, name)(x), rtol=1e-15)


def test_a_huge_angle_is_as_good_as_its_own_rounding():
    x = np.concatenate([spread(8, 16), spread(16, 308)])
    found = np.array(jax.jit(elementary.sin)(x))
    assert (np.abs(found) <= 1).all()
    assert (np.abs(found - np.sin(x)) <= np.spacing(x)).all()
