"""Decoding whole gzip and LZ4 chunks on the GPU, with expand.cu."""

from dataclasses import dataclass

import numpy as np

from gdsbatch.runtime.device import to_numpy
from gdsbatch.runtime.kernels import Kernel
from gdsbatch.transport.engines.base import Buffer

_DECODE = Kernel(__file__, "expand.cu", "decode")

_THREADS = 512


@dataclass(frozen=True)
class ChunkKernel:
    """Chunks of `size` bytes, shuffled as elements of `item` bytes and then compressed."""

    is_lz4: bool
    size: int
    item: int

    def decode(self, buffer: Buffer, places: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Decode chunks end to end into `buffer.scratch`. Returns whether each one succeeded."""
        device = buffer.device
        is_sound = device.xp.empty(len(places), bool)
        chunks = device.put(np.column_stack([places, lengths]))
        arrays = {"staged": buffer.array, "chunks": chunks, "decoded": buffer.scratch}
        codec = {"is_lz4": int(self.is_lz4), "size": self.size, "item": self.item}
        # A chunk occupies one multiprocessor for milliseconds, so other buffers must not wait.
        with device.aside():
            _DECODE.launch((len(places),), (_THREADS,), **arrays, **codec, is_sound=is_sound)
        return to_numpy(is_sound)
