"""The documented use of scikit-learn's threshold and calibration wrappers."""

import re
from pathlib import Path

import numpy as np

MANUAL = Path(__file__).parents[2] / "docs" / "notebooks.md"


def test_documented_wrappers_work_on_a_fitted_model(model, moons):
    X, y, truth = moons
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)
    names = {"model": model, "X_val": X[y.isna()], "y_val": truth[y.isna()]}
    exec(next(block for block in blocks if "FrozenEstimator" in block), names)
    expected = np.where(model.predict_proba(X)[:, 1] >= 0.2, "upper", "lower")
    assert names["sensitive"].predict(X).tolist() == expected.tolist()
    assert names["recalibrated"].score(X, truth) >= model.score(X, truth) - 0.01
