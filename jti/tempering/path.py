"""A straight path between two densities, as weights on (prior, likelihood, reference)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from jti.references.gaussian import Gaussian
from jti.references.labels import Labelling
from jti.references.mixture import Mixture
from jti.references.warp import Warp
from jti.runtime.particles import Particles
from jti.support.trees import in_blocks


@dataclass(frozen=True, eq=False)
class Path:
    """From the prior or a `reference`, to the posterior or, without `likelihood`, the prior.

    With a `warp`, states, terms, the reference and the basis are all in its coordinates. With a
    `labelling`, the path ends at one copy of the posterior.
    """

    basis: Gaussian | None = None  # along whose axes the kernels have a diagonal metric
    reference: Mixture | None = None
    likelihood: bool = True
    warp: Warp | None = None
    labelling: Labelling | None = None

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
        states, log_jacobian = (
            in_blocks(self.warp.forward, particles.state) if self.warp else (particles.state, 0)
        )
        return _moved(particles, states, -log_jacobian - self._log_weight(states))

    def from_model(self, particles: Particles) -> Particles:
        states = self.labelled(particles.state)
        moved, log_jacobian = self.warp.inverse(states) if self.warp else (states, 0)
        return _moved(particles, moved, log_jacobian + self._log_weight(states))

    def labelled(self, states: np.ndarray) -> np.ndarray:
        """The model's states, moved to the copy that the path keeps."""
        return (
            self.labelling.matched(states, np.random.default_rng(0)) if self.labelling else states
        )

    def _log_weight(self, states: np.ndarray) -> np.ndarray | int:
        return self.labelling.log_weight(states) if self.labelling else 0


def _moved(particles: Particles, states: np.ndarray, log_factor: np.ndarray | int) -> Particles:
    terms = particles.terms.astype(np.result_type(particles.terms, log_factor))
    terms[:, 0] += log_factor
    return Particles(states, terms, None)
