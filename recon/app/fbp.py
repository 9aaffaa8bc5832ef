"""`fbp`: reconstructing an array that is already in memory."""

from collections.abc import Mapping
from typing import Any, Unpack

from gdsbatch import to_numpy
from gdsbatch.toolkit import Array, Device, device_of, foreign
from recon.app.entry_points import entry_point
from recon.pipeline.aligning import aligned
from recon.pipeline.checks import check_finished
from recon.pipeline.context import Context
from recon.pipeline.in_memory import reconstruct_in_memory
from recon.pipeline.progress import no_progress
from recon.pipeline.repeating import checking, rarely_checked, repeated
from recon.pipeline.request import JobRequest, open_request
from recon.pipeline.resolving import resolve
from recon.pipeline.streaming import to_device_array
from recon.scans.scan import Scan
from recon.settings.config import parse_options
from recon.settings.keywords import FbpKeywords
from recon.settings.messages import Messages
from recon.settings.options import IMAGE_OPTIONS
from recon.settings.signatures import takes_options


@entry_point
@takes_options(values="attenuation")
def fbp(attenuation: Array, angles: Any = None, **options: Unpack[FbpKeywords]) -> Array:
    """Filtered back-projection in memory. With a cone beam's three lengths, it is FDK.

    Parameters
    ----------
    attenuation
        Line integrals as (views, rows, columns), or one sinogram as (views, columns). It may be
        from NumPy, CuPy, PyTorch or any library that offers DLPack. An array on a GPU is
        reconstructed there, after the work on the current stream.
    angles
        One for each view, in degrees unless `angle_unit="rad"`; or a range such as "0:180".
        They are not needed with `vectors`.

    Returns
    -------
    array
        float32 (slices, y, x), or one image for one sinogram, as the kind of array that was given
        and on its device. No gradient flows through it.

    Examples
    --------
    >>> image = recon.fbp(sinogram, "0:180", center=255.5)
    >>> volume = recon.fbp(
    ...     views, "0:360", source_to_axis=150, source_to_detector=300, pixel_size=0.2
    ... )
    """
    angles = to_numpy(angles) if foreign.is_foreign(angles) else angles
    parsed = {"values": "attenuation"} | parse_options(options, IMAGE_OPTIONS)
    parsed |= parse_options({"angles": angles}, IMAGE_OPTIONS)
    with foreign.borrowed(attenuation) as values:
        return foreign.like(_reconstruct(values, parsed), attenuation)


def _reconstruct(attenuation: Array, parsed: dict[str, Any]) -> Array:
    home = device_of(attenuation)
    if home.is_gpu and parsed.get("device", "auto") == "auto":
        parsed["device"] = str(home)
    with home.current():
        volume = repeated(attenuation, parsed, _open)
    if volume is None:
        volume = _reconstruct_anew(*_open(attenuation, parsed, Messages()), home)
    return volume[0] if attenuation.ndim == 2 else volume


def _open(
    array: Array, parsed: Mapping[str, Any], messages: Messages
) -> tuple[JobRequest, Context]:
    options = {**parsed, "quiet": True}
    axes = options.pop("axes", ("views", "columns") if array.ndim == 2 else None)
    return open_request(Scan(array, axes=axes), options, messages)


def _reconstruct_anew(request: JobRequest, context: Context, home: Device) -> Array:
    request = rarely_checked(request)
    if context.device != home:
        volume = reconstruct_in_memory(request, context).volume
        with home.current():
            return home.put(volume)
    with home.current():
        job = resolve(aligned(request, context), context)
        advance = checking(job, context) if request.found is None else no_progress
        volume = to_device_array(job, context, advance)
        check_finished(job, context)
    return volume
