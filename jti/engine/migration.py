"""Reading the run in a checkpoint of format 1, which named its records after classes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jti.engine.state import INHERITED, Attempt, State
from jti.modes.atlas import Atlas, Mode
from jti.references.gaussian import Gaussian
from jti.references.mixture import Mixture
from jti.runtime.particles import Particles
from jti.tempering.chunk import Chains
from jti.tempering.kernels import Metric
from jti.tempering.leg import Leg, Tally
from jti.tempering.path import Path

FORMAT_1_RECORDS: dict[str, Callable[..., Any]] = {
    "State": dict,
    "Atlas": dict,
    "Mode": Mode,
    "Leg": Leg,
    "Tally": Tally,
    "Chains": Chains,
    "Particles": Particles,
    "Metric": Metric,
    "Path": Path,
    "Mixture": Mixture,
    "Gaussian": Gaussian,
}


def state_from_format_1(old: dict[str, Any], basis: Gaussian) -> State:
    """Keeps every draw. They had fewer checks and a weaker search, so a replicate must agree."""
    leader = Attempt(
        old["normalized"],
        prior_draws=old["prior_draws"],
        atlas=old["atlas"] and Atlas(basis=basis, **old["atlas"]),
        legs={
            name: replace(leg, path=replace(leg.path, basis=basis))
            for name, leg in old["legs"].items()
        },
        witnesses=old["witnesses"] and old["witnesses"].without_gradients(),
        repairs=old["repairs"],
        abandoned=old["abandoned"],
        failed_draws=sum(int(note.split()[0]) for note in old["notes"]),
    )
    return State(leader, doubt=INHERITED, history=old["history"], seconds=old["seconds"])
