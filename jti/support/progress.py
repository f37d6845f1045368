"""One line that shows the current estimate. It only reads a run, so it changes no number."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_INTERVAL = 0.1


def _in_notebook() -> bool:
    """A script can import IPython too, so this asks for a running kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Progress(ExitStack):
    """Shown in a terminal or a notebook, unless `shown` says otherwise."""

    def __init__(self, shown: bool | None) -> None:
        super().__init__()
        if not isinstance(shown, bool | None):
            raise ValueError(f"progress must be True, False or None, not {shown!r}.")
        self._in_notebook = _in_notebook()
        watched = self._in_notebook or (sys.stderr is not None and sys.stderr.isatty())
        self._shown = watched if shown is None else shown
        self._write: Callable[[str], Any] | None = None
        self._last = -float("inf")

    def show(self, describe: Callable[[], str]) -> None:
        if self._shown and time.monotonic() - self._last >= _INTERVAL:
            self._write = self._write or self._open()
            self._write(describe())
            self._last = time.monotonic()

    def _open(self) -> Callable[[str], Any]:
        if self._in_notebook:
            from IPython.display import display

            handle = display({"text/plain": ""}, raw=True, display_id=True)
            self.callback(handle.update, {"text/plain": ""}, raw=True)
            return lambda line: handle.update({"text/plain": line}, raw=True)
        from rich.console import Console
        from rich.text import Text

        console = Console(stderr=True)
        if not console.is_terminal:
            return lambda line: console.print(Text(line))
        status = self.enter_context(console.status(""))
        return lambda line: status.update(Text(line))


@contextmanager
def status(text: str, shown: bool | None) -> Iterator[None]:
    """Shows one fixed line while the block runs."""
    with Progress(shown) as display:
        display.show(lambda: text)
        yield
