"""HDF5 that is spread over many files, on mounts without locks, or still being written."""

import errno
import fcntl
import gc
import os

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gdsbatch
from gdsbatch import InputError
from gdsbatch.formats.hdf5 import open_hdf5, tree, walk
from gdsbatch.formats.opening import open_layout
from tests.arrays import few_open_files, keys, noise, orthogonally, stored

VALUES = noise((6, 4, 5))


def save_virtual(path, shape, mappings, dtype="u2"):
    layout = h5py.VirtualLayout(shape, dtype)
    for key, source in mappings:
        layout[key] = source
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("data", layout, fillvalue=9)
    return path


def source(path, values, name=None, **options):
    return h5py.VirtualSource(name or stored(path, values, **options).name, "data", values.shape)


@settings(max_examples=30)
@given(st.data())
def test_any_unlike_or_overlapping_sources_equal_h5py(tmp_path_factory, draws):
    folder, mappings = tmp_path_factory.mktemp("virtual"), []
    for number in range(draws.draw(st.integers(1, 3))):
        starts = [draws.draw(st.integers(0, n - 1)) for n in VALUES.shape]
        key = [slice(start, None, draws.draw(st.integers(1, 2))) for start in starts]
        if draws.draw(st.booleans()):
            key[0] = starts[0]
        part = (VALUES[tuple(key)] * 1.5 - 9000).astype(draws.draw(st.sampled_from(["i4", ">f4"])))
        options = draws.draw(st.sampled_from([{}, {"compression": "gzip"}]))
        mappings.append((tuple(key), source(folder / f"{number}.h5", part, **options)))
    path = save_virtual(
        folder / "v.h5", VALUES.shape, mappings, draws.draw(st.sampled_from(["u2", "i4"]))
    )
    key = draws.draw(keys(VALUES.shape))
    with h5py.File(path) as file:
        expected = file["data"][...]
    with gdsbatch.open(path, device="cpu") as array:
        np.testing.assert_array_equal(array[...], expected, strict=True)
        np.testing.assert_array_equal(array[key], orthogonally(expected, key))


@pytest.mark.parametrize("engine", ["posix", "h5py"])
def test_more_sources_than_can_be_open_at_once(tmp_path, engine):
    values, mappings = noise((100, 2, 3)), []
    for n, frame in enumerate(values):
        options = {"compression": "gzip"} if engine == "h5py" and n == 0 else {}
        mappings.append((n, source(tmp_path / f"{n}.h5", frame, **options)))
    path = save_virtual(tmp_path / "v.h5", values.shape, mappings)
    with few_open_files(70), gdsbatch.open(path, device="cpu") as array:
        assert array.engine == engine
        np.testing.assert_array_equal(array[...], values)


def test_too_many_sources_that_only_hdf5_can_read_are_refused(tmp_path):
    values = noise((40, 2, 3))
    mappings = [(n, source(tmp_path / f"{n}.h5", each.ravel())) for n, each in enumerate(values)]
    path = save_virtual(tmp_path / "v.h5", values.shape, mappings)
    with gdsbatch.open(path, device="cpu") as array:
        np.testing.assert_array_equal(array[...], values)
    with few_open_files(20), pytest.raises(InputError, match=r"all 41 files open.*ulimit -n"):
        gdsbatch.open(path, device="cpu")


def test_sources_are_opened_once_and_few_objects_are_held(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "frames.h5", "w") as file:
        parts = [h5py.VirtualSource(file.create_dataset(f"{n}", data=VALUES[0])) for n in range(60)]
    path = save_virtual(tmp_path / "v.h5", (60, 4, 5), enumerate(parts))
    held, real_open = [], h5py.h5f.open

    def counting(*arguments, **options):
        held.append(sum(type(each) is h5py.h5s.SpaceID for each in gc.get_objects()))
        return real_open(*arguments, **options)

    monkeypatch.setattr(h5py.h5f, "open", counting)
    assert open_layout(path).fallback is None
    # Closing a file visits every object that h5py holds.
    assert len(held) == 2
    assert held[1] - held[0] < 30


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
@pytest.mark.parametrize("place", ["beside the link", "beside its target", "out of its folder"])
def test_sources_are_found_wherever_the_file_is_opened_from(tmp_path, monkeypatch, place, options):
    (tmp_path / "real").mkdir()
    folder = tmp_path / "real" if place == "beside its target" else tmp_path
    source(folder / "a.h5", VALUES[:3])
    name = "gone/a.h5" if place == "out of its folder" else "a.h5"
    halves = source(None, VALUES[:3], name), source(folder / "b%.h5", VALUES[3:], **options)
    halves[1].path = "b%%.h5"
    save_virtual(tmp_path / "real/v.h5", VALUES.shape, zip(np.s_[:3, 3:], halves, strict=True))
    (tmp_path / "v.h5").symlink_to("real/v.h5")
    monkeypatch.chdir(tmp_path)
    with gdsbatch.open("v.h5", device="cpu") as array:
        monkeypatch.chdir("/")
        np.testing.assert_array_equal(array[...], VALUES)


