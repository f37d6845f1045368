"""One ladder's log Z: the FHW rule where its moments are sound, Bennett's ratio elsewhere."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jti import quadrature
from jti.estimators.ratios import Ratio, bennett, imbalance, log_mean_exp
from jti.estimators.series import autocorrelation_time, variance_of_mean


class Discrepancy(NamedTuple):
    """A difference in nats that is zero but for noise, and that noise."""

    value: float
    error: float


@dataclass(frozen=True)
class Estimate:
    value: float
    base_variance: float  # from the exact draws at β = 0
    chain_variance: float
    quadrature_error: float
    autocorrelation: float  # in sweeps, of the series summed over rungs
    drift: Discrepancy  # between the two halves of the sweeps
    imbalance: Discrepancy  # between two bridges that agree on draws from the right rungs
    rules: dict[str, float]
    used_fhw: np.ndarray
    overlap: np.ndarray  # of each interval's two rungs, from 0 to 1
    mean: np.ndarray
    variance: np.ndarray

    @property
    def monte_carlo_error(self) -> float:
        return math.sqrt(self.base_variance + self.chain_variance)

    @property
    def std_error(self) -> float:
        return math.hypot(self.monte_carlo_error, self.quadrature_error)


# A few thousand operations, which are not worth optimising.
@partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
def _rules(moments: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    betas, mean, variance = moments
    return (
        quadrature.trapezoid(betas, mean),
        quadrature.simpson(betas, mean),
        quadrature.fhw_intervals(betas, mean, variance),
    )


def _apply_rules(moments: np.ndarray) -> tuple[float, float, np.ndarray]:
    """Pads the ladder with its last rung, so that its length compiles nothing."""
    rungs = moments.shape[1]
    padded = moments[:, np.minimum(np.arange(-(-rungs // 1088) * 1088), rungs - 1)]
    with jax.enable_x64(True):  # safe here: NumPy in, NumPy out
        trapezoid, simpson, intervals = map(np.asarray, _rules(padded))
    return float(trapezoid), float(simpson), intervals[: rungs - 1]


def compile_rules() -> None:
    _apply_rules(np.array([[0.0, 1.0]] * 3))


def _without_stragglers(series: np.ndarray) -> np.ndarray:
    """Among many chains, two stuck ones shift the mean by under two of its standard errors."""
    if series.shape[1] < 64:
        return series
    return series[:, np.argsort(np.abs(series.mean(0)))[:-2]]


def _first_ratio(lower: np.ndarray, upper: np.ndarray, *, exact: bool) -> Ratio:
    """Exact draws are trusted beyond their number, since chains are late to find a far tail."""
    if not exact:
        return bennett(lower, upper.ravel())
    log_odds = math.log(upper.size / lower.size / 8)
    ratio = bennett(lower, upper.ravel(), log_odds)
    slowness = autocorrelation_time(ratio.upper_influence.reshape(upper.shape)) / 4
    return bennett(lower, upper.ravel(), log_odds - math.log(slowness)) if slowness > 1 else ratio


def _by_rung(lowest: Ratio, higher: Ratio) -> np.ndarray:
    """The influence of each draw above β = 0, through the intervals below and above it."""
    influence = np.concatenate([lowest.upper_influence[None], higher.upper_influence])
    influence[:-1] += higher.lower_influence
    return influence


def estimate(
    betas: np.ndarray, base: np.ndarray, chains: np.ndarray, *, controls: np.ndarray | None = None
) -> Estimate:
    """Integrates draws of the integrand along a ladder.

    Args:
        betas: The rungs, from 0 to 1.
        base: Draws at β = 0. A vector holds exact draws, in pairs that may be antithetic. A matrix
            is a series like the other rungs', and may be correlated with them.
        chains: Draws at the other rungs, shaped (rungs, sweeps, ladders).
        controls: Control variates of mean zero, shaped like `chains`.
    """
    offset = float(np.median(chains[-1]))  # a huge constant would swamp the moments
    first, rest = base.ravel() - offset, chains.reshape(len(chains), -1) - offset
    widths = np.diff(betas)
    steps = widths[1:, None]
    lowest = _first_ratio(widths[0] * first, widths[0] * (chains[0] - offset), exact=base.ndim == 1)
    higher = bennett(steps * rest[:-1], steps * rest[1:])
    ratios = np.append(lowest.value, higher.value)
    influence = _by_rung(lowest, higher)

    adjustment = 0.0
    if controls is not None:
        controls = controls.reshape(rest.shape)
        centred = controls - controls.mean(1, keepdims=True)
        slopes = (centred * influence).sum(1) / np.maximum((centred**2).sum(1), 1e-300)
        adjustment = -float(slopes @ controls.mean(1))
        influence -= slopes[:, None] * centred

    def summed(lowest: Ratio, influence: np.ndarray) -> tuple[float, np.ndarray]:
        """The variance from exact draws, and one series for all rungs, which swaps correlate."""
        series = influence.sum(0).reshape(chains.shape[1:])
        if base.ndim == 1:
            return variance_of_mean(lowest.lower_influence.reshape(-1, 2).T), series
        return 0.0, series + lowest.lower_influence.reshape(base.shape)

    base_variance, series = summed(lowest, influence)
    chain_variance = variance_of_mean(series)
    half = len(series) // 2
    change = series[-half:] - series[:half]
    skews = (
        imbalance(widths[0] * first, widths[0] * rest[0], lowest.value),
        imbalance(steps * rest[:-1], steps * rest[1:], higher.value),
    )
    skew_variance, skew_series = summed(skews[0], _by_rung(*skews))
    skew_error = math.sqrt(skew_variance + variance_of_mean(skew_series))

    with np.errstate(invalid="ignore", over="ignore"):  # zero likelihood leaves no moments
        mean = np.append(first.mean(), rest.mean(1))
        variance = np.append(first.var(), rest.var(1))
        trapezoid, simpson, fhw = _apply_rules(np.stack([betas, mean, variance]))
        noise = math.sqrt((base_variance + chain_variance) / len(widths))
        used_fhw = np.abs(fhw - ratios) <= noise / 4
        rules = {"trapezoid": trapezoid, "simpson": simpson, "fhw": fhw.sum()}
    departure = float((fhw - ratios)[used_fhw].sum())
    rules["stepping_stone"] = (
        log_mean_exp(widths[0] * first) + log_mean_exp(steps * rest[:-1]).sum()
    )
    rules["bennett"] = ratios.sum()
    return Estimate(
        value=offset + float(ratios.sum()) + departure + adjustment,
        base_variance=base_variance,
        chain_variance=chain_variance,
        quadrature_error=abs(departure),
        autocorrelation=float(autocorrelation_time(_without_stragglers(series))),
        drift=Discrepancy(float(change.mean()), math.sqrt(variance_of_mean(change))),
        imbalance=Discrepancy(float(skews[0].value + skews[1].value.sum()), skew_error),
        rules={name: offset + float(value) for name, value in rules.items()},
        used_fhw=used_fhw,
        overlap=np.append(lowest.overlap, higher.overlap),
        mean=mean + offset,
        variance=variance,
    )
