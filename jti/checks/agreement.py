"""Holding a leg against draws and estimates that owe nothing to it."""

from __future__ import annotations

import math
from typing import NamedTuple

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


class Coverage(NamedTuple):
    """How a reference leg meets posterior draws that were made without it."""

    stranded: np.ndarray  # which of them lie where it never goes
    # By how much more of them than of its own lie where its reference is thinnest. Chains that come
    # to such a region late leave the estimate low by about that share.
    undervisited_share: float


def coverage(leg: Leg, witnesses: Particles, log_prior_mass: float) -> Coverage:
    """For `witnesses` in the model's coordinates.

    A region's mass is at most its likelihood, so a chain left behind in a poor one is passed over.
    """
    with np.errstate(all="ignore"):
        log_weights = leg.path.log_weights(leg.path.from_model(witnesses))
    own = leg.tally.integrand[-1, -256:]
    # A few chains that strayed into a missed mode must not make it look covered.
    middle, high, thinnest = np.quantile(own, [0.5, 0.95, 1 - THINNEST_SHARE])
    limit = min(own.max() + ABOVE_LARGEST, high + ABOVE_BULK * (high - middle + 1))
    matters = witnesses.log_likelihood + log_prior_mass > leg.estimate().value - NEGLIGIBLE
    return Coverage(
        matters & ~(log_weights <= limit), float(np.mean(log_weights > thinnest) - THINNEST_SHARE)
    )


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
