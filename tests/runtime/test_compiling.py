import sys

import pytest

import jti
from benchmarks.problems import gaussian
from jti.engine import scheduling

COUNT_MISSES = """
import sys, jax
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
import blackjax, jti
from benchmarks.problems import gaussian
key, model, events = jax.random.key(0), gaussian(2).model, []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
value = jti.evidence(key, model).log_evidence
print(events.count("compile_requests_use_cache") - events.count("cache_hits"), value)
"""


@pytest.mark.slow
def test_a_second_process_finds_every_program_in_jaxs_cache(python, tmp_path):
    first, second = (python(COUNT_MISSES, tmp_path / "jax").communicate()[0].split() for _ in "ab")
    assert int(first[0]) >= 6
    assert second == ["0", first[1]]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the cache folder is set as on Linux")
def test_the_command_keeps_its_compilations(python, tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "data.str").write_text("a 1 1 2\na 1 2 2\nb 2 1 1\nb 2 2 1\nc 2 1 2\nc 1 1 1\n")
    script = "import sys; from jti.cli import command; sys.exit(command())"
    arguments = "structure", tmp_path / "data.str", "--k", "2", "--out", tmp_path / "out"
    process = python(script, *arguments, "--extra-columns", "0")
    process.communicate()
    assert process.returncode == 0
    assert any((tmp_path / "cache" / "jti").iterdir())


@pytest.mark.slow
def test_drafts_are_right_and_give_way_to_optimised_programs(key, monkeypatch, assert_right):
    runs, use_drafts = [], scheduling.use_drafts
    monkeypatch.setattr(scheduling, "_USUAL_RUN", 10_000)
    monkeypatch.setattr(
        sys.modules["jti.api.compare"],
        "use_drafts",
        lambda all: runs.extend(all) or use_drafts(all),
    )
    cases = {size: gaussian(size) for size in (1, 2, 3, 4)}
    found = jti.compare(key, {size: case.model for size, case in cases.items()}, tolerance=0.001)
    for size, case in cases.items():
        assert_right(found.results[size], case.truth)
    assert runs[0].sampler.drafts_left < 0 < runs[-1].sampler.drafts_left
