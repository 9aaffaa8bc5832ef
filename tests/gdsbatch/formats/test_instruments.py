"""Zeiss, FITS and EDF files, and groups of frames, against the libraries that parse them."""

import gzip
import pickle
import sys

import fabio
import fitsio
import h5py
import numpy as np
import olefile
import pytest

import gdsbatch
from gdsbatch.formats import fits
from gdsbatch.formats.opening import open_layout
from tests.commands import refusal
from tests.vendors import END, edf_block, write_fits, write_txrm

KEYS = [np.s_[:], np.s_[:, 3:9], np.s_[::-2, ::3, 40:2:-3], np.s_[1, 5], np.s_[[2, 0], :, 7]]


def noise(dtype="u2", shape=(3, 37, 101)):
    """Values from the type's whole range."""
    random = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        return random.normal(size=shape).astype(dtype)
    return np.frombuffer(random.bytes(8 * np.prod(shape)), dtype, np.prod(shape)).reshape(shape)


def check(path, expected, device="cpu", library=None, **options):
    """The array has these values, and the engines read it unless a `library` is named."""
    fallback = open_layout(path, options.get("dataset")).fallback
    assert (fallback and fallback.library) == library
    with gdsbatch.open(path, device=device, **options) as array:
        assert array.dtype == expected.dtype.newbyteorder("=")
        for key, values in zip(KEYS, array.stream(KEYS), strict=True):
            np.testing.assert_array_equal(gdsbatch.to_numpy(values), expected[key])
            np.testing.assert_array_equal(gdsbatch.to_numpy(array[key]), expected[key])


def by_olefile(path, like):
    with olefile.OleFileIO(path, raise_defects=olefile.DEFECT_INCORRECT) as file:
        names = (f"ImageData{n // 100 + 1}/Image{n + 1}" for n in range(len(like)))
        data = b"".join(file.openstream(name).read() for name in names)
    return np.frombuffer(data, like.dtype).reshape(like.shape)


@pytest.mark.parametrize(
    ("dtype", "shape", "sector", "longest_run"),
    [
        ("u2", (3, 37, 101), 4096, None),
        ("u2", (3, 37, 101), 512, 1),
        ("f4", (4, 150, 203), 4096, 9),
        ("u2", (103, 10, 45), 512, 3),
        ("u2", (3, 1100, 1101), 512, 900),
    ],
    ids=["whole", "every sector", "mid-row", "small streams", "over 109 tables"],
)
def test_a_txrm_equals_olefiles(tmp_path, device, dtype, shape, sector, longest_run):
    frames = noise(dtype, shape)
    path = write_txrm(tmp_path / "a.txrm", frames, sector=sector, longest_run=longest_run)
    np.testing.assert_array_equal(by_olefile(path, frames), frames)
    assert bool(open_layout(path).fragments) == bool(longest_run)
    check(path, frames, device)


def test_rows_of_a_fragmented_txrm_are_streamed_by_their_extents(tmp_path):
    frames = noise(shape=(3, 400, 1001))
    path = write_txrm(tmp_path / "a.txrm", frames, longest_run=20)
    keys = [np.s_[:, row : row + 8] for row in range(0, 400, 8)]
    with gdsbatch.open(path, device="cpu") as array:
        np.testing.assert_array_equal(np.concatenate(list(array.stream(keys)), axis=1), frames)
        assert array.plan(keys[:1]).bytes_read < frames.nbytes / 4
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(array))[2], frames[2])


def test_the_real_txrm_equals_olefiles(data):
    path = data / "zeiss/chip.txrm"
    frames = by_olefile(path, np.empty((7, 256, 256), "<u2"))
    assert frames[6, 100, 50] == 59
    check(path, frames)


def link(name, place, target):
    """Make a sector of a stream lead to `target(chains)`."""
    return lambda table, chains: table.put(chains[name][place], target(chains))


FRAME = "ImageData1/Image2"


