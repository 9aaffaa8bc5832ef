"""Choosing a scan's angles, from the options or its files, and converting them to degrees."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gdsbatch import InputError, to_numpy
from gdsbatch.toolkit import foreign
from recon.scans.contents import ScanContents, StoredAngles
from recon.scans.named_angles import pair_with_names
from recon.scans.stacks import Stack
from recon.scans.tables import ANGLE, read_table
from recon.settings.messages import Messages, listed
from recon.settings.options import Options

# A span up to this could be a full turn in radians, with some over-scan.
_RADIAN_SPAN = 2.2 * np.pi
_DEGREES_IN = {"deg": 1.0, "rad": 180 / np.pi, "mdeg": 1e-3, "mrad": 0.18 / np.pi}

_PAIRED = {"each file has the angle that its name holds": 1}
_REPEAT_FIRST = {"a repeated first angle is dropped in place of the last": 1}
_THOUSANDTHS = {"angles in mrad or mdeg are converted": 1}


class Angles(NamedTuple):
    """Degrees for every view, or None if neither the options nor the scan's files give angles."""

    degrees: np.ndarray | None
    # The views whose file was deleted, and its angle with it. Their `degrees` are interpolated.
    deleted: np.ndarray
    revisions: dict[str, int]
    # The number of views that the scan is to have, if a list of angles says so.
    expected: int | None = None


def resolve_angles(
    contents: ScanContents, projections: Stack, options: Options, messages: Messages
) -> Angles:
    views, given = len(projections), options.angles
    is_view = np.ones(views, bool) if contents.is_view is None else contents.is_view
    deleted = np.zeros(0, int)
    revisions: dict[str, int] = {}
    if getattr(options, "vectors", None) is not None:
        return Angles(None, deleted, revisions)
    if options.endpoint and not is_range(given):
        raise InputError('`endpoint=True` goes with `angles="START:STOP"`')
    if is_range(given):
        degrees = _given_degrees(_even_steps(given, views, options.endpoint), options)
    elif given is not None and not isinstance(given, str | os.PathLike):
        degrees = _given_degrees(_checked(given, "the angles"), options)
    elif stored := (contents.angles if given is None else read_angle_file(given)):
        for warning in stored.warnings:
            messages.warn(warning)
        # The angles of flats and darks may be NaN, so they are dropped before any check.
        stored = replace(stored, values=_of_views(stored.values, is_view))
        revisions |= stored.revisions
        degrees = _stored_degrees(stored, options, messages, revisions)
    else:
        return Angles(None, deleted, revisions)
    degrees = _of_views(degrees, is_view)
    is_counted = not is_range(given) and (given is not None or len(degrees) > views)
    expected = len(degrees) if is_counted else None
    if options.allow_incomplete and len(degrees) != views:
        # The list may be ahead of the frames or behind them. The scan ends with the shorter.
        return Angles(_turned(degrees[:views], options), deleted, revisions, expected)
    if projections.gap and len(degrees) == views - len(missing := projections.unwritten()):
        degrees, deleted = _across_gaps(degrees, missing, projections.gap, messages), missing
    degrees = _match_count(degrees, views, messages, revisions)
    if contents.series and len(contents.series.files) == views:
        named = pair_with_names(degrees, contents.series, messages)
        if not np.array_equal(named, degrees):
            degrees, revisions = named, revisions | _PAIRED
    return Angles(_turned(degrees, options), deleted, revisions, expected)


def _turned(degrees: np.ndarray, options: Options) -> np.ndarray:
    return (-degrees if options.reverse_angles else degrees) + options.angle_offset


def _across_gaps(
    degrees: np.ndarray, missing: np.ndarray, gap: str, messages: Messages
) -> np.ndarray:
    """Spread angles that were given only for the files that exist over all the views."""
    views = np.arange(len(degrees) + len(missing))
    present = np.setdiff1d(views, missing)
    steps = np.abs(np.diff(degrees))
    # If the angles do not jump where a file is missing, they may belong to other views.
    over_gaps = steps[np.diff(present) > 1]
    jumps = len(over_gaps) and (over_gaps > 1.5 * np.median(steps)).all()
    (messages.note if jumps else messages.warn)(
        f"{gap} is missing. There is an angle for each of the {len(degrees)} files that exist, so "
        f"views {listed(missing)} are left out"
        + ("" if jumps else "; check that the angles skip them")
    )
    return np.interp(views, present, degrees)


def read_angle_file(path: str | os.PathLike[str]) -> StoredAngles:
    table = read_table(path, [ANGLE], allow_nan=True)
    angles, (unit,) = table.values[:, 0], table.units
    return StoredAngles(angles, unit, table.origin, table.warnings, table.revisions)


def _of_views(angles: np.ndarray, is_view: np.ndarray) -> np.ndarray:
    """If there is an angle for every frame, drop those of the flats and darks."""
    return np.ravel(angles)[is_view] if np.size(angles) == len(is_view) else angles


