"""`fbp` in a loop: calls that differ only in their values share one job, plan and algorithm.

Setting those up takes several milliseconds, which is far longer than a small volume's kernels.
"""

import copy
import math
import zlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gdsbatch.toolkit import Array, LruCache, device_of
from recon.algorithms.base import Algorithm
from recon.pipeline.aligning import automatic_options
from recon.pipeline.checks import check_finished
from recon.pipeline.context import Context
from recon.pipeline.job import Job
from recon.pipeline.planner import Plan, plan_job
from recon.pipeline.progress import Advance, no_progress
from recon.pipeline.request import JobRequest
from recon.pipeline.resolving import resolve
from recon.pipeline.streaming import check_volume_fits, run_in_place
from recon.prepare.alignment.quick_check import first_fault
from recon.scans.loading import FrameLoader
from recon.scans.selection import ScanSelection
from recon.settings.messages import Messages
from recon.settings.parsing import Automatic

# What is kept takes at most this share of a device's free memory.
_SHARE_KEPT = 1 / 48
_CALLS_REMEMBERED = 64
# The options whose text is the name of a file.
_FILES = ("angles", "heights", "shifts", "vectors", "distortion")

_Open = Callable[[Array, Mapping[str, Any], Messages], tuple[JobRequest, Context]]


class _Kept(NamedTuple):
    """The job is that of a stand-in for the array, so that it keeps no caller's array alive."""

    job: Job
    plan: Plan
    algorithm: Algorithm
    warnings: list[str]
    nbytes: int


# The calls that were made, and how many there have been with each geometry.
_seen: LruCache[bool] = LruCache()
_counts: LruCache[int] = LruCache()
_kept: LruCache[_Kept] = LruCache()


def repeated(array: Array, options: Mapping[str, Any], open_array: _Open) -> Array | None:
    """The volume, if there was a call like this before. `options` are parsed, with the angles.

    As for any call, the values are checked, and now and then whether they fit the geometry.
    """
    device = device_of(array)
    if not _can_repeat(options) or (key := _key_of(array, options)) is None:
        return None
    if not _seen.get(key):
        _seen.put(key, True, limit=_CALLS_REMEMBERED)
        return None
    free = device.memory_limit(None)
    # While it is in use, no other thread can find it.
    if not (kept := _kept.pop(key) or _set_up(array, options, open_array)):
        return None
    job, limit = _with_array(kept.job, array), min(options.get("memory_limit", free), free)
    context = Context(FrameLoader(device, "posix", limit), Messages())
    for warning in kept.warnings:
        context.messages.warn(warning)
    advance = checking(job, context) if _is_check_due(job.request.selection) else no_progress
    check_volume_fits(job, 4, free)
    volume = device.xp.empty(job.shape, np.float32)
    run_in_place(volume, job, kept.plan, context, advance, kept.algorithm)
    check_finished(job, context)
    if kept.nbytes <= (room := int(_SHARE_KEPT * free)):
        # That check waited for the device, so any stream may use the algorithm next.
        _kept.put(key, kept, limit=room, size=kept.nbytes)
    return volume


def rarely_checked(request: JobRequest) -> JobRequest:
    """The request, marked as aligned already unless it is time to check its views."""
    if automatic_options(request.options) or _is_check_due(request.selection):
        return request
    return replace(request, found={})


def checking(job: Job, context: Context) -> Advance:
    """Progress that checks the views once the last slab is queued, while the GPU is still busy."""
    fault = first_fault(job.request.selection, job.center, context.loader, context.messages)
    left = float(len(job.slices))

    def advance(slices: float, text: str = "") -> None:
        nonlocal left
        if (left := left - slices) < 1e-6:
            for warning in fault:
                context.messages.warn(warning)

    # An iterative job is long, and on the CPU the check would share the job's memory limit.
    if job.problem or not context.device.is_gpu:
        advance(left)
    return advance


def _is_check_due(selection: ScanSelection) -> bool:
    """Count a call. Of those with one geometry, the 1st, 2nd, 4th, 8th... are checked."""
    options = selection.options
    path = options.detector_roll, options.axis_tilt, options.pitch, selection.source
    key = selection.projections.shape, zlib.crc32(selection.angles.tobytes()), path
    return _counts.put(key, (_counts.get(key) or 0) + 1, limit=_CALLS_REMEMBERED).bit_count() == 1


def _with_array(job: Job, array: Array) -> Job:
    selection = job.request.selection
    selection = replace(selection, projections=selection.projections.changed(array=array))
    return replace(job, request=replace(job.request, selection=selection))


def _can_repeat(options: Mapping[str, Any]) -> bool:
    """Whether the job needs no flats, no search, and no file, which could change."""
    is_filtered = options.get("algorithm", "auto") in ("auto", "fourier", "direct")
    has_frames = options.keys() & {"flats", "flats_after", "darks"}
    has_files = any(isinstance(options.get(name), str) for name in _FILES)
    return is_filtered and options.get("center") is not None and not (has_frames or has_files)


def _key_of(array: Array, options: Mapping[str, Any]) -> Hashable | None:
    """None if an option is automatic, or is not made of numbers and text."""

    def frozen(value: Any) -> Hashable:
        if isinstance(value, np.ndarray):
            return value.dtype.str, value.shape, value.tobytes()
        if isinstance(value, slice):
            return value.start, value.stop, value.step
        if isinstance(value, tuple | list):
            return tuple(map(frozen, value))
        if isinstance(value, Automatic) or not isinstance(value, int | float | str | None):
            raise TypeError
        return type(value).__name__, value

    try:
        return device_of(array), array.shape, array.dtype.str, frozen(tuple(options.items()))
    except TypeError:
        return None


def _set_up(array: Array, options: Mapping[str, Any], open_array: _Open) -> _Kept | None:
    """None if the job is for another device, or so large that setting it up does not matter."""
    device = device_of(array)
    stand_in = device.xp.broadcast_to(device.xp.zeros((), array.dtype), array.shape)
    # The caller may change its angles and shifts later.
    request, context = open_array(stand_in, copy.deepcopy(options), Messages(show=None))
    if context.device != device:
        return None
    job, free = resolve(replace(request, found={}), context), device.memory_limit(None)
    if 4 * math.prod(job.shape) > free / 8:
        return None
    plan = plan_job(job, context, [job.slices], buffered=False)
    assert isinstance(plan, Plan)
    algorithm = job.algorithm(device)
    algorithm.allocate(plan.sizes)
    return _Kept(job, plan, algorithm, context.messages.warnings, algorithm.memory(plan.sizes))
