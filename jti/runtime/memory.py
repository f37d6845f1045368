"""What a model costs: where it runs, how wide its batch is, and how much of that fits at once."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxpr_as_fun, jaxprs_in_params

from jti.model.density import Data, Density, Function
from jti.runtime.devices import Devices
from jti.runtime.mesh import Mesh
from jti.runtime.particles import Plan
from jti.runtime.threads import Threads
from jti.support.budgets import USUAL_CHAINS
from jti.support.cores import cores
from jti.support.errors import ModelError

USUAL_WIDTH = USUAL_CHAINS // 2  # of a group on a CPU; searches and checks take it on any device
ACCELERATOR_WIDTH = 2048
# In numbers computed, as `work_per_draw` counts them.
SATURATING_WORK = 2**28  # of a group's step; beyond it, more chains only make an accelerator slower
CHEAP_WORK = 2**15  # of a draw; a sweep then takes a small part of a second
WORK_PER_THREAD = 2**10  # of a draw; with less, the host could not keep another thread busy
MAX_THREADS = 32
PADDED_WORK = 2**12  # of a draw; with more, a few states are not worth padding to a whole batch
COSTLY_TOGETHER = 16
ROOM_NUMBERS = 2**17  # beyond this, clearing a call's arrays costs more than making another call
FEWEST_SWEEPS, MOST_SWEEPS = 8, 32  # that a chunk has room for
CPU_BLOCK_BYTES = 2**25  # a tall likelihood runs twice as fast in blocks that fit the cache
LARGE_SIZE = 256  # parameters, beyond which a thousand draws show too little of their correlations
HUGE_SIZE = 2048  # parameters, beyond which moving states costs as much as evaluating them
CACHED_NUMBERS = 2**15  # in a block's states; a step passes over them a dozen times
OWN_KERNEL_BLOCK_BYTES = 2**28  # such a kernel may vectorise over chains, and needs many
# Copies of a state that one slot needs, for its offers, draws and the prior draws.
_COPIES_PER_SLOT = 100
_TELLTALE = 1009  # a batch's width that no model is likely to have among its shapes


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _shapes(jaxpr: Jaxpr) -> Iterator[tuple[int, ...]]:
    """Of every array that a computation makes."""
    for equation in _equations(jaxpr):
        yield from (getattr(variable.aval, "shape", ()) for variable in equation.outvars)


def _largest_array(function: Function) -> float:
    return max(map(math.prod, _shapes(function.jaxpr.jaxpr)), default=1)


def _batched(function: Function, data: Data) -> Jaxpr:
    """The function of a batch of `_TELLTALE` states, in which the data's own work is done once."""
    closed, shared = function.jaxpr, len(data.leaves)
    axes = [None] * shared + [0] * (len(closed.in_avals) - shared)
    inputs = [
        jax.ShapeDtypeStruct((_TELLTALE,) * (axis == 0) + aval.shape, aval.dtype)
        for axis, aval in zip(axes, closed.in_avals)
    ]
    return jax.make_jaxpr(jax.vmap(jaxpr_as_fun(closed), tuple(axes)))(*inputs).jaxpr


def _largest_array_per_chain(function: Function, data: Data) -> float:
    sizes = (math.prod(shape) for shape in _shapes(_batched(function, data)) if _TELLTALE in shape)
    return max(sizes, default=_TELLTALE) / _TELLTALE


def _work(jaxpr: Jaxpr) -> float:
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


def default_devices() -> list[jax.Device]:
    default = jax.default_device.value
    return [default] if isinstance(default, jax.Device) else jax.devices(default)


def is_accelerator(device: jax.Device) -> bool:
    return device.platform != "cpu"


def _needs_mesh(devices: Sequence[jax.Device]) -> bool:
    return is_accelerator(devices[0]) or jax.process_count() > 1


