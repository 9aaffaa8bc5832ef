"""The check, in every run, that the views fit the geometry. symptoms.py has its tests."""

import itertools
import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import CPU, MIB, Array
from recon.prepare.alignment import symptoms
from recon.prepare.alignment.reading import limit_to_sample, read_views, stated_pose
from recon.prepare.alignment.views import Pose, Views, straightened
from recon.scans.loading import FrameLoader
from recon.scans.selection import ScanSelection
from recon.scans.stacks import Key, Stack
from recon.settings.messages import Messages

_LEAST_VIEWS, _LEAST_COLUMNS = 24, 24
# The band of rows that is read has at most this many rows and pixels, and is binned to `_BINNED`.
_MOST_ROWS, _MOST_PIXELS, _BINNED = 128, 1 << 17, (64, 96)
# Where a few rows cannot be read without much more, as from large chunks, the check is left out.
_MOST_BYTES = 256 * MIB
# The tests take the memory of this many copies of the binned views.
_COPIES = 8


def check_views(
    selection: ScanSelection, center: float, loader: FrameLoader, messages: Messages
) -> None:
    """Warn of the first fault that a few of the views show."""
    for warning in first_fault(selection, center, loader, messages):
        messages.warn(warning)


def first_fault(
    selection: ScanSelection, center: float, loader: FrameLoader, messages: Messages
) -> Iterable[str]:
    """The views are read now. They are judged, on the host alone, as the result is iterated."""
    options = selection.options
    if options.vectors is not None:
        return ()
    is_helix = options.heights is not None or bool(options.pitch)
    if len(selection.views) < _LEAST_VIEWS or len(selection.columns) < _LEAST_COLUMNS:
        return ()
    probe = symptoms.probe_of(selection.angles)
    turns = (np.ptp(probe.turned) + probe.step) / (2 * np.pi)
    if turns > 1.9 and not is_helix:
        messages.note(
            f"the views span {turns:.3g} turns, which are averaged; for a helix, give `pitch=`"
        )
    if not (views := _sample(selection, probe.views, loader)):
        return ()
    pose = stated_pose(selection, center)
    pose = pose._replace(shifts=pose.shifts[probe.views])
    return itertools.islice(faults_of(views, pose, probe, is_helix), 1)


