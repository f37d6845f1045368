"""A straight path between two densities, as weights on (prior, likelihood, reference)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from jti.references.gaussian import Gaussian
from jti.references.mixture import Mixture
from jti.references.warp import Warp
from jti.runtime.particles import Particles


@dataclass(frozen=True, eq=False)
class Path:
    """From the prior or a `reference`, to the posterior or, without `likelihood`, the prior.

    With a `warp`, states, terms, the reference and the basis are all in its coordinates.
    """

    basis: Gaussian | None = None  # along whose axes the kernels have a diagonal metric
    reference: Mixture | None = None
    likelihood: bool = True
    warp: Warp | None = None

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

    def log_weights(self, particles: Particles) -> np.ndarray:
        """The integrand, for particles whose reference term may be another path's."""
        assert self.reference is not None
        distances = self.reference.squared_distances(particles.state)
        return particles.log_posterior - self.reference.log_density(distances)

    def to_model(self, particles: Particles) -> Particles:
        """States and terms in the model's own coordinates."""
        if self.warp is None:
            return particles.without_gradients()
        states, log_jacobian = self.warp.forward(particles.state)
        return _moved(particles, states, -log_jacobian)

    def from_model(self, particles: Particles) -> Particles:
        if self.warp is None:
            return particles.without_gradients()
        return _moved(particles, *self.warp.inverse(particles.state))


def _moved(particles: Particles, states: np.ndarray, log_jacobian: np.ndarray) -> Particles:
    return Particles(states, particles.terms + np.outer(log_jacobian, [1, 0, 0]), None)
