"""Undoing a lens's radial distortion, by bilinear interpolation as in Discorpy."""

from typing import Any

import numpy as np

from gdsbatch.toolkit import Array, Kernel, blocks_for, device_of, in_threads, lazy_module
from recon.geometry.distortion import Distortion

undistort_cpu = lazy_module("recon.prepare.corrections.undistort_cpu")

_UNDISTORT = Kernel(__file__, "undistort.cu", "undistort")
# The views that one thread corrects.
_RUN = 32


class Undistorter:
    """Makes the corrected `columns` from blocks of the detector's columns `sources`."""

    def __init__(self, distortion: Distortion, sources: range, columns: range) -> None:
        self._distortion, self._sources, self._columns = distortion, sources, columns
        self._factors: Array = None

    def __call__(self, block: Array, rows: range, keep: range) -> Array:
        """`block` holds the detector rows `rows`. The result holds the rows `keep`."""
        device, views, width = device_of(block), len(block), len(self._columns)
        if self._factors is None:
            self._factors = device.put(np.array(self._distortion.factors, np.float64))
        out = device.xp.empty((views, len(keep), width), np.float32)
        center_row, center_column = self._distortion.center
        place: dict[str, Any] = {
            "top": keep.start - rows.start,
            "left": self._columns.start - self._sources.start,
            "center_row": float(center_row - rows.start),
            "center_column": float(center_column - self._sources.start),
        }
        if not device.is_gpu:
            in_threads(undistort_cpu.undistort, views, block, out, self._factors, *place.values())
            return out
        _UNDISTORT.launch(
            (blocks_for(width, 128), len(keep), blocks_for(views, _RUN)),
            (128,),
            block=block,
            out=out,
            factors=self._factors,
            terms=len(self._factors),
            views=views,
            run=_RUN,
            rows=len(rows),
            columns=len(self._sources),
            kept=len(keep),
            width=width,
            **place,
        )
        return out
