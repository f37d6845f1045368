"""Finding the values that fill a raster's gaps where the file does not declare them."""

from __future__ import annotations

import numpy as np
from scipy import ndimage

CUSTOMARY = (-9999, -999, -99, 255, 999, 9999)
ISOLATED = 20.0  # metres from every other height, at which a customary value is a code
ABYSS = 50.0  # metres below every other height, at which any negative value is a code
CLIFF = 1.0  # metres; a smaller step makes no building, whichever way a flat patch is taken
HIGH_RISE, TOWER = 30.0, 150.0  # metres; few places have nothing lower than these
BUILT_OVER = 0.75  # more of a tile than buildings cover
LAND = 1000.0  # square metres; a smaller raised patch is a building
STOREY = 1.8  # metres; a step within a raised patch that may be a building on land


def _isolated_codes(values: np.ndarray, unit: float) -> list[float]:
    distinct = np.unique(values[~np.isnan(values)])
    gaps = np.diff(distinct, prepend=-np.inf, append=np.inf) * unit
    alone = np.isin(distinct, CUSTOMARY) & (np.minimum(gaps[:-1], gaps[1:]) > ISOLATED)
    sunk = np.cumprod((distinct < 0) & (gaps[1:] > ABYSS) & np.isfinite(gaps[1:])).astype(bool)
    return distinct[alone | sunk].tolist() if len(distinct) > 1 else []


def _may_be_land(rise: np.ndarray, raised: np.ndarray, cell_area: float) -> bool:
    """Whether a wide raised patch runs off the tile, or has buildings of its own."""
    patches, _ = ndimage.label(raised)
    inside = ndimage.binary_erosion(raised, np.ones((3, 3)))
    telling = inside & (ndimage.morphological_gradient(np.where(raised, rise, 0), 3) > STOREY)
    telling[[0, -1]] = telling[:, [0, -1]] = True
    areas = np.bincount(patches.ravel()) * cell_area
    return bool((areas[np.unique(patches[telling & raised])] > LAND).any())


def _is_filler(rise: np.ndarray, cell_area: float) -> bool | None:
    """Whether the flat patches at 0 are gaps, and not ground. None if it cannot be told."""
    level, others = rise == 0, (rise != 0) & ~np.isnan(rise)
    edge = others & ndimage.binary_dilation(ndimage.binary_opening(level, np.ones((3, 3))))
    if not edge.any():
        return False
    below, step, above = np.percentile(rise[edge], [25, 50, 75])
    lowest, cover = np.percentile(rise[others], 5), others.sum() / (others | level).sum()
    if step < -CLIFF or (below < -CLIFF and above > CLIFF):
        return True  # no roof is at exactly this height, nor does ground cut through a slope
    if step <= CLIFF:
        return False
    if lowest > TOWER or (lowest > CLIFF and cover > BUILT_OVER):
        return True
    if lowest > HIGH_RISE:
        return True if cover > 0.5 else None
    if 0 <= lowest <= CLIFF and below <= CLIFF:
        return False  # heights above the ground, which grade down to it
    return None if _may_be_land(rise, others, cell_area) else False


def undeclared_codes(
    values: np.ndarray, unit: float, cell_area: float, *, must_settle: bool
) -> list[float]:
    """The values that stand for no data. `unit` is theirs, in metres."""
    codes = _isolated_codes(values, unit)
    values = np.where(np.isin(values, codes), np.nan, values)
    if np.isnan(values).all():
        return codes
    for value in dict.fromkeys([float(np.nanmin(values)), 0.0]):
        verdict = _is_filler((values - value) * unit, cell_area)
        if verdict is None and must_settle:
            raise ValueError(
                f"A flat area at exactly {value:g} could be the ground, or stand for no data. Give "
                f"--nodata {value:g} (nodata= in Python), or --nodata none if it is ground."
            )
        if verdict:
            codes.append(value)
            values = np.where(values == value, np.nan, values)
    return codes
