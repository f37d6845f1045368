"""`jti footprints`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jax
import numpy as np

from jti.apps.footprints import find_footprints, read_raster
from jti.apps.footprints.extract import MIN_HEIGHT
from jti.support.extras import require
from jti.support.storage import replacing, writable


def add_to(commands: Any) -> None:
    command = commands.add_parser("footprints", help="building outlines from a height raster")
    command.set_defaults(run=run, when_stopped="No file was left half written.")
    add = command.add_argument
    add("raster", type=Path, help="surface heights, as a GeoTIFF or an ESRI ASCII grid")
    add("--out", type=Path, required=True, help="a .geojson file, in the raster's coordinates")
    add("--picture", type=Path, help="a .png, .pdf or .svg file of the outlines over the heights")
    add("--vegetation", type=Path, help="a raster on the same grid, not zero where plants are")
    add("--min-height", type=float, default=MIN_HEIGHT, help="in metres (default %(default)s)")
    add("--nodata", type=_height_or_none, help="a height that stands for no data, or 'none'")
    add("--seed", type=int, default=0)
    add("--overwrite", action="store_true", help="replace existing output files")


def _height_or_none(text: str) -> float | str:
    return text if text == "none" else float(text)


def _require_free(path: Path, endings: tuple[str, ...], overwrite: bool) -> None:
    if path.suffix.lower() not in endings:
        raise ValueError(f"{path} must end in {' or '.join(endings)}.")
    if writable(path).exists() and not overwrite:
        raise ValueError(f"{path} exists. Pass --overwrite to replace it.")


def run(given: dict[str, Any]) -> int:
    _require_free(given["out"], (".geojson", ".json"), given["overwrite"])
    if given["picture"]:
        require("matplotlib", "footprints")
        _require_free(given["picture"], (".png", ".pdf", ".svg"), given["overwrite"])
    raster = read_raster(given["raster"])
    vegetation = given["vegetation"] and read_raster(given["vegetation"])
    (rows, columns), empty = raster.values.shape, np.isnan(raster.values).mean()
    size = f"{columns} × {rows} cells of {raster.cell[1]:.3g} × {raster.cell[0]:.3g} m"
    print(f"Read {size}, {empty:.1%} without data", flush=True)
    options = {name: given[name] for name in ("min_height", "nodata")}
    key = jax.random.key(given["seed"])
    footprints = find_footprints(key, raster, vegetation=vegetation, **options)
    for note in footprints.notes:
        print(f"  {note}")
    footprints.save(given["out"])
    if given["picture"]:
        with replacing(given["picture"]) as temporary:
            footprints.plot().savefig(temporary, dpi=150)
    print(f"{footprints}: {given['out']}")
    return 0
