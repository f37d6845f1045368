import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jti
from benchmarks.problems import gaussian, normal
from jti.model.density import trace_model

CASE = gaussian(2)


def test_the_result_describes_the_run(key, assert_right):
    result = jti.evidence(key, CASE.model)
    assert_right(result, CASE.truth)
    assert type(result.log_evidence) is type(result.std_error) is float
    assert isinstance(result.draws, np.ndarray)
    np.testing.assert_allclose(result.draws.std(0), (100 / 101) ** 0.5, rtol=0.1)
    leg = result.legs["prior"]
    exact = -np.log(2 * np.pi) - 1 / (0.01 + leg.betas)
    assert np.all(np.abs(leg.mean - exact) < 4 * np.sqrt(leg.variance / leg.ess))
    assert f"{result.log_evidence:.2f}"[:-1] in str(result)
    assert "<table>" in result._repr_html_()


def test_a_script_that_imports_ipykernel_stays_quiet(key, capsys):
    pytest.importorskip("ipykernel")
    jti.evidence(key, CASE.model)
    assert capsys.readouterr() == ("", "")


def test_a_key_fixes_the_result_whether_or_not_progress_shows(key, capsys, monkeypatch):
    monkeypatch.setattr("jti.support.progress._INTERVAL", 0)  # a warm run can end within it
    quiet = jti.evidence(key, CASE.model, tolerance=0.002)
    assert capsys.readouterr().err == ""
    shown = jti.evidence(key, CASE.model, tolerance=0.002, progress=True)
    assert "evaluations" in capsys.readouterr().err
    assert (quiet.log_evidence, quiet.std_error) == (shown.log_evidence, shown.std_error)
    np.testing.assert_array_equal(quiet.draws, shown.draws)
    assert (
        jti.evidence(jax.random.key(1), CASE.model, tolerance=0.002).log_evidence
        != quiet.log_evidence
    )


def test_new_data_and_prior_parameters_compile_nothing(key, compilations, assert_right):
    jti.evidence(key, gaussian(3).model)
    assert compilations() > 0
    other = gaussian(3, prior_scale=300.0, observed=4.0, noise=0.2)
    compilations()
    assert_right(jti.evidence(key, other.model, tolerance=0.003), other.truth)
    assert compilations() == 0


def test_a_closure_over_new_data_compiles_nothing(key, compilations, assert_right):
    def closed_over(y):
        return jti.Model(dist.Normal(0, 1), lambda x: normal(y, x, 1).sum() + jax.nn.relu(0 * x))

    jti.evidence(key, closed_over(np.array([0.5])))
    compilations()
    result = jti.evidence(key, closed_over(np.array([2.0])))
    assert compilations() == 0
    assert_right(result, stats.norm.logpdf(2, 0, 2**0.5))


def test_a_function_inside_an_operation_is_told_apart_by_its_identity():
    opaque = jax.extend.core.Primitive("opaque")
    opaque.def_abstract_eval(lambda x, function: x)

    def traced(function):
        model = jti.Model(dist.Normal(0, 1), lambda x: opaque.bind(x, function=function))
        return trace_model(model, np.dtype(float))[0]

    first, second = (lambda value=value: value for value in range(2))
    assert traced(first) == traced(first) != traced(second)


def test_a_mended_derivative_rule_is_not_served_from_an_old_compilation():
    def traced(slope):
        square = jax.custom_jvp(lambda x: x**2)
        square.defjvps(lambda tangent, _, x: slope * x * tangent)
        return trace_model(jti.Model(dist.Normal(0, 1), lambda x: -square(x)), np.dtype(float))[0]

    assert traced(2.0) == traced(2.0) != traced(3.0)


@pytest.mark.parametrize("make", [float, lambda value: np.full(1, value)])
@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit])
def test_a_changed_global_is_not_served_from_an_old_compilation(make, wrap, key, assert_right):
    scope = {}
    model = jti.Model(dist.Normal(0, 1), lambda x: scope["helper"](x))
    for value in (0.0, 3.0):
        data = make(value)
        scope["helper"] = wrap(lambda x, data=data: jnp.sum(normal(data, x, 1)))
        assert_right(jti.evidence(key, model), stats.norm.logpdf(value, 0, 2**0.5))


