"""Iterative methods beyond memory, stopped and continued, and through every front end."""

import json
import logging
import os
import re
import signal
import weakref

import numpy as np
import pytest

import recon
from gdsbatch import InputError
from gdsbatch.runtime.device import Device
from gdsbatch.runtime.sizes import parse_size
from recon.algorithms.solvers.base import FieldKind, Solver
from recon.algorithms.solvers.tv import Tv
from recon.pipeline.iterative import state
from recon.pipeline.iterative.scratch import DiskField
from tests.commands import limit_named_by, refusal
from tests.recon.jobs.stopping import names_in
from tests.recon.pipeline.test_pipeline import Peak
from tests.truth import counts_scan, read_volume, relative_error, write_scan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# The volume takes 1.5 MiB.
TIGHT = {"memory_limit": "1400KiB"}
CONE = {"source_to_axis": 400, "source_to_detector": 800, "pixel_size": 1, "angles": "0:360"}
every_method = pytest.mark.parametrize("algorithm", ["sirt", "cgls", "tv"])


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    datasets = counts_scan(views=21, rows=170, columns=48, center=23.5, dtype="u2")
    return write_scan(tmp_path_factory.mktemp("scan") / "scan.h5", **datasets)


def run(scan, output=None, algorithm="tv", **options):
    return recon.reconstruct(
        scan, output, algorithm=algorithm, **{"center": 23.5, "iterations": 4} | options
    )


@every_method
@pytest.mark.parametrize("path", [{}, CONE], ids=["parallel", "cone"])
def test_a_limit_under_the_volume_changes_nothing(scan, tmp_path, device, algorithm, path):
    options = path | {"device": device, "iterations": 3}
    whole = run(scan, None, algorithm, **options)
    result = run(scan, tmp_path / "out.h5", algorithm, **options | TIGHT)
    assert whole.volume.nbytes > 1400 << 10
    assert relative_error(read_volume(tmp_path / "out.h5"), whole.volume) < 1e-4
    assert result.residuals == pytest.approx(whole.residuals, rel=1e-4)
    # These slices need no scratch file, since they can be solved a few at a time.
    is_apart = algorithm == "sirt" and not path
    assert any("scratch file" in note for note in result.notes) != is_apart
    assert names_in(tmp_path) == ["out.h5"]


@pytest.mark.parametrize("options", [
    {"axis_tilt": 15, "angles": "0:360", "bin": 2},
    {"pitch": 30, "angles": "0:600", "bin": 2, "slices": "20:60"},
    {"rings": "all", "zingers": 0.5, "detector_roll": 1, "bin": 2},
    {"phase": "paganin", "energy": 20, "propagation_distance": 50, "delta_beta": 100,
     "pixel_size": "3um", "bin": 2},
], ids=["tilted", "helix", "rings", "paganin"])  # fmt: skip
def test_the_advised_limit_works_for_paths_and_corrections(scan, tmp_path, device, options):
    options = options | {"iterations": 2, "device": device}
    with pytest.raises(InputError) as refused:
        run(scan, tmp_path / "out.npy", memory_limit="40KiB", **options)
    run(scan, tmp_path / "out.npy", memory_limit=limit_named_by(refused.value), **options)
    assert relative_error(np.load(tmp_path / "out.npy"), run(scan, **options).volume) < 1e-4


def test_every_engine_carries_the_scratch(scan, tmp_path, route):
    options = {"slices": "20:60", "iterations": 2, "scratch": tmp_path / "scratch"}
    result = run(scan, **options | TIGHT | route)
    assert any(f"scratch file in {tmp_path}/scratch" in note for note in result.notes)
    assert relative_error(result.volume, run(scan, **options).volume) < 1e-4
    assert names_in(tmp_path / "scratch") == []


@every_method
@pytest.mark.parametrize(("path", "limit"), [({}, 3 << 20), (CONE, 5 << 20)])
def test_the_memory_limit_holds(scan, tmp_path, device, monkeypatch, algorithm, path, limit):
    def work(**more):
        options = path | more | {"iterations": 1, "device": device, "overwrite": True}
        run(scan, tmp_path / f"{len(more)}.npy", algorithm, memory_limit=limit, **options)

    def count_live(chosen, size):
        """Rows are read in many turns, each with staging of its own."""
        live.append(size)
        weakref.finalize(array := allocate(chosen, size), live.remove, size)
        peak.staging[0] = max(peak.staging[0], sum(live))
        return array

    allocate, live = Device.aligned_bytes, []
    peak = Peak(device, monkeypatch)
    monkeypatch.setattr(Device, "aligned_bytes", count_live)
    assert 0.3 * limit < peak.of(work) <= limit


def interrupt(monkeypatch, after, *arguments, **options):
    iterate = Solver.iterate

    def stopping(solver):
        if solver.history.iterations == after:
            raise KeyboardInterrupt
        iterate(solver)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as stopped:
        patch.setattr(Solver, "iterate", stopping)
        patch.setattr(state, "_LEAST_SECONDS", 0)
        patch.setattr(state, "_SPACING", 0)
        run(*arguments, **options)
    return stopped.value


@every_method
@pytest.mark.parametrize(("before", "after"), [({}, TIGHT), (TIGHT, {})])
def test_a_stopped_job_continues_at_any_limit(
    scan, tmp_path, monkeypatch, device, algorithm, before, after
):
    output, options = tmp_path / "out.h5", CONE | {"slices": "70:100", "device": device}
    stopped = interrupt(monkeypatch, 3, scan, output, algorithm, **options | before)
    assert "3 iterations" in stopped.__notes__[0]
    result, whole = (
        run(scan, output, algorithm, **options | after),
        run(scan, None, algorithm, **options),
    )
    assert "continued after iteration 3" in result.notes
    assert relative_error(read_volume(output), whole.volume) < 1e-4
    assert result.residuals == pytest.approx(whole.residuals, rel=1e-4)
    assert names_in(tmp_path) == ["out.h5"]