def usual_groups(devices: Sequence[jax.Device], density: Density, most_chains: float) -> int:
    """At least two, so that even a ladder as long as a group is wide has a second."""
    if _needs_mesh(devices):
        return max(len(devices), 2)
    busy = work_per_draw(density) / WORK_PER_THREAD if density.continuous else math.inf
    gradient = 4 * density.dtype.itemsize * _largest_array(density.likelihood)
    roomy = _device_bytes(devices) / 4 / (USUAL_WIDTH * _bytes_per_slot(density) + gradient)
    limits = busy, roomy, most_chains / USUAL_WIDTH
    return int(max(min(cores(), MAX_THREADS, *limits), 2))


def in_groups(devices: Sequence[jax.Device], groups: int) -> Devices:
    return (Mesh if _needs_mesh(devices) else Threads)(devices, groups)


def _device_bytes(devices: Sequence[jax.Device]) -> float:
    """Hosts must agree, so it does not depend on what is free."""
    device = next(one for one in devices if one.process_index == jax.process_index())
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit", math.inf)
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _bytes_per_slot(density: Density) -> int:
    state = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(density.sample.outputs))
    return _COPIES_PER_SLOT * state * (4 if density.continuous else 1)  # with gradients


def plan_batch(
    density: Density, data: Data, kernel: str, devices: Devices, chains: int | None = None
) -> Plan:
    """Chooses the width by cost and memory and the block by memory, or refuses a hopeless size."""
    available = _device_bytes(devices.devices) * len(devices.devices) / devices.groups
    item, per_slot = density.dtype.itemsize, _bytes_per_slot(density)
    accelerated, work = is_accelerator(devices.devices[0]), work_per_draw(density)
    functions = list(filter(None, (density.log_prior, density.likelihood, density.step)))
    width = USUAL_WIDTH
    if accelerated:
        each = sum(_work(_batched(part, data)) for part in functions) / _TELLTALE
        fits = min(ACCELERATOR_WIDTH, SATURATING_WORK / (each + 1), available / per_slot)
        width = 2 ** int(math.log2(max(fits, USUAL_WIDTH)))
    width = -(-chains // devices.groups) if chains else width

    room: float = CPU_BLOCK_BYTES if density.continuous else OWN_KERNEL_BLOCK_BYTES
    room = min(available / 4, 2**34) if accelerated else room
    per_chain = 4 * item * max(map(_largest_array, functions))
    if per_chain * width > room:  # only then is another trace worth its time
        per_chain = 4 * item * max(_largest_array_per_chain(part, data) for part in functions)
    if (needed := width * per_slot + per_chain) > available:
        raise ModelError(
            f"This model needs about {needed * devices.groups / 2**30:,.0f} GiB ({density.size:,} "
            f"parameters, and {per_chain / 2**30:,.1f} GiB for one gradient), but the devices have "
            f"{available * devices.groups / 2**30:,.0f} GiB."
        )
    block = 2 ** int(math.log2(max(room / per_chain, 1)))
    if density.continuous and not accelerated and density.size > HUGE_SIZE:
        block = min(block, 1 << (CACHED_NUMBERS // density.size).bit_length())
    operations = frozenset(
        equation.primitive.name for part in functions for equation in _equations(part.jaxpr.jaxpr)
    )
    unbounded = any(name == "while" or "callback" in name for name in operations)
    cheap = density.continuous and not unbounded and work < CHEAP_WORK
    span = 1 << (max(width, 2) - 1).bit_length()
    together = min(block, span if accelerated or work < PADDED_WORK else min(span, COSTLY_TOGETHER))
    fitting = 2 * (ROOM_NUMBERS // (2 * width * density.size))
    rows = span * (4 if accelerated else int(np.clip(fitting, 2, 8)))
    sweeps = int(np.clip(fitting, FEWEST_SWEEPS, MOST_SWEEPS))
    return Plan(density, kernel, width, block, together, rows, sweeps, cheap, operations)
