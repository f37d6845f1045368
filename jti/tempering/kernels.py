"""The built-in kernels: BlackJAX's HMC, NUTS and random walk, on one rung's density."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jti.model.kernel import StepInfo, Terms, Tuning, weigh
from jti.references.gaussian import times
from jti.runtime.particles import Context, Particles, Plan, cleaned, evaluate, key_from
from jti.support.trees import Array, Tree, choose

MAX_DOUBLINGS = 6
TARGET_ACCEPTANCE = {"hmc": 0.8, "nuts": 0.8, "random_walk": 0.35}


class Metric(NamedTuple):
    """A rung's shape along each vector of the shared basis.

    `drift + stretch * (z - centre)` is the velocity at which the rung's mass moves as β rises.
    Stein's identity turns that field into a control variate for the integrand.
    """

    scale: np.ndarray
    centre: np.ndarray
    drift: np.ndarray
    stretch: np.ndarray


class Kick(NamedTuple):
    """All the chance in one move of HMC. At a step size of zero, the momentum is a jump."""

    momentum: jax.Array
    uniform: jax.Array


def step(
    plan: Plan, context: Context, chance: Tree, particle: Particles, weights: Array, tuning: Tuning
) -> tuple[Particles, StepInfo]:
    """Moves one chain with the model's own kernel or a built-in one.

    `chance` is a `Kick` for HMC, and otherwise a seed.
    """
    dtype, key = plan.density.dtype, chance if plan.kernel == "hmc" else key_from(chance)
    if plan.density.step:
        state, terms, info = plan.density.step(
            context.data, key, particle.state, Terms(*weights), tuning
        )
        particle = cleaned(Particles._make([state, jnp.array(terms, dtype), None]))
    else:
        move = _hamiltonian if plan.uses_gradients else _random_walk
        particle, info = move(plan, context, key, particle, weights, tuning)
    return particle, StepInfo(*(jnp.asarray(value, dtype) for value in info))


def _accept_or_stay(uniform: jax.Array, log_ratio: jax.Array, start: Tree, end: Tree) -> Tree:
    """BlackJAX's Metropolis step, with its one random number given."""
    chance = jnp.exp(jnp.minimum(log_ratio, 0))
    return choose(uniform < chance, end, start), (uniform < chance, chance, None)


def _hamiltonian(
    plan: Plan, context: Context, key: Tree, particle: Particles, weights: Array, tuning: Tuning
) -> tuple[Particles, StepInfo]:
    # Importing BlackJAX starts the JAX backend, which `import jti` must not do.
    from blackjax.mcmc import hmc, integrators, nuts

    metric = tuning.metric

    def score(point: Particles) -> Array:
        return times(context.basis.T, weigh(weights, point.gradients))

    def log_density(point: Particles) -> Array:
        return weigh(weights, point.terms).astype(float)  # as NUTS's own weights are

    # BlackJAX never looks inside `logdensity_grad`. Carrying each term's gradient there saves
    # evaluating the model again for the integrand, and again after every swap.
    def leapfrog(state: Tree, size: Array) -> Array:
        jump, size = jnp.where(size == 0, state.momentum, 0), size * metric.scale
        momentum = state.momentum + size / 2 * state.logdensity_grad[0]
        point = evaluate(
            plan, context, state.position + jump + times(context.basis, size * momentum)
        )
        force = score(point)
        return integrators.IntegratorState(
            point.state,
            momentum + size / 2 * force,
            log_density(point),
            (force, point._replace(state=None)),
        )

    start = hmc.HMCState(
        particle.state, log_density(particle), (score(particle), particle._replace(state=None))
    )
    if plan.kernel == "nuts":
        end, info = nuts.build_kernel(lambda *_: leapfrog)(
            key, start, None, tuning.step_size, jnp.ones_like(particle.state), MAX_DOUBLINGS
        )
    else:
        end, info, _ = hmc.hmc_proposal(
            leapfrog,
            lambda momentum, **_: jnp.sum(momentum**2) / 2,
            tuning.step_size,
            tuning.num_steps,
            sample_proposal=_accept_or_stay,
        )(key.uniform, integrators.IntegratorState(start.position, key.momentum, *start[1:]))
    force, point = end.logdensity_grad
    velocity = metric.drift + metric.stretch * (
        times(context.whitener, end.position) - metric.centre
    )
    # A step into zero likelihood is an ordinary rejection, not a fault of the integrator.
    divergent = info.is_divergent & jnp.isfinite(info.energy)
    if plan.kernel == "nuts":  # its energy is the chosen state's, which hides such a step
        divergent &= info.acceptance_rate < 0.1
    control = jnp.sum(velocity * force + metric.stretch)
    report = StepInfo(info.acceptance_rate, info.num_integration_steps, divergent, control)
    return point._replace(state=end.position), report


def _random_walk(
    plan: Plan, context: Context, key: Tree, particle: Particles, weights: Array, tuning: Tuning
) -> tuple[Particles, StepInfo]:
    from blackjax.mcmc import random_walk

    def propose(key: Tree, point: Particles) -> Particles:
        noise = jax.random.normal(key, point.state.shape, point.state.dtype)
        move = times(context.basis, tuning.step_size * tuning.metric.scale * noise)
        return evaluate(plan, context, point.state + move)

    def log_density(point: Particles) -> Array:
        return weigh(weights, point.terms)

    def once(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        state, info = random_walk.build_rmh()(
            jax.random.fold_in(key, index), carry[0], log_density, propose
        )
        return state, carry[1] + info.acceptance_rate

    start = random_walk.init(particle, log_density), jnp.zeros_like(tuning.step_size)
    end, accepted = jax.lax.fori_loop(0, tuning.num_steps, once, start)
    return end.position, StepInfo(accepted / tuning.num_steps, tuning.num_steps)
