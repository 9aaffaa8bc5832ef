"""Any Zarr store against the zarr library."""

import os
import shutil

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from zarr import codecs

import gdsbatch
from gdsbatch import InputError
from gdsbatch.formats.opening import open_layout
from tests.arrays import keys, noise, orthogonally

VALUES = noise((4, 6, 5))


@st.composite
def stores(draw):
    shape = draw(st.lists(st.integers(1, 6), min_size=1, max_size=3))
    chunks = [draw(st.integers(-(-n // 3), n + 1)) for n in shape]
    version, is_compressed = draw(st.sampled_from([2, 3, 3])), draw(st.booleans())
    names = ["v2", "default"][: version - 1]
    key = {"name": draw(st.sampled_from(names)), "separator": draw(st.sampled_from("./"))}
    options = {"shape": shape, "chunks": chunks, "zarr_format": version, "chunk_key_encoding": key}
    options |= {"dtype": "f4", "fill_value": draw(st.sampled_from([0, 7, np.nan]))}
    if version == 2:
        options |= {
            "order": draw(st.sampled_from("CF")),
            "dtype": draw(st.sampled_from("<>")) + "f4",
        }
        return options | {"compressors": numcodecs.Zlib() if is_compressed else None}
    inner = [
        codecs.TransposeCodec(order=draw(st.permutations(range(len(shape))))),
        codecs.BytesCodec(endian=draw(st.sampled_from(["little", "big"]))),
        *[codecs.ZstdCodec()] * is_compressed,
    ]
    if not (where := draw(st.sampled_from([None, "start", "end"]))):
        return options | {"filters": inner[:1], "serializer": inner[1], "compressors": inner[2:]}
    shard = codecs.ShardingCodec(chunk_shape=chunks, codecs=inner, index_location=where)
    shards = [width * draw(st.integers(1, 2)) for width in chunks]
    return options | {"chunks": shards, "serializer": shard, "compressors": None}


@settings(max_examples=40)
@given(stores(), st.data())
def test_any_store_equals_zarr(tmp_path_factory, options, draws):
    folder = tmp_path_factory.mktemp("store")
    written = zarr.create_array(folder, **options)
    key = tuple(slice(draws.draw(st.integers(0, n - 1)), None) for n in written.shape)
    written[key] = noise(written.shape, "f4")[key]
    if draws.draw(st.booleans()):
        written.resize([draws.draw(st.integers(1, n + 2)) for n in written.shape])
    expected, key = zarr.open_array(folder)[...], draws.draw(keys(written.shape))
    with gdsbatch.open(folder, device="cpu") as array:
        assert array.engine != "zarr"
        np.testing.assert_array_equal(array[...], expected)
        np.testing.assert_array_equal(array[key], orthogonally(expected, key))


@pytest.fixture
def store(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=VALUES, chunks=(2, 3, 5), compressors=None)
    return tmp_path / "a.zarr"


@pytest.mark.parametrize("key", ["c", "c/1", "c/0/1", "c/1/1/0"])
def test_chunks_behind_a_link(store, key):
    assert not open_layout(store).revisions
    (store / key).rename(moved := store.with_name("elsewhere"))
    (store / key).symlink_to(moved)
    with gdsbatch.open(store, device="cpu") as array:
        assert array.engine != "zarr"
        np.testing.assert_array_equal(array[...], VALUES)
    assert bool(open_layout(store).revisions) == moved.is_dir()
    moved.rename(store.with_name("unmounted"))
    with pytest.raises(InputError, match=f"{key}: No such file"):
        gdsbatch.open(store, device="cpu")


def test_files_that_only_look_like_chunks_are_left_out(store):
    for stray in ("0.0.0", "c.1.0.0", "c/0/0/00", "c/0/0/0.partial", "c/7"):
        shutil.copy(store / "c/1/1/0", store / stray)
    (store / "c/loop").symlink_to(store)
    layout = open_layout(store)
    assert (layout.fallback, layout.extents.chunk.tolist()) == (None, [0, 1, 2, 3])
    np.testing.assert_array_equal(gdsbatch.open(store, device="cpu"), VALUES)


def test_a_folder_that_cannot_be_listed_is_not_fill(store, monkeypatch):
    scandir = os.scandir

    def failing(path):
        if str(path).endswith("c/1"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", failing)
    with pytest.raises(InputError, match="c/1: Permission denied"):
        gdsbatch.open(store, device="cpu")


def test_chunks_that_our_listing_misses_are_read_by_zarr(store, monkeypatch):
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda p: () if str(p).endswith("c/1") else scandir(p))
    with gdsbatch.open(store, device="cpu") as array:
        assert array.engine == "zarr"
        np.testing.assert_array_equal(array[...], VALUES)
