import dataclasses
import errno
import shutil
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest

import jti
from benchmarks.problems import gaussian
from jti.engine.checkpoint import Checkpoint
from jti.engine.options import Options
from jti.engine.run import Run
from jti.support import storage

CASE = gaussian(2)
FIXTURES = Path(__file__).parent / "fixtures"


def contents(result):
    fields = dataclasses.asdict(result)
    del fields["seconds"]
    return fields


@pytest.fixture
def saved(key, tmp_path):
    path = tmp_path / "run.npz"
    jti.evidence(key, CASE.model, checkpoint=path)
    return path


def test_a_result_comes_back_whole(key, tmp_path):
    for result in (
        jti.evidence(key, CASE.model),
        jti.evidence(key, CASE.model, max_evaluations=1, throw=False),
    ):
        result.save(tmp_path / "résultat")
        np.testing.assert_equal(contents(jti.load(tmp_path / "résultat")), contents(result))


def test_containers_are_kept_and_a_users_class_becomes_a_dict(tmp_path):
    class Pair(NamedTuple):
        low: np.ndarray
        high: np.ndarray

    ones = np.ones(2)
    jti.Result(0.0, 0.0, 0.0, draws={1: [ones, (ones,)], 2: Pair(ones, ones)}).save(tmp_path / "r")
    assert jax.tree.structure(jti.load(tmp_path / "r").draws) == jax.tree.structure(
        {1: [0, (0,)], 2: {"low": 0, "high": 0}}
    )


@pytest.mark.parametrize("name", ["eight schools", "phase transition"])
def test_a_run_interrupted_after_every_round_equals_the_unbroken_one(
    name, problem, key, tmp_path, monkeypatch
):
    model, write, rounds = problem(name).model, Checkpoint.write, 0
    unbroken = jti.evidence(key, model, tolerance=0.005)

    def write_then_stop(self):
        write(self)
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "write", write_then_stop)
    while True:
        try:
            resumed = jti.evidence(key, model, tolerance=0.005, checkpoint=tmp_path / "run")
            break
        except KeyboardInterrupt:
            rounds += 1
    assert rounds >= 3
    np.testing.assert_equal(contents(resumed), contents(unbroken))


def test_a_killed_process_resumes(python, key, tmp_path):
    script = """
import os, sys, jax, jti, numpy
from benchmarks.problems import gaussian
jax.config.update("jax_enable_x64", True)
savez, calls = numpy.savez, []
def die_mid_write(file, **arrays):
    calls.append(savez(file, **arrays))
    if len(calls) == 3:
        file.truncate(100)
        os._exit(9)
numpy.savez = die_mid_write
jti.evidence(jax.random.key(0), gaussian(2).model, tolerance=0.002, checkpoint=sys.argv[1])
"""
    assert python(script, tmp_path / "run").wait() == 9
    resumed = jti.evidence(key, CASE.model, tolerance=0.002, checkpoint=tmp_path / "run")
    np.testing.assert_equal(
        contents(resumed), contents(jti.evidence(key, CASE.model, tolerance=0.002))
    )


def test_a_tighter_tolerance_extends_the_run(saved, key, assert_right):
    before = jti.load(saved)
    after = jti.evidence(key, CASE.model, tolerance=0.001, checkpoint=saved)
    np.testing.assert_array_equal(after.history[: len(before.history)], before.history)
    assert_right(after, CASE.truth, within=0.004)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": gaussian(2, observed=0.1).model}, "data"),
        ({"model": gaussian(2, prior_scale=9.0).model}, "prior"),
        ({"model": dataclasses.replace(CASE.model, log_likelihood=lambda x, *_: -x @ x)}, "model"),
        ({"key": jax.random.key(1)}, "key"),
        ({"path": "prior"}, "path"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(change, message, saved, key):
    before = saved.read_bytes()
    with pytest.raises(ValueError, match=f"different .*{message}"):
        jti.evidence(**{"key": key, "model": CASE.model, **change}, checkpoint=saved)
    assert saved.read_bytes() == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: b"a,b\n1,2\n",
        lambda data: data.replace(b"log_evidence", b"log_evidenze"),
    ],
)
def test_a_damaged_file_is_refused_and_kept(damage, saved, key):
    saved.write_bytes(broken := damage(saved.read_bytes()))
    with pytest.raises(ValueError, match="truncated, damaged or not a jti file"):
        jti.evidence(key, CASE.model, checkpoint=saved)
    assert saved.read_bytes() == broken


def test_a_newer_format_is_refused(saved, monkeypatch):
    monkeypatch.setattr(storage, "FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match="Upgrade jti"):
        jti.load(saved)


def test_a_pickle_is_never_loaded(tmp_path):
    np.savez(tmp_path / "bad.npz", manifest=np.array([{}], object))
    with pytest.raises(ValueError, match="allow_pickle"):
        jti.load(tmp_path / "bad.npz")


def test_a_full_disk_leaves_the_last_round(saved, key, monkeypatch):
    def fail(file, **_):
        file.write(b"partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(np, "savez", fail)
    with pytest.raises(OSError, match="No space"):
        jti.evidence(key, CASE.model, tolerance=0.001, checkpoint=saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_a_missing_folder_is_named_before_any_work(key, tmp_path, compilations):
    with pytest.raises(FileNotFoundError, match="folder"):
        jti.evidence(key, gaussian(7).model, checkpoint=tmp_path / "absent" / "run")
    assert compilations() == 0


@pytest.mark.parametrize("version", range(1, storage.FORMAT_VERSION + 1))
def test_every_format_version_opens_and_resumes(version, key, tmp_path, assert_right):
    old = jti.load(FIXTURES / f"result_v{version}.npz")
    assert_right(old, CASE.truth)
    assert old.draws.shape == (1024, 2)
    assert list(old.legs) == ["prior", "reference"]
    if jax.default_backend() == "cpu":
        path = shutil.copy(FIXTURES / f"checkpoint_v{version}.npz", tmp_path)
        before = jti.load(path)
        resumed = jti.evidence(key, CASE.model, tolerance=0.002, checkpoint=path)
        assert_right(resumed, CASE.truth, within=0.008)
        np.testing.assert_array_equal(resumed.history[: len(before.history)], before.history)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the checkpoint was made on a CPU")
def test_a_checkpoint_of_format_1_is_judged_by_todays_checks(key, tmp_path):
    path = shutil.copy(FIXTURES / "checkpoint_v1.npz", tmp_path)
    assert jti.load(path).reliable
    unchecked = jti.evidence(key, CASE.model, checkpoint=path, max_evaluations=1, throw=False)
    assert not unchecked.reliable
    assert "replicate agrees" in jti.evidence(key, CASE.model, checkpoint=path).notes[0]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the checkpoint was made on a CPU")
def test_a_run_of_format_1_that_fails_todays_checks_starts_again(key, tmp_path, assert_right):
    run = Run(key, CASE.model, Options())
    Checkpoint(shutil.copy(FIXTURES / "checkpoint_v1.npz", tmp_path), run)
    old = run.state.leader
    old.leading.tally.draws.state[512:] += 1
    while run.advance():
        pass
    assert run.state.leader is not old
    assert_right(run.result(), CASE.truth)
