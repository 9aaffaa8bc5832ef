"""What makes a stopped job another job: options, inputs, steps and corrections."""

import functools
import json
import os
import types

import h5py
import numpy as np
import pytest

import recon
from gdsbatch import InputError
from recon import Step
from recon.jobs import identity
from recon.jobs.step_state import doubt_about, state_of
from tests.commands import refusal
from tests.recon.jobs.stopping import (
    OPTIONS,
    ROOMY,
    ROWS,
    attempt,
    interrupt,
    slices_recorded,
)
from tests.truth import read_volume, relative_error


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"filter": "hann"}, "--filter was ramp, and is now hann"),
        ({"center": 17}, "--center was 16.25, and is now 17"),
        ({"slices": "0:80"}, "--slices was 0:120"),
        ({"angles": "0:181"}, "the angles"),
        ({"dark_value": 3}, "--dark-value"),
        ({"dtype": "float16"}, "--dtype"),
        ({}, "the input's projections"),
    ],
)
def test_another_job_is_refused_until_restart(scan, tmp_path, change, named):
    output = tmp_path / "out.h5"
    interrupt(scan, output)
    if not change:
        with h5py.File(scan, "r+") as file:
            file["exchange/data"][3, 5] //= 2
    journal = (tmp_path / "out.h5.journal").read_bytes()
    with refusal(f"{named}.*--restart"):
        attempt(scan, output, **change)
    assert (tmp_path / "out.h5.journal").read_bytes() == journal
    assert attempt(scan, output, restart=True, **ROOMY, **change).slices_resumed == 0
    fresh = recon.reconstruct(scan, **OPTIONS | change | ROOMY).volume
    assert relative_error(read_volume(output), fresh) < 1e-5


def test_a_changed_step_is_another_job(scan, tmp_path):
    def scaling(factor):
        def scale(block, rows):
            if rows.stop > 30:
                raise KeyboardInterrupt
            return block * factor

        return [Step(scale)]

    with pytest.raises(KeyboardInterrupt):
        recon.reconstruct(scan, tmp_path / "out.h5", steps=scaling(2), **OPTIONS)
    with pytest.raises(InputError, match="step 0 was"):
        recon.reconstruct(scan, tmp_path / "out.h5", steps=scaling(3), **OPTIONS)


@pytest.fixture
def revised(monkeypatch):
    """The revisions of the methods that every job uses."""
    revisions = {}
    monkeypatch.setattr(identity, "revisions_of", lambda selection: revisions)
    return revisions


@pytest.mark.parametrize(("before", "after"), [(0, 1), (1, 2), (2, 1), (1, 0)])
def test_slices_from_before_and_after_a_correction_are_not_mixed(
    scan, tmp_path, revised, before, after
):
    output = tmp_path / "out.h5"
    revised.update({"the edges are mended": before} if before else {})
    interrupt(scan, output)
    assert attempt(scan, output, dry_run=True).slices_resumed > 0
    revised.clear()
    revised.update({"the edges are mended": after} if after else {})
    with refusal(r"correction \(the edges are mended\).*--restart"):
        attempt(scan, output)
    assert slices_recorded(output) > 0
    assert attempt(scan, output, restart=True, **ROOMY).slices_resumed == 0


def correct_the_reader(monkeypatch, revisions):
    def corrected(scan, *arguments):
        return real(scan, *arguments) | revisions

    real = recon.Scan._reader_revisions
    monkeypatch.setattr(recon.Scan, "_reader_revisions", corrected)


@pytest.mark.filterwarnings("ignore:the detector's edges")
def test_a_job_has_the_revisions_of_only_what_it_uses(scan, tmp_path, monkeypatch):
    def revisions(name, **options):
        attempt(scan, tmp_path / name, slices="60:61", **ROOMY, **options)
        with h5py.File(tmp_path / name) as file:
            return json.loads(file.attrs["job"]).get("revisions", {})

    assert revisions("plain.h5") == {}
    assert any("rings" in name for name in revisions("rings.h5", rings="all"))
    correct_the_reader(monkeypatch, {"flips are applied": 3})
    assert revisions("reader.h5") == {"flips are applied": 3}


def test_a_corrected_reader_is_named_instead_of_the_angles_that_it_changes(
    scan, tmp_path, monkeypatch
):
    interrupt(scan, tmp_path / "out.h5")
    correct_the_reader(monkeypatch, {"the sense of the angles": 1})
    with refusal("partial was begun by .*the sense of the angles.*--restart"):
        attempt(scan, tmp_path / "out.h5", angles="180:0")
    with refusal("--filter was ramp.*the sense of the angles.*--restart"):
        attempt(scan, tmp_path / "out.h5", filter="hann")


