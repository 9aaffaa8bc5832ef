"""Angles in the names of a series' files, such as scan_111.25_0001.tif."""

import numpy as np

from gdsbatch.toolkit import names
from recon.scans.contents import StoredAngles
from recon.settings.messages import Messages

# A number in the names may be an angle in degrees if it spans this much, and is never larger.
_LEAST_SPAN, _LARGEST = 90, 1000


def angles_in_names(series: names.Series) -> StoredAngles | None:
    """The number that the names mark as degrees, for each file that exists."""
    marked = [field.values for field in series.fields if field.is_degrees]
    if len(marked) != 1:
        return None
    return StoredAngles(np.array(marked[0], float), "deg", f"the names {series.pattern}")


def pair_with_names(degrees: np.ndarray, series: names.Series, messages: Messages) -> np.ndarray:
    """Reorder the angles if the names show that they were listed in another order than the files.

    So a golden-angle scan is right whether its angles are sorted or in the order of acquisition.
    """
    exists = np.array([file is not None for file in series.files])
    given = degrees[exists]
    paired = _by_counters(given, series) if series.rivals else _by_angle(given, series)
    if paired is None:
        example = next(filter(None, series.files[1:])).name
        messages.warn(
            f"{series.order_warning}. Check that the angles are in that order"
            if series.rivals
            else f"names such as {example} seem to hold angles, in another order than those given. "
            "The files are in the order of their index; list the angles in that order"
        )
        return degrees
    if not np.array_equal(paired, given):
        messages.note("each file is given the angle that its name holds")
    degrees = degrees.copy()
    degrees[exists] = paired
    return degrees


def _agree(named: np.ndarray, degrees: np.ndarray, is_exact: bool) -> bool:
    """Whether these are the same angles: exactly, or but for their sign and an offset."""
    rounding = 0.51 if (named == np.round(named)).all() else 0.06
    if is_exact:
        return bool((np.abs((named - degrees + 180) % 360 - 180) <= rounding).all())
    errors = (named - sign * degrees for sign in (1, -1))
    return any((np.abs((e - e[0] + 90) % 180 - 90) <= 2 * rounding).all() for e in errors)


def _in_order_of(values: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Give the first angle to the file with the lowest value, and so on."""
    paired = np.empty_like(degrees)
    paired[np.argsort(values, kind="stable")] = degrees
    return paired


def _by_counters(degrees: np.ndarray, series: names.Series) -> np.ndarray | None:
    """Of two counters, one is the index if the other then spells the angles. None if undecided."""
    counters = [np.array(field.values, float) for field in series.fields if field.is_counter]
    for is_exact in (True, False):
        pairings = ((index, _in_order_of(index, degrees)) for index in counters)
        fitting = [
            paired
            for index, paired in pairings
            if any(_agree(other, paired, is_exact) for other in counters if other is not index)
        ]
        if len(fitting) == 1:
            return fitting[0]
    return None


def _by_angle(degrees: np.ndarray, series: names.Series) -> np.ndarray | None:
    """The angles in the order that fits the names. None if the names hold angles, and none fits."""
    named = []
    for field in series.fields:
        values = np.array(field.values, float)
        is_index = field.is_counter and not field.is_degrees and (np.diff(values) > 0).all()
        is_in_step = _is_monotonic(values) and _is_monotonic(degrees) and not series.is_reordered
        may_be_angle = np.ptp(values) >= _LEAST_SPAN and np.abs(values).max() <= _LARGEST
        # Seconds of the clock or a detector's temperature repeat far more than angles do.
        is_varied = len(np.unique(values)) > len(values) / 4
        if may_be_angle and is_varied and not is_index and not is_in_step:
            named.append(values)
    for is_exact in (True, False):
        if any(_agree(values, degrees, is_exact) for values in named):
            return degrees
        for values in named:
            if _agree(values, paired := _in_order_of(values, np.sort(degrees)), is_exact):
                return paired
    return degrees if all(map(_is_monotonic, named)) else None


def _is_monotonic(values: np.ndarray) -> bool:
    """Whether the values only rise or only fall, apart from wrapping round at 360."""
    steps = np.diff(np.unwrap(values, discont=300, period=360))
    return bool((steps >= 0).all() or (steps <= 0).all())
