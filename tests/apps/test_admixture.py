"""Admixture with the assignments summed out."""

from concurrent.futures import CancelledError

import jax
import numpy as np
import pytest

import jti
from benchmarks.structure import simulate
from jti.apps.structure import (
    Assumptions,
    Genotypes,
    exact_log_evidence,
    jobs,
    read_genotypes,
    sweep,
)
from jti.apps.structure.summed import cloud, model, modes
from jti.apps.structure.summed.copula import fit_copula
from jti.apps.structure.summed.panel import panel_of
from jti.apps.structure.summed.pilot import Pilot
from jti.cli import main

ADMIXTURE = Assumptions(admixture=True)
slow = pytest.mark.slow


def random_genotypes(shape, alleles, seed=0):
    found = np.random.default_rng(seed).integers(-1, alleles, shape)
    found[0, :, 0] = 0
    return Genotypes(found)


def summed(key, genotypes, k, assumptions=ADMIXTURE, **options):
    return sweep(key, genotypes, [k], assumptions, form="summed", **options).comparison.results[k]


@pytest.mark.parametrize(
    ("shape", "alleles", "k", "assumptions"),
    [
        ((3, 2, 2), 4, 2, Assumptions(True, 0.3, 2.0)),
        pytest.param((2, 2, 2), 2, 3, ADMIXTURE, marks=slow),
        pytest.param((3, 2, 3), 3, 2, Assumptions(True, None, 0.5), marks=slow),
    ],
)
def test_tiny_data_match_enumeration(shape, alleles, k, assumptions, key, assert_right):
    genotypes = random_genotypes(shape, alleles)
    result = summed(key, genotypes, k, assumptions, tolerance=0.01)
    assert_right(result, exact_log_evidence(genotypes, k, assumptions))


def test_the_modes_evidences_add_up_wherever_they_are_said_to_lie(key, assert_right):
    genotypes = random_genotypes((3, 2, 2), 4)
    rng, panel = np.random.default_rng(0), panel_of(genotypes)
    pilot = Pilot(rng, panel, 2, ADMIXTURE)
    data = pilot.mode_of(pilot.scattered()).data
    places = rng.dirichlet([0.2, 0.2], (2, 3)).swapaxes(1, 2)
    parts = [
        jti.evidence(key, model.build(data._replace(rivals=rivals)), tolerance=0.01)
        for rivals in (places, places[::-1])
    ]
    truth = exact_log_evidence(genotypes, 2, ADMIXTURE)
    assert all(part.log_evidence < truth - 0.1 for part in parts)
    assert_right(modes.summed_over(parts), truth)


@pytest.mark.parametrize("seed", range(3))
def test_a_copula_inverts_and_has_the_density_that_it_reports(seed):
    rng = np.random.default_rng(seed)
    shapes = 10.0 ** rng.uniform(-1, 1, (3, 4, 1))
    copula = fit_copula(
        np.log(rng.gamma(shapes, size=(3, 4, 500))).cumsum(0).astype(np.float32), 0.5
    )
    normal = 1.5 * rng.standard_normal((3, 4, 1), np.float32)
    values, surprise = copula.forward(normal)
    np.testing.assert_allclose(copula.inverse(np.asarray(values)), normal, atol=2e-3)
    jacobian = jax.jacfwd(lambda point: copula.forward(point)[0])(normal).reshape(12, 12)
    expected = np.linalg.slogdet(jacobian)[1] - jax.scipy.stats.norm.logpdf(normal).sum()
    assert float(surprise.sum()) == pytest.approx(float(expected), abs=1e-3)


@slow
def test_the_true_k_wins_and_a_lost_one_keeps_an_honest_error(tmp_path, monkeypatch, assert_right):
    pytest.importorskip("matplotlib")
    genotypes, ancestry = simulate(40, 200, 2, drift=0.3, alpha=0.5)
    options = {"tolerance": 0.3, "form": "summed", "out": tmp_path}
    found = sweep(jax.random.key(0), genotypes, [1, 2, 3], ADMIXTURE, **options)
    results = found.comparison.results
    assert found.comparison.best == 2
    assert abs(np.corrcoef(found.memberships[2][:, 0], ancestry[:, 0])[0, 1]) > 0.95
    assert results[2].std_error <= 0.3 < results[3].std_error
    assert "plainly lost" in results[3].notes[-1]
    refined = summed(jax.random.key(1), genotypes, 3, tolerance=0.3)
    assert abs(results[3].log_evidence - refined.log_evidence) < results[3].std_error

    monkeypatch.setattr(jobs, "find_modes", lambda pilot: pytest.fail("it searched again"))
    resumed = sweep(jax.random.key(0), genotypes, [1, 2, 3], ADMIXTURE, **options)
    assert resumed.comparison.rows() == found.comparison.rows()


