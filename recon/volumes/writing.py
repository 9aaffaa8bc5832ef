"""Streaming slabs that are made from volumes into a new volume, which is published when whole."""

import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from gdsbatch import InputError, StorageError
from gdsbatch.toolkit import (
    MIB,
    Array,
    Description,
    DiskArray,
    PendingOutput,
    SliceMap,
    attach,
    choose_device,
    format_size,
    html_table,
    least_staging,
    limit_too_small,
    user_path,
)
from recon.pipeline.encoding import Encoding
from recon.pipeline.progress import duration, progress
from recon.prepare.damage import DamageLog
from recon.settings.messages import Messages, listed
from recon.settings.options import WRITING_OPTIONS, Options
from recon.settings.records import Record, now
from recon.volumes.volume import StoredVolume

# Larger slabs gain nothing. On the CPU, they would no longer stay in its caches.
_GPU_SLAB, _CPU_SLAB = 512 * MIB, 32 * MIB
# For each voxel that is written: its encoded copy, the masks that count lost values, and a pyramid.
_ENCODING_BYTES = 8
_MUCH_CLIPPED = 0.01


@dataclass(frozen=True, repr=False)
class Written:
    """A volume that was made from others. Its attributes are the keys of the command's `--json`."""

    output: str
    shape: tuple[int, ...]
    dtype: str
    units: str | None
    voxel_size: float | None
    origin: list[float] | None
    output_range: tuple[float, float] | None
    clipped_fraction: float
    device: str
    bytes_read: int
    bytes_written: int
    seconds: float
    warnings: list[str]
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def _lines(self) -> list[str]:
        units = f" in {self.units}" if self.units else ""
        lines = [
            f"{self.output}: {' x '.join(map(str, self.shape))} {self.dtype}{units}",
            f"read {format_size(self.bytes_read)} and wrote {format_size(self.bytes_written)} "
            f"in {duration(self.seconds)}, on {self.device}",
        ]
        if self.output_range:
            low, high = self.output_range
            lines.append(f"{self.dtype} for {low}:{high}; {self.clipped_fraction:.3%} clipped")
        return lines

    def summary(self) -> str:
        return "\n  ".join(self._lines() + [f"note: {note}" for note in self.notes])

    def __repr__(self) -> str:
        return "\n".join([*(f"warning: {each}" for each in self.warnings), self.summary()])

    def _repr_html_(self) -> str:
        title, *rows = self._lines()
        return html_table(title, [[row] for row in rows], self.notes, self.warnings)


