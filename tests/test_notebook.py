"""The training notebook, in a real kernel, whose event loop is running."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.integration

NOTEBOOK = Path(__file__).parents[1] / "notebooks/train_a_scout.ipynb"
TINY = 'RECIPE = "smoke"\nOVERRIDES = ["steps=1", "sft.epochs=1"]'
# JAX imports `output` wherever it finds Colab's module.
LIKE_COLAB = 'import sys, types\nsys.modules["google.colab"] = types.SimpleNamespace(output=None)'


def test_it_trains_plots_scores_and_locates_as_in_colab(tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    (choice,) = [cell for cell in notebook.cells if cell.source.startswith("RECIPE = ")]
    choice.source = TINY
    notebook.cells.insert(0, nbformat.v4.new_code_cell(LIKE_COLAB))
    NotebookClient(notebook, timeout=500, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 1
    assert "rl step 5/5" in printed and "'bm25/f1/function'" in printed
    assert "bm25 [('decoder.py', 'py_scanstring')]" in printed
