"""Scans that are still being written: which frames are there, and whether they stay the same."""

import bisect
import math
import os
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import CPU, File
from recon.scans.loading import FrameLoader
from recon.scans.stacks import Stack

_SAMPLE_BYTES, _MOST_SAMPLES = 256, 4096


def frames_so_far(stack: Stack) -> int:
    """How many frames were written, from the first on. Room that was set aside holds the fill."""
    count = int(min(stack.unwritten(), default=len(stack)))
    if not stack.layout or not count:
        return count
    loader, fill = FrameLoader(CPU, "posix", CPU.memory_limit(None)), stack.layout.fill

    def is_blank(frame: int) -> bool:
        key = np.array([frame]), range(stack.shape[1]), range(stack.shape[2])
        with closing(loader.stream(stack, [key], loader.limit)) as frames:
            values = next(frames)
        return bool(np.array_equal(values, np.full_like(values, fill), equal_nan=True))

    return bisect.bisect(range(count), False, key=is_blank) if is_blank(count - 1) else count


class Samples:
    """A few bytes of frames as they were stored. They tell a file's growth from its rewriting.

    They say nothing of the time before they were taken. So a layout can be trusted only if it was
    read after some of them, or if its file did not change between the two.
    """

    def __init__(self) -> None:
        self._bytes: dict[Path, dict[int, bytes]] = defaultdict(dict)
        self._files: dict[Path, File] = {}

    def __bool__(self) -> bool:
        return bool(self._files)

    def add(self, stack: Stack, count: int) -> None:
        """Sample the first `count` frames. A chunk that may still be filling is left out."""
        layout = stack.layout
        if not layout or layout.fallback or stack.axes[0] != "views" or not count:
            return
        chunk, file, offset, size, _ = layout.extents
        depth, stop = layout.chunks[0], int(stack.frames[:count].max()) + 1
        first = chunk // math.prod(layout.grid[1:]) * depth
        frames = np.clip(stop - first, 0, depth)
        chosen = np.flatnonzero(frames == depth if layout.filters else frames)[:_MOST_SAMPLES]
        chunks = np.stack([file, offset, size, frames], axis=1)[chosen]
        # For each file, the length to read at each offset.
        wanted: dict[int, dict[int, int]] = defaultdict(dict)
        for number, start, whole, held in chunks.tolist():
            each, parts = (whole, 1) if layout.filters else (whole // depth, held)
            length = min(_SAMPLE_BYTES, each)
            for part in range(parts):
                wanted[number][start + part * each + (each - length) // 2] = length
        for number, lengths in wanted.items():
            known = self._bytes[(home := layout.files[number]).path]
            new = {start: length for start, length in lengths.items() if start not in known}
            # A file that was just cut short gives no bytes, which would match any file.
            if found := {start: data for start, data in _read(home.path, new).items() if data}:
                known |= found
                self._files.setdefault(home.path, home)

    def has_only_grown(self, path: Path) -> bool:
        """Whether it is the same file, no shorter, and with every sampled byte as it was."""
        with suppress(InputError, OSError, KeyError):
            before, now = self._files[path], File.at(path)
            samples = self._bytes[path]
            is_same = _read(path, {start: len(data) for start, data in samples.items()}) == samples
            return is_same and now.inode == before.inode and now.size >= before.size
        return False

    def rewritten(self) -> list[Path]:
        changed = (path for path, file in self._files.items() if not file.is_unchanged())
        return [path for path in changed if not self.has_only_grown(path)]


def _read(path: Path, lengths: dict[int, int]) -> dict[int, bytes]:
    """That many bytes at each offset."""
    if not lengths:
        return {}
    with open(path, "rb", buffering=0) as file:
        return {start: os.pread(file.fileno(), length, start) for start, length in lengths.items()}
