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


def test_a_repeated_first_angle_is_dropped_before_a_closing_one():
    scan = recon.Scan(np.ones((4, 1, 8)), [0, 0, 60, 120, 180])
    assert scan.angles.tolist() == [0, 60, 120, 180]


@pytest.mark.parametrize(("unit", "per_degree"), [("mrad", np.pi / 0.18), ("mdeg", 1000), ("°", 1)])
def test_less_usual_units(tmp_path, unit, per_degree):
    scan = counts_scan()
    path = write_scan(tmp_path / "a.h5", units=unit, **scan | {"theta": per_degree * scan["theta"]})
    opened = recon.open_scan(path)
    assert opened.angles == pytest.approx(scan["theta"])
    assert not opened._messages.notes
