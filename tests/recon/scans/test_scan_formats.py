"""One scan, in every form that an instrument may leave it."""

import h5py
import mrcfile
import numpy as np
import pytest
import tifffile
import zarr

import recon
from gdsbatch import InputError
from tests.commands import refusal
from tests.truth import counts_scan, relative_error, uniform_mean, write_scan

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SCAN = counts_scan(dtype="u2")
VIEWS, FLATS, DARKS, ANGLES = SCAN.values()
APART = {"flats": FLATS, "darks": DARKS, "angles": "0:180"}


@pytest.fixture(scope="module")
def expected():
    volume = recon.reconstruct(recon.Scan(VIEWS, **APART), center=33.25, device="cpu").volume
    assert uniform_mean(volume[-1], 0.45 * 65) == pytest.approx(1, abs=0.01)
    return volume


def series(folder, frames, name):
    folder.mkdir(exist_ok=True)
    for number, frame in enumerate(frames):
        tifffile.imwrite(folder / name.format(number), frame)
    return folder


def nexus(folder, entry="entry", is_tomo=True, store=None, **fields):
    """Darks, flats, a frame for alignment and the views, with `fields` as (value, unit)."""
    frames = np.concatenate([DARKS, FLATS, VIEWS[:1] // 2, VIEWS])
    with h5py.File(folder / "scan.nxs", "a") as file:
        group = file.create_group(entry)
        if is_tomo:
            group["definition"] = "NXtomo"
        detector = group.create_group("instrument/detector")
        detector["image_key"] = [2] * 3 + [1] * 3 + [3] + [0] * 90
        detector["data"] = store(frames) if store else frames
        group["data/data"] = h5py.SoftLink(f"{detector.name}/data")
        angles = np.radians([*[np.nan] * 7, *ANGLES]), "rad"
        for name, (value, unit) in ({"sample__rotation_angle": angles} | fields).items():
            group.create_dataset(name.replace("__", "/"), data=value).attrs["units"] = unit
    return folder / "scan.nxs"


def linked(folder):
    def store(frames):
        write_scan(folder / "frames.h5", data=frames)
        return h5py.ExternalLink("frames.h5", "/exchange/data")

    return nexus(folder, store=store), {}


def virtual(folder):
    layout = h5py.VirtualLayout(VIEWS.shape, VIEWS.dtype)
    for part in range(3):
        write_scan(folder / f"{part}.h5", data=VIEWS[part::3], storage={"chunks": (1, 6, 65)})
        layout[part::3] = h5py.VirtualSource(f"{part}.h5", "exchange/data", (30, 6, 65))
    with h5py.File(write_scan(folder / "scan.h5", **SCAN | {"data": None}), "a") as file:
        file.create_virtual_dataset("exchange/data", layout)
    return folder / "scan.h5", {}


def other_hdf5(folder):
    with h5py.File(path := folder / "scan.hdf", "w") as file:
        file["a/sinograms"], file["b/white"] = VIEWS.transpose(1, 0, 2), FLATS
        file["b/black"], file["b/turn"] = DARKS[0], ANGLES
    with pytest.raises(InputError, match=r"`dataset=`.*/a/sinograms"):
        recon.open_scan(path)
    named = {"flats": "white", "darks": "black", "angles": "turn"}
    options = {name: f"{path}::/b/{inner}" for name, inner in named.items()}
    return path, options | {"dataset": "/a/sinograms", "axes": "rows,views,columns"}


def folder_of_everything(folder):
    for frames, name in ((VIEWS, "p{}.TIF"), (FLATS, "flat_{}.tif"), (DARKS, "Dark{}.tiff")):
        series(folder / "é [1]", frames, name)
    tifffile.imwrite(folder / "é [1]/p_180deg.tif", VIEWS[0])
    (folder / "é [1]/Thumbs.db").write_text("x")
    np.savetxt(folder / "angles.txt", ANGLES)
    return folder / "é [1]", {"angles": folder / "angles.txt"}


def patterns(folder):
    series(folder, VIEWS, "a_{:04}.tif")
    series(folder, FLATS, "b_{:04}.tif")
    darks = series(folder / "dark", DARKS, "{}.tif")
    return folder / "a_*.tif", APART | {"flats": folder / "b_*.tif", "darks": darks}


def in_files(suffix, save, **options):
    def write(folder):
        for name, frames in (("scan", VIEWS), ("flats", FLATS), ("darks", DARKS)):
            save(folder / f"{name}{suffix}", frames)
        named = {name: folder / f"{name}{suffix}" for name in ("flats", "darks")}
        return folder / f"scan{suffix}", APART | named | options

    return write


def tiff(**settings):
    return lambda path, frames: tifffile.imwrite(path, frames, photometric="minisblack", **settings)


def zarr_group(folder):
    group = zarr.open_group(folder / "scan.zarr", mode="w")
    for name, values in SCAN.items():
        group.create_array(f"exchange/{name}", data=values, compressors=None)
    return folder / "scan.zarr", {}


FORMS = {
    "data exchange": lambda folder: (write_scan(folder / "scan.h5", **SCAN), {}),
    "nxtomo": lambda folder: (nexus(folder), {}),
    "image_key": lambda folder: (nexus(folder, is_tomo=False), {}),
    "external link": linked,
    "virtual": virtual,
    "other hdf5": other_hdf5,
    "folder": folder_of_everything,
    "patterns": patterns,
    "tiff": in_files(".tif", tiff(rowsperstrip=2, byteorder=">")),
    "bigtiff": in_files(".tiff", tiff(bigtiff=True, compression="zlib")),
    "imagej": in_files(".tif", tiff(imagej=True, truncate=True)),
    "npy": in_files(".npy", np.save),
    "mrc": in_files(".mrc", mrcfile.write),
    "zarr array": in_files(".zarr", zarr.save),
    "zarr group": zarr_group,
    "raw": in_files(
        ".raw",
        lambda path, frames: path.write_bytes(b"header" + frames.astype(">u2").tobytes()),
        raw_shape="-1,6,65",
        raw_dtype=">u2",
        raw_offset=6,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_one_volume(tmp_path, expected, route, form):
    path, options = FORMS[form](tmp_path)
    result = recon.reconstruct(path, center=33.25, **options, **route)
    assert relative_error(result.volume, expected) < 1e-5
    assert result.engine == route["engine"]
    assert not any("not by the engine" in note for note in result.notes)


def test_nexus_units_are_applied_and_flags_beat_them(tmp_path):
    path = nexus(
        tmp_path,
        instrument__detector__x_pixel_size=(6.5e-6, "m"),
        instrument__detector__distance=(12, "cm"),
        instrument__source__distance=(-145, "m"),
        instrument__source__energy=(6, "GeV"),
        beam__incident_energy=(25000, "eV"),
    )
    facts = recon.open_scan(path)._facts()
    assert facts["pixel_size"] == (pytest.approx(0.0065), "/entry/instrument/detector/x_pixel_size")
    assert (facts["energy"][0], facts["propagation_distance"][0]) == (25, 120)
    assert facts["source_to_axis"][0] is None
    assert recon.open_scan(path, pixel_size="2um")._facts()["pixel_size"] == (
        0.002,
        "`pixel_size=`",
    )


def test_a_near_source_makes_a_nexus_scan_cone_beam(tmp_path):
    path = nexus(
        tmp_path,
        instrument__detector__x_pixel_size=(200, "um"),
        instrument__detector__distance=(300, "mm"),
        instrument__source__distance=(-0.1, "m"),
        instrument__source__energy=(90, "keV"),
    )
    scan = recon.open_scan(path)
    assert (scan.source_to_axis, scan.source_to_detector) == (100, 400)
    assert "energy" not in scan._facts()


def test_nexus_flats_before_and_after_are_interpolated(tmp_path, expected):
    fading = 1 - 0.3 * (np.arange(90)[:, None, None] + 0.5) / 90
    dark = DARKS[0].astype("f4")
    frames = [DARKS, FLATS, dark + (VIEWS - dark) * fading, dark + (FLATS - dark) * 0.7]
    with h5py.File(tmp_path / "scan.nxs", "w") as file:
        file["a/b/data"] = np.concatenate(frames)
        file["a/b/image_key"] = [2] * 3 + [1] * 3 + [0] * 90 + [1] * 3
        file["a/stage/theta"] = ANGLES
    found = recon.reconstruct(tmp_path / "scan.nxs", center=33.25).volume
    assert relative_error(found, expected) < 1e-5


def test_several_nexus_scans_need_a_choice(tmp_path):
    nexus(tmp_path, "first")
    path = nexus(tmp_path, "second")
    with pytest.raises(InputError, match=r"several scans.*/first/.*/second/"):
        recon.open_scan(path)
    assert recon.open_scan(path, dataset="/second/data/data").views == 90


def test_an_image_key_of_another_length_is_refused(tmp_path):
    with pytest.raises(InputError, match="97 entries, but there are 50 frames"):
        recon.open_scan(nexus(tmp_path, store=lambda frames: frames[:50]))


@pytest.mark.parametrize(("form", "lost"), [("external link", "frames.h5"), ("virtual", "1.h5")])
@pytest.mark.parametrize("is_deleted", [True, False], ids=["absent", "unreadable"])
def test_a_lost_source_is_named(tmp_path, form, lost, is_deleted):
    path, _ = FORMS[form](tmp_path)
    (tmp_path / lost).unlink() if is_deleted else (tmp_path / lost).write_bytes(b"x" * 999)
    with pytest.raises(InputError, match=lost):
        recon.reconstruct(path)


def test_a_gap_in_a_series_is_named_and_can_be_left_out(tmp_path):
    path, options = folder_of_everything(tmp_path)
    assert "p_180deg.tif" in recon.reconstruct(path, **options, dry_run=True).notes[2]
    (path / "p40.TIF").unlink()
    with refusal(r"number 40 of p.*--views 0:40,41:90"):
        recon.reconstruct(path, **options)
    rest = {"views": "0:40,41:90", "center": 33.25}
    found = recon.reconstruct(path, **options, **rest).volume
    assert (
        relative_error(found, recon.reconstruct(recon.Scan(VIEWS, **APART), **rest).volume) < 1e-5
    )