def test_frames_that_a_source_lacks_show_even_where_h5py_reads(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        part = file.create_dataset("data", (5, 4, 5), "u2", chunks=(2, 4, 5), compression="gzip")
        part[:2] = VALUES[1:3]
        mappings = [
            (0, source(tmp_path / "b.h5", VALUES[0])),
            (np.s_[1:], h5py.VirtualSource(part)),
        ]
    layout = open_layout(save_virtual(tmp_path / "v.h5", VALUES.shape, mappings))
    assert layout.fallback
    assert layout.extents.chunk.tolist() == [0, 1, 2]


def test_a_source_that_ends_early_leaves_a_hole_and_the_engines_read_the_rest(tmp_path):
    stored(tmp_path / "a.h5", VALUES[:4], chunks=(1, 4, 5), maxshape=(None, 4, 5))
    path = save_virtual(tmp_path / "v.h5", VALUES.shape, [(..., source(None, VALUES, "a.h5")[:6])])
    layout = open_layout(path)
    assert (layout.fallback, layout.extents.chunk.tolist()) == (None, [0, 1, 2, 3])


def test_walking_more_links_than_can_be_open_at_once(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", track_order=True) as file:
        for n in reversed(range(40)):
            stored(tmp_path / f"{n}.h5", np.full(n + 1, n))
            file[f"{n}"] = h5py.ExternalLink(f"{n}.h5", "/")
        file["same"], file["loop"] = h5py.SoftLink("/7/data"), h5py.SoftLink("/loop")
        file["lost"] = h5py.ExternalLink("lost.h5", "/data")
        file[b"caf\xe9"] = h5py.Empty("f4")
        file["7/data"].attrs["units"] = "deg"
    with few_open_files(10), open_hdf5(tmp_path / "a.h5") as file:
        nodes = walk(file)
        assert list(nodes)[:2] == ["/39", "/38"]
        for n in range(40):
            node = nodes[f"/{n}/data"]
            assert isinstance(node, h5py.Dataset)
            assert (node.shape, node.size, node.dtype, node[-1]) == ((n + 1,), n + 1, np.int64, n)
        assert len({nodes["/same"], nodes["/7/data"], nodes["/8/data"]}) == 2
        assert nodes["/same"] == file["7/data"]
        assert nodes["/same"].attrs["units"] == "deg"
        assert nodes["/lost"].filename == "lost.h5"
        assert (nodes["/caf\udce9"].shape, nodes["/caf\udce9"].dtype) == (None, "f4")


def test_a_file_with_too_many_objects_is_searched_near_a_named_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(tree, "MOST_NODES", 20)
    monkeypatch.setattr(tree, "_LARGE_GROUP", 10)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for n in range(30):
            file[f"frames/{n}"] = file[f"logs/{n // 6}/{n}"] = n
        file["scan/detector/data"], file["scan/detector/image_key"] = VALUES, [0] * 6
    with open_hdf5(tmp_path / "a.h5") as file:
        with pytest.raises(InputError, match="over 20 objects; use `dataset=`"):
            walk(file)
        nodes = walk(file, near="scan/detector/data")
        assert len(nodes) == 20
        assert "/scan/detector/image_key" in nodes
        assert "/frames/0" not in nodes


def spread(folder):
    """One array in a file of its own, behind an external link, and as a virtual source."""
    save_virtual(folder / "virtual.h5", VALUES.shape, [(..., source(folder / "own.h5", VALUES))])
    with h5py.File(folder / "linked.h5", "w") as file:
        file["exchange/data"] = h5py.ExternalLink("own.h5", "/data")


@pytest.mark.parametrize("name", ["own.h5", "linked.h5", "virtual.h5"])
@pytest.mark.parametrize("number", [524, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_mount_that_refuses_locks(tmp_path, monkeypatch, name, number):
    spread(tmp_path)
    real_open = h5py.h5f.open

    def without_locks(path, flags, fapl):
        if fapl.get_file_locking()[0]:
            raise OSError(number, "Unable to synchronously open file (unable to lock file)")
        return real_open(path, flags, fapl=fapl)

    monkeypatch.setattr(h5py.h5f, "open", without_locks)
    with gdsbatch.open(tmp_path / name, device="cpu") as array:
        np.testing.assert_array_equal(array[...], VALUES)


@pytest.mark.parametrize("name", ["own.h5", "linked.h5", "virtual.h5"])
def test_a_file_that_the_user_holds_open_without_a_lock(tmp_path, name):
    spread(tmp_path)
    with h5py.File(tmp_path / "own.h5", locking=False):
        np.testing.assert_array_equal(gdsbatch.open(tmp_path / name, device="cpu"), VALUES)


@pytest.mark.parametrize("name", ["own.h5", "linked.h5", "virtual.h5"])
def test_a_file_that_its_writer_has_locked_is_named(tmp_path, name):
    spread(tmp_path)
    with open(tmp_path / "own.h5", "rb") as writer:
        fcntl.flock(writer, fcntl.LOCK_EX)
        with pytest.raises(InputError, match=r"own\.h5: it is locked by a program"):
            gdsbatch.open(tmp_path / name, device="cpu")


def test_a_file_that_is_marked_as_being_written_is_named_without_any_lock(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file["data"] = VALUES
        file.flush()
        (tmp_path / "b.h5").write_bytes((tmp_path / "a.h5").read_bytes())
    before = len(os.listdir("/proc/self/fd"))
    with pytest.raises(InputError, match=r"still writing it, or that died.*h5clear"):
        gdsbatch.open(tmp_path / "b.h5", device="cpu")
    assert len(os.listdir("/proc/self/fd")) == before
