"""What every public function does around its work."""

import functools
import gc
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

from gdsbatch.toolkit import console
from recon.scans.scan import Scan

ScanOrPath = Scan | str | os.PathLike[str]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def entry_point(function: _Function) -> _Function:
    """Show the log if `verbose` is given, and free the job's memory if it is interrupted."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            with console.verbose_log(keywords.get("verbose", False)):
                return function(*arguments, **keywords)
        except (KeyboardInterrupt, MemoryError) as error:
            # A notebook keeps the last traceback, and its frames would keep every buffer alive.
            traceback.clear_frames(error.__traceback__)
            error.__traceback__ = error.__context__ = None
            gc.collect()
            if (cupy := sys.modules.get("cupy")) and cupy.is_available():
                cupy.get_default_memory_pool().free_all_blocks()
            raise error from None

    return cast(_Function, call)
