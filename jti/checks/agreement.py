"""Holding a leg against draws and estimates that owe nothing to it."""

from __future__ import annotations

import math

import numpy as np

from jti.checks.thresholds import (
    ABOVE_BULK,
    ABOVE_LARGEST,
    ALARM,
    HOPELESS_MISFIT,
    NEGLIGIBLE,
    THINNEST_SHARE,
    UNREACHED_SHARE,
)
from jti.modes.atlas import Mode
from jti.runtime.particles import Particles
from jti.tempering.leg import Leg


def stranded(leg: Leg, witnesses: Particles, log_prior_mass: float) -> np.ndarray:
    """Which posterior draws, in the model's coordinates, lie where a reference leg never goes.

    A region's mass is at most its likelihood, so a chain left behind in a poor one is passed over.
    """
    log_weights, own = _weights_of_both(leg, witnesses)
    # A few chains that strayed into a missed mode must not make it look covered.
    middle, high = np.quantile(own, [0.5, 0.95])
    limit = min(own.max() + ABOVE_LARGEST, high + ABOVE_BULK * (high - middle + 1))
    matters = witnesses.log_likelihood + log_prior_mass > leg.estimate().value - NEGLIGIBLE
    return matters & ~(log_weights <= limit)


def undervisited_share(leg: Leg, draws: Particles) -> float:
    """By how much more of another leg's draws than of its own lie where a reference is thinnest.

    Chains that come to such a region late leave the estimate low by about that share.
    """
    log_weights, own = _weights_of_both(leg, draws)
    return float(np.mean(log_weights > np.quantile(own, 1 - THINNEST_SHARE)) - THINNEST_SHARE)


def _weights_of_both(leg: Leg, others: Particles) -> tuple[np.ndarray, np.ndarray]:
    with np.errstate(all="ignore"):
        return leg.path.log_weights(leg.path.from_model(others)), leg.tally.integrand[-1, -256:]


def importance_floor(leg: Leg) -> float:
    """A value that log Z exceeds almost surely, from a reference leg's exact draws alone.

    Their mean weight is unbiased for Z however badly the chains mix, so it can run low but is
    seldom high. It can therefore refute an estimate, and never confirm one. Dropping the largest
    weights guards against a lucky one.
    """
    kept = np.sort(leg.base)[:-3]
    return float(np.logaddexp.reduce(kept) - math.log(len(leg.base)))


def unreached(modes: list[Mode], draws: Particles, log_total: float) -> list[Mode]:
    """The modes that could matter beside `log_total`, but whose height no draw comes near.

    Heights are the same in every copy of a mode, so this holds under any symmetry.
    """
    highest = draws.log_posterior.max()
    return [
        mode
        for mode in modes
        if not mode.curved
        and mode.log_mass > log_total + math.log(UNREACHED_SHARE)
        and highest < mode.height - len(mode.shape.mean) / 2 - 1
    ]


def is_surely_higher(leg: Leg, other: Leg) -> bool:
    first, second = leg.estimate(), other.estimate()
    return first.value - second.value > ALARM * math.hypot(first.std_error, second.std_error)


def fits_hopelessly(mode: Mode, draws: Particles) -> bool:
    """Whether posterior draws show that the mass is nothing like a mode's Laplace fit."""
    misfit = draws.log_posterior + mode.shape.squared_distance(draws.state) / 2
    return bool(np.subtract(*np.quantile(misfit, [0.84, 0.16])) / 2 > HOPELESS_MISFIT)
