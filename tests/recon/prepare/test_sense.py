"""The views decide which way the sample turned, where a scanner's files leave it open."""

import numpy as np
import pytest

import recon
from recon.pipeline.request import open_request
from recon.prepare.sense import found_sense, turned_back
from recon.settings.messages import Messages
from tests.instruments import PCA, ge


def sense_of(scan, **options):
    request, context = open_request(scan, {"device": "cpu", **options}, said := Messages(None))
    found = found_sense(request.selection, context.loader, said)
    return found, request.selection, " ".join(said.notes), " ".join(said.warnings)


@pytest.mark.parametrize("views", [slice(0, 120), slice(0, 84)], ids=["full", "short"])
@pytest.mark.parametrize(("sense", "words"), [(1, "confirm"), (-1, "turned against")])
def test_opposite_rays_show_the_sense(tmp_path, sense, words, views):
    found, _, notes, warnings = sense_of(ge(tmp_path, sense), views=(views,))
    assert (found, warnings) == ({"reverse_angles": True} if sense < 0 else {}, "")
    assert words in notes


def test_the_user_may_settle_it(tmp_path):
    _, selection, _, _ = sense_of(ge(tmp_path, -1), angle_offset=30)
    found, given, notes, _ = sense_of(tmp_path, angle_offset=30, reverse_angles=True)
    assert not found
    assert "opposite rays" not in notes
    np.testing.assert_allclose(turned_back(selection).angles, given.angles, atol=1e-12)


def test_a_short_scan_that_cannot_show_it_gets_a_warning(tmp_path):
    # So far from the source, the rays are all but parallel.
    far = PCA.replace("FDD=201.0", "FDD=201000").replace("FOD=100.5", "FOD=100500")
    scan = recon.open_scan(ge(tmp_path, text=far), views="0:70")
    found, _, _, warnings = sense_of(scan)
    assert not found
    assert "neither the scan's files nor its views" in warnings
