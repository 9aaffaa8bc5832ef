"""Tilts, helices, shifts and vectors, against analytic balls and a plain float64 sum."""

import re
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import recon
from tests.commands import refusal
from tests.path_truth import Path, coordinates, measure
from tests.truth import relative_error

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TURN = 17 + np.arange(0, 360, 4.0)
BALLS = (8.6, -4.2, 1.3, 6.5, 0.02), (-9.1, 6.7, -2.4, 5, 0.03)
beams = pytest.mark.parametrize("source", [None, 140])


def reconstruct(path, frames, device="cpu", **options):
    scan = recon.Scan(frames, options.pop("angles", path.degrees), values="attenuation")
    return recon.reconstruct(scan, device=device, quiet=True, **path.keywords() | options)


def from_vectors(path, frames, vectors, device="cpu", **options):
    options |= {"vectors": vectors, "beam": "cone" if path.source else "parallel"}
    scan = recon.Scan(frames, values="attenuation")
    return recon.reconstruct(scan, device=device, quiet=True, **options)


def check_balls(result, balls, value=1.0):
    for ball in balls:
        misplaced, core = measure(result, ball)
        assert misplaced < 0.1
        assert core.mean() == pytest.approx(value, rel=0.01)


def helix(pitch, source, turns=None, **more):
    """With a source, the cone's half-angle is 5 degrees. The balls are in the scan's middle."""
    degrees = 17 + np.arange(0, 360 * (turns or 1 + 30 / abs(pitch)), 4.0)
    path = Path(degrees, 24, 44, 21.2, source, **more).rising(pitch)
    return path, np.add(BALLS, (0, 0, -path.heights.mean(), 0, 0))


def jitter(views, rms=1.5):
    shifts = np.random.default_rng(0).normal(0, rms, (views, 2))
    return shifts + np.linspace(-2, 2, views)[:, None]


@pytest.mark.parametrize(
    ("source", "tilt"), [(None, 5), (None, -30), (None, 60), (140, -5), (140, 30), (140, -60)]
)
def test_laminography_equals_the_plain_sum(device, source, tilt):
    path = Path(TURN, 44, 44, 21.2, source, tilt)
    frames = path.project(BALLS)
    result = reconstruct(path, frames, device, slices="10:34", pad=0)
    x, y, z = coordinates(result)
    some = np.flatnonzero(np.hypot(x, y) < 17)[::7]
    expected = path.plain_sum(frames, x.flat[some], y.flat[some], z.flat[some])
    assert relative_error(result.volume.flat[some], expected) < 1e-3
    assert result.shape == (24, 44, 44)


@pytest.mark.parametrize(("source", "tilt"), [(None, 45), (140, -20)])
def test_a_tilted_ball_has_its_place_and_the_cosine_of_its_value(source, tilt):
    path = Path(TURN, 36, 44, 21.2, source, tilt)
    result = reconstruct(path, path.project(BALLS[:1]))
    misplaced, core = measure(result, BALLS[0])
    assert misplaced < 0.2
    assert core.mean() == pytest.approx(np.cos(np.radians(tilt)), rel=0.02)


def test_a_tilt_needs_a_full_turn():
    path = Path(TURN[:45], 24, 44, 21.2, None, 1.5)
    check_balls(reconstruct(path, path.project(BALLS)), BALLS)
    with pytest.warns(UserWarning, match="tilted.*full turn.*covers 180"):
        reconstruct(path, path.project(BALLS), axis_tilt=3, slices="0:1")


@pytest.mark.parametrize(("source", "pitch"), [(None, -24), (140, 12), (140, -24), (140, 39)])
def test_a_helix_has_true_places_and_values(device, source, pitch):
    path, balls = helix(pitch, source)
    wrapped = (path.degrees + 180) % 360 - 180
    check_balls(reconstruct(path, path.project(balls), device, pitch=pitch, angles=wrapped), balls)


