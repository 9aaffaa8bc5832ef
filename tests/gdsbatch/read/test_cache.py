"""The cache of decoded data. Whatever happens to it, the values are the file's."""

import errno
import itertools
import json
import os
import signal
import sys
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gdsbatch
from gdsbatch import InputError, StorageError, to_numpy
from gdsbatch.runtime import cache_folder as store
from tests.arrays import keys, orthogonally, stored

SHAPE = 48, 128, 512
VALUES = np.random.default_rng(0).poisson(100, SHAPE).astype("u2")
ROWS = [np.s_[:, row : row + 4] for row in range(0, SHAPE[1], 4)]
LIMIT = VALUES.nbytes // 2

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def gzipped(path, values=VALUES):
    return stored(path, values, chunks=(1, *values.shape[1:]), compression=1)


@pytest.fixture
def scan(tmp_path):
    return gzipped(tmp_path / "a.h5")


@pytest.fixture(autouse=True)
def on_disk_only(cache, monkeypatch):
    monkeypatch.setenv("GDSBATCH_CACHE_MEMORY", "0")


def read(path, wanted=ROWS, values=VALUES, each=lambda number: None, **options):
    with gdsbatch.open(path, **{"memory_limit": LIMIT, "device": "cpu", **options}) as array:
        for number, (key, got) in enumerate(zip(wanted, array.stream(wanted), strict=True)):
            np.testing.assert_array_equal(to_numpy(got), values[key])
            each(number)
        return array.stats


def held(cache):
    return sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())


def sources():
    return [os.path.basename(entry.record()["source"].split("::")[0]) for entry in store.entries()]


def test_a_scan_over_the_limit_is_decoded_once_and_then_never(scan, route, cache):
    first = read(scan, **route)
    assert first.decoded_on_host + first.decoded_on_gpu == VALUES.nbytes
    assert VALUES.nbytes <= first.bytes_cached <= held(cache) < 1.1 * VALUES.nbytes
    later = read(scan, [np.s_[:, 77]], **route)
    assert (later.decoded_on_host, later.decoded_on_gpu, later.bytes_cached) == (0, 0, 0)
    assert later.transfers <= SHAPE[0] / 2
    assert later.bytes_read < VALUES.nbytes / 30


def test_without_the_cache_it_is_decoded_many_times(scan, cache, monkeypatch):
    monkeypatch.setenv("GDSBATCH_CACHE_SIZE", "0")
    assert read(scan).decoded_on_host >= 3 * VALUES.nbytes
    assert not cache.exists()


def test_reading_that_uses_what_it_decodes_caches_nothing(scan, cache):
    assert read(scan, range(SHAPE[0])).decoded_on_host == VALUES.nbytes
    assert read(scan, memory_limit="200MiB").decoded_on_host == VALUES.nbytes
    assert not cache.exists()


def test_the_plan_is_what_is_read_before_and_after_filling(scan):
    for _ in range(2):
        with gdsbatch.open(scan, memory_limit=LIMIT, device="cpu") as array:
            planned = array.plan(ROWS)
        assert read(scan) == planned


@settings(max_examples=20)
@given(
    chunks=st.sampled_from([(1, 21, 300), (2, 21, 77), (9, 8, 300), (23, 21, 5)]),
    dtype=st.sampled_from([">u2", "<f4", "u1"]),
    draws=st.data(),
)
def test_any_keys_of_any_chunks_through_tiles(tmp_path, device, monkeypatch, chunks, dtype, draws):
    monkeypatch.setattr("gdsbatch.read.cache.routing._WORTH_KEEPING", 0)
    monkeypatch.setattr(
        "gdsbatch.read.cache.tiles._LARGEST_TILE", draws.draw(st.integers(1, 1 << 18))
    )
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = {"chunks": chunks, "compression": 1, "fillvalue": 7}
        file.create_dataset("data", (23, 21, 300), dtype, **options)[:13] = VALUES[:13, :21, :300]
        whole = file["data"][...]
    with gdsbatch.open(tmp_path / "a.h5", device=device) as array:
        array[3, 3, 3]
        assert array.stats.bytes_cached
        wanted = draws.draw(st.lists(keys(whole.shape), min_size=1, max_size=5))
        for key, got in zip(wanted, array.stream(wanted), strict=True):
            np.testing.assert_array_equal(to_numpy(got), orthogonally(whole, key))


