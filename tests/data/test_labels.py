import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dsemiboost.data.labels import LabelCoder, count_values, validate_column
from dsemiboost.errors import InputError
from tests.problems import assert_same_model, make_classifier, make_problem

X, y, truth = make_problem(200, n_classes=2)
CLASS_NAMES = np.array(["cat", "dog"], dtype=object)


@pytest.mark.parametrize("marker", [-1, "-1", None, np.nan, pd.NA, ""])
@pytest.mark.parametrize("dtype", [list, object, "string", "category"])
def test_unlabeled_marker_is_not_a_class(dtype, marker):
    labels = [marker if code < 0 else CLASS_NAMES[code] for code in y]
    column = validate_column(labels if dtype is list else pd.Series(labels, dtype=dtype), "y")
    coder = LabelCoder.from_counts([count_values(column)], "auto")
    assert coder.classes.tolist() == ["cat", "dog"]
    np.testing.assert_array_equal(coder.encode_labels(column), y)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (np.where(y < 0, np.nan, y), [0.0, 1.0]),
        (np.ma.masked_array(truth, y < 0), [0, 1]),
        (pd.Series(y + 5, dtype="Int64").mask(y < 0), [5, 6]),
        (pd.Series(y > 0, dtype="boolean").mask(y < 0), [False, True]),
        (np.array([np.nan if code < 0 else CLASS_NAMES[code] for code in y]), ["cat", "dog"]),
    ],
)
def test_classes_keep_their_type(labels, classes):
    model = make_classifier(n_rounds=1).fit(X, labels)
    assert repr(model.classes_.tolist()) == repr(classes)
    assert model.diagnostics_["unlabeled"] == 192


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.full(200, -1), "None of the 200 rows has a label"),
        (np.where(y == 0, 0, np.nan), "only one class"),
        (2 * truth - 1, "only -1 and 1.*unlabeled=None"),
        (np.where(y < 0, np.nan, 2 * y - 1), "both missing values and -1.*unlabeled=None"),
        (X[:, 0], "continuous"),
        (["a", 1] * 100, "int and str"),
        (np.where(y < 0, "None", CLASS_NAMES[y]), "unlabeled='None'"),
        (y.astype(np.uint8), "unlabeled=255"),
        (y.astype(np.uint32), "unlabeled=4294967295"),
        (y[:-1], "X has 200 rows and y has 199"),
    ],
)
def test_invalid_labels_raise_with_cause(labels, message):
    with pytest.raises(InputError, match=message):
        make_classifier().fit(X, labels)


def test_unlabeled_parameter_resolves_ambiguity():
    signs = np.where(y < 0, np.nan, 2 * y - 1)
    assert make_classifier(unlabeled=None).fit(X, signs).classes_.tolist() == [-1, 1]
    model = make_classifier(unlabeled="?").fit(X, np.where(y < 0, "?", CLASS_NAMES[y]))
    assert model.classes_.tolist() == ["cat", "dog"]


def test_class_limit_is_enforced():
    with pytest.raises(InputError, match="limit is 10,000 classes"):
        make_classifier().fit(np.zeros((20_000, 1)), np.arange(20_000))


def test_fully_labeled_fit_equals_base_learner():
    model = make_classifier().fit(X, truth)
    expected = LogisticRegression().fit(X, truth).predict_proba(X)
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-6)
    assert model.diagnostics_["stop_reason"] == "no unlabeled rows"


def test_score_skips_unlabeled_rows_and_counts_unknown_classes_as_errors():
    model = make_classifier().fit(X, y)
    labels = np.r_[model.predict(X[:3]), 7, np.full(196, -1)]
    assert model.score(X, labels) == 0.75
    with pytest.raises(InputError, match="another type"):
        model.score(X, truth.astype(str))
    assert model.score(X, labels, sample_weight=np.r_[1, 1, 1, 7, np.ones(196)]) == 0.3


def test_sample_weight_is_passed_to_learner_or_raises():
    learner = make_pipeline(StandardScaler(), LogisticRegression())
    plain = make_classifier(estimator=learner).fit(X, y)
    assert_same_model(make_classifier(estimator=learner).fit(X, y, np.ones(200)), plain, X)
    weighted = make_classifier(estimator=DummyClassifier(), method="paper", n_rounds=1)
    weighted.fit(X, y, np.where(y < 0, 0.0, 1 + 2 * y))
    np.testing.assert_allclose(weighted.estimators_[0].class_prior_, [0.25, 0.75])
    weighted.fit(X, y, np.where(y < 0, 1e-9, 1 + 2 * y))
    np.testing.assert_allclose(weighted.estimators_[0].class_prior_, [0.25, 0.75], atol=1e-6)
    with pytest.raises(InputError, match=r"KNeighborsClassifier\.fit takes none"):
        make_classifier(estimator=KNeighborsClassifier(1)).fit(X, y, np.ones(200))
    with pytest.raises(InputError, match="zero or more"):
        make_classifier().fit(X, y, -np.ones(200))


def test_class_weight_is_keyed_by_original_labels():
    learner = LogisticRegression(class_weight={1: 9.0, 2: 1.0})
    model = make_classifier(estimator=learner).fit(X, truth + 1)
    np.testing.assert_allclose(model.estimators_[0].coef_, learner.fit(X, truth + 1).coef_)
