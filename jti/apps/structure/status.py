"""A line that says what the work between the samplers' runs is doing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text


@contextmanager
def status(text: str, shown: bool | None) -> Iterator[None]:
    """Shows `text` and the time spent: by default, only in a terminal or a notebook."""
    console = Console(stderr=True)
    watched = console.is_terminal or console.is_jupyter
    if shown and not watched:
        console.print(Text(text))
    if shown is False or not watched:
        yield
        return
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True) as line:
        line.add_task(text, total=None)
        yield
