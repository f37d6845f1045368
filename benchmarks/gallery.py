"""Kinds of model from the NumPyro and PyMC galleries, on generated data, beside NUTS + bridge.

python -m benchmarks.gallery [name ...]

Only item response has a known evidence. Where a mode has separate copies, NUTS is started in one,
and the log of their number is added to its value.
"""

import math
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import factor, plate, sample
from scipy import special, stats

import jti
from benchmarks.common import machine, print_header, print_row, timed
from benchmarks.peers import USUAL_NUTS, nuts_bridge
from benchmarks.problems import Problem
from jti.engine.options import Options
from jti.engine.run import Run

DATA_SEED = 2027


def batting(rng):
    hits = rng.binomial(45, rng.beta(27, 73, 18))

    def model():
        mean, size = sample("mean", dist.Uniform(0, 1)), sample("size", dist.Pareto(1, 1.5))
        with plate("players", 18):
            ability = sample("ability", dist.Beta(mean * size, (1 - mean) * size))
            sample("hits", dist.Binomial(45, ability), obs=hits)

    return model, 1


def ordinal_regression(rng):
    x = rng.normal(size=80)
    grades = np.digitize(1.2 * x + rng.logistic(size=80), [-1, 0.5, 2])

    def model():
        base = dist.Normal(0, 1).expand([3])
        cuts = sample(
            "cuts", dist.TransformedDistribution(base, dist.transforms.OrderedTransform())
        )
        slope = sample("slope", dist.Normal(0, 5))
        sample("grades", dist.OrderedLogistic(slope * x, cuts), obs=grades)

    return model, 1


def hidden_markov(rng):
    y = rng.normal(2.5 * (np.cumsum(rng.random(80) < 0.12) % 2), 0.8)

    def model():
        moves = sample("moves", dist.Dirichlet(np.ones((2, 2))))
        means, noise = (
            sample("means", dist.Normal(1, 3).expand([2])),
            sample("noise", dist.HalfNormal(2)),
        )

        def forward(beliefs, value):
            ahead = jax.nn.logsumexp(beliefs[:, None] + jnp.log(moves), 0)
            return ahead + dist.Normal(means, noise).log_prob(value), None

        factor("y", jax.nn.logsumexp(jax.lax.scan(forward, jnp.log(jnp.ones(2) / 2), y)[0]))

    return model, 2


def factor_model(rng):
    y = rng.normal(size=(40, 1)) * rng.uniform(0.7, 1.5, 5) + rng.normal(0, 0.6, (40, 5))

    def model():
        loadings = sample("loadings", dist.Normal(0, 1).expand([5]))
        scores = sample("scores", dist.Normal(0, 1).expand([40, 1]))
        sample("y", dist.Normal(scores * loadings, sample("noise", dist.HalfNormal(1))), obs=y)

    return model, 2


def neural_network(rng):
    x = np.linspace(-2, 2, 30)[:, None]
    y = np.sin(1.5 * x[:, 0]) + rng.normal(0, 0.2, 30)

    def model():
        weights, biases, out = (sample(name, dist.Normal().expand([3])) for name in "wbo")
        noise = sample("precision", dist.Gamma(3.0, 1.0)) ** -0.5
        sample("y", dist.Normal(jnp.tanh(x * weights + biases) @ out, noise), obs=y)

    return model, 1  # its copies merge, and NUTS crosses between them


def _answers(rng):
    return rng.random((30, 6)) < special.expit(rng.normal(size=(30, 1)) - rng.normal(size=6))


def _item_response_evidence(answers, draws=50_000):
    """And its error. Abilities go by quadrature, and the other seven by importance sampling."""
    nodes, masses = special.roots_hermitenorm(61)
    scores, people = np.unique(answers.sum(1), return_counts=True)

    def log_joint(log_spread, difficulty):
        ability = np.exp(log_spread)[:, None] * nodes
        all_wrong = -np.logaddexp(0, ability[..., None] - difficulty[:, None]).sum(2)
        by_score = special.logsumexp(all_wrong + np.multiply.outer(scores, ability), 2, masses)
        value = people @ (by_score - np.log(masses.sum())) - difficulty @ answers.sum(0)
        value += stats.halfcauchy.logpdf(np.exp(log_spread), 0, 2) + log_spread
        return value + stats.norm.logpdf(difficulty, 0, 2).sum(1)

    mean, shape = np.zeros(7), np.eye(7)
    for seed, count in enumerate([10_000] * 3 + [draws]):
        proposal = stats.multivariate_t(mean, shape, df=4, seed=seed)
        points = proposal.rvs(count)
        logs = log_joint(points[:, 0], points[:, 1:]) - proposal.logpdf(points)
        weights = special.softmax(logs)
        mean, shape = weights @ points, np.cov(points.T, aweights=np.sqrt(weights))
    return special.logsumexp(logs) - np.log(draws), np.sqrt(weights @ weights - 1 / draws)


