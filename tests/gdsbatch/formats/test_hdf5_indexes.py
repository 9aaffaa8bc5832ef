"""Every kind of HDF5 chunk index and link against h5py, sound and damaged."""

import ctypes
import struct

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gdsbatch
from gdsbatch import InputError
from gdsbatch.formats.hdf5 import chunks as chunk_index
from gdsbatch.formats.layout import Extents
from gdsbatch.formats.opening import open_layout
from tests.arrays import check_keys, keys, noise, stored

# For the two calls that h5py does not wrap. Its modules are linked against HDF5.
HDF5 = ctypes.CDLL(h5py.h5d.__file__)
INDEXES = ["B-tree 1", "single chunk", "implicit", "fixed array", "extensible array", "B-tree 2"]
FILTERS = [{}, {"compression": "gzip"}, {"shuffle": True, "fletcher32": True}]


def index_of(dataset):
    kind = ctypes.c_int()
    assert HDF5.H5Dget_chunk_index_type(ctypes.c_int64(dataset.id.id), ctypes.byref(kind)) == 0
    return INDEXES[kind.value]


@st.composite
def datasets(draw, index):
    """The options of a file and of a dataset for which HDF5 chooses this index."""
    shape = draw(st.lists(st.integers(2, 7), min_size=1 + (index == "B-tree 2"), max_size=4))
    largest = [n + draw(st.integers(0, 5)) for n in shape]
    chunks = [draw(st.integers(1, n - 1)) for n in shape]
    if index == "single chunk":
        chunks = largest = shape
    axes = draw(st.permutations(range(len(shape))))
    counts = {"B-tree 1": st.integers(0, 4), "extensible array": st.just(1)}
    for axis in axes[: draw((counts | {"B-tree 2": st.integers(2, 4)}).get(index, st.just(0)))]:
        largest[axis] = None
    options = {"shape": tuple(shape), "chunks": tuple(chunks), "maxshape": tuple(largest)}
    options |= {"fillvalue": 7, "fill_time": draw(st.sampled_from(["ifset", "never"]))}
    if index == "implicit":
        options["dcpl"] = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        options["dcpl"].set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    else:
        options |= draw(st.sampled_from(FILTERS))
    versions = ["earliest", "v108"] if index == "B-tree 1" else ["v110", "v114", "latest"]
    file = {"libver": (draw(st.sampled_from(versions)), "latest")}
    return file | {"userblock_size": draw(st.sampled_from([0, 512]))}, options


@pytest.mark.parametrize("index", INDEXES)
@settings(max_examples=25)
@given(draws=st.data())
def test_any_chunk_index_equals_h5py(tmp_path_factory, index, draws):
    path = tmp_path_factory.mktemp("index") / "a.h5"
    file_options, options = draws.draw(datasets(index))
    with h5py.File(path, "w", **file_options) as file:
        dataset = file.create_dataset("data", dtype=">u2", **options)
        assert index_of(dataset) == index
        values = noise(dataset.shape)
        for _ in range(draws.draw(st.integers(1, 2))):
            key = tuple(slice(draws.draw(st.integers(0, n - 1)), None) for n in dataset.shape)
            key = draws.draw(st.sampled_from([..., key, np.s_[:1]]))
            dataset[key] = values[key]
        if draws.draw(st.booleans()):
            dataset.resize([draws.draw(st.integers(1, n or 9)) for n in dataset.maxshape])
        shape = dataset.shape
    check_keys(path, [(slice(None),), draws.draw(keys(shape))], device="cpu")


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("largest", [(None, 9, 8), (3, None, 8), (5, 9, None), (3, None, None)])
def test_only_a_corrected_reading_has_a_revision(tmp_path, libver, largest):
    # Enough chunks for every level of the index.
    values, options = noise((3, 9, 8)), {"chunks": (1, 1, 1), "maxshape": largest}
    check_keys(
        path := stored(tmp_path / "a.h5", values, {"libver": libver}, **options), [()], device="cpu"
    )
    is_corrected = libver == "latest" and largest in [(3, None, 8), (5, 9, None)]
    assert bool(open_layout(path).revisions) == is_corrected
    with h5py.File(path) as source, h5py.File(tmp_path / "v.h5", "w") as file:
        layout = h5py.VirtualLayout(values.shape, values.dtype)
        layout[...] = h5py.VirtualSource(source["data"])
        file.create_virtual_dataset("data", layout)
    assert open_layout(tmp_path / "v.h5").revisions == open_layout(path).revisions


