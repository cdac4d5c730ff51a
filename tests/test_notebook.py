"""The example notebook runs in a real kernel, and its results are shown as tables."""

import nbformat
from nbclient import NotebookClient

from tests.conftest import ROOT


def test_the_notebook_runs(tmp_path, monkeypatch):
    for name in ("TMPDIR", "IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "examples/quickstart.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]
    _, drafted, trained, evaluated, predicted, ranked = (
        one[-1].data["text/html"] for one in outputs
    )
    assert "item_id_history" in drafted
    assert "AUC" in trained
    assert "device" in evaluated
    assert "probability" in predicted
    assert ranked.count("<tr") == 6
    assert not [one for cell in outputs for one in cell if one.get("name") == "stderr"]
