import re
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell

NOTEBOOK = Path(__file__).parents[2] / "pipelines" / "quickstart.ipynb"

# Like Jupyter's interrupt button, this signals the kernel's process group, which is its own.
INTERRUPTED_FIT = """
import os, signal, time
from dsemiboost import SemiBoostClassifier

def send_interrupt(step):
    if step.phase == "Rounds":
        os.killpg(os.getpid(), signal.SIGINT)
        time.sleep(30)

worker_ids = client.run(os.getpid)
try:
    SemiBoostClassifier(random_state=0).fit(X, y, progress=send_interrupt)
except KeyboardInterrupt:
    print("The fit was interrupted.")
"""
WORKER_CHECK = "assert client.run(os.getpid) == worker_ids"


def test_quickstart_runs_and_its_cluster_survives_an_interrupt(tmp_path, monkeypatch):
    monkeypatch.delenv("DASK_SCHEDULER_ADDRESS", raising=False)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    first_fit = next(i for i, cell in enumerate(notebook.cells) if ".fit(" in cell.source)
    notebook.cells.insert(first_fit, new_code_cell(INTERRUPTED_FIT))
    notebook.cells.insert(-1, new_code_cell(WORKER_CHECK))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = str([cell.get("outputs") for cell in notebook.cells])
    assert "The fit was interrupted." in outputs
    accuracies = re.findall(r"(?:unlabeled rows|more labels): ([\d.]+)%", outputs)
    assert 88 < float(accuracies[0]) < float(accuracies[1])
    flipped_row = re.search(r"row (\d+) is wrong", outputs)[1]
    assert f"<td>{flipped_row}</td><td>7</td><td>0</td>" in outputs
    assert "Warning" not in outputs
