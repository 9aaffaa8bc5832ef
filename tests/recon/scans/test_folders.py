"""A folder that holds one scan, in it or one level down, stands for that scan."""

import numpy as np
import pytest
import tifffile

import gdsbatch
import recon
from recon.scans import folders
from tests.commands import refusal
from tests.instruments import PCA
from tests.truth import counts_scan, write_scan

SCAN = counts_scan(views=12, rows=2, columns=8, dtype="u2")


def make(folder, names):
    """Each name's suffix says what it holds. A name with * is a series of 12."""
    for name in names.split():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.startswith("out"):
            volume = gdsbatch.create(path, (3, 8, 8), "f4", device="cpu")
            with volume:
                volume[:] = np.ones((3, 8, 8), "f4")
        elif "*" in name:
            for n, frame in enumerate(SCAN["data"]):
                tifffile.imwrite(folder / name.replace("*", str(n)), frame)
        elif path.suffix == ".h5":
            write_scan(path, **({"data": SCAN["data"]} if "bare" in name else SCAN))
        elif path.suffix == ".tif":
            tifffile.imwrite(path, SCAN["data"][0])
        elif path.suffix == ".npy":
            np.save(path, SCAN["data"])
        else:
            path.write_text(PCA if path.suffix == ".pca" else "\n".join(map(str, SCAN["theta"])))
    return folder


@pytest.mark.parametrize(
    ("names", "found", "flats", "darks"),
    [
        ("a.h5 bare.h5 preview.tif out.h5 out", "a.h5", 3, 3),
        ("a.h5 old/b.h5", "a.h5", 3, 3),
        ("raw/a.h5 out.h5 notes/read.txt", "raw/a.h5", 3, 3),
        ("bare.h5 out.h5 out out.zarr", "bare.h5", 0, 0),
        ("a.npy out.h5 out.npy out", "a.npy", 0, 0),
        ("part/a.pca out", "part/a.pca", 0, 0),
        ("raw/p_*.tif flat_1.tif dark_1.tif all.npy", "raw", 1, 1),
        (
            "white_oak/p_*.tif ob/p_*.tif Dark_Before/p_*.tif Dark_After/p_*.tif",
            "white_oak",
            12,
            24,
        ),
        ("oak/p_*.tif oak_flats/p_*.tif 180deg/p_1.tif", "oak", 12, 0),
    ],
)
def test_the_one_scan_is_found(tmp_path, names, found, flats, darks):
    scan = recon.open_scan(make(tmp_path, names))
    assert scan._messages.notes[0] == f"the scan in {tmp_path} is {found}"
    assert (scan.flats, scan.darks) == (flats, darks)


@pytest.mark.parametrize("names", ["p_*.tif a.h5 inner/q_*.tif", "sinogram.tif bare.h5"])
def test_a_folders_own_images_come_first(tmp_path, names):
    assert recon.open_scan(make(tmp_path, names))._projections.name == str(tmp_path)


@pytest.mark.parametrize("names", ["a.h5 b.h5", "a/p_*.tif b/p_*.tif", "a/a.pca b/b.h5"])
def test_two_scans_are_refused_by_name(tmp_path, names):
    with refusal(r"several scans; name one, such as a\S*, b"):
        recon.open_scan(make(tmp_path, names))


def test_many_scans_are_refused_after_reading_two(tmp_path, monkeypatch):
    read, original = [], folders.read_scan
    monkeypatch.setattr(folders, "read_scan", lambda at: read.append(at) or original(at))
    with refusal("several scans"):
        recon.open_scan(make(tmp_path, " ".join(f"{n}.h5" for n in range(9))))
    assert len(read) == 2


def test_a_damaged_scan_is_refused_for_its_own_fault(tmp_path):
    (tmp_path / "a.txrm").write_bytes(b"x" * 2000)
    with refusal("a.txrm as a Zeiss file"):
        recon.open_scan(tmp_path)


@pytest.mark.parametrize("views", ["p_*.tif", "raw/p_*.tif"])
def test_a_file_of_angles_is_used_if_it_fits(tmp_path, views):
    assert recon.open_scan(make(tmp_path, f"{views} angles.txt")).angles == pytest.approx(
        SCAN["theta"]
    )
    (tmp_path / "angles.txt").write_text("0\n50\n100\n")
    with refusal("no angles .*angles.txt are not used: there are 3 angles for 12 views"):
        recon.reconstruct(tmp_path, flat_value=1)
