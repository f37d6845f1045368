"""Learning a `Warp` from draws, by linear regressions on the curvature measured at them.

Curvature, unlike the draws' own scatter, shows a scale's law exactly from the bulk alone. The
warp therefore follows a funnel into a neck that no chain has yet entered.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np
from scipy import linalg, special

from jti.references import necks
from jti.references.bend_fitting import fit_bend
from jti.references.drivers import (
    MAX_HUBS,
    SIGNIFICANCE,
    Gradients,
    Sample,
    axes_of,
    by_term,
    find_drivers,
    gain_powers,
    location_and_scale,
    log_size,
    noisiest,
    with_faint_drivers,
    with_gains,
)
from jti.references.gaussian import Gaussian
from jti.references.layer_fitting import MAX_SCALES, fit_layers
from jti.references.necks import LogDensity
from jti.references.warp import Conditionals, Margins, Warp
from jti.support.trees import in_blocks

# A rotation costs a matrix product for each gradient, and bent margins several times a cheap
# model. With more coordinates a warp has neither, and its scales are known too well to need them.
MAX_ROTATED = 1024
_ROOMY_SIZE = 64
_SHARED_DRIVERS = 8
_LAYERS_NATS = 1.0  # of fit, by which layers that are not exact must repay their cost
_SKEWS, _POWERS = np.linspace(-0.9, 0.9, 13), (0.8, 1.0, 1.15, 1.35, 1.6, 2.0)


def fit_warp(
    states: np.ndarray,
    gradients: np.ndarray,
    gradients_at: Gradients,
    log_density_at: LogDensity,
    rng: np.random.Generator,
    *,
    light: bool = False,
) -> tuple[Warp, float, bool]:
    """The best warp found, the nats that it gains over a Gaussian, and whether it has drivers.

    A `light` one has no rotation.
    """
    sample, size = Sample(states, gradients, gradients_at, rng), states.shape[1]
    axes = axes_of(states)
    scales = drivers = find_drivers(sample, axes, screen=light)
    if size <= MAX_ROTATED:
        scales = with_faint_drivers(sample, axes, drivers, MAX_SCALES)
    layered, exact = _layered(sample, scales, gained=not light)
    if exact:
        return layered[0], math.inf, True
    warps = [_with_margins(states, axes, _identity(size, 0), light=light), *layered]
    if light and ((hubs := noisiest(sample, axes, drivers)) or drivers):
        law = _fit_conditionals(sample, axes, drivers, hubs)
        warps.append(_with_margins(states, axes, law, light=True))
    elif drivers:
        warps += _warps(sample, drivers, np.zeros((len(drivers), size)))
        if (powers := gain_powers(sample, drivers)).any():
            warps += _warps(sample, drivers, powers)
    plain, *fits = (log_density_under(warp, states, dense=not light) for warp in [None, *warps])
    some = states[rng.integers(len(states), size=necks.PROBES)]
    losses = necks.losses(warps, some, axes, scales, log_density_at)
    costs = [_LAYERS_NATS if warp.layers else 0 for warp in warps]
    best = int(np.argmax(fits - losses - costs))
    return warps[best], fits[best] - losses[best] - plain + losses[0], best > 0


def bent_warp(
    states: np.ndarray, guides: np.ndarray, start: Warp | None, rng: np.random.Generator
) -> Warp:
    """A bend on top of the conditionals of `start`, or in their place if that fits better."""
    plain = identity_warp(states.shape[1])._replace(seams=start.seams if start else None)
    warps, both = [], np.vstack([states, guides])
    driven = start and (start.layers or start.conditionals.slopes.any())
    for outer in [plain, start] if start and driven else [plain]:
        curved = outer._replace(margins=None).inverse(both)[0]
        if np.isfinite(curved).all() and curved.std(0).all():
            bend = fit_bend(curved, len(states), rng)
            margins = _fit_margins(bend.inverse(curved[: len(states)])[0])
            warps.append(outer._replace(margins=margins, bend=bend))
    return max(warps, key=lambda warp: log_density_under(warp, both), default=plain)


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


def _warps(sample: Sample, drivers: list[int], powers: np.ndarray) -> Iterator[Warp]:
    """One for each basis."""
    centred = with_gains(sample, drivers, powers)
    axes = axes_of(centred.states)
    for basis, hubs in _bases(centred, axes, drivers):
        conditionals = _fit_conditionals(centred, basis, drivers, hubs)
        rows = slice(len(hubs), len(hubs) + len(drivers))
        conditionals.slopes[rows, -1] = powers * axes.factor[drivers, None]
        yield _with_margins(centred.states, basis, conditionals)


def _layered(sample: Sample, drivers: list[int], *, gained: bool) -> tuple[list[Warp], bool]:
    """A warp for several layers, if there are such, and whether it is exact and needs no rival."""
    size = sample.states.shape[1]
    if size > MAX_ROTATED or not 1 < len(drivers) <= min(MAX_SCALES, size - 2):
        return [], False
    powers = gain_powers(sample, drivers) if gained else np.zeros((len(drivers), size))
    centred = with_gains(sample, drivers, powers)
    axes = axes_of(centred.states)
    layers, exact = fit_layers(centred, axes, drivers)
    if layers is None:
        return [], False
    gains = _identity(size, len(drivers))
    gains.drivers[: len(drivers)] = drivers
    gains.slopes[: len(drivers), -1] = powers * axes.factor[drivers, None]
    margins = _fit_margins(in_blocks(layers.inverse, axes.whiten(centred.states))[0])
    return [_warp(margins, gains, axes, light=True)._replace(layers=layers)], exact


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


def _bases(
    sample: Sample, axes: Gaussian, drivers: list[int]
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
    hubs = _hubs(prior + data, log_size(np.diag(other_prior)) - log_size(np.diag(prior)))
    rest = np.setdiff1d(np.arange(len(driven)), hubs)
    yield axes, driven[hubs].tolist()

    def rotated(rows: np.ndarray, rotation: np.ndarray) -> Gaussian:
        factor = square.copy()
        factor[:, driven[rows]] = columns[:, rows] @ rotation
        centre, scale = location_and_scale(Gaussian(axes.mean, factor).whiten(sample.states))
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
            small = [index for space in spaces if len(space) <= MAX_HUBS for index in space]
            basis = rotated(everything, rotation)
            yield basis, driven[small[:MAX_HUBS]].tolist()
            # A hub is left as it is, so one that has a scale of its own would keep its neck.
            fixed = [index for index in small if abs(ratios[index] - 1) < 1e-3]
            if fixed != small:
                yield basis, driven[fixed[:MAX_HUBS]].tolist()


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
    unlike = (np.abs(changes - changes[:, None]) < 0.01).sum(1) <= MAX_HUBS
    if unlike.sum() <= MAX_HUBS < len(changes):
        apart |= unlike
    strongest = np.argsort(-coupling)
    return strongest[apart[strongest]][:MAX_HUBS]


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
    coefficients = _predict(projection, log_size(curvatures))
    for _ in range(3):
        ratio = curvatures * np.exp(-np.clip(_predict(features, coefficients), -100, 100))
        coefficients += _predict(projection, np.clip(ratio - 1, -4, 4))
    return coefficients


def _fit_conditionals(
    sample: Sample, basis: Gaussian, drivers: list[int], hubs: list[int]
) -> Conditionals:
    white, given = basis.whiten(sample.states), np.array(hubs + drivers)
    count, size = white.shape
    moved = ~np.isin(np.arange(size), given)
    curvatures = sample.curvatures(basis.factor, moved)[..., moved]
    scores = by_term(sample.gradients, basis.factor)[..., moved]
    values, inputs = np.ascontiguousarray(white[:, moved].T), white[:, given]

    # Every coordinate has the strongest drivers and, if there are more, the one that suits it.
    shared = min(len(given), _SHARED_DRIVERS if len(given) <= _SHARED_DRIVERS else len(hubs) + 3)
    parents = np.tile(np.arange(shared), (len(values), 1))
    if shared < len(given):
        known = np.column_stack([np.ones(count), inputs[:, :shared]])
        left, responses = (
            part - known @ np.linalg.lstsq(known, part)[0]
            for part in (inputs[:, shared:], log_size(curvatures.sum(1)))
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
    misfits[1:] += SIGNIFICANCE / 2 / len(values)
    best, columns = misfits.argmin(0), np.arange(values.shape[1])
    return Margins(shift[best, columns], scale[best, columns], skews[best], powers[best])
