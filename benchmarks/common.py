"""What the studies share: x64, a description of the machine, and tables."""

import argparse
import os
import platform
import sys
import time
from pathlib import Path

import jax

# The studies start processes, which must be able to share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_enable_x64", True)

SCRATCH = Path(__file__).parent / "scratch"


def machine():
    device = jax.devices()[0]
    where = f"{os.cpu_count()} CPU cores ({platform.machine()})"
    if device.platform != "cpu":
        where = f"{jax.device_count()} × {device.device_kind}"
    return f"{where}, Python {sys.version.split()[0]}, JAX {jax.__version__}"


def parser_for(usage):
    return argparse.ArgumentParser(description=usage, formatter_class=argparse.RawTextHelpFormatter)


def timed(function, *args, **options):
    start = time.perf_counter()
    return function(*args, **options), time.perf_counter() - start


def print_header(*names):
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*cells):
    shown = [_formatted(cell) for cell in cells]
    print("| " + " | ".join(shown) + " |", flush=True)


def _formatted(cell):
    if not isinstance(cell, float):
        return str(cell)
    rounded = float(f"{cell:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:.3g}"
