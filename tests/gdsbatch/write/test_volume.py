import errno
import json
import os
import pickle
import shutil

import h5py
import numpy as np
import pytest
import tifffile

import gdsbatch
import recon
from gdsbatch import InputError, StorageError
from gdsbatch.formats.volumes.base import Description
from gdsbatch.runtime.device import choose_device
from gdsbatch.write.publishing import PendingOutput
from tests.doubles import FAILED
from tests.truth import OUTPUTS, half_turn, read_volume, sinogram

every_format = pytest.mark.parametrize("name", OUTPUTS)


def noise(shape, dtype="f4"):
    return (np.random.default_rng(0).random(shape) * 200).astype(dtype)


def write(path, values, **options):
    with gdsbatch.create(
        path, values.shape, values.dtype, **{"device": "cpu", **options}
    ) as volume:
        volume[:] = values


@every_format
@pytest.mark.parametrize(
    ("shape", "dtype", "limit"),
    [
        ((7, 1, 1), "u1", None),
        ((41, 13, 31), "f4", None),
        ((41, 13, 31), "i2", "32KiB"),
        ((9, 64, 64), "f4", None),
        ((300, 67, 67), "f4", None),
        ((5, 301, 211), "f8", "200KiB"),
        ((3, 2049, 2051), "f4", None),
    ],
)
def test_any_slice_size_gives_a_valid_file(tmp_path, route, name, shape, dtype, limit):
    values, xp = noise(shape, dtype), choose_device(route["device"]).xp
    with gdsbatch.create(tmp_path / name, shape, dtype, memory_limit=limit, **route) as volume:
        for first in np.random.default_rng(0).permutation(range(0, shape[0], 4)):
            volume[first : first + 4] = xp.asarray(values[first : first + 4])
        assert not (tmp_path / name).exists()
    np.testing.assert_array_equal(read_volume(tmp_path / name), values, strict=True)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("name", ["out.tif", "out"])
@pytest.mark.parametrize("dtype", ["f2", "i8", "f4"])
@pytest.mark.parametrize("shape", [(5, 7, 1), (5, 1, 1), (5, 1, 7), (2, 5, 3), (3, 5, 4)])
def test_a_short_axis_is_not_taken_for_colours(tmp_path, name, dtype, shape):
    write(tmp_path / name, values := noise(shape, dtype))
    if name == "out.tif":
        with tifffile.TiffFile(tmp_path / name) as file:
            assert [page.shape for page in file.pages] == [shape[1:]] * shape[0]
    np.testing.assert_array_equal(read_volume(tmp_path / name).reshape(shape), values, strict=True)


@pytest.mark.parametrize("dataset", ["", "/", "a/", "a/./b", "a\0b", "\udcb5", None])
def test_a_name_that_hdf5_cannot_give_a_dataset_is_refused(tmp_path, dataset):
    with pytest.raises(InputError, match="not a name"):
        write(tmp_path / "a.h5", noise((2, 3, 4)), dataset=dataset)
    assert not os.listdir(tmp_path)


@every_format
def test_sources_are_converted_broadcast_and_snapshotted(tmp_path, device, name):
    expected, source = noise((6, 50, 90)), noise((6, 50, 90)).astype(">f8")
    with gdsbatch.create(tmp_path / name, expected.shape, "float32", device=device) as volume:
        for value in range(20):
            volume[1] = value
        volume[::-2] = source[::-2]
        volume[[0, 2], :, :] = np.asfortranarray(source[[0, 2]])
        volume[-2, ...] = source[4, 0].tolist()
        source[...] = 0
    expected[4] = expected[4, 0]
    np.testing.assert_array_equal(read_volume(tmp_path / name), expected)


@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "i8"])
@pytest.mark.parametrize(
    "source", [[-1e30, -3.7, 0.2, 99.9, 7e4, 1e30], [-(2**40), -1, 300, 2**40]]
)
def test_integers_saturate_as_in_h5py(tmp_path, device, dtype, source):
    with gdsbatch.create(tmp_path / "a.h5", len(source), dtype, device=device) as volume:
        volume[:] = source
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.create_dataset("data", len(source), dtype)[:] = np.array(source)
        np.testing.assert_array_equal(read_volume(tmp_path / "a.h5"), file["data"][:])


