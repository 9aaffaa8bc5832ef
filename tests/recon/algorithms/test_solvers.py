"""The iterative methods, against SciPy, scikit-image, their own formulas and known samples."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import io, optimize
from scipy.sparse.linalg import lsqr
from scipy.spatial.transform import Rotation
from skimage.restoration import denoise_tv_chambolle

import recon
from gdsbatch import to_numpy
from gdsbatch.runtime.device import choose_device
from recon.algorithms.solvers.denoising import Denoiser
from recon.algorithms.solvers.tv import Tv
from tests.commands import refusal
from tests.path_truth import Path, coordinates, volume_of
from tests.truth import grid, half_turn, image, relative_error, sinogram

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TURN = np.arange(30) * 12.0
BALLS = [(1, -1, 0, 7, 0.05), (3, 1, 1, 2.5, 0.05)]
PATHS = {
    "parallel": Path(TURN / 2, 20, 24, 11.5),
    "cone": Path(TURN, 20, 24, 11.5, 60),
    "tilted": Path(TURN, 20, 24, 11.5, tilt=30),
    "limited": Path(TURN / 3, 20, 24, 11.5),
    "rolled": Path(TURN / 2, 20, 24, 11.5, roll=3),
    "offset": Path(TURN, 20, 16, 3.5),
    "helix": Path(np.arange(80) * 13.0, 10, 24, 11.5, 80).rising(8),
    "tall": Path(TURN, 8, 24, 11.5, 40),
}


def solve(path, frames, algorithm, **options):
    heights = {"heights": path.heights} if np.ndim(path.heights) else {}
    scan = recon.Scan(frames, path.degrees, values="attenuation")
    return recon.reconstruct(scan, algorithm=algorithm, **path.keywords() | heights | options)


def error_of(result, balls=BALLS):
    return relative_error(result.volume, volume_of(result, balls))


def noisy(frames, level=0.01):
    return frames + np.random.default_rng(0).normal(0, level, frames.shape).astype("f4")


def projector(path):
    return recon.Projector(path.degrees, rows=path.rows, columns=path.columns, **path.keywords())


def counted(views, counts, columns=96):
    """Keywords for a slice of ellipses, under Poisson noise."""
    mean = counts * np.exp(-sinogram(half_turn(views), columns))[:, None]
    frames = np.random.default_rng(1).poisson(mean).astype("f4")
    return recon.Scan(frames, half_turn(views), flat_value=counts, center=(columns - 1) / 2)


@pytest.mark.gpu_quick
@pytest.mark.parametrize("name", ["parallel", "cone", "tilted"])
def test_cgls_equals_lsqr(device, name):
    frames, matrix = noisy(PATHS[name].project(BALLS)), projector(PATHS[name])
    result = solve(PATHS[name], frames, "cgls", iterations=5, device=device)
    expected, _, _, residual = lsqr(matrix.as_linear_operator(), frames.ravel(), iter_lim=5)[:4]
    assert relative_error(result.volume.ravel(), expected) < 1e-3
    assert result.residuals[-1] == pytest.approx(residual / np.linalg.norm(frames), rel=1e-3)


@pytest.mark.parametrize("nonnegative", [False, True])
@pytest.mark.parametrize("name", ["parallel", "cone"])
def test_sirt_is_the_textbooks(device, name, nonnegative):
    frames, matrix = noisy(PATHS[name].project(BALLS)), projector(PATHS[name])
    rays, voxels = matrix.forward(np.ones(matrix.volume_shape)), matrix.adjoint(1 + 0 * frames)
    expected = np.zeros(matrix.volume_shape)
    for _ in range(4):
        back = matrix.adjoint((frames - matrix.forward(expected)) / rays)
        expected += np.divide(back, voxels, out=0 * back, where=voxels > 1e-4)
        expected = expected.clip(min=0 if nonnegative else None)
    options = {"iterations": 4, "nonnegative": nonnegative, "device": device}
    assert relative_error(solve(PATHS[name], frames, "sirt", **options).volume, expected) < 1e-4


@pytest.mark.gpu_quick
@pytest.mark.parametrize("thickness", [1, 3, 11])
def test_denoising_equals_scikit_images_however_it_is_cut(device, thickness):
    volume = np.random.default_rng(0).normal(size=(11, 6, 7)).astype("f4")
    volume[3:, 2:] += 3
    chosen = choose_device(device)
    flow, result = chosen.put(np.zeros((11, 3, 6, 7), "f4")), chosen.put(0 * volume)
    for _ in range(40):
        denoiser = Denoiser(chosen, volume.shape, thickness, 0.4, is_nonnegative=False)
        for slab in (slice(n, n + thickness) for n in range(0, 11, thickness)):
            done, values, vectors = denoiser.add(chosen.put(volume[slab]), flow[slab])
            result[done], flow[done] = values, vectors
    expected = denoise_tv_chambolle(volume.astype(float), 0.4, eps=1e-12, max_num_iter=3000)
    assert relative_error(to_numpy(result), expected) < 1e-3


def test_tv_finds_the_minimum_of_its_objective(device, monkeypatch):
    tunings, begin = [], Tv.begin
    monkeypatch.setattr(Tv, "begin", lambda self: tunings.append(self._tuning) or begin(self))
    degrees, size = half_turn(10), 20
    counts = np.random.default_rng(0).poisson(2000 * np.exp(-sinogram(degrees, size, radius=7)))
    scan = recon.Scan(counts[:, None].astype("f4"), degrees, flat_value=2000, center=9.5)
    result = recon.reconstruct(scan, algorithm="tv", iterations=200, device=device)

    pair = recon.Projector(degrees, rows=1, columns=size)
    matrix = pair.forward(np.eye(size**2).reshape(-1, 1, size, size)).reshape(size**2, -1).T
    measured = -np.log(counts.ravel() / 2000)
    weights = counts.ravel() / float(f"{np.quantile(counts, 0.95):.3g}")
    step = np.diff(np.eye(size), axis=0, append=np.eye(size)[-1:])
    gradient = np.stack([np.kron(step, np.eye(size)), np.kron(np.eye(size), step)])

    def objective(x):
        residual, slopes = matrix @ x - measured, gradient @ x
        lengths = np.sqrt((slopes**2).sum(axis=0) + 1e-10)
        pull = np.einsum("dij,di->j", gradient, slopes / lengths) * tunings[0].penalty
        value = residual @ (weights * residual) / 2 + tunings[0].penalty * lengths.sum()
        return value, matrix.T @ (weights * residual) + pull

    settings = {"bounds": [(0, None)] * size**2, "options": {"ftol": 1e-13, "maxiter": 3000}}
    best = optimize.minimize(objective, np.zeros(size**2), jac=True, **settings)
    assert relative_error(result.volume.ravel(), best.x) < 3e-3


@pytest.mark.parametrize("name", PATHS)
def test_tv_beats_back_projection_on_every_path(device, name):
    frames = noisy(PATHS[name].project(BALLS))
    plain, solved = (solve(PATHS[name], frames, each, device=device) for each in ("auto", "tv"))
    assert (solved.shape, solved.origin) == (plain.shape, plain.origin)
    assert error_of(solved) < min(0.7 * error_of(plain), 0.12)
    assert solved.volume.min() >= 0
    assert len(solved.residuals) == solved.iterations < 100


def test_a_path_that_is_no_orbit_is_solved(device):
    turns = Rotation.random(40, rng=0).as_matrix()
    path = Path(np.zeros(1), 24, 24, 11.5, 80)
    frames = [path.project([(*turn @ ball[:3], *ball[3:]) for ball in BALLS])[0] for turn in turns]
    vectors = (path.vectors().reshape(4, 3) @ turns).reshape(-1, 12)
    scan = recon.Scan(np.array(frames), vectors=vectors, values="attenuation")
    assert error_of(recon.reconstruct(scan, algorithm="tv", device=device)) < 0.1
    matrix = recon.Projector(vectors=vectors, rows=24, columns=24)
    solved = recon.reconstruct(scan, algorithm="cgls", iterations=12, device=device)
    assert relative_error(matrix.forward(solved.volume), frames) < 0.05


@pytest.mark.parametrize(("views", "counts"), [(30, 20000), (60, 3000), (120, 500)])
def test_the_automatic_weight_and_stop_are_near_the_best(views, counts):
    scan, truth = counted(views, counts), image(96)

    def error(**options):
        return relative_error(recon.reconstruct(scan, algorithm="tv", **options).volume[0], truth)

    others = [error(regularization=2.0**n, iterations=60) for n in range(-3, 3)]
    assert 0 < np.argmin(others) < len(others) - 1
    assert error() < 1.25 * min(others)


@pytest.mark.parametrize("algorithm", ["sirt", "cgls"])
def test_the_automatic_stop_comes_before_the_noise_takes_over(algorithm):
    scan = counted(120, 500, 64)
    early, late = (recon.reconstruct(scan, algorithm=algorithm, iterations=n) for n in (None, 150))
    assert relative_error(early.volume[0], image(64)) < 0.8 * relative_error(
        late.volume[0], image(64)
    )


def test_printed_values_give_the_same_image():
    first = recon.reconstruct(counted(30, 3000, 48), algorithm="tv")
    printed = f"{first.iterations} iterations, regularization {first.regularization}, residual"
    assert printed in repr(first)
    given = {"iterations": str(first.iterations), "regularization": str(first.regularization)}
    again = recon.reconstruct(counted(30, 3000, 48), algorithm="tv", **given)
    assert relative_error(again.volume, first.volume) < 1e-5


def test_the_units_of_length_and_of_counts_do_not_matter():
    counts = np.random.default_rng(1).poisson(900 * np.exp(-sinogram(half_turn(30), 48)))[:, None]

    def run(gain, **options):
        scan = recon.Scan(gain * counts.astype("f4"), half_turn(30), flat_value=900 * gain)
        return recon.reconstruct(scan, algorithm="tv", center=23.5, iterations=20, **options).volume

    assert relative_error(1e-3 * run(37, pixel_size="1um"), run(1)) < 3e-3


@pytest.mark.parametrize("algorithm", ["tv", "cgls", "sirt"])
def test_bad_pixels_and_blank_views_get_no_weight(device, algorithm):
    counts = (5000 * np.exp(-sinogram(half_turn(40), 48))[:, None]).astype("f4")
    damaged, kept = counts.copy(), np.r_[:7, 9:40]
    damaged[7], damaged[8] = 0, np.random.default_rng(0).uniform(1, 9, 48)
    options = {"algorithm": algorithm, "center": 23.5, "flat_value": 5000, "device": device}
    options |= {"iterations": 60 if algorithm == "tv" else 6}

    def run(frames, views=slice(None)):
        return recon.reconstruct(recon.Scan(frames[views], half_turn(40)[views]), **options)

    result, without = run(damaged), run(counts, kept)
    assert relative_error(result.volume, without.volume) < (0.01 if algorithm == "tv" else 1e-3)
    assert any("(7:9) are blank" in each and "no weight" in each for each in result.warnings)

    # Interpolating across the sample's edge would be far off.
    damaged[::3, :, 2:22] = np.nan
    assert relative_error(run(damaged).volume, without.volume) < 0.06


@pytest.mark.parametrize("algorithm", ["tv", "sirt"])
def test_a_sample_wider_than_the_view_leaves_no_bright_rim(device, algorithm):
    frames = sinogram(half_turn(60), 48, radius=32, ellipses=[(0, 0, 1, 1, 0, 1)])
    options = {"algorithm": algorithm, "iterations": 40, "device": device}
    solved, radii = recon.fbp(frames, "0:180", center=23.5, **options), np.hypot(*grid(48))
    assert solved.shape == (48, 48)
    assert solved.max() < 1.05 / 32
    # The level itself is not determined by such views.
    assert 0.75 < solved[abs(radii - 22) < 1].mean() / solved[radii < 5].mean() < 1.05


@pytest.mark.parametrize("algorithm", ["tv", "sirt", "cgls"])
def test_a_sample_taller_than_the_view_leaves_no_bright_end(device, algorithm):
    frames = PATHS["tall"].project([(0, 0, 0, 10, 0.02)])
    result = solve(PATHS["tall"], frames, algorithm, iterations=40, device=device)
    x, y, _ = coordinates(result)
    means = [each[np.hypot(x, y)[0] < 7].mean() for each in result.volume]
    assert means == pytest.approx([0.02] * 8, rel=0.06)


@pytest.mark.parametrize("name", ["parallel", "cone"])
def test_a_selection_is_close_to_that_part_of_the_whole(device, name):
    path = replace(PATHS[name], rows=48, source=PATHS[name].source and 150)
    frames = noisy(path.project([*BALLS, (0, 2, -14, 7, 0.04), (0, 0, 13, 6, 0.04)]))
    whole = solve(path, frames, "tv", iterations=12, device=device)
    selection = {"slices": "9:11", "region": "3:20,5:9", "circle_mask": True, "device": device}
    part = solve(path, frames, "tv", iterations=12, **selection)
    assert part.regularization == whole.regularization
    assert np.abs(part.volume - whole.volume[9:11, 3:20, 5:9]).max() < 0.02 * 0.04
    assert any("not equal" in note for note in part.notes)


@pytest.mark.parametrize("voxel", [0.75, 2])
def test_other_voxels_and_a_small_size_keep_the_values(device, voxel):
    frames, size = PATHS["cone"].project(BALLS), round(12 / voxel)
    result = solve(PATHS["cone"], frames, "tv", voxel_size=voxel, size=size, device=device)
    assert result.shape[1:] == (size, size)
    x, y, z = coordinates(result)
    is_plain = np.sqrt((x + 1) ** 2 + (y + 2) ** 2 + z**2) < 2.5
    assert result.volume[is_plain].mean() == pytest.approx(0.05, rel=0.03)


def test_thirty_views_of_a_measured_scan(data, device):
    folder = data / "htc2022"
    frames = io.loadmat(folder / "htc2022_ta_full.mat", simplify_cells=True)["CtDataFull"]
    full = io.loadmat(folder / "htc2022_ta_full_recon_fbp.mat")["reconFullFbp"]
    lengths = {"source_to_axis": 410.66, "source_to_detector": 553.74, "pixel_size": 0.2}
    options = {"algorithm": "tv", "center": 279.5, "size": 512, "device": device}
    solved = recon.fbp(frames["sinogram"][:720:24], "0:360", **lengths, **options)
    inside = np.hypot(*np.mgrid[-255.5:256, -255.5:256]) < 256
    assert np.corrcoef(solved[inside], full[inside])[0, 1] > 0.99


@pytest.mark.parametrize("algorithm", ["sirt", "cgls", "tv"])
def test_overflow_is_an_error_and_air_is_zero(tmp_path, algorithm):
    path, output = PATHS["parallel"], tmp_path / "out.h5"
    assert not solve(path, 0 * path.project(BALLS), algorithm).volume.any()
    with refusal("diverged"):
        solve(path, 1e25 * path.project(BALLS), algorithm, output=output)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("options", "message"), [
    ({"iterations": 5}, "--iterations needs --algorithm sirt"),
    ({"algorithm": "sirt", "regularization": 1}, "--regularization needs --algorithm tv"),
    ({"algorithm": "cgls", "nonnegative": True}, "--nonnegative needs"),
    ({"algorithm": "tv", "iterations": 0}, "whole number from 1"),
    ({"algorithm": "tv", "regularization": "nan"}, "--regularization must be"),
])  # fmt: skip
def test_options_that_do_not_fit_the_method_are_refused(options, message):
    with refusal(message):
        recon.reconstruct(counted(30, 500, 16), **options)
