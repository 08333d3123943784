import numpy as np
import pytest
from sklearn.datasets import make_blobs
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.multiclass import OutputCodeClassifier
from sklearn.svm import SVC

from dsemiboost.ensemble.ensemble import Ensemble
from dsemiboost.ensemble.probabilities import predict_class_probabilities
from dsemiboost.reliability.calibration import Calibration

ROW = np.zeros((1, 1))


def make_constant_member(first, second):
    """Return a member that gives every row these odds."""
    codes = np.repeat([0, 1], [first, second])
    return DummyClassifier().fit(codes[:, None], codes)


def test_hard_votes_sum_to_H():
    ensemble = Ensemble(
        [make_constant_member(9, 1), make_constant_member(4, 6)], [0.2, 0.3], 2, soft=False
    )
    assert ensemble.predict_scores(ROW)[0] == pytest.approx([0.4, 0.6])
    assert ensemble.predict(ROW) == [1]
    assert ensemble.truncate_members(1).predict(ROW) == [0]


def test_soft_members_are_averaged_by_alpha():
    ensemble = Ensemble(
        [make_constant_member(9, 1), make_constant_member(4, 6)], [0.2, 0.3], 2, soft=True
    )
    assert ensemble.predict_proba(ROW)[0] == pytest.approx([0.6, 0.4])
    assert np.exp(ensemble.predict_scores(ROW)[0]) == pytest.approx([0.6, 0.4])
    assert ensemble.predict(ROW) == [0]


@pytest.mark.parametrize(("trust", "averaged"), [(1, 0.9), (0.5, 0.62), (0, 0.34)])
def test_low_trust_increases_baseline_weight(trust, averaged):
    ensemble = Ensemble([make_constant_member(9, 1)], [1.0], 2, soft=True)
    corrected = ensemble.apply_corrections(
        make_constant_member(2, 8), trust, np.array([50, 50]), [500, 500]
    )
    assert corrected.predict_proba(ROW)[0, 0] == pytest.approx(0.95 * averaged + 0.025)
    assert (corrected.baseline is None) == (trust == 1)


def test_calibration_replaces_smoothing_and_decides_the_class():
    calibration = Calibration(2.0, np.array([0.1, 1.0]))
    members = [make_constant_member(7, 3)]
    ensemble = Ensemble(members, [0.5], 2, soft=True, smoothing=0.5, calibration=calibration)
    np.testing.assert_allclose(
        ensemble.predict_proba(ROW), calibration.adjust_probabilities(np.array([[0.7, 0.3]]))
    )
    assert ensemble.predict(ROW) == [1]


def test_prior_correction_upweights_minority_class():
    ensemble = Ensemble([make_constant_member(7, 3)], [1.0], 2, soft=True)
    corrected = ensemble.apply_corrections(None, 1, np.array([5, 5]), [485, 5])
    assert corrected.class_factors == pytest.approx([1, 2.5])
    assert corrected.predict(ROW) == [1]


@pytest.mark.parametrize("codes", [[0, 3], [0, 1, 3], [0, 1, 2, 3]])
@pytest.mark.parametrize(
    "learner",
    [
        LogisticRegression(),
        RidgeClassifier(),
        SVC(decision_function_shape="ovo"),
        OutputCodeClassifier(SVC(), code_size=4, random_state=0),
    ],
)
def test_probabilities_cover_all_classes_for_any_learner(learner, codes):
    X, y = make_blobs(60, centers=10 * np.eye(len(codes)), random_state=0)
    y = np.array(codes)[y]
    probabilities = predict_class_probabilities(learner.fit(X, y), X, 4)
    np.testing.assert_array_equal(probabilities.argmax(axis=1), y)
    assert probabilities[:, codes].sum(axis=1) == pytest.approx(1)


@pytest.mark.parametrize("scale", [1, 1000])
def test_logistic_fast_path_equals_predict_proba(scale):
    X, y = make_blobs(60, cluster_std=3, random_state=0)
    learner = LogisticRegression().fit(X.astype(np.float32), y)
    X = scale * X.astype(np.float32)
    assert predict_class_probabilities(learner, X, 3) == pytest.approx(
        learner.predict_proba(X), abs=1e-6
    )


@pytest.mark.parametrize("trust", [0.0, 0.5, 1.0])
def test_unanimous_rows_are_predicted_as_voted(trust):
    X, codes = make_blobs(600, centers=3, cluster_std=3, random_state=0)
    baseline, *members = (LogisticRegression().fit(X[n::30], codes[n::30]) for n in range(4))
    ensemble = Ensemble(members, [0.5, 0.3, 0.2], 3, soft=True)
    ensemble = ensemble.apply_corrections(baseline, trust, np.full(3, 5), [100] * 3)
    votes = np.column_stack([member.predict(X) for member in members])
    unanimous = ensemble.find_unanimous_rows(X, votes)
    assert 0.1 < unanimous.mean() < 1
    np.testing.assert_array_equal(ensemble.predict(X[unanimous]), votes[unanimous, 0])
