"""Scans as they really come: every stored form gives one volume, or a message naming the cause."""

import h5py
import numpy as np
import pytest

import recon
from gdsbatch import InputError
from tests import truth
from tests.commands import refusal
from tests.truth import counts_scan, relative_error, write_scan

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def volume_of(tmp_path, device):
    def reconstruct(datasets, **options):
        path = write_scan(tmp_path / "scan.h5", **datasets)
        return recon.reconstruct(path, **{"center": 33.25, "device": device, **options}).volume

    return reconstruct


def densities(volume, radius=0.45 * 65):
    return [truth.uniform_mean(image, radius) for image in volume]


@pytest.mark.parametrize("dtype", ["u1", "i1", ">u2", "<i2", "<u4", ">i4", "f2", ">f4", ">f8"])
def test_every_stored_type_gives_the_same_values(volume_of, dtype):
    scan = counts_scan(dtype=dtype)
    expected = volume_of({name: values.astype("f8") for name, values in scan.items()})
    assert relative_error(volume_of(scan), expected) < 1e-5
    assert densities(expected) == pytest.approx(
        np.linspace(0.5, 1, 6), rel=0.03 if dtype[1] == "1" else 0.005
    )


@pytest.mark.parametrize(
    "storage",
    [{"chunks": (7, 4, 13)}, {"chunks": (1, 6, 65), "compression": "gzip"}, {"compression": "lzf"}],
)
def test_every_layout_gives_the_same_values(volume_of, storage):
    scan = counts_scan()
    stored = scan | {"storage": storage, "file": {"userblock_size": 1024}}
    assert relative_error(volume_of(stored), volume_of(scan)) < 1e-5


@pytest.mark.parametrize(("rows", "columns"), [(1, 67), (17, 64), (35, 131)])
def test_awkward_sizes(volume_of, rows, columns):
    volume = volume_of(
        counts_scan(rows=rows, columns=columns, center=columns / 2), center=columns / 2
    )
    assert densities(volume, 0.45 * columns) == pytest.approx(np.linspace(0.5, 1, rows), rel=0.005)


def test_selections(volume_of):
    scan = counts_scan(views=180, rows=9, columns=131, center=66.25)
    whole = volume_of(scan, center=66.25)
    assert (
        relative_error(
            volume_of(scan, center=66.25, slices="3:-1", region="5:40,90:"), whole[3:-1, 5:40, 90:]
        )
        < 1e-5
    )
    assert (
        relative_error(
            volume_of(scan, center=66.25, rows="4:5", size=101), whole[4:5, 15:-15, 15:-15]
        )
        < 1e-3
    )
    kept = [*range(0, 90, 2), *range(91, 180, 2)]
    fewer = scan | {"data": scan["data"][kept], "theta": scan["theta"][kept]}
    assert (
        relative_error(
            volume_of(scan, center=66.25, views="0:90:2,91::2"), volume_of(fewer, center=66.25)
        )
        < 1e-5
    )
    binned = volume_of(scan, center=66.25, bin=2, columns="3:130")
    assert binned.shape == (4, 63, 63)
    density = np.linspace(0.5, 1, 9)[:8].reshape(4, 2).mean(axis=1)
    assert (
        relative_error(binned, truth.image(63, 0.45 * 131 / 2) * density[:, None, None] / 2) < 0.07
    )
    assert densities(2 * binned, 0.45 * 131 / 2) == pytest.approx(density, rel=0.005)


def _spoil(name, key, value):
    def change(scan):
        scan[name][key] = value

    return change