@pytest.mark.parametrize("ladder", [2, 9, [0, 0.01, 0.1, 0.4, 1], 1024])
def test_a_fixed_ladder(ladder, key, assert_right):
    result = jti.evidence(key, CASE.model, ladder=ladder, path="prior")
    assert_right(result, CASE.truth)
    betas = result.legs["prior"].betas
    assert len(betas) == ladder if isinstance(ladder, int) else betas.tolist() == ladder


def test_the_reference_path_alone(key, assert_right):
    result = jti.evidence(key, CASE.model, path="reference", ladder=4)
    assert_right(result, CASE.truth)
    assert {name: len(leg.betas) for name, leg in result.legs.items()} == {"reference": 4}


def test_a_hopeless_fixed_ladder_raises(key):
    case = gaussian(2, prior_scale=1e4)
    with pytest.raises(jti.ConvergenceError, match="round trips") as caught:
        jti.evidence(key, case.model, ladder=2, path="prior", max_evaluations=200_000)
    assert "NOT RELIABLE" in str(caught.value.result)


@pytest.mark.parametrize("budget", [{"max_evaluations": 300_000}, {"max_seconds": 8}])
def test_missing_only_the_tolerance_is_reliable_and_says_so(budget, key, assert_right):
    jti.evidence(key, CASE.model)
    result = jti.evidence(key, CASE.model, tolerance=1e-6, **budget)
    assert_right(result, CASE.truth)
    assert "tolerance" in result.notes[-1]


@pytest.mark.parametrize(
    "option",
    [
        {"tolerance": 0},
        {"tolerance": float("nan")},
        {"kernel": "gibbs"},
        {"path": "posterior"},
        {"ladder": 1},
        {"ladder": 1025},
        {"ladder": [0, 0.7, 0.3, 1]},
        {"ladder": [0.1, 1]},
        {"search": -1},
        {"max_evaluations": "many"},
        {"precision": "float16"},
        {"progress": "yes"},
    ],
)
def test_a_bad_option_is_named_before_any_compilation(option, key, compilations):
    with pytest.raises(ValueError, match=next(iter(option))):
        jti.evidence(key, CASE.model, **option)
    assert compilations() == 0


def test_a_seed_is_not_a_key():
    with pytest.raises(TypeError, match="jax.random.key"):
        jti.evidence(0, CASE.model)


def test_single_precision_and_global_settings(python):
    script = """
import os, jax, pytest
settings, environment = dict(jax.config.values), dict(os.environ)
import jti
from benchmarks.problems import gaussian
jax.config.update("jax_num_cpu_devices", 1)  # raises if importing jti started the backend
settings["jax_num_cpu_devices"] = 1
key, case = jax.random.key(0), gaussian(2)
environment = dict(os.environ)
with pytest.raises(ValueError, match="jax_enable_x64"):
    jti.evidence(key, case.model)
with jax.enable_x64(True), pytest.raises(ValueError, match="jax_enable_x64"):
    jti.evidence(key, case.model)
result = jti.evidence(key, case.model, precision="float32")
assert abs(result.log_evidence - case.truth) < 4 * result.std_error
assert jti.evidence_batch(key, [case.model], precision="float32")[0].reliable
assert {name: jax.config.values[name] for name in settings} == settings
assert dict(os.environ) == environment
"""
    assert python(script).wait() == 0


def shifted_likelihood(x, y, centre, constant):
    return jnp.sum(normal(y - centre, x, 0.1)) + constant


@pytest.mark.parametrize(("centre", "constant"), [(1e6, 0.0), (0.0, -1.4e6)])
def test_single_precision_is_refused_where_rounding_matters(centre, constant, key):
    y = centre + np.random.default_rng(0).normal(0, 0.1, 50)
    model = jti.Model(dist.Normal(0, 1), shifted_likelihood, (y, centre, constant))
    with pytest.raises(jti.ModelError, match="float32"):
        jti.evidence(key, model, precision="float32")
