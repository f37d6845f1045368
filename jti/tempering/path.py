"""A straight path between two densities, as weights on (prior, likelihood, reference)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from jti.references.mixture import Mixture


@dataclass(frozen=True, eq=False)
class Path:
    """From the prior or a `reference`, to the posterior or, without `likelihood`, the prior."""

    reference: Mixture | None = None
    likelihood: bool = True

    @property
    def start(self) -> np.ndarray:
        return np.array([0.0, 0.0, 1.0] if self.reference else [1.0, 0.0, 0.0])

    @property
    def end(self) -> np.ndarray:
        return np.array([1.0, self.likelihood, 0.0])

    @property
    def direction(self) -> np.ndarray:
        return self.end - self.start

    def weights(self, betas: np.ndarray | float) -> np.ndarray:
        return self.start + np.multiply.outer(betas, self.direction)

    def integrand(self, terms: np.ndarray) -> np.ndarray:
        used = self.direction != 0
        return terms[..., used] @ self.direction[used]
