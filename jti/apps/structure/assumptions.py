"""The settings of a population model."""

from __future__ import annotations

from dataclasses import dataclass

from jti.support.validation import require_positive

MAX_ALPHA = 10.0


@dataclass(frozen=True)
class Assumptions:
    """The model of Pritchard, Stephens and Donnelly (2000), with independent frequencies.

    Attributes:
        admixture: Whether each gene copy has its own population, or each individual.
        alpha: The Dirichlet parameter of an individual's ancestry, or None for Uniform(0, 10).
        concentration: λ, the Dirichlet parameter of the frequencies of the alleles observed.
    """

    admixture: bool = False
    alpha: float | None = 1.0
    concentration: float = 1.0

    def __post_init__(self) -> None:
        for name, value in (("lambda", self.concentration), ("alpha", self.alpha)):
            if value is None and name == "alpha":
                continue
            require_positive(name, value)
            if value and not 1e-6 <= value <= 1e6:
                raise ValueError(f"{name} must be from 1e-6 to 1e6, not {value}.")
        if self.alpha != 1 and not self.admixture:
            raise ValueError("alpha applies only to the admixture model.")