class VolumeOutput:
    """A new volume that is made from `sources`. In a `with` block, it is locked and on its device.

    Ask `slab_length` how many slices to take at once, read through `reading`, and pass the slabs
    to `write`. Half of the memory limit is for reading, a quarter for slabs, and a quarter for
    writing. `options` are parsed `WRITING_OPTIONS`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        sources: Sequence[StoredVolume],
        options: Mapping[str, Any],
        messages: Messages,
    ) -> None:
        self._start = time.perf_counter()
        self.options = Options(**{key: options[key] for key in options.keys() & WRITING_OPTIONS})
        self._sources, self._messages, messages.strict = sources, messages, self.options.strict
        # Only a check. A `Path` would lose the final slash that asks for a folder.
        user_path(path, "the output")
        self._output = PendingOutput(
            path,
            overwrite=self.options.overwrite,
            compress=self.options.compress,
            inputs=[source.path.resolve() for source in sources],
        )
        for source in sources:
            if self._output.path.is_relative_to(source.path.resolve()):
                raise InputError(f"{path} lies inside {source.path}; choose another `output=`")
        self.device = choose_device(self.options.device, messages.warn)
        self._limit = self.device.memory_limit(self.options.memory_limit)
        self._bytes_read = 0

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            self._output.take()
            undo.callback(self._output.release)
            self._output.check_replaceable()
            for note in self._output.notes():
                self._messages.note(note)
            undo.enter_context(self.device.computing())
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def slab_length(self, read: int, work: int, written: int, readers: int = 1) -> int:
        """The slices to make at once. A memory limit that is too small for one is refused.

        For each of its slices, a slab takes `read` voxels from each of up to `readers` sources at
        once, uses `work` bytes on the way, and has `written` voxels.
        """
        work += _ENCODING_BYTES * written
        to_read = max(source.limit_to_read(self.device, read) for source in self._sources)
        staging = least_staging(8 * written if self.options.compress else 0)
        if self._limit < (needed := max(2 * readers * to_read, 4 * work, 4 * staging)):
            raise limit_too_small(self._limit, needed, f"writing {self._output.path}")
        most = min(self._limit // 4, _GPU_SLAB if self.device.is_gpu else _CPU_SLAB)
        length, share = max(most // work, 1), self._limit // (2 * readers)
        # Leave the reader room for the slabs that it reads ahead.
        while length > 1 and any(
            source.limit_to_read(self.device, 4 * length * read) > share for source in self._sources
        ):
            length //= 2
        return length

    @contextmanager
    def reading(self, source: StoredVolume, readers: int = 1) -> Iterator[DiskArray]:
        """The source as an array on the device, while at most `readers` are open at once."""
        with source.open(self.device, self.options.engine, self._limit // (2 * readers)) as array:
            try:
                yield array
            finally:
                self._bytes_read += array.stats.bytes_read

    def write(
        self,
        slabs: Iterable[Array],
        shape: tuple[int, ...],
        encoding: Encoding,
        details: Record,
        first_slice: int = 0,
    ) -> Written:
        """Write the slabs in order, and publish. Whatever goes wrong, nothing is left behind.

        A slab is (slices, y, x) on the device, and may be overwritten. Float32 values are encoded.
        Any others must be of the output's type already. `details` go in the record, with at least
        `origin`, `voxel_size` and `units`; their `warnings` and `clipped_fraction` are added to.
        """
        output, damage = self._output, DamageLog()
        details = {"origin": None, "voxel_size": None, "units": None, **details, "date": now()}
        details["output_range"] = encoding.span and list(encoding.span)
        *times, _, height, width = shape
        volume = Description(
            (math.prod(shape[:-2]), height, width),
            encoding.dtype,
            first_slice=first_slice,
            details=self._with_findings(details, 0),
            time_points=sum(times),
        )
        output.check_space(volume)
        try:
            written = self._stream(slabs, output.create(volume), volume, encoding, damage)
            self._check(encoding, damage, clipped := damage.total("clipped") / math.prod(shape))
        except BaseException:
            output.discard()
            raise
        final = self._with_findings(details, clipped)
        output.publish(replace(volume, details=final) if final != volume.details else None)
        return Written(
            output=str(output.path),
            shape=shape,
            dtype=encoding.dtype.name,
            output_range=encoding.span,
            **{key: final[key] for key in ("units", "voxel_size", "origin", "clipped_fraction")},
            device=str(self.device),
            bytes_read=self._bytes_read,
            bytes_written=written,
            seconds=time.perf_counter() - self._start,
            warnings=self._messages.warnings,
            notes=self._messages.notes,
        )

    def _with_findings(self, details: Record, clipped: float) -> Record:
        warnings = [*dict.fromkeys([*details.get("warnings", ()), *self._messages.warnings])]
        # The same voxels are likely to have been clipped before, so the fractions are not added.
        clipped = float(max(clipped, details.get("clipped_fraction", 0)))
        return details | {"warnings": warnings, "clipped_fraction": clipped}

    def _stream(
        self,
        slabs: Iterable[Array],
        places: SliceMap,
        volume: Description,
        encoding: Encoding,
        damage: DamageLog,
    ) -> int:
        """Returns the bytes written, once they are durable."""
        first, total, xp = 0, math.prod(volume.shape[:-2]), self.device.xp
        with ExitStack() as stack:
            writer = attach(places, self.device, self.options.engine, self._limit // 4)
            stack.enter_context(closing(writer))
            advance = stack.enter_context(progress(total, self.options.quiet))
            if hasattr(slabs, "close"):
                stack.callback(slabs.close)
            for slab in slabs:
                slab = xp.ascontiguousarray(slab)
                if slab.dtype == np.float32:
                    slab = encoding.encode_and_note(first, slab, damage)
                assert (slab.dtype, slab.shape[1:]) == (volume.dtype, volume.shape[-2:])
                assert first + len(slab) <= total
                writer.write(first, slab)
                first += len(slab)
                advance(len(slab))
                del slab
            assert first == total
            writer.flush()
        return writer.bytes_written

    def _check(self, encoding: Encoding, damage: DamageLog, clipped: float) -> None:
        for file in (file for source in self._sources for file in source.layout.files):
            if not file.is_unchanged():
                raise StorageError(f"{file.path} changed while it was being read; try again")
        if len(slices := damage.places("not finite")):
            raise InputError(
                f"{damage.total('not finite')} values in slices {listed(slices)} are not finite, "
                f"so {self._output.path} is not written"
            )
        count = damage.total("clipped")
        if count and not encoding.span:
            self._messages.warn(f"{count} values are too large for float16, and are clipped")
        elif clipped > _MUCH_CLIPPED and not self.options.output_range:
            self._messages.warn(
                f"{count} values lie outside the automatic range {encoding.span}, and are "
                "clipped; `output_range=` sets it"
            )
