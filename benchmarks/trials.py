"""Running one tool on one problem in a fresh process, seed after seed."""

import itertools
import multiprocessing
import time

import jax


def _worker(pipe, build, tool, budget):
    import blackjax  # noqa: F401

    model = build().model
    jax.random.key(0).block_until_ready()  # starting JAX is part of importing it
    pipe.send("ready")
    start = time.perf_counter()
    run = tool(model, budget)
    for seed in itertools.count():
        value, evaluations = map(float, run(seed))
        pipe.send((value, evaluations, time.perf_counter() - start))
        start = time.perf_counter()


def measure(build, tool, budget, *, cap, allowance, seconds, most):
    """Rows of (log Z, evaluations, seconds), the first one cold; and why they stop, if early.

    There are 3, and up to `most` while the warm ones take under `seconds`. Each may take `cap`
    seconds, and the first an `allowance` more for compiling.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_worker, args=(theirs, build, tool, budget))
    process.start()
    theirs.close()
    rows = []
    try:
        ours.recv()
        while len(rows) < 3 or (len(rows) < most and sum(row[2] for row in rows[1:]) < seconds):
            if not ours.poll(cap + (0 if rows else allowance)):
                return rows, f"over {cap:.0f} s" if len(rows) < 3 else ""
            rows.append(ours.recv())
    except EOFError:
        return rows, "failed"
    finally:
        process.kill()
        process.join()
    return rows, ""
