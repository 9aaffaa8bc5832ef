"""Outputs of (time, slices, y, x), and records that are amended."""

import dataclasses
import json
import os
from contextlib import closing

import numpy as np
import pytest
import tifffile
import zarr
from ome_zarr_models.v05 import Image

import gdsbatch
from gdsbatch.formats.volumes.base import Description
from gdsbatch.runtime.device import choose_device
from gdsbatch.write.publishing import PendingOutput
from gdsbatch.write.writers import attach
from tests.truth import OUTPUTS, read_volume


def read_series(path):
    """A 4-D output, by its format's own library."""
    if path.suffix == ".tif":
        return tifffile.imread(path, squeeze=False)[:, :, 0, :, :, 0]
    if not path.suffix:
        return np.stack([read_volume(each) for each in sorted(path.glob("time_*"))])
    return read_volume(path)


def publish(path, values, device="cpu", amended=None, compress=False, **details):
    slices, times = values.reshape(-1, *values.shape[-2:]), len(values) * (values.ndim == 4)
    volume = Description(slices.shape, slices.dtype, "/exchange/data", 7, details)
    volume = dataclasses.replace(volume, time_points=times)
    output, device = PendingOutput(path, overwrite=True, compress=compress), choose_device(device)
    output.take()
    with closing(attach(output.create(volume), device, "posix", 1 << 24)) as writer:
        writer.write(0, device.put(slices))
        writer.flush()
    output.publish(amended and dataclasses.replace(volume, details=details | amended))
    return output.record()


def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_series_reads_back_and_can_be_replaced(tmp_path, device, name):
    for shape in ((3, 2, 5, 7), (1, 1, 64, 64), (2, 3, 67, 67)):
        record = publish(tmp_path / name, values := noise(*shape), device)
        np.testing.assert_array_equal(read_series(tmp_path / name), values, strict=True)
        assert (record["shape"], record["time_points"]) == (list(shape), shape[0])
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("compress", [False, True])
def test_a_zarr_has_an_ome_time_axis(tmp_path, compress):
    path, values = tmp_path / "a.zarr", noise(2, 3, 6, 8)
    publish(path, values, compress=compress, voxel_size=0.5)
    group = zarr.open_group(path, mode="r")
    (image,) = Image.from_zarr(group).ome_attributes.multiscales
    assert [(axis.name, axis.type) for axis in image.axes[:2]] == [("t", "time"), ("z", "space")]
    scale, corner = image.datasets[1].coordinateTransformations
    assert (scale.scale, corner.translation) == ([1, 0.5, 1, 1], [0, 3.5, 0.25, 0.25])
    halved = values.reshape(2, 3, 3, 2, 4, 2).mean(axis=(3, 5))
    np.testing.assert_allclose(group["1"][...], halved, 1e-6)
    with gdsbatch.open(path, device="cpu") as array:
        np.testing.assert_array_equal(array[1, 2], values[1, 2])


def test_each_subfolder_is_a_volume_with_its_own_record(tmp_path):
    publish(tmp_path / "a", noise(2, 3, 6, 8))
    record = json.loads((tmp_path / "a/time_00001/gdsbatch.json").read_text())
    assert (record["shape"], record["time_point"]) == ([3, 6, 8], 1)
    assert (tmp_path / "a/time_00001/slice_00009.tif").exists()
    (tmp_path / "a/time_00001/notes.txt").touch()
    with pytest.raises(gdsbatch.Error, match="did not write"):
        publish(tmp_path / "a", noise(2, 3, 6, 8))


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize("warnings", [[], ["caf\udce9", "long " * 20000]])
def test_an_amended_record_may_grow(tmp_path, name, warnings):
    values, amended = noise(3, 67, 67), {"warnings": warnings, "clipped": 0.5, "date": "today"}
    record = publish(tmp_path / name, values, amended=amended, clipped=0, source="[1]")
    assert record.items() >= (amended | {"source": "[1]"}).items()
    np.testing.assert_array_equal(read_volume(tmp_path / name), values)
