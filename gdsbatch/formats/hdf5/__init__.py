"""HDF5: h5py says where the bytes are, and the engines fetch them."""

from gdsbatch.formats.hdf5.datasets import find_dataset, hdf5_layout
from gdsbatch.formats.hdf5.files import open_hdf5
from gdsbatch.formats.hdf5.groups import frame_group, group_layout
from gdsbatch.formats.hdf5.tree import walk

__all__ = ["find_dataset", "frame_group", "group_layout", "hdf5_layout", "open_hdf5", "walk"]
