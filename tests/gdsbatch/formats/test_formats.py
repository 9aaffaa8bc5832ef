"""Every input format against the array that was saved, through the engines."""

import json
import os
import struct

import h5py
import mrcfile
import numcodecs
import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from zarr import codecs

import gdsbatch
from gdsbatch import InputError, StorageError
from tests.arrays import few_open_files

VALUES = np.random.default_rng(0).integers(1, 4000, (12, 37, 50)).astype(np.uint16)
KEYS = [..., np.s_[:, 5:9], np.s_[3], np.s_[::-2, 30:, 1::3], np.s_[[7, 2, 3], :, 49]]


def check(path, expected=VALUES, engine="posix", device="cpu", **options):
    with gdsbatch.open(path, device=device, **options) as array:
        assert (array.shape, array.engine) == (expected.shape, engine)
        for key, got in zip(KEYS, array.stream(KEYS), strict=True):
            np.testing.assert_array_equal(gdsbatch.to_numpy(got), expected[key], strict=True)


def save_series(folder, names=None, values=VALUES, **options):
    folder.mkdir(exist_ok=True)
    names = names or [f"p_{n}.tif" for n in range(len(values))]
    for name, frame in zip(names, values, strict=True):
        tifffile.imwrite(folder / name, frame, **options)
    return folder


TIFFS = {
    "plain": {},
    "bigtiff": {"bigtiff": True},
    "big-endian strips": {"byteorder": ">", "rowsperstrip": 5},
    "tiles": {"tile": (16, 32)},
    "imagej": {"imagej": True},
    "imagej with one header": {"imagej": True, "truncate": True},
    "deflate": {"compression": "zlib", "rowsperstrip": 8, "predictor": True, "byteorder": ">"},
    "deflate tiles": {"compression": "zlib", "tile": (16, 16)},
}


@pytest.mark.parametrize("kind", TIFFS)
def test_tiff_stacks_and_series(tmp_path, device, kind):
    tifffile.imwrite(tmp_path / "a.tif", VALUES, **TIFFS[kind])
    check(tmp_path / "a.tif", device=device)
    check(save_series(tmp_path / "series", **TIFFS[kind]), device=device)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("compression", ["lzw", "zstd", "packbits", "lzma"])
def test_compressed_floating_point_tiffs(tmp_path, compression, order):
    values = VALUES / np.float32(7)
    options = {"compression": compression, "predictor": compression != "packbits"}
    tifffile.imwrite(tmp_path / "a.tif", values, rowsperstrip=10, byteorder=order, **options)
    check(tmp_path / "a.tif", values)


