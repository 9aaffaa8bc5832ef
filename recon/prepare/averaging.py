"""Averaging the darks, or a group of flats, over some rows."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from gdsbatch import to_numpy
from gdsbatch.toolkit import MIB, Array
from recon.prepare.corrections.flat_field import CountType, PixelFaults
from recon.prepare.exposure import relative_exposure
from recon.scans.loading import FrameLoader
from recon.scans.selection import ScanSelection
from recon.scans.stacks import Stack

# Small frames are read and added several at a time, up to this size as float32.
_TOGETHER = 8 * MIB
# A frame is judged by a sample of about this many rows and columns.
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 16, 256


class Frames:
    """Frames to average. `average` also keeps a sample of each, by which they are judged."""

    def __init__(
        self, stacks: tuple[Stack, ...], selection: ScanSelection, loader: FrameLoader, rows: range
    ) -> None:
        self._stacks, self._loader, self._zingers = stacks, loader, selection.options.zingers
        self._plane = rows, selection.read_columns
        shape = len(rows), len(selection.read_columns)
        # Zarr leaves out a chunk of zeros, which a dark may well be.
        written = [
            np.full(len(stack), bool(stack.layout and stack.layout.holes == "fill"))
            | ~np.isin(np.arange(len(stack)), stack.unwritten())
            for stack in stacks
        ]
        self.used = np.concatenate([np.zeros(0, bool), *written])
        self.exposures = np.concatenate([[], *(relative_exposure(s, selection) for s in stacks)])
        self.mean = np.zeros(shape, np.float32)
        self.faults = PixelFaults(*np.zeros((3, *shape), bool))
        steps = max(shape[0] // _SAMPLE_ROWS, 1), max(shape[1] // _SAMPLE_COLUMNS, 1)
        self._sampled = np.s_[:: steps[0], :: steps[1]]
        self.samples = np.full((len(self.used), *self.mean[self._sampled].shape), np.nan, "f4")

    def _blocks(self) -> Iterator[tuple[np.ndarray, CountType, Array]]:
        """The used frames, a few at a time, with their numbers."""
        first, limit = 0, self._loader.limit
        together = max(min(_TOGETHER, limit // 64) // self.mean.nbytes, 1)
        for stack in self._stacks:
            frames = np.flatnonzero(self.used[first : first + len(stack)])
            parts = [frames[n : n + together] for n in range(0, len(frames), together)]
            keys = [(part, *self._plane) for part in parts]
            with closing(self._loader.stream(stack, keys, limit // 4)) as blocks:
                for part, block in zip(parts, blocks, strict=True):
                    yield first + part, CountType.of(stack.dtype), block
            first += len(stack)

    def average(self, used: np.ndarray) -> None:
        """Average the `used` frames. A pixel's brightest value is left out if it is a zinger."""
        self.used = used
        if not used.any():
            return
        xp, shape = self._loader.device.xp, self.mean.shape
        total, count = xp.zeros(shape, np.float64), xp.zeros(shape, np.float32)
        brightest = xp.full(shape, -np.inf, np.float32)
        wrapped, types = xp.zeros(shape, bool), set()
        for numbers, count_type, block in self._blocks():
            types.add(count_type)
            if count_type.wrap:
                is_wrapped = xp.less(block, np.float32(count_type.wrap_below))
                wrapped |= is_wrapped.any(axis=0)
                block += is_wrapped * np.float32(count_type.wrap)
            self.samples[numbers] = to_numpy(block[:, *self._sampled])
            finite = xp.isfinite(block)
            block = xp.where(finite, block, np.float32(0))
            # One frame needs no reduction, which would take memory and time.
            total += block.sum(axis=0, dtype=np.float64) if len(block) > 1 else block[0]
            count += finite.sum(axis=0, dtype=np.float32) if len(block) > 1 else finite[0]
            xp.maximum(brightest, block.max(axis=0) if len(block) > 1 else block[0], out=brightest)
        if zingers := self._zingers:
            is_zinger = brightest * (count + zingers) > np.float32(1 + zingers) * total.astype("f4")
            is_zinger &= count > 2
            total -= brightest * is_zinger
            count -= is_zinger
        with np.errstate(invalid="ignore"):
            total /= count
        self.mean = to_numpy(total.astype(np.float32))
        self.faults = _faults(to_numpy(brightest), to_numpy(wrapped), types)


def _faults(brightest: np.ndarray, wrapped: np.ndarray, types: set[CountType]) -> PixelFaults:
    saturated, marked = np.zeros_like(wrapped), (brightest == -1) | (brightest == -2)
    for count_type in types:
        mask = marked if count_type.is_top_a_mark else saturated
        mask |= brightest == count_type.top
    return PixelFaults(saturated, marked, wrapped)
