"""The progress bar, in a terminal or a notebook."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol

from gdsbatch.toolkit import lazy_module

rich_console, rich_progress = lazy_module("rich.console"), lazy_module("rich.progress")

_NOTEBOOK_INTERVAL = 0.2


class Advance(Protocol):
    def __call__(self, slices: float, text: str = "", /) -> None:
        """This many slices' worth of work has been finished. `text` is shown for their count."""


def no_progress(slices: float, text: str = "") -> None:
    """The `Advance` of a run that shows no bar."""


def duration(seconds: float) -> str:
    """As "0.25 s", "42 s", "3 min 5 s" or "2 h 10 min"."""
    whole = round(seconds)
    if whole < 60:
        return f"{round(seconds, 2):.2g} s"
    if whole < 3600:
        return f"{whole // 60} min {whole % 60} s"
    return f"{whole // 3600} h {whole // 60 % 60} min"


class _Count:
    """The slices finished. Those from an earlier run say nothing of this run's speed."""

    def __init__(self, total: int, done: float) -> None:
        self.total, self.done, self._text = total, done, ""
        self._resumed, self._start = done, time.monotonic()

    def add(self, slices: float, text: str) -> None:
        self.done, self._text = self.done + slices, text or self._text

    @property
    def is_complete(self) -> bool:
        return self.done > self.total - (1e-6 if self._text else 0.5)

    def text(self, has_ended: bool = False) -> str:
        seconds = time.monotonic() - self._start
        counted = self._text or f"{self.done:.0f}/{self.total} slices"
        if self.is_complete or has_ended:
            ending = "in" if self.is_complete else "when stopped, after"
            return f"{counted} {ending} {duration(seconds)}"
        if self.done == self._resumed:
            return f"{counted}, estimating the time remaining"
        remaining = seconds * (self.total - self.done) / (self.done - self._resumed)
        roughly = "up to" if "at most" in counted else "about"
        return f"{counted}, {roughly} {duration(math.ceil(remaining))} remaining"


def progress(total: int, is_quiet: bool, done: int = 0) -> AbstractContextManager[Advance]:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not is_quiet and hasattr(shell, "kernel"):
        return _in_notebook(_Count(total, done))
    if is_quiet or not sys.stderr.isatty():
        return nullcontext(no_progress)
    return _in_terminal(_Count(total, done))


@contextmanager
def _in_terminal(count: _Count) -> Iterator[Advance]:
    columns = rich_progress.BarColumn(), rich_progress.TextColumn("{task.description}")
    console = rich_console.Console(stderr=True)
    with rich_progress.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(count.text(), total=count.total, completed=count.done)

        def advance(slices: float, text: str = "") -> None:
            count.add(slices, text)
            bar.update(task, completed=count.done, description=count.text())

        yield advance


@contextmanager
def _in_notebook(count: _Count) -> Iterator[Advance]:
    """Plain HTML, which needs no widget extension."""

    def bar(has_ended: bool = False) -> dict[str, str]:
        text = count.text(has_ended)
        html = f'<progress value="{count.done:.0f}" max="{count.total}"></progress> {text}'
        return {"text/html": html, "text/plain": text}

    handle = sys.modules["IPython"].display.display(bar(), raw=True, display_id=True)
    shown = -math.inf

    def advance(slices: float, text: str = "") -> None:
        nonlocal shown
        count.add(slices, text)
        if time.monotonic() - shown > _NOTEBOOK_INTERVAL:
            handle.update(bar(), raw=True)
            shown = time.monotonic()

    try:
        yield advance
    finally:
        handle.update(bar(has_ended=True), raw=True)
