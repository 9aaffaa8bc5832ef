"""What both commands share: the log, messages on standard error, signals and exit codes."""

import io
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

import click

from gdsbatch.runtime.errors import Error, InputError, as_flags, cause
from gdsbatch.runtime.lazy import lazy_module

logging = lazy_module("logging")

HELP = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
# After a signal, cleanup gets this long. Then the process exits at once, which is also safe for
# outputs.
_GRACE_SECONDS = 0.9
# The longest that a thread waits for the GIL after its transfer has ended. Python's default is 5
# ms.
_SWITCH_SECONDS = 2e-4
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Stopped(BaseException):
    """Raised on SIGINT or SIGTERM. As the stack unwinds, a job records its finished slices.

    Notes that are added to it on the way are printed.
    """


# The watching thread also needs it, if it forces the exit before the stack has unwound.
_stopped = _Stopped()


def _stop(number: int, _: object) -> NoReturn:
    for each in _SIGNALS:
        signal.signal(each, lambda *_: None)
    _stopped.args = (number,)
    raise _stopped


def _exit_now(number: int) -> NoReturn:
    """Exit at once, without joining threads or running destructors."""
    notes = getattr(_stopped, "__notes__", ())
    lines = [f"stopped by {signal.Signals(number).name}", *map(as_flags, notes), ""]
    os.write(2, os.fsencode("\n".join(lines)))
    os._exit(128 + number)


def _watch(signals: int) -> None:
    """Force an exit soon after a signal.

    Python runs signal handlers only in the main thread, which may be stuck in a C call.
    """
    while (number := os.read(signals, 1)[0]) not in _SIGNALS:
        pass
    time.sleep(_GRACE_SECONDS)
    _exit_now(number)


@contextmanager
def verbose_log(is_wanted: bool) -> Iterator[None]:
    """If `is_wanted`, show both packages' logs on standard error during the `with` block.

    An error from the block then keeps its whole traceback in a notebook.
    """
    with ExitStack() as undo:
        for name in ("gdsbatch", "recon") if is_wanted else ():
            logger, handler = logging.getLogger(name), logging.StreamHandler()
            handler.setFormatter(logging.Formatter("%(relativeCreated)6d ms %(name)s: %(message)s"))
            undo.callback(logger.setLevel, logger.level)
            undo.callback(logger.removeHandler, handler)
            logger.setLevel(logging.DEBUG)
            logger.addHandler(handler)
        try:
            yield
        except Error as error:
            error._is_verbose |= bool(is_wanted)
            raise


def warn(message: str) -> None:
    print(f"warning: {as_flags(message)}", file=sys.stderr)


def run(command: click.Command, name: str) -> NoReturn:
    """Exit with 0 when done, 1 for a failure, 2 for bad input, and 128 + N for signal N."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file's name that is not UTF-8 is printed as it is stored.
        sys.stdout.reconfigure(errors="surrogateescape")
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing)
    threading.Thread(target=_watch, args=(reading,), name="gdsbatch-stop", daemon=True).start()
    try:
        for number in _SIGNALS:
            signal.signal(number, _stop)
        command(prog_name=name)
    except _Stopped as stopped:
        sys.stdout.flush()
        _exit_now(stopped.args[0])
    except Error as error:
        lines = [f"error: {error}", *getattr(error, "__notes__", ())]
        print(*map(as_flags, lines), sep="\n", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except MemoryError as error:
        print(
            as_flags(f"error: out of memory ({cause(error)}); lower `memory_limit=`"),
            file=sys.stderr,
        )
        sys.exit(1)
    sys.exit(0)
