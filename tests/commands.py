"""Two ways to run `recon` and `gdsbatch` that spare the seconds a new interpreter takes to start.

`tests.truth.run` starts a new interpreter, for the few tests that are about that.
"""

import os
import re
import runpy
import sys
import warnings
from subprocess import CompletedProcess
from unittest import mock

import pytest
from click.testing import CliRunner

from gdsbatch import InputError
from gdsbatch.runtime import console
from gdsbatch.runtime.errors import as_flags


def refusal(pattern):
    """Expect an `InputError` whose message matches, as a command would print it: with flags."""
    return pytest.raises(InputError, check=lambda error: re.search(pattern, as_flags(str(error))))


def limit_named_by(error):
    """The memory limit that a refusal asks for."""
    return re.search(r"--memory-limit (\S+)", as_flags(str(error)))[1]


def _main(program, arguments):
    with mock.patch.object(sys, "argv", [program, *map(str, arguments)]):
        runpy.run_module(program, run_name="__main__")


def run_here(program, *arguments):
    """Run a command in this process, with its real exit code and messages but no signals."""
    interval = sys.getswitchinterval()
    with (
        mock.patch.object(console, "signal"),
        mock.patch.object(console, "_watch"),
        mock.patch.object(console, "os", **{"pipe.return_value": (None, None)}),
        warnings.catch_warnings(record=True) as warned,
        CliRunner().isolation() as (stdout, stderr, _),
    ):
        try:
            with pytest.raises(SystemExit) as ended:
                _main(program, arguments)
        finally:
            sys.setswitchinterval(interval)
        # Python would print these, but pytest keeps them for its summary.
        for each in warned:
            if issubclass(each.category, UserWarning | RuntimeWarning):
                print(each.message, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
        texts = stdout.getvalue().decode(), stderr.getvalue().decode()
    return CompletedProcess([program, *arguments], ended.value.code or 0, *texts)


def start_forked(children, program, *arguments, stderr, prepare=None):
    """Start a command in a process of its own, which calls `prepare` first. `stderr` is a path."""
    child = children.Process(
        target=_in_child, args=(program, arguments, stderr, prepare, dict(os.environ))
    )
    child.start()
    return child


def _in_child(program, arguments, stderr, prepare, environment):
    os.environ.update(environment)
    os.dup2(os.open(stderr, os.O_WRONLY | os.O_CREAT | os.O_NOCTTY), 2)
    if prepare:
        prepare()
    _main(program, arguments)
