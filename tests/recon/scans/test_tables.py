"""Tables of numbers, as people, spreadsheets and libraries save them."""

import random

import h5py
import numpy as np
import pytest

from gdsbatch import InputError
from recon.scans.tables import ANGLE, Column, read_table

DEGREES = [-10.5, 35.25, 80.0, 125.5]
SHIFTS = [Column("column", "columns?|x"), Column("row", "rows?|y")]


@pytest.fixture
def table_of(tmp_path):
    def read(text, columns=(ANGLE,)):
        (tmp_path / "table.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(tmp_path / "table.txt", columns)

    return read


def rows(form, values=DEGREES):
    """A line for each value: `n` is its count, `a` the value, and `c` that with a decimal comma."""
    lines = (form.format(n=n, a=a, c=str(a).replace(".", ",")) for n, a in enumerate(values))
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(("text", "unit"), [
    ("-10.5\n35.25\n80\n125.5", None),
    ("\ufeff\u221210.5\r\n35.25\r\n\r\n \uff180.0 \r1.255E2\r\n\r\n", None),
    ("-10.5, 35.25, 80, 125.5\n", None),
    ("[-10.5   35.25  80.\n 125.5 ]\n", None),
    ("```text\n" + rows("{a}") + "```\n", None),
    (rows('"{a}"'), None),
    (rows("{a}°"), "deg"),
    (rows("{n} {a} deg # checked"), "deg"),
    ("-1,05E+01\n3,525E+01\n8,0E+01\n1,255E+02\n", None),
    (rows("{c}°").encode("cp1252"), None),
    (rows("{n}: {a}"), None),
    ("angle_deg Time (s)\n" + rows("{c} 5,{n}"), "deg"),
    ("Rotation angles\n" + rows("{n};{c}"), None),
    ("Angles of scan 12, in degrees\n" + rows("{n}, {a}"), "deg"),
    ("Projection angles\n# angle time\n" + rows("{a} 0.{n}"), None),
    ("Energy,20,keV\nPixel,2,um\nn,angle,time\n" + rows("{n},{a},1"), None),
    (rows('{n},"{c}"'), None),
    (rows("scan7_{n:04}.tif,{a}"), None),
    ("Angle (deg)\n" + rows("{c}"), "deg"),
    ("Angle, degrees\n" + rows("{c}"), "deg"),
    ("Scan 3, angles\n" + rows("{c}"), None),
    ("Angle list\n" + rows("{n} {a}"), None),
    ("Nr;Drehung\n" + rows("{n};{c}"), None),
    (",0\n" + rows("{n},{a}"), None),
    (",angle,time\n" + rows("{n},{a},0.1"), None),
    ("   angle  time\n" + rows("{n}  {a}  0.1"), None),
    ("Scan 12 angles\n# a comment\nindex\tangle\n" + rows("{n}\t\t{a}"), None),
    ("view,angle (deg)\n" + rows("{n},{a}") + ",\nTotal,230.25\n", "deg"),
    ("Angle,view,remark\n" + rows('{a},{n},"a, b"'), None),
    ("time;theta [°];x\n" + rows("0,{n};{c};7"), "deg"),
    ("index angle time\n" + rows("{n} {c} 0,1"), None),
    ("index angle (rad) time (s)\n" + rows("{n} {a} 0.1"), "rad"),
    ("exposure time rotation angle\n" + rows("0.1 {a}"), None),
    ("Frame no.   Rotation angle / deg   Ring current\n" + rows("{n} {a} 200"), "deg"),
    ("# index,angle,time\n" + rows("{n},{a},0.1"), None),
    ("# index,angle,time\n" + rows("{n:.18e} {a:.18e} 1.0e-01"), None),
    ("# in degrees\n# time angle x\n# ---\n" + rows("0.{n} {a} 3"), "deg"),
    ("Proj #,Angle,Time\n" + rows("{n},{a},0.1"), None),
    ("index,angle,time\n-,rad,s\n" + rows("{n},{a},0.1"), "rad"),
    ("index angle time\n  [deg] [s]\n" + rows("{n} {a} 0.1"), "deg"),
    ("a;b;c\n;deg;s\n" + rows("{n};{c};1"), "deg"),
    ("Rotation,,Other\nindex,angle,time\n" + rows("{n},{a},0.1"), None),
    ("Export,angle scan\nViews,4\nindex,angle\n" + rows("{n},{a}"), None),
    ("angle index,tilt angle,angle,T (°C)\n" + rows("{n},30,{a},2{n}"), None),
    ("| n | angle |\n|---|---|\n" + rows("| {n} | {a} |"), None),
    ("Projection angles\n# degrees projection\n" + rows("{a} {n}"), "deg"),
    ("n,angle\n0,-10.5\n1,35.25\nn,angle\n2,80\n3,125.5\n", None),
])  # fmt: skip
def test_every_form_gives_the_same_column(table_of, text, unit):
    table = table_of(text)
    assert (table.values[:, 0].tolist(), table.units, table.warnings) == (DEGREES, (unit,), [])


@pytest.mark.parametrize(("text", "message"), [
    ("", "no angles"),
    ("1\n50\nninety\n130\n", "line 3"),
    ("1\n#N/A\n90\n130\n", "line 2"),
    ("angle\n#N/A\n50\n90\n", "line 2"),
    ("0,(10.5)\n1,50\n2,90\n", "line 1"),
    ("angle 3 ok, at 4\n" * 5, "no angles"),
    ("nan\n50\n90\n", "row 0 holds nan"),
    ("0 1\n1 50\n90\n", "line 3.*1 numbers"),
    ("0deg\n1rad\n", "mixes the units"),
    ("0 1 2\n1 50 2\n2 90 2\n", r"column 1, it gives 0, 1, 2.*column 2, it gives 1, 50, 90"),
    ("0,100\n1,105\n2,110\n", r"decimal commas, it gives 0.1, 1.105.*it gives 100, 105"),
    ("set angle,real angle\n0,0.1\n45,44.9\n", "set angle, it gives 0, 45.*gives 0.1, 44.9"),
    ("Angle today\n0 5.5\n1 50\n2 95\n", "heading, it gives 0, 1, 2.*5.5, 50, 95"),
    ("Projection angles\n0 5.5\n15 6\n30 7\n", "heading, it gives 5.5.*title, it gives 0, 15"),
    ("".join(f"{n} {n * 0.4}\n" for n in range(180)), "column 1, it gives 0, 1, 2.*0, 0.4, 0.8"),
    ("-1 7\n0 8.5\n1 20\n", "column 1, it gives -1, 0, 1.*7, 8.5, 20"),
    ("0 1\n1 2\n2 3\n", "column 1, it gives 0, 1, 2.*1, 2, 3"),
    ("Projection angles\n0 5\n1 5.5\n2 6\n", "heading, it gives 5, 5.5.*title, it gives 0, 1"),
    ("angle ring current\n0 -90 5\n1 -45 5\n2 0 5\n", r"ring . current, it gives 0, 1.*-90, -45"),
    ("List of angles\n0 5.5 1\n1 50 2\n2 95 3\n", "ambiguous"),
    ('n,angle\n0,360\n1,720\n2,"1,080"\n', "gives 1.08.*gives 1080"),
    ("index,angle\n0,0,5\n1,45,5\n", "line 2"),
    ("index,angle\n10,\n11,\n12,\n13,\n", "line 2.*no angle under angle"),
    ("index,angle\n0,n/a\n1,45\n2,90\n", "line 2"),
    ("index angle time\n0 0 1\n1 2\n", "line 3.*2 cells under 3"),
    ("index\n0\n1\n2\n3\n", "only a column of counts"),
    ("0\n45\n".encode("utf-16"), "UTF-8"),
])  # fmt: skip
def test_an_unclear_table_names_the_cause(table_of, text, message):
    with pytest.raises(InputError, match=message):
        table_of(text)


@pytest.mark.parametrize("line", ["0\n", "0 "])
def test_too_many_numbers_are_refused(table_of, line):
    with pytest.raises(InputError, match="over 2097152"):
        table_of(line * 2_200_000)


def test_marks_for_thousands(table_of):
    table = table_of("n;angle\n0;720,5\n1;1.080,5\n2;1\xa0440,5\n")
    assert table.values[:, 0].tolist() == [720.5, 1080.5, 1440.5]


def test_a_lone_comma_is_never_misread(table_of):
    seeded, refused = random.Random(0), 0
    for _ in range(300):
        count, first = seeded.choice([12, 90, 180]), seeded.choice([0, 0.25, 0.5, 3, -20])
        if seeded.random() < 0.5:
            step, jitter = seeded.choice([0.5, 1, 1, 1.005, 2]), seeded.choice([0, 0.004, 0.2])
            digits = seeded.randint(1, 4)
            values = [
                round(first + n * step + seeded.gauss(0, jitter), digits) for n in range(count)
            ]
            form = seeded.choice([f"{{:.{digits}f}}", "{:.9g}", "{}"])
            text = "\n".join(form.format(each).replace(".", ",") for each in values)
        else:
            step = seeded.choice([1, 2, 15, 137])
            values = [int(first + n * step) % 360 for n in range(count)]
            text = rows("{n},{a}", values)
        try:
            assert table_of(text).values[:, 0] == pytest.approx(values), text
        except InputError as error:
            assert "decimal commas, it gives" in str(error)
            refused += 1
    assert refused < 45


def test_only_a_corrected_reading_has_a_revision(table_of):
    assert table_of("0,501\n1,499\n2,502\n").revisions
    assert table_of("# angle,time\n0,0.5\n1,0.7\n2,0.9\n").revisions
    assert not table_of("angle,time\n0,0.5\n1,0.7\n2,0.9\n").revisions
    assert not table_of("0,501\n2,499\n4,502\n").revisions
    assert not table_of("0,0\n1,45\n2,90\n").revisions


def test_a_table_sorted_by_angle_is_warned_of(table_of):
    (warning,) = table_of("frame,angle\n0,0.5\n2,45\n1,90\n3,135\n").warnings
    assert "not in the order of its column frame" in warning


@pytest.mark.parametrize("text", [
    "1,-2\n3,4\n",
    "0 1 -2\n1 3 4\n",
    "column,row\n1,-2\n3,4\n",
    "time;Y (px);X (px)\n0,1;-2;1\n0,2;4,0;3\n",
])  # fmt: skip
def test_two_columns(table_of, text):
    assert table_of(text, SHIFTS).values.tolist() == [[1, -2], [3, 4]]


def test_twelve_columns_from_every_kind_of_file(tmp_path, monkeypatch):
    vectors = np.random.default_rng(0).normal(size=(5, 12))
    np.savetxt(tmp_path / "a.txt", vectors, header="source, detector, steps")
    np.savetxt(tmp_path / "a.csv", np.vstack([np.arange(12), vectors]), "%.17g", ",")
    np.save(tmp_path / "a.npy", vectors)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["vectors"] = vectors
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("a.txt", "a.csv", "a.npy", "a.h5::/vectors"):
        np.testing.assert_array_equal(read_table(f"~/{name}", 12).values, vectors)
        with pytest.raises(InputError, match=r"needs 2|must be 2 numbers"):
            read_table(f"~/{name}", 2)
    with pytest.raises(InputError, match=r"a\.h5::/dataset"):
        read_table("~/a.h5", 12)


@pytest.mark.parametrize(("first", "arc"), [(0, 200), (-60, 120), (1, 360), (0, 3.5)])
def test_360_counted_angles_of_any_arc_are_not_taken_for_whole_degrees(table_of, first, arc):
    angles = first + np.arange(360) * arc / 360
    table = table_of("".join(f"{n} {angle}\n" for n, angle in enumerate(angles)))
    np.testing.assert_allclose(table.values[:, 0], angles)
