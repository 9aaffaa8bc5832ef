"""Laboratory scanners' folders, simulated in the conventions that docs/inputs.md states."""

import io
import random
import re
from contextlib import suppress

import numpy as np
import pytest
import tifffile

import recon
from gdsbatch import InputError
from gdsbatch.toolkit import as_flags
from recon.jobs.batch.lists import read_list
from tests.commands import refusal
from tests.truth import Cone, relative_error

SPHERES = [(5, 2, 1, 3, 0.06), (-4, 6, -2, 2, 0.1), (0, 0, 0, 11, 0.01)]
NIKON = """[XTekCT]
Name=part
DetectorPixelsX=64
DetectorPixelsY=24
DetectorPixelSizeX=0.8
DetectorPixelSizeY=0.8
SrcToObject=100.5
SrcToDetector=201
Projections=120
InitialAngle=10
AngularStep=3
WhiteLevel=60000
[CTPro]
"""
BRUKER = """[System]
Camera Pixel Size (um)=790
[Acquisition]
Filename Prefix=part_
Number Of Files=  120
Number Of Rows=  24
Number Of Columns= 64
Optical Axis (line)=  14
Camera to Source (mm)=201
Object to Source (mm)=100.5
Image Pixel Size (um)=400.0
Reference Intensity=60000
Rotation Step (deg)=1.8
Rotation Direction=CC
[Reconstruction]
Pixel Size (um)=1
"""


def scanned(folder, name, text, degrees, center_row=11.5, roll=0.0):
    """Write the folder, and return the volume that its geometry should give."""
    cone = Cone(degrees, 24, 64, 0.8, 100.5, 201, 33.0, center_row, roll)
    frames = (60000 * np.exp(-cone.project(SPHERES))).round().astype("u2")
    for number, frame in enumerate(frames, name.endswith("xtekct")):
        tifffile.imwrite(folder / f"part_{number:04}.tif", frame)
    (folder / name).write_text(text)
    return recon.fbp(-np.log(frames / 60000), degrees, device="cpu", **cone.keywords())


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "keys",
    [
        "ObjectOffsetX=0.6\nObjectRoll=-1.5",
        "CentreOfRotationTop=1.4514\nCentreOfRotationBottom=0.9486",
    ],
    ids=["new", "old"],
)
def test_a_nikon_folder_needs_no_flags(tmp_path, device, keys):
    expected = scanned(tmp_path, "part.xtekct", NIKON + keys, -10 - 3.0 * np.arange(120), roll=1.5)
    assert recon.open_scan(tmp_path)._facts()["stated_center"][0] == 33
    assert recon.find_center(tmp_path, device=device) == pytest.approx(33, abs=0.1)
    found = recon.reconstruct(tmp_path, center=33, device=device).volume
    assert relative_error(found, expected) < 1e-3


@pytest.mark.parametrize("table", ["part.ang", "_ctdata.txt"])
def test_nikons_measured_angles_are_used(tmp_path, table):
    measured = 3.0 * np.arange(121) + np.random.default_rng(0).uniform(-1, 1, 121).round(3)
    (tmp_path / "part.xtekct").write_text(NIKON)
    form = "{}: {}\n" if table == "part.ang" else "{}\t{}\t1.5\n"
    lines = (form.format(*each) for each in enumerate(measured, 1))
    (tmp_path / table).write_text("Frames\t1\n\nProj\tAngle(deg)\n" + "".join(lines))
    assert recon.open_scan(tmp_path).angles == pytest.approx(-10 - measured[:120])


@pytest.mark.parametrize(
    ("step", "message"), [(3, None), (-3, "turn the other way"), (1.5, "stray by 178 degrees")]
)
def test_nikons_measured_angles_are_checked_against_its_step(tmp_path, step, message):
    (tmp_path / "part.xtekct").write_text(NIKON)
    (tmp_path / "other_ctdata.txt").write_text("1 0\n")
    measured = (step * np.arange(120) + 200) % 360
    np.savetxt(tmp_path / "PART_ctdata.TXT", np.c_[np.arange(120), measured])
    scan = recon.open_scan(tmp_path)
    assert scan.angles == pytest.approx(-10 - measured)
    assert [message in each for each in scan._messages.warnings] == [True] * bool(message)
    assert not recon.open_scan(tmp_path, angles="0:360")._messages.warnings


@pytest.mark.parametrize(("word", "is_revised"), [("CW", False), ("CW ; checked", True)])
def test_a_remark_does_not_hide_the_sense_of_rotation(tmp_path, word, is_revised):
    (tmp_path / "a.log").write_text(BRUKER.replace("=CC", f"={word}"))
    scan = recon.open_scan(tmp_path)
    assert (scan.angles[1], bool(scan._revisions)) == (-1.8, is_revised)


def test_nikons_tilt_and_offsets_are_kept(tmp_path):
    (tmp_path / "a.xtekct").write_text(NIKON + "ObjectTilt=0.2\nDetectorOffsetY=3\nUnits=cm")
    unapplied = recon.open_scan(tmp_path)._source.unapplied
    assert unapplied == {"ObjectTilt": 0.2, "DetectorOffsetY": 30}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("word", "sense"), [("CC", 1), ("CW", -1)])
