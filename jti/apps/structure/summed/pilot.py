"""Chains on the posterior, which find its modes and fit a start to each.

Every chain begins on its own. All of them propose from one start, refitted to their pooled draws
after each window, so they settle far sooner than an optimiser or a Gibbs sampler would.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from threading import Event

import jax
import jax.numpy as jnp
import numpy as np

from jti.apps.structure.assumptions import Assumptions
from jti.apps.structure.summed import model
from jti.apps.structure.summed.cloud import APART, CHAINS, Cloud, squared_distance
from jti.apps.structure.summed.model import Data, Layers
from jti.apps.structure.summed.panel import Panel
from jti.support.trees import Array, Tree, take

# Windows, as the sweeps between a chain's kept draws. Early fits are soon out of date.
_OPENING = (1,) * 8 + (2,) * 6 + (4,) * 3
_CLOSING_IN = (1, 1, 2, 2, 4, 4)
_SETTLING, _MOST_SETTLING = (8,), 12
_KEPT = 8  # draws from each chain in a window
# A start fitted to n draws is worse by half its parameters over n, and it has tens of thousands.
_LAST_KEPT, _LAST_WINDOW, _MOST_LAST = 96, 4, 10
_NATS_PER_SWEEP = 4  # of the gap between the bounds; annealing at this pace leaves about 10

_log_ratios = jax.jit(model.log_ratios)


@jax.jit
def _sweep(
    seed: Array, data: Data, state: Layers[Array], beta: float
) -> tuple[Layers[Array], Array]:
    chains = state, jnp.full(CHAINS, beta, float)
    state, _, ratios = model.sweeps(jax.random.key(seed), (data, 1), chains)
    return state, ratios


@jax.jit
def _described(data: Data, state: Layers[Array], ratios: Array) -> tuple[Tree, ...]:
    """As a `Cloud` holds it."""
    values, surprise = model.forward(state, data)
    along = sum(jnp.einsum("dbr,dbc->rc", *pair) for pair in zip(data.ridges.axes, state))
    return values, ratios, ratios - surprise, along


@dataclass(frozen=True, eq=False)
class Mode:
    cloud: Cloud
    data: Data
    log_mass: float  # midway between a lower and an upper bound
    doubt: float  # the gap between those
    steady: bool = False  # whether its chains stopped drifting; if not, the upper bound may fail

    @property
    def ancestry(self) -> np.ndarray:
        return np.asarray(self.data.rivals[0])

    def is_like(self, other: Mode) -> bool:
        return squared_distance(self.ancestry, other.ancestry) < APART / 2 * self.cloud.scatter


@dataclass(frozen=True)
class Pilot:
    rng: np.random.Generator
    panel: Panel
    populations: int
    assumptions: Assumptions
    abandoned: Event = field(default_factory=Event)  # Ctrl-C reaches only the main thread

    def scattered(self) -> Cloud:
        """Independent chains, run until each has found a mode."""
        (alleles, loci), count = self.panel.exists.shape, self.populations
        shapes = (count - 1, self.panel.individuals), (count, (alleles - 1) * loci), (1, 1)
        ancestry, frequencies, alpha = self._normal(shapes, _KEPT * CHAINS)
        frequencies -= _even_sticks(np.sum(self.panel.exists, 0))
        ancestry -= _even_sticks(np.array([count]))[..., None]
        blind = Cloud(Layers(ancestry, frequencies, alpha - 2), *np.zeros((3, _KEPT * CHAINS)))
        return self._run(blind, _OPENING, any_labels=True)[0]

    def mode_of(self, cloud: Cloud) -> Mode:
        """From chains that are all in one."""
        cloud, data = self._run(cloud, _CLOSING_IN)
        for _ in range(_MOST_SETTLING):
            cloud, data = self._run(cloud, _SETTLING)
            if cloud.is_steady:
                break
        return self._bounded(cloud, data, 1)

    def polished(self, mode: Mode) -> Mode:
        """With a start that is fit for a run, and close bounds."""
        cloud, data = self._run(mode.cloud, _SETTLING)
        for _ in range(_MOST_LAST):
            cloud = self._window(_refitted(data, cloud), cloud, _LAST_WINDOW, _LAST_KEPT)
            if steady := cloud.is_steady:
                break
        data, steps = _refitted(data, cloud), math.ceil(mode.doubt / _NATS_PER_SWEEP) + 1
        cloud = self._window(data, cloud, _LAST_WINDOW, _KEPT)
        return replace(self._bounded(cloud, data, steps), steady=steady)

    def _normal(self, shapes: Iterable[tuple[int, ...]], count: int) -> Layers[np.ndarray]:
        return Layers._make(self.rng.standard_normal((*one, count), np.float32) for one in shapes)

    def _run(
        self, cloud: Cloud, windows: Iterable[int], *, any_labels: bool = False
    ) -> tuple[Cloud, Data]:
        alpha = self.assumptions.alpha
        priors = alpha and float(alpha), float(self.assumptions.concentration)
        for sweeps in windows:
            cloud, mean, affinity = cloud.relabelled()
            affinity = np.zeros_like(affinity) if any_labels else affinity
            data = Data(self.panel, *cloud.fitted(*priors), affinity, mean[None], *priors)
            cloud = self._window(data, cloud, sweeps, _KEPT)
        return cloud, data

    def _through(self, betas: Iterable[float], data: Data, state: Tree) -> tuple[Tree, list[Array]]:
        """The state after a sweep at each β, and the log ratios on the way."""
        ratios = []
        for beta in map(float, betas):
            if self.abandoned.is_set():
                raise CancelledError
            state, found = _sweep(self.rng.integers(2**32), data, state, beta)
            ratios.append(found.block_until_ready())  # so that Ctrl-C never waits for a queue
        return state, ratios

    def _window(self, data: Data, cloud: Cloud, sweeps: int, kept: int) -> Cloud:
        state, data, draws = _last_states(data, cloud), jax.device_put(data), []
        for _ in range(kept):
            state, ratios = self._through(np.ones(sweeps), data, state)
            draws.append(_described(data, state, ratios[-1]))
        return Cloud(*jax.tree.map(lambda *parts: np.concatenate(parts, -1), *draws))

    def _bounded(self, cloud: Cloud, data: Data, steps: int) -> Mode:
        """Annealing up from the start runs low, and down from the posterior high.

        This is the bidirectional Monte Carlo of Grosse, Ghahramani and Adams (2015).
        """
        shared, rising = jax.device_put(data), np.sin(np.linspace(0, np.pi / 2, steps + 1)) ** 2

        def work(state: Tree, betas: np.ndarray) -> float:
            ratios = [_log_ratios(state, shared), *self._through(betas[1:-1], shared, state)[1]]
            return float(np.median(np.abs(np.diff(betas)) @ np.array(ratios)))

        low = work(self._normal((part.shape for part in data.start), CHAINS), rising)
        high = work(_last_states(data, cloud), rising[::-1])
        return Mode(cloud, data, (low + high) / 2, abs(high - low))


def _last_states(data: Data, cloud: Cloud) -> Layers[np.ndarray]:
    last = take(cloud.values, np.s_[..., -CHAINS:])
    values = model.for_copulas(last, data.start.alpha if data.alpha is None else None)
    return Layers._make(part.inverse(own) for part, own in zip(data.start, values))


def _even_sticks(sizes: np.ndarray) -> np.ndarray:
    """Minus the logits that give equal shares, by stick and then simplex."""
    left = sizes - 1 - np.arange(max(sizes.max() - 1, 1))[:, None]
    return np.log(np.maximum(left, 1), dtype=np.float32).reshape(-1, 1)


def _refitted(data: Data, cloud: Cloud) -> Data:
    start, ridges = cloud.fitted(data.alpha, data.concentration)
    return data._replace(start=start, ridges=ridges)