@pytest.mark.parametrize(("spoil", "message"), [
    (_spoil("data_white", np.s_[:, 2, 25], 1000), "1 detector pixels have a flat no brighter"),
    (_spoil("data_white", np.s_[:, 2, 25], 1003), "1 detector pixels have a flat no brighter"),
    (_spoil("data_dark", np.s_[:, 2, 0:2], np.nan), "2 detector pixels"),
    (_spoil("data", np.s_[5, 2, 25:27], 3), "2 pixels of the views"),
    (_spoil("data", np.s_[5:8, 2, 25], [np.nan, np.inf, -np.inf]), "3 pixels of the views"),
    (_spoil("data_dark", 1, 19000), "1 of 3 dark frames .* not dark"),
    (_spoil("data_white", 0, 1000), "1 of 3 flat frames .* blank"),
])  # fmt: skip
def test_bad_pixels_and_frames_leave_no_streak(volume_of, spoil, message):
    scan = counts_scan()
    clean = volume_of(scan)
    spoil(scan)
    with pytest.warns(UserWarning) as said:
        volume = volume_of(scan)
    assert np.abs(volume - clean).max() < 0.06 * clean.max()
    with refusal(f"{message}.*--strict") as refused:
        volume_of(scan, strict=True)
    assert str(said[0].message) in str(refused.value)


def test_a_saturated_flat_pixel_makes_no_ring(volume_of):
    scan = counts_scan(dtype="u2")
    clean = volume_of(scan)
    scan["data_white"][1, 2, 25] = 65535
    with pytest.warns(UserWarning, match="1 detector pixels are saturated"):
        assert np.abs(volume_of(scan) - clean).max() < 0.06 * clean.max()


def test_darks_as_bright_as_the_flats_are_not_used(volume_of):
    scan = counts_scan()
    with pytest.warns(UserWarning, match="3 of 3 dark frames"):
        volume = volume_of(scan | {"data_dark": scan["data_white"]})
    assert relative_error(volume, volume_of(scan | {"data_dark": None})) < 1e-5


def test_blank_and_unwritten_views_are_never_taken_as_data(volume_of, tmp_path):
    scan = counts_scan()
    scan["data"][87:] = 0
    with pytest.warns(UserWarning, match=r"3 views \(87:90\) are blank.*`views=`"):
        volume_of(scan)
    with h5py.File(write_scan(tmp_path / "aborted.h5", **scan | {"data": None}), "r+") as file:
        file.create_dataset("exchange/data", (90, 6, 65), "f4", chunks=(1, 3, 65))[:88] = scan[
            "data"
        ][:88]
    with refusal(r"views 88:90 were never written.*--views 0:88"):
        recon.reconstruct(tmp_path / "aborted.h5")
    with pytest.raises(InputError, match="no usable values"):
        volume_of(scan | {"data": 0 * scan["data"]})


def test_flats_and_darks_from_anywhere(volume_of, tmp_path):
    scan = counts_scan()
    expected, flat, dark = volume_of(scan), scan["data_white"][0], scan["data_dark"][0]
    bare = scan | {"data_white": None, "data_dark": None}
    before = write_scan(tmp_path / "before.h5", data=(0.9 * flat[None]).astype("f8"))
    after = write_scan(
        tmp_path / "after.h5", data=flat[None], data_white=1.1 * flat[None], other=dark
    )
    np.save(tmp_path / "dark.npy", dark.astype(">u2"))
    for datasets, options in [
        (scan | {"data_white": flat.astype("f8"), "data_dark": dark.astype("u2")}, {}),
        (bare, {"flats": [before, after], "darks": f"{after}::/exchange/other"}),
        (bare, {"flats": flat, "darks": tmp_path / "dark.npy"}),
        (scan | {"data_dark": 0 * dark}, {"dark_value": 1000}),
        (bare | {"data": scan["data"] - dark}, {"flats": flat - dark}),
        (bare | {"data": 7 * (scan["data"] - dark) / (flat - dark)}, {"flat_value": 7}),
        (bare | {"data": (scan["data"] - dark) / (flat - dark)}, {"values": "transmission"}),
        (
            scan | {"data": -np.log((scan["data"] - dark) / (flat - dark))},
            {"values": "attenuation"},
        ),
    ]:
        assert relative_error(volume_of(datasets, **options), expected) < 1e-5
    drifting = (scan["data"] - dark) / (flat - dark) * np.linspace(500, 900, 90)[:, None, None]
    volume = volume_of(bare | {"data": drifting}, air_columns="0:3", columns="4:", size=65)
    assert relative_error(volume, expected) < 1e-3


def test_a_sample_wider_than_the_view_is_said(volume_of):
    with pytest.warns(UserWarning, match="edges are not air"):
        volume_of(counts_scan(), columns="20:50")


