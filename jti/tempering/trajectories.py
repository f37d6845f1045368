"""How long a move of HMC should be, by measuring how far chains get.

A move's usual length suits a rung's narrowest shape. Along a thin sheet that curves, such moves
make a random walk, and one of ten times the length goes as far as a hundred of them.
"""

from __future__ import annotations

import numpy as np

from jti.references.gaussian import robust_scale
from jti.tempering.walk import Walker

# Squared distance grows with the square of a free flight's length, and in proportion to a random
# walk's. A longer move is taken only if it is well on the way to the former.
_POWER = 1.3
_GIVE_UP = 0.75  # of the best worth so far, which allows for noise


def best_effort(walker: Walker, most: int) -> int:
    """The factor on the usual number of steps that takes the slowest directions furthest."""
    basis, worth = walker.sampler.basis(walker.path), dict[int, float]()

    def positions() -> np.ndarray:
        return basis.whiten(walker.population.on_host(gradients=False).state)

    before = positions()
    spread = robust_scale(before)[1] + 1e-300
    for effort in (2**doublings for doublings in range(most.bit_length())):
        walker.effort = effort
        walker.move()
        after = positions()
        jumps = np.minimum(np.abs(after - before) / spread, 3) ** 2
        worth[effort] = 1 / np.mean(1 / (jumps.mean(0) + 1e-30)) / effort**_POWER
        if worth[effort] < _GIVE_UP * max(worth.values()):
            break
        before = after
    return max(worth, key=worth.__getitem__)