@pytest.mark.parametrize(
    ("relink", "cause"),
    [
        (link(FRAME, 5, lambda chains: chains[FRAME][2]), f"sectors of {FRAME} loops"),
        (link(FRAME, 0, lambda chains: chains[FRAME][0]), f"sectors of {FRAME} loops"),
        (link("directory", -1, lambda chains: chains["directory"][0]), "its directory loops"),
        (link("", -1, lambda chains: chains[""][0]), "its small streams loops"),
        (link(FRAME, 5, lambda chains: END), "ends too early"),
        (link(FRAME, 5, lambda chains: 10**6), "runs past its end"),
        (link(FRAME, 0, lambda chains: chains["ImageData1/Image3"][1]), "share sectors"),
    ],
)
def test_a_broken_chain_is_refused(tmp_path, relink, cause):
    with refusal(cause):
        gdsbatch.open(write_txrm(tmp_path / "a.txrm", noise(), sector=512, relink=relink))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"ImageInfo/ImagesTaken": 2}, "aborted: it has 2 of its 3 frames"),
        ({FRAME: None}, "2 of its 3 frames"),
        ({"ImageInfo/ImageWidth": 100}, "Image1 has 7474 bytes"),
        ({"ImageInfo/NoOfImages": 2**31 - 1}, "NoOfImages is 2147483647"),
        ({"ImageInfo/DataType": 7}, "DataType 7"),
    ],
)
def test_a_txrm_that_disagrees_with_itself_is_refused(tmp_path, fields, cause):
    with refusal(cause):
        gdsbatch.open(write_txrm(tmp_path / "a.txrm", noise(), fields))


def test_a_damaged_txrm_gives_an_error_or_its_own_frames(tmp_path):
    frames, random = noise(), np.random.default_rng(0)
    path = write_txrm(tmp_path / "a.txrm", frames, sector=512)
    whole = path.read_bytes()
    for size in (0, 300, 512, 1500, len(whole) // 2, len(whole) - 300):
        path.write_bytes(whole[:size])
        with refusal("cut short|not an OLE"):
            open_layout(path)
    # The header and the table of sectors come first.
    for place in random.integers(24, 1024, 150):
        path.write_bytes(whole[:place] + random.bytes(1) + whole[place + 1 :])
        try:
            with gdsbatch.open(path, device="cpu") as array:
                np.testing.assert_array_equal(array[:], frames)
        except gdsbatch.InputError:
            continue


def save_fits(folder, frames, **cards):
    for n, frame in enumerate(frames):
        # The headers differ in length.
        remarks = {f"NOTE{k}": k for k in range(40 * (n % 2))}
        write_fits(folder / f"view [a]_{n}.fits", frame, **cards, **remarks)
    return folder


@pytest.mark.parametrize("columns", [101, 64])
@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "u4", "i4", "u8", "f4", "f8"])
def test_a_fits_series_is_made_native_by_the_scatter(tmp_path, device, dtype, columns):
    frames = noise(dtype, (3, 12, columns))
    check(save_fits(tmp_path, frames), frames, device)


def test_fits_with_bzero_equals_both_libraries(tmp_path):
    astropy = pytest.importorskip("astropy.io.fits")
    astropy.writeto(path := tmp_path / "cube.fits", noise())
    assert astropy.getheader(path)["BZERO"] == 32768
    check(path, astropy.getdata(path))
    check(path, fitsio.read(path))


@pytest.mark.parametrize("kind", ["extension", "rice", "gzip", "scaled", "signed bytes"])
def test_other_kinds_of_fits(tmp_path, kind):
    frames, path = noise("i1" if kind == "signed bytes" else "i2"), tmp_path / "a.fits"
    if kind == "scaled":
        write_fits(path, frames, BSCALE=0.5, BZERO=10)
        frames = (0.5 * frames + 10).astype("f4")
    elif kind == "gzip":
        packed = gzip.compress(write_fits(path, frames).read_bytes())
        (path := tmp_path / "a.fits.gz").write_bytes(packed)
    else:
        with fitsio.FITS(path, "rw") as file:
            file.write(None)
            file.write(frames, compress="rice" if kind == "rice" else None)
    check(path, frames, library=None if kind == "extension" else "fitsio")


