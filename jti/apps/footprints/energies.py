"""The energy of rectangles on a surface, in square metres of roof. Lower is better."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jti.apps.footprints.surface import Surface
from jti.apps.points import Point
from jti.support.trees import Tree

SHORTEST, LONGEST = 2.0, 12.0
COST = 1.5
FACADE = 0.7  # for each metre of side on a height jump
CONTACT = 0.15  # for each metre that parallel neighbours share
OVERLAP = 1.0  # so that a roof counts once, however many rectangles cover it
REACH = 1.0  # the gap across which neighbours still touch

# A Fibonacci lattice gives every sample its own distance from each side.
_INSIDE = ((np.arange(233) * np.array([[1], [144]]) % 233 + 0.5) / 233 - 0.5).astype(np.float32)
_NORMALS = np.repeat(np.array([[1, -1, 0, 0], [0, 0, 1, -1]], np.float32), 8, 1)
_RIM = _NORMALS / 2 + _NORMALS[::-1] * np.tile(np.linspace(-0.44, 0.44, 8, dtype=np.float32), 4)


class Shape(NamedTuple):
    """A rectangle's mark: its direction, and its sides along and across that."""

    cos: Array
    sin: Array
    length: Array
    width: Array


def to_raster(rectangle: Point, along: Array, across: Array) -> tuple[Array, Array]:
    """From metres along a rectangle's own axes. Its location is a pair of coordinates."""
    (down, right), (cos, sin, _, _) = rectangle
    return down + cos * along - sin * across, right + sin * along + cos * across


def _read(image: Array, cell: Array, place: tuple[Array, Array]) -> Array:
    """Zero beyond the raster."""
    row, column = (jnp.floor(metres / size).astype(jnp.int32) for metres, size in zip(place, cell))
    return image.at[row, column].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def data_energy(rectangle: Point, surface: Surface) -> Array:
    """Rewards roof inside the rectangle, and a drop from roof to something lower at its sides."""
    (height, roof, cell), (_, _, length, width) = surface, rectangle.mark

    def place(shares: np.ndarray, outwards: Tree = (0, 0)) -> tuple[Array, Array]:
        return to_raster(
            rectangle, shares[0] * length + outwards[0], shares[1] * width + outwards[1]
        )

    volume = _read(roof, cell, place(_INSIDE)).mean() * length * width
    inner, outer = place(_RIM, -_NORMALS / 2), place(_RIM, _NORMALS / 2)
    drop = jnp.clip((_read(height, cell, inner) - _read(height, cell, outer)) / 2, 0, 1)
    stretch = 4 * jnp.where(_NORMALS[0] == 0, length, width)
    facades = jnp.mean(stretch * drop * jnp.maximum(_read(roof, cell, inner), 0))
    return COST - volume - FACADE * facades


def pair_energy(first: Point, second: Point) -> Array:
    """Exclusion, and the internal reward for lying end to end or side by side.

    Each rectangle sees the other as its bounding box, which is exact when they are parallel.
    """
    down, right = (end - start for start, end in zip(first.location, second.location))
    one, two = first.mark, second.mark
    cos = jnp.abs(one.cos * two.cos + one.sin * two.sin)
    sin = jnp.abs(one.cos * two.sin - one.sin * two.cos)

    def shared(side: Array, extent: Array, distance: Array) -> Array:
        return jnp.minimum((side + extent) / 2 - jnp.abs(distance), jnp.minimum(side, extent))

    def seen_from(own: Shape, other: Shape) -> tuple[Array, Array]:
        along = shared(
            own.length, cos * other.length + sin * other.width, own.cos * down + own.sin * right
        )
        across = shared(
            own.width, sin * other.length + cos * other.width, own.cos * right - own.sin * down
        )
        depth, length = jnp.minimum(along, across), jnp.maximum(jnp.maximum(along, across), 0)
        return jnp.maximum(depth, 0) * length, jnp.maximum(1 - jnp.abs(depth) / REACH, 0) * length

    overlap, contact = map(jnp.minimum, seen_from(one, two), seen_from(two, one))
    parallel = jnp.maximum(1 - 6 * cos * sin, 0)  # to about 10 degrees
    return OVERLAP * overlap - CONTACT * parallel * contact
