import numpy as np
import pytest

import recon
from tests.truth import counts_scan, write_scan


@pytest.mark.parametrize("start", [0, 292])
def test_unlabelled_radians_are_judged_by_their_span_and_said(tmp_path, start):
    scan = counts_scan()
    path = write_scan(
        tmp_path / "a.h5", units=None, **scan | {"theta": start + np.radians(scan["theta"])}
    )
    assert recon.open_scan(path).angles == pytest.approx(np.degrees(start) + scan["theta"])
    with pytest.warns(UserWarning, match="taken as radians"):
        recon.reconstruct(path, center=33, dry_run=True)


def test_a_closing_angle_is_dropped_and_said(tmp_path):
    path = write_scan(tmp_path / "a.h5", **counts_scan() | {"theta": np.linspace(0, 180, 91)})
    assert recon.open_scan(path).angles[-1] == 178
    with pytest.warns(UserWarning, match="91 angles for 90 views"):
        recon.reconstruct(path, center=33, dry_run=True)
