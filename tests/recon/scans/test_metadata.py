"""What HDF5 and Zarr files say beyond their frames and angles."""

import h5py
import numpy as np
import pytest
import zarr

import recon
from tests.commands import refusal
from tests.truth import counts_scan, relative_error, write_scan

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SCAN = counts_scan(dtype="u2")
VIEWS, FLATS, DARKS, ANGLES = SCAN.values()
DETECTOR = "instrument/detector/"
ACQUISITION = "process/acquisition/"


def add(path, fields, under=""):
    """Add datasets, each given as a value or as (value, attributes)."""
    with h5py.File(path, "a") as file:
        for name, field in fields.items():
            value, attributes = field if isinstance(field, tuple) else (field, {})
            file.create_dataset(under + name, data=value).attrs.update(attributes)
    return path


def nxtomo(path, fields=(), keys=(2, 1, 0), flip=()):
    parts = [(VIEWS, FLATS, DARKS)[key] for key in keys]
    standard = {
        "definition": "NXtomo",
        DETECTOR + "data": np.flip(np.concatenate(parts), flip),
        DETECTOR + "image_key": np.repeat(keys, [len(each) for each in parts]),
        "sample/rotation_angle": (ANGLES, {"units": "degree"}),
    }
    return add(path, standard | dict(fields), "entry/")


def per_frame(dark, flat, view, unit=""):
    return np.concatenate([[dark] * 3, [flat] * 3, np.broadcast_to(view, 90)]), {"units": unit}


def turn(vector, value=180.0, unit="deg", name="r", **attributes):
    attributes |= {"transformation_type": "rotation", "vector": vector, "units": unit}
    return {f"{DETECTOR}transformations/{name}": (value, attributes)}


GRAVITY = {DETECTOR + "transformations/gravity": (9.8, {"vector": (0, 0, -1)})}


@pytest.fixture(scope="module")
def expected():
    scan = recon.Scan(VIEWS, ANGLES, flats=FLATS, darks=DARKS)
    return recon.reconstruct(scan, center=33.25, device="cpu").volume


@pytest.mark.parametrize(("fields", "mirrored"), [
    ({DETECTOR + "x_flipped": False, **turn((0, 1, 0), 0.0)}, set()),
    ({DETECTOR + "x_flipped": True}, {"columns"}),
    ({DETECTOR + "y_flipped": "True"}, {"rows"}),
    ({DETECTOR + "x_flipped": [1], **turn((0, 1, 0))}, {"columns"}),
    (turn((-1, 0, 0), np.pi, "rad"), {"rows"}),
    (turn((0, 0, 1)) | turn((1, 0, 0), name="other"), {"columns"}),
    (turn((0, 0, 1)) | GRAVITY, {"columns"}),
    ({DETECTOR + "depends_on": "/entry/arm", "arm": turn((1, 0, 0)).popitem()[1]}, {"rows"}),
])  # fmt: skip
def test_every_way_to_state_a_flip(tmp_path, fields, mirrored):
    scan = recon.open_scan(nxtomo(tmp_path / "a.nxs", fields))
    assert scan._projections.mirrored == scan._flats[0].mirrored == mirrored
    assert (bool(scan._revisions), scan._messages.warnings) == (bool(mirrored), [])


def test_flipped_frames_give_the_upright_volume(tmp_path, expected, device):
    fields = {DETECTOR + "x_flipped": True, DETECTOR + "y_flipped": True}
    fields[DETECTOR + "x_rotation_axis_pixel_position"] = 64 - 33.25
    path = nxtomo(tmp_path / "a.nxs", fields, flip=(1, 2))
    assert recon.open_scan(path)._facts()["stated_center"][0] == 33.25
    assert recon.find_center(path, device=device) == pytest.approx(33.25, abs=0.15)
    for options in ({}, {"flats": FLATS[:, ::-1, ::-1]}):
        with pytest.warns(UserWarning, match=r"stored flipped.*give 30\.75"):
            part = recon.reconstruct(path, center=33.25, slices="1:3", device=device, **options)
        assert relative_error(part.volume, expected[1:3]) < 1e-4


@pytest.mark.parametrize(
    ("stored", "stated"), [(30.5, 30.5), (-2.0, 30), (0.0, None), ("NaN", None)]
)
def test_the_stated_axis(tmp_path, stored, stated):
    path = nxtomo(tmp_path / "a.nxs", {DETECTOR + "x_rotation_axis_pixel_position": stored})
    assert recon.open_scan(path)._source.stated_center == stated


RISING = np.linspace(0, 50, 90)