def test_tiffs_that_only_their_library_can_read_say_so(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", VALUES, compression="png")
    check(tmp_path / "a.tif", engine="tifffile")
    tifffile.imwrite(save_series(tmp_path / "b") / "p_3.tif", VALUES[3], compression="zlib")
    check(tmp_path / "b", engine="tifffile")


def test_one_frame_three_frames_and_colour(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", VALUES[0])
    tifffile.imwrite(tmp_path / "b.tif", VALUES[:3], photometric="rgb", planarconfig="separate")
    tifffile.imwrite(tmp_path / "c.tif", VALUES[:, :, :3], photometric="rgb")
    np.testing.assert_array_equal(gdsbatch.open(tmp_path / "a.tif", device="cpu")[4], VALUES[0, 4])
    np.testing.assert_array_equal(gdsbatch.open(tmp_path / "b.tif", device="cpu"), VALUES[:3])
    with pytest.raises(InputError, match="greyscale"):
        gdsbatch.open(tmp_path / "c.tif")


def test_an_imagej_stack_over_4_gib(tmp_path):
    shape = 600, 2048, 2048
    stack = tifffile.memmap(tmp_path / "a.tif", shape=shape, dtype="u2", imagej=True, truncate=True)
    stack[599, 2000, :50] = VALUES[0, 0]
    stack.flush()
    with gdsbatch.open(tmp_path / "a.tif", device="cpu") as array:
        assert array.shape == shape
        np.testing.assert_array_equal(array[599, 2000, :50], VALUES[0, 0])


@pytest.mark.parametrize("kind", ["plain", "tiles", "imagej with one header", "deflate"])
@pytest.mark.parametrize("kept", [0.5, 0.97])
def test_a_tiff_cut_short_is_refused(tmp_path, kind, kept):
    tifffile.imwrite(path := tmp_path / "a.tif", VALUES, **TIFFS[kind])
    os.truncate(path, int(kept * path.stat().st_size))
    with pytest.raises(InputError, match=r"a\.tif"):
        gdsbatch.open(path)


@pytest.mark.parametrize(
    "names",
    [
        [f"Scan é [1]_{n}.{'TIF' if n % 2 else 'tiff'}" for n in range(95, 107)],
        [f"t2_{n:03d}_{180 - 15 * n}.0deg.tif" for n in range(12)],
        [f"{5 * n}.tif" for n in range(12)],
    ],
)
def test_a_series_is_in_numeric_order_without_its_strays(tmp_path, names):
    folder = save_series(tmp_path / "my scan [2] ü", names)
    for stray in ("Thumbs.db", f"._{names[0]}", "notes.txt"):
        (folder / stray).write_bytes(b"junk")
    check(folder)
    check(folder / "*.[tT]*")
    tifffile.imwrite(folder / "Scan_180deg.tif", VALUES[0, :5])
    with pytest.warns(UserWarning, match="180deg"):
        check(folder)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: (d / "p_7.tif").unlink(), r"number 7 of p_\*\.tif is missing"),
        (lambda d: tifffile.imwrite(d / "p_0.tif", VALUES[0, 1:]), r"p_0\.tif is \(36, 50\)"),
        (lambda d: tifffile.imwrite(d / "p_2.tif", VALUES[0] / 2), r"p_2\.tif is .* float64"),
        (lambda d: tifffile.imwrite(d / "p_03.tif", VALUES[0]), "the same number"),
        (lambda d: (d / "p_4.tif").write_bytes(b""), r"p_4\.tif"),
        (lambda d: (d / "p_4.tif").rename(d / "p_4000000.tif"), "uneven"),
        (lambda d: save_series(d, [f"q_{n}.tif" for n in range(12)]), "more than one series"),
    ],
)
def test_a_flawed_series_names_the_file(tmp_path, spoil, message):
    spoil(save_series(tmp_path))
    with pytest.raises(InputError, match=message):
        gdsbatch.open(tmp_path)


def test_thousands_of_files_under_a_low_limit_on_open_files(tmp_path, route):
    values = np.arange(2000 * 6, dtype=np.uint16).reshape(2000, 2, 3)
    with few_open_files(200):
        with gdsbatch.create(tmp_path / "out", values.shape, values.dtype, **route) as volume:
            volume[:] = values
        with gdsbatch.open(tmp_path / "out", **route) as array:
            np.testing.assert_array_equal(array, values)


