"""Scans in each instrument's format: simulated ones, faulty ones, and the real samples."""

import functools
import json

import h5py
import numpy as np
import pytest

import gdsbatch
import recon
from tests.commands import refusal
from tests.instruments import (
    IMAT,
    PCA,
    SECRET,
    TURN,
    XRE,
    cone_error,
    esrf,
    ge,
    imat,
    new_als,
    old_als,
    parallel_error,
    tescan,
    zeiss,
)
from tests.truth import counts_scan, write_scan
from tests.vendors import write_fits, write_txrm

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def run(command, scan, folder):
    """The volume of `recon run`, with no flag. Nothing that it says or stores holds the secret."""
    ran = command("recon", "run", scan, "-o", folder / "out.npy", "--device", "cpu", "--json")
    assert (ran.returncode, json.loads(ran.stdout or "{}").get("warnings")) == (0, []), ran.stderr
    said = ran.stdout + ran.stderr + command("recon", "info", scan).stdout
    assert SECRET not in said + (folder / "out.npy").read_text("latin-1")
    return np.load(folder / "out.npy")


@pytest.mark.parametrize("sense", [1, -1])
@pytest.mark.parametrize(
    ("write", "center_row", "bound"), [(zeiss, 11.5, 0.05), (ge, 11.5, 0.01), (tescan, 10.5, 0.01)]
)
def test_a_cone_beam_scan_needs_no_flag(tmp_path, command, write, center_row, bound, sense):
    write(tmp_path, sense)
    assert cone_error(run(command, tmp_path, tmp_path), sense, center_row) < bound


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_zeiss_shifts_matter_and_can_be_replaced(tmp_path, device):
    options = {"center": 33, "device": device, "angles": TURN[:120]}
    path = zeiss(tmp_path)
    assert cone_error(recon.reconstruct(path, **options).volume) < 0.05
    with pytest.warns(UserWarning, match="jitter"):
        unshifted = recon.reconstruct(path, shifts=np.zeros((120, 2)), **options)
    assert cone_error(unshifted.volume) > 0.15


@pytest.mark.parametrize(
    ("write", "pixel"),
    [
        (imat, 1),
        (old_als, 0.5),
        (new_als, 0.5),
        (esrf, 0.5),
        (functools.partial(esrf, is_continuous=True), 0.5),
    ],
)
def test_a_parallel_scan_needs_no_flag(tmp_path, command, write, pixel):
    assert parallel_error(run(command, write(tmp_path), tmp_path), pixel) < 0.07
    energy, _ = recon.open_scan(tmp_path)._facts().get("energy", (19, ""))
    assert energy == 19


