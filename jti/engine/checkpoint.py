"""Saving a run between rounds, and taking it up again."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from jti.engine.migration import FORMAT_1_RECORDS, state_from_format_1
from jti.engine.run import Run
from jti.engine.state import Attempt, State
from jti.modes.atlas import Atlas, Mode
from jti.modes.search import MAX_COPIED_LABELS
from jti.references.bend import Bend
from jti.references.gaussian import Gaussian
from jti.references.labels import Labelling
from jti.references.layers import Layers
from jti.references.mixture import Mixture
from jti.references.relabelling import Simplex, Symmetry
from jti.references.seams import Seams
from jti.references.warp import Conditionals, Margins, Warp
from jti.results.result import RESULT_RECORDS
from jti.runtime.memory import in_groups, plan_batch
from jti.runtime.particles import Particles
from jti.support import storage
from jti.support.trees import Tree
from jti.tempering.chunk import Chains
from jti.tempering.jumps import Jumps
from jti.tempering.kernels import Metric
from jti.tempering.leg import Leg, Tally
from jti.tempering.path import Path
from jti.tempering.sampler import PRIOR_PATH, Sampler

_BATCH = "number or kind of devices"  # the key of the groups and their width

# The keys are part of the file format. The classes may be renamed or moved.
_RECORDS: dict[str, type] = {
    "run state": State,
    "attempt": Attempt,
    "mode list": Atlas,
    "mode": Mode,
    "leg": Leg,
    "tally": Tally,
    "chains": Chains,
    "particles": Particles,
    "metric": Metric,
    "jumps": Jumps,
    "path": Path,
    "mixture": Mixture,
    "gaussian": Gaussian,
    "warp": Warp,
    "seams": Seams,
    "bend": Bend,
    "labelling": Labelling,
    "symmetry": Symmetry,
    "simplex": Simplex,
    "layers": Layers,
    "margins": Margins,
    "conditionals": Conditionals,
    **RESULT_RECORDS,
}


def _digest(arrays: list[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def _for_a_file(state: State, sampler: Sampler) -> State:
    """With chains on the host and states as lists, since a file cannot hold a user's classes."""
    on_host = _with_chains(state, sampler.devices.gather)
    return _with_states(on_host, jax.tree.leaves)


def _from_a_file(state: State, sampler: Sampler) -> State:
    structure = jax.tree.structure(sampler.density.sample.outputs)
    return _with_chains(
        _with_states(state, partial(jax.tree.unflatten, structure)), sampler.devices.scatter
    )


def _with_attempts(state: State, change: Callable[[Attempt], Attempt]) -> State:
    replicate = state.replicate and change(state.replicate)
    return replace(state, leader=change(state.leader), replicate=replicate)


def _with_chains(state: State, move: Callable[[Tree], Tree]) -> State:
    def moved(attempt: Attempt) -> Attempt:
        legs = {name: replace(leg, chains=move(leg.chains)) for name, leg in attempt.legs.items()}
        return replace(attempt, legs=legs)

    return _with_attempts(state, moved)


def _with_states(state: State, convert: Callable[[Tree], Tree]) -> State:
    """Its legs' chains must be lists on the host."""

    def particles(batch: Particles | None) -> Tree:
        return batch and batch._replace(state=convert(batch.state))

    def chains(parts: Tree) -> Tree:
        return [part._replace(particles=particles(part.particles)) for part in parts]

    def converted(attempt: Attempt) -> Attempt:
        legs = {
            name: replace(
                leg,
                chains=chains(leg.chains),
                tally=replace(leg.tally, draws=particles(leg.tally.draws)),
            )
            for name, leg in attempt.legs.items()
        }
        draws, witnesses = particles(attempt.prior_draws), particles(attempt.witnesses)
        return replace(attempt, prior_draws=draws, witnesses=witnesses, legs=legs)

    return _with_attempts(state, converted)


class Checkpoint:
    """Ties a fresh run to a file, resuming from the file if it exists."""

    def __init__(self, path: str | os.PathLike[str], run: Run) -> None:
        self.path, self.run = path, run
        options, sampler = run.options, run.sampler
        self.identity = {
            "key": str(sampler.rng.bit_generator.state["state"]["state"]),
            "data or prior": _digest(run.data.leaves),
            "model": [list(leaf.shape) for leaf in jax.tree.leaves(sampler.density.sample.outputs)],
            "kernel": sampler.plan.kernel,
            "ladder": np.asarray(options.ladder).tolist(),
            "path": options.path,
            "search": options.search,
            "precision": options.precision,
        }
        if storage.writable(path).exists():
            self._resume()

    def write(self) -> None:
        run, sampler = self.run, self.run.sampler
        saved = {
            "identity": self.identity | {_BATCH: [sampler.devices.groups, sampler.plan.width]},
            "state": _for_a_file(run.state, sampler),
            "evaluations": sampler.budget.evaluations,
            "random_state": sampler.rng.bit_generator.state,
        }
        result = run.result()  # every host takes part in this
        if jax.process_index() == 0:
            storage.write(self.path, {"result": result, "run": saved}, _RECORDS)

    def _resume(self) -> None:
        saved = storage.read(self.path, "run", FORMAT_1_RECORDS | _RECORDS)
        if saved is None:
            raise ValueError(f"{self.path} holds a result, not a checkpoint. Choose another file.")
        if not isinstance(saved["state"], State):
            saved["state"] = state_from_format_1(saved["state"], saved["basis"])
            model = self.run.model
            if model.kernel or model.exchangeable > MAX_COPIED_LABELS:  # saved as path="prior"
                saved["identity"]["path"] = self.identity["path"]
        for name, value in self.identity.items():
            if saved["identity"][name] != value:
                raise self._mismatch(name)
        sampler = self._sampler_for(*saved["identity"][_BATCH])
        limit, sampler.budget.max_evaluations = sampler.budget.max_evaluations, math.inf
        state = _from_a_file(saved["state"], sampler)
        # Code cannot be compared across JAX versions, but its values can.
        slack = 1e-5 if self.run.options.precision == "float32" else 1e-11
        saved_draws = [(PRIOR_PATH, state.leader.prior_draws)]
        saved_draws += [(leg.path, leg.tally.draws) for leg in state.leader.legs.values()]
        for path, draws in saved_draws:
            if draws is not None and draws.length:
                draws = draws.take(slice(256))
                now = sampler.evaluate(draws.state, path).model_terms
                if not np.allclose(now, draws.model_terms, rtol=slack, atol=1e-5):
                    raise self._mismatch("model or data")
        self.run.state, sampler.budget.evaluations = state, saved["evaluations"]
        self.run.sampler, sampler.budget.max_evaluations = sampler, limit
        sampler.rng.bit_generator.state = saved["random_state"]

    def _sampler_for(self, groups: int, width: int) -> Sampler:
        """The saved chains keep their number, whatever this machine would have chosen."""
        old, data = self.run.sampler, self.run.data
        if (groups, width) == (old.devices.groups, old.plan.width):
            return old
        if groups % len(old.devices.devices):
            raise self._mismatch("number of devices")
        devices = in_groups(old.devices.devices, groups)
        plan = plan_batch(old.density, data, old.plan.kernel, devices, groups * width)
        return Sampler(plan, data, devices, old.rng, self.run.options.budget_for(groups * width))

    def _mismatch(self, name: str) -> ValueError:
        return ValueError(
            f"The checkpoint {self.path} was made with a different {name}. It is unchanged; "
            "delete it or choose another file to start afresh."
        )
