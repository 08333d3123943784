import numpy as np
import pytest
from sklearn.datasets import make_blobs
from sklearn.metrics import recall_score
from sklearn.neighbors import KNeighborsClassifier

from dsemiboost import SemiBoostClassifier
from dsemiboost.errors import InputError

X, CODES = make_blobs([540, 60], centers=[[0, 0], [1.5, 1.5]], random_state=0)
TRUTH = np.array(["ham", "spam"], object)[CODES]
Y = np.where(np.arange(600) < 200, TRUTH, None)


def fit_model(class_weight, **parameters):
    learner = KNeighborsClassifier(15)  # it takes no weights of its own
    model = SemiBoostClassifier(learner, class_weight=class_weight, n_rounds=1, random_state=0)
    return model.set_params(**parameters).fit(X, Y)


def test_class_weight_multiplies_the_odds_and_raises_recall():
    equal, weighted, balanced = map(fit_model, [{"spam": 1}, {"spam": 4}, "balanced"])
    odds = [np.divide(*model.predict_proba(X).T[::-1]) for model in (equal, weighted, balanced)]
    assert odds[1] == pytest.approx(4 * odds[0])
    assert odds[2] == pytest.approx(np.sum(Y == "ham") / np.sum(Y == "spam") * odds[0])
    held_out = [np.divide(*model.out_of_fold_.probabilities.T[::-1]) for model in (equal, weighted)]
    assert held_out[1] == pytest.approx(4 * held_out[0], rel=1e-5)
    recalls = [recall_score(TRUTH, m.predict(X), pos_label="spam") for m in (equal, balanced)]
    assert recalls[1] > recalls[0] + 0.2
    assert balanced.transduction_[200:].tolist() == balanced.predict(X[200:]).tolist()


def test_class_weight_moves_the_scores_of_the_paper_method():
    equal, weighted = (fit_model({"spam": weight}, method="paper") for weight in (1, 1e4))
    assert np.all(weighted.decision_function(X) > equal.decision_function(X))
    assert set(weighted.predict(X)) == set(weighted.transduction_[200:]) == {"spam"}


@pytest.mark.parametrize("class_weight", [{"eggs": 2}, {"spam": -1}, "even"])
def test_fit_raises_on_invalid_class_weight(class_weight):
    with pytest.raises(InputError, match="class_weight"):
        fit_model(class_weight)
