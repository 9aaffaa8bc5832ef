import math
import shutil
from pathlib import Path

from PIL import Image

from benchmarks.page import fill_tables, plot_peers

PAGE = """Prose | with a bar.

| Work | Peer | seconds | times as fast | on |
| --- | --- | --- | --- | --- |
| A job | Theirs | {} | {} | {} |
| Another | Theirs | 7 | 8 | T4 |

| Name | seconds |
| --- | --- |
| A job | 5 |
"""


def test_a_result_fills_its_own_row_and_leaves_the_rest(tmp_path):
    (page := tmp_path / "page.md").write_text(PAGE.format(9, 9, "T4"))
    result = {"name": "A job", "seconds": [2.0, 1.2345, 3.0], "not_shown": 1}
    fill_tables(page, [result | {"times_as_fast_as_them": [math.nan] * 3}, {"name": "New"}], "H200")
    assert page.read_text() == PAGE.format("2 (1.23\N{EN DASH}3)", "not run", "H200")


def test_the_manuals_page_can_be_filled_and_plotted(tmp_path):
    page = Path(shutil.copy(Path(__file__).parent.parent / "docs" / "performance.md", tmp_path))
    fill_tables(page, [{"name": "L-kernel", "times_as_fast_as_ASTRA": 123.0}], "A card")
    assert "| 123 | A card |" in page.read_text()
    plot_peers(page, tmp_path / "peers.png")
    assert Image.open(tmp_path / "peers.png").height > 200
