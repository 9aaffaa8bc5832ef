"""`Projector`, against analytic projections and against the definition of a transpose."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy.sparse.linalg import lsqr
from scipy.spatial.transform import Rotation

import recon
from gdsbatch import to_numpy
from recon import Projector
from tests.commands import refusal
from tests.path_truth import Path
from tests.truth import relative_error

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# These include views along the grid's axes and its diagonal, where aliasing is worst.
DEGREES = np.array([0, 17, 45, 90, 133, 180, 211, 270, 338.0])
SHIFTS = np.random.default_rng(0).normal(0, 1, (len(DEGREES), 2))
PARALLEL = Path(DEGREES, 36, 40, 20.3)
CONE = replace(PARALLEL, source=90)
PATHS = {
    "parallel": PARALLEL,
    "parallel, shifted columns": replace(PARALLEL, shifts=SHIFTS * (1, 0)),
    "parallel, shifted": replace(PARALLEL, shifts=SHIFTS),
    "parallel, rolled": replace(PARALLEL, roll=-4),
    "parallel, tilted": replace(PARALLEL, tilt=60),
    "parallel helix": replace(PARALLEL, degrees=np.arange(24) * 22.5).rising(-16),
    "fan": replace(CONE, rows=1),
    "cone": CONE,
    "cone, shifted and rolled": replace(CONE, shifts=SHIFTS, roll=35),
    "cone, tilted": replace(CONE, tilt=-30),
    "helix": replace(CONE, degrees=np.arange(24) * 22.5).rising(16),
}
# Only a cone beam takes a `voxel_size`. At the axis, a pixel is 1 mm.
CASES = [
    (name, voxel)
    for name, path in PATHS.items()
    for voxel in ((0.5, 1, 1.3, 2) if path.source else (None,))
]


def projector_for(path, **options):
    options |= {"heights": path.heights} if np.any(path.heights) else {}
    return Projector(
        path.degrees, rows=path.rows, columns=path.columns, **path.keywords() | options
    )


def noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def blob(shape, voxel, first_z, middle, width):
    """A Gaussian, on the grid of docs/conventions.md."""
    k, row, column = np.ogrid[: shape[0], : shape[1], : shape[2]]
    x, y = (column - (shape[2] - 1) / 2) * voxel, ((shape[1] - 1) / 2 - row) * voxel
    squares = (x - middle[0]) ** 2 + (y - middle[1]) ** 2 + (first_z + k * voxel - middle[2]) ** 2
    return np.exp(-squares / (2 * width**2), dtype=np.float32)


def blob_integrals(vectors, shape, is_cone, middle, width):
    """Its line integrals, from twelve numbers for each view."""
    beam, centre, across, down = np.split(vectors[:, None, None], 4, axis=3)
    rows, columns = (np.arange(size) - (size - 1) / 2 for size in shape)
    pixels = centre + rows[:, None, None] * down + columns[:, None] * across
    rays = pixels - beam if is_cone else beam
    misses = (np.cross(pixels - middle, rays) ** 2).sum(axis=3) / (rays**2).sum(axis=3)
    return np.sqrt(2 * np.pi) * width * np.exp(-misses / (2 * width**2))


@pytest.mark.parametrize(("name", "voxel"), CASES)
def test_the_adjoint_is_the_transpose(device, name, voxel):
    path = PATHS[name]
    path = replace(path, rows=min(path.rows, 9), columns=14, center=6.8, heights=path.heights / 4)
    projector = projector_for(path, voxel_size=voxel, size=round(13 / (voxel or 1)), device=device)
    x, y = noise(projector.volume_shape), noise(projector.data_shape, 1).astype(float)
    forward, back = projector.forward(x).astype(float), projector.adjoint(y).astype(float)
    mismatch = abs(np.vdot(forward, y) - np.vdot(x, back))
    assert mismatch * np.sqrt(y.size) / np.linalg.norm(forward) / np.linalg.norm(y) < 1e-4


@pytest.mark.parametrize(("name", "voxel"), [case for case in CASES if case[1] != 1.3])
def test_a_smooth_phantom_projects_within_a_percent_in_every_view(device, name, voxel):
    # The finer the voxels, the smaller the scan, so that the volume stays small.
    path, edge, scale = PATHS[name], voxel or 1, max(voxel or 1, 0.75)
    rows, columns = round(44 * scale) if path.rows > 1 else 1, round(44 * scale)
    path = replace(path, rows=rows, columns=columns, center=columns / 2 + 0.3)
    path = replace(path, heights=path.heights * scale, source=path.source and path.source * scale)
    projector = projector_for(path, voxel_size=voxel, size=round(columns / edge), device=device)
    shape, first_z = projector.volume_shape, (edge - rows) / 2 * (rows > 1)
    if np.any(path.heights):
        scan = recon.Scan(np.zeros(projector.data_shape), path.degrees, values="attenuation")
        options = path.keywords() | {"heights": path.heights, "voxel_size": voxel}
        first_z = recon.reconstruct(scan, dry_run=True, quiet=True, **options).origin[0]
    middle = 1.7, -1.1, (first_z + edge * shape[0] / 2 + 0.4) * (rows > 1)
    width = 5.4 * scale
    # Vectors are made from the steps between rows, so they need more than one.
    vectors = replace(path, rows=max(rows, 3)).vectors()
    expected = blob_integrals(vectors, (rows, columns), path.source, middle, width)
    views = projector.forward(blob(shape, edge, first_z, middle, width))
    assert max(map(relative_error, views, expected)) < 0.01


@pytest.mark.parametrize("source", [None, 90])
@pytest.mark.parametrize("turn", [(0, 0, 0), (0, 90, 0), (25, 10, 0)])
def test_vectors_place_the_rays_about_any_axis(source, turn):
    vectors = Path(DEGREES, 40, 40, 20.3, source, roll=3).vectors()
    vectors = Rotation.from_euler("xyz", turn, True).apply(vectors.reshape(-1, 3)).reshape(-1, 12)
    beam, middle = "cone" if source else "parallel", (1.7, -1.1, 0.9)
    projector = Projector(rows=40, columns=40, vectors=vectors, beam=beam, device="cpu")
    views = projector.forward(blob(projector.volume_shape, 1, -19.5, middle, 5))
    assert relative_error(views, blob_integrals(vectors, (40, 40), source, middle, 5)) < 0.01


@pytest.mark.parametrize("source", [None, 60])
def test_fbp_undoes_the_projection(device, source):
    path = Path(np.arange(48) * 7.5, 12, 32, 15.2, source)
    options = path.keywords() | {"pixel_size": 0.3, "device": device}
    options |= {"source_to_axis": 18, "source_to_detector": 27} if source else {}
    projector = Projector("0:360", views=48, rows=12, columns=32, **options)
    volume = blob((1, 32, 32), 1, 0, (2, -1, 0), 4).repeat(12, axis=0)
    image = recon.fbp(projector.forward(volume), "0:360", **options)
    assert image.shape == projector.volume_shape
    # Only these voxels are in every view of the cone beam.
    seen = np.s_[3:9, 6:26, 6:26]
    assert relative_error(image[seen], volume[seen]) < 0.02


@pytest.mark.parametrize("name", ["parallel", "cone"])
def test_a_part_of_the_volume_projects_as_it_does_within_the_whole(device, name):
    whole = projector_for(PATHS[name], device=device)
    part = projector_for(PATHS[name], slices="3:22", region="5:30,11:40", device=device)
    volume, box = np.zeros(whole.volume_shape), np.s_[3:22, 5:30, 11:40]
    volume[box], views = noise(part.volume_shape), noise(part.data_shape)
    assert relative_error(part.forward(volume[box]), whole.forward(volume)) < 1e-5
    assert relative_error(part.adjoint(views), whole.adjoint(views)[box]) < 1e-5


def test_a_scan_gives_its_centre_selection_and_binning():
    path, middle = Path(np.arange(30) * 12.0, 64, 72, 37.3, roll=2), (3, -2, 0.5)
    frames = blob_integrals(path.vectors(), (64, 72), False, middle, 8)
    scan = recon.Scan(frames, path.degrees, values="attenuation", center=37.3, detector_roll=2)
    # So few views would draw a warning from `reconstruct`.
    projector = Projector.of(scan, views="0:9:2", columns="4:72", bin=2, device="cpu")
    assert (projector.data_shape, projector.volume_shape) == ((5, 32, 34), (32, 34, 34))
    binned = frames[0:9:2, :, 4:].reshape(5, 32, 2, 34, 2).mean(axis=(2, 4))
    views = projector.forward(blob(projector.volume_shape, 2, -31, middle, 8))
    assert relative_error(views, binned) < 0.01


def test_the_centre_of_a_scan_is_found():
    path = Path(np.arange(60) * 3.0, 1, 40, 21.4)
    frames = path.project([(6, -4, 0, 5, 0.02), (-7, 3, 0, 4, 0.03)])
    found = Projector.of(recon.Scan(frames, path.degrees, values="attenuation"), device="cpu")
    volume = blob(found.volume_shape, 1, 0, (0, 0, 0), 3)
    assert relative_error(found.forward(volume), projector_for(path).forward(volume)) < 0.05


@pytest.fixture(params=[None, 40], ids=["fourier", "footprint"])
def small(request):
    return projector_for(Path(DEGREES, 3, 6, 2.6, request.param))


def test_leading_dimensions_are_a_batch_in_any_layout(small):
    batch = noise((6, 6, 3, 3, 2)).T
    views = small.forward(batch)
    assert (views.shape, views.dtype) == ((2, 3, *small.data_shape), np.float32)
    np.testing.assert_allclose(views[1, 2], small.forward(batch[1, 2].tolist()), atol=1e-5)
    views.flags.writeable = False
    copy = pickle.loads(pickle.dumps(small))
    np.testing.assert_allclose(small.adjoint(views)[0, 1], copy.adjoint(views[0, 1]), atol=1e-4)
    assert small.adjoint(views[:0]).shape == (0, 3, *small.volume_shape)


def test_scipy_solves_with_it_as_with_its_matrix(small):
    operator = small.as_linear_operator()
    voxels = np.eye(operator.shape[1]).reshape(-1, *small.volume_shape)
    matrix = small.forward(voxels).reshape(len(voxels), -1).T
    measured = noise(len(matrix)).astype(float)
    ours, theirs = (lsqr(each, measured, iter_lim=5)[0] for each in (operator, matrix))
    assert relative_error(ours, theirs) < 1e-3


def test_pytorch_has_gradients_to_second_order(small, device):
    torch = pytest.importorskip("torch")
    x, v, y = noise(small.volume_shape), noise(small.volume_shape, 1), noise(small.data_shape, 2)
    volume, measured = (torch.tensor(each, device=device, requires_grad=True) for each in (x, y))
    views = small.forward(volume.double())
    assert (type(views), views.device) == (torch.Tensor, volume.device)
    (gradient,) = torch.autograd.grad((views**3 * measured).sum(), volume, create_graph=True)
    second = torch.autograd.grad((gradient * gradient.new_tensor(v)).sum(), (volume, measured))
    ax, av = small.forward(x), small.forward(v)
    assert relative_error(to_numpy(gradient), small.adjoint(3 * ax**2 * y)) < 1e-4
    assert relative_error(to_numpy(second[0]), small.adjoint(6 * ax * av * y)) < 1e-4
    assert relative_error(to_numpy(second[1]), 3 * ax**2 * av) < 1e-4

    small.adjoint(measured).sum().backward()
    assert relative_error(to_numpy(measured.grad), small.forward(np.ones_like(x))) < 1e-4
    mapped = torch.vmap(small.forward, in_dims=3)(torch.stack([volume, 2 * volume], dim=3))
    assert relative_error(to_numpy(mapped), np.stack([ax, 2 * ax])) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("name", PATHS)
@pytest.mark.gpu_quick
def test_cupy_arrays_stay_on_the_gpu_and_match_the_cpu(name):
    import cupy

    gpu, cpu = (projector_for(PATHS[name], device=each) for each in ("cuda", "cpu"))
    x, y, operator = noise(cpu.volume_shape), noise(cpu.data_shape), gpu.as_linear_operator()
    forward, back = operator @ cupy.asarray(x).ravel(), operator.H @ cupy.asarray(y).ravel()
    assert relative_error(forward.get(), cpu.forward(x).ravel()) < 1e-4
    assert relative_error(back.get(), cpu.adjoint(y).ravel()) < 1e-4


def test_bad_arguments_are_refused(small):
    size = {"rows": 3, "columns": 6}
    for pattern, angles, keywords in [
        ("needs --angles or --vectors", None, size),
        ("number of views as --views", "0:180", size),
        ("--rows must be a count", DEGREES, size | {"rows": "0:3"}),
        ("needs views to search", DEGREES, size | {"center": "auto"}),
        ("config is not an option here", DEGREES, size | {"config": "settings.toml"}),
        ("filter is not an option here", DEGREES, size | {"filter": "hann"}),
        ("more than one row", DEGREES, size | {"rows": 1, "detector_roll": 2}),
    ]:
        with refusal(pattern):
            Projector(angles, **keywords)
    with refusal(r"\(slices, y, x\) = \(3, 6, 6\).*shape \(6, 6, 3\)"):
        small.forward(np.zeros((6, 6, 3)))
    with refusal("adjoint takes real numbers.*complex"):
        small.adjoint(np.zeros(small.data_shape, complex))
