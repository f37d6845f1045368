"""Telling whether two traced computations are the same."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def fingerprint(jaxpr: Any) -> Hashable:
    """Covers every operation, shape and embedded constant, but not the outermost `consts`.

    A jaxpr's printed form will not do: it leaves out the constants of nested `jit` calls.
    """
    digest, callbacks = hashlib.sha256(), []

    def add_array(value: Any) -> None:
        if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        digest.update(np.asarray(value).tobytes())

    def add_parameter(value: Any) -> None:
        if hasattr(value, "eqns"):
            for constant in getattr(value, "consts", ()):
                add_array(constant)
            add_jaxpr(value)
        elif type(value) in (tuple, list):
            for part in value:
                add_parameter(part)
        elif isinstance(value, np.ndarray):
            add_array(value)
        else:
            digest.update(_ADDRESS.sub("", repr(value)).encode())

    def add_jaxpr(jaxpr: Any) -> None:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        numbers: dict[Any, int] = {}

        def add_variables(variables: Any) -> None:
            for variable in variables:
                if isinstance(variable, Literal):
                    add_array(variable.val)
                elif variable in numbers:
                    digest.update(b"v%d" % numbers[variable])
                    continue
                else:
                    numbers[variable] = len(numbers)
                digest.update(repr(variable.aval).encode())

        add_variables([*jaxpr.constvars, *jaxpr.invars])
        for equation in jaxpr.eqns:
            digest.update(equation.primitive.name.encode())
            add_variables([*equation.invars, *equation.outvars])
            for name, value in equation.params.items():
                if name == "callback":
                    callbacks.append(value)
                elif hasattr(value, "eqns") or not hasattr(value, "call_wrapped"):
                    add_parameter(value)
        add_variables(jaxpr.outvars)

    add_jaxpr(jaxpr)
    return digest.digest(), *callbacks
