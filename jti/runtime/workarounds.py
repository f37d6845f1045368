"""What keeps XLA from hanging, giving wrong numbers or compiling for too long, by JAX version."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.lax import linalg

from jti.runtime import elementary
from jti.support.xla import ONLY_YNNPACK_PRODUCTS

_BEFORE_0_11 = jax.__version_info__ < (0, 11)
_BEFORE_0_12 = jax.__version_info__ < (0, 12)
# Far under the size, in multiplications, at which jaxlib shares a batch between threads.
_UNSHARED_WORK = 8000
# The size of array at which vectorising repays the longer compilation.
_WORTH_IT = {lax.sin_p: 2**9, lax.cos_p: 2**9, lax.log_p: 2**13, lax.log1p_p: 2**13}
_BATCHED_LAPACK_CALLS = (
    "cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr schur svd "
    "triangular_solve tridiagonal tridiagonal_solve"
)


def compiler_options(
    *, quick: bool, thorough: bool, unoptimised: bool, plain: bool, has_fft: bool
) -> dict[str, Any]:
    """For a CPU program. A `plain` one fuses nothing, so that it can vouch for the others."""
    options: dict[str, Any] = {}
    skipped = ["fusion"] if plain else []
    if _BEFORE_0_12:
        # Splitting a large operation between threads gives wrong numbers inside a loop.
        skipped.append("cpu-parallel-task-assigner")
        if has_fft:  # which waits for the thread pool from inside it, as LAPACK does below
            options["xla_cpu_multi_thread_eigen"] = False
        options |= ONLY_YNNPACK_PRODUCTS
    if plain:
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
    if skipped:
        options["xla_disable_hlo_passes"] = ",".join(skipped)
    # Compiling takes most of a small model's first run. These cut it by a third for about a
    # tenth of the sampling speed.
    if quick or plain:
        options["xla_cpu_parallel_codegen_split_count"] = 1  # programs already compile side by side
        level = 2 if _BEFORE_0_11 or thorough else 1
        options["xla_backend_optimization_level"] = 0 if plain or unoptimised else level
    if quick and thorough:
        options["xla_cpu_prefer_vector_width"] = 512
    elif quick and _BEFORE_0_11:  # three times quicker, but they miscompile unfused transposes
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def kept_in_persistent_cache() -> AbstractContextManager[object]:
    """JAX's cache passes over programs that compile in under a second, as most of jti's do.

    That limit is lifted on this thread, unless the user has chosen another.
    """
    name = "jax_persistent_cache_min_compile_time_secs"
    setting: Any = jax.config._value_holders[name]  # private; it alone can be set for one thread
    return setting(0.0) if setting.value == 1 else nullcontext()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Tracing makes so many objects that Python would keep searching all of JAX for cycles."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def lower_for_cpu(traced: jax.stages.Traced, *, vectorised: bool) -> jax.stages.Lowered:
    """Lowers a program so that it cannot deadlock, and with `elementary` functions if wanted."""
    if not _BEFORE_0_12:
        return traced.lower()
    return traced.lower(_private_parameters=_lowering_parameters(vectorised))


@cache
def _lowering_parameters(vectorised: bool) -> Any:
    from jax._src.interpreters import mlir  # private, but those releases no longer change

    rules = _sliced_lapack(mlir) + (_vectorised_functions(mlir) if vectorised else ())
    return mlir.LoweringParameters(override_lowering_rules=rules)


def _vectorised_functions(mlir: Any) -> tuple[Any, ...]:
    def lowering(primitive: Any, fewest: int, context: Any, operand: Any, **params: Any) -> Any:
        [array] = context.avals_in
        if array.dtype != np.float64 or array.size < fewest:
            return mlir._lowerings[primitive].rule(context, operand, **params)
        function = getattr(elementary, primitive.name)
        return mlir.lower_fun(function, multiple_results=False)(context, operand)

    return tuple((call, partial(lowering, call, fewest)) for call, fewest in _WORTH_IT.items())


def _sliced_lapack(mlir: Any) -> tuple[Any, ...]:
    """Before 0.12, jaxlib hands a batch of matrices to its thread pool and waits for it.

    It often waits on one of that pool's threads. As many such calls as there are cores then wait
    for ever, in one program or several. Small slices of the batch stay on the calling thread.
    """
    from jax._src.lax import linalg as primitives

    def lowering(primitive: Any, context: Any, *operands: Any, **params: Any) -> Any:
        shapes = [aval.shape for aval in context.avals_in]
        vectors = primitive is linalg.tridiagonal_solve_p
        batch = shapes[-1 if vectors else 0][:-2]
        sides = [side for shape in shapes for side in shape[len(batch) :]]
        work = max(sides) * (shapes[-1][-1] if vectors else min(shapes[0][-2:]) ** 2)
        size = max(_UNSHARED_WORK // max(work, 1), 1)
        if math.prod(batch) <= size:
            usual = mlir._platform_specific_lowerings["cpu"][primitive].rule
            return usual(context, *operands, **params)

        def in_slices(*arrays: Any) -> Any:
            rows = [array.reshape(-1, *array.shape[len(batch) :]) for array in arrays]
            results = jax.lax.map(
                lambda row: primitive.bind(*row, **params),
                rows,
                batch_size=size if size > 1 else None,
            )
            return jax.tree.map(lambda leaf: leaf.reshape(*batch, *leaf.shape[1:]), results)

        return mlir.lower_fun(in_slices, primitive.multiple_results)(context, *operands)

    calls = [getattr(primitives, f"{name}_p") for name in _BATCHED_LAPACK_CALLS.split()]
    return tuple((call, partial(lowering, call)) for call in calls)