@every_format
def test_slices_never_written_are_zero_with_a_warning(tmp_path, name):
    with (
        pytest.warns(UserWarning, match="2 of the 3 slices"),
        gdsbatch.create(tmp_path / name, (3, 4, 5), "f4") as volume,
    ):
        volume[1] = 7
    assert read_volume(tmp_path / name).mean(axis=(1, 2)).tolist() == [0, 7, 0]


def test_outputs_record_their_format_and_stay_editable(tmp_path):
    values = noise((3, 67, 67))
    write(tmp_path / "a.h5", values, dataset="/my/volume")
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        assert (file.attrs["format_version"], file.attrs["version"]) == (1, gdsbatch.__version__)
        file["more"] = np.arange(9000)
    with h5py.File(tmp_path / "a.h5") as file:
        np.testing.assert_array_equal(file["my/volume"], values)
    write(f"{tmp_path}/v1.2/", values)
    assert json.loads((tmp_path / "v1.2/gdsbatch.json").read_text())["format_version"] == 1
    np.testing.assert_array_equal(tifffile.memmap(tmp_path / "v1.2/slice_00002.tif"), values[2])


def test_a_slice_map_can_be_sent_to_another_process(tmp_path):
    output = PendingOutput(tmp_path / "a.h5", overwrite=False)
    output.take()
    places = pickle.loads(pickle.dumps(output.create(Description((4, 67, 67), np.dtype("f4")))))
    with h5py.File(output.partial) as file:
        chunks = [file["exchange/data"].id.get_chunk_info(n).byte_offset for n in range(4)]
    output.discard()
    assert places.offsets.tolist() == chunks


def test_bad_arguments_and_assignments_are_refused(tmp_path):
    for name, shape, dtype in [
        ("a.png", (2, 2, 2), "f4"),
        ("a.h5", (2, 0), "f4"),
        ("a.h5", (2.5,), "f4"),
        ("a.h5", (2,), "U3"),
        ("a.h5", (2,), "nonsense"),
        ("a", (2, 2), "f4"),
    ]:
        with pytest.raises(InputError):
            gdsbatch.create(tmp_path / name, shape, dtype)
    assert not os.listdir(tmp_path)
    with gdsbatch.create(tmp_path / "a.h5", (2, 3, 4), "f4") as volume:
        for key, value in [(2, 0), (np.s_[0, 1:], 0), (0, np.zeros((4, 3))), (0, 1j), (0, "a")]:
            with pytest.raises(InputError):
                volume[key] = value
        volume[:] = 1
    with pytest.raises(InputError, match="closed"):
        volume[0] = 0


@every_format
def test_an_existing_output_survives_until_its_replacement_is_whole(tmp_path, name):
    path, old = tmp_path / name, noise((4, 5, 6))
    write(path, old)
    with pytest.raises(InputError, match="`overwrite=True`"):
        write(path, old + 1)
    with (
        pytest.raises(KeyboardInterrupt),
        gdsbatch.create(path, old.shape, "f4", overwrite=True) as volume,
    ):
        volume[:] = 1
        volume.flush()
        raise KeyboardInterrupt
    np.testing.assert_array_equal(read_volume(path), old)
    write(path, old[:2] + 1, overwrite=True)
    np.testing.assert_array_equal(read_volume(path), old[:2] + 1)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("folder", ["out", "out.partial", "out.replaced"])
@pytest.mark.parametrize("foreign", ["notes.txt", "slice_00007.tif"])
def test_a_folder_with_foreign_files_is_never_cleared(tmp_path, folder, foreign):
    write(tmp_path / "out", noise((2, 3, 4)))
    (tmp_path / "out").rename(tmp_path / folder)
    (tmp_path / folder / foreign).write_text("mine")
    with pytest.raises(InputError, match=foreign):
        write(tmp_path / "out", noise((9, 3, 4)), overwrite=True)
    assert len(os.listdir(tmp_path / folder)) == 4


def test_an_empty_folder_may_be_the_output(tmp_path):
    (tmp_path / "out").mkdir()
    write(tmp_path / "out", noise((2, 3, 4)))
    assert read_volume(tmp_path / "out").shape == (2, 3, 4)


