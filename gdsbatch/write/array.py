"""The array that `gdsbatch.create` returns, which is written slice by slice."""

import functools
import weakref
from typing import Any, Self

import numpy as np

from gdsbatch.formats.selection import IndexingError, Selection, select
from gdsbatch.formats.volumes.base import Description
from gdsbatch.runtime import foreign, forking
from gdsbatch.runtime.device import Array, Device, device_of
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.freeing import in_background
from gdsbatch.runtime.sizes import MIB
from gdsbatch.runtime.tracebacks import warn_user
from gdsbatch.write.publishing import PendingOutput
from gdsbatch.write.writers import attach
from gdsbatch.write.writers.base import Writer

# Assigned values of another type, layout or device are converted this many bytes at a time.
_CONVERSION_BYTES = 16 * MIB


def _abandon(writer: Writer, output: PendingOutput) -> None:
    writer.close()
    output.discard()


def _abandon_without_waiting(writer: Writer, output: PendingOutput) -> None:
    """For a finalizer. The output stays locked until the writes in flight have ended."""
    if writer.is_writing:
        in_background(functools.partial(_abandon, writer, output))
    else:
        output.discard()
        in_background(writer.close)


class WritableArray:
    """A volume being written, as `gdsbatch.create` returns it.

    Assign whole slices in any order, then close it. Until then it is named `OUT.partial`, which
    is removed if the `with` block raises an exception.

    Attributes
    ----------
    shape, dtype
        As for a NumPy array.
    engine : str
        The engine that writes.
    bytes_written : int
        The bytes submitted to storage so far, with headers and padding.

    Examples
    --------
    >>> with gdsbatch.create("volume.zarr", (8, 64, 64), "uint16") as volume:
    ...     for index in range(8):
    ...         volume[index] = numpy.full((64, 64), index)
    """

    def __init__(
        self, output: PendingOutput, volume: Description, device: Device, engine: str, staging: int
    ) -> None:
        output.space(volume)
        output.take()
        try:
            output.check_replaceable()
        except BaseException:
            output.release()
            raise
        try:
            places = output.create(volume)
            self._writer = attach(places, device, engine, staging)
        except BaseException:
            output.discard()
            raise
        self.shape, self.dtype = places.shape, places.dtype
        self._output, self._device = output, device
        self._slices_per_conversion = max(
            min(_CONVERSION_BYTES, staging // 8) // places.slice_bytes, 1
        )
        self._has_headers, self._has_pyramid = bool(places.header), bool(places.coarser)
        self._is_written = np.zeros(len(self), bool)
        self._abandon = weakref.finalize(self, _abandon_without_waiting, self._writer, output)
        self._why_closed = "has been closed"
        forking.in_child(self, WritableArray._after_fork)

    def _discard(self) -> None:
        if self._abandon.detach():
            _abandon(self._writer, self._output)

    def _after_fork(self) -> None:
        """A child that ends must not remove the output that its parent is still writing."""
        if self._abandon.detach():
            forking.set_aside(self)
            self._why_closed = "can be written only by the process that created it"

    @property
    def engine(self) -> str:
        return self._writer.engine.name

    @property
    def bytes_written(self) -> int:
        """The bytes handed to storage so far, with headers and padding."""
        return self._writer.bytes_written

    def __repr__(self) -> str:
        return f"<gdsbatch volume {self._output.path}: {self.shape} {self.dtype}>"

    def __len__(self) -> int:
        return self.shape[0]

    def __setitem__(self, key: Any, value: Any) -> None:
        """Copy whole slices to staging memory, and write them in the background.

        Parameters
        ----------
        key : index
            An integer, slice, list or mask for the first axis.
        value : array_like
            The values, which are broadcast and converted: from NumPy, CuPy, PyTorch or any other
            library that offers DLPack. The array may be reused afterwards.

        Examples
        --------
        >>> volume[16:32] = slab
        """
        self._check_open()
        selection = select(key, self.shape)
        for axis, extent in zip(selection.axes[1:], self.shape[1:], strict=True):
            if axis.length != extent or len(axis.starts) != 1 or axis.reverse:
                raise IndexingError(f"only whole slices can be written, not {key!r}")
        with foreign.borrowed(value) as values:
            self._assign(selection, values)

    def _assign(self, selection: Selection, value: Array) -> None:
        if value.dtype.kind not in ("biufc" if self.dtype.kind == "c" else "biuf"):
            raise InputError(f"cannot write {value.dtype} values to a {self.dtype} volume")
        leading = selection.axes[0]
        try:
            value = device_of(value).xp.broadcast_to(value, selection.shape)
        except ValueError:
            raise InputError(f"cannot write shape {value.shape} to {selection.shape}") from None
        value = value.reshape(leading.length, *self.shape[1:])
        indices = leading.indices()
        firsts = np.flatnonzero(np.diff(indices, prepend=-2) != 1).tolist()
        with self._device.current():
            for start, stop in zip(firsts, [*firsts[1:], len(indices)], strict=False):
                self._write_run(int(indices[start]), value[start:stop])

    def _write_run(self, first: int, slices: Array) -> None:
        is_ready = (
            device_of(slices) == self._device
            and slices.dtype == self.dtype
            and slices.flags.c_contiguous
            and not self._has_pyramid
        )
        together = len(slices) if is_ready else self._slices_per_conversion
        for start in range(0, len(slices), together):
            part = self._device.put(slices[start : start + together])
            self._writer.write(first + start, _convert(self._device.xp, part, self.dtype))
        self._is_written[first : first + len(slices)] = True

    def flush(self) -> None:
        """Wait until all assigned slices are on the disk, and raise any error in writing them.

        Examples
        --------
        >>> volume[0] = image
        >>> volume.flush()
        """
        self._check_open()
        self._writer.flush()

    def close(self) -> None:
        """Flush the volume and rename it to its final name.

        Slices that were never assigned are zero, with a warning.
        """
        if not self._abandon.alive:
            return
        try:
            if len(missing := np.flatnonzero(~self._is_written)):
                warn_user(
                    f"{len(missing)} of the {len(self)} slices of {self._output.path} were never "
                    f"written and are zero; the first is {missing[0]}"
                )
                if self._has_headers:
                    self[missing] = 0
            self._writer.flush()
        except BaseException:
            self._discard()
            raise
        self._abandon.detach()
        self._writer.close()
        self._output.publish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error:
            self._discard()
        else:
            self.close()

    def _check_open(self) -> None:
        if not self._abandon.alive:
            raise InputError(f"{self._output.path} {self._why_closed}")


def _convert(xp: Any, values: Array, dtype: np.dtype) -> Array:
    """Contiguous values of `dtype`. As in HDF5, integers saturate instead of wrapping round."""
    if dtype.kind not in "iu" or np.can_cast(values.dtype, dtype):
        return xp.ascontiguousarray(values, dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if values.dtype.kind != "f":
        own = np.iinfo(values.dtype)
        return xp.clip(values, max(low, own.min), min(high, own.max)).astype(dtype, order="C")
    wide = xp.nan_to_num(values.astype(np.float64))
    # float64 cannot represent the largest 64-bit integers, so clip just below and set them
    # afterwards.
    result = xp.clip(wide, low, np.nextafter(float(high + 1), 0)).astype(dtype, order="C")
    result[wide >= float(high)] = high
    return result