def test_only_new_kinds_of_fits_header_are_parsed(tmp_path, monkeypatch):
    parsed, parse = [], fits._first_image
    monkeypatch.setattr(fits, "_first_image", lambda path: parsed.append(path) or parse(path))
    frames = noise(shape=(20, 4, 6))
    open_layout(save_fits(tmp_path, frames))
    assert len(parsed) == 2
    for odd in (frames[0].view("i2"), frames[0].T):
        write_fits(tmp_path / "view [a]_18.fits", odd)
        with refusal(r"_18.fits is .* must be alike"):
            open_layout(tmp_path)


@pytest.mark.parametrize("size", [0, 100, 2880, 5000])
def test_a_truncated_fits_is_refused(tmp_path, size):
    path = save_fits(tmp_path, noise()) / "view [a]_2.fits"
    path.write_bytes(path.read_bytes()[:size])
    with refusal("_2.fits is cut short"):
        gdsbatch.open(tmp_path)


@pytest.mark.parametrize(("dtype", "suffix"), [("<u2", ""), (">f4", ""), (">u2", ".gz")])
def test_an_edf_series_equals_fabios(tmp_path, device, dtype, suffix):
    frames, pack = noise(dtype), gzip.compress if suffix else bytes
    for n, frame in enumerate(frames):
        block = edf_block(frame, padding=100 * n, title="x" * (0 if suffix else 600 * n))
        (tmp_path / f"a_{n:04}.edf{suffix}").write_bytes(pack(block))
    np.testing.assert_array_equal([fabio.open(f).data for f in sorted(tmp_path.iterdir())], frames)
    check(tmp_path, frames, device)


def test_an_edf_of_several_frames_and_its_truncation(tmp_path):
    whole, path = b"".join(map(edf_block, noise())), tmp_path / "a.edf"
    path.write_bytes(whole)
    check(path, noise())
    for size in (len(whole) - 1, len(whole) // 3 + 50):
        path.write_bytes(whole[:size])
        with refusal("cut short"):
            gdsbatch.open(path)
    (path := tmp_path / "a.edf.gz").write_bytes(gzip.compress(whole[: len(whole) // 3])[:-900])
    with refusal("cut short|ended before"):
        gdsbatch.open(path)


@pytest.mark.parametrize(("name", "module"), [("a.fits", "fitsio"), ("a.edf", "fabio.edfimage")])
def test_a_missing_library_is_named_with_its_extra(tmp_path, monkeypatch, name, module):
    (path := tmp_path / name).touch()
    monkeypatch.setitem(sys.modules, module, None)
    with refusal(rf'pip install "\.\[{path.suffix[1:]}\]"'):
        gdsbatch.open(path)


@pytest.mark.parametrize("storage", [{}, {"chunks": (1, 10, 50), "compression": "gzip"}])
def test_a_group_of_frames_is_a_series(tmp_path, storage):
    frames, path = noise(shape=(11, 37, 101)), tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        for n, frame in enumerate(frames):
            name = f"a/a_{n}.tif" if n < 8 else f"a/abak_{n}.tif"
            file.create_dataset(name, data=frame[None], **storage)
    with pytest.warns(UserWarning, match="left out: abak_"):
        check(path, frames[:8])
    check(path, frames[8:], dataset="a/*bak*")


@pytest.mark.parametrize("odd", [{"dataset": "\udce9"}, {"raw_offset": np.arange(3)}])
def test_an_odd_option_is_refused_by_name(tmp_path, odd):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["a/a_0.tif"] = noise()
    with refusal("(--dataset|--raw-offset) must be"):
        gdsbatch.open(path, **odd)