def test_a_step_whose_state_has_changed_warns_on_every_later_run(scan, tmp_path, monkeypatch):
    def job(gain, stop_at, **options):
        gains = {"all": [np.float32(gain)]}

        def scale(block, rows):
            if rows.stop > int(os.environ["STOP_AT"]):
                raise KeyboardInterrupt
            return block * gains["all"][0]

        monkeypatch.setenv("STOP_AT", str(stop_at))
        return recon.reconstruct(scan, tmp_path / "a.h5", steps=[Step(scale)], **OPTIONS | options)

    with pytest.raises(KeyboardInterrupt):
        job(1, 20)
    same = job(1, ROWS, dry_run=True, strict=True)
    assert (same.slices_resumed > 0, same.warnings) == (True, [])
    with refusal("'gains' has changed.*--strict"):
        job(2, ROWS, strict=True)
    with pytest.warns(UserWarning, match="'gains' has changed"), pytest.raises(KeyboardInterrupt):
        job(2, 40)
    with pytest.warns(UserWarning, match="scale may not compute.*`restart=True`"):
        assert job(1, ROWS, **ROOMY).slices_resumed > same.slices_resumed


# Each defines `step`, which depends on VALUE by a way that the job's identity does not follow.
PROGRAMS = {
    "list": "held = [1, [VALUE]]\ndef step(b, r): return b * held[1][0]",
    "set": "held = {'a', 'b', 'c', VALUE}\ndef step(b, r): return b * max(held)",
    "array": "held = {0: np.full(3, VALUE)}\ndef step(b, r): return b * held[0]",
    "shape": "held = [np.ones(4).reshape(VALUE, -1)]\ndef step(b, r): return b * held[0]",
    "default": "def step(b, r, held=[VALUE]): return b * held[0]",
    "slice": "part = slice(VALUE)\ndef step(b, r): return b[part]",
    "helper": "def helper(b): return b * VALUE\ndef step(b, r): return helper(b)",
    "recursive": "def f(n): return f(n - 1) if n else VALUE\ndef step(b, r): return b * f(2)",
    "inner": "gain = VALUE\ndef step(b, r): return (lambda: b * gain)()",
    "attribute": "def step(b, r): return b * step.gain\nstep.gain = VALUE",
    "class": "class S:\n gain = VALUE\ndef step(b, r): return b * S.gain",
    "object": "class S:\n def __call__(s, b, r): return b\nstep = S()\nstep.held = {0: VALUE}",
    "method": "class S:\n gain = VALUE\n def go(s, b, r): return b * s.gain\nstep = S().go",
    "partial": "step = functools.partial(lambda b, r, held: b * held[0], held=[VALUE])",
    "cached": "@functools.cache\ndef f(): return VALUE\ndef step(b, r): return b * f()",
    "module": "own = types.ModuleType('own')\nown.gain = VALUE\ndef step(b, r): return own.gain",
    "generator": "noise = np.random.default_rng(VALUE)\ndef step(b, r): return noise.random()",
}


def step_in(program):
    names = {"__name__": "__main__", "np": np, "functools": functools, "types": types}
    exec(program, names)
    return Step(names["step"])


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_change_is_seen_wherever_a_step_keeps_it(program):
    first, same, other = (step_in(program.replace("VALUE", value)) for value in "112")
    stored = json.loads(json.dumps(state_of(first)))
    assert doubt_about(same, stored, state_of(same)) is None
    assert "has changed" in doubt_about(other, stored, state_of(other))
    # As from a journal that has no states.
    assert doubt_about(same, {}, state_of(same))


@pytest.mark.parametrize("held", ["__import__('threading').Lock()", "list(range(10**6))"])
def test_what_cannot_be_compared_is_always_in_doubt(held):
    step = step_in(f"held = {held}\ndef step(b, r): return held and b")
    assert "'held' has changed or cannot" in doubt_about(step, state_of(step), state_of(step))


def test_a_step_of_numbers_arrays_and_libraries_is_never_in_doubt():
    step = step_in(
        "from numpy import clip, exp\nfrom math import sqrt\ngain, flat = 2, np.ones(3)\n"
        "def step(b, r, n=(1, 'a'), m=None): return clip(exp(np.sin(b)) * gain / flat, 0, sqrt(2))"
    )
    assert doubt_about(step, {}, state_of(step)) is None
