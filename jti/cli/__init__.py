"""The `jti` command."""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import suppress

import jax
from platformdirs import user_cache_path

from jti.cli import footprints, structure

STOPPED = 130


def main(arguments: list[str] | None = None) -> int:
    """Returns 0, or 1 for bad input, or 3 if some result is not reliable."""
    parser = argparse.ArgumentParser(
        prog="jti", description="Bayesian evidence by thermodynamic integration."
    )
    commands = parser.add_subparsers(required=True, dest="command")
    structure.add_to(commands)
    footprints.add_to(commands)
    given = vars(parser.parse_args(arguments))
    try:
        return given["run"](given)
    except (ValueError, OSError, ImportError) as error:
        print(f"jti: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"jti: stopped. {given['when_stopped']}", file=sys.stderr)
        return STOPPED


def _keep_compilations() -> None:
    """Turns on JAX's persistent cache, unless the user has set it up or has no folder for it."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        with suppress(OSError):
            folder = user_cache_path("jti", ensure_exists=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))


def command() -> int:
    """`main` as a process. After Ctrl-C, Python would wait for any compiled call under way."""
    _keep_compilations()
    if (status := main()) == STOPPED:
        sys.stdout.flush()
        os._exit(status)
    return status
