"""Disk to disk: overlap, memory, steps, DMA eligibility and output safety."""

import json
import os
import threading
import time
import tracemalloc

import h5py
import numpy as np
import pytest
from scipy.ndimage import correlate1d

import recon
from gdsbatch import InputError, StorageError
from gdsbatch.runtime.device import Device, device_of
from recon import Step
from tests.commands import limit_named_by
from tests.doubles import FAILED
from tests.truth import counts_scan, read_volume, relative_error, write_scan

both_formats = pytest.mark.parametrize("name", ["out.h5", "out"])
CENTER = {"center": 66.25}
CONE = {"source_to_axis": 300, "source_to_detector": 600, "pixel_size": 1, "angles": "0:360"}


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    datasets = counts_scan(views=120, rows=70, columns=131, center=66.25, dtype="u2")
    return write_scan(tmp_path_factory.mktemp("scan") / "scan.h5", **datasets)


@pytest.fixture(scope="module")
def expected(scan):
    return recon.reconstruct(scan, device="cpu", **CENTER).volume


@both_formats
@pytest.mark.parametrize("limit", [None, pytest.param("8MiB", marks=pytest.mark.gpu_quick), "3MiB"])
def test_the_result_is_the_same_on_every_route_and_limit(
    scan, expected, tmp_path, route, name, limit
):
    result = recon.reconstruct(scan, tmp_path / name, memory_limit=limit, **CENTER, **route)
    assert relative_error(read_volume(tmp_path / name), expected) < 1e-5
    assert (result.engine, result.shape, result.volume) == (route["engine"], (70, 131, 131), None)
    assert expected.nbytes <= result.bytes_written < 1.1 * expected.nbytes
    assert (result.gds == "off") == (route["engine"] == "posix" or route["device"] == "cpu")


@both_formats
@pytest.mark.parametrize("options", [{}, {"size": 128}, {"memory_limit": "3MiB"}])
def test_the_bytes_could_move_by_dma(scan, tmp_path, cufile_double, name, options):
    result = recon.reconstruct(scan, tmp_path / name, device="cpu", engine="cufile", **options)
    assert cufile_double.eligible["read"] >= 0.99 * result.bytes_read > 120 * 70 * 131 * 2
    assert cufile_double.eligible["write"] >= 0.99 * result.bytes_written > 70 * 127 * 127 * 4


def test_each_input_byte_is_read_once(tmp_path):
    datasets = counts_scan(views=24, rows=256, columns=1024, center=512, dtype="u2")
    scan = write_scan(tmp_path / "a.h5", **datasets)
    result = recon.reconstruct(
        scan, tmp_path / "b.h5", center=512, size=32, memory_limit="32MiB", device="cpu"
    )
    assert result.transfers > 24
    assert 0.99 * scan.stat().st_size < result.bytes_read < 1.05 * scan.stat().st_size


def test_a_read_and_a_write_are_in_flight_while_computing(scan, expected, tmp_path, gated):
    overlapped, computing = threading.Event(), threading.Event()

    def step(block, rows):
        # Everything that is submitted from now on is held, until both kinds have been seen.
        if not overlapped.is_set() and rows.start:
            computing.set()
            deadline = time.monotonic() + 0.3
            while time.monotonic() < deadline and not overlapped.is_set():
                if {entry.write for entry in gated.held} == {False, True}:
                    overlapped.set()
                time.sleep(0.001)
            computing.clear()
        return block

    # Outside the step, entries are slow rather than stuck, so that the job can go on.
    first_seen = {}

    def holds(entry):
        waited = time.monotonic() - first_seen.setdefault(entry, time.monotonic())
        return not overlapped.is_set() and (computing.is_set() or waited < 0.05)

    gated.holds = holds
    options = {"device": "cpu", "engine": "posix", "memory_limit": "4MiB", "steps": [Step(step)]}
    recon.reconstruct(scan, tmp_path / "a.h5", **options, **CENTER)
    assert overlapped.is_set()
    assert relative_error(read_volume(tmp_path / "a.h5"), expected) < 1e-5


