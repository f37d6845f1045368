"""Height rasters, in memory and from files."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jti.apps.footprints.units import FOOT, ground_scale, metres_in, vertical_unit
from jti.support.extras import require
from jti.support.validation import require_positive

MAX_CELLS = 25_000_000
_DRIVERS = ["GTiff", "AAIGrid"]
_CONTROL_ERROR = 0.5  # cells by which a control point may miss an even grid


@dataclass(frozen=True, eq=False)
class Raster:
    """A grid of values, with NaN for no data.

    Attributes:
        values: Shaped (rows, columns).
        transform: The affine `(a, b, c, d, e, f)` of rasterio: x = a column + b row + c, and
            y = d column + e row + f.
        crs: A projected rasterio `CRS`, or None for metres.
        height_unit: That of `values`, in metres. By default it is the vertical unit of `crs`, or
            else the unit of the coordinates.
    """

    values: np.ndarray
    transform: Any
    crs: Any = None
    height_unit: float | None = None

    def __post_init__(self) -> None:
        values: np.ndarray = np.ma.filled(np.ma.asarray(self.values, float), np.nan)
        if values.ndim != 2:
            raise ValueError(f"A raster must be shaped (rows, columns), not {values.shape}.")
        _require_size(values.size)
        if self.crs and self.crs.is_geographic:
            raise ValueError(
                "The raster's coordinates are in degrees. Reproject it to a system in metres, for "
                "example with `rio warp --dst-crs EPSG:32631` for UTM zone 31N."
            )
        if self.height_unit is not None:
            require_positive("height_unit", self.height_unit)
        # No land is this low or high, even in feet, so these are undeclared no-data codes.
        coarse = values * min(self.metres_per_height / FOOT, 1)
        object.__setattr__(
            self, "values", np.where((coarse > -9000) & (coarse < 32000), values, np.nan)
        )

    @property
    def matrix(self) -> np.ndarray:
        """From (row, column, 1) to (x, y)."""
        return np.array(tuple(self.transform)[:6], float).reshape(2, 3)[:, [1, 0, 2]]

    @property
    def metres_per_unit(self) -> float:
        return self.crs.units_factor[1] if self.crs else 1.0

    @property
    def metres_per_height(self) -> float:
        return self.height_unit or vertical_unit(self.crs) or self.metres_per_unit

    @cached_property
    def to_metres(self) -> np.ndarray:
        """From a step in (x, y) to one on the ground, at the raster's centre."""
        return ground_scale(self.crs, self.matrix @ [*np.divide(self.values.shape, 2), 1])

    @property
    def cell(self) -> np.ndarray:
        """Metres from one row to the next, and from one column to the next."""
        return np.linalg.norm(self.to_metres @ self.matrix[:, :2], axis=0)


def _require_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise ValueError(
            f"The raster has {cells:,} cells; the limit is {MAX_CELLS:,}. Cut it into tiles."
        )


def _values(source: Any) -> np.ndarray:
    stored, kind = source.read(1, masked=True, out_dtype=float), np.dtype(source.dtypes[0])
    # The ends of a type's range are no-data codes, which a scale would disguise.
    if kind.kind in "iu" and kind.itemsize > 1:
        ends = np.iinfo(kind)
        lowest = (ends.min, ends.min + 1) if kind.kind == "i" else ()
        stored = np.ma.masked_where(np.isin(stored.data, (*lowest, ends.max)), stored)
    return stored * source.scales[0] + source.offsets[0]


def _placing(source: Any) -> tuple[Any, Any]:
    """The transform and the coordinate system, from control points if that is all there is."""
    points, crs = source.gcps
    if not (source.transform.is_identity and (points or source.rpcs)):
        return source.transform, source.crs
    cells = np.array([[point.col, point.row, 1] for point in points]).reshape(-1, 3)
    if len(points) >= 3 and np.linalg.matrix_rank(cells) == 3:
        places = np.array([[point.x, point.y] for point in points])
        fit = np.linalg.lstsq(cells, places)[0]
        slack = _CONTROL_ERROR * np.linalg.norm(fit[:2], axis=1).min()
        if np.abs(cells @ fit - places).max() <= slack:
            return type(source.transform)(*fit.T.ravel()), crs
    raise ValueError(
        f"{source.name} is placed by control points or a camera model that give no even grid. "
        "Resample it first, for example with gdalwarp."
    )


def read_raster(path: str | os.PathLike[str]) -> Raster:
    """A GeoTIFF or an ESRI ASCII grid with one band."""
    rasterio = require("rasterio", "footprints")
    file, harmless = Path(path).resolve(strict=True), rasterio.errors.NotGeoreferencedWarning
    try:
        with (
            warnings.catch_warnings(action="ignore", category=harmless),
            rasterio.Env(AAIGRID_DATATYPE="Float64", GTIFF_REPORT_COMPD_CS=True),
            rasterio.io.DatasetReader(file, driver=_DRIVERS) as source,
        ):
            if source.count != 1:
                raise ValueError(f"{path} has {source.count} bands. Give a raster with one.")
            _require_size(source.width * source.height)
            return Raster(_values(source), *_placing(source), metres_in(source.units[0]))
    except rasterio.errors.RasterioError as error:
        raise ValueError(
            f"{path} is not a readable GeoTIFF or ESRI ASCII grid: {error.__cause__ or error}"
        ) from error
