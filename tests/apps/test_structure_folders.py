"""An output folder never loses finished work, or mixes two runs."""

import jax
import numpy as np
import pytest

import jti
from jti.apps.structure import Genotypes, exact_log_evidence, population_model, sweep
from jti.support.storage import replacing

pytest.importorskip("matplotlib")

SHARP = Genotypes.from_dosages(np.repeat([[0] * 20, [2] * 20], 3, 0))


def test_overwrite_resumes_the_same_run_after_ctrl_c(key, tmp_path):
    def interrupt(k, result):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(key, SHARP, [2, 3], out=tmp_path, overwrite=True, on_result=interrupt)
    finished = (tmp_path / "K2.checkpoint.npz").stat().st_mtime_ns
    for ks in ([2, 3], [2]):
        sweep(key, SHARP, ks, out=tmp_path, overwrite=True)
        assert (tmp_path / "K2.checkpoint.npz").stat().st_mtime_ns == finished
    assert not list(tmp_path.glob("K3*"))


def test_a_checkpoint_from_another_start_is_set_aside(key, tmp_path, assert_right):
    sweep(key, SHARP, [1], out=tmp_path)
    checkpoint = tmp_path / "K2.checkpoint.npz"
    own_key = jax.random.fold_in(key, 2)
    jti.evidence(own_key, population_model(SHARP, 2), checkpoint=checkpoint, tolerance=0.5)
    before = checkpoint.read_bytes()
    result = sweep(key, SHARP, [1, 2], out=tmp_path).comparison.results[2]
    assert_right(result, exact_log_evidence(SHARP, 2))
    assert (tmp_path / "K2.checkpoint.old1.npz").read_bytes() == before
    assert "K2.checkpoint.old1.npz" in result.notes[-1]


def test_a_damaged_checkpoint_stops_the_run_unless_it_may_overwrite(key, tmp_path):
    sweep(key, SHARP, [1], out=tmp_path)
    (tmp_path / "K2.checkpoint.npz").write_text("cut short")
    with pytest.raises(ValueError, match="damaged"):
        sweep(key, SHARP, [1, 2], out=tmp_path)
    assert not sweep(key, SHARP, [1, 2], out=tmp_path, overwrite=True).comparison.failures


def test_a_second_run_cannot_enter_a_folder_in_use(key, tmp_path):
    def intrude(k, result):
        with pytest.raises(FileExistsError, match="Another run"):
            sweep(jax.random.key(1), SHARP, [1], out=tmp_path, overwrite=True)

    sweep(key, SHARP, [1], out=tmp_path, on_result=intrude)
    sweep(key, SHARP, [1], out=tmp_path)


def test_a_killed_writers_files_go_but_a_living_writers_stay(key, tmp_path):
    left = [tmp_path / f".{'a' * 32}.{name}" for name in ("K7.checkpoint.npz", "notes.txt")]
    for path in left:
        path.write_text("half")
    sweep(key, SHARP, [1], out=tmp_path)
    assert [path.exists() for path in left] == [False, True]
    with replacing(tmp_path / "notes.txt") as slow:
        slow.write_text("slow")
        with replacing(tmp_path / "notes.txt") as quick:
            quick.write_text("quick")
    assert (tmp_path / "notes.txt").read_text() == "slow"
    assert not list(tmp_path.glob(".*"))


def test_progress_shows_before_the_search_ends(key, capsys, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("jti.apps.structure.rivals.variational_fits", interrupt)
    with pytest.raises(KeyboardInterrupt):
        sweep(key, SHARP, [2], progress=True)
    assert "K = 2: searching" in capsys.readouterr().err
