"""Pictures of a result or a comparison. Each function returns a Matplotlib figure."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import numpy as np

from jti.results.comparison import Comparison
from jti.results.result import LegResult, Result
from jti.support.extras import require
from jti.support.trees import dotted_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["comparison", "history", "integrand", "ladder", "modes"]

_MOST_PANELS = 4


def _panels(count: int, **shared: bool) -> tuple[Figure, list[Axes]]:
    pyplot = require("matplotlib.pyplot", "plots")
    figure, axes = pyplot.subplots(
        1, count, figsize=(1 + 4.2 * count, 3.4), layout="constrained", squeeze=False, **shared
    )
    return figure, axes[0]


def _leg_panels(result: Result) -> tuple[Figure, list[tuple[Axes, str, LegResult]]]:
    if not result.legs:
        raise ValueError("This result has no ladder to plot.")
    figure, axes = _panels(len(result.legs))
    for axis, (name, leg) in zip(axes, result.legs.items()):
        if leg.betas[1] < 0.02:
            decade = int(np.floor(np.log10(leg.betas[1])))
            axis.set_xscale("symlog", linthresh=10.0**decade, linscale=max(0.5, -decade / 8))
            axis.set_xticks([0, *10.0 ** np.arange(0, decade - 1, min(decade // 5, -1))])
        axis.set(xlabel="β", title=f"{name} leg", xlim=(0, 1))
    return figure, [(axis, name, leg) for axis, (name, leg) in zip(axes, result.legs.items())]


def integrand(result: Result) -> Figure:
    """The integrand's mean against β, with bars of two standard errors. log Z is its integral."""
    figure, panels = _leg_panels(result)
    for axis, name, leg in panels:
        shown = np.isfinite(leg.mean) & np.isfinite(leg.variance)
        mean, errors = leg.mean[shown], 2 * np.sqrt(leg.variance[shown] / leg.ess[shown])
        axis.errorbar(leg.betas[shown], mean, errors, fmt="o-", markersize=3, clip_on=False)
        if np.ptp(mean) > 30 * np.abs(mean).min() > 0:
            axis.set_yscale("symlog", linthresh=np.abs(mean).min())
        axis.set_ylabel(
            "mean log likelihood" if name == "prior" else "mean log(target / reference)"
        )
    return figure


def ladder(result: Result) -> Figure:
    """Where the rungs stand, and the share of swaps accepted between them."""
    figure, panels = _leg_panels(result)
    for axis, _, leg in panels:
        axis.vlines(leg.betas, 0, 1, color="0.85", linewidth=0.8)
        axis.stairs(leg.swap_rate, leg.betas, baseline=None, linewidth=2, zorder=3)
        axis.set(ylabel="swap rate", ylim=(0, 1))
    return figure


def history(result: Result) -> Figure:
    """The estimate after each round, with bars of two standard errors."""
    figure, (axis,) = _panels(1)
    evaluations, estimates, errors = result.history.T
    axis.errorbar(evaluations, estimates, 2 * errors, fmt="o-", capsize=3)
    axis.axhline(result.log_evidence, color="0.6", linestyle=":")
    axis.ticklabel_format(axis="y", useOffset=False)
    axis.set(xlabel="evaluations", ylabel="log evidence", xscale="log")
    return figure


def modes(result: Result) -> Figure:
    """Each mode's share of the mass against its place, in the parameters that part them most."""
    if not result.modes:
        raise ValueError("This result has no modes to plot.")
    shares, columns = np.array([mode.share for mode in result.modes]), []
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *(mode.place for mode in result.modes))
    for (path, places), draws in zip(
        jax.tree.leaves_with_path(stacked), jax.tree.leaves(result.draws)
    ):
        for index in np.ndindex(places.shape[1:]):
            place, drawn = (array[:, *index].astype(float) for array in (places, draws))
            width = np.median(np.abs(drawn[:, None] - place).min(1)) + 1e-300
            name = dotted_name(path) + (str(list(index)) if index else "")
            columns.append((np.ptp(place) / width, name, place))
    columns = sorted(columns, key=lambda column: -column[0])[:_MOST_PANELS]
    figure, axes = _panels(len(columns), sharey=True)
    for axis, (_, name, place) in zip(axes, columns):
        axis.vlines(place, shares.min() / 10, shares, color="0.7")
        axis.plot(place, shares, "o")
        axis.set_xlabel(name, parse_math=False)
    axes[0].set(ylabel="share of the mass", yscale="log", ylim=(shares.min() / 10, 2))
    return figure


def comparison(compared: Comparison) -> Figure:
    """Each model's log evidence, with two standard errors, and its probability."""
    figure, (left, right) = _panels(2, sharey=True)
    rows = compared.rows()
    figure.set_figheight(max(2.4, 1 + 0.28 * len(rows)))
    places = np.arange(len(rows))

    def column(name: str) -> np.ndarray:
        return np.array([row[name] for row in rows.values()])

    left.errorbar(column("log_evidence"), places, xerr=2 * column("std_error"), fmt="o", capsize=3)
    labels = [f"{name}{'' if row['reliable'] else ' (failed)'}" for name, row in rows.items()]
    left.set_yticks(places, labels, parse_math=False)
    left.ticklabel_format(axis="x", useOffset=False)
    left.locator_params(axis="x", nbins=5)
    left.set(xlabel="log evidence", ylim=(len(rows) - 0.5, -0.5))
    right.set(xlabel="probability", xlim=(0, 1))
    if compared.failures:
        right.text(0.5, 0.5, "needs every model's evidence", ha="center", transform=right.transAxes)
    else:
        right.barh(places, column("probability"), 0.6)
        right.hlines(places, column("probability_low"), column("probability_high"), color="black")
    return figure
