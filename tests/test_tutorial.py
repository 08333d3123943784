"""The commands of docs/tutorial.md, as written. Python and dsemiboost run in this process."""

import re
import runpy
import shlex
import subprocess

import pandas as pd
from sklearn.datasets import load_wine

from tests.jobs.support import ROOT, read_predictions, read_summary, run_successfully

COMMAND = re.compile(r".*<<'END'\n(?s:.*?)\nEND\n|.+\n")  # one here-document, or one line


def test_tutorial_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    for command in COMMAND.findall("".join(blocks)):
        program, *arguments = shlex.split(command.partition("\n")[0])
        if program == "dsemiboost":
            run_successfully(*arguments)
        elif program == "python":
            monkeypatch.setattr("sys.argv", arguments)
            runpy.run_path(arguments[0])
        else:
            subprocess.run(command, shell=True, check=True)

    wines, summary = load_wine(), read_summary(tmp_path / "models")
    assert summary["fit"]["labeled"] == len(pd.read_csv("audit.csv")) == 21
    assert summary["fit"]["similarity"]["reused"]
    assert (read_predictions(tmp_path / "models")["prediction"] == wines.target).mean() > 0.9
    confident = pd.read_csv("predictions.csv").dropna(subset="prediction")
    assert 0 < len(confident) < len(wines.target)
    assert (confident["prediction"] == wines.target[confident["id"]]).mean() > 0.95
    assert confident["feature_1"].isin(wines.feature_names).all()
