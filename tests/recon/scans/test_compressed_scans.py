"""Scans with a compressed chunk for each frame, several times the memory limit."""

import json

import h5py
import hdf5plugin
import pytest

import recon
from tests.commands import run_here
from tests.truth import counts_scan, read_volume, relative_error, write_scan

OPTIONS = {"center": 130.25, "size": 32, "memory_limit": "12MiB"}
CODECS = {"bitshuffle": hdf5plugin.Bitshuffle(), "gzip": {"compression": 1, "shuffle": True}}
VIEWS, ROWS, COLUMNS = 100, 512, 256
DECODED = 2 * VIEWS * ROWS * COLUMNS


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    datasets = counts_scan(VIEWS, ROWS, COLUMNS, OPTIONS["center"], dtype="u2")
    paths = {"plain": write_scan(folder / "plain.h5", **datasets)}
    for name, codec in CODECS.items():
        paths[name] = write_scan(folder / f"{name}.h5", **datasets)
        with h5py.File(paths[name], "r+") as file:
            frames = file["exchange/data"][...]
            del file["exchange/data"]
            file.create_dataset("exchange/data", data=frames, chunks=(1, ROWS, COLUMNS), **codec)
    return paths


@pytest.fixture(scope="module")
def expected(scans):
    return recon.reconstruct(
        scans["plain"], device="cpu", **OPTIONS | {"memory_limit": None}
    ).volume


def test_bitshuffle_is_decoded_by_rows_where_it_is_used(scans, expected, tmp_path, cache, device):
    result = recon.reconstruct(scans["bitshuffle"], tmp_path / "a.h5", device=device, **OPTIONS)
    assert relative_error(read_volume(tmp_path / "a.h5"), expected) < 1e-5
    here, there = (result.decoded_on_host, result.decoded_on_gpu)[:: 1 if device == "cpu" else -1]
    # A block of 16 rows is decoded for both windows that it reaches into.
    assert DECODED <= here < 1.5 * DECODED
    assert (there, result.bytes_cached, cache.exists()) == (0, 0, False)


def test_gzip_is_decoded_once_for_a_job_and_later_commands(
    scans, expected, tmp_path, device, monkeypatch
):
    # Only the cache on disk may serve the later command, as if it were another process.
    monkeypatch.setenv("GDSBATCH_CACHE_MEMORY", "0")
    options = OPTIONS | {"device": device}
    result = recon.reconstruct(scans["gzip"], tmp_path / "a.h5", **options)
    assert relative_error(read_volume(tmp_path / "a.h5"), expected) < 1e-5
    place = "host" if device == "cpu" else "GPU"
    assert result.decoded_on_host + result.decoded_on_gpu == DECODED <= result.bytes_cached
    assert f"decoded 25MiB on the {place}" in result.summary()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    later = run_here(
        "recon", "run", scans["gzip"], "-o", tmp_path / "b.h5", "--slices=300:302", "--json", *flags
    )
    assert json.loads(later.stdout)[f"decoded_on_{place.lower()}"] == 0
    assert relative_error(read_volume(tmp_path / "b.h5"), expected[300:302]) < 1e-5


def test_a_cache_too_small_is_a_note_even_when_strict(scans, expected, monkeypatch):
    monkeypatch.setenv("GDSBATCH_CACHE_SIZE", "1MiB")
    result = recon.reconstruct(scans["gzip"], device="cpu", slices="0:128", strict=True, **OPTIONS)
    assert relative_error(result.volume, expected[:128]) < 1e-5
    assert ["GDSBATCH_CACHE_SIZE" in note for note in result.notes] == [True]