def test_a_kill_between_the_two_renames_loses_nothing(tmp_path):
    write(tmp_path / "out", noise((2, 3, 4)))
    (tmp_path / "out").rename(tmp_path / "out.replaced")
    with pytest.raises(InputError, match="exists"):
        write(tmp_path / "out", noise((5, 3, 4)))
    assert len(read_volume(tmp_path / "out")) == 2


@every_format
def test_two_jobs_cannot_take_one_output_but_a_dead_one_does_not_block(tmp_path, name):
    with gdsbatch.create(tmp_path / name, (2, 3, 4), "f4") as volume:
        with pytest.raises(InputError, match="another job"):
            write(tmp_path / name, noise((2, 3, 4)))
        shutil.copytree(tmp_path, tmp_path.with_name(tmp_path.name + "-killed"))
        volume[:] = 5
    assert (read_volume(tmp_path / name) == 5).all()
    left = tmp_path.with_name(tmp_path.name + "-killed")
    write(left / name, noise((3, 3, 4)))
    assert os.listdir(left) == [name]


@every_format
def test_too_little_space_or_no_permission_is_refused_first(tmp_path, name, monkeypatch):
    with pytest.raises(InputError, match=r"needs .*TiB.* free"):
        gdsbatch.create(tmp_path / name, (10**6, 30000, 30000), "f4")
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(InputError, match="permission"):
        gdsbatch.create(tmp_path / name, (1, 1, 1), "f4")
    assert not os.listdir(tmp_path)


@every_format
def test_a_write_error_names_its_place_and_publishes_nothing(tmp_path, name, cufile_double):
    cufile_double.fault = lambda opcode, offset, size: (FAILED, -errno.ENOSPC)
    with pytest.raises(StorageError, match=rf"offset \d+ of .*{name}\.partial.*No space"):
        write(tmp_path / name, noise((3, 64, 64)), engine="cufile")
    assert not os.listdir(tmp_path)


def test_a_flush_that_fails_once_is_fatal(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    volume = gdsbatch.create(tmp_path / "a.h5", (2, 64, 64), "f4")
    volume[:] = 1
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        with pytest.raises(StorageError, match="flush"):
            volume.flush()
    with pytest.raises(StorageError, match="flush"):
        volume.close()
    assert not os.listdir(tmp_path)


def test_a_voxel_size_is_stored_where_viewers_look(tmp_path):
    for name in ("a.h5", "a.tif", "a.zarr", "a.npy", "a"):
        write(tmp_path / name, noise((2, 3, 4)), voxel_size=np.float32(0.25))
        assert PendingOutput(tmp_path / name, overwrite=False).record()["voxel_size"] == 0.25
    with h5py.File(tmp_path / "a.h5") as file:
        assert list(file["exchange/data"].attrs["element_size_um"]) == [250] * 3
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        assert 'PhysicalSizeZ="250.0"' in file.ome_metadata
    with tifffile.TiffFile(tmp_path / "a" / "slice_00001.tif") as file:
        assert file.pages.first.resolution == (40, 40)
    image = json.loads((tmp_path / "a.zarr" / "zarr.json").read_text())["attributes"]["ome"]
    finest = image["multiscales"][0]["datasets"][0]
    assert finest["coordinateTransformations"][0]["scale"] == [0.25] * 3


@pytest.mark.parametrize("size", [0, -1, np.nan, np.inf, True, "2um", (1, 1, 2)])
def test_a_voxel_size_that_is_no_length_is_refused(tmp_path, size):
    with pytest.raises(InputError, match="number of millimetres"):
        write(tmp_path / "a.h5", noise((2, 3, 4)), voxel_size=size)
    assert not os.listdir(tmp_path)


@every_format
def test_a_created_array_serves_as_a_scan(tmp_path, name):
    values = np.repeat(sinogram(half_turn(24), 16)[:, None], 3, axis=1).astype("f4")
    options = {"values": "attenuation", "center": 7.5, "device": "cpu"}
    write(tmp_path / name, values, voxel_size=0.25)
    result = recon.reconstruct(tmp_path / name, angles="0:180", **options)
    expected = recon.reconstruct(recon.Scan(values, "0:180", values="attenuation"), **options)
    np.testing.assert_array_equal(result.volume, expected.volume)
