"""Choosing the projector for a geometry."""

from gdsbatch.toolkit import Device
from recon.algorithms.projection.base import Pair
from recon.algorithms.projection.footprint import FootprintPair
from recon.algorithms.projection.fourier import FourierPair
from recon.geometry.geometry import Geometry


def choose_pair(geometry: Geometry, device: Device) -> Pair:
    is_plain = geometry.slices_are_rows and geometry.grid.voxel == 1
    return (FourierPair if is_plain else FootprintPair)(geometry, device)
