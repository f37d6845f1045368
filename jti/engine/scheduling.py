"""Keeping the devices and the compiler busy with several runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor

import jax

from jti.engine.run import Run
from jti.runtime import memory

_MOST_AHEAD = 8  # the programs of more runs would push each other out of the cache


def places_for(models: int) -> list[list[jax.Device]]:
    """Given enough models, each has an accelerator to itself and waits for no other."""
    devices = memory.default_devices()
    apart = memory.is_accelerator(devices[0]) and jax.process_count() == 1
    return [[device] for device in devices] if apart and models >= len(devices) else [devices]


def in_turn(runs: Mapping[Hashable, Run], work: Callable[[Hashable], None]) -> None:
    """Works on each run, while the next ones compile. Runs on different devices overlap."""
    queues, ahead = defaultdict(list), min(memory.cores(), _MOST_AHEAD)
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
