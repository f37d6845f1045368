"""An accelerator's width and arrays, on whatever device there is."""

import jax
import numpy as np
import pytest

import jti
from benchmarks.problems import gaussian
from jti.apps.structure import Assumptions, Genotypes, exact_log_evidence, population_model
from jti.engine.options import Options
from jti.engine.run import Run
from jti.runtime import memory
from jti.runtime.mesh import Mesh
from tests.tempering.test_kernels import TRUTH, spin_model


@pytest.fixture(autouse=True)
def moved(monkeypatch):
    """The size of every array that passes between the host and the device."""
    sizes, upload, download = [], Mesh._upload, Mesh._download

    def counted_upload(self, tree, sharding):
        leaves = jax.tree.leaves(tree)
        sizes.extend(np.asarray(leaf).nbytes for leaf in leaves if not isinstance(leaf, jax.Array))
        return upload(self, tree, sharding)

    def counted_download(self, tree):
        sizes.extend(leaf.nbytes for leaf in jax.tree.leaves(tree))
        return download(self, tree)

    monkeypatch.setattr(memory, "is_accelerator", lambda device: True)
    monkeypatch.setattr(Mesh, "_upload", counted_upload)
    monkeypatch.setattr(Mesh, "_download", counted_download)
    return sizes


def test_a_run_resumes_and_keeps_enough_sweeps_to_compare_chains(key, tmp_path, assert_right):
    case, path = gaussian(2), tmp_path / "run"
    rough = jti.evidence(key, case.model, checkpoint=path)
    assert_right(rough, case.truth)
    assert len(rough.draws) >= 8 * rough.chains
    fine = jti.evidence(key, case.model, checkpoint=path, tolerance=rough.std_error / 2)
    assert_right(fine, case.truth)


@pytest.mark.slow
def test_sonar_moves_under_50_megabytes(key, problem, moved, assert_right):
    case = problem("sonar")
    assert Run(key, case.model, Options()).sampler.population == 4096
    assert_right(jti.evidence(key, case.model), case.truth, case.truth_error)
    assert 1e6 < sum(moved) < 50e6


def test_the_cox_process_gets_over_a_thousand_chains(key, problem, monkeypatch):
    monkeypatch.setattr(memory, "_device_bytes", lambda devices: 8 * 2**30)
    assert Run(key, problem("cox process").model, Options()).sampler.population >= 1024


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eggbox", "two unequal modes", "labels", "unnormalised prior"])
def test_hard_models_are_right_on_the_default_budget(name, key, problem, assert_right):
    """`benchmarks.calibration --as-accelerator` runs them all."""
    case = problem(name)
    assert_right(jti.evidence(key, case.model), case.truth, case.truth_error)


@pytest.mark.slow
def test_a_models_own_kernel(key, assert_right):
    assert_right(jti.evidence(key, spin_model()), TRUTH)


@pytest.mark.slow
def test_other_routes(key, monkeypatch, assert_right):
    monkeypatch.setattr(memory, "ACCELERATOR_WIDTH", 128)
    case = gaussian(2)
    assert_right(jti.evidence(key, case.model, precision="float32", kernel="nuts"), case.truth)
    assert_right(jti.evidence_batch(key, [case.model])[0], case.truth)
    assert jti.anneal(key, case.model, steps=20).state == pytest.approx([0, 0], abs=1e-3)
    genotypes = Genotypes.from_dosages([[2, 2], [0, 1]])
    truth = exact_log_evidence(genotypes, 2, Assumptions(True))
    assert_right(jti.evidence(key, population_model(genotypes, 2, Assumptions(True))), truth)
