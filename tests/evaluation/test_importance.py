import numpy as np
import pandas as pd
import pytest

from dsemiboost.ensemble.predictor import Predictor
from dsemiboost.evaluation import importance
from tests.problems import make_classifier


@pytest.mark.parametrize("container", [np.asarray, lambda X: pd.DataFrame(X).add_prefix("x")])
def test_wide_table_is_ranked_by_a_bounded_number_of_predictions(container, monkeypatch):
    def count_calls(predictor, X):
        calls.append(len(X))
        return predict(predictor, X)

    X, y = np.random.default_rng(0).normal(size=(200, 60)), np.arange(200) % 2
    X[:, 47] += 4 * y
    X[:, 3] = 0
    model = make_classifier().fit(container(X), y)
    calls, predict = [], Predictor.predict_selected_proba
    monkeypatch.setattr(Predictor, "predict_selected_proba", count_calls)
    monkeypatch.setattr(importance, "MAX_EXPLAINED_COLUMNS", 5)
    assert next(iter(importance.rank_features(model, container(X), y, 3))) == "x47"
    assert len(calls) == 1 + 5
