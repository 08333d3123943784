import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.naive_bayes import GaussianNB

from dsemiboost import SemiBoostClassifier, load
from dsemiboost.errors import InputError
from dsemiboost.evidence import novelty


@pytest.mark.parametrize("column", ["number", "text"])
def test_unlabeled_class_is_novel_also_after_saving_and_lazily(column, tmp_path, monkeypatch):
    monkeypatch.setattr(novelty, "MAX_TERMS", 200)
    rng = np.random.default_rng(0)
    classes = rng.integers(3, size=400)
    words = rng.integers(15, size=(400, 6)) + 15 * classes[:, None]
    X = pd.DataFrame(
        {
            "number": rng.normal(8 * classes),
            "text": [" ".join(f"w{word}" for word in row) for row in words],
        }
    )
    y = np.where((np.arange(400) < 60) & (classes < 2), classes, -1)
    options = {"similarity_columns": [column], "column_types": {"text": "text"}}
    model = SemiBoostClassifier(GaussianNB(), n_rounds=1, random_state=0, **options)
    scores = model.fit(X[:300], y[:300]).score_novelty(X[300:])
    assert roc_auc_score(classes[300:] == 2, scores) > 0.99

    model.save(tmp_path / "model")
    lazy = load(tmp_path / "model").score_novelty(dd.from_pandas(X[300:], 2))
    assert lazy.name == "novelty"
    assert lazy.compute().to_numpy() == pytest.approx(scores, abs=1e-3)


def test_score_novelty_raises_for_a_fit_without_unlabeled_rows():
    X = np.random.default_rng(0).normal(size=(20, 2))
    model = SemiBoostClassifier(GaussianNB()).fit(X, np.arange(20) % 2)
    with pytest.raises(InputError, match="no novelty scores"):
        model.score_novelty(X)
