"""Series of files: their order, their angles, and the flats and darks beside them."""

import functools
import io

import numpy as np
import pytest
import tifffile

import gdsbatch
import recon
from recon.scans.selection import select
from recon.settings.config import parse_options
from recon.settings.messages import Messages
from recon.settings.options import ALL_GROUPS
from tests.commands import refusal

EVEN = 7.5 * np.arange(24)
GOLDEN = np.arange(24) * 111.2461 % 180
INTERLACED = np.concatenate([EVEN[first::3] for first in range(3)])


@functools.cache
def _tiff(*values):
    frames = np.multiply.outer(values, np.ones((2, 4))).astype("u2")
    tifffile.imwrite(stored := io.BytesIO(), frames.squeeze(), photometric="minisblack")
    return stored.getvalue()


def write(folder, form, angles, first=0):
    """A frame for each angle, whose pixels hold its number from `first`."""
    folder.mkdir(exist_ok=True)
    for n, angle in enumerate(angles):
        (folder / form.format(n=n, a=angle)).write_bytes(_tiff(first + n))
    return folder


def numbers(stack):
    """What each frame holds, read through tifffile."""
    return [int(v) for file in stack.files for v in tifffile.imread(file.path)[..., 0, 0].ravel()]


def angle_of_each(scan):
    return scan.angles[np.argsort(numbers(scan._projections))]


@pytest.mark.parametrize("is_sorted", [False, True], ids=["as taken", "sorted"])
@pytest.mark.parametrize(("form", "angles"), [
    ("run7_{a:.4f}_{n:03}.tif", GOLDEN),
    ("s_{a:g}_{n}.tif", INTERLACED),
    ("s_{a:.0f}_{n}.tif", GOLDEN),
    ("s_{a:06.2f}deg_{n:04}.tif", INTERLACED),
    ("s_{n:04}_{a:.1f}.tif", GOLDEN - 90),
    ("s_{a:+.2f}_{n}_v2.tif", INTERLACED - 90),
    ("s_{a:.2f}.tif", GOLDEN),
    ("s_{a:.1f}_{n}.tif", EVEN[::-1]),
])  # fmt: skip
def test_each_file_gets_its_own_angle(tmp_path, form, angles, is_sorted):
    write(tmp_path, form, angles)
    scan = recon.open_scan(tmp_path, angles=np.sort(angles) if is_sorted else angles)
    assert angle_of_each(scan) == pytest.approx(angles)
    assert not scan._messages.warnings


@pytest.mark.parametrize("form", ["sample2.{n:04}.tif", "s-{n}.tif", "s_-{n}0.tif", "{a}_{n}.tif"])
def test_plain_orders_need_no_revision(tmp_path, form):
    write(tmp_path, form, 1_700_000_000_000_000_000 + np.arange(24) ** 2)
    scan = recon.open_scan(tmp_path, angles=GOLDEN)
    assert numbers(scan._projections) == list(range(24))
    assert (scan.angles.tolist(), scan._messages.warnings) == (GOLDEN.tolist(), [])
    assert not scan._revisions


def test_the_angles_decide_between_two_counters(tmp_path):
    angles = np.concatenate([np.arange(first, 24, 3) for first in range(3)])
    write(tmp_path, "s_{a:03}_{n:04}.tif", angles)
    scan = recon.open_scan(tmp_path, angles=angles)
    assert angle_of_each(scan) == pytest.approx(angles)
    assert scan._revisions and not scan._messages.warnings
    (warning,) = recon.open_scan(tmp_path, angles="0:24")._messages.warnings
    assert "different orders" in warning


def test_names_that_contradict_the_angles_are_warned_of(tmp_path):
    write(tmp_path, "s_{a:.2f}_{n}.tif", GOLDEN)
    (warning,) = recon.open_scan(tmp_path, angles="0:360")._messages.warnings
    assert "seem to hold angles" in warning


def test_names_in_degrees_give_the_angles(tmp_path):
    scan = recon.open_scan(write(tmp_path, "s_{a:.4f}deg_{n}.tif", GOLDEN - 90))
    assert angle_of_each(scan) == pytest.approx(GOLDEN - 90)


def test_two_scans_with_one_running_count_are_warned_of(tmp_path):
    write(tmp_path, "sample{a}_{n:03}.tif", [1] * 12 + [2] * 12)
    (warning,) = recon.open_scan(tmp_path)._messages.warnings
    assert "sample1_011.tif to sample2_012.tif" in warning


