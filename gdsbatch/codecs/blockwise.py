"""Finding and decoding staged bitshuffle-LZ4 blocks, on the device that holds them.

kernels/bitshuffle.cu describes the tables.
"""

import numpy as np

from gdsbatch.device import to_numpy
from gdsbatch.engines.base import Buffer
from gdsbatch.kernels import blocks_for, launch
from gdsbatch.layouts.framing import Framing
from gdsbatch.sizes import round_up

_WARP = 32


def walk_blocks(framing: Framing, buffer: Buffer, pieces: np.ndarray, entries: int) -> np.ndarray:
    """The places of the pieces' blocks in the buffer, and -1 for those not reached."""
    xp, sizes = buffer.device.xp, (framing.size, framing.block, framing.longest)
    places = xp.full(entries, -1, np.int64)
    if buffer.device.is_gpu:
        grid = (blocks_for(len(pieces), _WARP),)
        arguments = buffer.array, xp.asarray(pieces), len(pieces), places, *sizes
        launch("gdsbatch.kernels", "bitshuffle.cu:walk", grid, (_WARP,), *arguments)
    else:
        from gdsbatch.kernels.bitshuffle import walk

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
    launch("gdsbatch.kernels", "bitshuffle.cu:decode", grid, (_WARP,), *arguments, shared=shared)
    return not to_numpy(failed)[0]


def _decode_on_host(framing: Framing, buffer: Buffer, blocks: np.ndarray) -> bool:
    codec, stored = framing.codec, buffer.array
    shuffled, start = np.empty(int(blocks[-1, 2:].sum()), np.uint8), 0
    for source, length, target, size in blocks.tolist():
        end = target + size
        body, after = end - codec.leftover(size), source + length
        try:
            codec.expand(stored[source:after], shuffled[target:body])
        except (RuntimeError, ValueError):
            return False
        # Whole blocks are unshuffled together, up to a chunk's last.
        if size != framing.block or end == len(shuffled):
            shuffled[body:end] = stored[after : after + end - body]
            codec.unshuffle(shuffled[start:end], buffer.spare[start:end])
            start = round_up(end, 8)
    return True
