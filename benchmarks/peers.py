"""Each tool as a function of (model, budget) that returns `run(seed) -> (log Z, evaluations)`."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import ndtri

import jti
from jti.estimators.guarded import estimate
from jti.estimators.ratios import bennett
from jti.model.density import trace_model
from jti.model.distributions import is_distribution
from jti.runtime.blas import single_threaded_blas


def _unconstrained(model):
    density, data = trace_model(model, np.dtype(float))
    functions = density.sample, density.log_prior, density.log_likelihood
    return density.size, *(partial(function, data) for function in functions)


def _unit_cube(model):
    """The dimension, and the log likelihood as a function of uniform variables."""
    parts, structure = jax.tree.flatten(model.prior, is_leaf=is_distribution)
    sizes = [math.prod(part.shape()) for part in parts]

    def invert(part, uniforms):
        part = part.base_dist if isinstance(part, dist.ExpandedDistribution) else part
        if isinstance(part, dist.MultivariateNormal):
            return part.loc + part.scale_tril @ ndtri(uniforms)
        if isinstance(part, dist.Dirichlet):  # all concentrations here are 1
            return jnp.log(uniforms) / jnp.log(uniforms).sum()
        if isinstance(part, dist.Weibull):
            return part.scale * (-jnp.log1p(-uniforms)) ** (1 / part.concentration)
        return part.icdf(uniforms)

    def log_likelihood(uniforms):
        pieces = jnp.split(uniforms, np.cumsum(sizes)[:-1])
        values = [invert(part, piece.reshape(part.shape())) for part, piece in zip(parts, pieces)]
        return model.log_likelihood(structure.unflatten(values), *model.args)

    return sum(sizes), log_likelihood


def _in_parallel(function, *arguments):
    """Chains on threads, so that no chain waits for another's tree and every core is busy."""
    with single_threaded_blas(), ThreadPoolExecutor() as pool:
        return list(pool.map(lambda *row: jax.device_get(function(*row)), *arguments))


def _nuts_chain(log_density, size, warmup, draws, key, start, diagonal=False):
    import blackjax

    warm_key, key = jax.random.split(key)
    adaptation = blackjax.window_adaptation(
        blackjax.nuts, log_density, is_mass_matrix_diagonal=diagonal or size > 200
    )
    (state, parameters), warm = adaptation.run(warm_key, start, warmup)
    kernel = blackjax.nuts(log_density, **parameters).step

    def step(state, key):
        state, info = kernel(key, state)
        return state, (state.position, state.logdensity, info.num_integration_steps)

    _, (points, values, steps) = jax.lax.scan(step, state, jax.random.split(key, draws))
    return points, values, steps.sum() + warm.info.num_integration_steps.sum()


def nuts_bridge(model, budget, start=None):
    """Four chains, then bridge sampling from a normal fitted to the first half of each."""
    size, sample, log_prior, log_likelihood = _unconstrained(model)

    def log_density(point):
        return log_prior(point) + log_likelihood(point)

    chain = jax.jit(
        lambda key: _nuts_chain(
            log_density,
            size,
            *budget[:2],
            key,
            jax.random.uniform(jax.random.fold_in(key, 9), (size,), minval=-2, maxval=2)
            if start is None
            else start,
            diagonal="diagonal" in budget,
        )
    )
    evaluate = jax.jit(jax.vmap(log_density))

    def run(seed):
        keys = list(jax.random.split(jax.random.key(seed), 4))
        points, values, steps = map(np.array, zip(*_in_parallel(chain, keys)))
        fit, rest = (half.reshape(-1, size) for half in np.split(points, 2, axis=1))
        mean, factor = fit.mean(0), np.linalg.cholesky(np.atleast_2d(np.cov(fit.T)))
        constant = np.log(np.diag(factor)).sum() + size / 2 * math.log(2 * math.pi)
        noise = np.random.default_rng(seed).normal(size=rest.shape)
        white = (rest - mean) @ np.linalg.inv(factor).T
        lower = (
            np.nan_to_num(evaluate(mean + noise @ factor.T), nan=-np.inf) + (noise**2).sum(1) / 2
        )
        upper = np.split(values, 2, axis=1)[1].ravel() + (white**2).sum(1) / 2
        return bennett(lower, upper).value + constant, steps.sum() + len(rest)

    return run


