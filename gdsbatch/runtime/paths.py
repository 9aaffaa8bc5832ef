"""Paths as users give them."""

import errno
import os
from pathlib import Path

from gdsbatch.runtime.errors import InputError, cause


def user_path(given: object, name: str) -> Path:
    """`given` with `~` expanded. `name` says what it is for, as in "the output".

    The path need not exist, but one that no file could have is refused. `Path.exists` and
    `Path.resolve` raise other errors for those, such as a link that points at itself.
    """
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str):
        raise InputError(f"{name} must be a path, not {type(given).__name__}")
    if not text:
        raise InputError(f"{name} is an empty path")
    try:
        text = os.path.expanduser(text)
        os.stat(text)
    except ValueError as error:
        raise InputError(f"{name} cannot be {text!r}: {error}") from None
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            raise InputError(f"{name} cannot be {text}: {cause(error)}") from None
    return Path(text)
