"""Pointing errors and warnings at the user's own line, rather than into these packages."""

import linecache
import sys
import traceback
import warnings
from types import FrameType
from typing import Any

_NOT_THE_USERS = {"gdsbatch", "recon", "IPython", *sys.stdlib_module_names}


def _is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS


def warn_user(message: str) -> None:
    """Issue a `UserWarning` from the line that called into these packages, however deep we are."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    level = next((level for level, frame in enumerate(frames, 1) if _is_users(frame)), 2)
    warnings.warn(message, stacklevel=level)


def notebook_traceback(error: BaseException, is_whole: bool = False) -> list[str]:
    """What IPython shows for `error`: the user's own lines, the message and its notes.

    With `is_whole`, or after `%xmode Verbose`, it is IPython's usual traceback.
    """
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell and (is_whole or shell.InteractiveTB.mode == "Verbose"):
        return shell.InteractiveTB.structured_traceback(type(error), error, error.__traceback__)
    places = [
        _place(frame, number, shell)
        for frame, number in traceback.walk_tb(error.__traceback__)
        if _is_users(frame)
    ]
    message = type(error).__name__ + (f": {error}" if str(error) else "")
    return [*places, message, *getattr(error, "__notes__", ())]


def _place(frame: FrameType, number: int, shell: Any) -> str:
    file = frame.f_code.co_filename
    cell = shell and shell.compile.format_code_name(file)
    line = linecache.getline(file, number, frame.f_globals).strip()
    return f"{' '.join(cell or ('File', file))}, line {number}\n    {line}"
