"""Laying a leg's ladders, from a walk or from an earlier leg."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from jti.runtime.population import Population
from jti.support.budgets import USUAL_CHAINS
from jti.support.trees import take
from jti.tempering import tuning
from jti.tempering.jumps import Jumps
from jti.tempering.kernels import Metric
from jti.tempering.ladder import MAX_RUNGS, spread_evenly
from jti.tempering.leg import Leg, empty_tally, restarted
from jti.tempering.path import Path
from jti.tempering.sampler import Sampler
from jti.tempering.sweeps import as_chains
from jti.tempering.trials import best_effort, best_jumps
from jti.tempering.walk import Rungs, Walker, walk

TARGET_REJECTION = 0.5
POOLED_DRAWS = 512
# In one sweep of all its rungs. A longer ladder needs more sweeps, and cannot afford such moves.
MOST_STEPS_PER_LADDER = 1024


def _width_for(sampler: Sampler, rungs: int) -> int:
    return max(sampler.plan.width, 2 ** math.ceil(math.log2(rungs)))


def _filling_count(sampler: Sampler, rungs: int) -> int:
    """About `rungs` rungs above zero, in a number that leaves few slots idle."""
    width = _width_for(sampler, math.ceil(min(rungs / 1.3, MAX_RUNGS)))
    return width // max(round(width / rungs), 1)


def _lay(
    sampler: Sampler,
    path: Path,
    source: Rungs,
    betas: np.ndarray,
    base: np.ndarray,
    retunings: int = 0,
    caution: int = 0,
    reach: int = 1,
) -> Leg:
    """A leg at `betas`, with tuning interpolated from `source` and states from its nearest rung."""
    place = np.interp(np.log(betas), np.log(source.betas), np.arange(len(source.betas)))
    low, high, share = np.floor(place).astype(int), np.ceil(place).astype(int), place[:, None] % 1

    def between(values: np.ndarray) -> np.ndarray:
        return values[low] * (1 - share) + values[high] * share

    metric = source.metric
    if metric is not None:
        metric = Metric(np.exp(between(np.log(metric.scale))), *map(between, metric[1:]))
    step_size = between(source.step_size[:, None])[:, 0]

    width, groups = _width_for(sampler, len(betas)), sampler.devices.groups
    each = width // len(betas)
    sizes = np.array([draws.length for draws in source.draws])
    nearest = np.rint(place).astype(int)
    # Rungs that share a source take turns through its draws.
    turn = (np.arange(len(betas)) - np.searchsorted(nearest, nearest)) * each * groups
    rung, ladder = np.minimum(np.arange(width) // each, len(betas) - 1), np.arange(width) % each
    pool, first = Population.joined(source.draws), (np.cumsum(sizes) - sizes)[nearest]
    turns = turn[rung] + np.arange(groups)[:, None] * each + ladder
    chains = as_chains(sampler, pool.in_groups(first[rung] + turns % sizes[nearest][rung]), width)
    tally = empty_tally(sampler, len(betas), each * groups)
    leg = Leg(
        path, betas, step_size, metric, 1, chains, base, tally, retunings, caution, reach=reach
    )
    leg.num_steps = tuning.choose_num_steps(
        sampler, float(np.median(step_size)), leg.effort, patient=bool(path.reference)
    )
    for _ in range(1 + 2 * retunings):
        leg.settle(sampler, 2 if len(betas) == 1 else 6)
    return leg


def start_leg(
    sampler: Sampler,
    path: Path,
    exact: Population,
    ladder: int | np.ndarray | None = None,
    top: np.ndarray | None = None,
) -> tuple[Leg, Population]:
    """Walks a path from `exact` draws and lays a ladder: adapted, of a count, or as given.

    Also returns the draws that its top rung starts from. They are the walk's, unless the states
    of better ones are given as `top`.
    """
    source = walk(sampler, path, exact)
    if top is not None:
        states = np.resize(sampler.rng.permutation(top), (sampler.population, top.shape[1]))
        source.draws[-1] = Population.from_host(sampler.devices, sampler.evaluate(states, path))
    if isinstance(ladder, np.ndarray):
        betas = ladder
    else:
        found = len(source.betas)
        count = ladder or 1 + _filling_count(sampler, found)
        betas = spread_evenly(np.append(0, source.betas), np.ones(found), count)
    return _lay(sampler, path, source, betas[1:], np.zeros(0)), source.draws[-1]


def _top_walker(sampler: Sampler, leg: Leg) -> Walker:
    """For trying moves at the top rung, whose draws are the ones that must mix."""
    states = sampler.rng.choice(leg.tally.draws.state, min(USUAL_CHAINS, sampler.population))
    chains = Population.from_host(sampler.devices, sampler.evaluate(states, leg.path))
    walker = Walker(sampler, leg.path, chains)
    walker.beta, walker.metric = 1.0, take(leg.metric, -1)
    walker.step_size, walker.effort = float(leg.step_size[-1]), leg.effort
    return walker


def _best_reach(sampler: Sampler, leg: Leg) -> int:
    most = MOST_STEPS_PER_LADDER // (len(leg.betas) * leg.num_steps // leg.effort)
    if sampler.plan.kernel != "hmc" or most < 2:
        return 1
    return best_effort(_top_walker(sampler, leg), most)


def useful_jumps(sampler: Sampler, leg: Leg) -> Jumps | None:
    """Between the leg's draws, if they would take its chains further than HMC does."""
    if sampler.plan.kernel != "hmc":
        return None
    pool = sampler.rng.choice(leg.tally.draws.state, POOLED_DRAWS)
    return best_jumps(_top_walker(sampler, leg), pool, leg.num_steps)


def lengthened(sampler: Sampler, leg: Leg) -> Leg:
    """The leg afresh with longer moves, if they take its chains further for their cost."""
    if (reach := _best_reach(sampler, leg)) <= leg.effort:
        return leg
    fresh = replace(
        restarted(sampler, leg), reach=reach, num_steps=leg.num_steps // leg.effort * reach
    )
    for _ in range(2):
        fresh.settle(sampler, len(leg.betas) + len(leg.betas) % 2)
    fresh.extend(sampler, leg.sweeps)
    return fresh


def retune(
    sampler: Sampler, leg: Leg, ladder: int | np.ndarray | None, *, cautious: bool, fewest: int = 1
) -> Leg:
    """The leg afresh, with rejection evened out and, from the second time, longer moves."""
    if isinstance(ladder, np.ndarray):
        betas = ladder
    else:
        # Rejection saturates at 1, so its odds are the better measure of a wide interval.
        distances = np.minimum(leg.rejection / np.sqrt(1 - leg.rejection), 4)
        unit = TARGET_REJECTION / math.sqrt(1 - TARGET_REJECTION)
        count = ladder or 1 + _filling_count(
            sampler, max(math.ceil(distances.sum() / unit), fewest)
        )
        betas = spread_evenly(np.append(0, leg.betas), distances, count)
    fresh = _lay(
        sampler,
        leg.path,
        leg.rungs(sampler),
        betas[1:],
        leg.base,
        leg.retunings + 1,
        leg.caution + cautious,
        leg.reach if leg.jumps else _best_reach(sampler, leg),
    )
    return replace(fresh, unseen_variance=leg.unseen_variance, jumps=leg.jumps)
