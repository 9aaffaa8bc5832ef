"""What every public function does around its work."""

import functools
import gc
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from gdsbatch.toolkit import console, notebook_traceback, user_path
from recon.scans.readers.export import settled_options
from recon.scans.scan import Scan
from recon.settings.config import parse_options

ScanOrPath = Scan | str | os.PathLike[str]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def entry_point(function: _Function) -> _Function:
    """Show the log if `verbose` is given, and free the job's memory if it is interrupted."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        is_verbose = parse_options({"verbose": keywords.get("verbose")}, ("verbose",)).get(
            "verbose"
        )
        try:
            with console.verbose_log(bool(is_verbose)):
                return function(*arguments, **keywords)
        except (KeyboardInterrupt, MemoryError) as error:
            # A notebook keeps the last traceback, and its frames would keep every buffer alive.
            traceback.clear_frames(error.__traceback__)
            error.__traceback__ = error.__context__ = None
            gc.collect()
            if (cupy := sys.modules.get("cupy")) and cupy.is_available():
                cupy.get_default_memory_pool().free_all_blocks()
            # A notebook then shows the user's line, and the notes that say what was kept.
            vars(error)["_render_traceback_"] = functools.partial(notebook_traceback, error)
            raise error from None

    return cast(_Function, call)


def parse_keywords(
    options: Mapping[str, Any], groups: tuple[str, ...], scan: object, steps: object = ()
) -> dict[str, Any]:
    """Parse a call's options. Its scan and steps may bring what its settings file cannot hold."""
    brought = [*scan._given] if isinstance(scan, Scan) else []
    has_steps = not isinstance(steps, list | tuple) or len(steps) > 0
    return parse_options(
        options, groups, brought + ["steps"] * has_steps, lambda: settled_for(scan)
    )


def settled_for(scan: object) -> set[str]:
    """The options whose work an exported scan records as done."""
    if isinstance(scan, Scan):
        return scan._source.exported.settled if scan._source.exported else set()
    is_path = isinstance(scan, str | os.PathLike)
    return settled_options(user_path(scan, "the scan")) if is_path else set()
