"""The first look at a model: its programs, its prior draws and its first modes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jti.checks.model import check_failures, checked_prior_draws
from jti.engine.options import Options
from jti.estimators.guarded import compile_rules
from jti.model.definition import Model
from jti.model.density import Data, trace_model
from jti.model.improper import with_stand_ins
from jti.modes.atlas import Atlas
from jti.modes.laplace import MAX_DENSE
from jti.modes.search import begin_search
from jti.modes.surprise import blank_ranking
from jti.runtime.compiling import collector_paused, kept_in_persistent_cache
from jti.runtime.memory import default_devices, in_groups, plan_batch, usual_groups
from jti.runtime.particles import Particles
from jti.support.trees import concatenate
from jti.support.validation import generator_from
from jti.tempering.sampler import ALWAYS_DENSE, Sampler
from jti.tempering.sweeps import blank_chunk

PRIOR_DRAWS = 2048


class Survey(NamedTuple):
    draws: Particles
    atlas: Atlas | None  # None for a model's own kernel
    failed_draws: int


@collector_paused()
def new_sampler(
    key: jax.Array,
    model: Model,
    options: Options,
    *,
    annealing: bool = False,
    chains: int | None = None,
    on: Sequence[jax.Device] = (),
) -> tuple[Sampler, Data]:
    """A sampler on all the default devices, unless it is to run `on` others."""
    rng = generator_from(key)
    if not isinstance(model, Model):
        raise TypeError(f"model must be a jti.Model, not {type(model).__name__}.")
    density, data = trace_model(
        with_stand_ins(model, options.improper), options.dtype, annealing=annealing
    )
    if model.kernel and options.kernel:
        raise ValueError("A model with its own kernel takes no kernel=.")
    on = on or default_devices()
    devices = in_groups(on, usual_groups(on, density, options.affordable_chains))
    plan = plan_batch(
        density, data, "own" if model.kernel else options.kernel or "hmc", devices, chains
    )
    budget = options.budget_for(plan.width * devices.groups)
    return Sampler(plan, data, devices, rng, budget), data


@collector_paused()
def compile_ahead(sampler: Sampler, *, ranking: bool) -> None:
    programs = []
    # Between these sizes, the programs' shapes wait on the choice of a basis.
    if sampler.density.continuous and not ALWAYS_DENSE < sampler.density.size <= MAX_DENSE:
        programs.append(blank_chunk(sampler))
        if sampler.plan.uses_gradients and ranking:
            programs.append(blank_ranking(sampler))
    sampler.compile_ahead(*programs)
    with kept_in_persistent_cache():
        compile_rules()


def survey(
    sampler: Sampler, model: Model, count: int, effort: float, *, improper: bool = False
) -> Survey:
    """Checks the model on `count` prior draws, and makes the first climbs."""
    draws, raw = checked_prior_draws(sampler, model, count)
    atlas = None
    if sampler.density.continuous:
        atlas = begin_search(sampler, draws, effort, improper=improper)
    sound = draws.without_gradients()
    if atlas and atlas.modes:
        top = sampler.evaluate(atlas.heaviest.shape.mean[np.newaxis])
        sound = concatenate([sound, top.without_gradients()])
    return Survey(draws, atlas, check_failures(sampler, model, raw, sound))
