"""From a raster to footprints, and from footprints to files."""

from __future__ import annotations

import json
import numbers
import os
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

import jti
from jti.apps.footprints.no_data import undeclared_codes
from jti.apps.footprints.polygons import outlines
from jti.apps.footprints.process import rectangle_process
from jti.apps.footprints.rasters import Raster
from jti.apps.footprints.surface import Surface, describe_surface
from jti.apps.points import Pattern
from jti.support.extras import require
from jti.support.storage import replacing
from jti.support.validation import require_positive

MIN_HEIGHT = 1.8
FINEST_CELL, COARSEST_CELL = 0.4, 2.0
CELL_SLACK = 0.02  # so that a cell which is nominally 0.4 m is not thinned
MAX_SQUARE_KM = 6
NARROWEST = 6  # cells: a roof that is judged in a window of three, and ground beside it
BETAS = np.geomspace(0.1, 8, 100)
FIRST_ROOM, MAX_ROOM = 24, 200


@dataclass(frozen=True, eq=False, repr=False)
class Footprints:
    """Shapely `polygons` in the coordinates of `raster`: one for each block of joined buildings."""

    polygons: list[Any]
    raster: Raster
    notes: tuple[str, ...] = ()  # what was assumed about the raster

    @property
    def areas(self) -> list[float]:
        """In square metres."""
        scale = abs(float(np.linalg.det(self.raster.to_metres)))
        return [polygon.area * scale for polygon in self.polygons]

    def __repr__(self) -> str:
        return f"{len(self.polygons)} footprints, {sum(self.areas):,.0f} m² in all"

    def to_geojson(self) -> dict[str, Any]:
        """A feature collection, whose `crs` member names the raster's coordinate system."""
        collection: dict[str, Any] = {"type": "FeatureCollection"}
        if crs := self.raster.crs:
            code = crs.to_authority(confidence_threshold=100)
            name = "urn:ogc:def:crs:{}::{}".format(*code) if code else crs.to_wkt()
            collection["crs"] = {"type": "name", "properties": {"name": name}}
        collection["features"] = [
            {
                "type": "Feature",
                "properties": {"area_m2": round(area, 2)},
                "geometry": polygon.__geo_interface__,
            }
            for polygon, area in zip(self.polygons, self.areas)
        ]
        return collection

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes GeoJSON, replacing any old file only once the new one is whole."""
        with replacing(path) as temporary:
            temporary.write_text(json.dumps(self.to_geojson()), "utf-8")

    def plot(self) -> Any:
        """A Matplotlib figure of the outlines over the heights."""
        pyplot, transforms = (
            require(f"matplotlib.{name}", "plots") for name in ("pyplot", "transforms")
        )
        heights, matrix = self.raster.values, self.raster.matrix
        rows, columns = heights.shape
        figure, axis = pyplot.subplots(figsize=(9, 7.5), layout="compressed")
        to_map = transforms.Affine2D(np.vstack([matrix[:, [1, 0, 2]], [0, 0, 1]]))
        low, high = np.nanpercentile(heights, [0.5, 99.5])
        shades = pyplot.get_cmap("gray").with_extremes(bad="lightsteelblue")
        image = axis.imshow(
            heights,
            shades,
            vmin=low,
            vmax=high,
            extent=(0, columns, rows, 0),
            transform=to_map + axis.transData,
        )
        for polygon in self.polygons:
            for ring in (polygon.exterior, *polygon.interiors):
                axis.plot(*ring.xy, color="tab:orange", linewidth=1.2)
        x, y = matrix @ [[0, 0, rows, rows], [0, columns, 0, columns], [1, 1, 1, 1]]
        axis.set(xlim=(x.min(), x.max()), ylim=(y.min(), y.max()), title=repr(self))
        axis.ticklabel_format(useOffset=False, style="plain")
        figure.colorbar(image, label="height")
        return figure


def _stride(raster: Raster) -> np.ndarray:
    """Roughness is judged at one scale. Averaging would smooth foliage, so cells are skipped."""
    return np.ceil(FINEST_CELL / raster.cell - CELL_SLACK).astype(int)


def _require_workable(raster: Raster) -> None:
    cell, (rows, columns) = raster.cell, raster.values.shape
    if not 0.01 <= cell.min() <= cell.max() <= COARSEST_CELL:
        raise ValueError(
            f"The cells measure {cell[1]:.3g} × {cell[0]:.3g} m, and must be from 0.01 to "
            f"{COARSEST_CELL:g} m. A raster with no coordinate system is taken to be in metres, "
            "not degrees."
        )
    if (area := rows * columns * cell.prod() / 1e6) > MAX_SQUARE_KM:
        raise ValueError(
            f"The raster covers {area:.1f} km²; the limit is {MAX_SQUARE_KM}. Cut it into tiles."
        )
    least = NARROWEST * _stride(raster)
    if rows < least[0] or columns < least[1]:
        raise ValueError(
            f"The raster has {columns} × {rows} cells, too small to show a building and the ground "
            f"beside it. It needs at least {least[1]} × {least[0]}."
        )


def _without_gaps(raster: Raster, nodata: float | str | None) -> tuple[Raster, list[str]]:
    """The raster with NaN for its no-data codes, and a note on each that was not given."""
    if nodata == "none":
        return raster, []
    values = raster.values
    if nodata is not None:
        if not isinstance(nodata, numbers.Real):
            raise ValueError(f"nodata must be a number or 'none', not {nodata!r}.")
        values = np.where(np.isclose(values, float(nodata), rtol=1e-5, atol=0), np.nan, values)
    codes = undeclared_codes(
        values, raster.metres_per_height, raster.cell.prod(), must_settle=nodata is None
    )
    notes = [
        f"Took the {(values == code).sum():,} cells at {code:g} for no data. If they are heights, "
        "give --nodata none."
        for code in codes
    ]
    return replace(raster, values=np.where(np.isin(values, codes), np.nan, values)), notes


def _surface(raster: Raster, vegetation: Any, min_height: float) -> Surface:
    heights, cell, stride = raster.values * raster.metres_per_height, raster.cell, _stride(raster)
    if isinstance(vegetation, Raster):
        if not np.allclose(vegetation.matrix, raster.matrix, rtol=0, atol=cell.min() / 100):
            raise ValueError("The vegetation mask must lie on the same grid as the heights.")
        vegetation = vegetation.values
    if vegetation is not None and np.shape(vegetation) != heights.shape:
        raise ValueError(
            f"The vegetation mask is shaped {np.shape(vegetation)}, but the heights "
            f"{heights.shape}."
        )
    kept = tuple(slice(step // 2, None, step) for step in stride)
    if np.isnan(heights[kept]).all():
        raise ValueError("The raster holds no heights.")
    plants = None if vegetation is None else np.nan_to_num(vegetation)[kept] != 0
    return describe_surface(heights[kept], cell * stride, plants, min_height)


def _rectangles(key: jax.Array, surface: Surface, room: int, progress: bool | None) -> Pattern:
    model = rectangle_process(surface, room)
    try:
        return jti.anneal(
            key, model, schedule=BETAS, chains=2, precision="float32", progress=progress
        ).state
    except jti.KernelError:
        if room > MAX_ROOM:
            raise
        return _rectangles(key, surface, room + room // 2, progress)


def find_footprints(
    key: jax.Array,
    raster: Raster,
    *,
    vegetation: Any = None,
    min_height: float = MIN_HEIGHT,
    nodata: float | str | None = None,
    progress: bool | None = None,
) -> Footprints:
    """The outlines of the buildings in a raster of surface heights.

    Args:
        key: A JAX random key.
        raster: Heights that include buildings and trees.
        vegetation: An array or a `Raster` on the same grid, not zero where there are plants.
        min_height: The lowest building, in metres above the ground.
        nodata: A height that stands for no data, or "none" to take every height as it is. By
            default such codes are looked for.
        progress: As for `jti.evidence`.
    """
    shapely = require("shapely", "footprints")
    if not isinstance(raster, Raster):
        raise TypeError(
            f"raster must be a Raster, such as read_raster gives, not {type(raster).__name__}."
        )
    require_positive("min_height", min_height)
    _require_workable(raster)
    raster, notes = _without_gaps(raster, nodata)
    if np.array_equal(raster.matrix, [[0, 1, 0], [1, 0, 0]]):
        notes.append("The raster states no cell size, so its cells are taken to measure 1 m.")
    surface = _surface(raster, vegetation, min_height)
    rectangles = _rectangles(key, surface, FIRST_ROOM, progress)
    matrix = raster.matrix
    polygons = shapely.transform(
        outlines(rectangles, surface),
        lambda metres: metres / raster.cell @ matrix[:, :2].T + matrix[:, 2],
    )
    return Footprints(list(shapely.orient_polygons(polygons)), raster, tuple(notes))
