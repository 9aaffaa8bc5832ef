"""`fbp` in a loop keeps its set-up, which must never show in a result."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import recon
from gdsbatch import to_numpy
from gdsbatch.toolkit import CPU, LruCache, choose_device
from recon.algorithms.filter import RowFilter
from recon.app.simulate import Simulation
from recon.pipeline import repeating
from tests.truth import relative_error

ANGLES = np.arange(40) * 9.0
CONE = {"pixel_size": 2, "source_to_axis": 300, "source_to_detector": 600}
VIEWS = Simulation(ANGLES, 20, 32, 15.5, 9.5).attenuation(range(40), CPU)


@pytest.fixture(autouse=True)
def _nothing_kept(monkeypatch):
    for name in ("_seen", "_counts", "_kept"):
        monkeypatch.setattr(repeating, name, LruCache())


def fbp(views, device="cpu", angles=ANGLES, **options):
    on_device = choose_device(device).put(views)
    return to_numpy(recon.fbp(on_device, angles, **{"center": 15.5, "device": device} | options))


def once(views, device="cpu", angles=ANGLES, **options):
    scan = recon.Scan(views, angles, values="attenuation")
    return recon.reconstruct(scan, **{"center": 15.5, "device": device} | options).volume


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [
    {}, {"algorithm": "direct", "slices": "3:8"}, CONE, CONE | {"axis_tilt": 10, "bin": 2},
    {"rings": "sorting", "shifts": np.outer(np.sin(ANGLES), (0.3, 0.2))},
], ids=["fourier", "direct", "cone", "tilted", "corrected"])  # fmt: skip
def test_each_call_has_its_own_values_and_the_set_up_is_not_redone(device, monkeypatch, options):
    # A large scale must not coarsen the half precision of a later call.
    scans = [scale * np.roll(VIEWS, n, axis=0) for n, scale in enumerate([1, 1e6, 1e-3, 2, 1])]
    expected, allocate, made = (
        [once(each, device, **options) for each in scans],
        RowFilter.allocate,
        [],
    )
    monkeypatch.setattr(RowFilter, "allocate", lambda *given: made.append(allocate(*given)))
    volumes = [fbp(each, device, **options) for each in scans]
    assert max(map(relative_error, volumes, expected)) < 1e-5
    assert len(made) == 2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_angles_that_change_in_place_or_in_their_file_are_followed(tmp_path):
    angles, path = ANGLES.copy(), tmp_path / "angles.txt"
    for turn in (0, 0, 0, 30, 30, 0):
        angles[:] = ANGLES + turn
        np.savetxt(path, angles)
        expected = once(VIEWS, angles=ANGLES + turn)
        for given in (angles, str(path)):
            assert relative_error(fbp(VIEWS, angles=given), expected) < 1e-5


def test_a_later_call_is_checked_too(device):
    spoiled = VIEWS.copy()
    spoiled[3, 4, 5] = np.nan
    for _ in range(4):
        fbp(VIEWS, device)
    with pytest.warns(UserWarning, match="1 pixels of the views are not finite"):
        fbp(spoiled, device)


def test_a_warning_about_the_geometry_is_given_every_time():
    for _ in range(4):
        with pytest.warns(UserWarning, match="degrees"):
            fbp(VIEWS[:12], angles=ANGLES[:12])


def test_no_array_of_the_callers_is_kept():
    for _ in range(3):
        alive = weakref.ref(views := VIEWS.copy())
        fbp(views)
        del views
        gc.collect()
        assert alive() is None


def test_threads_do_not_share_buffers(device):
    with ThreadPoolExecutor(4) as pool:
        volumes = list(pool.map(lambda n: fbp(VIEWS * (1 + n / 16), device), range(16)))
    for n, volume in enumerate(volumes):
        assert relative_error(volume, volumes[0] * (1 + n / 16)) < 1e-5
