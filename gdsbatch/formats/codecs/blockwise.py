"""Finding and decoding staged bitshuffle-LZ4 blocks, on the device that holds them.

kernels/bitshuffle.cu describes the tables.
"""

import itertools

import numpy as np

from gdsbatch.formats.codecs.bitshuffle import LENGTH
from gdsbatch.formats.codecs.framing import Framing
from gdsbatch.runtime.device import to_numpy
from gdsbatch.runtime.kernels import blocks_for, launch
from gdsbatch.runtime.sizes import round_up
from gdsbatch.transport.engines.base import Buffer

_WARP = 32


def walk_blocks(framing: Framing, buffer: Buffer, pieces: np.ndarray, entries: int) -> np.ndarray:
    """The places of the pieces' blocks in the buffer, and -1 for those not reached."""
    xp, sizes = buffer.device.xp, (framing.size, framing.block, framing.longest)
    places = xp.full(entries, -1, np.int64)
    if buffer.device.is_gpu:
        grid = (blocks_for(len(pieces), _WARP),)
        arguments = buffer.array, xp.asarray(pieces), len(pieces), places, *sizes
        launch(__package__, "bitshuffle.cu:walk", grid, (_WARP,), *arguments)
    else:
        from gdsbatch.formats.codecs.bitshuffle_cpu import walk

        walk(buffer.array, pieces, places, *sizes)
    return to_numpy(places)


def decode_blocks(framing: Framing, buffer: Buffer, blocks: np.ndarray) -> bool:
    """Decode blocks into `buffer.spare`. False if any is damaged."""
    if not buffer.device.is_gpu:
        return _decode_on_host(framing, buffer, blocks)
    xp = buffer.device.xp
    failed = xp.zeros(1, np.int32)
    tables = buffer.array, xp.asarray(blocks), buffer.spare, failed
    arguments = *tables, framing.codec.item, framing.block
    shared = framing.block + round_up(framing.longest, 8)
    grid = (len(blocks),)
    launch(__package__, "bitshuffle.cu:decode", grid, (_WARP,), *arguments, shared=shared)
    return not to_numpy(failed)[0]


def _decode_on_host(framing: Framing, buffer: Buffer, blocks: np.ndarray) -> bool:
    """Neighbouring blocks go to the library together, since a call costs more than a block."""
    codec, stored = framing.codec, buffer.array
    source, length, target, size = blocks.T
    after, body = source + length, size - size % (8 * codec.item)
    # In a run, a block that is as long as its decoded self would be taken for a raw one.
    is_alone = length == body
    is_apart = (source[1:] != after[:-1] + LENGTH) | is_alone[1:] | is_alone[:-1]
    is_apart |= size[:-1] != framing.block
    edges = [0, *(1 + np.flatnonzero(is_apart)).tolist(), len(blocks)]
    for first, stop in itertools.pairwise(edges):
        last = stop - 1
        out = buffer.spare[target[first] : target[last] + size[last]]
        shuffled, leftover = np.empty_like(out), size[last] - body[last]
        planes = shuffled[: len(out) - leftover]
        try:
            if is_alone[first]:
                codec.expand(stored[source[first] : after[first]], planes)
            else:
                codec.expand_run(stored[source[first] - LENGTH : after[last]], planes)
        except (RuntimeError, ValueError):
            return False
        shuffled[len(planes) :] = stored[after[last] : after[last] + leftover]
        codec.unshuffle(shuffled, out)
    return True