def nuts_ladder(model, rungs):
    """Textbook integration: an adapted NUTS run at each of β = (i/n)⁵, one after another."""
    size, sample, log_prior, log_likelihood = _unconstrained(model)
    betas = np.linspace(0, 1, rungs) ** 5

    @jax.jit
    def rung(key, beta):
        def log_density(point):
            return log_prior(point) + beta * log_likelihood(point)

        points, _, steps = _nuts_chain(
            log_density, size, 300, 1000, key, sample(jax.random.fold_in(key, 9))
        )
        return jax.vmap(log_likelihood)(points), steps

    def run(seed):
        keys = jax.random.split(jax.random.key(seed), rungs)
        values, steps = map(np.array, zip(*(rung(key, beta) for key, beta in zip(keys, betas))))
        return estimate(betas, values[0, :, None], values[1:, :, None]).value, steps.sum()

    return run


def tempered_smc(model, count):
    """Adaptive tempering, with HMC's metric from the particles and its step from acceptance."""
    import blackjax
    from blackjax.smc import extend_params, resampling

    size, sample, log_prior, log_likelihood = _unconstrained(model)
    moves, leapfrogs = 3, 4 + int(size**0.25)

    def algorithm(particles, step_size):
        metric = particles.var(0)
        if count > 5 * size:
            metric = jnp.atleast_2d(jnp.cov(particles.T))
        hmc = partial(
            blackjax.hmc.build_kernel(), inverse_mass_matrix=metric, num_integration_steps=leapfrogs
        )
        return blackjax.adaptive_tempered_smc(
            log_prior,
            log_likelihood,
            hmc,
            blackjax.hmc.init,
            extend_params({"step_size": step_size}),
            resampling.systematic,
            0.5,
            num_mcmc_steps=moves,
        )

    def stage(carry):
        key, state, step_size, total, stages = carry
        key, step_key = jax.random.split(key)
        state, info = algorithm(state.particles, step_size).step(step_key, state)
        step_size *= jnp.exp(2 * (info.update_info.acceptance_rate.mean() - 0.75))
        return (
            key,
            state,
            jnp.minimum(step_size, 0.5),
            total + info.log_likelihood_increment,
            stages + 1,
        )

    @jax.jit
    def run(seed):
        key, start_key = jax.random.split(jax.random.key(seed))
        particles = jax.vmap(sample)(jax.random.split(start_key, count))
        start = key, algorithm(particles, 0.2).init(particles), 0.2, 0.0, 0
        *_, total, stages = jax.lax.while_loop(
            lambda carry: carry[1].tempering_param < 1, stage, start
        )
        return total, stages * count * (moves * leapfrogs + 3)

    return run


def run_nested(size, sample, log_prior, log_likelihood, live, seed, watch=lambda points: False):
    """log Z, and whether `watch` was ever true of the live points."""
    import blackjax

    algorithm = blackjax.nss(
        log_prior, log_likelihood, num_inner_steps=max(5, 2 * size), num_delete=live // 2
    )

    def unfinished(carry):
        return carry[1].integrator.logZ_live - carry[1].integrator.logZ > -3

    def step(carry):
        key, step_key = jax.random.split(carry[0])
        state = algorithm.step(step_key, carry[1])[0]
        return key, state, carry[2] | watch(state.particles.position)

    key, start_key = jax.random.split(jax.random.key(seed))
    state = algorithm.init(jax.vmap(sample)(jax.random.split(start_key, live)))
    _, state, seen = jax.lax.while_loop(unfinished, step, (key, state, False))
    return jnp.logaddexp(state.integrator.logZ, state.integrator.logZ_live), seen


