import json
import shutil

import numpy as np
import pandas as pd
import pytest

from dsemiboost.jobs.publishing import OUTPUT_FORMAT
from dsemiboost.jobs.summary import RunSummary
from tests.jobs.support import (
    ROOT,
    locate_current_run,
    read_index,
    read_predictions,
    read_summary,
    run_successfully,
)

FORMATS = ROOT / "tests" / "formats"


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("version", range(1, OUTPUT_FORMAT + 1))
def test_released_output_supports_predict_run_and_rollback(version, out):
    shutil.copytree(FORMATS / f"{version}-output", out)
    rows, actual = FORMATS / f"{version}-output-rows.csv", out.with_name("actual.parquet")
    first, expected = read_index(out)["current"], read_predictions(out)
    document = json.loads((locate_current_run(out) / "summary.json").read_text())
    assert RunSummary.from_dict(document).to_dict().items() >= document.items()

    validation = pd.read_csv(rows, dtype=str)[60:]  # unlabeled in training
    validation["kind"] = np.where(validation["size"].astype(float) > 0.75, "dog", "cat")
    validation.to_csv(out.with_name("validation.csv"), index=False)
    flags = ("--label", "kind", "--id", "key", "--validation", out.with_name("validation.csv"))
    flags += ("--learner", "sklearn.linear_model.LogisticRegression", "--n-rounds", 2)
    result = run_successfully("fit", rows, *flags, "--out", out, "--no-report")
    old_accuracy = np.mean(expected["prediction"][60:] == validation["kind"])
    assert read_summary(out)["metrics"]["previous_validation_accuracy"] == old_accuracy
    assert "cannot be loaded" not in result.err
    assert read_index(out)["current"] != first
    assert read_summary(out).keys() >= document.keys()
    run_successfully("rollback", out)
    run_successfully("predict", out, rows, "--out", actual)
    pd.testing.assert_frame_equal(pd.read_parquet(actual)[expected.columns], expected, atol=1e-6)
