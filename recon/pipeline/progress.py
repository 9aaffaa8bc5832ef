"""The progress bar, in a terminal or a notebook."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gdsbatch.toolkit import lazy_module

rich_console, rich_progress = lazy_module("rich.console"), lazy_module("rich.progress")

# A function that is told how many slices' worth of work has just been finished.
Advance = Callable[[float], None]

_NOTEBOOK_INTERVAL = 0.2


def no_progress(_: float) -> None:
    """The `Advance` of a run that shows no bar."""


@contextmanager
def progress(total: int, is_quiet: bool, done: int = 0) -> Iterator[Advance]:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not is_quiet and hasattr(shell, "kernel"):
        yield _in_notebook(total, done)
        return
    if is_quiet or not sys.stderr.isatty():
        yield no_progress
        return
    columns = *rich_progress.Progress.get_default_columns(), rich_progress.MofNCompleteColumn()
    console = rich_console.Console(stderr=True)
    with rich_progress.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("slices", total=total, completed=done)
        yield lambda slices: bar.advance(task, slices)


def _in_notebook(total: int, done: float) -> Advance:
    """Plain HTML, which needs no widget extension."""

    def bar() -> dict[str, str]:
        text = f"{done:.0f}/{total} slices"
        html = f'<progress value="{done:.0f}" max="{total}"></progress> {text}'
        return {"text/html": html, "text/plain": text}

    handle = sys.modules["IPython"].display.display(bar(), raw=True, display_id=True)
    shown = time.monotonic()

    def advance(slices: float) -> None:
        nonlocal done, shown
        done += slices
        if time.monotonic() - shown > _NOTEBOOK_INTERVAL or done > total - 0.5:
            handle.update(bar(), raw=True)
            shown = time.monotonic()

    return advance