@pytest.mark.parametrize(("fields", "message"), [
    (turn((0, 0, 1), 2.0), "a turn of 2 degrees, is not applied"),
    ({DETECTOR + "x_rotation_axis_pixel_position": 900.0}, "off the detector"),
    ({"sample/y_translation": per_frame(0, 0, RISING, "um")}, "moves by 0.05 mm (5.0 pixels)"),
    ({"sample/x_translation": per_frame(0, 5000, RISING / 50, "um")}, None),
    ({"control/data": per_frame(0, 200, np.r_[0, 150 + RISING[1:]], "mA")}, "is 0 for frame 6"),
    ({"control/data": per_frame(-1, -1, -1, "mA")}, None),
])  # fmt: skip
def test_what_is_stated_and_not_applied_is_a_warning(tmp_path, fields, message):
    scan = recon.open_scan(nxtomo(tmp_path / "a.nxs", fields), pixel_size="10um")
    assert [message in each for each in scan._messages.warnings] == [True] * bool(message)


def test_movements_are_kept_and_only_the_selected_views_count(tmp_path):
    steps = np.repeat([0.1, 0.3], 45)
    path = nxtomo(tmp_path / "a.nxs", {"sample/z_translation": per_frame(0, 0, steps, "cm")})
    scan = recon.open_scan(path, views="45:")
    assert scan._source.unapplied["z_translation"] == pytest.approx(10 * steps)
    assert not scan._messages.warnings


TIMES = {DETECTOR + "count_time": per_frame(np.nan, 100, 200, "ms")}


@pytest.mark.parametrize(("fields", "ratio"), [
    (TIMES, 2),
    (TIMES | {"control/data": per_frame(0, 0.2, 0.15, "A")}, 1.5),
    (TIMES | {"instrument/source/current": per_frame(0, 200, 150, "mA")}, 1.5),
    (TIMES | {"control/data": per_frame(0, 1000, 1900, "counts")}, 1.9),
    (TIMES | {"control/data": per_frame(0, 8.0, 7.6)}, 1.9),
    ({DETECTOR + "count_time": 0.1, "instrument/source/current": -1.0}, 1),
])  # fmt: skip
def test_the_exposure_of_views_against_flats(tmp_path, fields, ratio):
    scan = recon.open_scan(nxtomo(tmp_path / "a.nxs", fields))
    assert scan._projections.exposure / scan._flats[0].exposure[0] == pytest.approx([ratio] * 90)


def test_a_fading_beam_is_warned_of_only_if_nothing_allows_for_it(tmp_path):
    path = nxtomo(tmp_path / "a.nxs", {"control/data": per_frame(0, 200, 200 - RISING, "mA")})
    assert not recon.open_scan(path)._messages.warnings
    (warning,) = recon.open_scan(path, flat_value=20000)._messages.warnings
    assert "exposure changes by 25%" in warning


def test_exposures_of_separate_files_are_on_one_scale(tmp_path):
    path = nxtomo(tmp_path / "a.nxs", TIMES | {"control/data": per_frame(0, 200, 150, "mA")})
    flats = nxtomo(tmp_path / "b.nxs", {DETECTOR + "count_time": (0.05, {"units": "s"})}, (1,))
    scan = recon.open_scan(path, flats=[flats, FLATS])
    assert [scan._projections.exposure[0] / each.exposure[0] for each in scan._flats] == [4, 1]


@pytest.mark.parametrize(("switch", "ratio"), [("Different", 4), ("Same", 1)])
def test_data_exchanges_exposure_of_flats(tmp_path, switch, ratio):
    fields = {
        "measurement/instrument/detector/exposure_time": (20.0, {"units": "ms"}),
        ACQUISITION + "flat_fields/flat_exposure_time": [5.0],
        ACQUISITION + "flat_fields/different_flat_exposure": [switch],
    }
    scan = recon.open_scan(add(write_scan(tmp_path / "a.h5", **SCAN), fields))
    assert scan._projections.exposure / scan._flats[0].exposure[0] == pytest.approx([ratio] * 90)


@pytest.mark.parametrize("darks", [None, 0 * DARKS[:1], DARKS], ids=["none", "zeros", "measured"])
def test_a_constant_dark_stands_in_for_missing_frames(tmp_path, expected, darks):
    level = {ACQUISITION + "dark_fields/dark_field_value": [300.0 if darks is DARKS else 1000.0]}
    path = add(write_scan(tmp_path / "a.h5", **SCAN | {"data_dark": darks}), level)
    found = recon.reconstruct(path, center=33.25, device="cpu").volume
    assert relative_error(found, expected) < 1e-5
    assert bool(recon.open_scan(path)._revisions) == (darks is not DARKS)
    for options in ({"darks": DARKS}, {"dark_value": 5}, {"values": "transmission"}):
        assert not recon.open_scan(path, **options)._revisions


