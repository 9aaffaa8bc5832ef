"""Compressed HDF5 chunks, against h5py and hdf5plugin."""

import os
import struct

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gdsbatch
from gdsbatch import StorageError, to_numpy
from tests.arrays import TYPES, check_keys, counts, keys, stored, with_chunk

CODECS = {
    "bitshuffle-lz4": hdf5plugin.Bitshuffle(),
    "bitshuffle-zstd": hdf5plugin.Bitshuffle(cname="zstd", nelems=64),
    "bitshuffle": hdf5plugin.Bitshuffle(cname="none", nelems=48),
    "bitshuffle-checked": {**hdf5plugin.Bitshuffle(), "fletcher32": True},
    "bitshuffle-large": hdf5plugin.Bitshuffle(nelems=1 << 16),
    "lz4": hdf5plugin.LZ4(),
    "lz4-blocks": hdf5plugin.LZ4(nbytes=500),
    "gzip": {"compression": "gzip"},
    "gzip-shuffled": {"compression": "gzip", "shuffle": True},
    "zstd": hdf5plugin.Zstd(),
    "blosc": hdf5plugin.Blosc(),
    "bzip2": hdf5plugin.BZip2(),
    "lzf": {"compression": "lzf"},
    "fletcher32": {"fletcher32": True},
}
BITSHUFFLE = CODECS["bitshuffle-lz4"]


