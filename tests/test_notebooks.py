import os
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One kernel for all the notebooks, so that the imports are done once."""
    from jupyter_client import AsyncKernelManager
    from jupyter_core.utils import run_sync

    manager, cache = AsyncKernelManager(), str(tmp_path_factory.mktemp("cache"))
    run_sync(manager.start_kernel)(env=os.environ | {"GDSBATCH_CACHE_DIR": cache})
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@pytest.mark.parametrize("number", range(5))
def test_the_notebooks_run_and_leave_nothing(kernel, tmp_path, number):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(NOTEBOOKS[number], 4)
    # No name from an earlier notebook is left for this one to lean on.
    start = f"import os\nos.chdir({str(tmp_path)!r})\n%reset -f"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(start))
    client = NotebookClient(notebook, km=kernel)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()
    shown = [each.get("data", {}) for cell in notebook.cells for each in cell.get("outputs", ())]
    assert any("image/png" in each for each in shown)
    assert not list(tmp_path.iterdir())
    if number == 0:
        assert any("<progress" in each.get("text/html", "") for each in shown)
