"""Saving a run between rounds, and taking it up again."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jti.engine.run import Run
from jti.engine.state import State
from jti.modes.search import Atlas, Mode
from jti.references.gaussian import Gaussian
from jti.references.mixture import Mixture
from jti.results.result import RESULT_RECORDS
from jti.runtime.particles import Particles
from jti.support import storage
from jti.tempering.chunk import Chains
from jti.tempering.kernels import Metric
from jti.tempering.leg import Leg, Tally
from jti.tempering.path import Path

_RECORDS = (State, Atlas, Mode, Leg, Tally, Chains, Particles, Metric, Path, Mixture, Gaussian)


def _digest(arrays: list[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def _with_states(state: State, convert: Callable[[Any], Any]) -> State:
    """A copy with each chain state converted, since a file cannot hold a user's own classes."""

    def particles(batch: Any) -> Any:
        return batch and batch._replace(state=convert(batch.state))

    legs = {
        name: replace(
            leg,
            chains=[chain._replace(particles=particles(chain.particles)) for chain in leg.chains],
            tally=replace(leg.tally, draws=particles(leg.tally.draws)),
        )
        for name, leg in state.legs.items()
    }
    return replace(
        state,
        prior_draws=particles(state.prior_draws),
        witnesses=particles(state.witnesses),
        legs=legs,
    )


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
            "number or kind of devices": [sampler.devices.groups, sampler.plan.width],
        }
        if storage.writable(path).exists():
            self._resume()

    def write(self) -> None:
        run, sampler = self.run, self.run.sampler
        saved = {
            "identity": self.identity,
            "state": _with_states(run.state, jax.tree.leaves),
            "basis": sampler.basis,
            "evaluations": sampler.evaluations,
            "random_state": sampler.rng.bit_generator.state,
        }
        result = run.result()  # every host takes part in this
        if jax.process_index() == 0:
            storage.write(self.path, {"result": result, "run": saved}, RESULT_RECORDS + _RECORDS)

    def _resume(self) -> None:
        saved = storage.read(self.path, "run", _RECORDS)
        if saved is None:
            raise ValueError(f"{self.path} holds a result, not a checkpoint. Choose another file.")
        for name, value in self.identity.items():
            if saved["identity"][name] != value:
                raise self._mismatch(name)
        sampler = self.run.sampler
        state = _with_states(
            saved["state"],
            partial(jax.tree.unflatten, jax.tree.structure(sampler.density.sample.outputs)),
        )
        sampler.basis = saved["basis"]
        # Code cannot be compared across JAX versions, but its values can.
        slack = 1e-5 if self.run.options.precision == "float32" else 1e-11
        posterior = [leg.tally.draws for leg in state.legs.values() if leg.path.likelihood]
        for draws in filter(None, [state.prior_draws, *posterior]):
            draws = draws.take(slice(256))
            now = sampler.evaluate(draws.state).terms
            if not np.allclose(now[:, :2], draws.terms[:, :2], rtol=slack, atol=1e-5):
                raise self._mismatch("model or data")
        self.run.state, sampler.evaluations = state, saved["evaluations"]
        sampler.rng.bit_generator.state = saved["random_state"]

    def _mismatch(self, name: str) -> ValueError:
        return ValueError(
            f"The checkpoint {self.path} was made with a different {name}. It is unchanged; "
            "delete it or choose another file to start afresh."
        )
