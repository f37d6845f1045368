import json

import jax
import numpy as np
import pytest

shapely, rasterio = pytest.importorskip("shapely"), pytest.importorskip("rasterio")

from benchmarks.footprints import covered, overlap, town  # noqa: E402
from jti.apps.footprints import Raster, extract, find_footprints, read_raster  # noqa: E402
from jti.apps.footprints.energies import OVERLAP, Shape, pair_energy, to_raster  # noqa: E402
from jti.apps.footprints.surface import describe_surface  # noqa: E402
from jti.apps.points import Point  # noqa: E402
from jti.cli import main  # noqa: E402

NORTH_UP = rasterio.Affine(0.5, 0, 1000, 0, -0.5, 5000)


def two_houses():
    """60 × 50 m of slope, with a house of 16 × 8 m and a lower one of 8 × 8 m."""
    heights = 30 + 0.05 * np.indices((100, 120)).sum(0)
    heights[20:36, 10:42], heights[60:76, 80:96] = 42, 42.5
    return heights


HOUSE, OTHER = shapely.box(1005, 4982, 1021, 4990), shapely.box(1040, 4962, 1048, 4970)


def write(path, values, transform=NORTH_UP, **profile):
    values = np.reshape(values, (-1, *values.shape[-2:]))
    count, height, width = values.shape
    with rasterio.open(
        path, "w", None, width, height, count, dtype=values.dtype, transform=transform, **profile
    ) as file:
        file.write(values)
    return path


def assert_matches(polygons, expected):
    found = shapely.MultiPolygon(polygons)
    assert found.is_valid
    assert found.intersection(expected).area / found.union(expected).area > 0.95


@pytest.mark.parametrize("seed", [200, 201])
@pytest.mark.slow
def test_a_generated_town(seed, key):
    raster, built, _ = town(seed, plots=3)
    footprints = find_footprints(key, raster)
    assert overlap(covered(footprints), built) >= 0.9
    assert shapely.MultiPolygon(footprints.polygons).is_valid  # so none overlap


@pytest.mark.slow
def test_delft(public, key):
    footprints = find_footprints(key, read_raster(public("delft/dsm_50cm.asc")))
    built = read_raster(public("delft/lidar_class_50cm.asc")).values == 6
    assert overlap(covered(footprints), built) >= 0.8
    assert shapely.MultiPolygon(footprints.polygons).is_valid


def test_the_command_keeps_the_coordinate_system_and_guards_its_file(tmp_path, capsys):
    mask = np.zeros((100, 120), np.uint8)
    mask[55:80, 75:100] = 1
    heights = write(tmp_path / "heights.tif", two_houses(), crs="EPSG:28992")
    out, picture = tmp_path / "out.geojson", tmp_path / "out.png"
    command = ["footprints", str(heights), "--out", str(out)]
    plants = str(write(tmp_path / "plants.tif", mask))
    assert main([*command, "--picture", str(picture), "--vegetation", plants]) == 0
    saved = json.loads(out.read_text())
    assert rasterio.CRS.from_user_input(saved["crs"]["properties"]["name"]).to_epsg() == 28992
    assert_matches([shapely.geometry.shape(part["geometry"]) for part in saved["features"]], HOUSE)
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert main(command) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert json.loads(out.read_text()) == saved


def test_feet_fine_cells_and_a_turned_grid(key):
    feet, crs = 1 / 0.3048006096, rasterio.CRS.from_epsg(2263)
    placing = np.reshape(rasterio.Affine.rotation(30), (3, 3))[:2] * feet
    fine = np.kron(two_houses(), np.ones((2, 2))) * feet
    raster = Raster(fine, (placing @ [[0.25, 0, 1000], [0, -0.25, 5000], [0, 0, 1]]).ravel(), crs)
    footprints = find_footprints(key, raster)
    expected = shapely.transform(HOUSE | OTHER, lambda points: points @ placing[:, :2].T)
    assert_matches(footprints.polygons, expected)
    assert sum(footprints.areas) == pytest.approx(192, rel=0.05)


