"""No-data codes, units and placing, as rasters come from other programs."""

import numpy as np
import pytest

rasterio = pytest.importorskip("rasterio")
pytest.importorskip("shapely")

from jti.apps.footprints import Raster, find_footprints, read_raster  # noqa: E402
from jti.apps.footprints.no_data import undeclared_codes  # noqa: E402

HALF_METRE = rasterio.Affine(0.5, 0, 85000, 0, -0.5, 447000)
ROWS, COLUMNS = np.indices((100, 120))
HOLES = {
    "margins": (COLUMNS < 6) | (ROWS > 90),
    "stripe": np.abs(COLUMNS - 60) < 4,
    "lake": np.hypot(ROWS - 50, COLUMNS - 60) < 12,
}


def houses(ground):
    """Of 128 and 64 square metres."""
    heights = ground + 0.02 * np.random.default_rng(0).normal(size=ROWS.shape)
    heights[20:36, 10:42] += 6
    heights[60:76, 80:96] += 4
    return heights


def saved(path, values, scale=1, unit=None, **placing):
    with rasterio.open(path, "w", "GTiff", 120, 100, 1, dtype=values.dtype, **placing) as file:
        file.write(values, 1)
        file.scales, file.units = [scale], [unit]
    return read_raster(path)


@pytest.mark.parametrize("hole", HOLES)
@pytest.mark.parametrize("ground", [-4, 3, 40, 800])
@pytest.mark.parametrize("code", [-999, -99, -327.68, 0, 9999])
def test_an_undeclared_code_is_found(code, ground, hole):
    heights = np.where(HOLES[hole], code, houses(ground))
    assert undeclared_codes(heights, 1.0, 0.25, must_settle=True) == [code]


@pytest.mark.parametrize("ground", [0, 30])
def test_level_ground_is_no_code(ground):
    heights = np.where(houses(0) > 1, houses(ground), ground)
    assert undeclared_codes(heights, 1.0, 0.25, must_settle=True) == []


@pytest.mark.slow
def test_a_flat_area_that_could_be_either_takes_a_setting(key):
    raster = Raster(np.where(ROWS > 55, 0, houses(8)), HALF_METRE)
    with pytest.raises(ValueError, match="--nodata 0"):
        find_footprints(key, raster)
    assert sum(find_footprints(key, raster, nodata=0).areas) == pytest.approx(128, rel=0.05)


def test_web_mercator_cells_shrink_with_the_cosine_of_the_latitude():
    north = 6_378_137 * np.arcsinh(np.tan(np.radians(60)))
    raster = Raster(houses(3), (1, 0, 0, 0, -1, north), rasterio.CRS.from_epsg(3857))
    np.testing.assert_allclose(raster.cell, 0.5, rtol=0.005)


@pytest.mark.slow
def test_gaps_in_a_web_mercator_tile_leave_the_true_areas(key, tmp_path):
    side = 0.5 * np.cosh(6_800_000 / 6_378_137)
    placing = {"crs": "EPSG:3857", "transform": rasterio.Affine(side, 0, 0, 0, -side, 6_800_000)}
    raster = saved(tmp_path / "a.tif", np.where(HOLES["margins"], 0, houses(40)), **placing)
    footprints = find_footprints(key, raster)
    assert sum(footprints.areas) == pytest.approx(192, rel=0.05)
    assert "cells at 0" in footprints.notes[0]


def test_the_end_of_an_integer_range_is_no_data_before_scaling(tmp_path):
    stored = np.where(HOLES["lake"], -32768, 100 * houses(3)).astype("int16")
    raster = saved(tmp_path / "a.tif", stored, 0.01, transform=HALF_METRE)
    np.testing.assert_array_equal(np.isnan(raster.values), HOLES["lake"])


@pytest.mark.parametrize(
    ("crs", "unit", "metres"),
    [
        ("EPSG:2263+5703", None, 1),
        ("EPSG:26918+6360", None, 1200 / 3937),
        ("EPSG:2263", None, 1200 / 3937),
        ("EPSG:2263", "m", 1),
        ("EPSG:28992", "cm", 0.01),
    ],
)
def test_a_declared_vertical_unit_is_used(crs, unit, metres, tmp_path):
    raster = saved(tmp_path / "a.tif", houses(400) / metres, 1, unit, crs=crs, transform=HALF_METRE)
    np.testing.assert_allclose(raster.values * raster.metres_per_height, houses(400))


def test_control_points_place_an_even_grid_and_no_other(tmp_path):
    def placed(warp):
        corners = [(0, 0), (0, 120), (100, 0), (100, 120)]
        points = [
            rasterio.control.GroundControlPoint(row, column, 85000 + column / 2, 447000 - row / 2)
            for row, column in corners
        ]
        points[-1].x += warp
        return saved(tmp_path / "a.tif", houses(3), gcps=points, crs="EPSG:28992")

    assert placed(0).transform.almost_equals(HALF_METRE) and placed(0).crs.to_epsg() == 28992
    with pytest.raises(ValueError, match="control points"):
        placed(5)


@pytest.mark.parametrize("shape", [(0, 0), (1, 1), (2, 50)])
def test_a_tiny_raster_is_refused_by_its_size(shape, key):
    with pytest.raises(ValueError, match="too small"):
        find_footprints(key, Raster(np.zeros(shape), HALF_METRE))
