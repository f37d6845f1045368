import logging
import math
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from benchmarks.problems import PROBLEMS, MissingData, public_file

jax.config.update("jax_enable_x64", True)
os.environ.setdefault("MPLBACKEND", "agg")

ROOT = Path(__file__).parent.parent


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def problem():
    def build(name):
        try:
            return PROBLEMS[name]()
        except MissingData as reason:
            pytest.skip(str(reason))

    return build


@pytest.fixture
def public():
    def find(name):
        try:
            return public_file(name)
        except MissingData as reason:
            pytest.skip(str(reason))

    return find


@pytest.fixture
def assert_right():
    def check(result, truth, truth_error=1e-6, within=0.2):
        error = abs(result.log_evidence - truth)
        assert getattr(result, "reliable", True)
        assert error < 4 * math.hypot(result.std_error, truth_error)
        assert error < within

    return check


@pytest.fixture
def compilations(caplog):
    """A function that counts the compilations since it was last called."""

    def count():
        found = sum("Finished XLA compilation" in message for message in caplog.messages)
        caplog.clear()
        return found

    jax.config.update("jax_log_compiles", True)
    with caplog.at_level(logging.WARNING):
        yield count
    jax.config.update("jax_log_compiles", False)


@pytest.fixture
def python(tmp_path):
    """Starts a script in a new interpreter, with a cache folder of its own."""

    def start(script, *args, **options):
        environment = {
            **{name: value for name, value in os.environ.items() if "_CACHE_" not in name},
            "PYTHONPATH": str(ROOT),
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
        }
        command = [sys.executable, "-c", script, *map(str, args)]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=environment, **options
        )

    return start


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Each program holds memory maps, of which a process may have only so many."""
    yield
    from jti.runtime import devices

    devices._compiled.clear()
    jax.clear_caches()
