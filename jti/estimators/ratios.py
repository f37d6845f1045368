"""Ratios of neighbouring rungs' normalising constants, which need no finite moments.

`lower` and `upper` hold log(upper density / lower density) at draws from each of the two rungs,
with draws on the last axis.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import softmax


class Ratio(NamedTuple):
    """A log ratio, and each draw's first-order effect on it."""

    value: np.ndarray
    lower_influence: np.ndarray
    upper_influence: np.ndarray
    overlap: np.ndarray  # 1 for equal densities, 0 for disjoint ones


def log_mean_exp(values: np.ndarray) -> np.ndarray:
    """The stepping-stone estimate (Xie et al. 2011), when given `lower`."""
    top = values.max(-1)
    top = np.where(np.isfinite(top), top, 0)
    with np.errstate(divide="ignore"):
        return top + np.log(np.exp(values - top[..., None]).mean(-1))


def _logistic(values: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-np.clip(values, -600, 600)))


def bennett(lower: np.ndarray, upper: np.ndarray, log_odds: float = 0.0) -> Ratio:
    """The two-sided estimate of Bennett (1976), the optimal bridge of Meng and Wong (1996).

    `log_odds` is the log of the effective number of upper draws for each lower one.
    """
    value = log_mean_exp(lower)
    value = np.where(np.isfinite(value), value, upper.min(-1))
    for _ in range(100):
        shift = (log_odds - value)[..., None]
        up, down = _logistic(lower + shift), _logistic(-upper - shift)
        up_mean, down_mean = up.mean(-1), down.mean(-1)
        imbalance = np.log(up_mean / down_mean) - log_odds
        slope = 2 - (up * up).mean(-1) / up_mean - (down * down).mean(-1) / down_mean
        value = value + imbalance / np.maximum(slope, 0.5)
        if np.all(np.abs(imbalance) < 1e-4):
            break
    return Ratio(
        value, up / up_mean[..., None] - 1, 1 - down / down_mean[..., None], up_mean + down_mean
    )


def imbalance(lower: np.ndarray, upper: np.ndarray, log_ratio: np.ndarray) -> Ratio:
    """The difference between a bridge that leans on the lower draws and one on the upper.

    Both estimate `log_ratio`, so they differ only if the draws do not come from their rungs.
    """
    bridges = []
    for log_odds in (-1.0, 1.0):
        shift = (log_odds - log_ratio)[..., None]
        up, down = _logistic(lower + shift), _logistic(-upper - shift)
        up_mean, down_mean = up.mean(-1, keepdims=True), down.mean(-1, keepdims=True)
        value = np.log(up_mean / down_mean)[..., 0] - log_odds
        bridges.append((value, up / up_mean, -down / down_mean, (up_mean + down_mean)[..., 0]))
    return Ratio(*map(np.subtract, *bridges))


def pareto_k(log_weights: np.ndarray) -> float:
    """The shape of the weights' tail, by the fit of Zhang and Stephens (2009).

    BlackJAX's version would compile again for every number of weights.
    """
    count = int(min(len(log_weights) / 5, 3 * np.sqrt(len(log_weights))))
    top = np.exp(np.sort(log_weights)[-count - 1 :] - log_weights.max())
    excess = top[1:] - top[0]
    if not (quartile := excess[count // 4]) > 1e-100:
        return 0.0 if top[0] > 0.5 else np.inf
    rates = 1 / excess[-1] + (1 - np.sqrt(40 / np.arange(0.5, 40))) / (3 * quartile)
    shapes = np.log1p(-rates[:, None] * excess).mean(1)
    rate = softmax(count * (np.log(-rates / shapes) - shapes)) @ rates
    return float(np.log1p(-rate * excess).mean())
