"""Compressed Zarr volumes, read back by zarr."""

import errno
import os
import threading

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from ome_zarr_models.v05 import Image

import gdsbatch
from gdsbatch import InputError, StorageError, to_numpy
from gdsbatch.formats.codecs import blosc
from gdsbatch.formats.volumes.base import Description
from gdsbatch.runtime.device import CPU, choose_device
from gdsbatch.write.publishing import PendingOutput
from gdsbatch.write.writers import attach
from gdsbatch.write.writers.base import Share
from tests.arrays import counts, noise
from tests.emulation import with_kernels
from tests.truth import read_volume


def write(path, values, device="cpu", **options):
    with gdsbatch.create(path, values.shape, values.dtype, device=device, **options) as volume:
        for first in np.random.default_rng(0).permutation(range(0, len(values), 2)):
            volume[first : first + 2] = choose_device(device).put(values[first : first + 2])
    return path


def encoded(decoder, *slices):
    device = choose_device(decoder)
    chunks = device.xp.zeros((len(slices), blosc.room_on_gpu(slices[0].nbytes)), "u1")
    blosc.encode_on_gpu(device.put(np.stack(slices)), chunks)
    return [chunk[: blosc.stated_length(chunk.data)] for chunk in to_numpy(chunks)]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*/c.*"))


@pytest.mark.parametrize("dtype", ["u1", "i2", "f2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(3, 1, 1), (5, 601, 333)])
def test_every_level_equals_the_uncompressed_one(tmp_path, device, shape, dtype):
    values = np.random.default_rng(0).poisson(9, shape).astype(dtype)
    packed = write(tmp_path / "a.zarr", values, device, compress=True)
    plain = write(tmp_path / "b.zarr", values, device)
    np.testing.assert_array_equal(read_volume(packed), values, strict=True)
    ours, theirs = (zarr.open_group(each, mode="r") for each in (packed, plain))
    for level in Image.from_zarr(ours).attributes.ome.multiscales[0].datasets:
        np.testing.assert_array_equal(ours[level.path][...], theirs[level.path][...])
    with gdsbatch.open(packed, "0", device=device) as array:
        np.testing.assert_array_equal(to_numpy(array[...]), values)
    assert shape[1] == 1 or size_of(packed) < 0.6 * size_of(plain)


@settings(max_examples=25)
@given(
    dtype=st.sampled_from(["u2", "f2", "f4", "f8"]),
    count=st.sampled_from([100, 4096, 8192, 8200, 20001]),
    kind=st.integers(0, 9),
)
@with_kernels
def test_the_kernel_makes_chunks_that_blosc_decodes(decoder, dtype, count, kind):
    values = (counts(count, seed=kind) % 2000 // 3**kind).astype(dtype)
    chunk = encoded(decoder, values[: count // 8 * 8])[0]
    assert numcodecs.Blosc().decode(chunk) == values[: count // 8 * 8].tobytes()
    values[: count // 2] = 0
    chunk = encoded(decoder, values)[0]
    assert numcodecs.Blosc().decode(chunk) == values.tobytes()


@with_kernels
def test_a_slice_that_would_grow_is_stored_as_it_is_beside_others(decoder):
    rough = np.random.default_rng(0).integers(0, 1 << 16, 20001, "u2")
    slices = rough // 999, rough, rough // 99
    chunks = encoded(decoder, *slices)
    assert [numcodecs.Blosc().decode(each) for each in chunks] == [s.tobytes() for s in slices]
    assert len(chunks[0]) < len(chunks[2]) < len(chunks[1]) == blosc.HEADER + rough.nbytes


@with_kernels
@pytest.mark.parametrize("dtype", ["u2", "f2", "f4"])
@pytest.mark.gpu_quick
def test_the_kernel_compresses_a_noisy_slice_about_as_well_as_blosc(decoder, dtype):
    inside = np.hypot(*np.ogrid[-128:128, -128:128]) < 100
    values = 0.02 * inside + np.random.default_rng(0).normal(0, 3e-4, inside.shape)
    values = (values * 1e5 + 999 if dtype == "u2" else values).astype(dtype).reshape(-1)
    chunk = encoded(decoder, values)[0]
    assert len(chunk) < 1.1 * blosc.encode(values, np.empty(values.nbytes + blosc.HEADER, "u1"))


def test_values_that_do_not_compress_and_slices_never_written(tmp_path, device):
    values = np.random.default_rng(0).integers(0, 1 << 16, (3, 64, 64), "u2")
    with (
        pytest.warns(UserWarning, match="never written"),
        gdsbatch.create(
            tmp_path / "a.zarr", values.shape, "u2", compress=True, device=device
        ) as volume,
    ):
        volume[0] = 7
        volume[:2] = values[:2]
    values[2] = 0
    np.testing.assert_array_equal(read_volume(tmp_path / "a.zarr"), values)


@pytest.mark.parametrize(
    ("name", "shape", "limit", "message"),
    [
        ("a.h5", (2, 8, 8), None, "named .zarr"),
        ("a", (2, 8, 8), None, "named .zarr"),
        ("a.zarr", (2, 512, 512), "2MiB", "too small"),
        ("a.zarr", (1, 1 << 15, 1 << 14), "1TiB", "slices of up to"),
    ],
)
def test_refusals(tmp_path, name, shape, limit, message):
    with pytest.raises(InputError, match=message):
        gdsbatch.create(
            tmp_path / name, shape, "f4", compress=True, device="cpu", memory_limit=limit
        )
    assert not os.listdir(tmp_path)


def test_a_full_disk_leaves_the_old_volume(tmp_path, monkeypatch):
    values = noise((4, 40, 40))
    path = write(tmp_path / "a.zarr", values, compress=True)

    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwritev", refuse)
    with pytest.raises(StorageError, match=r"a\.zarr\.partial.*No space"):
        write(path, values + 1, compress=True, overwrite=True)
    np.testing.assert_array_equal(read_volume(path), values)
    assert os.listdir(tmp_path) == ["a.zarr"]


def test_a_writer_stuck_halfway_through_a_slice_spoils_nothing(tmp_path, monkeypatch):
    values, out = (
        noise((1, 200, 200)),
        PendingOutput(tmp_path / "a.zarr", overwrite=False, compress=True),
    )
    out.take()
    places, permit = out.create(Description(values.shape, values.dtype)), out.permit()
    punctual, late = (attach(places, CPU, "posix", 1 << 20, Share(range(1), permit)) for _ in "ab")
    punctual.write(0, values)
    punctual.flush()
    pwritev, is_stuck, may_go_on = os.pwritev, threading.Event(), threading.Event()

    def stick(descriptor, buffers, offset):
        written = pwritev(descriptor, [buffers[0][:4096]], offset)
        is_stuck.set()
        may_go_on.wait()
        return written

    monkeypatch.setattr(os, "pwritev", stick)
    monkeypatch.setattr("gdsbatch.write.publishing.FROZEN_SECONDS", 0.05)
    late.write(0, values // 2)
    is_stuck.wait()
    out.publish()
    may_go_on.set()
    with pytest.raises(StorageError):
        late.flush()
    punctual.close()
    late.close()
    np.testing.assert_array_equal(read_volume(out.path), values)
    assert not list(out.path.rglob("*.tmp"))


def test_a_blosc_chunk_cut_short_is_an_error(tmp_path):
    path = write(tmp_path / "a.zarr", noise((3, 99, 99)) // 99, compress=True)
    os.truncate(path / "0/c.1.0.0", 900)
    with gdsbatch.open(path, "0") as array, pytest.raises(StorageError, match="frame 1"):
        array[...]
