"""How much light each frame got, as the scan states it."""

import numpy as np

from recon.scans.selection import ScanSelection
from recon.scans.stacks import Stack


def exposures_differ(selection: ScanSelection) -> bool:
    """Whether the views and flats all state their exposure, and it is not the same for all."""
    if not selection.flats:
        return False
    stated = [stack.exposure for stack in (selection.projections, *selection.flats)]
    known = [each for each in stated if each is not None]
    return len(known) == len(stated) and bool(np.ptp(np.concatenate(known)))


def relative_exposure(stack: Stack, selection: ScanSelection) -> np.ndarray:
    """Each frame's exposure over that of the first view. All are 1 unless `exposures_differ`."""
    own, views = stack.exposure, selection.projections.exposure
    if own is None or views is None or not exposures_differ(selection):
        return np.ones(len(stack))
    return own / views[0]