@pytest.mark.parametrize(("datasets", "options", "message"), [
    ({"data_white": None}, {}, "--flats.*--flat-value.*--values"),
    ({"data_white": np.ones((2, 6, 64))}, {}, "6 x 64.* 6 x 65"),
    ({"data_white": np.zeros((2, 6, 65))}, {}, "flat frames .* blank"),
    ({"data": np.ones((90, 65))}, {}, r"\(views, rows, columns\)"),
    ({"data": np.ones((90, 6, 65), complex)}, {}, "real numbers"),
    ({"theta": None}, {}, "--angles"),
    ({"theta": np.arange(95) * 2}, {}, "95 angles for 90 views"),
    ({"theta": np.zeros(90)}, {}, "one angle"),
    ({"theta": np.full(90, np.nan)}, {}, "angle 0 is nan"),
    ({"theta": np.arange(90) * np.pi / 90}, {}, "labelled degrees.*--angle-unit"),
    ({}, {"flats": "absent.h5"}, "absent.h5"),
    ({}, {"flats": np.ones((6, 65)), "flat_value": 1}, "not both"),
    ({}, {"flat_value": 5, "values": "attenuation"}, "corrects counts"),
    ({}, {"center": 70}, "outside columns 0:65"),
    ({}, {"center": "left"}, "--center must be"),
    ({}, {"slices": "4:9"}, "outside the 6 slices"),
    ({}, {"slices": "3:3"}, "none of the 6 slices"),
    ({}, {"slices": 3}, "--slices must be a range"),
    ({}, {"slices": "0:1", "rows": "0:1"}, "not both"),
    ({}, {"region": "0:9"}, "two ranges"),
    ({}, {"bin": 7}, "too few"),
    ({}, {"size": 10**6}, "--size must be"),
    ({}, {"pixel_size": "3 furlongs"}, "--pixel-size must be"),
    ({}, {"circle_mask": "no"}, "True or False"),
    ({}, {"centre": 3}, "did you mean center"),
    ({}, {"require_gds": True, "engine": "posix"}, "GDS is off"),
])  # fmt: skip
def test_mistakes_name_their_cause(tmp_path, datasets, options, message):
    with refusal(message):
        recon.reconstruct(
            write_scan(tmp_path / "a.h5", **counts_scan() | datasets),
            **{"center": 33, "device": "cpu"} | options,
        )


def test_an_absurd_scan_is_refused_without_allocating_it(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("exchange/data", (10**11, 10**3, 10**3), "u2", chunks=(1, 9, 9))
    with pytest.raises(InputError, match="limit"):
        recon.reconstruct(tmp_path / "a.h5", angles="0:180")


def test_later_options_override_the_scans(tmp_path):
    scan = counts_scan()
    arrays = recon.Scan(
        scan["data"],
        np.radians(scan["theta"]),
        angle_unit="rad",
        flat_value=1,
        darks=scan["data_dark"],
        center=9,
    )
    volume = recon.reconstruct(
        arrays, angles="0:180", flats=scan["data_white"], center=33.25
    ).volume
    assert densities(volume) == pytest.approx(np.linspace(0.5, 1, 6), rel=0.005)


@pytest.mark.parametrize(
    ("value", "unit", "expected"),
    [
        (0.65, "microns", 0.00065),
        (2e-6, b"m", 0.002),
        (0.65, None, None),
        (0, "um", None),
        (np.nan, "mm", None),
    ],
)
def test_the_pixel_size_needs_a_unit_and_a_value(tmp_path, value, unit, expected):
    with h5py.File(write_scan(tmp_path / "a.h5", **counts_scan()), "r+") as file:
        dataset = file.create_dataset(
            "measurement/instrument/detector/actual_pixel_size_x", data=[value]
        )
        if unit:
            dataset.attrs["units"] = np.bytes_(unit) if isinstance(unit, bytes) else unit
    result = recon.reconstruct(tmp_path / "a.h5", center=33.25, slices="5:")
    assert (result.voxel_size, result.units) == (
        pytest.approx(expected),
        "1/mm" if expected else "1/pixel",
    )
    assert densities(result.volume * (expected or 1)) == pytest.approx([1], rel=0.005)
