import pytest

from benchmarks.page import write_section


def test_a_section_is_rewritten_and_its_neighbours_are_left(tmp_path):
    page, rest = (
        tmp_path / "page.md",
        "<!-- end -->\nProse.\n<!-- P-forms -->\nOld.\n<!-- end -->\n",
    )
    page.write_text(f"<!-- P -->\n{rest}")
    for seconds in (9.0, [2.0, 1.2345, 3.0]):
        write_section(page, "P", [{"name": "A job", "in_seconds": seconds}], "one card")
    table = "| Work | in seconds |\n| --- | --- |\n| A job | 2 (1.23\N{EN DASH}3) |"
    assert page.read_text() == f"<!-- P -->\n\n{table}\n\n`P`: one card.\n\n{rest}"
    with pytest.raises(SystemExit, match="no section for C"):
        write_section(page, "C", [], "")