def is_range(given: Any) -> bool:
    return isinstance(given, slice) or (
        isinstance(given, str)
        and ":" in given
        and "::" not in given
        and not os.path.exists(os.path.expanduser(given))
    )


def _even_steps(given: slice | str, views: int, endpoint: bool) -> np.ndarray:
    ends = given.split(":") if isinstance(given, str) else [given.start, given.stop, given.step]
    try:
        start, stop = (float(end) for end in ends if end is not None)
    except ValueError:
        raise InputError(
            f"`angles=` must be START:STOP or an existing file, not {given!r}"
        ) from None
    return _checked(np.linspace(start, stop, views, endpoint=endpoint), f'`angles="{given}"`')


def _checked(values: Any, origin: str) -> np.ndarray:
    try:
        angles = np.atleast_1d(np.squeeze(to_numpy(foreign.adopt(values)).astype(np.float64)))
    except InputError:
        raise
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{origin} must be numbers") from None
    if angles.ndim != 1 or not len(angles):
        raise InputError(f"{origin} must be one number per view, not of shape {angles.shape}")
    if len(bad := np.flatnonzero(~np.isfinite(angles))):
        raise InputError(
            f"{origin}: angle {bad[0]} is {angles[bad[0]]}; give others with `angles=`"
        )
    return angles


def _given_degrees(angles: np.ndarray, options: Options) -> np.ndarray:
    """Convert angles given as a range or an array: degrees, unless the options say otherwise."""
    if options.angle_unit is None and np.ptp(angles) <= _RADIAN_SPAN:
        raise InputError(
            f"the angles span only {np.ptp(angles):.4g}, which looks like radians: "
            'say which with `angle_unit="rad"` or `angle_unit="deg"`'
        )
    return np.degrees(angles) if options.angle_unit == "rad" else angles


def _stored_degrees(
    stored: StoredAngles, options: Options, messages: Messages, revisions: dict[str, int]
) -> np.ndarray:
    """Convert angles from a file. Their span checks a stated unit, or decides a missing one."""
    angles = _checked(stored.values, stored.origin)
    stated = (stored.unit or "").lower().replace("°", "deg")
    unit, span = options.angle_unit or ANGLE.unit_in(stated), np.ptp(angles)
    if unit in ("mdeg", "mrad"):
        revisions |= _THOUSANDTHS
    elif unit is None:
        unit = "rad" if span <= _RADIAN_SPAN else "deg"
        say = messages.warn if unit == "rad" else messages.notes.append
        say(
            f"{stored.origin} gives no unit; from their span of {span:.4g} the angles are taken as "
            f"{'radians' if unit == 'rad' else 'degrees'} (`angle_unit=` sets it)"
        )
    elif options.angle_unit is None:
        is_few_degrees = unit == "deg" and 0 < span <= _RADIAN_SPAN
        steps = np.abs(np.diff(angles))
        is_many_turns = unit == "rad" and 170 <= span <= 730 and np.median(steps) < 1.9
        if is_few_degrees or is_many_turns:
            raise InputError(
                f"{stored.origin} is labelled {stored.unit} but spans {span:.4g}, which fits the "
                "other unit: say which is right with `angle_unit=`"
            )
    return angles * _DEGREES_IN[unit]


def _match_count(
    degrees: np.ndarray, views: int, messages: Messages, revisions: dict[str, int]
) -> np.ndarray:
    """Drop repeats at the ends, or a last angle that closes the turn, to leave one per view."""
    if len(degrees) == views:
        return degrees
    is_closed = False
    if len(degrees) == views + 1 and views > 1:
        turn, step = abs(degrees[-1] - degrees[0]), np.median(np.abs(np.diff(degrees)))
        is_closed = abs(turn - 180 * round(turn / 180)) < step / 2
    # The stage stands still while flats and darks are taken, so a log repeats its end angles.
    moves = np.flatnonzero(np.abs(np.diff(degrees)) > 0.02 * np.ptp(degrees) / len(degrees))
    if len(moves) and moves[-1] + 2 - moves[0] == views:
        messages.warn(
            f"there are {len(degrees)} angles for {views} views: {moves[0]} repeats at the start "
            f"and {len(degrees) - moves[0] - views} at the end are dropped"
        )
        revisions |= _REPEAT_FIRST if is_closed and moves[0] else {}
        return degrees[moves[0] : moves[-1] + 2]
    if is_closed:
        messages.warn(
            f"there are {len(degrees)} angles for {views} views: the last, "
            f"{degrees[-1]:g}, closes the turn and is dropped"
        )
        return degrees[:-1]
    raise InputError(
        f"there are {len(degrees)} angles for {views} views; give one per view with `angles=`"
        + ", or for an unfinished scan `allow_incomplete=True` or `follow=True`"
        * (len(degrees) > views)
    )
