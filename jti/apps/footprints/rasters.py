"""Height rasters, in memory and from files."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jti.support.extras import require

MAX_CELLS = 25_000_000
_DRIVERS = ["GTiff", "AAIGrid"]


@dataclass(frozen=True, eq=False)
class Raster:
    """A grid of values, with NaN for no data.

    Attributes:
        values: Shaped (rows, columns). Heights are in the same unit as the coordinates.
        transform: The affine `(a, b, c, d, e, f)` of rasterio: x = a column + b row + c, and
            y = d column + e row + f.
        crs: A projected rasterio `CRS`, or None for metres.
    """

    values: np.ndarray
    transform: Any
    crs: Any = None

    def __post_init__(self) -> None:
        values: np.ndarray = np.ma.filled(np.ma.asarray(self.values, float), np.nan)
        if values.ndim != 2:
            raise ValueError(f"A raster must be shaped (rows, columns), not {values.shape}.")
        _require_size(values.size)
        # No land is this low or high, so these are no-data codes that the file did not declare.
        object.__setattr__(
            self, "values", np.where((values > -9000) & (values < 32000), values, np.nan)
        )
        if self.crs and self.crs.is_geographic:
            raise ValueError(
                "The raster's coordinates are in degrees. Reproject it to a system in metres, for "
                "example with `rio warp --dst-crs EPSG:32631` for UTM zone 31N."
            )

    @property
    def matrix(self) -> np.ndarray:
        """From (row, column, 1) to (x, y)."""
        return np.array(tuple(self.transform)[:6], float).reshape(2, 3)[:, [1, 0, 2]]

    @property
    def metres_per_unit(self) -> float:
        return self.crs.units_factor[1] if self.crs else 1.0

    @property
    def cell(self) -> np.ndarray:
        """Metres from one row to the next, and from one column to the next."""
        return np.linalg.norm(self.matrix[:, :2], axis=0) * self.metres_per_unit


def _require_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise ValueError(
            f"The raster has {cells:,} cells; the limit is {MAX_CELLS:,}. Cut it into tiles."
        )


def read_raster(path: str | os.PathLike[str]) -> Raster:
    """A GeoTIFF or an ESRI ASCII grid with one band."""
    rasterio = require("rasterio", "footprints")
    file, harmless = Path(path).resolve(strict=True), rasterio.errors.NotGeoreferencedWarning
    try:
        with (
            warnings.catch_warnings(action="ignore", category=harmless),
            rasterio.Env(AAIGRID_DATATYPE="Float64"),
            rasterio.io.DatasetReader(file, driver=_DRIVERS) as source,
        ):
            if source.count != 1:
                raise ValueError(f"{path} has {source.count} bands. Give a raster with one.")
            _require_size(source.width * source.height)
            values = (
                source.read(1, masked=True, out_dtype=float) * source.scales[0] + source.offsets[0]
            )
            return Raster(values, source.transform, source.crs)
    except rasterio.errors.RasterioError as error:
        raise ValueError(
            f"{path} is not a readable GeoTIFF or ESRI ASCII grid: {error.__cause__ or error}"
        ) from error
