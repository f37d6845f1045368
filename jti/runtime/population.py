"""Chains that stay on the devices. The host knows their terms, and where each one lies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jti.runtime.devices import Devices, Grouped
from jti.runtime.particles import Particles
from jti.support.trees import Tree, concatenate, take


def even_rows(count: int, groups: int, room: int) -> np.ndarray:
    """By group and row, a member: each group has an equal share of them, repeated to fill it."""
    each = -(-count // groups)
    return (each * np.arange(groups)[:, None] + np.arange(room) % each) % count


def as_slice(rows: np.ndarray) -> np.ndarray | slice:
    """Consecutive rows can be taken without a copy."""
    return slice(rows[0], rows[-1] + 1) if len(rows) and (np.diff(rows) == 1).all() else rows


def _in_order(groups: int, rows: int) -> np.ndarray:
    """The places of the first `rows` of each group of one buffer."""
    return np.indices((1, groups, rows)).reshape(3, -1).T


@dataclass(frozen=True, eq=False)
class Population:
    """Picking and joining members changes only their `places`, and moves nothing."""

    devices: Devices
    buffers: tuple[Grouped[Particles], ...]
    places: np.ndarray  # by member: a buffer, a group in it, and a row in that
    terms: np.ndarray

    @staticmethod
    def of(devices: Devices, buffer: Grouped[Particles], rows: int) -> Population:
        """The first `rows` of each group."""
        terms = devices.gather(buffer.select(lambda particles: particles.terms), rows)
        return Population(devices, (buffer,), _in_order(len(terms), rows), np.concatenate(terms))

    @staticmethod
    def from_host(devices: Devices, particles: Particles) -> Population:
        each = -(-particles.length // devices.groups)
        rows = even_rows(particles.length, devices.groups, devices.bucket(each))
        buffer = devices.scatter([particles.take(as_slice(part)) for part in rows])
        places = _in_order(devices.groups, each)
        return Population(devices, (buffer,), places[: particles.length], particles.terms)

    @staticmethod
    def joined(parts: Sequence[Population]) -> Population:
        buffers: tuple[Grouped[Particles], ...] = ()
        places = []
        for part in parts:
            places.append(part.places + [len(buffers), 0, 0])
            buffers += part.buffers
        terms = np.concatenate([part.terms for part in parts])
        return Population(parts[0].devices, buffers, np.concatenate(places), terms)

    @property
    def length(self) -> int:
        return len(self.terms)

    def take(self, members: Tree) -> Population:
        return replace(self, places=self.places[members], terms=self.terms[members])

    def in_groups(self, members: np.ndarray) -> Grouped[Particles]:
        """`members` is by group and row."""
        return self.devices.collect(self.buffers, self.places[members])

    def compacted(self) -> Population:
        """A copy that does not keep the rest of its buffers alive."""
        groups = self.devices.groups
        each = -(-self.length // groups)
        buffer = self.in_groups(even_rows(self.length, groups, self.devices.bucket(each)))
        places = _in_order(groups, each)
        return Population(self.devices, (buffer,), places[: self.length], self.terms)

    def on_host(self, *, gradients: bool = True) -> Particles:
        source = self
        if not gradients:
            slim = tuple(buffer.select(Particles.without_gradients) for buffer in self.buffers)
            source = replace(self, buffers=slim)
        [buffer] = source.compacted().buffers
        parts = self.devices.gather(buffer, -(-self.length // self.devices.groups))
        return take(concatenate(parts), slice(self.length))
