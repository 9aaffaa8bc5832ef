"""A preparation that ends by moving each view back by its own shift."""

import functools
from typing import Any

import numpy as np

from recon.prepare.corrections.shifting import shift_margin, unshift_columns, unshift_rows
from recon.prepare.preparation import Preparation
from recon.prepare.row_stream import Stage


class Unshifted(Preparation):
    """`shifts` has the columns and rows to undo, for the views that `blocks` will be asked for."""

    def __init__(self, shifts: np.ndarray | None, *preparation: Any) -> None:
        super().__init__(*preparation)
        if shifts is None:
            return
        (columns, rows), stages = shifts.T, []
        if rows.any():
            stages.append(
                Stage(functools.partial(unshift_rows, shifts=rows), shift_margin(rows), 1)
            )
        if columns.any():
            stages.append(Stage(lambda block, *_: unshift_columns(block, columns), 0, 3))
        self._straightening += stages
        self.stages += stages
