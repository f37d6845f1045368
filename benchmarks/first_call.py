"""What a user waits for in a fresh process, beside NumPyro's NUTS with bridge sampling.

python -m benchmarks.first_call

Imports are left out, JAX's, NumPyro's and BlackJAX's too. A single model takes the median of three
processes, and the peer gets the quickest of NumPyro's three ways to run four chains.
"""

import json
import subprocess
import sys
import tempfile

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import potential_energy
from scipy import stats

import jti
from benchmarks.common import machine, print_header, print_row, timed
from jti.estimators.ratios import bennett

CHAIN_METHODS = ("parallel", "vectorized", "sequential")
SIZES = range(1, 13)


def regression(x, y):
    slopes = numpyro.sample("slopes", dist.Normal(0, 2).expand([x.shape[1]]))
    intercept = numpyro.sample("intercept", dist.Normal(0, 5))
    noise = numpyro.sample("noise", dist.HalfNormal(2))
    numpyro.sample("y", dist.Normal(intercept + x @ slopes, noise), obs=y)


def data(predictors):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, max(SIZES)))
    return x[:, :predictors], x[:, :3] @ [1, -0.5, 0.3] + rng.normal(size=100)


def nuts_and_bridge(method, args):
    chains = {"num_chains": 4, "chain_method": method, "progress_bar": False}
    mcmc = MCMC(NUTS(regression), num_warmup=1000, num_samples=2000, **chains)
    mcmc.run(jax.random.key(0), *args, extra_fields=("potential_energy",))
    draws = jax.device_get(mcmc.get_samples())
    points = np.column_stack([draws["intercept"], np.log(draws["noise"]), draws["slopes"]])
    normal = stats.multivariate_normal(points[::2].mean(0), np.cov(points[::2].T), seed=0)
    proposed, unravel = normal.rvs(4000), ravel_pytree(jax.tree.map(lambda x: x[0], draws))[1]
    energy = jax.jit(jax.vmap(lambda x: potential_energy(regression, args, {}, unravel(x))))
    lower = -np.asarray(energy(proposed)) - normal.logpdf(proposed)
    upper = -np.asarray(mcmc.get_extra_fields()["potential_energy"]) - normal.logpdf(points)
    return float(bennett(lower, upper[1::2]).value)


def with_jti(sizes):
    key, models = jax.random.key(0), {k: jti.from_numpyro(regression, *data(k)) for k in sizes}
    if len(sizes) == 1:
        return jti.evidence(key, models[3]).log_evidence
    return jti.compare(key, models).results[3].log_evidence


def measure(tool, job, cache=None):
    """The log evidence with three predictors, and the seconds for each model."""
    if tool == "parallel":
        jax.config.update("jax_num_cpu_devices", 4)
    if cache:
        jax.config.update("jax_compilation_cache_dir", cache)
    import blackjax  # noqa: F401

    jax.random.key(0).block_until_ready()  # starting JAX is part of importing it
    sizes = [3] if job == "one" else SIZES
    if tool == "jti":
        value, seconds = timed(with_jti, sizes)
    else:
        value, seconds = timed(lambda: {k: nuts_and_bridge(tool, data(k)) for k in sizes}[3])
    return value, seconds / len(sizes)


def in_processes(count, *arguments):
    command = [sys.executable, "-m", "benchmarks.first_call", *arguments]
    return np.median([json.loads(subprocess.check_output(command)) for _ in range(count)], 0)


def main():
    print(machine(), end="\n\n")
    method = min(CHAIN_METHODS, key=lambda method: in_processes(1, method, "one")[1])
    print_header("seconds for each model", "jti", f"NUTS ({method}) + bridge", "ratio", "log Z")
    for job, label, count in ("one", "one regression", 3), ("many", "12 of different sizes", 1):
        (ours, first), (theirs, second) = (in_processes(count, x, job) for x in ("jti", method))
        print_row(label, first, second, second / first, f"{ours:.2f}, {theirs:.2f}")
    with tempfile.TemporaryDirectory() as cache:
        in_processes(1, "jti", "one", cache)
        print_row("one, with a warm cache", in_processes(3, "jti", "one", cache)[1])


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:]))) if sys.argv[1:] else main()
