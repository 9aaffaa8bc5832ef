"""The CPU version of repair.cu."""

import numba
import numpy as np

_MARK = 1 << 16


@numba.njit(nogil=True, cache=True)
def _repair_line(line: np.ndarray, low: float, high: float, blank: float) -> int:
    columns, bad = len(line), 0
    for c in range(columns):
        bad += not ((line[c] > low) & (line[c] < high))
    start = 0
    while bad and start < columns:
        stop = start
        while stop < columns and not low < line[stop] < high:
            stop += 1
        if stop > start:
            left = line[start - 1] if start > 0 else line[stop] if stop < columns else blank
            right = line[stop] if stop < columns else left
            for c in range(start, stop):
                part = (c - start + 1) / (stop - start + 1)
                line[c] = left * (1 - part) + right * part
        start = stop + 1
    return bad


@numba.njit(nogil=True, cache=True)
def repair(
    first: int,
    last: int,
    lines: np.ndarray,
    counts: np.ndarray,
    low: float,
    high: float,
    blank: float,
) -> None:
    """Repair the lines `first:last`."""
    for number in range(first, last):
        counts[number] = _repair_line(lines[number], low, high, blank)


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _to_transmission(
    line: np.ndarray,
    dark: np.ndarray,
    gain: np.ndarray,
    scale: float,
    special: np.ndarray,
    seen: np.ndarray,
) -> int:
    """Convert a line of counts, and return its number of marks, which become 0."""
    top, top_above, wrap_below, wrap, wrap_until = special
    unusual = marks = 0
    for c in range(len(line)):
        unusual += (line[c] < 0) | (line[c] == top)
    if not unusual:
        # Without branches, this loop is vectorised.
        for c in range(len(line)):
            line[c] = (line[c] - dark[c]) * scale / gain[c]
        return 0
    for c in range(len(line)):
        stored = line[c]
        signal = (stored - dark[c]) * scale
        if stored < wrap_below and signal + wrap * scale < wrap_until * gain[c]:
            signal, seen[1] = (stored + wrap - dark[c]) * scale, 1
        line[c] = signal / gain[c]
        is_top = stored == top and line[c] > top_above
        if is_top:
            seen[2] = 1
        if is_top or (stored in (-1, -2) and line[c] <= 0):
            line[c], marks = 0, marks + 1
    return marks


@numba.njit(nogil=True, cache=True, fastmath={"reassoc"})
def _signal(line: np.ndarray, gain: np.ndarray, low: float, high: float) -> float:
    """The sum of the line's good values, each times its gain."""
    total = np.float32(0)
    for c in range(len(line)):
        signal = line[c] * gain[c]
        total += signal if (line[c] > low) & (line[c] < high) else np.float32(0)
    return float(total)


@numba.njit(nogil=True, cache=True)
def normalise(
    first: int,
    last: int,
    block: np.ndarray,
    counts: np.ndarray,
    seen: np.ndarray,
    alarms: np.ndarray,
    dark: np.ndarray,
    gains: np.ndarray,
    expected: np.ndarray,
    first_row: int,
    lighting: np.ndarray,
    special: np.ndarray,
    low: float,
    high: float,
    blank: float,
) -> None:
    """Normalise and repair the views `first:last`."""
    groups, columns = len(gains), block.shape[2]
    own_gain = np.ones(columns, np.float32)
    for view in range(first, last):
        for row in range(block.shape[1]):
            line, at, marks = block[view, row], first_row + row, 0
            gain = gains[0, at] if groups == 1 else own_gain
            if groups > 1:
                group = min(int(lighting[view, 0]), groups - 2)
                part = lighting[view, 0] - np.float32(group)
                before, after = gains[group, at], gains[group + 1, at]
                for c in range(columns):
                    gain[c] = before[c] + part * (after[c] - before[c])
            if groups:
                scale = lighting[view, 1]
                marks = _to_transmission(line, dark[at], gain, scale, special, seen[view])
            signal = _signal(line, gain, low, high)
            bad = _repair_line(line, low, high, blank)
            counts[view, row] = bad + marks * _MARK
            if bad == columns or counts[view, row] != (expected[at] if groups else 0):
                # Threads may lose each other's additions, but the number still changes.
                alarms[0] += 1
            if bad < columns:
                light = np.exp(-signal / (columns - bad)) if low < 0 else signal / columns
                seen[view, 0] = max(seen[view, 0], min(light, high))
