"""Each guard is tripped, by a faulty model or by damage to a sound run, and must be named."""

import copy
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jti
from benchmarks.problems import bumps, gaussian, normal
from jti.engine.options import Options
from jti.engine.run import Run
from jti.modes.atlas import Mode
from jti.references.gaussian import Gaussian

PLAIN = jti.Model(
    {"level": dist.Normal(0, 3), "slopes": dist.Normal(0, 3).expand([2])},
    lambda params: normal(1, params["level"], 1) + normal(0, params["slopes"], 1).sum(),
)
TWO_MODES = bumps(2, 1, [0.7, 0.3], [1.0, -1.0], [0.1, 0.15])
_finished = {}


def finished(model, **options):
    """A copy of a reliable run, which a test may damage."""
    name = id(model), *options.items()
    if name not in _finished:
        run = _finished[name] = Run(jax.random.key(0), model, Options(**options))
        while run.advance():
            pass
        assert run.result().reliable
    run = copy.copy(_finished[name])
    run.state, run.options = copy.deepcopy(run.state), replace(run.options)
    for attempt in filter(None, (run.state.leader, run.state.replicate)):
        attempt.legs = {name: replace(leg) for name, leg in attempt.legs.items()}  # no verdicts
    return run


def problems(run):
    return {problem.name: problem.detail for problem in run.result().problems}


def shift(leg, nats):
    leg.base, leg.tally.integrand = leg.base + nats, leg.tally.integrand + nats


def by_sweep_and_ladder(leg):
    return leg.tally.draws.state.reshape(-1, leg.ladders, leg.tally.draws.state.shape[1])


def test_a_plain_posterior_needs_no_replicate_and_a_second_optimum_does():
    assert finished(PLAIN).state.replicate is None
    run = finished(TWO_MODES.model)
    assert "second optimum, the run was repeated" in run.result().notes[0]
    run.state.replicate = None
    assert "second optimum" in problems(run)["unfinished"]


def test_chains_that_disagree_on_one_parameter_name_it():
    run = finished(PLAIN)
    draws = by_sweep_and_ladder(run.state.leader.leading)
    draws[..., 2] = draws[0, :, 2] + draws[..., 2] / 2
    assert "params['slopes'][1] has an R-hat" in problems(run)["chains disagree"]


