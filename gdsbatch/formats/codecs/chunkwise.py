"""Decoding staged gzip and LZ4 chunks on the GPU, with kernels/expand.cu."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gdsbatch.formats.codecs.host import Decompress, Unshuffle
from gdsbatch.formats.layout import Layout
from gdsbatch.runtime.device import Device, to_numpy
from gdsbatch.runtime.kernels import launch
from gdsbatch.runtime.sizes import MIB
from gdsbatch.transport.engines.base import Buffer

_THREADS = 512
# The kernel counts bits in 32-bit integers.
_LARGEST_CHUNK = 64 * MIB


@dataclass(frozen=True)
class ChunkKernel:
    """Chunks of `size` bytes, shuffled as elements of `item` bytes and then compressed."""

    is_lz4: bool
    size: int
    item: int

    @classmethod
    def of(cls, layout: Layout, device: Device) -> Self | None:
        """None if these chunks are for the host."""
        size = layout.chunk_bytes
        if not device.is_gpu or max(size, layout.extents.size.max(initial=0)) > _LARGEST_CHUNK:
            return None
        match layout.filters:
            case (Decompress("deflate" | "lz4h5" as name),):
                return cls(name == "lz4h5", size, 1)
            case (Unshuffle(item), Decompress("deflate" | "lz4h5" as name)):
                return cls(name == "lz4h5", size, item)
        return None

    def decode(self, buffer: Buffer, places: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Decode chunks one after another into `buffer.spare`, and say which came out right."""
        device = buffer.device
        is_sound = device.xp.empty(len(places), bool)
        arrays = buffer.array, device.put(np.column_stack([places, lengths])), buffer.spare
        arguments = *arrays, is_sound, int(self.is_lz4), self.size, self.item
        # A chunk occupies one multiprocessor for milliseconds, so other buffers must not wait.
        with device.aside():
            launch(__package__, "expand.cu:decode", (len(places),), (_THREADS,), *arguments)
        return to_numpy(is_sound)
