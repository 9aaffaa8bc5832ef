"""Cone-beam images against analytic spheres, a plain float64 FDK, a measured scan and ASTRA."""

import numpy as np
import pytest
import scipy.io
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

import recon
from gdsbatch import to_numpy
from gdsbatch.runtime.device import choose_device
from recon.algorithms.cone import Launch, back_project
from recon.geometry.geometry import Geometry
from recon.geometry.grid import Grid
from recon.geometry.orbit import Orbit
from recon.geometry.paths import ScanPath
from tests import truth
from tests.commands import limit_named_by, refusal
from tests.truth import Cone, relative_error

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def scene(kind="full", magnification=2, half_angle=10, sense=1, columns=128, rows=128, views=240):
    """A scan whose pixel is 1 mm at the axis, and three spheres that it sees whole."""
    to_axis = columns / 2 / np.tan(np.radians(half_angle))
    arc = {"short": 184 + 2 * half_angle, "over": 400}.get(kind, 360)
    degrees = 23 + sense * np.arange(round(views * arc / 360)) * 360 / views
    center = columns / 2 + (0.8 if kind != "offset" else sense * 0.3 * columns)
    cone = Cone(
        degrees,
        rows,
        columns,
        magnification,
        to_axis,
        to_axis * magnification,
        center,
        rows / 2 - 2.2,
    )
    far = 1.5 if kind == "offset" else 1
    spheres = [
        (0.2 * far, -0.1, 0.01, 0.15, 0.02),
        (-0.16, 0.14 * far, -0.22, 0.12, 0.03),
        (0.02, -0.17, 0.26, 0.11, 0.01),
    ]
    scale = np.array([columns, columns, rows, min(rows, columns), 1])
    return cone, np.array(spheres) * scale