@pytest.mark.parametrize(
    ("write", "lost", "cause"),
    [
        (functools.partial(zeiss, fields={"ImageInfo/ImagesTaken": 100}), None, "aborted.*0:100"),
        (
            functools.partial(zeiss, fields={"ImageInfo/ImagesTaken": 0}),
            None,
            "frames of .* missing",
        ),
        (functools.partial(zeiss, fields={"ImageInfo/AcquisitionMode": 2}), None, "not hold proj"),
        (
            functools.partial(zeiss, fields={"Alignment/Y-Shifts": [1] * 7}),
            None,
            "7 numbers for 120",
        ),
        (
            functools.partial(ge, text=PCA.replace("[CT]", "[CT]\nNrImgDone=99")),
            "*001??.tif",
            "aborted at view 99",
        ),
        (functools.partial(ge, text=PCA + "[Trajectory]\nActive=1"), None, "only a circle"),
        (ge, "*.tif", "frames of .* are missing"),
        (tescan, "scan_000000.tif", "number 0 of scan.*--views 1:121"),
        (functools.partial(tescan, text=XRE.replace("Cone beam", "Helical")), None, "helical"),
        (imat, "Tomo/*_14?.fits", "144 angles, .* 140 frames; the scan may have been aborted"),
        (imat, "Tomo/*_007.fits", r"number 7 of Tomo_\*.fits is missing"),
        (functools.partial(old_als, views=60), None, "aborted.*--views 0:60"),
        (functools.partial(old_als, views=0), None, "frames of .* are missing"),
        (functools.partial(new_als, views=60), None, "60 of its 91 views"),
        (esrf, "oak_1_00[89]?.edf", "aborted.*--views 0:80"),
        (esrf, "*.edf", "frames of .* are missing"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_incomplete_scan_is_refused_with_the_cause(tmp_path, write, lost, cause):
    write(tmp_path)
    for file in tmp_path.glob(lost) if lost else ():
        file.unlink()
    with refusal(cause):
        recon.reconstruct(tmp_path, device="cpu")


def test_zeiss_flats_have_their_own_type_exposure_and_binning(tmp_path):
    frames = np.ones((3, 8, 10), "u2")
    fields = {f"MultiReferenceData/Image{n}": frames[0].tobytes() for n in (1, 2)}
    fields |= {"MultiReferenceData/ImageInfo/ExpTimes": [2, 4], "ImageInfo/ExpTimes": [1, 1, 1]}
    scan = recon.open_scan(write_txrm(tmp_path / "a.txrm", frames, fields))
    assert (scan._flats[0].dtype, scan._flats[0].exposure.tolist()) == ("u2", [2, 4])
    binned = {"ReferenceData/Image": bytes(4 * 20), "ReferenceData/DataType": 10}
    scan = recon.open_scan(write_txrm(tmp_path / "a.txrm", frames, binned))
    assert not scan.flats
    assert "another binning" in scan._messages.warnings[0]
    flat = write_txrm(tmp_path / "flat.xrm", frames[:1].astype("f4"))
    assert recon.open_scan(tmp_path, flats=flat).flats == 1


@pytest.mark.parametrize(
    ("name", "text", "old", "new", "warning"),
    [
        ("a.pca", PCA, "VoxelSizeX=0.4", "VoxelSizeX=0.45", "implies pixels of 0.9 mm"),
        (
            "a.pca",
            PCA,
            "CalibValue=",
            "Tilt=0.3\nCalibValue=",
            "Tilt in a.pca, 0.3, is not applied",
        ),
        ("a.pca", PCA, "[Net]", "[Image]\nRight=63\n[DetectorShift]\nEnable=1", "was shifted"),
        ("data settings XRE.txt", XRE, "COR", "Tilt = 0,2\nCOR", "0.2, is not applied"),
        ("data settings XRE.txt", XRE, '"32.000000"', '"-40"', "columns from the axis"),
    ],
    ids=["voxel", "tilt", "shift", "roll", "beam"],
)
def test_what_is_stated_but_not_applied_is_a_warning(tmp_path, name, text, old, new, warning):
    (tmp_path / name).write_text(text)
    assert not recon.open_scan(tmp_path)._messages.warnings
    (tmp_path / name).write_text(text.replace(old, new))
    assert [warning in each for each in recon.open_scan(tmp_path)._messages.warnings] == [True]


def test_ges_log_gives_the_angles_and_shows_a_moving_sample(tmp_path):
    (tmp_path / "a.pca").write_text(PCA)
    rows = (f"{n + 1};{n / 10};{a + 0.25}".replace(".", ",") for n, a in enumerate(TURN))
    (tmp_path / "A.PCJ").write_text("\r\n".join(["ImgNr;YS;RS", *rows]))
    scan = recon.open_scan(tmp_path)
    assert scan.angles == pytest.approx(TURN[:120] + 0.25)
    assert "moves by 11.9 mm" in scan._messages.warnings[0]


def test_the_views_decide_on_which_side_a_stated_centre_lies(tmp_path):
    (tmp_path / "a.pca").write_text(PCA)
    contents = recon.open_scan(tmp_path)._source
    assert [contents.stated_center_near(found) for found in (29, 35)] == [30, 33]


@pytest.mark.parametrize(
    "line",
    [
        IMAT,
        "{t},Projection,{n},angle: {a},Monitor 3 before: {b},Monitor 3 after:  {c}",
        "{t},Projection,{n},{a},{b},{c}",
        '"{t}";"Projection";{n};{comma};{b};{c};a remark',
        "{t}\tProjection\t{n}\t{a}\t{b}\t{c}",
    ],
)
def test_imats_logs_pair_each_file_with_its_angle(tmp_path, line):
    degrees, rows = [0, 111.25, 42.5, 153.75], []
    for n, a in enumerate(degrees):
        write_fits(tmp_path / f"a_{n}.fits", np.ones((2, 4), "u2"))
        comma = str(a).replace(".", ",")
        rows.append(line.format(t="Mon Mar  4 09:00:00 2024", n=n, a=a, comma=comma, b=7, c=8 + n))
    # The lines have been sorted by their angles.
    heading = "TIME STAMP,IMAGE TYPE,IMAGE COUNTER,PROJECTION ANGLE DEG,COUNTS BEFORE,COUNTS AFTER"
    text = "\n".join([heading, *np.array(rows)[np.argsort(degrees)]])
    (log := tmp_path / "log.csv").write_text(text)
    for scan in map(recon.open_scan, (tmp_path, log, tmp_path / "a_*.fits")):
        assert scan.angles.tolist() == degrees
        assert scan._projections.exposure.tolist() == [1, 2, 3, 4]
    assert recon.Scan(np.ones((4, 2, 4)), log).angles.tolist() == degrees


def test_edf_files_without_their_info_have_their_motors_angles(tmp_path):
    (esrf(tmp_path) / "oak_1_.info").unlink()
    scan = recon.open_scan(tmp_path)
    assert (scan.views, scan.angles[[1, 89, 90]].tolist()) == (92, [2, 178, 90])


def test_another_beamlines_pixel_size_is_not_taken_for_alss(tmp_path):
    with h5py.File(write_scan(tmp_path / "a.h5", **counts_scan(views=8)), "a") as file:
        file["measurement/instrument/detector/pixel_size"] = [3.45]
        file["measurement/instrument/monochromator/energy"] = [25.0]
    assert recon.open_scan(tmp_path / "a.h5").pixel_size is None


@pytest.mark.parametrize(
    ("name", "stated"),
    [
        (
            "zeiss",
            {
                "views": 7,
                "rows": 256,
                "columns": 256,
                "flats": 0,
                "first_angle": -45.018,
                "last_angle": 44.986,
                "pixel_size": 0.155789e-3,
            },
        ),
        (
            "ge",
            {
                "views": 900,
                "rows": 2024,
                "columns": 2014,
                "last_angle": 359.6,
                "pixel_size": 0.2,
                "source_to_axis": 49.359,
                "source_to_detector": 807.1353,
            },
        ),
        (
            "tescan",
            {
                "views": 1440,
                "rows": 948,
                "columns": 960,
                "last_angle": 359.75,
                "pixel_size": 0.3,
                "source_to_axis": 150,
                "source_to_detector": 600,
            },
        ),
        (
            "als",
            {
                "views": 64,
                "rows": 59,
                "columns": 50,
                "flats": 12,
                "darks": 4,
                "last_angle": 180,
                "pixel_size": 0.645e-3,
                "energy": 19.9996,
            },
        ),
        ("diad-nexus", {"views": 3001, "flats": 100, "darks": 100}),
        ("diamond-tiff", {"views": 91, "flats": 1, "darks": 1, "last_angle": 91.8}),
    ],
)
def test_the_real_samples(data, command, name, stated):
    facts = json.loads(command("recon", "info", data / name, "--json").stdout)
    assert {key: facts[key] for key in stated} == pytest.approx(stated, rel=1e-5)


def test_the_real_zeiss_shifts_and_als_frames(data):
    settings = recon.open_scan(data / "zeiss")._settings
    assert settings["beam"] == "parallel"
    assert settings["shifts"][0] == pytest.approx([-0.259, -0.244], abs=1e-3)
    with h5py.File(path := data / "als/old-layout.h5") as file:
        (group,) = file.values()
        views = np.concatenate([group[name] for name in sorted(group) if "test_0000_" in name])
    with pytest.warns(UserWarning, match="left out"), gdsbatch.open(path, device="cpu") as array:
        np.testing.assert_array_equal(array[:], views)
    assert [flats.position for flats in recon.open_scan(path)._flats] == [-0.5, 63.5]
