"""The exceptions of both packages."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from gdsbatch.runtime.tracebacks import notebook_traceback


class Error(Exception):
    """The base of every error that gdsbatch and recon raise on purpose.

    A notebook shows its message and the user's own line, without the frames of these packages.
    """

    _is_verbose = False

    def _render_traceback_(self) -> list[str]:
        return notebook_traceback(self, self._is_verbose)


class InputError(Error, ValueError):
    """The input or an option is wrong. Nothing was changed."""


class StorageError(Error, OSError):
    """A read or a write failed."""


def as_flags(message: str) -> str:
    """A message as the command line shows it.

    Messages name options as Python keywords in backticks. Here `overwrite=True` becomes
    --overwrite, `memory_limit="2GiB"` becomes --memory-limit 2GiB, and `engine=` becomes --engine.
    """

    def flag(found: re.Match[str]) -> str:
        name = "-o" if found[1] == "output" else "--" + found[1].replace("_", "-")
        return name if found[2] in ("", "True") else name + " " + found[2].strip('"')

    return re.sub(r"`([a-z_]+)=([^`]*)`", flag, message)


def cause(error: BaseException) -> str:
    """The reason in an exception, without Python's `[Errno 5]` and file name around it."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


@contextmanager
def reported_as(
    kind: type[Error], action: str, caught: type[Exception] = OSError
) -> Iterator[None]:
    """Turn an operating-system error into `kind`, worded as "cannot <action>: <cause>"."""
    try:
        yield
    except Error:
        raise
    except caught as error:
        raise kind(f"cannot {action}: {cause(error)}") from error


def unreadable(path: object, kind: str) -> AbstractContextManager[None]:
    """Report whatever a format's library raises for a damaged file as bad input."""
    return reported_as(InputError, f"read {path} as {kind}", Exception)
