"""Time and peak memory as rungs, dimensions, observations, steps and cores grow.

python -m benchmarks.scaling [--cores]

Each row is a process of its own. It needs Linux, for the affinity and the peak memory.
"""

import json
import os
import resource
import subprocess
import sys

import jax

import jti
from benchmarks.applied import radon
from benchmarks.common import machine, print_header, print_row, timed
from benchmarks.problems import PROBLEMS, MissingData, gaussian, regression
from jti.engine.options import Options
from jti.engine.run import Run
from jti.runtime.blas import single_threaded_blas
from jti.tempering.sampler import PRIOR_PATH
from jti.tempering.tuning import choose_num_steps
from jti.tempering.walk import Walker, move_population

SIZES = {
    "rungs": (102, 1024),
    "dimensions": (1000, 10_000),
    "observations": (100_000, 1_000_000),
    "sweeps": (2000, 20_000),
}
WHOLE_RUNS = {name: PROBLEMS[name] for name in ("eight schools", "sonar")} | {"radon": radon}


def seconds_per_step(model, ladder=None, sweeps=64):
    """For one leapfrog step of the whole batch, on a prior leg."""
    run = Run(jax.random.key(0), model, Options(path="prior", ladder=ladder))
    run.advance(), run.advance()
    leg = run.state.leader.legs["prior"]
    with single_threaded_blas():
        return timed(leg.extend, run.sampler, sweeps)[1] / sweeps / leg.num_steps


def seconds_per_untuned_step(model):
    """The same without the warm-up, which takes minutes at these sizes."""
    sampler = Run(jax.random.key(0), model, Options()).sampler
    walker = Walker(sampler, PRIOR_PATH, sampler.draw_base(PRIOR_PATH, sampler.population))
    walker.go_to(0.0)
    arguments = sampler, PRIOR_PATH, 1e-9, walker.population, walker.step_size, walker.metric
    seconds = min(timed(move_population, *arguments)[1] for _ in range(3))
    return seconds / choose_num_steps(sampler, walker.step_size)


def measure(kind, size):
    if kind == "rungs":
        return seconds_per_step(regression(3, 500).model, ladder=int(size))
    if kind == "sweeps":
        return seconds_per_step(regression(3, 50).model, sweeps=int(size))
    if kind == "dimensions":
        return seconds_per_untuned_step(gaussian(int(size)).model)
    if kind == "observations":
        return seconds_per_untuned_step(regression(3, int(size)).model)
    model = WHOLE_RUNS[size]().model
    times = [timed(jti.evidence, jax.random.key(seed), model)[1] for seed in range(4)]
    return times[0], sum(times[1:]) / 3


def in_a_process(kind, size, cores=None):
    command = [sys.executable, "-m", "benchmarks.scaling", kind, str(size)]
    if cores:
        allowed = sorted(os.sched_getaffinity(0))[:cores]
        command = ["taskset", "-c", ",".join(map(str, allowed)), *command]
    return json.loads(subprocess.check_output(command))


def main():
    print(machine(), end="\n\n")
    print_header("growing", "size", "ms a step", "peak MiB")
    for kind, sizes in SIZES.items():
        for size in sizes:
            seconds, memory = in_a_process(kind, size)
            print_row(kind, f"{size:,}", 1000 * seconds, f"{memory:,}")
    print()
    cores()


def cores():
    print_header("problem", "first call: 1 core", "2", "ratio", "later calls: 1 core", "2", "ratio")
    for name, build in WHOLE_RUNS.items():
        try:
            build()
        except MissingData as reason:
            print_row(name, f"skipped: {reason}")
            continue
        one, two = (in_a_process("cores", name, count)[0] for count in (1, 2))
        print_row(name, *(cell for a, b in zip(one, two) for cell in (a, b, a / b)))


if __name__ == "__main__":
    if len(sys.argv) == 3:
        seconds = measure(*sys.argv[1:])
        print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024]))
    else:
        cores() if sys.argv[1:] == ["--cores"] else main()
