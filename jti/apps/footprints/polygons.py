"""From rectangles to outlines: fusion, then facades moved onto the height jumps."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from scipy import ndimage

from jti.apps.footprints.energies import REACH, SHORTEST, to_raster
from jti.apps.footprints.surface import Surface
from jti.apps.points import Pattern
from jti.support.extras import require

STRAIGHTNESS = 0.4  # metres by which a wall may depart from its line
_CORNERS = np.array([[-1, 1, 1, -1], [-1, -1, 1, 1]]) / 2
_SHIFTS = np.linspace(-1, 1, 21)


def _snapped(ring: Any, surface: Surface) -> np.ndarray:
    """Moves each wall along its normal, onto the greatest drop nearby. Inside is to the left."""
    corners = np.array(ring.coords)[:-1]
    walls = np.roll(corners, -1, 0) - corners
    normals = walls[:, ::-1] * [1, -1] / np.linalg.norm(walls, axis=1, keepdims=True)
    places = corners[:, None] + np.linspace(0.1, 0.9, 24)[:, None] * walls[:, None]
    places = places[:, None] + _SHIFTS[:, None, None] * normals[:, None, None]

    def heights(offset: float) -> np.ndarray:
        cells = (places + offset * normals[:, None, None]) / surface.cell - 0.5
        values = ndimage.map_coordinates(
            surface.height, np.moveaxis(cells, -1, 0), order=1, mode="nearest"
        )
        return np.clip(values, 0, None)

    span = surface.cell.mean() / 2
    drops = np.clip(heights(-span) - heights(span), -3, 3).mean(-1) - 0.3 * np.abs(_SHIFTS)
    shifts = np.where(drops.max(1) > 1, _SHIFTS[drops.argmax(1)], 0)
    # A corner follows both its walls. Damping keeps it near when they are almost parallel.
    pairs, wanted = (
        np.stack([np.roll(part, 1, 0), part], 1) for part in (normals, shifts[:, None])
    )
    across = pairs.swapaxes(1, 2)
    return corners + np.linalg.solve(across @ pairs + 0.05 * np.eye(2), across @ wanted)[..., 0]


def outlines(pattern: Pattern, surface: Surface) -> list[Any]:
    """Valid, disjoint polygons, in the surface's metres."""
    shapely = require("shapely", "footprints")

    def merged(shapes: Any) -> Any:
        return shapely.get_parts(shapely.disjoint_subset_union_all(shapes))

    def grown(shapes: Any, metres: float) -> Any:
        return shapely.buffer(shapes, metres, join_style="mitre", mitre_limit=2)

    rectangles = jax.tree.map(
        lambda leaf: leaf[pattern.present, None].astype(float), pattern.points
    )
    corners = to_raster(
        rectangles, _CORNERS[0] * rectangles.mark.length, _CORNERS[1] * rectangles.mark.width
    )
    shapes = shapely.polygons(np.stack(corners, -1))
    closed = grown(merged(grown(shapes, REACH / 2)), -REACH / 2)
    # GEOS can lose a whole block in shrinking it, so the rectangles are put back.
    blocks = merged(shapely.make_valid([*closed, *grown(shapes, -0.01)], method="structure"))
    moved = []
    for block in shapely.orient_polygons(shapely.simplify(blocks, STRAIGHTNESS)):
        rings = [
            block.exterior,
            *(hole for hole in block.interiors if shapely.Polygon(hole).area > SHORTEST**2),
        ]
        shell, *holes = (_snapped(ring, surface) for ring in rings)
        moved.append(
            shapely.make_valid(
                shapely.Polygon(shell, holes), method="structure", keep_collapsed=False
            )
        )
    window = shapely.box(0, 0, *(surface.cell * surface.roof.shape))
    parts = shapely.get_parts(shapely.intersection(merged(moved), window))
    return [part for part in parts if part.area >= SHORTEST**2]
