"""What both commands share: messages on standard error, and exit codes."""

import signal
import sys
from typing import NoReturn

import click

from gdsbatch.errors import Error, InputError, cause

HELP = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


class _Stopped(BaseException):
    """A signal asked the program to stop. Unwinding removes what it had begun."""


def _stop(number: int, _: object) -> NoReturn:
    raise _Stopped(number)


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def run(command: click.Command, name: str) -> NoReturn:
    """Exit with 0 when done, 1 for a failure, 2 for bad input, and 128 + N for signal N."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    try:
        command(prog_name=name)
    except _Stopped as stopped:
        print(f"stopped by {signal.Signals(stopped.args[0]).name}", file=sys.stderr)
        sys.exit(128 + stopped.args[0])
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except MemoryError as error:
        print(f"error: out of memory ({cause(error)}); lower --memory-limit", file=sys.stderr)
        sys.exit(1)
    sys.exit(0)
