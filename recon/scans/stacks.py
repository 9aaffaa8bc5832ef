"""Stacks of frames, on disk or in memory."""

import copy
import math
from typing import Any

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import Array, Layout, device_of
from recon.settings.options import LARGEST_SIZE, MOST_VIEWS
from recon.settings.parsing import AXES

# Frames by number, then rows and columns.
Key = tuple[np.ndarray, range, range]


class Stack:
    """Frames of (rows, columns), stored in any order of axes.

    `data` is the `Layout` of an array on disk, or a NumPy or CuPy array. `gap` names the first
    missing file of a series. For flats, `position` says when they were taken: 4.5 is between
    views 4 and 5. `lighting` has what the file states of each stored frame's light: "exposure time"
    in seconds, and "beam current" in milliamperes.
    """

    def __init__(self, data: Any, name: str = "", gap: str | None = None) -> None:
        self.layout = data if isinstance(data, Layout) else None
        if self.layout is None and not device_of(data).is_gpu:
            data = np.asarray(data)
        self.name, self.gap = name or data.name, gap
        self.dtype: np.dtype = data.dtype.newbyteorder("=")
        self.files = self.layout.files if self.layout else ()
        self.array: Any = None if self.layout else data
        self.stored_shape: tuple[int, ...] = tuple(data.shape)
        if len(data.shape) not in (1, 2, 3) or self.dtype.kind not in "iuf":
            raise InputError(
                f"{self.name} must be real numbers as (frames, rows, columns), "
                f"not {data.dtype} of shape {data.shape}"
            )
        self.axes: tuple[str, ...] = AXES[-len(data.shape) :]
        self.position: float | None = None
        self.lighting: dict[str, np.ndarray] = {}
        self._frames: np.ndarray | None = None

    def _sizes(self, stored: tuple[int, ...]) -> list[int]:
        """Reorder sizes of the stored axes to (frames, rows, columns). A missing axis has 1."""
        return [dict(zip(self.axes, stored, strict=True)).get(axis, 1) for axis in AXES]

    @property
    def shape(self) -> tuple[int, ...]:
        count, *plane = self._sizes(self.stored_shape)
        return (count if self._frames is None else len(self._frames), *plane)

    @property
    def frames(self) -> np.ndarray:
        """The numbers of its frames among those stored."""
        return np.arange(self.shape[0]) if self._frames is None else self._frames

    @property
    def exposure(self) -> np.ndarray | None:
        """For each frame, a positive number in proportion to its light. None if that is not stated.

        In a `Scan`, the views and all flats have it on one scale, or none of them has it.
        """
        if not self.lighting:
            return None
        return np.prod([each[self.frames] for each in self.lighting.values()], axis=0)

    def __len__(self) -> int:
        return self.shape[0]

    def part(self, frames: np.ndarray | None, position: float | None = None) -> "Stack":
        """A stack of the stored frames with these numbers. None keeps the present frames."""
        part = copy.copy(self)
        part._frames, part.position = self._frames if frames is None else frames, position
        return part

    def arranged(self, axes: tuple[str, ...]) -> "Stack | None":
        """The same data with these names for its axes, or None if there are too many or few."""
        if len(axes) != len(self.axes):
            return None
        stack = copy.copy(self)
        stack.axes = axes
        return stack

    def check_size(self) -> None:
        if self.shape[0] > MOST_VIEWS or max(self.shape[1:]) > LARGEST_SIZE:
            raise InputError(
                f"{self.name} is {self.shape}; the limits are {MOST_VIEWS} frames "
                f"and {LARGEST_SIZE} rows and columns"
            )

    def written(self) -> np.ndarray:
        """For each frame, the fraction of its chunks that are stored."""
        if not self.layout or not math.prod(self.stored_shape):
            return np.ones(len(self))
        grid = self.layout.grid
        layers, *across = self._sizes(grid)
        inner = math.prod(grid[self.axes.index("views") + 1 :]) if "views" in self.axes else 1
        stored = np.bincount(self.layout.extents.chunk // inner % layers, minlength=layers)
        return stored[self.frames // self._sizes(self.layout.chunks)[0]] / math.prod(across)

    def unwritten(self) -> np.ndarray:
        """The frames of which some part was never written."""
        written = self.written()
        # A detector made of modules has gaps in every frame, so compare with the fullest frame.
        has_gaps = self.layout and self.layout.holes == "gaps" and written.any()
        return np.flatnonzero(written < (written.max() if has_gaps else 1))

    def index(self, key: Key) -> tuple[Any, ...]:
        """The index into the stored array that selects `key`. Regular steps become a slice."""
        frames, *plane = key
        frames = frames if self._frames is None else self._frames[frames]
        steps = np.diff(frames)
        leading: Any = frames
        if not len(steps) or (steps[0] > 0 and (steps == steps[0]).all()):
            leading = slice(int(frames[0]), int(frames[-1]) + 1, int(steps[0]) if len(steps) else 1)
        parts = leading, *(slice(r.start, r.stop, r.step) for r in plane)
        return tuple(parts[AXES.index(axis)] for axis in self.axes)

    def upright(self, indexed: Array) -> Array:
        """Transpose the data that `index` selected to (frames, rows, columns)."""
        order = [self.axes.index(axis) for axis in AXES if axis in self.axes]
        with_missing_axes = tuple(slice(None) if axis in self.axes else None for axis in AXES)
        return indexed.transpose(order)[with_missing_axes]
