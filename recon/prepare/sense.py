"""Which way the sample turned, for the scanners whose files leave that open.

In a cone beam, the rays that are opposite each other depend on the sense of rotation. So the sense
in which they agree better is the right one. In a parallel beam the other sense only mirrors.
"""

from dataclasses import replace

import numpy as np

from recon.geometry.weights import is_full_turn
from recon.prepare.center import sample_for_sense
from recon.prepare.center_search import best_match
from recon.scans.loading import FrameLoader
from recon.scans.selection import ScanSelection
from recon.scans.trajectory import trajectory_of
from recon.settings.messages import Messages

# A sense is chosen if its opposite rays disagree at most this much, relative to the other's. A
# short scan has few of them, so that noise alone can make a large difference.
_RATIO_OF_FULL_TURN, _RATIO_OF_SHORT_SCAN = 0.85, 0.45
# With one of these options, the user has settled the sense.
_SETTLING = {"angles", "reverse_angles", "vectors"}


def found_sense(
    selection: ScanSelection, loader: FrameLoader, messages: Messages
) -> dict[str, bool]:
    """The option that the views call for: `reverse_angles`, or none."""
    scan = selection.scan
    if not (scan._source.is_sense_open and selection.source) or _SETTLING & scan._given.keys():
        return {}
    if selection.options.reverse_angles:
        # An earlier search has already turned it back.
        return {}
    if not trajectory_of(selection).orbit.is_circle:
        messages.warn(
            "the scan's files do not say which way the sample turned, and that is tested only on "
            "a circle; if the image is blurred, give `reverse_angles=True`"
        )
        return {}
    values, angles, source, _ = sample_for_sense(selection, loader)
    stored, reverse = (
        1 - best_match(values, sense * angles, source).confidence for sense in (1, -1)
    )
    is_short = not is_full_turn(angles)
    ratio = _RATIO_OF_SHORT_SCAN if is_short else _RATIO_OF_FULL_TURN
    if reverse < ratio * stored:
        messages.note(
            "opposite rays show that the sample turned against the file's angles, "
            "so `reverse_angles=True` is used"
        )
        return {"reverse_angles": True}
    if stored < ratio * reverse:
        messages.note("opposite rays confirm the sense of the file's angles")
    else:
        # In a full turn, a sense that would blur the image could not have gone unnoticed.
        (messages.warn if is_short else messages.note)(
            "neither the scan's files nor its views show which way the sample turned, so the "
            "file's angles are used; if the image is blurred or mirrored, give "
            "`reverse_angles=True`"
        )
    return {}


def turned_back(selection: ScanSelection) -> ScanSelection:
    """The selection as `reverse_angles=True` would have made it."""
    angles = 2 * np.radians(selection.options.angle_offset) - selection.angles
    return replace(
        selection, angles=angles, options=replace(selection.options, reverse_angles=True)
    )
