"""Keeping the devices and the compiler busy with several runs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor

import jax

from jti.engine.run import Run
from jti.runtime import memory
from jti.support.cores import cores

_FEWEST_DRAFTED = 4
_DRAFT_WORK = 4e8  # numbers; unoptimised, so many take about as long as optimising does
_USUAL_RUN = 60_000  # evaluations of the gradient, on a nearly Gaussian posterior
_MOST_AHEAD = 8  # the programs of more runs would push each other out of the cache


def places_for(models: int) -> list[list[jax.Device]]:
    """Given enough models, each has an accelerator to itself and waits for no other."""
    devices = memory.default_devices()
    apart = memory.is_accelerator(devices[0]) and jax.process_count() == 1
    return [[device] for device in devices] if apart and models >= len(devices) else [devices]


def use_drafts(runs: Collection[Run]) -> None:
    """Among many tiny models, most are settled before optimising their programs would be repaid."""
    sharing = Counter(run.sampler.plan for run in runs)
    if len(sharing) < _FEWEST_DRAFTED:
        return
    for run in runs:
        affordable = int(_DRAFT_WORK / memory.work_per_draw(run.sampler.density))
        if sharing[run.sampler.plan] == 1 and affordable > _USUAL_RUN:
            run.sampler.drafts_left = min(affordable, 4 * _USUAL_RUN)


def in_turn(runs: Mapping[Hashable, Run], work: Callable[[Hashable], None]) -> None:
    """Works on each run, while the next ones compile. Runs on different devices overlap."""
    queues, ahead = defaultdict(list), min(cores(), _MOST_AHEAD)
    for name, run in runs.items():
        queues[run.sampler.devices.devices].append(name)

    def work_through(names: list[Hashable]) -> None:
        for place, name in enumerate(names):
            for later in names[place + ahead if place else 0 : place + ahead + 1]:
                runs[later].compile_ahead()
            work(name)

    if len(queues) <= 1:
        return work_through(list(runs))
    with ThreadPoolExecutor(len(queues)) as threads:
        try:
            list(threads.map(work_through, queues.values()))
        except KeyboardInterrupt:
            for run in runs.values():
                run.stop()
            raise
