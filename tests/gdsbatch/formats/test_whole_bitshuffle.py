"""Whole bitshuffle chunks on the host, against hdf5plugin and a plain decoder in NumPy."""

import io

import h5py
import hdf5plugin
import imagecodecs
import numpy as np
import pytest

from gdsbatch.formats.codecs import DecodeError, decode
from gdsbatch.formats.codecs.bitshuffle import Bitshuffle
from tests.arrays import counts


def encoded(values, inside, elements):
    with h5py.File(io.BytesIO(), "w") as file:
        codec = hdf5plugin.Bitshuffle(cname=inside, nelems=elements)
        dataset = file.create_dataset("data", data=values, chunks=values.shape, **codec)
        skipped, chunk = dataset.id.read_direct_chunk((0,) * values.ndim)
    assert not skipped
    return np.frombuffer(chunk, np.uint8)


def decoded(chunk, values, inside):
    codec = Bitshuffle.of(values.itemsize, 0, inside)
    return decode(chunk, (codec,), 0, values.nbytes).tobytes()


def blocks_of(chunk):
    at = 12
    while at < len(chunk):
        length = int.from_bytes(chunk[at : at + 4].tobytes())
        yield chunk[at + 4 : at + 4 + length].tobytes()
        at += 4 + length


@pytest.mark.parametrize("inside", ["lz4", "zstd"])
@pytest.mark.parametrize("length", [5, 8, 64, 1003, 20000])
def test_a_chunk_takes_one_call_however_many_blocks_it_has(monkeypatch, inside, length):
    values, calls = counts((length,)), []
    for name in ("lz4h5_decode", "zstd_decode"):
        real = getattr(imagecodecs, name)
        monkeypatch.setattr(
            imagecodecs, name, lambda *a, f=real, **k: calls.append(f) or f(*a, **k)
        )
    assert decoded(encoded(values, inside, 64), values, inside) == values.tobytes()
    assert len(calls) == (length >= 8)


def test_a_block_stored_in_exactly_its_own_size_is_not_taken_for_raw():
    values = np.random.default_rng(0).integers(0, 256, (400, 64), "u1")
    values[np.arange(64) < np.arange(400)[:, None] % 65] &= 0xF7
    chunk = encoded(values, "lz4", 64)
    assert 64 in map(len, blocks_of(chunk))
    assert decoded(chunk, values, "lz4") == values.tobytes()


@pytest.mark.parametrize("sizes", [(56, 64, 64), (56, 72, 64), (72, 56, 64), (64, 64, 56)])
def test_sound_lz4_blocks_of_the_wrong_sizes_are_refused(sizes):
    values = np.zeros(192, "u1")
    blocks = [imagecodecs.lz4_encode(bytes(size)) for size in sizes]
    chunk = (192).to_bytes(8) + (64).to_bytes(4) + b"".join(len(b).to_bytes(4) + b for b in blocks)
    with pytest.raises(DecodeError):
        decoded(np.frombuffer(chunk, np.uint8), values, "lz4")


@pytest.mark.parametrize("inside", ["lz4", "zstd"])
def test_damage_gives_an_error_or_what_each_block_decodes_to(inside):
    values, random, refused = counts((4096,)) // 99, np.random.default_rng(0), 0
    sound, expand = encoded(values, inside, 256), getattr(imagecodecs, f"{inside}_decode")
    for _ in range(500):
        chunk = sound.copy()
        chunk[random.integers(len(chunk), size=2)] = random.choice([0, 255, random.integers(256)])
        try:
            got = decoded(chunk, values, inside)
        except DecodeError:
            refused += 1
            continue
        planes = [np.frombuffer(expand(block, out=512), "u1") for block in blocks_of(chunk)]
        bits = np.unpackbits(np.stack(planes), bitorder="little").reshape(-1, 16, 256)
        assert got == np.packbits(bits.transpose(0, 2, 1), bitorder="little").tobytes()
    assert 25 < refused < 500