class Peak:
    """The most memory held on a device: NumPy's or CuPy's own, and staging."""

    def __init__(self, device, monkeypatch):
        self.staging, self.pool, self._is_gpu = [0], 0, device == "cuda"
        allocate = Device.aligned_bytes
        monkeypatch.setattr(
            Device, "aligned_bytes", lambda d, n: self.staging.append(n) or allocate(d, n)
        )

    def of(self, work):
        # This loads what is loaded once. The CPU keeps nothing that depends on the job's size.
        work(**{} if self._is_gpu else {"slices": "6:8"})
        self.staging[:] = [0]
        if not self._is_gpu:
            tracemalloc.start()
            work()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            return peak + sum(self.staging)
        import cupy

        pool, totals = cupy.get_default_memory_pool(), []

        class Hook(cupy.cuda.MemoryHook):
            def malloc_postprocess(self, **_):
                totals.append(pool.total_bytes())

        pool.free_all_blocks()
        before = pool.total_bytes()
        with Hook():
            work()
        return max(totals) - before + sum(self.staging)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("limit", [18 << 20, 40 << 20])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"algorithm": "direct"},
        {"bin": 2, "detector_roll": 1},
        {"steps": [Step(lambda b, r: b + 0, margin=3)]},
        CONE,
        {"rings": "all", "zingers": 0.2, "dtype": "uint16", "output_range": "0:1"},
        {
            "phase": "paganin",
            "energy": 25,
            "pixel_size": 0.002,
            "propagation_distance": 20,
            "delta_beta": 30,
        },
    ],
    ids=["fourier", "direct", "bin and roll", "step", "cone", "rings", "paganin"],
)
def test_the_measured_peak_is_within_the_limit(tmp_path, monkeypatch, device, limit, options):
    # On the CPU the small limit makes thin slabs, and a few rows are enough for several.
    rows = 16 if (device, limit) == ("cpu", 18 << 20) else 48
    scan = write_scan(tmp_path / "a.h5", **counts_scan(256, rows, 256, center=128, dtype="u2"))
    settings = {
        "center": 128,
        "device": device,
        "memory_limit": limit,
        "overwrite": True,
        **options,
    }
    peak = Peak(device, monkeypatch).of(
        lambda **part: recon.reconstruct(scan, tmp_path / "b.h5", **settings, **part)
    )
    assert 0.3 * limit < peak <= limit


@pytest.mark.parametrize("options", [{}, CONE])
def test_a_limit_too_small_names_one_that_works(scan, tmp_path, device, options):
    settings = {"device": device, "slices": "30:33", **CENTER, **options}
    with pytest.raises(InputError, match="too small") as refused:
        recon.reconstruct(scan, tmp_path / "a.h5", memory_limit="100KiB", **settings)
    assert not os.listdir(tmp_path)
    needed = limit_named_by(refused.value)
    recon.reconstruct(scan, tmp_path / "a.h5", memory_limit=needed, **settings)
    assert relative_error(
        read_volume(tmp_path / "a.h5"), recon.reconstruct(scan, **settings).volume
    ) < (1e-4 if options and device == "cuda" else 1e-5)


def test_a_volume_too_big_for_memory_is_refused():
    scan = recon.Scan(
        np.broadcast_to(np.float32(0), (9, 30000, 30000)), "0:180", values="attenuation"
    )
    with pytest.raises(InputError, match="give an output path"):
        recon.reconstruct(scan, center=15000)


@pytest.mark.parametrize(("slices", "limit"), [(np.s_[:], None), (np.s_[1:45], "12MiB")])
def test_steps_get_their_margins_from_real_rows(scan, device, slices, limit):
    def blur(block, rows):
        """Over 11 rows, in place, with the edge rows repeated."""
        assert block.dtype == np.float32
        assert device_of(block).is_gpu == (device == "cuda")
        index = np.clip(np.arange(len(rows))[:, None] + np.arange(-5, 6), 0, len(rows) - 1)
        block[...] = sum(block[:, column] for column in index.T) / 11
        return block

    def by_row(block, rows):
        return block * device_of(block).xp.asarray(rows)[:, None]

    steps = [Step(by_row), Step(blur, margin=5), Step(blur, stage="transmission", margin=5)]
    ours = recon.reconstruct(
        scan, steps=steps, slices=slices, memory_limit=limit, device=device, **CENTER
    ).volume
    with h5py.File(scan) as file:
        frames, flat, dark = (
            file["exchange"][n][...] * 1.0 for n in ("data", "data_white", "data_dark")
        )
    blurred = correlate1d(
        (frames - dark[0]) / (flat[0] - dark[0]), np.ones(11) / 11, 1, mode="nearest"
    )
    rows = correlate1d(
        -np.log(blurred) * np.arange(70)[:, None], np.ones(11) / 11, 1, mode="nearest"
    )
    assert relative_error(ours, recon.fbp(rows, "0:180", **CENTER)[slices]) < 1e-5


