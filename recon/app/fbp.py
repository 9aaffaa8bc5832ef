"""`fbp`: reconstructing an array that is already in memory."""

from typing import Any, Unpack

from gdsbatch import to_numpy
from gdsbatch.toolkit import Array, device_of, foreign
from recon.app.entry_points import entry_point
from recon.pipeline.aligning import rarely_checked
from recon.pipeline.checks import check_finished
from recon.pipeline.in_memory import reconstruct_in_memory
from recon.pipeline.request import open_request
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
    parsed = {"values": "attenuation"} | parse_options(options, IMAGE_OPTIONS)
    angles = to_numpy(angles) if foreign.is_foreign(angles) else angles
    with foreign.borrowed(attenuation) as values:
        return foreign.like(_reconstruct(values, angles, parsed), attenuation)


def _reconstruct(attenuation: Array, angles: Any, parsed: dict[str, Any]) -> Array:
    home = device_of(attenuation)
    if home.is_gpu and parsed.get("device", "auto") == "auto":
        parsed["device"] = str(home)
    is_sinogram = attenuation.ndim == 2
    scan = Scan(attenuation, axes=parsed.pop("axes", ("views", "columns") if is_sinogram else None))
    request, context = open_request(scan, parsed | {"angles": angles, "quiet": True}, Messages())
    request = rarely_checked(request)
    if context.device == home:
        with home.current():
            job = resolve(request, context)
            volume = to_device_array(job, context)
            check_finished(job, context)
    else:
        volume = reconstruct_in_memory(request, context).volume
        with home.current():
            volume = home.put(volume)
    return volume[0] if is_sinogram else volume
