import zipfile

import nbformat
import pytest
from nbclient import NotebookClient

from tests.analysis.helpers import EXAMPLE

pytestmark = pytest.mark.integration

# Colab's upload dialogue, on a machine that has neither this package nor a JAX that works.
LIKE_COLAB = """
import sys, types
from pathlib import Path
sys.modules["jax"] = None
sys.meta_path[:] = [
    finder
    for finder in sys.meta_path
    if "__editable__" not in str(getattr(finder, "__module__", ""))
]
sys.path[:] = [folder for folder in sys.path if not (Path(folder) / "codescout_jax").exists()]
files = types.SimpleNamespace(upload=lambda: {"project.zip": b""})
sys.modules["google.colab"] = types.SimpleNamespace(files=files)
"""


def execute(folder, before="", after=""):
    notebook = nbformat.read(EXAMPLE.with_name("reward_curves.ipynb"), as_version=4)
    notebook.cells = [
        nbformat.v4.new_code_cell(before),
        *notebook.cells,
        nbformat.v4.new_code_cell(after),
    ]
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 2
    return outputs[-1]["text"]


def test_the_notebook_runs_in_a_checkout():
    assert execute(EXAMPLE.parent, after="print(runs[0].path.resolve())").strip() == str(
        EXAMPLE.resolve()
    )


def test_the_notebook_runs_from_an_uploaded_archive(tmp_path):
    root = EXAMPLE.parents[1]
    with zipfile.ZipFile(tmp_path / "project.zip", "w") as archive:
        for folder in ("codescout_jax", "sandboxes", "notebooks"):
            for path in (root / folder).rglob("*"):
                if "__pycache__" not in path.parts:
                    archive.write(path, "project-main" / path.relative_to(root))
    assert str(tmp_path) in execute(tmp_path, LIKE_COLAB, "print(analysis.__file__)")
