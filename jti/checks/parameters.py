"""States as columns of numbers that chains must agree on, and the names of those columns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jti.tempering.sampler import Sampler

MAX_REPORTED_COLUMNS = 2048  # of each array; ranking more would cost more than drawing them


class Columns(NamedTuple):
    values: np.ndarray  # by draw
    name: Callable[[int], str]


@dataclass(frozen=True)
class Parameters:
    sampler: Sampler
    exchangeable: bool

    def columns(self, states: Any) -> Columns:
        """The chains' coordinates or, where labels or a kernel hide them, what is reported."""
        if self.sampler.density.continuous and not self.exchangeable:
            return Columns(states, partial(name_of_coordinate, self.sampler, states[0]))
        parts, names = [], []
        for path, leaf in jax.tree.leaves_with_path(self.sampler.report(states)):
            flat = leaf.reshape(len(leaf), -1)
            flat = _label_free(flat) if self.exchangeable else flat
            places = range(0, flat.shape[1], 1 + flat.shape[1] // MAX_REPORTED_COLUMNS)
            parts.append(np.nan_to_num(flat[:, places].astype(float)))
            shape = () if self.exchangeable else leaf.shape[1:]
            names += [(path, shape, place) for place in places]
        return Columns(np.hstack(parts), lambda column: _name(*names[column]))


def _label_free(flat: np.ndarray) -> np.ndarray:
    """Sorted values or, for integers that may be labels themselves, which neighbours are equal."""
    if flat.dtype.kind in "iu":
        return flat == np.roll(flat, 1, 1)
    return np.sort(flat, 1)


def _name(path: Any, shape: tuple[int, ...], place: int) -> str:
    index = str(list(map(int, np.unravel_index(place, shape)))) if shape else ""
    return f"params{jax.tree_util.keystr(path)}{index}"


def name_of_coordinate(sampler: Sampler, state: np.ndarray, coordinate: int) -> str:
    """The reported number that follows a coordinate, in the array where the fewest do."""
    pair = np.stack([state, state])
    pair[1, coordinate] += 0.01 * (1 + abs(state[coordinate]))
    changed = []
    for path, leaf in jax.tree.leaves_with_path(sampler.report(pair)):
        if len(places := np.flatnonzero(leaf[0] != leaf[1])):
            changed.append((len(places), _name(path, leaf.shape[1:], int(places[0]))))
    return min(changed, key=lambda found: found[0], default=(0, "params"))[1]
