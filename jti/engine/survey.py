"""The first look at a model: its programs, its prior draws and its first modes."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np

from jti.checks.model import check_failures, checked_prior_draws
from jti.engine.options import Options
from jti.model.definition import Model
from jti.model.density import Data, trace_model
from jti.model.improper import with_stand_ins
from jti.modes.atlas import Atlas
from jti.modes.climb import blank_climb
from jti.modes.search import begin_search
from jti.modes.surprise import blank_ranking
from jti.runtime.budget import Budget
from jti.runtime.devices import Devices
from jti.runtime.memory import plan_batch
from jti.runtime.particles import Particles
from jti.support.trees import concatenate
from jti.support.validation import generator_from
from jti.tempering.sampler import ALWAYS_DENSE, Sampler

PRIOR_DRAWS = 2048


class Survey(NamedTuple):
    draws: Particles
    atlas: Atlas | None  # None for a model's own kernel
    failed_draws: int


def new_sampler(
    key: Any, model: Model, options: Options, *, annealing: bool = False, chains: int | None = None
) -> tuple[Sampler, Data]:
    rng = generator_from(key)
    if not isinstance(model, Model):
        raise TypeError(f"model must be a jti.Model, not {type(model).__name__}.")
    density, data = trace_model(
        with_stand_ins(model, options.improper), options.dtype, annealing=annealing
    )
    if model.kernel and options.kernel:
        raise ValueError("A model with its own kernel takes no kernel=.")
    default = jax.default_device.value
    devices = Devices([default] if isinstance(default, jax.Device) else jax.devices(default))
    plan = plan_batch(
        density, data, "own" if model.kernel else options.kernel or "hmc", devices, chains
    )
    return Sampler(plan, data, devices, rng, Budget(options.max_evaluations)), data


def compile_ahead(sampler: Sampler, *, ranking: bool) -> None:
    programs = []
    if sampler.density.continuous and sampler.density.size <= ALWAYS_DENSE:
        programs = [sampler.blank_chunk()]
        if sampler.plan.uses_gradients:
            programs = [blank_climb(sampler), *programs, *[blank_ranking(sampler)] * ranking]
    sampler.compile_ahead(*programs)


def survey(
    sampler: Sampler, model: Model, count: int, effort: float, *, improper: bool = False
) -> Survey:
    """Checks the model on `count` prior draws, and makes the first climbs."""
    draws, raw = checked_prior_draws(sampler, model, count)
    atlas = None
    if sampler.density.continuous:
        atlas = begin_search(sampler, draws, effort, improper=improper)
    sound = draws
    if atlas and atlas.modes:
        sound = concatenate([draws, sampler.evaluate(atlas.heaviest.shape.mean[np.newaxis])])
    return Survey(draws, atlas, check_failures(sampler, model, raw, sound))
