"""Opening saved results."""

from __future__ import annotations

import os
from typing import Any

from jti.results.comparison import Comparison
from jti.results.result import RESULT_RECORDS
from jti.support import storage
from jti.support.errors import ConvergenceError, KernelError, ModelError


def load(path: str | os.PathLike[str]) -> Any:
    """A saved `Result` or `Comparison`, or a checkpoint's `Result` so far."""
    if (result := storage.read(path, "result", RESULT_RECORDS)) is not None:
        return result
    fields = storage.read(path, "comparison", RESULT_RECORDS)

    def failure(name: Any, kind: str, message: str) -> Exception:
        if kind == "ConvergenceError":
            return ConvergenceError(fields["results"][name])
        return {"ModelError": ModelError, "KernelError": KernelError}.get(kind, RuntimeError)(
            message
        )

    failures = {name: failure(name, *saved) for name, saved in fields["failures"].items()}
    return Comparison(**{**fields, "failures": failures})
