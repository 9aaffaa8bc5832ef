"""Reads and writes keep the order of the caller's CUDA stream."""

import h5py
import numpy as np
import pytest

import gdsbatch
from tests.truth import read_volume

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("route", ["cuda-cufile", "cuda-kvikio", "cuda-posix"], indirect=True),
]


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture
def delay(cupy):
    """Keeps the current stream busy for some tens of milliseconds."""
    source = (
        'extern "C" __global__ void spin() { auto t = clock64(); while (clock64() - t < 6e7); }'
    )
    kernel = cupy.RawKernel(source, "spin")
    return lambda: kernel((1,), (1,), ())


def test_assignment_takes_its_snapshot_in_stream_order(tmp_path, route, cupy, delay):
    with (
        cupy.cuda.Stream(non_blocking=True),
        gdsbatch.create(tmp_path / "a.h5", (6, 301, 301), "f4", **route) as volume,
    ):
        source = cupy.zeros((301, 301), "f4")
        for number in range(6):
            delay()
            source.fill(number + 1)
            volume[number] = source
            source.fill(-1)
    assert (read_volume(tmp_path / "a.h5") == np.arange(1, 7)[:, None, None]).all()


def test_a_dropped_slab_is_not_refilled_under_a_slow_kernel(tmp_path, route, cupy, delay):
    values = np.random.default_rng(0).integers(0, 60000, (16, 128, 1024), "u2")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data"] = values
    with (
        cupy.cuda.Stream(non_blocking=True),
        gdsbatch.open(tmp_path / "a.h5", memory_limit="1MiB", **route) as array,
    ):
        copies = cupy.zeros(values.shape, "u2")
        for number, frame in enumerate(array):
            delay()
            copies[number] = frame
        np.testing.assert_array_equal(copies.get(), values)


def test_out_is_filled_after_the_work_queued_on_it(tmp_path, route, cupy, delay):
    (tmp_path / "a.bin").write_bytes(b"\x07" * 9000)
    with cupy.cuda.Stream(non_blocking=True):
        out = cupy.zeros(9000, "u1")
        delay()
        out.fill(1)
        gdsbatch.read_ranges(tmp_path / "a.bin", [0], [9000], out=out, **route)
        assert (out.get() == 7).all()