def test_npy_mrc_and_raw(tmp_path, device):
    np.save(tmp_path / "a.npy", VALUES.astype(">u2"))
    np.save(tmp_path / "b.npy", np.asfortranarray(VALUES))
    with mrcfile.new(tmp_path / "c.mrc", VALUES) as file:
        file.set_extended_header(np.zeros(123, "V1"))
    for name in ("a.npy", "b.npy", "c.mrc"):
        check(tmp_path / name, device=device)
    (tmp_path / "d.raw").write_bytes(b"head!" + VALUES.astype(">u2").tobytes())
    for shape in (VALUES.shape, (-1, 37, 50)):
        check(tmp_path / "d.raw", device=device, raw_shape=shape, raw_dtype=">u2", raw_offset=5)
    for number, frames in enumerate(np.split(VALUES, 4)):
        frames.tofile(tmp_path / f"e{number}.bin")
    check(tmp_path / "e*.bin", device=device, raw_shape=(37, 50), raw_dtype="u2")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`raw_shape="),
        ({"raw_shape": VALUES.shape}, "`raw_dtype=`"),
        ({"raw_shape": VALUES.shape, "raw_dtype": "u1"}, "44400 bytes.* 22200"),
        ({"raw_shape": (-1, 37, 51), "raw_dtype": "u2"}, "44400 bytes"),
        ({"raw_shape": (12, -37, 50), "raw_dtype": "u2"}, "positive"),
        ({"raw_shape": VALUES.shape, "raw_dtype": "sixteen"}, "`raw_dtype=`"),
    ],
)
def test_a_raw_file_must_match_its_description(tmp_path, options, message):
    VALUES.tofile(tmp_path / "a.raw")
    with pytest.raises(InputError, match=message):
        gdsbatch.open(tmp_path / "a.raw", **options)


ZARRS = {
    "plain": {"compressors": None},
    "default": {},
    "blosc big-endian": {
        "compressors": codecs.BloscCodec(),
        "serializer": codecs.BytesCodec(endian="big"),
    },
    "transposed": {"filters": [codecs.TransposeCodec(order=(1, 2, 0))], "compressors": None},
    "sharded": {"shards": (10, 32, 21), "compressors": None},
    "sharded gzip": {"shards": (5, 48, 63), "compressors": codecs.GzipCodec()},
    "version 2": {"zarr_format": 2, "compressors": None, "order": "F"},
    "version 2 filtered": {
        "zarr_format": 2,
        "filters": [numcodecs.Delta("u2")],
        "chunk_key_encoding": {"name": "v2", "separator": "/"},
    },
}


@pytest.mark.parametrize("kind", ZARRS)
def test_zarr(tmp_path, device, kind):
    values = VALUES.copy()
    values[:5, :16] = 7
    options = {"chunks": (5, 16, 21), "fill_value": 7, **ZARRS[kind]}
    zarr.create_array(tmp_path / "a.zarr", name="scan/views", data=values, **options)
    check(tmp_path / "a.zarr", values, device=device)
    check(tmp_path / "a.zarr/scan/views", values, device=device)
    with pytest.raises(InputError, match=r"`dataset=`: scan/views \(12, 37, 50\)"):
        gdsbatch.open(tmp_path / "a.zarr", "frames")


@pytest.mark.parametrize("kind", ["plain", "default", "sharded"])
def test_a_zarr_chunk_cut_short_is_named(tmp_path, kind):
    zarr.create_array(tmp_path, data=VALUES, chunks=(5, 16, 21), **ZARRS[kind])
    os.truncate(tmp_path / "c/1/0/1", 300)
    with pytest.raises((InputError, StorageError), match="c/1/0/1"):
        gdsbatch.open(tmp_path, device="cpu")[...]


def save_virtual(folder, keys, values=VALUES, **storage):
    layout = h5py.VirtualLayout(values.shape, values.dtype)
    for number, key in enumerate(keys):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            part = file.create_dataset("part", data=values[key], **storage)
            layout[key] = h5py.VirtualSource(f"{number}.h5", "part", part.shape)
    with h5py.File(folder / "v.h5", "w") as file:
        file.create_virtual_dataset("data", layout, fillvalue=9)
    return folder / "v.h5"


@pytest.mark.parametrize(
    ("keys", "storage", "engine"),
    [
        ([np.s_[:5], np.s_[5:]], {}, "posix"),
        (range(12), {}, "posix"),
        ([np.s_[n::3] for n in range(3)], {"chunks": (1, 37, 50), "compression": "gzip"}, "posix"),
        ([np.s_[:7], np.s_[7:]], {"chunks": (2, 10, 50)}, "posix"),
        ([np.s_[:, :20, :24], np.s_[:, 22:, :24], np.s_[:, :, 27:]], {}, "posix"),
        ([np.s_[:7], np.s_[7:]], {"chunks": (2, 37, 50), "compression": "gzip"}, "h5py"),
        ([np.s_[:7], np.s_[5:]], {}, "h5py"),
    ],
)
def test_virtual_datasets_are_read_from_their_sources(tmp_path, device, keys, storage, engine):
    path = save_virtual(tmp_path, keys, **storage)
    with h5py.File(path) as file:
        check(path, file["data"][...], engine, device)


@settings(max_examples=40)
@given(st.data())
def test_any_mosaic_equals_h5py(tmp_path_factory, draws):
    folder, layout = tmp_path_factory.mktemp("mosaic"), h5py.VirtualLayout(VALUES.shape, "u2")
    cut = draws.draw(st.integers(0, 2))
    edges = sorted(draws.draw(st.sets(st.integers(0, VALUES.shape[cut]), min_size=2, max_size=4)))
    chunks = draws.draw(st.none() | st.tuples(*(st.sampled_from([1, 4, n]) for n in VALUES.shape)))
    for number in range(len(edges) - 1):
        length = edges[number + 1] - edges[number]
        start = draws.draw(st.integers(0, VALUES.shape[cut] - length))
        source, target = (
            [slice(None)] * cut + [slice(a, a + length)] for a in (start, edges[number])
        )
        with h5py.File(folder / f"{number}.h5", "w") as file:
            part = file.create_dataset("part", data=VALUES + number, chunks=chunks)
            layout[tuple(target)] = h5py.VirtualSource(part)[tuple(source)]
    with h5py.File(folder / "v.h5", "w") as file:
        file.create_virtual_dataset("data", layout, fillvalue=9)
    with h5py.File(folder / "v.h5") as file:
        check(folder / "v.h5", file["data"][...])


@pytest.mark.parametrize("is_numbered", [False, True])
def test_unlimited_virtual_datasets(tmp_path, is_numbered):
    save_virtual(tmp_path, [np.s_[:6], np.s_[6:]] if is_numbered else [np.s_[::2], np.s_[1::2]])
    endless, settings = h5py.h5s.UNLIMITED, h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    space, source = (h5py.h5s.create_simple((n, 37, 50), (endless, 37, 50)) for n in (12, 6))
    if is_numbered:
        space.select_hyperslab((0, 0, 0), (endless, 1, 1), (6, 1, 1), (6, 37, 50))
        settings.set_virtual(space, b"%b.h5", b"part", source)
    for n in () if is_numbered else (0, 1):
        space.select_hyperslab((n, 0, 0), (endless, 1, 1), (2, 1, 1), (1, 37, 50))
        source.select_hyperslab((0, 0, 0), (1, 1, 1), None, (endless, 37, 50))
        settings.set_virtual(space, b"%d.h5" % n, b"part", source)
    with h5py.File(tmp_path / "u.h5", "w") as file:
        h5py.h5d.create(file.id, b"data", h5py.h5t.STD_U16LE, space, settings)
    check(tmp_path / "u.h5")


def test_absurd_and_circular_files_are_refused_without_allocating(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("many", (10**4,) * 3, "u2", chunks=(1, 1, 1))
        file.create_dataset("vast", (10**6,) * 3, "u2")
        file["loop"] = h5py.SoftLink("/loop")
        layout = h5py.VirtualLayout((4, 4), "u2")
        layout[:2], layout[2:] = (h5py.VirtualSource(".", "own", (4, 4))[:2] for _ in range(2))
        file.create_virtual_dataset("own", layout)
    for name, message in [("many", "limit"), ("vast", "limit"), ("own", "deep"), ("loop", "a.h5")]:
        with pytest.raises(InputError, match=message):
            gdsbatch.open(tmp_path / "a.h5", name)
    zarr.create_array(tmp_path / "b.zarr", shape=(10**5,) * 3, chunks=(1, 1, 9), dtype="u2")
    description = "ImageJ=1.5\nimages=4000000000\n"
    tifffile.imwrite(tmp_path / "c.tif", VALUES[0], description=description, metadata=None)
    mrcfile.write(tmp_path / "d.mrc", VALUES)
    with open(tmp_path / "d.mrc", "r+b") as file:
        file.write(struct.pack("<3i", *[2**31 - 1] * 3))
    for name in ("b.zarr", "c.tif", "d.mrc"):
        with pytest.raises(InputError, match=r"limit|cut short"):
            gdsbatch.open(tmp_path / name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.tif", "b.npy", "c.mrc", "d.zarr/zarr.json"])
def test_damaged_headers_give_only_clean_refusals(tmp_path, name):
    tifffile.imwrite(tmp_path / "a.tif", VALUES[:2], rowsperstrip=20)
    np.save(tmp_path / "b.npy", VALUES)
    mrcfile.write(tmp_path / "c.mrc", VALUES)
    zarr.create_array(tmp_path / "d.zarr", data=VALUES, chunks=(5, 37, 50), shards=(10, 37, 50))
    path, random, refused = tmp_path / name, np.random.default_rng(1), 0
    clean = path.read_bytes()
    if path.suffix == ".json":
        clean = json.dumps(json.loads(clean)).encode()
    reach = {".tif": 250, ".npy": 90, ".mrc": 100}.get(path.suffix, len(clean))
    for _ in range(250):
        damaged = bytearray(clean)
        for place in random.integers(0, reach, random.integers(1, 3)):
            damaged[place] = random.choice([0, 1, 255, *b"0199-", random.integers(256)])
        path.write_bytes(damaged)
        try:
            opened = tmp_path / name.split("/")[0]
            with gdsbatch.open(opened, device="cpu", memory_limit="64MiB") as array:
                assert array[...].shape == array.shape
        except gdsbatch.Error:
            refused += 1
    assert refused > 10
