"""Ring removal as a stage, which watches for what it takes from the sample."""

import functools
import math
from collections.abc import Callable

import numpy as np

from gdsbatch.toolkit import Array, device_of
from recon.prepare.corrections import rings
from recon.prepare.corrections.concentric import find_concentric
from recon.prepare.damage import DamageLog
from recon.prepare.row_stream import Stage
from recon.scans.selection import ScanSelection
from recon.settings.messages import Messages, listed

# It takes a kind of damage, binned rows, and an amount for each of them on the device.
Report = Callable[[str, range, Array], None]

_DOUBTFUL, _REMOVED = "ring or feature", "concentric feature removed"


def ring_stage(selection: ScanSelection, center: float, report: Report) -> Stage:
    """`center` is the binned column of the axis, in the row about which the detector is rolled."""
    options, size = selection.options, selection.options.ring_size
    order = np.argsort(selection.angles, kind="stable")
    methods: dict[str, tuple[Callable[[Array], Array], int]] = {
        "wavelet": (functools.partial(rings.remove_by_wavelet, size=size), 2),
        "sorting": (functools.partial(rings.remove_by_sorting, size=size), 4),
        "all": (
            functools.partial(rings.remove_all, size=size, snr=options.ring_snr, order=order),
            rings.scratch_of_all(len(order)),
        ),
    }
    remove, scratch = methods[options.rings]
    pivot = (selection.center_row + 0.5) / selection.row_bin - 0.5
    lean = math.tan(math.radians(options.detector_roll))

    def run(block: Array, rows: range, keep: range) -> Array:
        before = block.mean(axis=0)
        block = remove(block)
        if block.shape[2] < rings.FEWEST:
            return block
        heights = device_of(block).xp.arange(rows.start, rows.stop, rows.step, dtype=np.float32)
        axis = heights * np.float32(-lean) + np.float32(center + lean * pivot)
        found = find_concentric(before, block.mean(axis=0), axis, rings.WIDE * size)
        report(_DOUBTFUL, rows, found.is_doubtful)
        if options.rings == "all":
            block += found.feature
        else:
            # These methods give what their papers describe.
            report(_REMOVED, rows, found.is_found)
        return block

    return Stage(run, 0, scratch)


def warn_of_ring_removal(log: DamageLog, selection: ScanSelection, messages: Messages) -> None:
    method = f'`rings="{selection.options.rings}"`'
    if len(rows := log.places(_DOUBTFUL)):
        messages.warn(
            f"in {len(rows)} rows ({listed(rows)}), {method} cannot tell a ring from a feature of "
            "the sample that is centred on the axis, so values there may be wrong; compare a slice "
            'with `rings="none"`'
        )
    if len(rows := log.places(_REMOVED)):
        messages.warn(
            f"in {len(rows)} rows ({listed(rows)}), {method} has weakened something that shows on "
            'both sides of the axis, and so belongs to the sample; `rings="all"` keeps it'
        )
