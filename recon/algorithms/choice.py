"""Choosing the algorithm for a geometry."""

from gdsbatch import InputError
from gdsbatch.toolkit import Device
from recon.algorithms.base import Algorithm
from recon.algorithms.cone import Cone, FastCone
from recon.algorithms.direct import Direct
from recon.algorithms.filter import FilterSettings
from recon.algorithms.fourier import Fourier
from recon.algorithms.helical import FastHelical, Helical
from recon.geometry.geometry import Geometry


def choose_algorithm(
    name: str, geometry: Geometry, device: Device, settings: FilterSettings
) -> Algorithm:
    """The choice ignores which slices are wanted, so that any part matches the whole volume."""
    if geometry.slices_are_rows:
        return (Direct if name == "direct" else Fourier)(geometry, device, settings)
    if name == "fourier":
        raise InputError(
            '`algorithm="fourier"` is for parallel beam on an untilted circle; cone beam, a tilt '
            "and a helix take auto or direct"
        )
    plain, fast = (Helical, FastHelical) if geometry.helix else (Cone, FastCone)
    is_fast = name == "auto" and device.is_gpu and fast.suits(geometry)
    return (fast if is_fast else plain)(geometry, device, settings)
