"""A TIFF gives all of its frames, or is refused."""

import json

import numpy as np
import pytest
import tifffile

import gdsbatch
from gdsbatch import InputError
from gdsbatch.formats.opening import open_layout
from tests.arrays import noise

VALUES = noise((6, 16, 20))
KINDS = {
    "shaped": {},
    "bare": {"metadata": None},
    "compressed": {"compression": "zlib"},
    "bare compressed BigTIFF": {"metadata": None, "compression": "zlib", "bigtiff": True},
    "ImageJ": {"imagej": True},
    "OME": {"ome": True},
}


def save(path, values=VALUES, **options):
    tifffile.imwrite(path, values, photometric="minisblack", **options)
    with tifffile.TiffFile(path) as tiff:
        kind = tiff.tiff
        links = [
            page.offset + kind.tagnosize + len(page.tags) * kind.tagsize for page in tiff.pages
        ]
    return path.read_bytes(), links


@pytest.mark.parametrize("kind", KINDS)
def test_an_end_of_zeros_is_refused_wherever_it_starts(tmp_path, kind):
    clean, links = save(path := tmp_path / "a.tif", **KINDS[kind])
    for start in (link + shift for link in links[:-1:2] for shift in range(-60, 61, 12)):
        path.write_bytes(clean[:start].ljust(len(clean), b"\0"))
        with pytest.raises(InputError, match=r"a\.tif"):
            open_layout(path)


def test_a_last_page_that_lost_most_of_its_header_is_not_dropped(tmp_path):
    clean, links = save(path := tmp_path / "a.tif", **KINDS["bare compressed BigTIFF"])
    for start in range(links[-1] - 260, links[-1] - 100, 10):
        path.write_bytes(clean[:start].ljust(len(clean), b"\0"))
        with pytest.raises(InputError, match=r"a\.tif"):
            open_layout(path)


@pytest.mark.parametrize("kind", ["shaped", "compressed", "ImageJ", "OME"])
def test_fewer_pages_than_stated_are_refused(tmp_path, kind):
    clean, links = save(path := tmp_path / "a.tif", **KINDS[kind])
    path.write_bytes(clean[: links[3]] + bytes(4) + clean[links[3] + 4 :])
    with pytest.raises(InputError, match="states 6 frames, but only 4"):
        open_layout(path)


@pytest.mark.parametrize("kind", KINDS)
def test_blank_frames_and_padding_are_no_damage(tmp_path, kind):
    values = np.concatenate([VALUES, 0 * VALUES[:2]])
    clean, _ = save(path := tmp_path / "a.tif", values, **KINDS[kind])
    path.write_bytes(clean + bytes(64))
    np.testing.assert_array_equal(gdsbatch.open(path, device="cpu"), values)


def test_pages_that_keep_the_description_of_their_stack(tmp_path):
    options = {"description": json.dumps({"shape": VALUES.shape}), "metadata": None}
    for number, frame in enumerate(VALUES):
        tifffile.imwrite(tmp_path / f"p_{number}.tif", frame, **options)
        tifffile.imwrite(tmp_path / "joined.tiff", frame, append="force", **options)
    for name in ("p_*.tif", "joined.tiff"):
        np.testing.assert_array_equal(gdsbatch.open(tmp_path / name, device="cpu"), VALUES)


def test_stacks_with_one_header_after_other_pages_or_among_other_files(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(VALUES[0])
        writer.write(VALUES[1:], truncate=True)
    np.testing.assert_array_equal(gdsbatch.open(tmp_path / "a.tif", device="cpu"), VALUES)
    save(tmp_path / "p_0.tif", VALUES[:5], imagej=True, truncate=True)
    save(tmp_path / "p_1.tif", VALUES[5], compression="zlib")
    with gdsbatch.open(tmp_path / "p_*.tif", device="cpu") as array:
        assert array.engine == "tifffile"
        np.testing.assert_array_equal(array[...], VALUES)
    assert open_layout(tmp_path / "p_*.tif").revisions
    assert not open_layout(tmp_path / "a.tif").revisions


def test_a_decoder_that_disagrees_gives_way_to_tifffile(tmp_path, monkeypatch):
    save(tmp_path / "a.tif", compression="zlib")
    wrong = lambda self, data, size: np.ones(size, np.uint8)  # noqa: E731
    monkeypatch.setattr("gdsbatch.formats.codecs.host.TiffSegment.__call__", wrong)
    with gdsbatch.open(tmp_path / "a.tif", device="cpu") as array:
        assert array.engine == "tifffile"
        np.testing.assert_array_equal(array[...], VALUES)