def test_files_of_flats_or_darks_alone(tmp_path):
    views, both = nxtomo(tmp_path / "a.nxs", keys=(0,)), nxtomo(tmp_path / "b.nxs", keys=(2, 1))
    for given in (both, f"{both}::/entry/{DETECTOR}data"):
        scan = recon.open_scan(views, flats=given, darks=given)
        assert [each.frames.tolist() for each in scan._flats + scan._darks] == [
            [3, 4, 5],
            [0, 1, 2],
        ]
    exchange = write_scan(tmp_path / "c.h5", data_white=FLATS[:2], data_dark=DARKS[:1])
    scan = recon.open_scan(views, flats=exchange, darks=exchange)
    assert (scan.flats, scan.darks) == (2, 1)
    with refusal("none of the 3 frames as a dark"):
        recon.open_scan(views, darks=nxtomo(tmp_path / "d.nxs", keys=(1,)))
    with refusal(r"Choose one with --flats \S+e\.h5::/dataset: /x"):
        recon.open_scan(views, flats=add(tmp_path / "e.h5", {"x": FLATS, "y": FLATS[:1]}))


@pytest.mark.parametrize("option", ["path", "flats", "darks", "angles"])
def test_impossible_paths_are_refused(tmp_path, option):
    (tmp_path / "loop.h5").symlink_to("loop.h5")
    given = {"path": write_scan(tmp_path / "a.h5", **SCAN)}
    for path in (tmp_path / "loop.h5", "y" * 300 + ".h5", "a\0b", ""):
        with refusal("cannot be|empty path"):
            recon.open_scan(**given | {option: path})


def test_rows_that_were_never_written_spoil_only_their_slices(tmp_path, expected):
    zarr.create_array(path := tmp_path / "a.zarr", data=VIEWS, chunks=(90, 1, 65))
    (path / "c/0/4/0").unlink()
    options = {"angles": ANGLES, "flats": FLATS, "darks": DARKS, "device": "cpu"}
    found = recon.reconstruct(path, slices="0:3", center=33.25, **options).volume
    assert relative_error(found, expected[:3]) < 1e-5
    for slices in (None, "3:5"):
        with refusal("rows 4:5 of views 0:90 were never written.*--rows from among 0:4,5:6"):
            recon.reconstruct(path, slices=slices, center=33.25, **options)
    with refusal("rows 4:5 were never written, but this job reads them.*--center"):
        recon.reconstruct(path, slices="0:3", **options)


def test_tensors_serve_wherever_arrays_do(expected, device):
    torch = pytest.importorskip("torch")
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    views, flats, darks, angles = (
        torch.tensor(each.astype("f4"), device=device, requires_grad=True) for each in SCAN.values()
    )
    scan = recon.Scan(views, angles, flats=flats, darks=[darks])
    assert scan._projections.array.__dlpack_device__() == views.__dlpack_device__()
    found = recon.reconstruct(scan, center=33.25, device=device).volume
    assert relative_error(found, expected) < 1e-4


class _OnlyDlpack:
    """An array of some other library."""

    def __init__(self, array):
        self.shape = array.shape
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.gpu
def test_foreign_arrays_on_the_gpu_are_not_copied(expected):
    cupy = pytest.importorskip("cupy")
    arrays = [cupy.asarray(each) for each in SCAN.values()]
    views, flats, darks, angles = map(_OnlyDlpack, arrays)
    scan = recon.Scan(views, angles, flats=flats, darks=darks)
    assert scan._projections.array.data.ptr == arrays[0].data.ptr
    found = recon.reconstruct(scan, center=33.25, device="cuda").volume
    assert relative_error(found, expected) < 1e-4


def test_a_named_dataset_opens_in_a_file_of_too_many_objects(tmp_path, monkeypatch):
    monkeypatch.setattr("gdsbatch.formats.hdf5.tree.MOST_NODES", 50)
    path = add(nxtomo(tmp_path / "a.nxs"), {f"a_log/{n}": n for n in range(60)})
    with refusal("over 50 objects; use --dataset"):
        recon.open_scan(path)
    scan = recon.open_scan(path, dataset=f"/entry/{DETECTOR}data")
    assert (scan.views, scan.flats, scan.darks) == (90, 3, 3)