def _sample(selection: ScanSelection, chosen: np.ndarray, loader: FrameLoader) -> Views | None:
    height, width = selection.scan.rows, len(selection.read_columns)
    count = min(height, _MOST_ROWS, max(_MOST_PIXELS // width, 16))
    first = min(max(round(selection.center_row - (count - 1) / 2), 0), height - count)
    rows, needed = range(first, first + count), limit_to_sample(selection, loader.device, count)
    if not loader.device.is_gpu:
        needed += _COPIES * 4 * len(chosen) * min(count, _BINNED[0]) * min(width, _BINNED[1])
    if loader.limit < needed:
        return None
    sampler = _Sampler(loader.device, loader.engine, min(loader.limit, _MOST_BYTES // 2))
    try:
        with closing(read_views(selection, sampler, [chosen], rows, _BINNED, CPU)) as batches:
            return next(batches)
    except InputError:
        # The run reports whatever is wrong with the rows that it uses.
        return None
    finally:
        # The job's plan counts on the whole of the limit.
        if selection.options.memory_limit:
            loader.device.trim()


class _Sampler(FrameLoader):
    """Reads that do not count as the job's. It raises `InputError` rather than make costly ones.

    Compressed chunks are asked for whole. A read of a part would begin to fill the cache of decoded
    data, in a tiling that does not suit the job.
    """

    def stream(self, stack: Stack, keys: Iterable[Key], limit: int) -> Generator[Array, None, None]:
        keys = list(keys)
        parts = [part for key in keys for part in self._whole_chunks(stack, key)]
        wides = [wide for wide, _ in parts]
        pixels = [len(frames) * len(rows) * len(columns) for frames, rows, columns in wides]
        size, largest = sum(pixels) * stack.dtype.itemsize, 4 * max(pixels, default=0)
        if largest > limit or max(size, self.plan(stack, wides, limit).bytes_read) > _MOST_BYTES:
            raise InputError(f"a few rows of {stack.name} cannot be read cheaply")
        with closing(super().stream(stack, wides, limit)) as blocks:
            pieces = (block[inner] for block, (_, inner) in zip(blocks, parts, strict=True))
            for key in keys:
                count = len(self._whole_chunks(stack, key))
                yield self.device.xp.concatenate([next(pieces) for _ in range(count)])

    def _whole_chunks(self, stack: Stack, key: Key) -> list[tuple[Key, tuple[Any, ...]]]:
        """What to read for a key, and the index of the wanted part of each read."""
        layout, (frames, rows, columns) = stack.layout, key
        if not layout or not (layout.filters or layout.fallback):
            return [(key, ())]
        deep, high, _ = stack._sizes(layout.chunks)
        tall = rows if 2 * high <= len(rows) else range(stack.shape[1])
        plane = tall, range(stack.shape[2])
        top = rows.start - tall.start
        inner = slice(top, top + len(rows)), slice(columns.start, columns.stop)
        if deep > 1:
            return [((np.arange(len(stack)), *plane), (self.device.put(frames), *inner))]
        return [((frames[n : n + 1], *plane), (slice(None), *inner)) for n in range(len(frames))]


def faults_of(views: Views, pose: Pose, probe: symptoms.Probe, is_helix: bool) -> Iterator[str]:
    """Warnings, from the most certain on. One fault also spoils the tests that follow it."""
    if is_helix:
        # Only neighbours are compared, and each group of them is seen at its own height.
        middles = np.zeros_like(pose.shifts)
        middles[probe.groups] = pose.shifts[probe.groups[:, 1:2]]
        pose = pose._replace(shifts=(pose.shifts - middles) * middles.any(axis=1, keepdims=True))
    straight = straightened(views, pose, symptoms.BLUR)
    if (jitter := symptoms.jitter(straight, probe)).any():
        remedy = "`shifts=` gives each view's" if is_helix else 'try `shifts="auto"`'
        yield f"the views jitter by about {_pixels(jitter)}, which blurs the image; {remedy}"
    if is_helix:
        return
    if not pose.tilt and (arc := symptoms.true_arc(straight, probe)):
        stated = math.degrees(np.ptp(probe.turned) + probe.step)
        likeness = "like the first" if arc == 360 else "the mirror image of the first"
        yield (
            f"the views do not fit their angles, which span {stated:.0f} degrees: the last view is "
            f'{likeness}, as after {arc} degrees. Try `angles="0:{arc}"`'
        )
    lean = symptoms.lean(views, pose, probe, straight)
    if any(lean := lean if any(lean) else symptoms.lean_of_opposites(straight, pose, probe)):
        yield "the views do not fit the geometry, which blurs the image: " + "; and ".join(
            _leanings(lean, pose, probe)
        )
    if (gap := symptoms.closing_gap(straight, probe)).any():
        yield (
            f"the sample drifts: after a full turn it is about {_pixels(gap)} from where it began. "
            'Try `shifts="auto"`, or check `angles=`'
        )


def _pixels(sizes: np.ndarray) -> str:
    named = zip(sizes, ("columns", "rows"), strict=True)
    return " and ".join(f"{size:.1f} {name}" for size, name in named if size)


def _leanings(lean: symptoms.Lean, pose: Pose, probe: symptoms.Probe) -> Iterator[str]:
    if lean.roll:
        yield (
            f"the axis leans in the detector's plane, with a roll of about "
            f'{math.degrees(pose.roll + lean.roll):.2g} degrees (try `detector_roll="auto"`)'
        )
    if lean.tilt:
        other = ", or check `center_row=`" * math.isfinite(pose.source)
        yield (
            f"the axis has a tilt of about {math.degrees(pose.tilt + lean.tilt):.2g} degrees along "
            f'the beam, as in laminography (try `axis_tilt="auto"`{other})'
        )
    if lean.rise:
        turns = probe.turned[probe.views.argmax()] / (2 * np.pi)
        pitch = f"{lean.rise / turns:.3g} pixels a turn" if turns else "that"
        yield (
            f"the sample moves by about {abs(lean.rise):.1f} rows along the axis (for drift, try "
            f'`shifts="auto"`; for a helix, give `pitch=`, which is about {pitch})'
        )