def test_filling_and_reading_keep_to_the_memory_limit(scan):
    read(scan)
    larger = gzipped(scan, np.tile(VALUES, (1, 1, 4)))
    with gdsbatch.open(larger, memory_limit=4 * LIMIT, device="cpu") as array:
        tracemalloc.start()
        assert sum(map(len, array.stream(ROWS))) == SHAPE[0] * len(ROWS)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert array.stats.bytes_cached
    assert peak < 4 * LIMIT


def test_a_source_changed_in_place_with_its_time_put_back_is_noticed(scan, cache):
    read(scan)
    before, changed = scan.stat(), VALUES.copy()
    # Deflate stores these two frames in the same number of bytes, so nothing else moves.
    with h5py.File(scan, "r+") as file:
        sizes = [file["data"].id.get_chunk_info(n).size for n in range(SHAPE[0])]
        one, other = next(
            p for p in itertools.permutations(range(48), 2) if len({*np.take(sizes, p)}) == 1
        )
        chunk = file["data"].id.read_direct_chunk((other, 0, 0))[1]
        file["data"].id.write_direct_chunk((one, 0, 0), chunk)
    changed[one] = changed[other]
    os.utime(scan, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert scan.stat().st_size == before.st_size
    assert read(scan, values=changed).decoded_on_host == VALUES.nbytes
    assert sources() == ["a.h5"]


def test_the_longest_unused_goes_first(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("GDSBATCH_CACHE_SIZE", str(limit := VALUES.nbytes * 5 // 2))
    a, b, c = (gzipped(tmp_path / name) for name in "abc")
    for path in (a, b, a, c):
        read(path)
    assert sources() == ["a", "c"]
    assert held(cache) <= limit


def test_what_is_in_use_is_not_pushed_out(scan, monkeypatch):
    monkeypatch.setenv("GDSBATCH_CACHE_SIZE", str(VALUES.nbytes * 3 // 2))
    other = gzipped(scan.with_name("b.h5"))
    with pytest.warns(UserWarning, match=r"not used for .*b\.h5.*GDSBATCH_CACHE_SIZE"):
        stats = read(scan, each=lambda number: number == 3 and read(other))
    assert stats.decoded_on_host == VALUES.nbytes


@pytest.mark.parametrize("trouble", ["small", "file", "crowded", "full"])
def test_a_cache_that_cannot_be_filled_is_a_warning(scan, cache, monkeypatch, trouble):
    writes, pwritev = itertools.count(), os.pwritev

    def fill_up(*arguments):
        if next(writes) >= 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwritev(*arguments)

    if trouble == "small":
        monkeypatch.setenv("GDSBATCH_CACHE_SIZE", "1MiB")
    elif trouble == "file":
        monkeypatch.setenv("GDSBATCH_CACHE_DIR", str(scan))
    elif trouble == "crowded":
        monkeypatch.setattr(store, "free_space", lambda path: VALUES.nbytes)
    else:
        monkeypatch.setattr(os, "pwritev", fill_up)
    with pytest.warns(UserWarning, match="may be decoded more than once") as warnings:
        read(scan)
    assert len(warnings) == 1
    assert not list(cache.rglob("*.tmp"))


def _read_in(cache, scan, renames=None):
    """It is killed at this rename of a tile."""
    os.environ.update(GDSBATCH_CACHE_DIR=str(cache), GDSBATCH_CACHE_MEMORY="0")
    seen = itertools.count()

    def watch(event, arguments):
        if event == "os.rename" and str(arguments[1]).endswith(".raw") and next(seen) == renames:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    return read(scan).decoded_on_host


def test_a_fill_that_was_killed_is_continued(scan, cache, children):
    for renames in (0, 2, 3):
        child = children.Process(target=_read_in, args=(cache, scan, renames))
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL
    kept = sum(path.stat().st_size for path in cache.rglob("*.raw"))
    assert kept > 0
    assert read(scan).decoded_on_host == VALUES.nbytes - kept
    assert held(cache) < 1.1 * VALUES.nbytes


def test_several_processes_decode_it_once_between_them(scan, cache, children):
    with ProcessPoolExecutor(3, children) as pool:
        assert sum(pool.map(_read_in, [cache] * 3, [scan] * 3)) == VALUES.nbytes


def test_clearing_it_under_a_stream(scan):
    def clear(number):
        for entry in store.entries() if number == 2 else ():
            entry.remove()

    # Open files would outlive their names.
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="not used"):
        patch.setattr("gdsbatch.transport.client._OPEN_FILES", 1)
        assert read(scan, each=clear).decoded_on_host > VALUES.nbytes


def test_damaged_files_in_the_cache_are_made_again(scan, cache):
    read(scan)
    tile = next(cache.rglob("*.raw"))
    size = tile.stat().st_size
    os.truncate(tile, 5000)
    assert read(scan).decoded_on_host == size
    for record in (
        b"{",
        b"[]",
        b'{"tile": [0, 0, 0], "outermost": 1}',
        b'{"tile": [-1, 128, 512], "outermost": 1}',
    ):
        next(cache.rglob("record.json")).write_bytes(record)
        assert read(scan).decoded_on_host == 0


def test_damage_is_an_error_only_in_a_chunk_that_is_asked_for(scan):
    with h5py.File(scan, "r+") as file:
        file["data"].id.write_direct_chunk((47, 0, 0), b"not deflate")
    with pytest.warns(UserWarning, match="frame 47"):
        read(scan, [np.s_[:47, rows] for _, rows in ROWS])
    with pytest.warns(UserWarning), pytest.raises(StorageError, match="frame 47"):
        read(scan)


def test_a_bad_key_is_the_callers_error(scan):
    with pytest.raises(IndexError):
        read(scan, [*ROWS, np.s_[:, 999]])


def test_an_output_that_needs_the_room_gets_it(scan, cache, monkeypatch):
    read(scan)
    for module in ("gdsbatch.write.publishing", "gdsbatch.runtime.cache_folder"):
        monkeypatch.setattr(f"{module}.free_space", lambda _: VALUES.nbytes * 3 // 2 - held(cache))
    for frames, kept in ((4, ["a.h5"]), (48, [])):
        with gdsbatch.create(scan.with_name(f"{frames}.npy"), (frames, *SHAPE[1:]), "u2") as volume:
            volume[:] = 1
        assert sources() == kept


def test_a_write_that_finds_the_disk_full_takes_the_caches_room(scan, cache, monkeypatch):
    read(scan)
    pwritev = os.pwritev

    def write(*arguments):
        if store.entries():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwritev(*arguments)

    monkeypatch.setattr(os, "pwritev", write)
    with gdsbatch.create(scan.with_name("b.npy"), SHAPE, "u2", device="cpu") as volume:
        volume[:] = VALUES
    np.testing.assert_array_equal(np.load(scan.with_name("b.npy")), VALUES)


def test_small_reads_stay_in_memory_within_its_limit(scan, device, monkeypatch):
    monkeypatch.setenv("GDSBATCH_CACHE_MEMORY", "256KiB")
    with gdsbatch.open(scan, device=device) as array:
        array[:, 0][...] = 0
        array[:, 0][...] = 0
    assert read(scan, [np.s_[:, 0]], device=device).bytes_read == 0
    # Five rows fit, and a long stream pushes none out.
    for row in (1, 2, 3, 4, 0, 5):
        read(scan, [np.s_[:, row]], device=device)
    read(scan, device=device)
    found = [read(scan, [np.s_[:, row]], device=device).bytes_read == 0 for row in (0, 2, 5, 1)]
    assert found == [True, True, True, False]
    assert read(gzipped(scan, VALUES + 1), [np.s_[:, 0]], VALUES + 1, device=device).bytes_read


def test_the_command_shows_and_clears_only_the_caches_own_files(scan, cache, command):
    read(scan)
    shown = json.loads(command("gdsbatch", "cache", "--json").stdout)
    assert (shown["folder"], shown["bytes"]) == (str(cache), held(cache))
    assert [each["source"] for each in shown["entries"]] == [f"{scan}::/data"]
    (cache / "decoded-v1-notes").mkdir()
    assert "0B of at most 64GiB" in command("gdsbatch", "cache", "--clear").stdout
    assert os.listdir(cache) == ["decoded-v1-notes"]


@pytest.mark.parametrize("name", ["GDSBATCH_CACHE_SIZE", "GDSBATCH_CACHE_MEMORY"])
def test_a_bad_limit_is_named(scan, monkeypatch, name):
    monkeypatch.setenv(name, "lots")
    with pytest.raises(InputError, match=name):
        read(scan)
