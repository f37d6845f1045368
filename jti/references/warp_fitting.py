"""Learning a `Warp` from draws, by linear regressions on the curvature measured at them.

Curvature, unlike the draws' own scatter, shows a scale's law exactly from the bulk alone. The
warp therefore follows a funnel into a neck that no chain has yet entered.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, special

from jti.references.bend_fitting import fit_bend
from jti.references.gaussian import Gaussian, robust_scale, times
from jti.references.warp import Conditionals, Margins, Warp

# From states to the gradients of the log prior and the log likelihood, on a middle axis.
Gradients = Callable[[np.ndarray], np.ndarray]

# A rotation costs a matrix product for each gradient, and bent margins several times a cheap
# model. With more coordinates a warp has neither, and its scales are known too well to need them.
MAX_ROTATED = 1024
_ROOMY_SIZE = 64
_SCREENED = 256  # of more coordinates, so many are asked what drives them
_CANDIDATES = 32
_SHARED_DRIVERS = 8
_MAX_HUBS = 4
_SIGNIFICANCE = 30  # in squared standard errors, high because draws are correlated
_MIN_EFFECT = 0.01  # the variance in log curvature that a driver must explain
_SKEWS, _POWERS = np.linspace(-0.9, 0.9, 13), (0.8, 1.0, 1.15, 1.35, 1.6, 2.0)


@dataclass(frozen=True)
class _Sample:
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
        return _by_term(change, factor) * signs[:, None] / self.step

    def hessians(self, state: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """Each term's negative Hessian, along the columns of `factor`."""
        gradients = self.gradients_at(np.vstack([state, state + self.step * factor.T]))
        hessians = ((gradients[0] - gradients[1:]) @ factor / self.step).swapaxes(0, 1)
        return (hessians + hessians.swapaxes(1, 2)) / 2


def fit_warp(
    states: np.ndarray,
    gradients: np.ndarray,
    gradients_at: Gradients,
    rng: np.random.Generator,
    *,
    light: bool = False,
) -> tuple[Warp, float, bool]:
    """The best warp found, the nats that it gains over a Gaussian, and whether it has drivers.

    A `light` one has no rotation.
    """
    sample, size = _Sample(states, gradients, gradients_at, rng), states.shape[1]
    axes = _axes(states)
    white, curvatures = axes.whiten(states), sample.curvatures(axes.factor, np.ones(size))
    kept = _screened(white, curvatures, rng) if light else np.arange(size)
    drivers = kept[_find_drivers(white[:, kept], curvatures[..., kept])].tolist()
    drivers = _confirmed(sample, axes, drivers)
    laws = [_identity(size, 0)]
    if light and ((hubs := _noisiest(sample, axes, drivers)) or drivers):
        laws.append(_fit_conditionals(sample, axes, drivers, hubs))
    warps = [_with_margins(states, axes, law, light=light) for law in laws]
    if drivers and not light:
        warps += _warps(sample, drivers, np.zeros((len(drivers), size)))
        if (powers := _powers(sample, drivers)).any():
            warps += _warps(sample, drivers, powers)
    plain, *fits = (log_density_under(warp, states, dense=not light) for warp in [None, *warps])
    best = int(np.argmax(fits))
    return warps[best], fits[best] - plain, best > 0


def bent_warp(
    states: np.ndarray, guides: np.ndarray, start: Warp | None, rng: np.random.Generator
) -> Warp:
    """A bend on top of the conditionals of `start`, or in their place if that fits better."""
    plain = identity_warp(states.shape[1])._replace(seams=start.seams if start else None)
    warps, both = [], np.vstack([states, guides])
    for outer in [plain, start] if start and start.conditionals.slopes.any() else [plain]:
        curved = outer._replace(margins=None).inverse(both)[0]
        if np.isfinite(curved).all() and curved.std(0).all():
            bend = fit_bend(curved, len(states), rng)
            margins = _fit_margins(bend.inverse(curved[: len(states)])[0])
            warps.append(outer._replace(margins=margins, bend=bend))
    return max(warps, key=lambda warp: log_density_under(warp, both), default=plain)