def check_spheres(cone, spheres, frames, volume, voxel, kind):
    x, y, z = cone.coordinates(volume.shape, voxel)
    for *middle, radius, value in spheres:
        distance = np.sqrt((x - middle[0]) ** 2 + (y - middle[1]) ** 2 + (z - middle[2]) ** 2)
        weight = np.clip(volume / value - 0.1, 0, 0.8) * (distance < radius + 2 + 1.5 * voxel)
        found = [(each * weight).sum() / weight.sum() for each in (x, y, z)]
        assert found == pytest.approx(middle, abs=0.25 * voxel)
        core = np.flatnonzero(distance < min(radius - 3 - voxel, 0.6 * radius))
        core = core[:: max(len(core) // 300, 1)]
        if abs(middle[2]) + 0.6 * radius < np.tan(np.radians(5)) * cone.to_axis:
            assert volume.flat[core].mean() == pytest.approx(value, rel=0.01)
        elif kind:
            plain = cone.plain_fdk(frames, x.flat[core], y.flat[core], z.flat[core], kind)
            assert volume.flat[core].mean() == pytest.approx(plain.mean(), rel=0.002)


@pytest.mark.parametrize(("kind", "magnification", "half_angle", "sense", "voxel"), [
    ("full", 1.2, 3, 1, 1), ("full", 20, 20, -1, 1), ("full", 4, 20, 1, 4), ("over", 2, 10, 1, 1.4),
    ("short", 2, 20, 1, 1), ("short", 20, 12, -1, 2), ("offset", 1.2, 15, 1, 1),
    ("offset", 6, 20, -1, 4),
])  # fmt: skip
def test_spheres_have_their_places_and_values(
    device, kind, magnification, half_angle, sense, voxel
):
    cone, spheres = scene(kind, magnification, half_angle, sense)
    frames = cone.project(spheres)
    size = {"size": round((192 if kind == "offset" else 128) / voxel), "voxel_size": voxel}
    volume = recon.fbp(
        frames, cone.degrees, device=device, **cone.keywords(), **(size if voxel != 1 else {})
    )
    assert volume.shape == (
        int(128 / voxel),
        *[256 if (kind, voxel) == ("offset", 1) else size["size"]] * 2,
    )
    check_spheres(cone, spheres, frames, volume, voxel, None if kind == "over" else kind)


@pytest.mark.parametrize("kind", ["full", "short", "offset"])
def test_quarter_voxels(device, kind):
    cone, _ = scene(kind, 3, 4, columns=64, rows=32, views=160)
    spheres = [(4.3, -2.2, 1.4, 10, 0.02)]
    frames = cone.project(spheres)
    volume = recon.fbp(
        frames, cone.degrees, voxel_size=0.25, size=144, device=device, **cone.keywords()
    )
    check_spheres(cone, spheres, frames, volume, 0.25, kind)


@pytest.mark.parametrize("roll", [-4, 1.5])
def test_a_rolled_detector(device, roll):
    cone, spheres = scene(half_angle=3, columns=96, rows=80, views=150)
    cone.roll = roll
    frames = cone.project(spheres)
    keywords = cone.keywords() | {"device": device}
    check_spheres(cone, spheres, frames, recon.fbp(frames, cone.degrees, **keywords), 1, None)
    scan = recon.Scan(frames, cone.degrees, values="attenuation")
    assert recon.find_center(scan, **keywords | {"center": None}) == pytest.approx(
        cone.center, abs=0.1
    )


def test_a_point_lands_where_the_conventions_say(device):
    x, y, z, to_axis, to_detector, pixel, roll = 3.1, -5.2, 2.6, 40, 120, 1.5, np.radians(7)
    theta = np.radians(np.arange(0, 360, 3))[:, None, None]
    scale = to_detector / (to_axis - x * np.sin(theta) + y * np.cos(theta))
    u, v = scale * (x * np.cos(theta) + y * np.sin(theta)), scale * z
    column = 25.2 + (u * np.cos(roll) - v * np.sin(roll)) / pixel
    row = 17.6 + (u * np.sin(roll) + v * np.cos(roll)) / pixel
    frames = np.exp(-((np.arange(48) - column) ** 2 + (np.arange(40)[:, None] - row) ** 2) / 4)
    cone = Cone(np.arange(0, 360, 3), 40, 48, pixel, to_axis, to_detector, 25.2, 17.6, 7)
    volume = recon.fbp(frames, cone.degrees, device=device, **cone.keywords())
    weight = np.maximum(volume - 0.15 * volume.max(), 0)
    found = [(each * weight).sum() / weight.sum() for each in cone.coordinates(volume.shape, 0.5)]
    assert found == pytest.approx([x, y, z], abs=0.03)


def test_coarse_voxels_do_not_alias(device):
    cone, _ = scene(half_angle=1, columns=64, rows=32, views=90)
    rod = cone.project([(0, 0, z, 20, 0.01) for z in (-0.5, 0.5)])
    # A period of 4.5 rows would come back as one of 36 from voxels of 4.
    stripes = np.cos(2 * np.pi * np.arange(32) / 4.5)[:, None]
    options = cone.keywords() | {"voxel_size": 4, "size": 16, "device": device}
    plain, striped = (
        recon.fbp(each, cone.degrees, **options)[2:-2, 8, 8] for each in (rod, rod * stripes)
    )
    assert np.abs(striped / plain).max() < 0.15


@pytest.mark.parametrize(("kind", "sense", "half_angle"), [
    ("full", 1, 15), ("short", 1, 15), ("short", -1, 4), ("offset", 1, 12), ("offset", -1, 20),
])  # fmt: skip
@pytest.mark.parametrize("lift", [0, 0.25])
def test_the_centre_is_found(kind, sense, half_angle, lift):
    cone, spheres = scene(kind, 2, half_angle, sense, rows=64, views=360)
    spheres = np.array([*spheres, (-6, -9, 2, 22 if kind == "offset" else 6, 0.01)])
    if lift:
        # Nothing is left in the plane of the source.
        spheres[:, 2:4] = 64 * lift, 9
    frames = cone.project(spheres) + np.random.default_rng(0).normal(0, 0.005, (1, 64, 128))
    frames += np.random.default_rng(1).normal(0, 0.01, frames.shape)
    scan = recon.Scan(
        frames, cone.degrees, values="attenuation", **cone.keywords() | {"center": None}
    )
    assert recon.find_center(scan, device="cpu") == pytest.approx(cone.center, abs=0.25)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    cone, spheres = scene("short", half_angle=18, columns=53, rows=75, views=250)
    noise = np.random.default_rng(0).normal(0, 0.003, (len(cone.degrees), 75, 53))
    counts = (100 + 20000 * np.exp(noise - cone.project(spheres))).astype("u2")
    path = truth.write_scan(
        tmp_path_factory.mktemp("cone") / "a.h5", data=counts, theta=cone.degrees
    )
    return recon.open_scan(path, flat_value=20100, dark_value=100, **cone.keywords())


@pytest.mark.parametrize("limit", [None, "5MiB", "1.5MiB", "640KiB"])
def test_any_part_at_any_limit_equals_that_of_the_whole(small, device, limit, tmp_path):
    whole = recon.reconstruct(small, device=device).volume
    options = {"device": device, "memory_limit": limit}
    result = recon.reconstruct(small, tmp_path / "a.h5", **options)
    # A change in float32's last bit can tip the rounding to a half.
    tolerance = 1e-4 if result.algorithm == "fdk-half" else 1e-5
    assert relative_error(truth.read_volume(tmp_path / "a.h5"), whole) < tolerance
    if limit != "1.5MiB":
        assert (
            (result.reads_per_row > 1)
            == (limit == "640KiB")
            == any("would read it once" in n for n in result.notes)
        )
    for slices, region in [
        (np.s_[0:1], np.s_[:, :]),
        (np.s_[29:70], np.s_[3:22, 17:50]),
        (np.s_[74:], np.s_[30:31, :]),
    ]:
        part = recon.reconstruct(small, slices=slices, region=region, **options).volume
        assert np.abs(part - whole[slices, *region]).max() < 3 * tolerance * whole.max()


def test_each_row_is_corrected_once_and_steps_see_all_views(small, device):
    seen = []
    step = recon.Step(lambda block, rows: seen.append((len(block), rows)) or block)
    whole = recon.reconstruct(small, steps=[step], memory_limit="6MiB", device=device)
    assert [row for _, rows in seen for row in rows] == list(range(75))
    assert len(seen) > 2
    again = recon.reconstruct(
        small, steps=[step], slices="72:", memory_limit="600KiB", device=device
    )
    assert again.reads_per_row > 1
    assert {views for views, _ in seen} == {small.views}
    assert relative_error(again.volume, whole.volume[72:]) < 1e-4


def test_the_limit_named_for_reading_once_does_so(small):
    options = {"device": "cpu", "dry_run": True}
    (note,) = (
        n for n in recon.reconstruct(small, memory_limit="640KiB", **options).notes if "once" in n
    )
    needed = limit_named_by(note)
    assert recon.reconstruct(small, memory_limit=needed, **options).reads_per_row == 1


@pytest.mark.gpu_quick
def test_binning_and_cropping_keep_the_geometry(device):
    cone, spheres = scene(half_angle=3, columns=131, rows=101, views=150)
    frames = cone.project(spheres)
    volume = recon.fbp(
        frames, cone.degrees, bin=2, columns="5:130", device=device, **cone.keywords()
    )
    assert volume.shape == (50, 62, 62)
    check_spheres(cone, spheres, frames, volume, 2, None)
    level = recon.fbp(
        frames, cone.degrees, bin=2, columns="5:130", rows="41:46", device=device, **cone.keywords()
    )
    assert relative_error(level, volume[20:23]) < 1e-4


@pytest.mark.gpu_quick
def test_any_path_can_be_back_projected(device):
    """Sources anywhere, and detectors turned at random, against rays traced one by one."""
    on, random, views, side = choose_device(device), np.random.default_rng(0), 12, 40
    toward, across, down = Rotation.random(views, rng=0).as_matrix().transpose(1, 0, 2)
    down = down + 0.1 * across
    source, corner = -60 * toward, random.normal(0, 1, (views, 3)) - 19.5 * (across + down)
    path = ScanPath(source, corner, across, down, is_parallel=False)
    geometry = Geometry(
        path,
        Grid(12, 1.5, -18, (range(2, 11), range(1, 12))),
        side,
        side,
        Orbit(np.zeros(views), 0, 0, 60),
    )
    slices, band = range(6, 18), random.random((side, views, side), "f4")

    k, j, i = np.meshgrid(slices, *geometry.grid.region, indexing="ij")
    points = np.stack([(i - 5.5) * 1.5, (5.5 - j) * 1.5, (k + 0.5) * 1.5 - 18], axis=-1)
    expected, rows_met = np.zeros(k.shape), []
    for view in range(views):
        # source + t (point - source) = corner + column across + row down
        ray = points - source[view]
        basis = np.stack(np.broadcast_arrays(ray, -across[view], -down[view]), axis=-1)
        t, column, row = np.moveaxis(np.linalg.solve(basis, corner[view] - source[view]), -1, 0)
        expected += t**2 * map_coordinates(band[:, view].astype(float), [row, column], order=1)
        rows_met += [row.min(), row.max()]

    rows = geometry.needs(slices).rows
    assert (rows[0], rows[-1]) == (np.floor(min(rows_met)), np.ceil(max(rows_met)))
    out = on.xp.zeros(k.shape, "f4")
    matrices = on.put(geometry.matrices.astype("f4" if on.is_gpu else "f8"))
    back_project(Launch(on.put(band), rows, 0, range(views), matrices, (1, 2, 6), out))
    assert relative_error(to_numpy(out), expected) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("half_angle", "voxel", "size"),
    [(7, 1, 100), (20, 1.5, 110), (33, 1, 100), (20, 0.25, 100), (7, 2, 100), (20, 4, 25)],
)
@pytest.mark.parametrize("scale", [1e-12, 1e9])
def test_half_precision_is_within_a_thousandth_even_on_noise(half_angle, voxel, size, scale):
    cone, _ = scene(half_angle=half_angle, columns=100, rows=90, views=150)
    noise = scale * np.random.default_rng(0).normal(0, 1, (150, 90, 100))
    noise[:, :, [0, -1]] = 0
    options = cone.keywords() | {"voxel_size": voxel, "size": size}
    fast, plain, cpu = (
        recon.fbp(noise, cone.degrees, algorithm=algorithm, device=device, **options)
        for algorithm, device in (("auto", "cuda"), ("direct", "cuda"), ("auto", "cpu"))
    )
    assert 1e-5 < relative_error(fast, plain) < 1e-3
    assert relative_error(plain, cpu) < 1e-4


@pytest.mark.gpu
def test_agreement_with_astra():
    astra = pytest.importorskip("astra")
    from benchmarks.peers import astra_fdk

    cone, spheres = scene(half_angle=10)
    cone.center = cone.center_row = 63.5
    frames = cone.project(spheres * [1, 1, 1, 1.5, 1], smooth=True)
    theirs = astra_fdk(astra, frames, cone.degrees, cone.to_axis, 2)()
    assert (
        relative_error(recon.fbp(frames, cone.degrees, device="cuda", **cone.keywords()), theirs)
        < 0.01
    )


def test_the_measured_fan_beam_scan(data, device):
    rows = scipy.io.loadmat(data / "htc2022/htc2022_ta_full.mat", simplify_cells=True)[
        "CtDataFull"
    ]["sinogram"]
    theirs = scipy.io.loadmat(data / "htc2022/htc2022_ta_full_recon_fbp.mat")["reconFullFbp"]
    geometry = {
        "source_to_axis": 410.66,
        "source_to_detector": 553.74,
        "pixel_size": 0.2,
        "device": device,
    }
    scan = recon.Scan(rows[:, None], "0:360", endpoint=True, values="attenuation")
    ours = recon.reconstruct(scan, center=279.5, size=512, voxel_size=0.148322, **geometry).volume[
        0
    ]
    inside = np.hypot(*truth.grid(512)) <= 256
    assert np.corrcoef(ours[inside], theirs[inside])[0, 1] >= 0.999
    assert np.median(ours[theirs > 0.6 * np.quantile(theirs, 0.99)]) == pytest.approx(
        0.0330, rel=0.01
    )
    assert recon.find_center(scan, **geometry) == pytest.approx(279.5, abs=0.75)


@pytest.mark.parametrize(("options", "message"), [
    ({"source_to_detector": 50}, "before the axis.*50 mm.*100 mm"),
    ({"size": 400}, "inside the volume.* 100 mm.* 400 voxels of 0.5 mm"),
    ({"pixel_size": None}, "needs --pixel-size.* 100 mm.* 200 mm"),
    ({"source_to_axis": None}, "needs --source-to-axis"),
    ({"voxel_size": "1nm"}, "--voxel-size"),
    ({"algorithm": "fourier"}, "parallel beam"),
    ({"offset_scan": "on", "views": "0:25"}, "all the way round"),
    ({"beam": "parallel", "voxel_size": 1}, "--bin"),
])  # fmt: skip
def test_impossible_geometry_is_refused_with_its_numbers(options, message):
    geometry = {"source_to_axis": 100, "source_to_detector": 200, "pixel_size": 1, "center": 7.5}
    with refusal(message):
        recon.fbp(np.zeros((36, 4, 16)), "0:360", **geometry | options)


def test_too_short_an_arc_is_said():
    cone, spheres = scene(half_angle=15, columns=32, rows=16, views=180)
    with pytest.warns(UserWarning, match=r"2\d\.\d degrees of arc are missing from the 2\d\d"):
        volume = recon.fbp(cone.project(spheres), cone.degrees, views="0:92", **cone.keywords())
    assert np.isfinite(volume).all()