@pytest.mark.parametrize("is_raw", [False, True])
@pytest.mark.parametrize("add_filter", ["set_shuffle", "set_deflate"])
def test_edge_chunks_that_are_stored_without_filters(tmp_path, add_filter, is_raw):
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_chunk((2, 4))
    getattr(creation, add_filter)()
    assert HDF5.H5Pset_chunk_opts(ctypes.c_int64(creation.id), 2 * is_raw) == 0
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        # The high-level call would set the chunks again, which clears the option.
        space = h5py.h5s.create_simple((5, 9))
        h5py.h5d.create(file.id, b"data", h5py.h5t.STD_U16LE, space, creation)
        file["data"][...] = noise((5, 9))
    check_keys(tmp_path / "a.h5", [()], device="cpu")
    assert bool(open_layout(tmp_path / "a.h5").revisions) == is_raw


@pytest.mark.parametrize("options", FILTERS[:2])
@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_a_damaged_index_is_refused_or_does_no_harm(tmp_path, libver, options):
    values = noise((70, 2, 3)) | 1
    path = stored(tmp_path / "a.h5", values, {"libver": libver}, chunks=(1, 2, 3), **options)
    clean, refused = path.read_bytes(), 0
    # The old format has a root and two leaves here. Each entry of a node takes 48 bytes.
    marks = (b"TREE\x01", b"FADB")
    nodes = [n for n in range(len(clean)) if clean.startswith(marks, n)]
    for node in nodes:
        for start in range(node + 24, node + 400, 32):
            path.write_bytes(clean[:start] + bytes(64) + clean[start + 64 :])
            try:
                with gdsbatch.open(path, device="cpu") as array:
                    np.testing.assert_array_equal(array[...], values)
            except InputError as error:
                assert "damaged" in str(error)
                refused += 1
    assert refused >= 10


def test_a_tree_whose_root_misdirects_the_library_is_refused(tmp_path):
    path = stored(tmp_path / "a.h5", noise((70, 6)), {"libver": "earliest"}, chunks=(1, 6))
    data = bytearray(path.read_bytes())
    # The first row under the root's second child. The leaves, which are listed, stay sound.
    struct.pack_into("<Q", data, data.index(b"TREE\x01\x01") + 24 + 40 + 8, 3)
    path.write_bytes(data)
    with pytest.raises(InputError, match="damaged index of chunks: it contradicts itself"):
        gdsbatch.open(path, device="cpu")


@pytest.mark.parametrize("options", FILTERS)
def test_a_wrong_index_of_ours_gives_way_to_h5py(tmp_path, monkeypatch, options):
    class Reversed(Extents):
        @classmethod
        def of(cls, chunk, *columns, **named):
            return Extents.of(chunk[::-1], *columns, **named)

    # Each frame has the same values in another order, so that the chunks are of one size.
    values = np.stack([np.roll(noise(40), n) for n in range(6)])
    path = stored(tmp_path / "a.h5", values, chunks=(1, 40), **options)
    monkeypatch.setattr(chunk_index, "Extents", Reversed)
    with gdsbatch.open(path, device="cpu") as array:
        assert array.engine == "h5py"
        np.testing.assert_array_equal(array[[4, 0, 1], ::-3], values[[4, 0, 1], ::-3])


def test_large_chunks_are_not_decoded_on_opening(tmp_path, monkeypatch):
    values = np.zeros((3, 1024, 1024), "u2")
    path = stored(tmp_path / "a.h5", values, chunks=(1, 1024, 1024), compression="gzip")
    decoded = []
    monkeypatch.setattr("gdsbatch.formats.crosscheck.decode", lambda *given: decoded.append(given))
    assert open_layout(path).fallback is None
    assert not decoded
    open_layout(stored(path, values[:, :9], chunks=(1, 9, 1024), compression="gzip"))
    assert len(decoded) == 3


@pytest.mark.parametrize("options", [{"chunks": (2, 3)}, {}, {"scaleoffset": 0}])
@pytest.mark.parametrize("name", ["direct", "soft", "group/data", "group/again", "chain"])
def test_links_lead_to_the_right_file(tmp_path, name, options):
    (tmp_path / "parts").mkdir()
    values = noise((5, 7))
    stored(tmp_path / "parts/b.h5", values, {"userblock_size": 1024}, **options)
    with h5py.File(tmp_path / "parts/b.h5", "a") as file:
        file["again"], file["soft"], file["chain"] = h5py.SoftLink("data"), values + 1, values + 2
    with h5py.File(tmp_path / "parts/c.h5", "w") as file:
        file["onward"] = h5py.ExternalLink("b.h5", "/again")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data"] = values + 3
        file["direct"] = h5py.ExternalLink("parts/b.h5", "/data")
        file["soft"] = h5py.SoftLink("/direct")
        file["group"] = h5py.ExternalLink("/moved/parts/../a.h5", "/inner")
        file["inner"] = h5py.ExternalLink("parts/b.h5", "/")
        file["chain"] = h5py.ExternalLink("parts/c.h5", "/onward")
    with gdsbatch.open(tmp_path / "a.h5", name, device="cpu") as array:
        assert (array.engine == "h5py") == ("scaleoffset" in options)
        np.testing.assert_array_equal(array, values)