def nested_slice(model, live):
    functions = _unconstrained(model)
    return jax.jit(lambda seed: (run_nested(*functions, live, seed)[0], jnp.nan))


def jaxns(model, _):
    from jaxns.core import NestedSampler
    from jaxns.model import Model
    from jaxns.priors import Prior
    from tensorflow_probability.substrates.jax import distributions

    size, log_likelihood = _unit_cube(model)

    def prior_model():
        return log_likelihood(
            Prior(distributions.Uniform(jnp.zeros(size), jnp.ones(size)), name="u").realise()
        )

    sampler = NestedSampler(model=Model(prior_model=prior_model))

    def run(seed):
        result = sampler.run(key=jax.random.PRNGKey(seed)).to_result()
        return result.log_Z_mean, result.total_num_likelihood_evaluations

    return run


def dynesty(model, budget):
    """The budget is the live points and the sampler. It advises slices for a complex shape."""
    from dynesty import NestedSampler

    size, log_likelihood = _unit_cube(model)
    compiled = jax.jit(log_likelihood)

    def run(seed):
        sampler = NestedSampler(
            lambda u: float(compiled(u)),
            lambda u: u,
            size,
            nlive=budget[0],
            sample=budget[1],
            rstate=np.random.default_rng(seed),
        )
        sampler.run_nested(print_progress=False)
        return sampler.results.logz[-1], sampler.ncall

    return run


def nautilus(model, live):
    from nautilus import Sampler

    size, log_likelihood = _unit_cube(model)
    compiled = jax.jit(jax.vmap(log_likelihood))

    def run(seed):
        sampler = Sampler(
            lambda u: u,
            lambda u: np.asarray(compiled(u)),
            size,
            n_live=live,
            vectorized=True,
            seed=seed,
        )
        sampler.run(discard_exploration=True)
        return sampler.log_z, sampler.n_like

    return run


def pocomc(model, effective):
    import pocomc as pc
    from scipy.stats import uniform

    size, log_likelihood = _unit_cube(model)
    compiled = jax.jit(jax.vmap(log_likelihood))

    def evaluate(points):
        """Padded, since its batches vary in size and each size would be compiled."""
        padded = np.resize(points, (1 << (len(points) - 1).bit_length(), size))
        return np.array(compiled(padded))[: len(points)]

    def run(seed):
        sampler = pc.Sampler(
            pc.Prior([uniform()] * size),
            evaluate,
            n_effective=effective,
            n_active=effective // 2,
            vectorize=True,
            random_state=seed,
        )
        sampler.run(progress=False)
        return sampler.evidence()[0], sampler.calls

    return run


def ours(model, tolerance, path="both"):
    def run(seed):
        result = jti.evidence(jax.random.key(seed), model, tolerance=tolerance, path=path)
        return result.log_evidence, result.evaluations

    return run


# Budgets run from cheap to dear. NUTS's are (warm-up steps, draws) for each chain. A dense
# metric is slow to learn for a hierarchy of a hundred parameters, so a diagonal one is tried too.
USUAL_NUTS = (1000, 2000)
PEERS = {
    "NUTS + bridge": (nuts_bridge, [(300, 600), (*USUAL_NUTS, "diagonal"), USUAL_NUTS]),
    "BlackJAX SMC": (tempered_smc, [500, 4000]),
    "BlackJAX nested": (nested_slice, [300, 2000, 50_000]),
    "JAXNS": (jaxns, [None]),
    "dynesty": (dynesty, [(500, "rslice"), (500, "auto")]),
    "nautilus": (nautilus, [1000]),
    "pocoMC": (pocomc, [512]),
    "NUTS ladder": (nuts_ladder, [16]),
}
OURS = {"jti": ours, "jti reference": partial(ours, path="reference")}
