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

SIZES = {
    "ms a step": {"rungs": (102, 1024), "sweeps": (2000, 20_000)},
    "seconds a run": {"dimensions": (1000, 10_000), "observations": (100_000, 1_000_000)},
}
WHOLE_RUNS = {name: PROBLEMS[name] for name in ("eight schools", "sonar")} | {"radon": radon}


def seconds_per_step(model, ladder=None, sweeps=64):
    """For one leapfrog step of the whole batch, on a prior leg."""
    run = Run(jax.random.key(0), model, Options(path="prior", ladder=ladder))
    run.advance(), run.advance()
    leg = run.state.leader.legs["prior"]
    with single_threaded_blas():
        return timed(leg.extend, run.sampler, sweeps)[1] / sweeps / leg.num_steps


def whole_run(problem):
    """Its seconds, first call included. It must be right."""
    result, seconds = timed(jti.evidence, jax.random.key(0), problem.model, progress=False)
    assert abs(result.log_evidence - problem.truth) < 4 * result.std_error, result
    return seconds


def measure(kind, size):
    if kind == "rungs":
        return 1000 * seconds_per_step(regression(3, 500).model, ladder=int(size))
    if kind == "sweeps":
        return 1000 * seconds_per_step(regression(3, 50).model, sweeps=int(size))
    if kind == "dimensions":
        return whole_run(gaussian(int(size)))
    if kind == "observations":
        return whole_run(regression(3, int(size)))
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
    for unit, kinds in SIZES.items():
        print_header("growing", "size", unit, "peak MiB")
        for kind, sizes in kinds.items():
            for size in sizes:
                cost, memory = in_a_process(kind, size)
                print_row(kind, f"{size:,}", cost, f"{memory:,}")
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
