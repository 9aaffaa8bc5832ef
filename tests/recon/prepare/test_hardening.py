"""`beam_hardening="auto"`."""

import numpy as np
import pytest
from scipy import io, ndimage

import recon
from tests.truth import ELLIPSES, half_turn, image, relative_error, sinogram

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

POROUS = (ELLIPSES[0], (0.3, 0.2, 0.15, 0.1, 50, -1), (-0.3, -0.1, 0.05, 0.05, 0, 1))


def reconstructed(attenuation, **options):
    counts = np.random.default_rng(0).poisson(2e4 * np.exp(-attenuation))[:, None]
    scan = recon.Scan(counts, half_turn(180), flat_value=2e4, center=63.5)
    return recon.reconstruct(scan, **options)


@pytest.mark.parametrize("c2", [0.1, 0.4])
def test_a_known_hardening_is_undone(device, c2):
    true = sinogram(half_turn(180), 128, ellipses=POROUS)
    hardened = (np.sqrt(1 + 4 * c2 * true) - 1) / (2 * c2)
    result = reconstructed(hardened, beam_hardening="auto", region="20:100,30:90", device=device)
    (note,) = (each for each in result.notes if "beam_hardening" in each)
    assert float(note.split(",")[1].split('"')[0]) == pytest.approx(c2, rel=0.25)
    assert relative_error(result.volume[0], image(128, ellipses=POROUS)[20:100, 30:90]) < 0.1


@pytest.mark.parametrize("ellipses", [
    POROUS, ELLIPSES, (ELLIPSES[0], (0, 0.02, 0.7, 0.58, 15, -0.4)), ((0, 0, 0.03, 0.03, 0, 9),),
], ids=["porous", "grains", "dense shell", "wire"])  # fmt: skip
def test_a_scan_with_none_is_left_alone(ellipses):
    true = sinogram(half_turn(180), 128, ellipses=ellipses)
    assert (
        relative_error(
            reconstructed(true, beam_hardening="auto").volume, reconstructed(true).volume
        )
        < 1e-5
    )


def test_the_cupping_of_a_measured_scan_is_halved(data):
    frames = io.loadmat(data / "htc2022/htc2022_ta_full.mat", simplify_cells=True)["CtDataFull"]
    lengths = {"source_to_axis": 410.66, "source_to_detector": 553.74, "pixel_size": 0.2}
    plain, levelled = (
        recon.fbp(frames["sinogram"][:720], "0:360", center=279.5, beam_hardening=each, **lengths)
        for each in (None, "auto")
    )
    material = ndimage.uniform_filter(plain, 3) > 0.016
    depth = ndimage.distance_transform_edt(ndimage.binary_fill_holes(material))
    inside = ndimage.binary_erosion(material, iterations=2)
    before, after = (
        each[inside & (depth > 5) & (depth < 20)].mean() / each[inside & (depth > 120)].mean() - 1
        for each in (plain, levelled)
    )
    assert before == pytest.approx(0.31, abs=0.05)
    assert abs(after) < before / 2
