import numpy as np
import pytest

import recon
from gdsbatch import InputError
from tests.truth import counts_scan, write_scan

DEGREES = [-10.5, 35.25, 80.0, 125.5]


def angles_from(tmp_path, text):
    (tmp_path / "angles.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return recon.Scan(np.ones((4, 1, 8)), angles=tmp_path / "angles.txt").angles


@pytest.mark.parametrize("text", [
    "-10.5\n35.25\n80\n125.5",
    "\ufeff-10.5\r\n35.25\r\n\r\n 80.0 \r\n1.255e2\r\n\r\n",
    "Scan 12 angles\n# a comment\nindex\tangle\n1\t-10.5\n2\t35.25\n3\t80\n4\t125.5\n",
    "view,angle (deg)\n0,-10.5\n1,35.25\n2,80\n3,125.5\n,\n",
    'Angle,view,remark\n-10.5,0,"a, b"\n35.25,1,\n80,2,ok\n125.5,3,\n',
    "time;theta (deg);x\n0,1;-10,5;7\n0,2;35,25;7\n0,3;80;7\n0,4;125,5;7\n",
    "Scan 3, angles\n-10.5\n35.25\n80\n125.5",
    "Nr;Winkel\n0;-10,5\n1;35,25\n2;80\n3;125,5\n",
    "1: -10.5\n2: 35.25\n3: 80\n4: 125.5\n",
    '"-10.5"\n"35.25"\n"80"\n"+125.5"\n',
    "-10.5, 35.25, 80, 125.5\n",
    "theta [rad]\n" + "\n".join(map(str, np.radians(DEGREES))),
])  # fmt: skip
def test_angle_files_as_people_save_them(tmp_path, text):
    assert angles_from(tmp_path, text) == pytest.approx(DEGREES)


@pytest.mark.parametrize(("text", "message"), [
    ("", "no angles"),
    ("1\n50\nninety\n130\n", "line 3"),
    ("0,0\n45,5\n90,0\n135,5\n", "ambiguous"),
    ("0 1 2\n1 50 2\n2 90 2\n3 130 2\n", "ambiguous"),
    ("index,angle\n10,\n11,\n12,\n13,\n", "line 2.*no angle under angle"),
    ("index,angle\n0,n/a\n1,45\n2,90\n3,135\n4,180\n", "line 2"),
    ("index\n0\n1\n2\n3\n", "only a column of counts"),
    ("Scan 3, angles\n0,5\n45,5\n90,5\n135,5\n", "ambiguous"),
    ("0\n60\n120\n", "3 angles for 4 views"),
    ("0\n45\n90\n135\n".encode("utf-16"), "UTF-8"),
])  # fmt: skip
def test_unclear_angle_files_name_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        angles_from(tmp_path, text)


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
