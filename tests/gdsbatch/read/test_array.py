import itertools
import os
import resource
import shutil

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gdsbatch
from gdsbatch import InputError, StorageError, to_numpy
from gdsbatch.runtime.driver import gpu_count
from tests.arrays import TYPES, keys, noise, orthogonally, stored


@st.composite
def layouts(draw):
    shape = draw(st.lists(st.integers(1, 9), min_size=1, max_size=5))
    shape[draw(st.integers(0, len(shape) - 1))] *= draw(st.sampled_from([1, 7, 150]))
    chunks = draw(st.none() | st.tuples(*(st.integers(-(-n // 6), n) for n in shape)))
    filters = draw(
        st.sampled_from(
            [
                {},
                {},
                {"compression": "gzip"},
                {"shuffle": True},
                {"compression": "gzip", "shuffle": True},
                {"compression": "lzf"},
                {"fletcher32": True},
            ]
        )
    )
    options = {"chunks": chunks, **filters} if chunks else {}
    return tuple(shape), draw(st.sampled_from(TYPES)), options, draw(st.sampled_from([0, 512]))


@settings(max_examples=60 if gpu_count() else 200)
@given(layout=layouts(), draws=st.data())
def test_any_key_of_any_layout_equals_h5py(tmp_path, route, layout, draws):
    shape, dtype, options, user_block = layout
    path = stored(tmp_path / "a.h5", noise(shape, dtype), {"userblock_size": user_block}, **options)
    with h5py.File(path) as file:
        whole = file["data"][...]
    wanted = draws.draw(st.lists(keys(shape), min_size=1, max_size=4))
    limit = draws.draw(st.sampled_from([None, 6 * whole.nbytes + 9 * max(whole[0].nbytes, 20000)]))
    with gdsbatch.open(path, memory_limit=limit, **route) as array:
        assert (array.shape, array.dtype) == (shape, whole.dtype.newbyteorder("="))
        for key, got in zip(wanted, array.stream(wanted), strict=True):
            expected = np.asarray(orthogonally(whole, key), array.dtype)
            np.testing.assert_array_equal(to_numpy(got), expected, strict=True)
        assert array.stats == array.plan(wanted)


def test_ellipsis_masks_scalars_and_iteration(tmp_path, device):
    values = noise((5, 4, 3))
    with gdsbatch.open(stored(tmp_path / "a.h5", values), "data", device=device) as array:
        for key in (..., (), (..., 1), (1, ..., 2), values[:, 0, 0] > 30000, np.int8(-2), []):
            np.testing.assert_array_equal(to_numpy(array[key]), values[key], strict=True)
        np.testing.assert_array_equal([to_numpy(frame) for frame in array], values)
        np.testing.assert_array_equal(np.asarray(array), values)
        assert isinstance(array[0], np.ndarray) == (device == "cpu")
    with gdsbatch.open(stored(tmp_path / "b.h5", np.float32(2.5)), device=device) as array:
        assert array[()] == 2.5


@pytest.mark.parametrize(
    "key",
    [5, -6, (0, 0, 0), 1.5, "a", None, (..., ...), ([0], [0]), [9], np.s_[::0], [True]],
    ids=str,
)
def test_a_bad_key_is_refused(tmp_path, key):
    with (
        gdsbatch.open(stored(tmp_path / "a.h5", noise((5, 4)))) as array,
        pytest.raises(InputError),
    ):
        array[key]


@pytest.mark.parametrize("limit", ["6MiB", "1GiB"])
def test_streaming_rows_merges_requests_and_reads_each_byte_once(tmp_path, route, limit):
    values = noise((30, 64, 2048))
    path = stored(tmp_path / "a.h5", values, {"alignment_interval": 4096})
    wanted = [np.s_[:, row] for row in range(64)]
    with gdsbatch.open(path, memory_limit=limit, **route) as array:
        slabs = [to_numpy(slab) for slab in array.stream(iter(wanted))]
        assert array.stats.requests == 30 * 64
        assert array.stats.transfers < 30 * 64 / 8
        assert array.stats.bytes_read == values.nbytes
    np.testing.assert_array_equal(np.stack(slabs, axis=1), values)


@pytest.mark.parametrize("chunks", [None, (1, 24, 1100), (3, 5, 1100)])
@pytest.mark.parametrize("limit", [None, "24MiB"], ids=["one window", "many"])
def test_neighbouring_keys_give_arrays_of_their_own(tmp_path, device, chunks, limit):
    values = np.random.default_rng(0).integers(0, 9999, (70, 24, 1100)).astype("f4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", data=values, chunks=chunks)
    keys = [
        *(np.s_[:, row % 24] for row in range(100)),
        *(np.s_[::-1, row : row + 2, 5:] for row in range(0, 24, 2)),
        *(np.s_[:, 3, column : column + 100] for column in (0, 100, 200, 400, 300)),
        *(np.s_[:, row : row + 2] for row in (0, 1, 3, 5, 5)),
    ]
    with gdsbatch.open(tmp_path / "a.h5", device=device, memory_limit=limit) as array:
        slabs = list(array.stream(keys))
        assert array.stats.requests == sum(array.plan([key]).requests for key in keys)
    for key, slab in zip(keys, slabs, strict=True):
        assert slab.flags.c_contiguous
        np.testing.assert_array_equal(gdsbatch.to_numpy(slab), values[key], strict=True)
        slab[...] = -1


@given(st.data())
def test_any_run_of_neighbouring_keys_equals_numpy(tmp_path_factory, draws):
    shape = draws.draw(st.tuples(*[st.integers(1, n) for n in (6, 40, 300)]))
    values = noise(shape)
    axis, length = draws.draw(st.integers(0, 2)), draws.draw(st.integers(1, 3))
    others = [slice(None, None, draws.draw(st.sampled_from([1, 2, -1]))) for _ in range(axis)]
    keys = [(*others, slice(n, n + length)) for n in range(0, shape[axis], length)] * 3
    path = stored(tmp_path_factory.mktemp("run") / "a.h5", values)
    with pytest.MonkeyPatch.context() as patch, gdsbatch.open(path, device="cpu") as array:
        # At this size, keys are then joined, and the joined slabs fill many windows.
        patch.setattr("gdsbatch.read.slab._MANY_BOXES", 1)
        patch.setattr("gdsbatch.read.window._FIRST_WINDOW", 3 * values[keys[0]].nbytes)
        for key, slab in zip(keys, array.stream(keys), strict=True):
            np.testing.assert_array_equal(slab, values[key], strict=True)


def test_requests_count_contiguous_ranges(tmp_path):
    with gdsbatch.open(
        stored(tmp_path / "a.h5", noise((6, 50, 400))), memory_limit="512KiB"
    ) as array:
        counts = [array.plan([k]).requests for k in (np.s_[:], np.s_[:, 2:9], np.s_[:, :5, 3:9])]
        assert counts == [1, 6, 30]
        assert array.stats.bytes_read == 0


def test_an_endless_stream_can_be_left(tmp_path, route):
    values = noise((4, 30, 500))
    with gdsbatch.open(stored(tmp_path / "a.h5", values), memory_limit="1MiB", **route) as array:
        slabs = array.stream(np.s_[:, row % 30] for row in itertools.count())
        last = next(itertools.islice(slabs, 400, None))
        slabs.close()
        np.testing.assert_array_equal(to_numpy(last), values[:, 10])
        np.testing.assert_array_equal(to_numpy(array[1]), values[1])
    with pytest.raises(InputError, match="closed"):
        array[0]


def test_offsets_past_4_gib(tmp_path, route):
    values = noise((3, 1001))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("data", (2_200_000, 1001), "u2", fill_time="never")
        dataset[-3:] = values
        dataset[1_072_668:1_072_671] = values
    with gdsbatch.open(tmp_path / "a.h5", **route) as array:
        np.testing.assert_array_equal(to_numpy(array[-3:]), values)
        np.testing.assert_array_equal(to_numpy(array[1_072_668:1_072_671]), values)


@pytest.mark.parametrize("options", [{}, {"chunks": (2, 3)}, {"chunks": (2, 3), "compression": 4}])
def test_unwritten_data_read_as_the_fill_value(tmp_path, device, options):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        dataset = file.create_dataset("data", (5, 7), "i2", fillvalue=-7, **options)
        if options:
            dataset[2:4, 1:5] = 3
        expected = dataset[...]
    with gdsbatch.open(tmp_path / "a.h5", device=device) as array:
        np.testing.assert_array_equal(to_numpy(array[...]), expected)


def test_gzip_goes_through_the_engine_and_honours_skipped_filters(tmp_path, cufile_double):
    values = noise((4, 100))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset(
            "data", data=values, chunks=(1, 100), compression=4, shuffle=True
        )
        dataset.id.write_direct_chunk((2, 0), values[2].tobytes(), filter_mask=3)
    with gdsbatch.open(tmp_path / "a.h5", device="cpu", engine="cufile") as array:
        np.testing.assert_array_equal(array[...], values)
    assert cufile_double.moved["read"] > values.nbytes


def test_links_are_followed_and_missing_sources_named(tmp_path, data):
    values = noise((4, 5))
    stored(tmp_path / "source.h5", values)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["linked"] = h5py.ExternalLink("source.h5", "data")
        layout = h5py.VirtualLayout((4, 5), "u2")
        layout[:] = h5py.VirtualSource("source.h5", "data", (4, 5))
        file.create_virtual_dataset("virtual", layout)
    for name in ("linked", "virtual"):
        with gdsbatch.open(tmp_path / "a.h5", name, device="cpu") as array:
            np.testing.assert_array_equal(array[1:, ::2], values[1:, ::2])
    (tmp_path / "source.h5").unlink()
    for name in ("linked", "virtual"):
        with pytest.raises(InputError, match=r"source\.h5.*missing"):
            gdsbatch.open(tmp_path / "a.h5", name)
    with pytest.raises(InputError, match="missing"):
        gdsbatch.open(data / "incomplete/Therm_6_2.nxs", "/entry/data/data")


def test_files_that_cannot_be_read_say_why(tmp_path):
    path = stored(tmp_path / "a.h5", noise((50, 500)))
    (tmp_path / "text.h5").write_text("not HDF5")
    (tmp_path / "cut.h5").write_bytes(path.read_bytes()[:20000])
    stored(tmp_path / "words.h5", np.array([b"a"]))
    with h5py.File(tmp_path / "filter.h5", "w") as file:
        file.create_dataset("data", (4,), "u1", compression=307 + 1, allow_unknown_filter=True)
    for name, dataset, message in [
        ("absent.h5", None, "No such file"),
        ("text.h5", None, "not an HDF5 file"),
        ("cut.h5", None, "incomplete"),
        ("words.h5", None, "only numbers"),
        ("filter.h5", None, "filter 308"),
        ("a.h5", "/other", r"`dataset=`: /data \(50, 500\)"),
    ]:
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            gdsbatch.open(tmp_path / name, dataset)
    for keyword in ({"device": "tpu"}, {"engine": "fast"}, {"memory_limit": "lots"}):
        with pytest.raises(InputError, match=f"`{next(iter(keyword))}="):
            gdsbatch.open(path, **keyword)


def test_a_limit_too_small_names_one_that_works(tmp_path, device):
    values = noise((40, 9000))
    path = stored(tmp_path / "a.h5", values)
    with (
        gdsbatch.open(path, device=device, memory_limit="100KiB") as array,
        pytest.raises(InputError) as refusal,
    ):
        array[...]
    needed = str(refusal.value).split('"')[1]
    with gdsbatch.open(path, device=device, memory_limit=needed) as array:
        np.testing.assert_array_equal(to_numpy(array[...]), values)


def test_a_file_cut_short_after_opening_fails_with_the_offset(tmp_path, route):
    path = stored(tmp_path / "a.h5", noise((100, 2048)))
    with gdsbatch.open(path, **route) as array:
        os.truncate(path, 100_000)
        with pytest.raises(StorageError, match=r"offset \d+ of .*a\.h5"):
            array[...]


def test_a_file_replaced_after_opening_is_not_misread(tmp_path):
    values = noise((9, 900))
    path = stored(tmp_path / "a.h5", values)
    with gdsbatch.open(path, device="cpu") as array:
        shutil.move(stored(tmp_path / "b.h5", values + 1), path)
        np.testing.assert_array_equal(array[...], values)
        array._fetcher._client.close()
        with pytest.raises(StorageError, match="replaced"):
            array[...]


def test_many_files_need_few_descriptors(tmp_path):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 120, before[1]))
    try:
        with gdsbatch.create(tmp_path / "many", (400, 2, 2), "u1", device="cpu") as volume:
            volume[:] = 1
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert len(list((tmp_path / "many").glob("*.tif"))) == 400
