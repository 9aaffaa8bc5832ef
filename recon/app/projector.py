"""`Projector`: forward projection and its transpose, for arrays in memory."""

import functools
import math
import os
import sys
from collections.abc import Sequence
from typing import Any, Literal, Self, TypedDict, Unpack

import numpy as np

from gdsbatch import InputError, to_numpy
from gdsbatch.toolkit import Array, Device, choose_device, device_of, foreign, lazy_module
from recon.algorithms.projection.base import Pair, Part
from recon.algorithms.projection.choice import choose_pair
from recon.app.entry_points import ScanOrPath, entry_point, parse_keywords
from recon.app.projector_geometry import scan_geometry, stated_geometry
from recon.geometry.geometry import Geometry
from recon.settings.config import parse_options
from recon.settings.keywords import ImageKeywords, Span
from recon.settings.options import IMAGE_OPTIONS
from recon.settings.signatures import takes_options

_autograd = lazy_module("recon.algorithms.projection.autograd")
_scipy, _cupyx = lazy_module("scipy.sparse.linalg"), lazy_module("cupyx.scipy.sparse.linalg")


class ProjectorKeywords(TypedDict, total=False):
    """The keywords of `fbp` that place the rays and the voxels, and the device."""

    endpoint: bool | None
    angle_unit: Literal["deg", "rad"] | None
    reverse_angles: bool | None
    angle_offset: float | str | None
    bin: int | str | None
    slices: Span | None
    region: Sequence[Span] | Span | None
    size: int | str | None
    voxel_size: float | str | None
    beam: Literal["auto", "parallel", "cone"] | None
    center: float | str | None
    offset_scan: str | bool | None
    pixel_size: float | str | None
    source_to_axis: float | str | None
    source_to_detector: float | str | None
    center_row: float | str | None
    detector_roll: float | str | None
    axis_tilt: float | str | None
    pitch: float | str | None
    heights: Any
    shifts: Any
    vectors: Any
    device: str | None