def test_a_bruker_folder_needs_no_flags(tmp_path, device, word, sense):
    text = BRUKER.replace("=CC", f"={word}")
    expected = scanned(tmp_path, "part_.log", text, sense * 1.8 * np.arange(120), center_row=9.5)
    tifffile.imwrite(tmp_path / "part_arc.tif", np.zeros((2, 2), "u2"))
    (tmp_path / "part__rec.log").write_text(text)
    assert recon.find_center(tmp_path, device=device) == pytest.approx(33, abs=0.25)
    found = recon.reconstruct(tmp_path, center=33, device=device).volume
    assert relative_error(found, expected) < 1e-3


@pytest.mark.parametrize(("name", "text"), [("part.xtekct", NIKON), ("part_.log", BRUKER)])
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: "Scan 7\n" + text.upper().replace("=", " = "),
        lambda text: text.replace(".", ",").replace("(um)", "(µm)").rstrip(),
        lambda text: re.sub("=(.*)", r'="\1"', text),
        lambda text: re.sub(r"([\d\]C])\n", r"\1 ; set = 2\n", text),
    ],
)
def test_settings_as_they_are_really_saved(tmp_path, name, text, saved):
    facts = []
    for each in (text, saved(text)):
        (tmp_path / name).write_bytes(each.encode())
        facts.append(recon.open_scan(tmp_path / name)._facts())
    assert facts[0] == facts[1]
    assert facts[0]["pixel_size"][0] == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("[CTPro]", "ObjectTilt=30"), "ObjectTilt.*spoil the image"),
        (("Projections=120", "Projections=100"), "100 views.*1 to 120"),
        (("Projections=120", "Projections=125"), "number 121 of part.*--views 0:120"),
        (("Projections=120", "Projections=1e11"), "from 1 to 1048576"),
        (("PixelsX=64", "PixelsX=32"), "24 x 32.*24 x 64"),
        (("=100.5", "=1OO"), "SrcToObject is '1OO', not a number"),
        (("=100.5", "=0"), "needs --source-to-axis"),
        (("[CTPro]", "AngularStep=2"), "AngularStep twice"),
        (("[CTPro]", "#" * 5_000_000), "over 4MiB"),
    ],
    ids=lambda value: "" if isinstance(value, tuple) else value,
)
def test_settings_that_would_spoil_the_image_are_refused(tmp_path, change, message):
    tifffile.imwrite(frame := io.BytesIO(), np.ones((24, 64), "u2"))
    for number in range(1, 121):
        (tmp_path / f"part_{number:04}.tif").write_bytes(frame.getvalue())
    (tmp_path / "part.xtekct").write_text(NIKON.replace(*change))
    with refusal(message):
        recon.reconstruct(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.xtekct", NIKON + "ObjectTilt=0.2", "ObjectTilt"),
        ("a.xtekct", NIKON + "DetectorOffsetY=3", "--center-row"),
        ("a.log", BRUKER.replace("[Rec", "Number of connected scans=2\n[Rec"), "2 connected"),
    ],
    ids=["tilt", "offset", "connected"],
)
def test_what_is_not_applied_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    (warning,) = recon.open_scan(tmp_path / name)._messages.warnings
    assert message in as_flags(warning)


def _with(option):
    return lambda path: recon.Scan(np.ones((4, 2, 8)), **{option: path})


def _nikon_beside(path):
    path.with_suffix(".xtekct").write_text(NIKON.replace("=120", "=3"))
    recon.open_scan(path.with_suffix(".xtekct"))


@pytest.mark.parametrize(
    ("name", "text", "read"),
    [
        ("a.xtekct", NIKON + "ObjectRoll=1\nObjectOffsetX=2\nUnits=mm\n", recon.open_scan),
        ("a.log", BRUKER.replace("Reference Intensity=60000", "Depth (bits)=16"), recon.open_scan),
        ("a.ang", "Proj Angle\n1: 0.0\n2: 120.5\n3: 240\n", _nikon_beside),
        ("a.txt", "view;angle (deg)\n0;0,5\n1;45\n2;90\n3;135\n", _with("angles")),
        ("a.toml", "center = 3.5\nangles = '0:180'\nviews = '0:3'\n[a]\nbin = 2", _with("config")),
        ("a.csv", 'scan,center,region,strict\na.h5,3.5,"0:2,1:3",true\nb.h5,auto,,\n', read_list),
        ("a.toml", "bin = 2\n[[scan]]\npath = 'a.h5'\noutput = 'b'\ncenter = 3.5\n", read_list),
    ],
    ids=["nikon", "bruker", "ang", "angles", "config", "csv", "list"],
)
def test_fuzzed_text_gives_only_clean_refusals(tmp_path, name, text, read):
    seeded, refused = random.Random(name), 400
    pieces = [*"0-.,;:=[]\"'\n\t\0e*/~²\udcff", "", "nan", "inf", "1e999", "9" * 30, "{}", "[1]"]
    for _ in range(400):
        damaged = text
        for _ in range(seeded.randint(1, 3)):
            at = seeded.randrange(len(damaged) + 1)
            damaged = damaged[:at] + seeded.choice(pieces) + damaged[at + seeded.randint(0, 4) :]
        (tmp_path / name).write_bytes(damaged.encode(errors="surrogateescape"))
        with suppress(InputError):
            read(tmp_path / name)
            refused -= 1
    assert 0 < refused < 400
