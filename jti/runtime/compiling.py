"""What keeps compilation short, since it takes most of a small model's first run."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax


def compiler_options(*, quick: bool, unoptimised: bool, plain: bool) -> dict[str, Any]:
    """For a CPU program. A `plain` one fuses nothing, so that it can vouch for the others."""
    options: dict[str, Any] = {}
    if plain:
        options |= {"xla_disable_hlo_passes": "fusion", "xla_cpu_experimental_ynn_fusion_type": ""}
    if quick or plain:
        options["xla_cpu_parallel_codegen_split_count"] = 1  # programs already compile side by side
        # Level 1 compiles no sooner than 2. Level 0 takes half the time, and runs at a third.
        options["xla_backend_optimization_level"] = 0 if plain or unoptimised else 2
    if quick:
        options["xla_cpu_prefer_vector_width"] = 512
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
