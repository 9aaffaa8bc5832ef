"""Every output, opened by its format's own library."""

import os
import resource
import sys
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from ome_zarr_models.v05 import Image

import recon
from gdsbatch import Error
from gdsbatch.write.publishing import PendingOutput
from tests.commands import refusal
from tests.truth import OUTPUTS, counts_scan, read_volume, relative_error, write_scan

OPTIONS = {"center": 33.25, "pixel_size": "2um"}
every_format = pytest.mark.parametrize("name", OUTPUTS)


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return write_scan(tmp_path_factory.mktemp("scan") / "scan.h5", **counts_scan(rows=7))


@pytest.fixture(scope="module")
def expected(scan):
    return recon.reconstruct(scan, device="cpu", **OPTIONS).volume


def record_of(path):
    return PendingOutput(path, overwrite=False).record()


@every_format
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-5), ("float16", 5e-4)])
def test_floats(scan, expected, tmp_path, route, name, dtype, error):
    recon.reconstruct(scan, tmp_path / name, dtype=dtype, **OPTIONS, **route)
    found, record = read_volume(tmp_path / name), record_of(tmp_path / name)
    assert found.dtype == dtype
    assert relative_error(found, expected) < error
    assert (record["format_version"], record["units"], record["voxel_size"]) == (1, "1/mm", 0.002)


@every_format
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_integers_span_their_range_and_count_what_is_clipped(
    scan, expected, tmp_path, device, name, dtype
):
    options = OPTIONS | {"dtype": dtype, "output_range": "-1:20", "device": device}
    result = recon.reconstruct(scan, tmp_path / name, **options)
    found, record = read_volume(tmp_path / name), record_of(tmp_path / name)
    assert found.dtype == dtype
    assert np.abs(found - ((expected + 1) / 21).clip(0, 1) * np.iinfo(dtype).max).max() < 0.9
    clipped = np.mean((expected < -1) | (expected > 20))
    assert result.clipped_fraction == record["clipped_fraction"] == pytest.approx(clipped, 0.01)
    assert list(result.output_range) == record["output_range"] == [-1, 20]


def test_the_automatic_range_fits_the_values(scan, expected, device):
    result = recon.reconstruct(scan, dtype="uint16", device=device, **OPTIONS)
    low, high = result.output_range
    assert high - low < 1.2 * np.ptp(expected)
    assert result.clipped_fraction < 1e-3
    assert relative_error(low + result.volume / 65535 * (high - low), expected) < 0.01


def test_float16_overflow_is_clipped_and_counted(scan, expected, device):
    with pytest.warns(UserWarning, match=f"^{(abs(expected) > 65504 / 2000).sum()} values"):
        result = recon.reconstruct(
            scan, dtype="float16", center=33.25, pixel_size="1nm", device=device
        )
    assert result.volume.max() == 65504


def test_the_voxel_size_is_where_viewers_look(scan, tmp_path):
    for name in OUTPUTS:
        recon.reconstruct(scan, tmp_path / name, **OPTIONS)
    with h5py.File(tmp_path / "out.h5") as file:
        assert list(file["exchange/data"].attrs["element_size_um"]) == [2, 2, 2]
    for name in ("out/slice_00003.tif", "out.tif"):
        with tifffile.TiffFile(tmp_path / name) as file:
            per_cm = file.pages.first.get_resolution(tifffile.RESUNIT.CENTIMETER)
            assert per_cm == pytest.approx((5000, 5000))
            xml = file.ome_metadata
    pixels = ElementTree.fromstring(xml).find(".//{*}Pixels").attrib
    assert (float(pixels["PhysicalSizeZ"]), pixels["PhysicalSizeZUnit"]) == (2, "µm")


@pytest.mark.parametrize("name", ["out.tif", "out"])
def test_a_voxel_too_small_for_tiffs_tags_is_in_the_record(scan, tmp_path, name):
    recon.reconstruct(scan, tmp_path / name, **OPTIONS | {"pixel_size": "0.001nm"})
    assert record_of(tmp_path / name)["voxel_size"] == pytest.approx(1e-9)


