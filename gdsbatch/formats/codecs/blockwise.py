"""Finding and decoding staged bitshuffle-LZ4 blocks, on the device that holds them.

bitshuffle.cu describes the tables.
"""

import itertools

import numpy as np

from gdsbatch.formats.codecs.bitshuffle import LENGTH
from gdsbatch.formats.codecs.framing import Framing
from gdsbatch.runtime.device import to_numpy
from gdsbatch.runtime.kernels import Kernel, blocks_for
from gdsbatch.runtime.lazy import lazy_module
from gdsbatch.runtime.sizes import round_up
from gdsbatch.transport.engines.base import Buffer

bitshuffle_cpu = lazy_module("gdsbatch.formats.codecs.bitshuffle_cpu")
_WALK = Kernel(__file__, "bitshuffle.cu", "walk")
_DECODE = Kernel(__file__, "bitshuffle.cu", "decode")

_WARP = 32


def walk_blocks(framing: Framing, buffer: Buffer, pieces: np.ndarray, entries: int) -> np.ndarray:
    """The position in the buffer of each block of the `pieces`, or -1 where it was not reached."""
    xp = buffer.device.xp
    places = xp.full(entries, -1, np.int64)
    arrays = {"staged": buffer.array, "pieces": xp.asarray(pieces), "places": places}
    sizes = {"size": framing.size, "block": framing.block, "longest": framing.longest}
    if buffer.device.is_gpu:
        grid = (blocks_for(len(pieces), _WARP),)
        _WALK.launch(grid, (_WARP,), **arrays, **sizes, count=len(pieces))
    else:
        bitshuffle_cpu.walk(**arrays, **sizes)
    return to_numpy(places)


def decode_blocks(framing: Framing, buffer: Buffer, blocks: np.ndarray) -> bool:
    """Decode blocks into `buffer.scratch`. False if any is damaged."""
    if not buffer.device.is_gpu:
        return _decode_on_host(framing, buffer, blocks)
    xp = buffer.device.xp
    failed = xp.zeros(1, np.int32)
    arrays = {"staged": buffer.array, "blocks": xp.asarray(blocks), "decoded": buffer.scratch}
    sizes = {"item_size": framing.codec.item, "block": framing.block}
    shared = framing.block + round_up(framing.longest, 8)
    _DECODE.launch((len(blocks),), (_WARP,), shared, **arrays, **sizes, failed=failed)
    return not to_numpy(failed)[0]


def _decode_on_host(framing: Framing, buffer: Buffer, blocks: np.ndarray) -> bool:
    """Adjacent blocks are decoded in one call, since a call costs more than decoding a block."""
    codec, stored = framing.codec, buffer.array
    source, length, target, size = blocks.T
    after, body = source + length, size - size % (8 * codec.item)
    # In a run, a block whose compressed and decoded sizes are equal would be mistaken for raw data.
    is_alone = length == body
    is_apart = (source[1:] != after[:-1] + LENGTH) | is_alone[1:] | is_alone[:-1]
    is_apart |= size[:-1] != framing.block
    edges = [0, *(1 + np.flatnonzero(is_apart)).tolist(), len(blocks)]
    for first, stop in itertools.pairwise(edges):
        last = stop - 1
        out = buffer.scratch[target[first] : target[last] + size[last]]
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