@pytest.mark.parametrize("names", [
    ("a.tif", "a_1.tif", "a_2.tif"),
    ("b7.ome.tif", "b7_1.ome.tif"),
    ("c.tif", "c@0001.tif", "c@0002.tif"),
    ("d.tif", "d (2).tif", "d (3).tif"),
])  # fmt: skip
def test_a_split_stack_keeps_its_first_file(tmp_path, names):
    for name, part in zip(names, np.array_split(np.arange(17), len(names)), strict=True):
        (tmp_path / name).write_bytes(_tiff(*part))
    with gdsbatch.open(tmp_path, device="cpu") as array:
        assert array[:, 0, 0].tolist() == list(range(17))
    scan = recon.open_scan(tmp_path)
    assert (scan.views, scan._messages.warnings, len(scan._revisions)) == (17, [], 1)


def test_a_file_without_a_number_is_never_dropped_unsaid(tmp_path):
    write(tmp_path, "a_{a}.tif", range(1, 9))
    (tmp_path / "a.tif").write_bytes(_tiff(0))
    (warning,) = recon.open_scan(tmp_path)._messages.warnings
    assert "a.tif has no number" in warning
    for name in ("b.tif", "b_1.tif", "b_3.tif"):
        (tmp_path / name).write_bytes(_tiff(1, 2))
    with refusal("part 2 is missing"):
        recon.open_scan(tmp_path / "b*.tif")


def selected(folder, **options):
    messages = Messages(None)
    return select(
        folder, parse_options({"flat_value": 9, **options}, ALL_GROUPS), messages
    ), messages


def test_a_file_deleted_with_its_angle(tmp_path):
    write(tmp_path, "s_{n:02}.tif", EVEN)
    (tmp_path / "s_10.tif").unlink()
    kept = np.delete(np.arange(24), 10)
    for options in ({}, {"views": "0:10,11:"}):
        selection, said = selected(tmp_path, angles=EVEN[kept], **options)
        assert selection.views.tolist() == kept.tolist()
        assert np.degrees(selection.angles) == pytest.approx(EVEN[kept])
        assert not said.warnings and "number 10 of s_*.tif is missing" in said.notes[0]
    assert "check that the angles skip" in selected(tmp_path, angles=EVEN[:23])[1].warnings[0]
    with refusal(r"number 10 of s_.*--views 0:10,11:24"):
        selected(tmp_path, angles=EVEN)


def test_a_gap_among_names_by_angle_is_seen(tmp_path):
    write(tmp_path, "s_{a:.1f}.tif", np.delete(EVEN, 3))
    with refusal(r"number 22\.5 of s_"):
        selected(tmp_path, angles="0:180")


@pytest.mark.parametrize(("views", "flats", "darks", "is_revised"), [
    ("s", "s_flat", "s_dark", False),
    ("s", "sbak", "sdrk", True),
    ("scan", "io", "di", True),
    ("s", "ob", "DC", True),
    ("s", "sFlatBefore", "DarkFrames", True),
    ("white_oak", "white_oak_flat", "white_oak_dark", True),
    ("dc_motor", "ref", "dc_motor_dc", True),
])  # fmt: skip
def test_flats_and_darks_by_their_names(tmp_path, monkeypatch, views, flats, darks, is_revised):
    for name, count, first in ((views, 24, 0), (flats, 3, 900), (darks, 2, 50)):
        write(tmp_path / "scan", name + "_{n:03}.tif", range(count), first)
    monkeypatch.setenv("HOME", str(tmp_path))
    for options in ({}, {"flats": "~/scan", "darks": "~/scan"}):
        scan = recon.open_scan("~/scan", **options)
        found = [numbers(each) for each in (scan._projections, *scan._flats, *scan._darks)]
        assert found == [list(range(24)), [900, 901, 902], [50, 51]]
        assert (bool(scan._revisions), scan._messages.warnings) == (is_revised, [])
    assert not recon.open_scan("~/scan", flat_value=9, dark_value=0)._revisions


@pytest.mark.parametrize("name", ["darks/{n}.tif", "s_bg.tif", "Dark.edf", "closed_{n}.tif"])
def test_what_may_be_darks_is_not_left_out_unsaid(tmp_path, name):
    write(tmp_path, "s_{n}.tif", EVEN)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    write(tmp_path, name, range(2))
    (warning,) = recon.open_scan(tmp_path)._messages.warnings
    assert warning.startswith("no darks are used") and name[:4] in warning
    assert not recon.open_scan(tmp_path, dark_value=0)._messages.warnings
