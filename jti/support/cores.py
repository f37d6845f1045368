"""Sharing work that releases Python's lock, as NumPy's and XLA's does, among the host's cores."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import cache

_shared = ContextVar("shared", default=False)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores(), thread_name_prefix="jti-host")


def on_all_cores[Part, Outcome](
    function: Callable[[Part], Outcome], parts: Sequence[Part]
) -> Iterator[Outcome]:
    """`map`, under the caller's `np.errstate`."""
    if _shared.get():  # a thread that waited for others of its pool could wait for ever
        return map(function, parts)
    context = copy_context()
    context.run(_shared.set, True)
    return _threads().map(lambda part: context.copy().run(function, part), parts)
