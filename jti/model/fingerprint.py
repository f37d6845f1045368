"""Telling whether two traced computations are the same."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Hashable
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro
from jax.extend.core import Literal

_LIBRARIES = tuple(os.path.dirname(str(module.__file__)) + os.sep for module in (jax, numpyro))
# Their jaxprs say what they compute. The rest is new at every trace, and says how to transform it.
_WITH_RULES = ("custom_jvp", "custom_vjp", "custom_vmap", "remat", "checkpoint")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def fingerprint(jaxpr: Any, *, differentiated: bool) -> Hashable:
    """Covers every operation, shape, constant and derivative rule, but no outermost `consts`."""
    found, has_own_rules = _digest(jaxpr)
    if not (differentiated and has_own_rules):
        return found

    def pulled_back(consts: list[jax.Array], *inputs: jax.Array) -> Any:
        outputs, pull_back = jax.vjp(partial(jax.core.eval_jaxpr, jaxpr.jaxpr, consts), *inputs)
        return pull_back(outputs)

    # A rule is a Python function, so it shows only once it has been applied.
    try:
        derivative = jax.make_jaxpr(pulled_back)(jaxpr.consts, *jaxpr.in_avals)
    except (ValueError, NotImplementedError):  # then no program holds a derivative either
        return found
    return found, _digest((derivative,))[0]


def _has_own_rule(equation: Any) -> bool:
    """Whether it has a custom derivative other than JAX's or NumPyro's, which cannot change."""
    if not equation.primitive.name.startswith(("custom_jvp", "custom_vjp")):
        return False
    inner = equation.params["call_jaxpr"]
    source = getattr(inner, "jaxpr", inner).debug_info.func_filename
    return not (source or "").startswith(_LIBRARIES)


def _hashable(value: object) -> object:
    try:
        hash(value)
    except TypeError:  # then this computation is like no other
        return object()
    return value


def _digest(jaxpr: Any) -> tuple[Hashable, bool]:
    """A jaxpr's printed form will not do: it leaves out the constants of nested `jit` calls."""
    digest, own_rules = hashlib.sha256(), []
    opaque: list[object] = []  # such as callbacks, which only their identity tells apart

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
        elif _ADDRESS.search(shown := repr(value)):
            opaque.append(_hashable(value))
        else:
            digest.update(shown.encode())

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
            own_rules.append(_has_own_rule(equation))
            add_variables([*equation.invars, *equation.outvars])
            has_rules = equation.primitive.name.startswith(_WITH_RULES)
            for name, value in equation.params.items():
                if name == "callback":
                    opaque.append(value)
                elif hasattr(value, "eqns") or not has_rules:
                    add_parameter(value)
        add_variables(jaxpr.outvars)

    (add_parameter if isinstance(jaxpr, tuple) else add_jaxpr)(jaxpr)
    return (digest.digest(), *opaque), any(own_rules)
