"""From heights to a picture of what looks like a roof."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy import interpolate, ndimage, spatial
from scipy.special import expit

WIDEST_BUILDING = 120.0  # metres; a wider flat roof is taken for ground
STEEPEST_GROUND = 0.5
GROUND_SPACING = 4.0


class Surface(NamedTuple):
    """Lengths are in metres, along rows and then columns from the raster's first corner."""

    height: Any  # above the ground
    roof: Any  # from -1 for ground or foliage, to 1 for a roof
    cell: Any


def _filled(heights: np.ndarray) -> np.ndarray:
    """Each empty cell takes the nearest height."""
    nearest = ndimage.distance_transform_edt(
        np.isnan(heights), return_distances=False, return_indices=True
    )
    return heights[tuple(nearest)]


def _is_ground(heights: np.ndarray, cell: np.ndarray) -> np.ndarray:
    """Cells joined without a step to the lowest surface, so that hills count and roofs do not."""
    filled = _filled(heights)
    steps = ndimage.morphological_gradient(filled, 3)
    smooth = (steps < 0.1 + 2 * STEEPEST_GROUND * cell.mean()) & ~np.isnan(heights)
    window = 2 * np.ceil(WIDEST_BUILDING / cell / 2).astype(int) + 1
    # Only smooth cells count, or one false low return would pull the surface down.
    lowest = ndimage.grey_opening(np.where(smooth, filled, filled.max()), window, mode="nearest")
    regions, _ = ndimage.label(smooth)
    return np.isin(regions, regions[smooth & (filled < lowest + 1.5)])


def _height_above_ground(heights: np.ndarray, cell: np.ndarray) -> np.ndarray:
    ground = _is_ground(heights, cell)
    rows, columns = np.nonzero(ground)
    if len(rows) < 3:
        raise ValueError("The raster shows no smooth ground. Are its values heights in metres?")
    stride = np.ceil(GROUND_SPACING / cell).astype(int)
    blocks = rows // stride[0] * heights.shape[1] + columns // stride[1]
    chosen = np.unique(blocks, return_index=True)[1]
    places, levels = np.column_stack([rows, columns])[chosen], heights[ground][chosen]
    # Beyond the outermost ground cells, the overall slope carries on.
    slope = np.linalg.lstsq(places - places.mean(0), levels - levels.mean())[0]
    grid = np.moveaxis(np.indices(heights.shape), 0, -1)
    corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * (np.array(heights.shape) + 1) - 1
    rest = levels - places @ slope
    # Ramps and hedges join the ground too, but stand above most of the ground nearby.
    nearby = spatial.KDTree(places).query(places, range(1, min(len(places), 48) + 1))[1]
    low = rest < np.median(rest[nearby], 1) + 0.6
    places, rest = places[low], rest[low]
    rest = np.append(rest, interpolate.griddata(places, rest, corners, "nearest"))
    return heights - grid @ slope - interpolate.griddata(np.vstack([places, corners]), rest, grid)


def _roughness(heights: np.ndarray) -> np.ndarray:
    """The scatter about a plane, in the flattest 3 × 3 window that holds each cell."""
    filled = _filled(heights)
    ramp = np.tile([-1.0, 0.0, 1.0], (3, 1)) / np.sqrt(6)
    explained = sum(
        ndimage.correlate(filled, basis) ** 2 for basis in (np.ones((3, 3)) / 3, ramp, ramp.T)
    )
    residual = ndimage.correlate(filled**2, np.ones((3, 3))) - explained
    residual[ndimage.maximum_filter(np.isnan(heights), 3)] = np.inf
    return np.sqrt(np.maximum(ndimage.minimum_filter(residual, 3), 0) / 6)


def _straightness(heights: np.ndarray) -> np.ndarray:
    """The share of the four lines through each cell along which the height hardly bends."""
    filled, bend = _filled(heights), np.array([1.0, -2.0, 1.0])
    lines = bend[None], bend[:, None], np.diag(bend), np.diag(bend)[::-1]
    return np.mean([np.abs(ndimage.correlate(filled, line)) < 0.1 for line in lines], 0)


def describe_surface(
    heights: np.ndarray, cell: np.ndarray, vegetation: np.ndarray | None, min_height: float
) -> Surface:
    """`heights` is NaN where there is no data."""
    heights = heights - np.nanmedian(heights)
    above, known = _filled(_height_above_ground(heights, cell)), ~np.isnan(heights)

    def local_mean(values: np.ndarray, among: np.ndarray, metres: float) -> np.ndarray:
        total, weight = (
            ndimage.gaussian_filter(np.where(among, part, 0.0), metres / cell)
            for part in (values, 1)
        )
        return total / (weight + 1e-3)

    raised, roughness = known & (above > min_height), _roughness(heights)
    # Chimneys and ridges are rough too, so a cell is judged by the raised cells around it.
    flat = local_mean(1 / (1 + (roughness / 0.24) ** 3), raised & np.isfinite(roughness), 2.5)
    straight = local_mean(_straightness(heights), raised, 0.5)
    clear = expit((above - min_height - 0.5) / 0.2)
    # A logistic regression, fitted to the western half of the Delft tile.
    chance = raised * expit(12.7 * flat + 7.7 * straight + 4.3 * clear - 12.3)
    if vegetation is not None:
        chance *= ~vegetation
    # A gap of a few cells is a missed return, and a wide one is usually water.
    nearby = local_mean(chance, known, 0.5) * local_mean(known, np.ones_like(known), 1.0)
    roof = 2 * np.where(known, chance, nearby) - 1
    return Surface(*(part.astype(np.float32) for part in (above, roof, cell)))
