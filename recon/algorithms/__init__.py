"""Filtered back-projection: blocks of attenuation in, slabs out."""

from gdsbatch import InputError
from gdsbatch.toolkit import Device
from recon.algorithms.base import Algorithm, Method
from recon.algorithms.cone import Cone, FastCone
from recon.algorithms.direct import Direct
from recon.algorithms.fourier import Fourier
from recon.geometry.geometry import Geometry


def choose_algorithm(name: str, geometry: Geometry, device: Device, method: Method) -> Algorithm:
    """The choice depends on the whole scan alone, so that a part equals that of the whole."""
    if geometry.source is None:
        return (Direct if name == "direct" else Fourier)(geometry, device, method)
    if name == "fourier":
        raise InputError("--algorithm fourier is for parallel beam; cone beam takes auto or direct")
    is_fast = name == "auto" and device.is_gpu and FastCone.suits(geometry)
    return (FastCone if is_fast else Cone)(geometry, device, method)
