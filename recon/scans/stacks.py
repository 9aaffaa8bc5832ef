"""Stacks of frames, on disk or in memory."""

import copy
import math
from typing import Any

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import Array, Layout, foreign
from recon.settings.messages import listed
from recon.settings.options import LARGEST_SIZE, MOST_VIEWS
from recon.settings.parsing import AXES

# Frames by number, then rows and columns.
Key = tuple[np.ndarray, range, range]


class Stack:
    """Frames of (rows, columns), stored in any order of axes.

    `data` is the `Layout` of an array on disk, or an array in memory. `gap` names the first
    missing file of a series. For flats, `position` says when they were taken: 4.5 is between
    views 4 and 5.
    """

    def __init__(self, data: Any, name: str = "", gap: str | None = None) -> None:
        self.layout = data if isinstance(data, Layout) else None
        if self.layout is None:
            data = foreign.adopt(data)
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
        # The factors of `exposure`, as named in `lighting.py`, for every stored frame.
        self.lighting: dict[str, np.ndarray] = {}
        # Which of "rows" and "columns" are stored in reverse. None if the file does not say.
        self.mirrored: frozenset[str] | None = None
        # The corrections to the reading of files that change these frames.
        self.revisions: dict[str, int] = dict(self.layout.revisions) if self.layout else {}
        # Rows that some frame lacks, which must not be read.
        self.lost_rows: frozenset[int] = frozenset()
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
        return self.changed(_frames=self._frames if frames is None else frames, position=position)

    def changed(self, **attributes: Any) -> "Stack":
        """The same frames, with other values for these attributes."""
        stack = copy.copy(self)
        vars(stack).update(attributes)
        return stack

    def arranged(self, axes: tuple[str, ...]) -> "Stack | None":
        """The same data with these names for its axes, or None if there are too many or few."""
        return self.changed(axes=axes) if len(axes) == len(self.axes) else None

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

    def unwritten_rows(self, frames: np.ndarray) -> np.ndarray:
        """The rows of which some part was never written, in any of these frames."""
        if not self.layout:
            return np.zeros(0, int)
        grid = self.layout.grid
        places = dict(
            zip(self.axes, np.unravel_index(self.layout.extents.chunk, grid), strict=True)
        )
        depth, height, _ = self._sizes(self.layout.chunks)
        _, bands, across = self._sizes(grid)
        layers = np.unique(self.frames[frames] // depth)
        is_wanted = np.isin(places["views"], layers)
        band = places.get("rows", 0 * places["views"])
        is_short = np.bincount(band[is_wanted], minlength=bands) < len(layers) * across
        is_lost = np.repeat(is_short, height)[: self.shape[1]]
        return np.flatnonzero(is_lost[::-1] if self._is_mirrored("rows") else is_lost)

    def _is_mirrored(self, axis: str) -> bool:
        return axis in (self.mirrored or ())

    def _stored_span(self, axis: str, span: range) -> slice:
        """Where these rows or columns are stored, in rising order."""
        if not (self._is_mirrored(axis) and span):
            return slice(span.start, span.stop, span.step)
        last = self.shape[AXES.index(axis)] - 1
        return slice(last - span[-1], last - span[0] + 1, span.step)

    def index(self, key: Key) -> tuple[Any, ...]:
        """The index into the stored array that selects `key`. Regular steps become a slice."""
        frames, rows, columns = key
        if self.lost_rows and not self.lost_rows.isdisjoint(rows):
            raise InputError(
                f"{self.name}: rows {listed(np.array(sorted(self.lost_rows)))} were never written, "
                "but this job reads them. Choose `slices=` further from them, and give `center=`, "
                "since the search for it reads rows from the whole detector"
            )
        frames = frames if self._frames is None else self._frames[frames]
        steps = np.diff(frames)
        leading: Any = frames
        if not len(steps) or (steps[0] > 0 and (steps == steps[0]).all()):
            leading = slice(int(frames[0]), int(frames[-1]) + 1, int(steps[0]) if len(steps) else 1)
        parts = leading, self._stored_span("rows", rows), self._stored_span("columns", columns)
        return tuple(parts[AXES.index(axis)] for axis in self.axes)

    def upright(self, indexed: Array) -> Array:
        """Turn the data that `index` selected into (frames, rows, columns), undoing any mirror."""
        order = [self.axes.index(axis) for axis in AXES if axis in self.axes]
        steps = {
            axis: slice(None, None, -1 if self._is_mirrored(axis) else 1) for axis in self.axes
        }
        with_missing_axes = tuple(map(steps.get, AXES))
        return indexed.transpose(order)[with_missing_axes]
