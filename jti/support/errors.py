"""What can go wrong, by name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Problem:
    """A check that a run failed: its `name`, what was seen, and what to change."""

    name: str
    detail: str
    advice: str

    def __str__(self) -> str:
        return f"{self.name}: {self.detail} {self.advice}"


class ModelError(ValueError):
    """The model cannot have an evidence as written."""


class KernelError(ModelError):
    """A model's own kernel reported a step that it could not make."""


class ConvergenceError(RuntimeError):
    """The budget ended with a check failing. `result` holds the unreliable estimate."""

    def __init__(self, result: Any) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        listed = "".join(f"\n  - {problem}" for problem in self.result.problems)
        return f"The run ended before its checks passed:{listed}"
