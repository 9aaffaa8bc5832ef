"""From a scan to the arrays that alignment works on: its stated pose, and small copies of views."""

import functools
import itertools
import math
import operator
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from gdsbatch.toolkit import CPU, MIB, Array, Device
from recon.prepare.alignment.views import Pose, Views, turning
from recon.prepare.calibration import PLANES_TO_BUILD
from recon.prepare.preparation import Preparation
from recon.prepare.read_limits import least_to_read, limit_to_calibrate, too_little_memory
from recon.prepare.row_stream import cut
from recon.scans.loading import FrameLoader
from recon.scans.selection import ScanSelection
from recon.scans.trajectory import trajectory_of
from recon.settings.messages import Messages
from recon.settings.options import CORRECTIONS, Options, specs

# Frames are corrected and binned up to this many bytes at a time.
_AT_ONCE = 128 * MIB
# Rows are binned less than columns, rather than leave fewer than this many.
_ENOUGH_ROWS = 48
# The rows and columns that whole views are binned to.
_FITTED = 128, 256
# Fitting takes up to this much memory. Under a lower limit it runs on the host, not on the GPU.
_TO_FIT = 1024 * MIB


def stated_pose(selection: ScanSelection, center: float) -> Pose:
    """The geometry that the options give. A helix's heights are among its shifts."""
    trajectory = trajectory_of(selection)
    orbit, roll = trajectory.orbit, math.radians(trajectory.roll)
    shifts = np.zeros((len(orbit.angles), 2)) if orbit.shifts is None else orbit.shifts
    if orbit.heights is not None:
        shifts = shifts + np.outer(orbit.heights, (0, math.cos(orbit.tilt)))
    source = orbit.source or math.inf
    return Pose(center, orbit.center_row, source, roll, orbit.tilt, shifts @ turning(roll).T)


def read_whole_views(
    selection: ScanSelection, loader: FrameLoader, batches: Sequence[np.ndarray]
) -> Generator[Views, None, None]:
    """As `read_views`, with all rows, and at the size that they are fitted at."""
    rows = range(selection.scan.rows)
    if loader.limit < (needed := limit_to_sample(selection, loader.device, len(rows))):
        raise too_little_memory(selection, loader, needed, "aligning")
    home = loader.device if loader.limit >= needed + 2 * _TO_FIT else CPU
    return read_views(selection, loader, batches, rows, _FITTED, home)


def limit_to_sample(selection: ScanSelection, device: Device, rows: int) -> int:
    """A memory limit under which `read_views` can read this many rows."""
    frame = 4 * rows * len(selection.read_columns)
    reading = 2 * least_to_read(selection.projections, device, rows, selection)
    planes = PLANES_TO_BUILD + len(selection.flat_groups)
    return max(reading, limit_to_calibrate(selection, device, rows), 2 * planes * frame)


def read_views(
    selection: ScanSelection,
    loader: FrameLoader,
    batches: Sequence[np.ndarray],
    rows: range,
    largest: tuple[int, int],
    home: Device,
) -> Generator[Views, None, None]:
    """For each batch of the selected views, these rows, binned to at most `largest`, on `home`.

    Each view is read once, and is corrected only by its flats and darks, and for distortion.
    """
    across = math.ceil(len(selection.columns) / largest[1])
    down = max(math.ceil(len(rows) / largest[0]), min(across, len(rows) // _ENOUGH_ROWS))
    places = _middles(rows, down), _middles(selection.columns, across)
    chosen = np.concatenate(batches)
    preparation = Preparation(_plain(selection, chosen), loader.device, 0)
    # The run that follows reports bad frames and pixels, for the rows that it uses.
    preparation.calibrate(rows, loader, Messages(show=None))
    frame = 4 * len(rows) * len(selection.read_columns)
    together = max(min(_AT_ONCE, loader.limit // 16) // frame, 1)
    ends = np.cumsum([0, *map(len, batches)]).tolist()
    parts = [
        [slice(part.start, part.stop) for part in cut(range(start, stop), together)]
        for start, stop in itertools.pairwise(ends)
    ]
    keys = [
        key for each in parts for part in each for key in preparation.keys(part, rows, len(rows))
    ]
    with closing(loader.stream(selection.projections, keys, loader.limit // 2)) as stream:
        read = functools.partial(next, stream)
        for batch, each in zip(batches, parts, strict=True):
            blocks = (b for part in each for b in preparation.blocks(read, part, rows, len(rows)))
            values = home.xp.concatenate([home.put(_binned(b, down, across)) for b in blocks])
            yield Views(values, selection.angles[batch], *places)


def _plain(selection: ScanSelection, chosen: np.ndarray) -> ScanSelection:
    names = specs(("bin", "detector_roll", CORRECTIONS)).keys() - {"distortion"}
    defaults: dict[str, Any] = {name: getattr(Options, name) for name in names}
    options = replace(selection.options, **defaults)
    views, angles = selection.views[chosen], selection.angles[chosen]
    return replace(selection, options=options, views=views, angles=angles)


def _middles(pixels: range, factor: int) -> np.ndarray:
    return pixels.start + factor * np.arange(len(pixels) // factor) + (factor - 1) / 2


def _binned(block: Array, down: int, across: int) -> Array:
    """One axis at a time, where `bin_pixels` would take a launch for each pixel of a bin."""
    rows, columns = block.shape[1] // down * down, block.shape[2] // across * across
    # CuPy's own `sum` would first take a tenth of a second to import what it might use.
    block = functools.reduce(operator.add, (block[:, n:rows:down] for n in range(down)))
    block = functools.reduce(operator.add, (block[..., n:columns:across] for n in range(across)))
    # No real ray is this opaque or this bright, and the limit keeps later squares finite.
    return (block * np.float32(1 / (down * across))).clip(-1e6, 1e6)
