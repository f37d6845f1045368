"""BlackJAX's kernels in a vmapped batch, on the density that a leg's top rung sees.

python -m benchmarks.kernels

The coordinates are jti's own, warp included, and the chains start from its draws. The measure is
effective draws for each 1,000 gradients that the batch pays for, at the worst of each coordinate,
its square and the log density. ChEES adapts itself, and adjusted MCLMC gets its best length.
"""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.applied import radon
from benchmarks.common import machine, print_header, print_row
from benchmarks.problems import MissingData, bananas, ring, sonar
from jti.engine.options import Options
from jti.engine.run import Run
from jti.runtime.particles import evaluate_raw
from jti.support.trees import take

CHAINS, DRAWS, TUNING_ROUNDS = 64, 64, 24
CASES = {
    "sonar": sonar,
    "radon, centred": radon,
    "bananas, 16 dimensions": lambda: bananas(8, 0.07),
    "ring, 10 dimensions": lambda: ring(10, 0.01),
}


def top_rung(model):
    """The log density in the leg's whitened coordinates, starts, and the leg's own tuning."""
    run = Run(jax.random.key(0), model, Options())
    while run.advance():
        pass
    leg, sampler = run.state.leader.leading, run.sampler
    context, basis = sampler.context(leg.path)._replace(reference=None), sampler.basis(leg.path)
    scale = take(leg.metric, -1).scale

    def log_density(white):
        state = basis.mean + basis.factor @ (scale * white)
        return evaluate_raw(sampler.plan, context, state).log_posterior

    starts = basis.whiten(sampler.rng.choice(leg.tally.draws.state, CHAINS)) / scale
    return log_density, starts, leg.step_size[-1], leg.num_steps


def sampler_of(move):
    """From `move(key, state, step, length)`, which also returns its acceptance and gradients."""

    @jax.jit
    def run(key, states, step, length, count):
        def once(index, carry):
            states, series, accepted, paid = carry
            keys = jax.random.split(jax.random.fold_in(key, index), CHAINS)
            states, acceptance, used = jax.vmap(move, (0, 0, None, None))(
                keys, states, step, length
            )
            seen = jnp.column_stack([states.position, states.position**2, states.logdensity])
            return (
                states,
                series.at[index].set(seen),
                accepted + acceptance.mean(),
                paid + used.max(),
            )

        series = jnp.zeros((DRAWS, CHAINS, 2 * states.position.shape[1] + 1))
        return jax.lax.fori_loop(0, count, once, (states, series, 0.0, 0))

    return run


def efficiency(run, states, step, length, target=None):
    keys = jax.random.split(jax.random.key(1), TUNING_ROUNDS + 1)
    for key in keys[1:] if target else []:
        states, _, accepted, _ = run(key, states, step, length, 1)
        step *= np.exp(float(accepted) - target)
    _, series, _, paid = run(keys[0], states, step, length, DRAWS)
    return 1000 * float(blackjax.ess(series, 1, 0).min() / (CHAINS * paid))


def compare(log_density, starts, step, steps):
    states, ones = jax.vmap(lambda x: blackjax.hmc.init(x, log_density))(starts), 0 * starts[0] + 1

    def jittered(key, step):
        return step * jax.random.uniform(jax.random.fold_in(key, 1), minval=0.7, maxval=1.25)

    def hmc(key, state, step, length):
        kernel = blackjax.hmc.build_kernel()
        state, info = kernel(key, state, log_density, jittered(key, step), ones, length)
        return state, info.acceptance_rate, length

    def nuts(key, state, step, _):
        state, info = blackjax.nuts.build_kernel()(key, state, log_density, step, ones, 8)
        return state, info.acceptance_rate, info.num_integration_steps

    def mclmc(key, state, step, length):
        kernel = blackjax.mcmc.adjusted_mclmc.build_kernel()
        state, info = kernel(key, state, log_density, jittered(key, step), (length,))
        return state, info.acceptance_rate, 2 * length

    adaptation = blackjax.chees_adaptation(log_density, CHAINS, max_leapfrog_steps=256)
    (_, learnt), _ = adaptation.run(jax.random.key(2), starts, step, optax.adam(0.1), 100)
    chees = blackjax.dhmc(log_density, **learnt)

    def jittered_length(key, state, *_):
        # One length for the whole batch, as ChEES intends.
        state, info = chees.step(key, state)
        return state, info.acceptance_rate, info.num_integration_steps

    dynamic = jax.vmap(lambda x: chees.init(x, 0))(starts)
    isokinetic, stride = sampler_of(mclmc), step * np.sqrt(len(ones))
    lengths = np.unique(np.ceil(steps * np.array([0.25, 0.5, 1])).astype(int))
    return (
        efficiency(sampler_of(hmc), states, step, steps),
        efficiency(sampler_of(jittered_length), dynamic, 0.0, 0),
        efficiency(sampler_of(nuts), states, step, 0, target=0.8),
        max(efficiency(isokinetic, states, stride, length, target=0.9) for length in lengths),
    )


def main():
    print(machine(), end="\n\n")
    print_header("problem", "jti's steps", "jti's HMC", "ChEES", "NUTS", "adjusted MCLMC")
    for name, build in CASES.items():
        try:
            *rung, steps = top_rung(build().model)
        except MissingData as reason:
            print_row(name, f"skipped: {reason}")
            continue
        print_row(name, steps, *compare(*rung, steps))


if __name__ == "__main__":
    main()
