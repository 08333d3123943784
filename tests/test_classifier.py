import pickle
import warnings

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_moons
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from dsemiboost import SemiBoostClassifier
from dsemiboost.errors import InputError
from tests.problems import assert_same_model, keep_labels, make_classifier, make_problem

X, y, truth = make_problem()
MINUS_ONE = {"check_classifiers_classes": "it uses -1 as a class, which here means unlabeled"}


@parametrize_with_checks(
    [SemiBoostClassifier(), SemiBoostClassifier(LogisticRegression(tol=1e-10), method="paper")],
    expected_failed_checks=lambda _: MINUS_ONE,
)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_unlabeled_rows_improve_accuracy_on_moons():
    X, truth = make_moons(1_000, noise=0.07, random_state=1)
    y, learner = keep_labels(truth, 5), KNeighborsClassifier(1)
    assert learner.fit(X[y >= 0], y[y >= 0]).score(X, truth) < 0.95
    assert make_classifier(estimator=learner).fit(X, y).score(X, truth) > 0.98


@pytest.mark.parametrize("method", ["auto", "paper"])
def test_outputs_are_consistent(method):
    model = make_classifier(method=method).fit(X, y)
    labels, probabilities = model.predict(X), model.predict_proba(X)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-6)
    np.testing.assert_array_equal(probabilities.argmax(axis=1), labels)
    np.testing.assert_array_equal(model.decision_function(X).argmax(axis=1), labels)
    np.testing.assert_array_equal(model.transduction_, np.where(y < 0, labels, y))
    np.testing.assert_array_equal(model.history_["alpha"], model.estimator_weights_)


def test_transduction_equals_prediction_with_threshold():
    X, truth = make_moons(600, noise=0.2, random_state=0)
    y = keep_labels(truth, 10)
    model = make_classifier(
        estimator=FixedThresholdClassifier(LogisticRegression(), threshold=0.7)
    ).fit(X, y)
    np.testing.assert_array_equal(model.transduction_, np.where(y < 0, model.predict(X), y))


def test_staged_predictions_equal_shorter_fits():
    stages = list(make_classifier().fit(X, y).staged_predict(X))
    np.testing.assert_array_equal(
        stages, [make_classifier(n_rounds=n).fit(X, y).predict(X) for n in (1, 2, 3)]
    )


def test_works_as_last_pipeline_step():
    pipeline = make_pipeline(StandardScaler(), make_classifier()).fit(X, y)
    scaled = StandardScaler().fit_transform(X)
    np.testing.assert_array_equal(
        pipeline.predict(X), make_classifier().fit(scaled, y).predict(scaled)
    )


def test_dask_predictions_are_lazy_and_keep_index():
    frame = pd.DataFrame(X, pd.Index([f"row{n:03}" for n in range(500)]), list("abcd"))
    model = make_classifier().fit(frame, np.where(y < 0, None, np.array(list("xyz"))[y]))
    lazy = dd.from_pandas(frame, chunksize=50)
    kept = lazy[lazy.index >= "row120"]  # leaves empty partitions
    expected = pd.DataFrame(model.predict_proba(frame), frame.index, list("xyz"))[120:]
    pd.testing.assert_frame_equal(
        model.predict_proba(kept).compute(), expected, check_index_type=False
    )
    assert model.predict(kept).compute().to_dict() == model.predict(frame[120:]).to_dict()

    unreadable = da.zeros((9, 4)).map_blocks(lambda _: 1 / 0, meta=np.empty((0, 4)))
    assert model.predict_proba(unreadable).shape == (9, 3)


def test_large_model_is_sent_once(client):
    model = make_classifier().fit(X, y)
    model.estimators_[0].padding = np.random.default_rng(0).random(2_500_000)
    for rows in (
        da.from_array(X, (25, -1)),
        dd.from_array(X, chunksize=25),
    ):
        predictions = model.predict(rows)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Sending large graph")
            np.testing.assert_array_equal(predictions.compute(), model.predict(X))


def test_pickle_omits_lazy_transduction():
    model = make_classifier().fit(da.from_array(X, 100), y)
    copy = pickle.loads(pickle.dumps(model))
    assert isinstance(model.transduction_, da.Array)
    assert not hasattr(copy, "transduction_")
    assert_same_model(copy, model, X)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"method": "best"}, "method.* 'auto' or 'paper'; got 'best'"),
        ({"n_rounds": 0}, "n_rounds.* greater than or equal to 1; got 0"),
        ({"sigma": np.inf}, "sigma.* finite number"),
        ({"draw_fraction": 10}, "draw_fraction.* less than or equal to 1"),
        ({"estimator": LogisticRegression}, "an instance"),
        ({"estimator": LinearRegression()}, "classifier"),
        ({"similarity": "precomputed"}, "similarity_matrix"),
        ({"sigma": 1, "sigma_percentile": 1}, "not both"),
        ({"class_prior": {0: 0.5, 1: 0.5}}, "one positive share for each"),
        ({"random_state": -1}, "random_state"),
    ],
)
def test_invalid_parameter_is_named(parameters, message):
    with pytest.raises(InputError, match=message):
        make_classifier(**parameters).fit(X, y)