@st.composite
def chunked(draw):
    shape = draw(st.lists(st.integers(1, 7), min_size=1, max_size=4))
    shape[-1] *= draw(st.sampled_from([1, 7, 130]))
    chunks = draw(st.tuples(*(st.integers(-(-n // 3), n) for n in shape)))
    return tuple(shape), chunks, draw(st.sampled_from(TYPES))


@pytest.mark.parametrize("codec", CODECS)
@settings(max_examples=15)
@given(layout=chunked(), draws=st.data())
def test_every_codec_type_and_chunk_shape_equals_h5py(tmp_path, device, codec, layout, draws):
    shape, chunks, dtype = layout
    path = stored(tmp_path / "a.h5", counts(shape, dtype), chunks=chunks, **CODECS[codec])
    check_keys(path, [(), draws.draw(keys(shape))], device=device)


@settings(max_examples=60)
@given(layout=chunked(), draws=st.data())
def test_any_keys_of_bitshuffle_are_decoded_block_by_block(
    tmp_path, decoder, whole_decodes, layout, draws
):
    shape, chunks, dtype = layout
    codec = hdf5plugin.Bitshuffle(nelems=draws.draw(st.sampled_from([0, 8, 72, 1024])))
    path = stored(tmp_path / "a.h5", counts(shape, dtype), chunks=chunks, **codec)
    whole_decodes.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "gdsbatch.read.window._FIRST_WINDOW", draws.draw(st.sampled_from([1, 1 << 26]))
        )
        patch.setattr(
            "gdsbatch.formats.codecs.framing._MOST_MARKS", draws.draw(st.sampled_from([9, 9999]))
        )
        check_keys(path, draws.draw(st.lists(keys(shape), min_size=1, max_size=6)), device=decoder)
    assert not whole_decodes or np.prod(chunks) < 8


def test_a_real_detector_frame(data, decoder, whole_decodes):
    path = data / "detector-frame/bitshuffle.h5"
    with h5py.File(path) as file, gdsbatch.open(path, "/entry/data/data", device=decoder) as array:
        assert array[0, 1372, 613] == 922
        # The last rows hold the elements that are left over.
        for key in (np.s_[0, 2100:], np.s_[0, 500:700]):
            np.testing.assert_array_equal(to_numpy(array[key]), file["entry/data/data"][key])
        decoded = array.stats.decoded_on_gpu if decoder == "cuda" else array.stats.decoded_on_host
    assert 267 * 2070 * 4 < decoded < 275 * 2070 * 4
    assert not whole_decodes


@pytest.mark.parametrize("width", [2048, 2001])
def test_streaming_rows_of_bitshuffle_frames_reads_them_once_and_caches_nothing(
    tmp_path, route, cache, whole_decodes, width
):
    # The counts fall tenfold behind the sample, so that blocks differ in length.
    mean = 100 + 900 * np.abs(np.linspace(-1, 1, 1024))[:, None]
    values = np.random.default_rng(0).poisson(mean, (4, 1024, width)).astype("u2")
    path = stored(tmp_path / "a.h5", values, chunks=(1, 1024, width), **BITSHUFFLE)
    wanted = [np.s_[:, row : row + 16] for row in range(0, 1024, 16)]
    # As in a 7.5 GB scan under 2 GiB, a window is about a tenth of the rows.
    limit = values.nbytes // 4 + values[0].nbytes * (2 if route["device"] == "cuda" else 3)
    stats = check_keys(path, wanted, memory_limit=limit, **route)
    assert stats.transfers > 4 * 8
    assert stats.bytes_read < 1.1 * path.stat().st_size
    assert stats.decoded_on_host + stats.decoded_on_gpu < 1.04 * values.nbytes
    assert not whole_decodes
    assert not cache.exists()


@pytest.mark.gpu_quick
def test_rows_that_have_been_passed_once_are_fetched_alone(tmp_path, decoder):
    values = np.random.default_rng(0).poisson(100, (3, 400, 2048)).astype("u2")
    path = stored(tmp_path / "a.h5", values, chunks=(1, 400, 2048), **BITSHUFFLE)
    with gdsbatch.open(path, device=decoder) as array:
        np.testing.assert_array_equal(to_numpy(array[:, 200]), values[:, 200])
        first = array.stats
        np.testing.assert_array_equal(to_numpy(array[:, 120:124]), values[:, 120:124])
        assert first.bytes_read < 0.55 * path.stat().st_size
        assert first.decoded_on_host + first.decoded_on_gpu == 3 * 8192
        assert array.stats.bytes_read - first.bytes_read <= 3 * 4 * 4096


def test_chunks_written_directly_in_other_block_sizes_or_unfiltered(tmp_path, decoder):
    values = counts((4, 30, 500))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = {"data": values, "chunks": (1, 30, 500)}
        dataset = file.create_dataset("data", **options, **BITSHUFFLE)
        other = file.create_dataset("other", **options, **hdf5plugin.Bitshuffle(nelems=256))
        for frame in (0, 3):
            dataset.id.write_direct_chunk(
                (frame, 0, 0), other.id.read_direct_chunk((frame, 0, 0))[1]
            )
        dataset.id.write_direct_chunk((2, 0, 0), values[2].tobytes(), filter_mask=1)
    with gdsbatch.open(tmp_path / "a.h5", "data", device=decoder) as array:
        np.testing.assert_array_equal(to_numpy(array[:, 20:]), values[:, 20:])


def test_a_block_stored_in_exactly_its_own_size_is_not_taken_for_raw(
    tmp_path, decoder, whole_decodes
):
    values = np.random.default_rng(0).integers(0, 256, (1, 400, 64), "u1")
    # With a bit plane partly empty, a few blocks shrink by just what LZ4 adds.
    values[0][np.arange(64) < np.arange(400)[:, None] % 65] &= 0xF7
    path = stored(
        tmp_path / "a.h5", values, chunks=values.shape, **hdf5plugin.Bitshuffle(nelems=64)
    )
    with h5py.File(path) as file:
        chunk, at, lengths = file["data"].id.read_direct_chunk((0, 0, 0))[1], 12, []
    while at < len(chunk):
        lengths.append(int.from_bytes(chunk[at : at + 4]))
        at += 4 + lengths[-1]
    assert 64 in lengths
    check_keys(path, [()], device=decoder)
    assert not whole_decodes


def test_a_virtual_dataset_of_bitshuffle_files_is_read_by_blocks(tmp_path, device, whole_decodes):
    values, layout = counts((6, 20, 700)), h5py.VirtualLayout((6, 20, 700), "u2")
    for first in (0, 3):
        path = stored(
            tmp_path / f"{first}.h5", values[first : first + 3], chunks=(1, 20, 700), **BITSHUFFLE
        )
        layout[first : first + 3] = h5py.VirtualSource(path, "data", (3, 20, 700))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    check_keys(tmp_path / "a.h5", [np.s_[:, 11], np.s_[::-1, :5]], device=device)
    assert not whole_decodes


def patched(at, form, change):
    def patch(chunk):
        struct.pack_into(form, chunk, at, change(struct.unpack_from(form, chunk, at)[0]))
        return chunk

    return patch


@pytest.mark.parametrize(
    "change",
    [
        lambda chunk: chunk[:-1],
        lambda chunk: chunk[:7],
        lambda chunk: chunk + b"more",
        patched(0, ">Q", lambda total: total - 16),
        patched(0, ">Q", lambda total: 1 << 62),
        patched(8, ">I", lambda block: 0),
        patched(8, ">I", lambda block: block // 2),
        patched(12, ">I", lambda length: length + 1),
        patched(12, ">I", lambda length: 0),
        patched(12, ">I", lambda length: (1 << 32) - 1),
    ],
)
def test_broken_framing_names_the_file_and_frame(tmp_path, decoder, change):
    values = counts((4, 9, 1001))
    path = with_chunk(tmp_path / "a.h5", values, BITSHUFFLE, change)
    with gdsbatch.open(path, device=decoder) as array:
        with pytest.raises(StorageError, match=r"a\.h5: the chunk of frame 2 .* is damaged"):
            array[...]
        np.testing.assert_array_equal(to_numpy(array[[0, 1, 3]]), values[[0, 1, 3]])


@pytest.mark.parametrize("codec", CODECS)
def test_a_chunk_cut_short_is_an_error_in_every_codec(tmp_path, decoder, codec):
    values = counts((4, 9, 1001)) // 4000
    path = with_chunk(tmp_path / "a.h5", values, CODECS[codec], lambda c: c[: len(c) * 2 // 3])
    with gdsbatch.open(path, device=decoder) as array, pytest.raises(StorageError, match="frame 2"):
        array[...]


@pytest.mark.parametrize("codec", ["gzip", "bzip2", "fletcher32", "bitshuffle-checked"])
def test_a_changed_value_fails_a_stored_checksum(tmp_path, decoder, codec):
    values = counts((4, 9, 1001))
    path = with_chunk(tmp_path / "a.h5", values, CODECS[codec], patched(900, "B", lambda b: b ^ 4))
    with h5py.File(path) as file:
        offset = file["data"].id.get_chunk_info(2).byte_offset
    message = f"a.h5.*frame 2 at offset {offset} is damaged"
    with gdsbatch.open(path, device=decoder) as array, pytest.raises(StorageError, match=message):
        array[...]


@pytest.mark.parametrize(
    "codec",
    [hdf5plugin.Bitshuffle(nelems=512), CODECS["lz4"], CODECS["gzip-shuffled"]],
    ids=["bitshuffle", "lz4", "gzip"],
)
def test_seeded_corruption_gives_the_librarys_values_or_an_error(tmp_path, decoder, codec):
    values, random = counts((3, 5, 1001)) // 999, np.random.default_rng(0)
    path = stored(tmp_path / "a.h5", values, chunks=(1, 5, 1001), **codec)
    with h5py.File(path) as file:
        chunk = file["data"].id.get_chunk_info(1)
    sound, refused = path.read_bytes(), 0
    for _ in range(100):
        path.write_bytes(sound)
        with path.open("r+b") as file:
            damage = random.choice([0, 255, *random.integers(0, 256, 2)], random.integers(1, 5))
            at = chunk.byte_offset + random.integers(chunk.size - 4)
            os.pwrite(file.fileno(), damage.astype("u1").tobytes(), at)
        try:
            with gdsbatch.open(path, device=decoder) as array:
                got = to_numpy(array[...])
        except StorageError:
            refused += 1
            continue
        # The library trusts the framing, so it is given only what has been found sound.
        with h5py.File(path) as file:
            np.testing.assert_array_equal(got, file["data"][...])
    # Only gzip has a checksum.
    assert 5 < refused < 95 or ("shuffle" in codec and refused > 90)