def test_a_full_square_grows_and_bare_ground_has_no_footprints(key, monkeypatch):
    assert find_footprints(key, Raster(np.zeros((100, 120)), NORTH_UP)).polygons == []
    monkeypatch.setattr(extract, "FIRST_ROOM", 8)
    assert_matches(find_footprints(key, Raster(two_houses(), NORTH_UP)).polygons, HOUSE | OTHER)


def test_hills_pits_and_a_wide_roof():
    south, east = np.indices((500, 500)) / 2
    heights = 0.25 * east + 12 * np.exp(-((east - 60) ** 2 + (south - 60) ** 2) / 3000)
    built = (np.abs(east - 170) < 40) & (np.abs(south - 170) < 40)
    heights[built] = heights[built].max() + 4
    heights[::97, ::89] -= 30
    surface = describe_surface(heights, np.array([0.5, 0.5]), None, 1.8)
    assert overlap(surface.roof > 0, built) > 0.98


def test_files_as_people_save_them_give_the_same_heights(tmp_path):
    clean = two_houses()
    clean[3, 4] = np.nan
    centimetres = write(
        tmp_path / "cm.tif", np.rint(np.nan_to_num(clean * 100)).astype("i2"), nodata=0
    )
    with rasterio.open(centimetres, "r+") as file:
        file.scales = [0.01]
    undeclared = write(tmp_path / "code.tif", np.nan_to_num(clean, nan=-3.4e38).astype("f4"))
    text = write(tmp_path / "grid.asc", np.nan_to_num(clean, nan=-9999), nodata=-9999)
    windows = tmp_path / "höhe.txt"
    windows.write_bytes(text.read_bytes().upper().replace(b"\n", b"\r\n"))
    for path in (centimetres, undeclared, text, windows):
        raster = read_raster(path)
        np.testing.assert_allclose(raster.values, clean, atol=1e-4)
        assert raster.transform == NORTH_UP


def test_bad_rasters_are_named(tmp_path, key):
    heights, degrees = two_houses(), rasterio.Affine(1e-5, 0, 4, 0, -1e-5, 52)
    (tmp_path / "notes.tif").write_text("not a raster")
    for name in ("cut.tif", "cut.asc"):
        whole = write(tmp_path / name, heights).read_bytes()
        (tmp_path / name).write_bytes(whole[: len(whole) // 2])
    cases = {
        write(tmp_path / "wgs.tif", heights, degrees, crs="EPSG:4326"): "in degrees",
        write(tmp_path / "bare.tif", heights, degrees): "not degrees",
        write(tmp_path / "photo.tif", np.zeros((3, 9, 9), np.uint8)): "3 bands",
        write(tmp_path / "empty.tif", heights * np.nan): "no heights",
        **{tmp_path / name: "not a readable" for name in ("notes.tif", "cut.tif", "cut.asc")},
    }
    for path, cause in cases.items():
        with pytest.raises(ValueError, match=cause):
            find_footprints(key, read_raster(path))
    with pytest.raises(ValueError, match="vegetation mask"):
        find_footprints(key, Raster(heights, NORTH_UP), vegetation=np.zeros((3, 3)))


def test_exclusion_is_symmetric_and_never_below_the_true_overlap():
    rng = np.random.default_rng(0)
    angles = rng.uniform(0, 7, (2, 300))
    pair = [
        Point(
            tuple(rng.uniform(0, 12, (2, 300))),
            Shape(np.cos(a), np.sin(a), *rng.uniform(2, 12, (2, 300))),
        )
        for a in angles
    ]
    along, across = np.array([[-1, 1, 1, -1], [-1, -1, 1, 1]])[..., None] / 2
    shapes = [
        shapely.polygons(
            np.transpose(to_raster(part, along * part.mark.length, across * part.mark.width))
        )
        for part in pair
    ]
    energy = jax.vmap(pair_energy)(*pair)
    np.testing.assert_allclose(energy, jax.vmap(pair_energy)(*pair[::-1]), atol=1e-9)
    askew = np.abs(np.sin(2 * np.diff(angles, axis=0)[0])) > 0.4  # so that nothing is rewarded
    assert np.all((energy >= OVERLAP * shapely.area(shapely.intersection(*shapes)) - 1e-9)[askew])
