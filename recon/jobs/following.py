"""Following a scan while it is written: its views are read as they come, and then its job runs."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from gdsbatch import Error, InputError, StorageError
from gdsbatch.toolkit import Array, File, choose_device, user_path
from recon.jobs.wholeness import signature_of, why_partial
from recon.pipeline.context import Context
from recon.pipeline.in_memory import reconstruct_in_memory
from recon.pipeline.request import open_request
from recon.prepare.row_stream import cut
from recon.scans.growing import Samples
from recon.scans.holding import FRAMES_AT_ONCE, HeldFrames, HoldingLoader
from recon.scans.loading import FrameLoader
from recon.scans.scan import Scan, open_scan
from recon.scans.selection import select
from recon.settings.messages import Messages
from recon.settings.options import IMAGE_OPTIONS, SCAN_GROUPS, overridden, specs

_log = logging.getLogger(__name__)

IDLE_SECONDS = 60.0
# How often the files are looked at, and how long they must rest before the last frame is whole.
POLL_SECONDS, _SETTLE_SECONDS = 0.05, 0.2
# The share of the memory limit that may hold views.
_HELD = 0.5
# With any of these, the job reads only a part of each view, or reads it elsewhere.
_NOT_HELD = ("slices", "rows", "views", "series", "dry_run")
# These may not fit the views so far, or the one slice.
_NOT_REHEARSED = ("rows", "views", "series", "beam_hardening")
_LEAST_TO_REHEARSE = 32


class Follower:
    """`wait` gives the scan once it has ended, and `serve` hands a job the views that are read.

    `try_out` is given a slice of the first views, to load whatever the caller will need for one.
    """

    def __init__(
        self,
        scan: Any,
        options: Mapping[str, Any],
        may_hold: bool,
        try_out: Callable[[Array], object] = lambda _: None,
    ) -> None:
        if isinstance(scan, Scan) and scan._source.path:
            scan, options = scan._source.path, overridden(scan._given, options)
        if not isinstance(scan, str | os.PathLike):
            raise InputError("`follow=True` needs the path of a scan")
        self._path, self._options = user_path(scan, "the scan"), dict(options)
        self._try_out, self._idle = try_out, options.get("idle") or IDLE_SECONDS
        self._may_hold = may_hold and not any(options.get(name) for name in _NOT_HELD)
        self._may_rehearse = not (options.get("workers") or options.get("scheduler"))
        self._loader: FrameLoader | None = None
        self._held: HeldFrames | None = None
        self._held_files: set[File] = set()
        self._samples, self._seen, self._taken = Samples(), 0, 0
        # The number of views, if it was known before they all came.
        self._expected: int | None = None

    def wait(self, messages: Messages) -> Scan:
        scan, signature, changed = None, None, time.monotonic()
        while True:
            start = time.monotonic()
            if (
                latest := signature_of(self._path, None if self._path.is_dir() else scan)
            ) != signature:
                is_growing = scan is not None
                scan, signature, changed = self._look(), latest, start
                if is_growing and scan and not self._is_counted(scan):
                    self._rehearse(scan)
            rested = start - changed
            if self._is_counted(scan) and rested > _SETTLE_SECONDS and (ended := self._ended()):
                return ended
            if rested > max(self._idle, _SETTLE_SECONDS):
                return self._after_idling(messages)
            # Polling takes at most half of the time.
            now = time.monotonic()
            pause = max(POLL_SECONDS, min(now - start, 1))
            if self._is_counted(scan) and rested <= _SETTLE_SECONDS:
                pause = min(pause, max(changed + _SETTLE_SECONDS - now, 0))
            time.sleep(pause)

    def _rehearse(self, scan: Scan) -> None:
        """Make one slice of the views so far, once, so that the job finds its kernels loaded."""
        if not self._may_rehearse or scan.views < _LEAST_TO_REHEARSE:
            return
        self._may_rehearse, middle = False, scan.rows // 2
        options = {key: self._options[key] for key in self._options.keys() & specs(IMAGE_OPTIONS)}
        options = {key: value for key, value in options.items() if key not in _NOT_REHEARSED}
        options = (
            {"center": (scan.columns - 1) / 2} | options | {"slices": slice(middle, middle + 1)}
        )
        try:
            request, context = open_request(scan, options | {"quiet": True}, Messages(show=None))
            if not request.options.iterates:
                volume = reconstruct_in_memory(replace(request, found={}), context).volume
                assert volume is not None
                with context.device.computing():
                    self._try_out(context.device.put(volume[0]))
        except Exception as error:
            # A part of a scan may fail in ways that the whole will not.
            _log.info("no slice can be made yet: %s", error)

    def _open(self, **more: Any) -> Scan:
        options = {key: self._options[key] for key in self._options.keys() & specs(SCAN_GROUPS)}
        return open_scan(self._path, **options | more)

    def _look(self) -> Scan | None:
        """The views so far. A scan that cannot be opened may only be in the middle of a change."""
        try:
            scan = self._open(allow_incomplete=True)
        except Error as error:
            _log.info("not yet: %s", error)
            return None
        # A file of one frame may be filled in place. `serve` deals with those.
        is_one_file = len(scan._projections.files) == 1 and not scan._source.series
        if scan.views < self._seen - 1 or (is_one_file and self._samples.rewritten()):
            raise StorageError(
                f"{self._path} was rewritten while it was followed: it had {self._seen} views, and "
                f"now has {scan.views} others. Run the job again"
            )
        self._seen, self._expected = scan.views, scan._expected_views or self._expected
        try:
            self._take(scan, is_one_file)
        except (Error, OSError) as error:
            _log.info("the job will read the views itself: %s", error)
            self._held, self._may_hold = None, False
        _log.info("following: %d of %s views", scan.views, self._expected or "an unknown number of")
        return scan

    def _take(self, scan: Scan, is_one_file: bool) -> None:
        """Read all new views but the last, which may be half written."""
        stack, whole = scan._projections, max(scan.views - 1, 0)
        if is_one_file:
            # Only earlier samples can show that the file is still the one that this layout is of.
            was_sampled = bool(self._samples)
            self._samples.add(stack, whole)
            if not was_sampled:
                return
        if not (self._may_hold and self._expected and stack.layout and self._make_room(scan)):
            return
        assert self._held
        assert self._loader
        plane = self._held.rows, self._held.columns
        keys = [(np.array(part), *plane) for part in cut(range(self._taken, whole), FRAMES_AT_ONCE)]
        with self._loader.device.current():
            with closing(self._loader.stored(stack, keys, self._loader.limit // 4)) as read:
                for (frames, *_), values in zip(keys, read, strict=True):
                    self._held.add(stack.frames[frames], values)
            self._loader.device.synchronize()
        if not is_one_file:
            # The last file of a series holds only the last view, which was not read.
            self._held_files |= set(stack.files[:-1] if scan._source.series else stack.files)
        self._taken = max(whole, self._taken)

    def _make_room(self, scan: Scan) -> bool:
        if not self._loader:
            assert self._expected
            device = choose_device(self._options.get("device", "auto"), lambda _: None)
            limit = device.memory_limit(self._options.get("memory_limit"))
            self._loader = FrameLoader(device, self._options.get("engine", "auto"), limit)
            if self._expected * scan.rows * scan.columns * scan.dtype.itemsize <= _HELD * limit:
                plane = range(scan.rows), range(scan.columns)
                with device.current():
                    self._held = HeldFrames(scan._projections, self._expected, *plane, device)
        return bool(self._held)

    def _is_counted(self, scan: Scan | None) -> bool:
        if not scan or not self._expected or scan._source.lacks_frames:
            return False
        return scan.views >= self._expected

    def _ended(self) -> Scan | None:
        """The scan, unless it still lacks something, such as flats that are taken last."""
        try:
            select(scan := self._open(), self._options, Messages(show=None))
        except InputError as error:
            _log.info("not yet: %s", error)
            return None
        return scan

    def _after_idling(self, messages: Messages) -> Scan:
        waited = f"{self._path} has not changed for {self._idle:g} s (`idle=`)"
        if self._options.get("allow_incomplete"):
            messages.note(waited)
            return self._open()
        try:
            selection = select(scan := self._open(), self._options, Messages(show=None))
            if scan.views != self._seen:
                raise InputError(f"only {self._seen} of its {scan.views} frames are written")
        except InputError as error:
            reason: str | None = str(error)
        else:
            reason = why_partial(selection)
        if reason:
            advice = "; `allow_incomplete=True` uses the views so far" * bool(self._seen)
            advice *= "allow_incomplete" not in reason
            raise Error(f"{waited}, but is not a whole scan: {reason}{advice}")
        messages.note(f"{waited}, so its {scan.views} views are taken as the whole scan")
        return scan

    def serve(self, context: Context, scan: Scan) -> Context:
        """The context, with a loader that has the views which were read while waiting."""
        held, self._held, old = self._held, None, context.loader
        is_stale = self._samples.rewritten() or not self._held_files <= set(scan._projections.files)
        if not held or not self._loader or is_stale or self._loader.device != old.device:
            return context
        loader = HoldingLoader(old.device, old.engine, self._loader.limit - held.nbytes)
        loader.held, loader.counts = held, self._loader.counts
        return replace(context, loader=loader)