def test_bad_steps(scan, tmp_path):
    for step in (Step(lambda block, rows: None), Step(lambda block, rows: block[:, :, 1:])):
        with pytest.raises(InputError, match="must return a block"):
            recon.reconstruct(scan, tmp_path / "a.h5", steps=[step], **CENTER)
    with pytest.raises(ZeroDivisionError):
        recon.reconstruct(
            scan, tmp_path / "a.h5", steps=[Step(lambda block, rows: 1 / 0)], **CENTER
        )
    assert not os.listdir(tmp_path)
    for keywords in ({"stage": "late"}, {"margin": -1}, {"margin": 0.5}):
        with pytest.raises(InputError):
            Step(print, **keywords)
    with pytest.raises(InputError, match="list of Step"):
        recon.reconstruct(scan, steps=[print])


def test_outputs_record_how_they_were_made(scan, tmp_path):
    options = {
        "slices": "10:12",
        "region": "5:25,30:60",
        "pixel_size": "2um",
        "filter": "hann",
        **CENTER,
    }
    recon.reconstruct(scan, tmp_path / "out", **options)
    assert sorted(os.listdir(tmp_path / "out")) == [
        "gdsbatch.json",
        "slice_00010.tif",
        "slice_00011.tif",
    ]
    record = json.loads((tmp_path / "out/gdsbatch.json").read_text())
    assert (record["source"], record["units"], record["voxel_size"]) == (str(scan), "1/mm", 0.002)
    assert record["origin"] == pytest.approx(np.array([10 - 34.5, 65 - 5, 30 - 65]) * 0.002)
    recon.reconstruct(scan, tmp_path / "again.h5", **record["options"])
    np.testing.assert_array_equal(read_volume(tmp_path / "again.h5"), read_volume(tmp_path / "out"))
    with h5py.File(tmp_path / "again.h5") as file:
        assert json.loads(file.attrs["options"]) == record["options"]
        assert set(file.attrs) == set(record)


@both_formats
def test_an_output_is_never_replaced_by_some_of_its_slices(scan, expected, tmp_path, name):
    recon.reconstruct(scan, tmp_path / name, slices="5:9", **CENTER)
    with pytest.raises(InputError, match="holds slices 5:9"):
        recon.reconstruct(scan, tmp_path / name, slices="6:9", overwrite=True, **CENTER)
    recon.reconstruct(scan, tmp_path / name, slices="4:9", overwrite=True, **CENTER)
    assert relative_error(read_volume(tmp_path / name), expected[4:9]) < 1e-5


def test_no_input_can_be_the_output(tmp_path):
    datasets = counts_scan()
    scan, flats = (
        write_scan(tmp_path / "a.h5", **datasets),
        write_scan(tmp_path / "b.h5.partial", **datasets),
    )
    (tmp_path / "link.h5").symlink_to(scan)
    os.link(scan, tmp_path / "hard.h5")
    for name in ("a.h5", "link.h5", "hard.h5", "b.h5"):
        with pytest.raises(InputError, match="would replace the input"):
            recon.reconstruct(scan, tmp_path / name, flats=flats, overwrite=True)
    np.testing.assert_array_equal(read_volume(scan), datasets["data"])


@pytest.mark.parametrize("opcode", [0, 1])
def test_a_failed_transfer_fails_the_run_and_publishes_nothing(
    scan, tmp_path, cufile_double, opcode
):
    cufile_double.fault = lambda o, offset, size: (
        (FAILED, -5) if o == opcode and 10**6 < offset < 2 * 10**6 else None
    )
    with pytest.raises(StorageError, match=r"offset \d+ of .*\.h5.*Input/output"):
        recon.reconstruct(
            scan, tmp_path / "a.h5", device="cpu", engine="cufile", memory_limit="3MiB", **CENTER
        )
    assert set(os.listdir(tmp_path)) <= {"a.h5.partial", "a.h5.journal"}
    assert not cufile_double.buffers


def test_an_input_that_changes_is_noticed_before_the_rename(tmp_path):
    scan = write_scan(tmp_path / "a.h5", **counts_scan())
    step = Step(lambda block, rows: os.utime(scan, (1, 1)) or block)
    with pytest.raises(StorageError, match="changed"):
        recon.reconstruct(scan, tmp_path / "b.h5", center=33, steps=[step])
    assert os.listdir(tmp_path) == ["a.h5"]
