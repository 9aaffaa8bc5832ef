"""How the tests of resuming run a job, and stop it."""

import json
from pathlib import Path

import pytest

import recon
from recon import Step
from tests.truth import OUTPUTS

ROWS = 120
# The limit makes slabs thin, so that a job has many moments to be stopped at.
OPTIONS = {"center": 16.25, "device": "cpu", "memory_limit": "760KiB"}
# For runs that need not be stopped, since thin slabs are slow.
ROOMY = {"memory_limit": None}
CONE = {"source_to_axis": 900, "source_to_detector": 1800, "pixel_size": 1, "angles": "0:360"}
every_format = pytest.mark.parametrize("name", OUTPUTS)


class Trigger:
    """A step that changes nothing, and calls `action` with each block's rows."""

    def __init__(self, action=None):
        self.actions = [action] if action else []

    def __getstate__(self):
        """The actions are no part of the job."""

    def __call__(self, block, rows):
        for action in self.actions:
            action(rows)
        return block


def attempt(scan, output, action=None, **options):
    return recon.reconstruct(scan, output, steps=[Step(Trigger(action))], **OPTIONS | options)


def interrupt(scan, output, at=30, **options):
    def stop(rows):
        if rows.stop > at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as raised:
        attempt(scan, output, stop, **options)
    assert not output.exists()
    return raised.value


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def slices_recorded(output):
    journal = Path(f"{output}.journal")
    spans = json.loads(journal.read_text())["done"] if journal.exists() else ()
    return sum(stop - start for start, stop in spans)