def test_a_parameter_that_is_still_moving_is_named():
    run = finished(PLAIN)
    draws = by_sweep_and_ladder(run.state.leader.leading)
    draws[len(draws) // 2 :, :, 0] += 0.7
    assert "params['level'] is still moving" in problems(run)["drift"]


def test_an_estimate_that_moves_between_halves():
    run = finished(PLAIN, path="prior")
    integrand = run.state.leader.leading.tally.integrand
    integrand[:, : integrand.shape[1] // 2] -= 1
    assert "first half" in problems(run)["drift"]


def test_too_few_round_trips():
    run = finished(PLAIN)
    run.state.leader.leading.tally.round_trips = 3
    assert problems(run).keys() == {"too few round trips"}


def test_divergences():
    run = finished(PLAIN)
    leg = run.state.leader.leading
    leg.tally.divergences = leg.sweeps * leg.ladders // 10
    assert problems(run).keys() == {"divergences"}


def test_a_heavy_tail_of_weights():
    run = finished(PLAIN)
    base = run.state.leader.leading.base
    base[:100] = base.max() + 1.3 * np.log(100 / np.arange(0.5, 100))
    assert "uneven weights" in problems(run)


def test_exact_draws_that_outweigh_the_estimate():
    run = finished(PLAIN)
    run.state.leader.leading.base[:20] += 6
    assert "uneven weights" in problems(run)


def test_witnesses_where_the_reference_never_goes():
    run = finished(PLAIN)
    run.state.leader.witnesses.terms[:, 1] += 30
    assert problems(run).keys() == {"reference misses mass"}


@pytest.mark.parametrize("nats", [2.0, -2.0])
def test_legs_that_differ_either_way_and_the_higher_one_is_shown(nats):
    run = finished(PLAIN)
    shift(run.state.leader.legs["prior"], nats)
    run.state.leader.legs["prior"].tally.round_trips = 0
    assert "legs disagree" in problems(run)
    assert run.result().leading_leg == ("prior" if nats > 0 else "reference")


def test_a_prior_leg_too_rough_to_check_anything_brings_a_replicate():
    run = finished(PLAIN)
    leg = run.state.leader.legs["prior"]
    leg.tally.integrand[-1] += np.random.default_rng(0).normal(0, 10, leg.ladders)
    leg.tally.integrand, leg.tally.controls = (
        leg.tally.integrand[..., :3],
        leg.tally.controls[..., :3],
    )
    assert run.result().reliable  # since a concave log density has no other mode
    run.state.leader.atlas.concave = False
    assert "too rough" in problems(run)["unfinished"]


def test_a_leading_prior_leg_below_the_references_floor():
    run = finished(PLAIN)
    run.state.leader.abandoned = "a test says so"
    shift(run.state.leader.legs["prior"], -2)
    assert "legs disagree" in problems(run)


def test_a_leading_prior_leg_that_never_reaches_a_heavy_mode():
    run = finished(PLAIN, path="prior")
    run.state.leader.atlas.modes.append(Mode(Gaussian(np.ones(3), 1e-4 * np.eye(3)), 20.0))
    assert problems(run).keys() == {"mode not reached"}


def test_a_search_that_was_never_recaptured():
    run = finished(PLAIN)
    run.state.leader.atlas.recaptured = False
    assert problems(run).keys() == {"search unfinished"}


@pytest.mark.parametrize("name", ["leader", "replicate"])
def test_an_attempt_that_is_far_lower_is_dropped_before_it_has_settled(name):
    run = finished(TWO_MODES.model)
    lower = getattr(run.state, name)
    for leg in lower.legs.values():
        shift(leg, -40)
    lower.leading.tally.round_trips = 0
    assert not run.result().reliable
    run.advance()
    assert run.state.leader is not lower
    assert (run.state.replicate, run.state.disagreements) == (None, 1)


def differ_in_value(attempt):
    for leg in attempt.legs.values():  # or its own legs might disagree first
        shift(leg, -0.2)


def lie_elsewhere(attempt):
    attempt.leading.tally.draws.terms[::8, 1] += 30


def lie_more_often_at_the_edge(attempt):
    """No one draw is out of the leader's range, but a fifth of them are at its top."""
    leader, draws = finished(TWO_MODES.model).state.leader.leading, attempt.leading.tally.draws
    edge = np.quantile(leader.tally.integrand[-1], 0.95)
    draws.terms[::5, 1] += edge - leader.path.log_weights(draws)[::5]


def differ_on_a_parameter(attempt):
    states = attempt.leading.tally.draws.state
    states[:, 0] = np.abs(states[:, 0]) + 0.3


@pytest.mark.parametrize(
    "damage", [differ_in_value, lie_elsewhere, lie_more_often_at_the_edge, differ_on_a_parameter]
)
def test_replicates_that_disagree_are_flagged_and_then_mended(damage, assert_right):
    run = finished(TWO_MODES.model)
    damage(run.state.replicate)
    if damage is differ_on_a_parameter:
        run.state.replicate.leading.tally.draws.terms[:, 1] -= 100  # so that both are covered
    assert "replicates disagree" in problems(run)
    if damage is differ_in_value:
        while run.advance():
            pass
        assert_right(run.result(), TWO_MODES.truth)
        assert run.state.disagreements == 1


def test_a_budget_that_ends_with_a_wide_error_is_not_reliable(key):
    case = gaussian(30)
    rough = jti.evidence(key, case.model, path="prior", tolerance=10)
    assert rough.std_error > 0.1
    cut = jti.evidence(
        key, case.model, path="prior", max_evaluations=rough.evaluations, throw=False
    )
    assert [problem.name for problem in cut.problems] == ["unfinished"]
    assert "path='prior' leaves out" in cut.notes[0]


@jax.custom_batching.custom_vmap
def miscompiled(x):
    return x


@miscompiled.def_vmap
def _(count, batched, x):
    return x + 0.1, True


def off_in_a_batch(x, y):
    return normal(y, x, 1) + miscompiled(jax.lax.stop_gradient(0 * x))


def test_a_density_that_differs_when_batched_on_every_route(key):
    model = jti.Model(dist.Normal(0, 1), off_in_a_batch, (1.0,))
    for result in (jti.evidence(key, model, throw=False), *jti.evidence_batch(key, [model])):
        assert [problem.name for problem in result.problems] == ["densities differ"]


def _log_prob(x, *_):
    return normal(x, 0, 1) + 1.5


def test_a_false_promise_of_mass_one_is_found_out(key, assert_right):
    prior = jti.Prior(_log_prob, lambda key: jax.random.normal(key), normalized=True)
    result = jti.evidence(key, jti.Model(prior, lambda x: normal(1, x, 1)))
    assert_right(result, stats.norm.logpdf(1, 0, 2**0.5))


def half_sampled(key, y):
    return jnp.abs(jax.random.normal(key))


def observed(x, y):
    return normal(y, x, 1)


def test_a_promised_prior_is_still_held_against_its_draws_on_every_route(key):
    prior = jti.Prior(lambda x, y: normal(x, 0, 1), half_sampled, normalized=True)
    model = jti.Model(prior, observed, (1.0,))
    with pytest.raises(jti.ModelError, match="sample disagrees"):
        jti.evidence(key, model)
    assert "sample disagrees" in str(jti.evidence_batch(key, [model])[0])


def test_a_batch_refuses_nan_beside_the_posterior(key):
    model = jti.Model(
        dist.Normal(0, 1), lambda x, y: normal(y, x, 0.1) + 0 * jnp.log(y - x), (8.0,)
    )
    assert "NaN at" in str(jti.evidence_batch(key, [model])[0])


@pytest.mark.parametrize("labels", [1, 4])
def test_declared_labels_keep_the_search(labels, key, assert_right):
    case = bumps(10, 1, [1, 2.950595], [0, 0], [0.5, 0.01])
    assert_right(jti.evidence(key, replace(case.model, exchangeable=labels)), case.truth)


@pytest.mark.parametrize("constant", [100.0, -100.0])
def test_a_constant_in_the_prior_hides_no_mode(constant, key, assert_right):
    case = bumps(20, 1, [0.8, 0.2], [0.5, -0.5], [0.2, 0.1])
    prior = jti.Prior(
        lambda x, *args: args[-1] - x @ x / 2, lambda key, *_: jax.random.normal(key, (20,))
    )
    model = jti.Model(
        prior,
        lambda x, *args: case.model.log_likelihood(x, *args[:-1]),
        (*case.model.args, constant),
    )
    assert_right(jti.evidence(key, model), case.truth)


def test_witnesses_of_negligible_likelihood_call_for_no_repair():
    run = finished(PLAIN)
    run.state.leader.witnesses.terms[:, :2] += [70, -40]
    assert run.result().reliable
