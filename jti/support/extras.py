"""Optional dependencies."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any


def require(module: str, extra: str) -> Any:
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        raise ImportError(f"This needs {package}. In jti's folder, run: pip install '.[{extra}]'")
    return importlib.import_module(module)
