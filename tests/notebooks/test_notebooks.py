import shutil
from pathlib import Path

import pytest

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")

FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def pictures(notebook):
    """For each code cell, whether it shows a picture that needs no script."""
    shown = [[output.get("data", {}) for output in cell.outputs] for cell in code_cells(notebook)]
    return [
        any("image/png" in data or 'src="data:image' in data.get("text/html", "") for data in cell)
        for cell in shown
    ]


def test_there_are_five():
    assert len(NOTEBOOKS) == 5


@each_notebook
def test_it_is_kept_small_and_whole_with_pictures_and_no_local_path(path):
    notebook = nbformat.read(path, as_version=4)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert sum(pictures(notebook)) >= 4 and path.stat().st_size < 500_000
    outputs = [output for cell in cells for output in cell.outputs]
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    for output in outputs:
        text = output.get("text", "") + output.get("data", {}).get("text/plain", "")
        text += output.get("data", {}).get("text/html", "").split("data:image")[0]
        assert not [root for root in ("/tmp/", "/home/", "/work/", "/root/") if root in text]


@each_notebook
def test_it_runs_from_top_to_bottom_and_draws_what_it_was_kept_with(path, tmp_path, monkeypatch):
    shutil.copy(FOLDER / "mmff.py", tmp_path)
    for name in ("TMPDIR", "IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    notebook = nbformat.read(path, as_version=4)
    kept = pictures(notebook)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=500, startup_timeout=200)
    assert pictures(notebook) == kept
    # A display hook that raises leaves an error among the outputs, and the cell goes on.
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    assert not [output for output in outputs if output.output_type == "error"]
