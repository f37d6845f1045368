"""How long a raster's units are on the ground, and upwards."""

from __future__ import annotations

from typing import Any

import numpy as np

from jti.support.extras import require

FOOT = 0.3048
TRUE_TO_SCALE = 0.01  # a national grid distorts less than this, and its users quote grid areas
_EQUATOR_RADIUS, _ECCENTRICITY_SQUARED = 6_378_137.0, 0.00669438  # WGS 84
_METRES_IN = {
    **dict.fromkeys(["m", "metre", "metres", "meter", "meters"], 1.0),
    **dict.fromkeys(["cm", "centimetre", "centimetres", "centimeter", "centimeters"], 0.01),
    **dict.fromkeys(["mm", "millimetre", "millimetres", "millimeter", "millimeters"], 0.001),
    **dict.fromkeys(["dm", "decimetre", "decimetres", "decimeter", "decimeters"], 0.1),
    **dict.fromkeys(["ft", "foot", "feet", "international foot"], FOOT),
    **dict.fromkeys(["us survey foot", "us survey feet", "ftus", "us-ft", "foot_us"], 1200 / 3937),
}


def metres_in(unit: str | None) -> float | None:
    return _METRES_IN.get((unit or "").strip().lower())


def vertical_unit(crs: Any) -> float | None:
    """In metres, if the coordinate system has an axis of height."""
    whole = crs.to_dict(projjson=True) if crs else {}
    for part in whole.get("components", [whole]):
        for axis in part.get("source_crs", part).get("coordinate_system", {}).get("axis", []):
            if axis["direction"] == "up":
                unit = axis["unit"]
                return metres_in(unit) if isinstance(unit, str) else unit["conversion_factor"]
    return None


def ground_scale(crs: Any, place: np.ndarray) -> np.ndarray:
    """The 2 × 2 matrix from a small step in coordinates at `place` to one in metres."""
    nominal = np.eye(2) * (crs.units_factor[1] if crs else 1.0)
    if not (crs and crs.is_projected):
        return nominal
    warp = require("rasterio.warp", "footprints")
    try:
        degrees = warp.transform(crs, "EPSG:4326", *(place + [[0, 0], [1, 0], [0, 1]]).T)
    except Exception as error:  # rasterio keeps the classes of GDAL's errors private
        raise ValueError(f"The raster lies outside its coordinate system: {error}") from error
    angles = np.unwrap(np.radians(degrees))
    flattening = 1 - _ECCENTRICITY_SQUARED * np.sin(angles[1, 0]) ** 2
    radii = [np.cos(angles[1, 0]), (1 - _ECCENTRICITY_SQUARED) / flattening]
    steps = np.diag(radii) @ (angles[:, 1:] - angles[:, :1]) * _EQUATOR_RADIUS / flattening**0.5
    stretches = np.linalg.svd(steps / nominal[0, 0], compute_uv=False)
    return nominal if np.abs(stretches - 1).max() < TRUE_TO_SCALE else steps