def test_ome_zarr_is_valid_and_its_pyramid_is_the_volumes_means(scan, tmp_path, device):
    recon.reconstruct(scan, tmp_path / "a.zarr", size=1100, slices="2:5", device=device, **OPTIONS)
    group = zarr.open_group(tmp_path / "a.zarr", mode="r")
    (pyramid,) = Image.from_zarr(group).attributes.ome.multiscales
    assert len(pyramid.datasets) > 2
    assert {axis.unit for axis in pyramid.axes} == {"millimeter"}
    for level, dataset in enumerate(pyramid.datasets[:3]):
        n = 2**level
        assert list(dataset.coordinateTransformations[0].scale) == [0.002, 0.002 * n, 0.002 * n]
        means = group["0"][...].reshape(3, 1100 // n, n, -1, n).mean(axis=(2, 4))
        assert relative_error(group[dataset.path][...], means) < 1e-5


def test_only_a_zarr_has_a_note_for_users_of_fiji(scan, tmp_path):
    for name in OUTPUTS:
        notes = recon.reconstruct(scan, tmp_path / name, dry_run=True, **OPTIONS).notes
        assert any("Fiji" in note and ".tif" in note for note in notes) == name.endswith(".zarr")


@every_format
def test_names_that_are_not_utf8_and_the_home_folder(scan, expected, tmp_path, monkeypatch, name):
    (folder := tmp_path / os.fsdecode(b"5\xb5m")).mkdir()
    os.link(scan, folder / "scan.h5")
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.chdir(tmp_path)
    recon.reconstruct(folder / "scan.h5", f"~/{name}", **OPTIONS)
    assert os.listdir(tmp_path) == [folder.name]
    assert relative_error(read_volume(folder / name), expected) < 1e-5
    assert record_of(folder / name)["source"].endswith("m/scan.h5")


@pytest.mark.parametrize("name", ["loop.h5", "y" * 300, "y" * 246 + ".h5", "a\0.h5", ""])
def test_an_impossible_output_is_refused(scan, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    os.symlink("loop.h5", "loop.h5")
    with refusal("the output"):
        recon.reconstruct(scan, name, **OPTIONS)
    assert os.listdir() == ["loop.h5"]


def _write_within(sizes, scan, output):
    # Under the limit, Python would cache the modules that it imports in truncated files.
    sys.dont_write_bytecode = True
    for size in sizes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
        with pytest.raises(Error, match=rf"^cannot write \S*{output.name}\S*: File too large$"):
            recon.reconstruct(scan, output, device="cpu", **OPTIONS)
        assert not os.listdir(output.parent)


@every_format
def test_a_disk_without_room_gives_its_cause_and_leaves_nothing(scan, tmp_path, children, name):
    arguments = (0, 300, 3000, 9000, 16000), scan, tmp_path / name
    child = children.Process(target=_write_within, args=arguments)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_compress_gives_the_same_volume_in_less_space(scan, tmp_path, device):
    options = OPTIONS | {"dtype": "uint8", "size": 301, "device": device}
    plain = recon.reconstruct(scan, tmp_path / "a.zarr", **options)
    packed = recon.reconstruct(scan, tmp_path / "b.zarr", compress=True, **options)
    np.testing.assert_array_equal(*(read_volume(tmp_path / name) for name in ("a.zarr", "b.zarr")))
    assert packed.bytes_written < 0.7 * plain.bytes_written


@pytest.mark.parametrize(
    ("name", "options"), [("a.h5", {}), (None, {}), ("a.zarr", {"require_gds": True})]
)
def test_compress_is_refused_where_it_cannot_apply(scan, tmp_path, name, options):
    with refusal("--compress"):
        recon.reconstruct(scan, name and tmp_path / name, compress=True, **options)
    assert not list(tmp_path.iterdir())