@slow
def test_a_mode_that_few_chains_found_is_weighed_as_if_all_had():
    rng, panel = np.random.default_rng(0), panel_of(simulate(200, 300, 2, alpha=0.5)[0])
    pilot = Pilot(rng, panel, 2, ADMIXTURE)
    found = pilot.scattered()
    usual, *rare = (
        pilot.mode_of(found.of_chains(np.arange(count), rng)) for count in (cloud.CHAINS, 1, 3)
    )
    for mode in rare:
        assert abs(mode.log_mass - usual.log_mass) < modes.ROUGH_SLACK * usual.doubt
        assert mode.doubt < 1.5 * usual.doubt


@slow
def test_equal_modes_are_all_counted(key, assert_right):
    """Of three like populations, any one can stand apart from the other two."""
    genotypes = Genotypes.from_dosages(np.repeat(np.kron(2 * np.eye(3), np.ones(20)), 4, 0))
    assumptions = Assumptions(True, 0.05)
    result = summed(key, genotypes, 2, assumptions, tolerance=0.2)
    shares = [float(share) for share in result.notes[-1].split("of ")[1].split(". ")[0].split(",")]
    assert result.reliable
    np.testing.assert_allclose(shares, [1 / 3] * 3, atol=0.15)


@pytest.mark.parametrize(
    ("module", "name", "value", "problem"),
    [(modes, "RECAPTURES", np.inf, "modes not covered"), (cloud, "_DRIFT", 0, "drift")],
)
def test_a_search_that_does_not_settle_is_a_problem(module, name, value, problem, key, monkeypatch):
    monkeypatch.setattr(module, name, value)
    result = summed(key, random_genotypes((3, 2, 2), 4), 2, Assumptions(True, 0.3, 2.0))
    assert [found.name for found in result.problems] == [problem]


@pytest.mark.parametrize(
    ("values", "places", "reliable"),
    [
        ([-9, -1, -1.5], [0, 1, 1], True),
        ([-1, -1.5, -1.6], [0, 1, 2], True),
        ([-1, -1.5, -9, -9, -9], [0, 1, 2, 2, 2], False),
        ([-9, -1, -9, -4, -9], [0, 0, 0, 0, 0], False),
    ],
)
def test_the_highest_search_must_be_found_again(values, places, reliable, monkeypatch):
    noise = np.random.default_rng(0).normal(0, 0.1, (100, 3, 2))
    outlines = (
        modes.Outline([value], jti.Result(value, 1.0, 0.0, draws={"ancestry": place + noise}))
        for value, place in zip(values, places)
    )
    monkeypatch.setattr(modes, "_outlines", lambda pilot: outlines)
    found = modes.find_modes(None)
    assert (found.fits, found.result.reliable) == ([-1], reliable)
    assert list(found.replicate) == [-1.5] * reliable


def test_a_search_that_is_interrupted_leaves_no_work_running(monkeypatch):
    pilot = Pilot(np.random.default_rng(0), panel_of(random_genotypes((3, 2, 2), 4)), 2, ADMIXTURE)

    def interrupted(function, parts):
        raise KeyboardInterrupt

    monkeypatch.setattr(modes, "on_all_cores", interrupted)
    with pytest.raises(KeyboardInterrupt):
        modes.find_modes(pilot)
    with pytest.raises(CancelledError):
        pilot.scattered()


@pytest.mark.parametrize(("again", "reliable"), [(-1.2, True), (-2.0, False)])
def test_a_run_must_agree_with_one_from_the_replicates_start(again, reliable, key):
    job = jobs.Job(key, 2, [jti.Result(-1.0, 0.1, 0.0)], replicate=[jti.Result(again, 0.1, 0.0)])
    assert job.run(None, 0.1).reliable == reliable


def test_an_estimate_below_the_annealed_bound_is_a_problem():
    outline = modes.Outline([], jti.Result(-100.0, 2.0, 0.0))
    assert outline.problems(jti.Result(-103.0, 0.1, 0.0)) == []
    assert outline.problems(jti.Result(-105.0, 0.1, 0.0))[0].name == "below its bound"


@slow
def test_both_forms_agree_on_the_cats(public, key, assert_right):
    genotypes = read_genotypes(public("genotypes/nancycats.str"))
    # MavericK without its faulty move, as in docs/benchmarks.md.
    assert_right(summed(key, genotypes, 2, tolerance=0.2), -7866.43, 0.14, within=0.8)


def test_the_command_says_how_long_it_expects_and_refuses_a_form_that_does_not_apply(
    tmp_path, capsys
):
    pytest.importorskip("matplotlib")
    data = tmp_path / "data.txt"
    data.write_text("A B\na x 1 1 1 1\nb x 1 1 1 0\nc y 0 0 0 0\n")
    command = ["structure", str(data), "--k", "1", "--ploidy", "2", "--out", str(tmp_path / "out")]
    assert main([*command, "--form", "summed"]) == 1
    assert "summed form is for admixture" in capsys.readouterr().err
    assert main([*command, "--model", "admixture"]) == 0
    assert "should take" in capsys.readouterr().out.splitlines()[1]