def _by_term(gradients: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """`gradients @ factor` as one product, where NumPy would make one for each draw."""
    if factor.ndim == 1:
        return gradients * factor
    return (gradients.reshape(-1, len(factor)) @ factor).reshape(*gradients.shape[:-1], -1)


def identity_warp(size: int) -> Warp:
    zeros, ones = np.zeros(size), np.ones(size)
    return _warp(Margins(zeros, ones, zeros, ones), _identity(size, 0), Gaussian(zeros, ones))


def _warp(
    margins: Margins | None, conditionals: Conditionals, basis: Gaussian, *, light: bool = False
) -> Warp:
    """Warps of one size have one form, light or not, so that they share a compilation."""
    if basis.factor.ndim == 1 and not light:
        basis = Gaussian(basis.mean, np.diag(basis.factor))
    volume = np.array(basis.log_volume)
    return Warp(margins, conditionals, basis.mean, basis.factor, basis.whitener, volume)


def _axes(states: np.ndarray) -> Gaussian:
    return Gaussian(*_location_and_scale(states))


def _screened(white: np.ndarray, curvatures: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A sample of the coordinates, and those that go most closely with that sample's curvature."""
    asked = rng.choice(white.shape[1], _SCREENED, replace=False)
    responses = _log_size(curvatures[..., asked]).reshape(len(white), -1)
    inputs = np.clip(white, -5, 5)
    effects = (((inputs - inputs.mean(0)).T @ responses) ** 2).sum(1)
    return np.union1d(asked, np.argsort(effects)[-_CANDIDATES:])


def _noisiest(sample: _Sample, axes: Gaussian, drivers: list[int]) -> list[int]:
    """Hubs, without a Hessian: a probe's noise in one coordinate is its coupling to the others."""
    typical = np.abs(axes.whiten(sample.states)[:, drivers]).sum(1).argmin()
    rows = np.full(_CANDIDATES, typical)
    at_one = replace(sample, states=sample.states[rows], gradients=sample.gradients[rows])
    curvatures = at_one.curvatures(axes.factor, ~np.isin(np.arange(len(axes.mean)), drivers)).sum(1)
    diagonal = np.abs(curvatures.mean(0)) + 1e-12
    coupling = curvatures.var(0) / (diagonal * np.median(diagonal))
    strongest = np.argsort(-coupling)[:_MAX_HUBS]
    return strongest[coupling[strongest] > max(3 * np.median(coupling), 0.05)].tolist()


def _warps(sample: _Sample, drivers: list[int], powers: np.ndarray) -> Iterator[Warp]:
    """One for each basis, once coordinates are multiplied by the drivers' exponentials."""
    middle = _axes(sample.states).mean[drivers]

    def gains(states: np.ndarray) -> np.ndarray:
        return np.exp(np.clip((states[:, drivers] - middle) @ powers, -100, 100))

    def gradients_at(states: np.ndarray) -> np.ndarray:  # right for all but the drivers
        found = sample.gradients_at(states / gains(states))
        return (found / gains(states)[:, None]).astype(found.dtype)

    gain = gains(sample.states)
    gradients = (sample.gradients / gain[:, None]).astype(sample.gradients.dtype)
    centred = _Sample(sample.states * gain, gradients, gradients_at, sample.rng)
    axes = _axes(centred.states)
    for basis, hubs in _bases(centred, axes, drivers):
        conditionals = _fit_conditionals(centred, basis, drivers, hubs)
        rows = slice(len(hubs), len(hubs) + len(drivers))
        conditionals.slopes[rows, -1] = powers * axes.factor[drivers, None]
        yield _with_margins(centred.states, basis, conditionals)


def _confirmed(sample: _Sample, axes: Gaussian, drivers: list[int]) -> list[int]:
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


def _powers(sample: _Sample, drivers: list[int]) -> np.ndarray:
    """By driver and coordinate, c where the likelihood sees only `exp(c * driver) * coordinate`.

    Its slope in such a driver is then exactly the sum of c × coordinate × slope.
    """
    size, slopes = sample.states.shape[1], sample.gradients[:, 1].astype(float)
    driven = np.setdiff1d(np.arange(size), drivers)
    inputs, targets = (sample.states * slopes)[:, driven], slopes[:, drivers]
    length = np.linalg.norm(np.hstack([inputs, targets]), axis=1, keepdims=True) + 1e-300
    inputs, targets = np.nan_to_num(inputs / length), np.nan_to_num(targets / length)
    found = np.linalg.lstsq(inputs, targets, rcond=1e-9)[0]
    exact = ((targets - inputs @ found) ** 2).sum(0) < 0.1 * (targets**2).sum(0)
    powers = np.zeros((len(drivers), size))
    powers[:, driven] = (found * exact * (np.abs(found) > 0.1) * (np.abs(found) < 2.5)).T
    return powers


def _location_and_scale(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centre, scale = robust_scale(points)
    return centre, np.where(scale > 0, scale, 1.0)


def log_density_under(warp: Warp | None, states: np.ndarray, *, dense: bool = True) -> float:
    """The mean, up to a constant, for the Gaussian that fits best in the warp's coordinates."""
    points, log_jacobian = warp.inverse(states) if warp else (states, np.zeros(1))
    if not np.isfinite(points).all():
        return -math.inf
    scale = np.maximum(points.std(0), 1e-300)
    volume = 0.0
    if dense and len(points) > len(scale):
        volume = np.linalg.slogdet(np.atleast_2d(np.cov((points / scale).T)))[1] / 2
    return float(-volume - np.log(scale).sum() - log_jacobian.mean())


def _log_size(curvatures: np.ndarray) -> np.ndarray:
    return np.log(np.abs(curvatures) + 1e-12)


def _find_drivers(white: np.ndarray, curvatures: np.ndarray) -> list[int]:
    """The coordinates on which others' curvature depends, by forward selection."""
    count, size = white.shape
    owner = np.tile(np.arange(size), 2)
    responses = _log_size(curvatures).reshape(count, -1)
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
        real = (explained * count > _SIGNIFICANCE * unexplained) & ~np.isin(owner, drivers)
        effects = (explained * real) @ weights
        best = int(np.argmax(effects))
        if effects[best] < _MIN_EFFECT:
            break
        drivers.append(best)
        unexplained = unexplained - cross[best] ** 2 / variance[best]
        cross = cross - np.outer(gram[best], cross[best]) / variance[best]
        gram = gram - np.outer(gram[best], gram[best]) / variance[best]
    return drivers


def _bases(
    sample: _Sample, axes: Gaussian, drivers: list[int]
) -> Iterator[tuple[Gaussian, list[int]]]:
    """Bases in which the driven coordinates may be independent, given the drivers and any hubs."""
    size = len(axes.mean)
    driven = np.setdiff1d(np.arange(size), drivers)
    if len(driven) == 0:
        return
    square = np.diag(axes.factor)
    columns = square[:, driven]
    prior, data = sample.hessians(axes.mean, columns)
    moves = square[:, drivers] @ np.linspace(0.5, 1.5, len(drivers))
    other_prior = sample.hessians(axes.mean + moves, columns)[0]
    hubs = _hubs(prior + data, _log_size(np.diag(other_prior)) - _log_size(np.diag(prior)))
    rest = np.setdiff1d(np.arange(len(driven)), hubs)
    yield axes, driven[hubs].tolist()

    def rotated(rows: np.ndarray, rotation: np.ndarray) -> Gaussian:
        factor = square.copy()
        factor[:, driven[rows]] = columns[:, rows] @ rotation
        centre, scale = _location_and_scale(Gaussian(axes.mean, factor).whiten(sample.states))
        return Gaussian(axes.mean + factor @ centre, factor * scale)

    everything = np.arange(len(driven))
    # With one scale in the prior and one in the likelihood, one basis makes both diagonal.
    for rows, held in [(everything, hubs[:0]), (rest, hubs)][: 1 + (len(hubs) > 0)]:
        block = np.ix_(rows, rows)
        if (found := _diagonalised(prior[block], (prior + data)[block])) is not None:
            yield rotated(rows, found[1]), driven[held].tolist()
    # With several in the prior, each owns a space, within which the likelihood sets the axes.
    if (found := _diagonalised(other_prior, prior)) is not None:
        ratios, rotation = found
        spaces = np.split(everything, 1 + np.flatnonzero(np.diff(ratios) > 1e-3 * ratios[1:]))
        if 1 < len(spaces) <= _SHARED_DRIVERS:
            for space in spaces:
                part = rotation[:, space]
                rotation[:, space] = part @ np.linalg.eigh(part.T @ data @ part)[1]
            small = [index for space in spaces if len(space) <= _MAX_HUBS for index in space]
            yield rotated(everything, rotation), driven[small[:_MAX_HUBS]].tolist()


def _diagonalised(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Generalised eigenvalues and vectors, or None unless `second` is positive definite."""
    try:
        return linalg.eigh(first, second)
    except np.linalg.LinAlgError:
        return None


def _hubs(hessian: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """The few coordinates that stand apart from a layer, as its mean does.

    They are coupled to many others, or the log of their prior's curvature `changes` by another
    amount than the rest's when the drivers move.
    """
    diagonal = np.abs(np.diag(hessian)) + 1e-12
    coupling = (hessian**2 / np.outer(diagonal, diagonal)).sum(1) - 1
    apart = coupling > max(3 * np.median(coupling), 0.05)
    unlike = (np.abs(changes - changes[:, None]) < 0.01).sum(1) <= _MAX_HUBS
    if unlike.sum() <= _MAX_HUBS < len(changes):
        apart |= unlike
    strongest = np.argsort(-coupling)
    return strongest[apart[strongest]][:_MAX_HUBS]


def _identity(size: int, drivers: int) -> Conditionals:
    """With spare room for drivers, so that the next warp needs no new compilation.

    The more coordinates there are, the more an empty row costs.
    """
    least = 16 if size <= _ROOMY_SIZE else 8 if size <= MAX_ROTATED else 2
    room = next(least * 4**step for step in itertools.count() if least * 4**step >= drivers)
    offsets = np.zeros((5, size))
    offsets[:2] = -math.log(2)
    return Conditionals(np.zeros(room, np.int32), np.zeros((room, 5, size)), offsets)


def _projection(features: np.ndarray) -> np.ndarray:
    """By coordinate, on the first axis, the least-squares map from targets to coefficients."""
    gram = features.mT @ features
    ridge = 1e-9 * np.einsum("cii->ci", gram) + 1e-4
    return np.linalg.inv(gram + ridge[..., None] * np.eye(gram.shape[1])) @ features.mT


def _regress(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return _predict(_projection(features), targets)


def _predict(features: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    return (features @ coefficients[..., None])[..., 0]


def _fit_log_linear(features: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
    """Coefficients for the log of the mean curvature, which single probes can make negative."""
    projection, curvatures = _projection(features), np.ascontiguousarray(curvatures)
    coefficients = _predict(projection, _log_size(curvatures))
    for _ in range(3):
        ratio = curvatures * np.exp(-np.clip(_predict(features, coefficients), -100, 100))
        coefficients += _predict(projection, np.clip(ratio - 1, -4, 4))
    return coefficients


def _fit_conditionals(
    sample: _Sample, basis: Gaussian, drivers: list[int], hubs: list[int]
) -> Conditionals:
    white, given = basis.whiten(sample.states), np.array(hubs + drivers)
    count, size = white.shape
    moved = ~np.isin(np.arange(size), given)
    curvatures = sample.curvatures(basis.factor, moved)[..., moved]
    scores = _by_term(sample.gradients, basis.factor)[..., moved]
    values, inputs = np.ascontiguousarray(white[:, moved].T), white[:, given]

    # Every coordinate has the strongest drivers and, if there are more, the one that suits it.
    shared = min(len(given), _SHARED_DRIVERS if len(given) <= _SHARED_DRIVERS else len(hubs) + 3)
    parents = np.tile(np.arange(shared), (len(values), 1))
    if shared < len(given):
        known = np.column_stack([np.ones(count), inputs[:, :shared]])
        left, responses = (
            part - known @ np.linalg.lstsq(known, part)[0]
            for part in (inputs[:, shared:], _log_size(curvatures.sum(1)))
        )
        own = np.abs(responses.T @ left / np.linalg.norm(left, axis=0)).argmax(1)
        parents = np.column_stack([parents, shared + own])
    features = np.dstack([np.ones_like(values), inputs[:, parents].swapaxes(0, 1)])

    laws = [_fit_log_linear(features, curvatures[:, term].T) for term in range(2)]
    prior, data = (np.exp(np.clip(_predict(features, law), -100, 100)) for law in laws)
    scale = (prior + data) ** -0.5
    # The prior's centre is fitted to the prior's pull alone, since it must be exact in a neck.
    pull = scores[:, 0].T + prior * values
    centre = _regress(features * (prior * scale)[..., None], pull * scale)
    pull += scores[:, 1].T + data * values - (prior + data) * _predict(features, centre)
    shift = _regress(features * (data * scale)[..., None], pull * scale)

    fitted, driven = np.stack([*laws, centre, shift], 1), np.flatnonzero(moved)
    conditionals = _identity(size, len(given))
    conditionals.drivers[: len(given)] = given
    conditionals.offsets[:-1, driven] = fitted[..., 0].T
    conditionals.slopes[parents, :-1, driven[:, None]] = fitted[..., 1:].swapaxes(1, 2)
    return conditionals


def _with_margins(
    states: np.ndarray, basis: Gaussian, conditionals: Conditionals, *, light: bool = False
) -> Warp:
    if len(basis.mean) > MAX_ROTATED:
        return _warp(None, conditionals, basis, light=True)
    white = basis.whiten(states)
    location, scale, _ = conditionals(white)
    return _warp(_fit_margins((white - location) / scale), conditionals, basis, light=light)


def _fit_margins(values: np.ndarray) -> Margins:
    """Matches quantiles, and keeps the straight line unless a bend fits plainly better."""
    normal = np.linspace(-2.4, 2.4, 25)
    weights = special.softmax(-(normal**2) / 2)
    quantiles = np.quantile(np.sort(values.T), special.ndtr(normal), 1)
    skews, powers = np.array([(0.0, 1.0), *itertools.product(_SKEWS, _POWERS)]).T
    bent, slopes = Margins._make([0.0, 1.0, skews[:, None], powers[:, None]]).forward(normal)
    root = (np.sqrt(weights) / slopes)[..., None]
    design, targets = np.dstack([root, root * bent[..., None]]), root * quantiles
    fitted = np.linalg.pinv(design) @ targets
    shift, scale = fitted[:, 0], np.where(fitted[:, 1] > 0, fitted[:, 1], 1.0)
    misfits = ((targets - design @ fitted) ** 2).sum(1) / scale**2
    misfits[1:] += _SIGNIFICANCE / 2 / len(values)
    best, columns = misfits.argmin(0), np.arange(values.shape[1])
    return Margins(shift[best, columns], scale[best, columns], skews[best], powers[best])