@beams
def test_every_slice_of_a_helix_is_right(source):
    """A long rod off the axis has the same value up to the volume's first and last slice."""
    path, _ = helix(-36, source, turns=1.5)
    rod = [(9, -5, z, 7, 0.01) for z in np.arange(-30, 90, 2.0)]
    volume = reconstruct(path, path.project(rod), pitch=-36).volume
    core = volume[:, 25:29, 29:33].mean(axis=(1, 2))
    assert core == pytest.approx(np.median(core), rel=0.015)
    # Each of these voxels is within 6.8 of the balls above and below it, which are 2 apart.
    assert np.median(core) == pytest.approx(0.01 * 2 * 6.8 / 2, rel=0.02)
    # A slice needs half a turn and the fan, of the 54 rows of travel and 24 of the detector.
    assert 54 + 24 - 2 * 18 - (10 if source else 2) <= len(volume) <= 54 + 24 - 2 * 18


def test_a_smaller_pitch_gives_less_noise():
    noise = {}
    for pitch in (7, 28):
        path, _ = helix(pitch, 140, turns=1 + 28 / pitch)
        frames = np.random.default_rng(0).normal(0, 1, (len(path.degrees), 24, 44))
        volume = reconstruct(path, frames, pitch=pitch, region="12:32,12:32", pad=0).volume
        noise[pitch] = volume[len(volume) // 2 - 3 :][:7].std()
    # Four times the dose.
    assert noise[7] / noise[28] < 0.53


@beams
def test_the_largest_pitch_is_named_and_works(source):
    path, _ = helix(60, source, turns=2)
    with refusal("largest pitch") as refused:
        reconstruct(path, path.project([]), pitch=60)
    largest = float(re.search(r"allows is ([\d.]+)", str(refused.value))[1])
    # Half a turn and the fan must fit on the detector (Tam et al. 1998).
    fan = np.arctan(22 / (source or np.inf))
    assert largest == pytest.approx(24 * np.cos(fan) ** 2 * np.pi / (np.pi / 2 + fan), rel=0.015)
    path, balls = helix(largest, source)
    check_balls(reconstruct(path, path.project(balls), pitch=largest), balls)


def test_the_pitch_follows_the_file_whatever_is_reversed_or_selected():
    path, balls = helix(20, 140)
    frames = path.project(balls)
    options = {"angles": 40 - path.degrees, "reverse_angles": True, "angle_offset": 40}
    check_balls(reconstruct(path, frames, pitch="-2cm", views="9:100,103:", **options), balls)


@pytest.mark.parametrize(
    ("source", "kind"), [(140, "uneven"), (140, "stacked"), (None, "back and forth")]
)
def test_any_heights(source, kind):
    path, _ = helix(1, source, turns=3)
    turns = (path.degrees - 17) / 360
    heights = 11 * turns + 1.5 * np.sin(5 * turns) if kind == "uneven" else 11 * (turns // 1)
    degrees = 17 + 360 * np.abs((turns + 1) % 2 - 1) if kind == "back and forth" else path.degrees
    path, balls = replace(path, heights=heights, degrees=degrees), np.add(BALLS, (0, 0, -13, 0, 0))
    check_balls(reconstruct(path, path.project(balls), heights=heights), balls)


def test_heights_that_leave_a_gap_are_refused():
    path, _ = helix(1, None, turns=2)
    with refusal("no view sees slices"):
        reconstruct(path, path.project([]), heights=60.0 * (path.degrees > 375))


def test_an_offset_helix():
    path, balls = helix(14, 140, turns=2.8)
    path, balls = replace(path, center=8.3), np.add(balls, (14, 0, 0, 0, 0))
    frames = path.project(balls)
    with pytest.warns(UserWarning, match=r"slices 0:\d+,\d+:\d+ are not seen through enough"):
        check_balls(reconstruct(path, frames, pitch=14, size=72, region="20:50,30:72"), balls)
    with refusal("largest pitch.*offset scan"):
        reconstruct(path, frames, pitch=30, size=72)


def test_a_tilted_helix():
    path, balls = helix(10, None, tilt=15)
    result = reconstruct(path, path.project(balls[:1]), pitch=10)
    check_balls(result, balls[:1], np.cos(np.radians(15)))


@pytest.mark.parametrize(("source", "views", "options"), [
    (None, 45, {}), (None, 45, {"algorithm": "direct"}), (None, 90, {"roll": 3}), (140, 90, {}),
    (140, 54, {"roll": -2}), (None, 90, {"center": 9.0}), (140, 90, {"bin": 2}),
])  # fmt: skip
def test_shifts_are_undone(device, source, views, options):
    own = {name: options[name] for name in options.keys() & {"roll", "center"}}
    still = replace(Path(TURN[:views], 32, 48, 23.2, source), **own)
    moved = replace(still, shifts=jitter(views))
    options = {name: value for name, value in options.items() if name not in own} | {"size": 40}
    ours, clean = (reconstruct(p, p.project(BALLS), device, **options) for p in (moved, still))
    with pytest.warns(UserWarning, match="jitter"):
        ignored = reconstruct(still, moved.project(BALLS), **options)
    error = relative_error(ours.volume, clean.volume)
    assert error < min(0.12, relative_error(ignored.volume, clean.volume) / 3)
    for ball in BALLS * ("bin" not in options):
        misplaced, core = measure(ours, ball)
        assert misplaced < 0.1
        assert core.mean() == pytest.approx(measure(clean, ball)[1].mean(), rel=0.01)


def test_whole_shifts_cost_nothing(device):
    path = Path(TURN[:45], 32, 48, 23.2)
    moved = replace(path, shifts=jitter(45).round())
    ours, clean = (reconstruct(p, p.project(BALLS), device).volume for p in (moved, path))
    assert relative_error(ours, clean) < 3e-3


def test_a_helix_with_shifts():
    path, balls = helix(-20, 140)
    path = replace(path, shifts=jitter(len(path.degrees), 0.7))
    check_balls(reconstruct(path, path.project(balls), pitch=-20), balls)


@beams
@pytest.mark.parametrize(
    "change", [{}, {"tilt": 20}, {"roll": 2}, {"shifts": jitter(90, 0.5)}, {"heights": TURN - 17}]
)
def test_vectors_equal_the_options(source, change):
    path, options = replace(Path(TURN, 24, 44, 21.2, source), **change), {"slices": "6:18"}
    if "heights" in change:
        path, options = path.rising(15), options | {"pitch": 15}
    frames = path.project(BALLS)
    expected = reconstruct(path, frames, **options)
    ours = from_vectors(path, frames, path.vectors().round(7), slices="6:18")
    assert relative_error(ours.volume, expected.volume) < 1e-4
    assert (ours.units, ours.voxel_size) == (expected.units, pytest.approx(expected.voxel_size))
    assert ours.origin == pytest.approx(expected.origin, abs=1e-4)


@beams
@pytest.mark.parametrize(
    "kind", ["mirrored", "upside down", "about x", "mirrored helix", "wobbling"]
)
def test_vectors_that_no_options_describe(device, source, kind):
    path, balls = (
        Path(TURN[: 90 if kind != "mirrored" else 56], 40, 44, 21.2, source),
        np.array(BALLS),
    )
    if "helix" in kind:
        path, balls = helix(30, source)
    frames, vectors = path.project(balls), path.vectors().reshape(-1, 4, 3)
    if "mirrored" in kind:
        frames, vectors[:, 2] = frames[:, :, ::-1], -vectors[:, 2]
    elif kind == "upside down":
        frames, vectors[:, 3] = frames[:, ::-1], -vectors[:, 3]
    elif kind == "about x":
        vectors, balls[:, :3] = vectors[:, :, [2, 0, 1]], balls[:, [2, 0, 1]]
    else:
        # The sample nods and moves. Its balls are placed anew for each view.
        random = np.random.default_rng(0)
        turns = Rotation.from_rotvec(random.normal(0, 0.008, (90, 3))).as_matrix()
        for view, (turn, move) in enumerate(
            zip(turns, random.normal(0, 0.7, (90, 3)), strict=True)
        ):
            moved = np.hstack([balls[:, :3] @ turn.T + move, balls[:, 3:]])
            frames[view] = replace(path, degrees=path.degrees[view : view + 1]).project(moved)[0]
            vectors[view, 0 if source else 1 : 2] -= move
            vectors[view] = vectors[view] @ turn
    check_balls(from_vectors(path, frames, vectors.reshape(-1, 12), device), balls)


@pytest.mark.parametrize("kind", ["sphere", "line", "saddle"])
def test_other_paths_need_an_iterative_method(kind):
    path = Path(TURN, 8, 8, 3.5, 140)
    vectors = path.vectors().reshape(-1, 4, 3)
    if kind == "sphere":
        vectors = vectors @ Rotation.random(90, rng=0).as_matrix()
    elif kind == "line":
        vectors[:] = vectors[0]
        vectors[:, 0, 0] += np.linspace(-80, 80, 90)
    else:
        nods = 0.4 * np.sin(2 * np.radians(TURN))[:, None] * vectors[:, 2] / 2
        vectors = vectors @ Rotation.from_rotvec(nods).as_matrix().transpose(0, 2, 1)
    with refusal("iterative method"):
        from_vectors(path, path.project([]), vectors.reshape(-1, 12))


@pytest.mark.parametrize(("options", "message"), [
    ({"pitch": 3, "heights": "0:3"}, "not both"),
    ({"pitch": "3um"}, "--pitch has a unit.*--pixel-size"),
    ({"pitch": 5, "rows": "0:2"}, "give --slices"),
    ({"pitch": 5, "views": "0:20"}, "no slice is seen"),
    ({"heights": np.zeros(89)}, "each of the scan's 90 views"),
    ({"shifts": np.zeros((2, 90))}, r"2 numbers.*\(2, 90\)"),
    ({"shifts": np.full((90, 2), np.nan)}, "holds nan"),
    ({"shifts": np.full((90, 2), 9.0)}, "off the detector"),
    ({"axis_tilt": 90}, "-89 to 89"),
    ({"axis_tilt": 9, "algorithm": "fourier"}, "untilted"),
    ({"vectors": np.zeros((90, 12))}, "no area"),
    ({"vectors": Path(TURN, 8, 16, 7.5).vectors()}, "--beam parallel"),
    ({"vectors": Path(TURN, 8, 16, 6, 99).vectors(), "center": 7}, "column 6.*leave out --center"),
    ({"vectors": Path(TURN, 8, 16, 6, 99).vectors(), "axis_tilt": 3}, "leave out --axis-tilt"),
])  # fmt: skip
def test_impossible_paths_are_refused(options, message):
    center = {} if "vectors" in options else {"center": 7.5}
    with refusal(message):
        recon.fbp(np.zeros((90, 8, 16)), TURN, **center | options)


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "pitch", "tilt"), [
    (None, 0, 30), (None, 0, -60), (None, 100, 0), (500, -70, 0), (500, 120, 0), (None, 30, 8),
])  # fmt: skip
@pytest.mark.gpu_quick
def test_the_gpu_kernels_agree_with_the_cpu_even_on_noise(source, pitch, tilt):
    degrees = np.arange(0, 800 if pitch else 360, 3.0)
    path = Path(degrees, 80, 75, 37.2, source, tilt)
    noise = np.random.default_rng(0).normal(0, 1, (len(degrees), 80, 75))
    options = {"pitch": pitch, "pad": 0}
    fast, plain, cpu = (
        reconstruct(path, noise, device, algorithm=algorithm, **options)
        for algorithm, device in (("auto", "cuda"), ("direct", "cuda"), ("auto", "cpu"))
    )
    assert fast.algorithm == plain.algorithm + "-half"
    assert relative_error(plain.volume, cpu.volume) < 1e-4
    assert relative_error(fast.volume, plain.volume) < 1.2e-3
    part = reconstruct(path, noise, "cuda", slices="7:45", region="5:40,19:70", **options).volume
    assert relative_error(part, fast.volume[7:45, 5:40, 19:70]) < 2e-4