def item_response(rng):
    answers = _answers(rng)

    def model():
        ability = sample(
            "ability", dist.Normal(0, sample("spread", dist.HalfCauchy(2))).expand([30, 1])
        )
        difficulty = sample("difficulty", dist.Normal(0, 2).expand([6]))
        sample("answers", dist.Bernoulli(logits=ability - difficulty), obs=answers.astype(int))

    return model, 1


def zero_inflated_counts(rng):
    x = rng.normal(size=150)
    counts = rng.poisson(np.exp(0.8 + 0.5 * x)) * (rng.random(150) > 0.3)

    def model():
        level, slope = sample("coefficients", dist.Normal(0, 2).expand([2]))
        gate = sample("gate", dist.Beta(1, 1))
        sample("counts", dist.ZeroInflatedPoisson(gate, jnp.exp(level + slope * x)), obs=counts)

    return model, 1


def gaussian_process(rng):
    import tinygp

    times = np.sort(rng.uniform(0, 10, 50))
    y = np.sin(times) + 0.3 * np.sin(4 * times) + rng.normal(0, 0.15, 50)

    def model():
        scales = sample("scales", dist.LogNormal(0, 1).expand([2]))
        kernel = tinygp.kernels.quasisep.Matern32(scale=scales[0], sigma=scales[1])
        mean, noise = sample("mean", dist.Normal(0, 2)), sample("noise", dist.HalfNormal(0.5))
        process = tinygp.GaussianProcess(kernel, times, diag=noise**2, mean=mean)
        sample("y", process.numpyro_dist(), obs=y)

    return model, 1


def growth_equation(rng):
    import diffrax

    times = np.linspace(0.5, 8, 16)
    y = rng.lognormal(np.log(5 / (1 + 24 * np.exp(-0.9 * times))), 0.1)

    def model():
        rate, capacity, start = sample("rates", dist.LogNormal(np.array([0.0, 1.0, -1.0]), 0.7))
        term = diffrax.ODETerm(lambda t, size, _: rate * size * (1 - size / capacity))
        steps, saved = diffrax.PIDController(rtol=1e-6, atol=1e-6), diffrax.SaveAt(ts=times)
        solution = diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0.0, 8.0, 0.1, start, saveat=saved, stepsize_controller=steps
        )
        noise = sample("noise", dist.HalfNormal(0.3))
        sample("y", dist.LogNormal(jnp.log(solution.ys), noise), obs=y)

    return model, 1


def correlated_measurements(rng):
    y = rng.normal(size=(30, 4)) @ rng.normal(size=(4, 4))

    def model():
        spreads = sample("spreads", dist.HalfCauchy(1).expand([4]))
        root = spreads[:, None] * sample("correlations", dist.LKJCholesky(4, 1.0))
        sample("y", dist.MultivariateNormal(jnp.zeros(4), scale_tril=root), obs=y)

    return model, 1


MODELS = (
    batting,
    ordinal_regression,
    hidden_markov,
    factor_model,
    neural_network,
    item_response,
    zero_inflated_counts,
    gaussian_process,
    growth_equation,
    correlated_measurements,
)


def problem(build):
    """For a model with one copy of its mode."""
    truth = math.nan, math.nan
    if build is item_response:
        truth = _item_response_evidence(_answers(np.random.default_rng(DATA_SEED)))
    return Problem(jti.from_numpyro(build(np.random.default_rng(DATA_SEED))[0]), *truth)


def main():
    print(machine(), end="\n\n")
    print_header("model", "jti", "seconds", "NUTS + bridge, two runs", "seconds")
    for build in MODELS:
        if sys.argv[1:] and build.__name__ not in sys.argv:
            continue
        function, copies = build(np.random.default_rng(DATA_SEED))
        model = jti.from_numpyro(function)
        result, seconds = timed(
            jti.evidence, jax.random.key(0), model, throw=False, max_seconds=120
        )
        verdict = "" if result.reliable else f" ({result.problems[0].name})"
        start = None
        if copies > 1:
            run = Run(jax.random.key(0), model, Options())
            run.advance()
            start = run.state.leader.atlas.heaviest.shape.mean
        peer = nuts_bridge(model, USUAL_NUTS, start)
        (first, _), peer_seconds = timed(peer, 0)
        values = [f"{value + math.log(copies):.3f}" for value in (first, peer(1)[0])]
        ours = f"{result.log_evidence:.3f} ± {result.std_error:.3f}{verdict}"
        print_row(build.__name__.replace("_", " "), ours, seconds, ", ".join(values), peer_seconds)


if __name__ == "__main__":
    main()
