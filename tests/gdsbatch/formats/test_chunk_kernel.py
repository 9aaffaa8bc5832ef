"""The kernel for gzip and LZ4 chunks. It must decode them itself, not leave them to the host."""

import zlib

import h5py
import hdf5plugin
import imagecodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.arrays import TYPES, check_keys, counts, stored, with_chunk
from tests.emulation import with_kernels

pytestmark = with_kernels
GZIP = {"compression": "gzip"}


def deflated(data, level=6, strategy=0, piece=1 << 30, memory=8):
    """With a flush after each piece, which ends a block and adds an empty stored one."""
    encoder = zlib.compressobj(level, memLevel=memory, strategy=strategy)
    pieces = (data[at : at + piece] for at in range(0, len(data), piece))
    flushed = [encoder.compress(each) + encoder.flush(zlib.Z_SYNC_FLUSH) for each in pieces]
    return b"".join(flushed) + encoder.flush()


ENCODERS = {
    "stored": lambda data: deflated(data, 0),
    "fast": lambda data: deflated(data, 1),
    "best": lambda data: deflated(data, 9, memory=9),
    "fixed codes": lambda data: deflated(data, strategy=zlib.Z_FIXED),
    "no matches": lambda data: deflated(data, strategy=zlib.Z_HUFFMAN_ONLY),
    "runs": lambda data: deflated(data, strategy=zlib.Z_RLE),
    "flushed": lambda data: deflated(data, piece=4999),
    "libdeflate": lambda data: imagecodecs.deflate_encode(data, 12),
}


@pytest.mark.parametrize("encoder", ENCODERS)
def test_every_kind_of_deflate_block(tmp_path, decoder, encoder):
    values = counts((3, 40, 1001))
    values[2] = counts((40, 1001), seed=3)
    # Rare values get codes of up to 15 bits.
    values[2, 30:] = np.random.default_rng(0).geometric(0.4, (10, 1001))
    chunk = ENCODERS[encoder](values[2].tobytes())
    path = with_chunk(tmp_path / "a.h5", values, GZIP, lambda _: chunk)
    stats = check_keys(path, [()], device=decoder)
    assert (stats.decoded_on_gpu, stats.decoded_on_host) == (values.nbytes, 0)


@settings(max_examples=40)
@given(
    codec=st.sampled_from([GZIP, hdf5plugin.LZ4(), hdf5plugin.LZ4(nbytes=1500)]),
    shuffle=st.booleans(),
    dtype=st.sampled_from(TYPES),
    length=st.sampled_from([1, 13, 700, 9216, 30011]),
    seed=st.integers(0, 99),
)
def test_any_type_and_size(tmp_path, decoder, codec, shuffle, dtype, length, seed):
    values = counts((3, length), dtype, seed)
    path = stored(tmp_path / "a.h5", values, chunks=(2, length), shuffle=shuffle, **codec)
    assert check_keys(path, [()], device=decoder).decoded_on_host == 0


@pytest.mark.gpu_quick
def test_unfiltered_chunks_and_a_stream_of_empty_blocks_go_to_the_host(tmp_path, decoder):
    values = counts((4, 9, 100))
    chunk = deflated(values[2].tobytes())
    # These five bytes are four blocks with fixed codes and nothing in them.
    slow = chunk[:2] + bytes([2, 8, 32, 128, 0]) * 1000 + chunk[2:]
    with h5py.File(with_chunk(tmp_path / "a.h5", values, GZIP, lambda _: slow), "r+") as file:
        file["data"].id.write_direct_chunk((0, 0, 0), values[0].tobytes(), filter_mask=1)
    stats = check_keys(tmp_path / "a.h5", [()], device=decoder)
    assert stats.decoded_on_gpu == stats.decoded_on_host == values.nbytes / 2
