from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("number", range(5))
def test_the_notebooks_run_and_leave_nothing(tmp_path, number):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(NOTEBOOKS[number], 4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [each.get("data", {}) for cell in notebook.cells for each in cell.get("outputs", ())]
    assert any("image/png" in each for each in shown)
    assert not list(tmp_path.iterdir())
    if number == 0:
        assert any("<progress" in each.get("text/html", "") for each in shown)
