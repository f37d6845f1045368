"""The list of modes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from jti.checks.thresholds import NEGLIGIBLE
from jti.references.gaussian import Gaussian
from jti.references.labels import Labelling
from jti.references.mixture import capacity
from jti.references.relabelling import Symmetry

OUTSTANDING = 0.03  # a share of the mass that sets one mode apart from a crowd
_MATCHINGS = 64  # a copy that none of so many choose has a share for the heavy tails
FOREST = 24  # peaks; a strong signal's aliases, cut by seams, have come to fewer
SAME_LEVEL = 0.1  # in log likelihood; copies of a mode under a symmetry differ by less


@dataclass(frozen=True, eq=False)
class Mode:
    shape: Gaussian
    height: float
    curved: bool = False  # a point on a ridge, whose shape and mass say little

    @property
    def log_mass(self) -> float:
        """The Laplace approximation."""
        return (
            self.height + self.shape.log_volume + len(self.shape.mean) / 2 * math.log(2 * math.pi)
        )

    def covers(self, points: np.ndarray, heights: np.ndarray) -> np.ndarray:
        """Whether points lie within this mode, and are not a spike on it."""
        inside = self.shape.squared_distance(points) < len(self.shape.mean) + 8
        return inside & (heights < self.height + 0.5)

    def relabelled(self, symmetry: Symmetry, order: np.ndarray) -> Mode:
        return replace(self, shape=symmetry.relabelled_shape(self.shape, order))

    def copies(self, labelling: Labelling | None) -> list[Mode]:
        """Those to which the labelling gives some weight, with it in their heights."""
        if labelling is None:
            return [self]
        centres = np.tile(self.shape.mean, (_MATCHINGS, 1))
        orders = np.unique(labelling.matchings(centres, np.random.default_rng(0)), axis=0)
        return [
            replace(copy, height=copy.height + float(labelling.log_weight(copy.shape.mean)))
            for copy in (self.relabelled(labelling.symmetry, order) for order in orders)
        ]


def _total(modes: list[Mode]) -> float:
    return float(np.logaddexp.reduce([-np.inf, *(mode.log_mass for mode in modes)]))


@dataclass
class Atlas:
    """What a search has found."""

    scale: np.ndarray  # of the prior
    basis: Gaussian  # for the prior leg's kernel
    log_prior_mass: float = 0.0  # a rough upper bound
    densest_prior: float = math.inf  # a climb that passes this log prior is in a funnel's neck
    modes: list[Mode] = field(default_factory=list)
    starts: int = 0
    # A state at each separate optimum, however light, by its log likelihood.
    optima: dict[float, np.ndarray] = field(default_factory=dict)
    widest: float = 2.0  # in prior scales, for a mode's flat directions
    concave: bool = False  # whether the log density was so along every chord between prior draws
    recaptured: bool = True  # false if fresh searches of a rugged surface never agreed
    ranked: int = 0  # blind points
    annealed: int = 0  # chains
    recaptures: int = 0
    cells: float = 0.0  # on a rugged surface, how many narrow peaks would fit in the prior
    jump_odds: np.ndarray | None = None  # there, how often to redraw each coordinate
    # With one, modes are listed once, with the blocks' first column in order.
    symmetry: Symmetry | None = None

    @property
    def places(self) -> np.ndarray:
        return np.array([mode.shape.mean for mode in self.modes])

    @property
    def log_mass(self) -> float:
        return _total(self.modes)

    @property
    def dense(self) -> bool:
        return self.basis.factor.ndim == 2

    @property
    def capacity(self) -> int:
        return capacity(len(self.scale), self.dense)

    @property
    def heaviest(self) -> Mode:
        return max(self.modes, key=lambda mode: mode.log_mass)

    @property
    def sure_log_mass(self) -> float:
        return _total([mode for mode in self.modes if not mode.curved])

    @property
    def is_forest(self) -> bool:
        """Whether a rugged surface has so many peaks of some weight that more must be unlisted."""
        return self.cells > 0 and self.pieces >= FOREST

    def significant(self) -> list[Mode]:
        floor = self.sure_log_mass - NEGLIGIBLE
        return [mode for mode in self.modes if mode.log_mass > floor]

    def listed(self) -> list[Mode]:
        """The modes for a reference. Of more than it can hold, tempering must carry the rest."""
        if self.is_forest:
            peaks = (mode for mode in self.significant() if not mode.curved)
            return sorted(peaks, key=lambda mode: -mode.log_mass)[: self.capacity - 2]
        if self.pieces < self.capacity:
            return self.significant()
        return [
            mode for mode in self.modes if mode.log_mass > self.log_mass + math.log(OUTSTANDING)
        ]

    @property
    def pieces(self) -> int:
        """How many pieces of mass are known. All points on ridges count as one."""
        curved = [mode.curved for mode in self.significant()]
        return curved.count(False) + any(curved)

    def in_order(self, states: np.ndarray) -> np.ndarray:
        """The copies that are listed."""
        if self.symmetry is None:
            return states
        return self.symmetry.relabelled(states, states[:, self.symmetry.blocks[:, 0]].argsort(1))

    def merge_copies(self, symmetry: Symmetry, column: int) -> None:
        """From now on, modes are listed with that column of the blocks in order."""
        self.symmetry = symmetry._replace(blocks=np.roll(symmetry.blocks, -column, 1))
        found, self.modes = self.modes, []
        for mode in sorted(found, key=lambda mode: -mode.height):
            mode = mode.relabelled(symmetry, mode.shape.mean[symmetry.blocks[:, column]].argsort())
            if not any(old.covers(mode.shape.mean, np.array(mode.height)) for old in self.modes):
                self.modes.append(mode)

    def add_optimum(self, log_likelihood: float, state: np.ndarray) -> None:
        if all(abs(log_likelihood - level) > SAME_LEVEL for level in self.optima):
            self.optima[log_likelihood] = state
