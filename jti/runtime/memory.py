"""What a model costs: how wide its batch is, and how much of it fits in memory at once."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params

from jti.model.density import Data, Density, Function
from jti.runtime.devices import Devices
from jti.runtime.particles import Plan
from jti.support.errors import ModelError

CPU_WIDTH = 64
ACCELERATOR_WIDTH = 2048
MAX_BATCH_NUMBERS = 2**17  # states cross to the host between chunks, which must stay cheap
CPU_BLOCK_BYTES = 2**24  # a tall likelihood runs twice as fast in blocks that fit the cache
OWN_KERNEL_BLOCK_BYTES = 2**28  # such a kernel may vectorise over chains, and needs many
# Copies of a state that one slot needs, for its offers, draws and the prior draws.
_COPIES_PER_SLOT = 100


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _shapes(jaxpr: Any) -> Iterator[tuple[int, ...]]:
    """Of every array that a computation makes."""
    for equation in _equations(jaxpr):
        yield from (getattr(variable.aval, "shape", ()) for variable in equation.outvars)


def _largest_array(function: Function) -> float:
    return max(map(math.prod, _shapes(function.jaxpr.jaxpr)), default=1)


def _largest_array_per_chain(function: Function, shared: int) -> float:
    """Leaves out arrays made from the data alone, by tracing a batch of a telltale width."""
    closed, width = function.jaxpr, 1009
    axes = [None] * shared + [0] * (len(closed.in_avals) - shared)
    inputs = [
        jax.ShapeDtypeStruct((width,) * (axis == 0) + aval.shape, aval.dtype)
        for axis, aval in zip(axes, closed.in_avals)
    ]
    batched = jax.make_jaxpr(jax.vmap(jaxpr_as_fun(closed), tuple(axes)))(*inputs)
    sizes = (math.prod(shape) for shape in _shapes(batched.jaxpr) if width in shape)
    return max(sizes, default=width) / width


def _work(jaxpr: Any) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        inner = sum(map(_work, jaxprs_in_params(equation.params)))
        arrays = equation.invars + equation.outvars
        size = max((math.prod(getattr(array.aval, "shape", ())) for array in arrays), default=1)
        # The length of a while loop is unknown, and a callback's cost is too.
        name = equation.primitive.name
        repeats = equation.params.get("length", 20 if name == "while" else 1)
        total += inner * repeats or (1e5 if "callback" in name else size)
    return total


def work_per_draw(density: Density) -> float:
    """Roughly how many numbers it takes to evaluate the model at a new point."""
    functions = density.log_prior, density.values, density.likelihood
    return 20 * density.size + sum(_work(function.jaxpr.jaxpr) for function in functions)


def _available_bytes(devices: Devices) -> float:
    if not devices.on_cpu:
        return devices.mesh.local_devices[0].memory_stats()["bytes_limit"]
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def plan_batch(
    density: Density, data: Data, kernel: str, devices: Devices, chains: int | None = None
) -> Plan:
    """Chooses the width by device and the block by memory, or refuses a hopeless size."""
    available, item = _available_bytes(devices), density.dtype.itemsize
    width = CPU_WIDTH if devices.on_cpu else ACCELERATOR_WIDTH
    while width > CPU_WIDTH and width * density.size > MAX_BATCH_NUMBERS:
        width //= 2
    room: float = CPU_BLOCK_BYTES if density.continuous else OWN_KERNEL_BLOCK_BYTES
    room = room if devices.on_cpu else available / 8
    functions = list(filter(None, (density.log_prior, density.likelihood, density.step)))
    per_chain = 4 * item * max(map(_largest_array, functions))
    if per_chain * width > room:  # only then is another trace worth its time
        per_chain = (
            4 * item * max(_largest_array_per_chain(part, len(data.leaves)) for part in functions)
        )
    state = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(density.sample.outputs))
    per_slot = 2 * _COPIES_PER_SLOT * state * (4 if density.continuous else 1)  # with gradients
    asked = chains and -(-chains // devices.groups)
    needed = (asked or CPU_WIDTH) * per_slot + 2 * per_chain
    if needed > available:
        raise ModelError(
            f"This model needs about {needed / 2**30:,.0f} GiB ({density.size:,} parameters, and "
            f"{per_chain / 2**30:,.1f} GiB for one gradient), but the device has "
            f"{available / 2**30:,.0f} GiB."
        )
    block = 2 ** int(math.log2(max(room / per_chain, 1)))
    operations = frozenset(
        equation.primitive.name for part in functions for equation in _equations(part.jaxpr.jaxpr)
    )
    return Plan(density, kernel, asked or width, block, operations)