class Projector:
    @takes_options()
    def __init__(
        self,
        angles: Sequence[float] | Array | str | os.PathLike[str] | None = None,
        *,
        rows: int,
        columns: int,
        views: int | None = None,
        **options: Unpack[ProjectorKeywords],
    ) -> None:
        """A forward projector and its exact transpose, in the geometry that `fbp` uses.

        Both take arrays of NumPy, CuPy or PyTorch, and return the same kind on the same device.
        With no views to search, `center` is the detector's middle unless it is given.
        `Projector.of(scan)` takes the whole geometry from a scan.

        Parameters
        ----------
        angles
            One for each view, in degrees unless `angle_unit="rad"`; or a range such as "0:180".
            They are not needed with `vectors`.
        rows
            The detector's height in pixels.
        columns
            The detector's width in pixels.
        views
            The number of views, if the angles or the vectors are not an array.

        Attributes
        ----------
        volume_shape : tuple
            (slices, y, x).
        data_shape : tuple
            (views, rows, columns), after any binning.

        Examples
        --------
        >>> A = recon.Projector(angles, rows=64, columns=512, center=255.5)
        >>> attenuation = A.forward(volume)
        >>> gradient = A.adjoint(attenuation - measured)
        """
        for name in ("center", "detector_roll", "axis_tilt", "shifts"):
            if isinstance(value := options.get(name), str) and value.strip().lower() == "auto":
                raise InputError(f'`{name}="auto"` needs views to search; use Projector.of(scan)')
        if "config" in options:
            raise InputError("config is not an option here; Projector.of(scan) takes it")
        parsed = parse_options(options, (*ProjectorKeywords.__annotations__,))
        angles = to_numpy(angles) if foreign.is_foreign(angles) else angles
        self._set_up(*stated_geometry(angles, views, rows, columns, parsed), parsed)

    __doc__ = __init__.__doc__

    @classmethod
    @entry_point
    @takes_options()
    def of(cls, scan: ScanOrPath, **options: Unpack[ImageKeywords]) -> Self:
        """The projector between a scan's views and the volume that `reconstruct` would give.

        Parameters
        ----------
        scan
            A `Scan`, or the path of one. Its centre is found unless `center` is given.

        Examples
        --------
        >>> A = recon.Projector.of("scan.h5", bin=2)
        >>> attenuation = A.forward(recon.reconstruct("scan.h5", bin=2).volume)
        """
        projector, parsed = cls.__new__(cls), parse_keywords(options, IMAGE_OPTIONS, scan)
        projector._set_up(*scan_geometry(scan, parsed), parsed)
        return projector

    def _set_up(self, geometry: Geometry, slices: range, parsed: dict[str, Any]) -> None:
        self.volume_shape = len(slices), *geometry.grid.slice_shape
        self.data_shape = len(geometry.path), geometry.rows, geometry.columns
        self._geometry = geometry
        self._whole = Part(slices, range(len(geometry.path)), range(geometry.rows))
        name = parsed.get("device", "auto")
        self._device = None if name == "auto" else choose_device(name)
        self._pairs: dict[Device, Pair] = {}

    def forward(self, volume: Array) -> Array:
        """The line integrals through a volume of attenuation coefficients.

        Parameters
        ----------
        volume
            An array whose shape ends in `volume_shape`. Any leading dimensions are a batch.

        Returns
        -------
        array
            float32 of the batch's shape and `data_shape`. Gradients flow through a tensor.
        """
        return self._differentiably(volume, is_adjoint=False)

    def adjoint(self, attenuation: Array) -> Array:
        """The transpose of `forward`: a back-projection with no filter, and not an inverse.

        Parameters
        ----------
        attenuation
            An array whose shape ends in `data_shape`. Any leading dimensions are a batch.

        Returns
        -------
        array
            float32 of the batch's shape and `volume_shape`. Gradients flow through a tensor.
        """
        return self._differentiably(attenuation, is_adjoint=True)

    def as_linear_operator(self) -> Any:
        """The projector as a matrix that acts on flattened arrays, for solvers such as `lsqr`.

        Returns
        -------
        LinearOperator
            That of `cupyx.scipy` if the projector was given `device="cuda"`, otherwise SciPy's.
        """
        return (_cupyx if self._device and self._device.is_gpu else _scipy).LinearOperator(
            (math.prod(self.data_shape), math.prod(self.volume_shape)),
            matvec=lambda flat: self.forward(flat.reshape(self.volume_shape)).ravel(),
            rmatvec=lambda flat: self.adjoint(flat.reshape(self.data_shape)).ravel(),
            dtype=np.float32,
        )

    def __repr__(self) -> str:
        return f"<Projector from a volume of {self.volume_shape} to views of {self.data_shape}>"

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own scratch memory."""
        return vars(self) | {"_pairs": {}}

    def _differentiably(self, array: Array, is_adjoint: bool) -> Array:
        function, transpose = (
            functools.partial(self._apply, is_adjoint=each) for each in (is_adjoint, not is_adjoint)
        )
        if isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ())):
            return _autograd.Linear.apply(array, function, transpose)
        return function(array)

    def _apply(self, array: Array, is_adjoint: bool) -> Array:
        shapes = self.volume_shape, self.data_shape
        taken, made = shapes[::-1] if is_adjoint else shapes
        with foreign.borrowed(array) as values:
            if values.shape[-3:] != taken or values.dtype.kind not in "biuf":
                axes = "views, rows, columns" if is_adjoint else "slices, y, x"
                raise InputError(
                    f"{'adjoint' if is_adjoint else 'forward'} takes real numbers as ({axes}) = "
                    f"{taken}, or a batch of those, not {values.dtype} of shape {values.shape}"
                )
            home = device_of(values)
            device = self._device or (home if home.is_gpu else self._best_device)
            with device.current():
                if device not in self._pairs:
                    self._pairs[device] = choose_pair(self._geometry, device)
                pair, xp = self._pairs[device], device.xp
                work = pair.adjoint if is_adjoint else pair.forward
                result = xp.empty((*values.shape[:-3], *made), np.float32)
                for item in np.ndindex(values.shape[:-3]):
                    given = xp.ascontiguousarray(_moved(values[item], device), np.float32)
                    # Numba would refuse a read-only array, though it is only read.
                    is_writable = device.is_gpu or given.flags.writeable
                    work(given if is_writable else given.copy(), self._whole, result[item])
            with home.current():
                return foreign.like(_moved(result, home), array)

    @functools.cached_property
    def _best_device(self) -> Device:
        return choose_device("auto")


def _moved(array: Array, device: Device) -> Array:
    # By way of the host, which waits for the work on another GPU.
    return array if device_of(array) == device else device.put(to_numpy(array))
