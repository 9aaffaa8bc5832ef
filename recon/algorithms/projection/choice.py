"""Choosing the projector for a geometry."""

from gdsbatch.toolkit import Device
from recon.algorithms.projection.base import Pair
from recon.algorithms.projection.footprint import FootprintPair
from recon.algorithms.projection.fourier import FourierPair
from recon.algorithms.projection.upright import UprightPair, upright_footprints
from recon.geometry.geometry import Geometry


def choose_pair(geometry: Geometry, device: Device) -> Pair:
    if geometry.slices_are_rows and geometry.grid.voxel == 1:
        return FourierPair(geometry, device)
    if not (footprints := upright_footprints(geometry)):
        return FootprintPair(geometry, device)
    if device.is_gpu:
        return UprightPair(geometry, device, footprints)
    return FootprintPair(geometry, device, footprints.planes)
