"""Finding the coordinates that drive the others' curvature, as a hierarchy's scales do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from jti.references.gaussian import Gaussian, robust_scale, times

# From states to the gradients of the log prior and the log likelihood, on a middle axis.
Gradients = Callable[[np.ndarray], np.ndarray]

MAX_HUBS = 4
SIGNIFICANCE = 30  # in squared standard errors, high because draws are correlated
_SCREENED = 256  # of many coordinates, so many are asked what drives them
_CANDIDATES = 32
_MIN_EFFECT = 0.01  # the variance in log curvature that a driver must explain


@dataclass(frozen=True)
class Sample:
    """Draws from a density that can be probed."""

    states: np.ndarray
    gradients: np.ndarray
    gradients_at: Gradients
    rng: np.random.Generator

    @property
    def step(self) -> float:
        return float(np.finfo(self.gradients.dtype).eps) ** 0.4

    def curvatures(self, factor: np.ndarray, moved: np.ndarray) -> np.ndarray:
        """At each draw, each term's curvature along the `moved` axes, plus noise of mean zero."""
        signs = self.rng.choice([-1.0, 1.0], self.states.shape) * moved
        change = self.gradients - self.gradients_at(self.states + self.step * times(factor, signs))
        return by_term(change, factor) * signs[:, None] / self.step

    def hessians(self, state: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """Each term's negative Hessian, along the columns of `factor`."""
        gradients = self.gradients_at(np.vstack([state, state + self.step * factor.T]))
        hessians = ((gradients[0] - gradients[1:]) @ factor / self.step).swapaxes(0, 1)
        return (hessians + hessians.swapaxes(1, 2)) / 2


def by_term(gradients: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """`gradients @ factor` as one product, where NumPy would make one for each draw."""
    if factor.ndim == 1:
        return gradients * factor
    return (gradients.reshape(-1, len(factor)) @ factor).reshape(*gradients.shape[:-1], -1)


def axes_of(states: np.ndarray) -> Gaussian:
    return Gaussian(*location_and_scale(states))


def location_and_scale(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centre, scale = robust_scale(points)
    return centre, np.where(scale > 0, scale, 1.0)


def log_size(curvatures: np.ndarray) -> np.ndarray:
    return np.log(np.abs(curvatures) + 1e-12)


def find_drivers(sample: Sample, axes: Gaussian, *, screen: bool) -> list[int]:
    white = axes.whiten(sample.states)
    curvatures = sample.curvatures(axes.factor, np.ones(white.shape[1]))
    kept = _screened(white, curvatures, sample.rng) if screen else np.arange(white.shape[1])
    return _confirmed(sample, axes, kept[_selected(white[:, kept], curvatures[..., kept])].tolist())


def with_faint_drivers(sample: Sample, axes: Gaussian, drivers: list[int], most: int) -> list[int]:
    """Adds those whose own prior is not Gaussian, if there are at `most` so many in all.

    The data can swamp the curvature from an upper layer's scale everywhere but in its neck.
    """
    steps = np.diag(axes.factor)
    slopes = sample.gradients_at(np.vstack([axes.mean + steps, axes.mean - steps, axes.mean]))[:, 0]
    ahead, behind = (np.diag(part - slopes[-1]) for part in np.split(slopes[:-1], 2))
    bent = np.abs(ahead + behind) > 1e-3 * np.abs(ahead - behind)
    found = np.union1d(drivers, np.flatnonzero(bent)).astype(int).tolist()
    if not len(drivers) < len(found) <= min(2 * most, len(steps) - 1):
        return drivers
    found = sorted({*drivers, *_confirmed(sample, axes, found)})
    return found if len(found) <= most else drivers


def _screened(white: np.ndarray, curvatures: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A sample of the coordinates, and those that go most closely with that sample's curvature."""
    asked = rng.choice(white.shape[1], _SCREENED, replace=False)
    responses = log_size(curvatures[..., asked]).reshape(len(white), -1)
    inputs = np.clip(white, -5, 5)
    effects = (((inputs - inputs.mean(0)).T @ responses) ** 2).sum(1)
    return np.union1d(asked, np.argsort(effects)[-_CANDIDATES:])


def _selected(white: np.ndarray, curvatures: np.ndarray) -> list[int]:
    """The coordinates on which others' curvature depends, by forward selection."""
    count, size = white.shape
    owner = np.tile(np.arange(size), 2)
    responses = log_size(curvatures).reshape(count, -1)
    # A term with a small share of a coordinate's curvature matters little, however it varies.
    shares = np.abs(curvatures) / (np.abs(curvatures).sum(1, keepdims=True) + 1e-12)
    weights = shares.mean(0).ravel()
    inputs = np.clip(white, -5, 5)
    inputs, responses = inputs - inputs.mean(0), responses - responses.mean(0)
    gram, cross = inputs.T @ inputs / count, inputs.T @ responses / count
    unexplained, drivers = responses.var(0), list[int]()
    while len(drivers) <= size // 2:
        # Its own coordinate is allowed for first, or any neighbour would stand in for that.
        variance = np.maximum(np.diag(gram), 1e-9)
        overlap = gram[:, owner] / variance[owner]
        partial = cross - overlap * cross[owner, np.arange(2 * size)]
        explained = partial**2 / np.maximum(variance[:, None] - overlap * gram[:, owner], 1e-4)
        real = (explained * count > SIGNIFICANCE * unexplained) & ~np.isin(owner, drivers)
        effects = (explained * real) @ weights
        best = int(np.argmax(effects))
        if effects[best] < _MIN_EFFECT:
            break
        drivers.append(best)
        unexplained = unexplained - cross[best] ** 2 / variance[best]
        cross = cross - np.outer(gram[best], cross[best]) / variance[best]
        gram = gram - np.outer(gram[best], gram[best]) / variance[best]
    return drivers


def _confirmed(sample: Sample, axes: Gaussian, drivers: list[int]) -> list[int]:
    """Those that change the other coordinates' curvature when moved alone. Others are proxies."""
    if not drivers:
        return []
    size = len(axes.mean)
    driven = ~np.isin(np.arange(size), drivers)
    moves = (np.arange(size) == np.array([-1, *drivers])[:, None]) * axes.factor
    points = sample.states[sample.rng.integers(len(sample.states), size=4), None] + moves
    probes = sample.rng.choice([-1.0, 1.0], (4, 1, size)) * driven * axes.factor
    before, after = (
        sample.gradients_at((points + step * probes).reshape(-1, size)) for step in (0, sample.step)
    )
    products = ((before - after) * axes.factor)[..., driven].reshape(*points.shape[:2], 2, -1)
    change = np.abs(products[:, 1:] - products[:, :1]).sum(2)
    shares = change / (np.abs(products[:, :1]).sum(2) + 1e-30)
    return [driver for driver, share in zip(drivers, np.median(shares.max(2), 0)) if share > 0.02]


def gain_powers(sample: Sample, drivers: list[int]) -> np.ndarray:
    """By driver and coordinate, c where the likelihood sees only `exp(c * driver) * coordinate`.

    Its slope in such a driver is then exactly the sum of c × coordinate × slope.
    """
    states, gradients, size = sample.states, sample.gradients, sample.states.shape[1]
    if len(states) < 2 * size:  # that holds anywhere, so shuffled draws can make up the number
        states = sample.rng.permuted(np.resize(states, (2 * size, size)), axis=0)
        gradients = sample.gradients_at(states)
    slopes = gradients[:, 1].astype(float)
    driven = np.setdiff1d(np.arange(size), drivers)
    inputs, targets = (states * slopes)[:, driven], slopes[:, drivers]
    length = np.linalg.norm(np.hstack([inputs, targets]), axis=1, keepdims=True) + 1e-300
    inputs, targets = np.nan_to_num(inputs / length), np.nan_to_num(targets / length)
    found = np.linalg.lstsq(inputs, targets, rcond=1e-9)[0]
    exact = ((targets - inputs @ found) ** 2).sum(0) < 0.1 * (targets**2).sum(0)
    powers = np.zeros((len(drivers), size))
    powers[:, driven] = (found * exact * (np.abs(found) > 0.1) * (np.abs(found) < 2.5)).T
    return powers


def with_gains(sample: Sample, drivers: list[int], powers: np.ndarray) -> Sample:
    """With coordinates multiplied by the drivers' exponentials."""
    middle = axes_of(sample.states).mean[drivers]

    def gains(states: np.ndarray) -> np.ndarray:
        return np.exp(np.clip((states[:, drivers] - middle) @ powers, -100, 100))

    def gradients_at(states: np.ndarray) -> np.ndarray:  # right for all but the drivers
        found = sample.gradients_at(states / gains(states))
        return (found / gains(states)[:, None]).astype(found.dtype)

    gain = gains(sample.states)
    gradients = (sample.gradients / gain[:, None]).astype(sample.gradients.dtype)
    return Sample(sample.states * gain, gradients, gradients_at, sample.rng)


def noisiest(sample: Sample, axes: Gaussian, drivers: list[int]) -> list[int]:
    """Hubs, without a Hessian: a probe's noise in one coordinate is its coupling to the others."""
    typical = np.abs(axes.whiten(sample.states)[:, drivers]).sum(1).argmin()
    rows = np.full(_CANDIDATES, typical)
    at_one = replace(sample, states=sample.states[rows], gradients=sample.gradients[rows])
    moved = ~np.isin(np.arange(len(axes.mean)), drivers)
    # In units of each coordinate's own curvature, the noise sums its squared partial correlations.
    diagonal = np.abs(at_one.curvatures(axes.factor, moved).sum(1).mean(0))
    units = axes.factor / np.sqrt(np.maximum(diagonal, 1))
    curvatures = at_one.curvatures(units, moved).sum(1)
    coupling = curvatures.var(0) / np.maximum(curvatures.mean(0) ** 2, 1)
    strongest = np.argsort(-coupling)[:MAX_HUBS]
    return strongest[coupling[strongest] > max(3 * np.median(coupling), 0.05)].tolist()
