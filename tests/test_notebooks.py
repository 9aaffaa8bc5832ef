"""The example notebooks, and what a user sees in a real kernel."""

import os
import re
from pathlib import Path

import pytest

from tests.truth import counts_scan, read_volume, write_scan

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One kernel for all the tests, so that the imports are done once."""
    from jupyter_client import AsyncKernelManager
    from jupyter_core.utils import run_sync

    manager, cache = AsyncKernelManager(), str(tmp_path_factory.mktemp("cache"))
    run_sync(manager.start_kernel)(env=os.environ | {"GDSBATCH_CACHE_DIR": cache})
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@pytest.fixture
def execute(kernel, tmp_path):
    """Runs cells of code in `tmp_path`, and returns the outputs of each."""
    import nbformat
    from nbclient import NotebookClient

    def run(*sources, allow_errors=False):
        # No name from an earlier test is left for this one to lean on.
        start = f"import os\nos.chdir({str(tmp_path)!r})\n%reset -f\n%xmode Context"
        cells = [nbformat.v4.new_code_cell(source) for source in (start, *sources)]
        notebook = nbformat.v4.new_notebook(cells=cells)
        client = NotebookClient(notebook, km=kernel, allow_errors=allow_errors)
        try:
            client.execute()
        finally:
            client.kc.stop_channels()
        return [cell.outputs for cell in notebook.cells[1:]]

    return run


def code_of(path):
    import nbformat

    return [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def traceback_of(outputs):
    """Its lines, without colours."""
    return re.sub("\x1b\\[[\\d;]*m", "", "\n".join(outputs[-1].traceback)).splitlines()


@pytest.mark.parametrize("number", range(len(NOTEBOOKS)))
def test_the_notebooks_run_and_write_to_one_folder(execute, tmp_path, number):
    shown = [each.get("data", {}) for cell in execute(*code_of(NOTEBOOKS[number])) for each in cell]
    assert any("image/png" in each for each in shown)
    assert os.listdir(tmp_path) == ["output"]
    if number == 0:
        assert any("<progress" in each.get("text/html", "") for each in shown)


def test_the_first_notebook_takes_a_users_scan_and_leaves_its_volume_and_widget(execute, tmp_path):
    write_scan(tmp_path / "mine.h5", **counts_scan(rows=2))
    first, *rest = code_of(NOTEBOOKS[0])
    move = "tuner.slice.value = 0\nassert not tuner.picture.layout.visibility"
    execute(first.replace("path = None", 'path = "mine.h5"'), *rest, move, "%reset -f")
    assert read_volume(tmp_path / "output/mine-volume.h5").shape == (2, 65, 65)


def test_a_mistake_shows_the_users_line_and_the_message(execute, tmp_path):
    write_scan(tmp_path / "a.h5", **counts_scan())
    mistakes = [
        'recon.open_scan("no.h5")',
        'recon.Scan(np.ones(3), "0:180")',
        'recon.reconstruct("a.h5", "a.h5")',
        'recon.reconstruct("a.h5", centre=3)',
        'recon.preview("a.h5", sweep="center")',
        'recon.tune("a.h5", config="no.toml")',
        'recon.fbp(np.ones((9, 8)), "0:180", filter="sharp")',
        'recon.find_center("a.h5", views="0:900")',
        "recon.Step(None)",
        'gdsbatch.open("no.h5")',
        'gdsbatch.open("a.h5", "/exchange/data")[900]',
        'gdsbatch.create("a.h5", (1, 2, 2), "float32")',
        'gdsbatch.read_ranges("a.h5", [10**12], [1])',
    ]
    _, *shown = execute("import gdsbatch, recon, numpy as np", *mistakes, allow_errors=True)
    for mistake, outputs in zip(mistakes, shown, strict=True):
        place, line, message = traceback_of(outputs)
        assert re.fullmatch(r"Cell In\[\d+\], line 1", place)
        assert line.strip() == mistake
        assert message == f"{outputs[-1].ename}: {outputs[-1].evalue}"
        assert not re.search(r"(^|\s)(--[a-z]|-o\b)", message)


def test_a_bug_or_a_request_for_detail_shows_the_whole_traceback(execute, tmp_path):
    write_scan(tmp_path / "a.h5", **counts_scan())
    _, *shown = execute(
        "import recon",
        'recon.reconstruct("a.h5", center=33, steps=[recon.Step(lambda block, rows: 1 / 0)])',
        'recon.reconstruct("a.h5", centre=3, verbose=True)',
        '%xmode Verbose\nrecon.reconstruct("a.h5", centre=3)',
        allow_errors=True,
    )
    for outputs in shown:
        assert any("api.py" in line for line in traceback_of(outputs))


def test_an_interrupt_says_that_the_work_is_kept(execute, tmp_path):
    write_scan(tmp_path / "a.h5", **counts_scan(rows=200))
    start = """import recon
def stop(block, rows):
    if rows.start > 150:
        raise KeyboardInterrupt
    return block
steps = [recon.Step(stop)]"""
    call = 'recon.reconstruct("a.h5", "b.h5", center=33, memory_limit="2MiB", steps=steps)'
    _, outputs = execute(start, call, allow_errors=True)
    _, line, name, note = traceback_of(outputs)
    assert (line.strip(), name) == (call, "KeyboardInterrupt")
    assert "kept" in note
    assert "/200 slices when stopped" in outputs[0].data["text/plain"]