@pytest.mark.parametrize(("is_state", "continues"), [(False, True), (True, False)])
def test_a_checkpoint_may_have_had_other_working_fields_but_no_other_state(
    scan, tmp_path, monkeypatch, is_state, continues
):
    output, options = tmp_path / "out.h5", {"slices": "0:4"}
    with monkeypatch.context() as patch:
        extra = {"other": FieldKind(False, is_state)}
        patch.setattr(Tv, "fields", extra | Tv.fields)
        interrupt(monkeypatch, 2, scan, output, **options)
    result = run(scan, output, **options)
    assert ("continued after iteration 2" in result.notes) == continues
    assert relative_error(read_volume(output), run(scan, **options).volume) < 1e-4


def _die_at_write(scan, output, number):
    """Die in the middle of an iteration, at this write of the volume after the first checkpoint."""
    write, count = DiskField.__setitem__, iter(range(number, -1, -1))

    def dying(field, key, values):
        write(field, key, values)
        if (
            field._layout.kind.is_state
            and os.path.exists(f"{output}.scratch.json")
            and not next(count)
        ):
            os.kill(os.getpid(), signal.SIGKILL)

    DiskField.__setitem__ = dying
    run(scan, output, slices="0:40", device="cpu", **TIGHT)


def test_a_kill_in_the_middle_of_an_iteration_spoils_nothing(scan, tmp_path, children):
    output = tmp_path / "out.h5"
    for number in (7, 50):
        child = children.Process(target=_die_at_write, args=(scan, output, number))
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL
    result = run(scan, output, slices="0:40", **TIGHT)
    assert any(note.startswith("continued after") for note in result.notes)
    assert relative_error(read_volume(output), run(scan, slices="0:40").volume) < 1e-4
    assert names_in(tmp_path) == ["out.h5"]


def test_a_restart_removes_the_old_scratch_wherever_it_is(scan, tmp_path, monkeypatch):
    output, options = tmp_path / "out.h5", {"slices": "0:4"}
    interrupt(monkeypatch, 2, scan, output, scratch=tmp_path / "fast", **options)
    assert len(names_in(tmp_path / "fast")) == 2
    with refusal("--regularization was not given, and is now 2"):
        run(scan, output, regularization=2, **options)
    assert len(names_in(tmp_path / "fast")) == 2
    recon.reconstruct(scan, output, center=23.5, restart=True, **options)
    assert (names_in(tmp_path), names_in(tmp_path / "fast")) == (["fast", "out.h5"], [])


def test_space_is_checked_first(scan, tmp_path, monkeypatch):
    monkeypatch.setattr(state, "free_space", lambda _: 1000)
    with refusal(r"scratch file needs .*--scratch"):
        run(scan, tmp_path / "out.h5", **TIGHT)
    assert names_in(tmp_path) == []
    result = run(scan, tmp_path / "out.h5", slices="0:2")
    assert any("will begin again" in note for note in result.notes)


def test_with_no_room_for_checkpoints_it_runs_without(scan, tmp_path, monkeypatch):
    options = {"slices": "20:60", "iterations": 2}
    (note,) = (n for n in run(scan, tmp_path / "a.h5", **options | TIGHT).notes if "keeps" in n)
    doubled = parse_size(re.findall(r"keeps (\S+)", note)[0])
    monkeypatch.setattr(state, "free_space", lambda _: doubled - 1)
    result = run(scan, tmp_path / "b.h5", **options | TIGHT)
    assert any("will begin again" in note for note in result.notes)
    assert relative_error(read_volume(tmp_path / "b.h5"), read_volume(tmp_path / "a.h5")) < 1e-4
    assert names_in(tmp_path) == ["a.h5", "b.h5"]


def test_the_command_reports_and_records_its_choices(scan, tmp_path, command):
    flags = "--algorithm tv --center 23.5 --slices 80:82 --no-nonnegative --dtype uint16 --json"
    ended = command("recon", "run", scan, "-o", tmp_path / "out.zarr", *flags.split())
    facts, record = json.loads(ended.stdout), recon.open_volume(tmp_path / "out.zarr").record
    assert (facts["algorithm"], record["options"]["nonnegative"]) == ("tv", False)
    assert facts["output_range"][0] < 0
    assert len(facts["residuals"]) == facts["iterations"] == record["iterations"] > 3
    assert facts["regularization"] == record["regularization"] > 0


def test_a_preview_sweeps_weights_and_methods(scan):
    options = {"center": 23.5, "algorithm": "tv", "iterations": 5}
    weak, strong = recon.preview(scan, sweep="regularization=0.1,8", **options).images
    assert np.abs(np.diff(strong)).sum() < 0.8 * np.abs(np.diff(weak)).sum()
    plain, solved = recon.preview(scan, sweep="algorithm=auto,tv", **options).images
    assert relative_error(plain, recon.reconstruct(scan, center=23.5).volume[85]) < 1e-5
    assert relative_error(solved, run(scan, slices="85:86", iterations=5).volume[0]) < 1e-5


def test_each_iteration_is_logged_with_its_residual(scan, caplog):
    with caplog.at_level(logging.INFO, "recon"):
        result = run(scan, slices="0:1", iterations=2)
    assert f"iteration 2 of 2, residual {result.residuals[1]:.4g}" in caplog.text
