import os
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC

from dsemiboost import load
from dsemiboost.data.features import Features
from dsemiboost.ensemble.ensemble import Ensemble
from dsemiboost.ensemble.predictor import FittedModel, Predictor
from dsemiboost.errors import InputError
from dsemiboost.persistence import archive, objects
from dsemiboost.persistence.model import load_model, save_model
from dsemiboost.reliability.calibration import Calibration
from dsemiboost.storage import Location
from tests.persistence.support import edit_manifest, read_entries
from tests.problems import assert_same_model, make_classifier, make_problem

X, y, truth = make_problem(200)
FRAME = pd.DataFrame(X, columns=list("abcd"))


class ThirdPartyClassifier(LogisticRegression):
    pass


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "learner",
    [
        SVC(),
        GaussianNB(),
        SGDClassifier(),
        LinearDiscriminantAnalysis(),
        KNeighborsClassifier(2),
        MLPClassifier(4, max_iter=5),
        CalibratedClassifierCV(cv=2),
        ensemble.AdaBoostClassifier(n_estimators=2),
        ensemble.GradientBoostingClassifier(n_estimators=2),
        ensemble.HistGradientBoostingClassifier(max_iter=2),
        make_pipeline(
            make_column_transformer((StandardScaler(), make_column_selector("a|b"))),
            SelectKBest(k=1),
            LogisticRegression(),
        ),
    ],
    ids=lambda learner: type(learner).__name__,
)
def test_scikit_learn_learner_loads_without_trusted_types(learner, tmp_path):
    file = Location(tmp_path / "model")
    archive.write_content(file, {"learner": learner.fit(FRAME, truth)}, is_standalone=True)
    actual = archive.read_content(file)["learner"].predict(FRAME)
    np.testing.assert_array_equal(actual, learner.predict(FRAME))


def test_round_trip_keeps_fitted_attributes_and_omits_credentials(tmp_path):
    frame = FRAME.assign(kind=np.where(truth, "p", "q"), day=pd.Timestamp("2024-05-01"))
    labels = np.where(y < 0, None, np.array(list("xyz"))[y])
    model = make_classifier(
        store="memory://name:hunter2@host/store", storage_options={"key": "hunter2"}
    )
    model.fit(frame, labels).save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_same_model(loaded, model, frame)
    pd.testing.assert_frame_equal(loaded.history_, model.history_)
    np.testing.assert_array_equal(loaded.transduction_, model.transduction_)
    assert loaded.diagnostics_ == model.diagnostics_
    assert (loaded.n_rounds, loaded.store, loaded.storage_options) == (3, None, None)
    assert b"hunter2" not in b"".join(read_entries((tmp_path / "model").read_bytes()).values())


def test_calibration_and_extras_round_trip(tmp_path):
    calibration, file = Calibration(2.0, np.array([0.1, 1, 0.5])), Location(tmp_path / "model")
    ensemble = Ensemble([GaussianNB().fit(X, truth)], [1.0], 3, True, calibration=calibration)
    predictor = Predictor(Features.from_table(X), ensemble, np.arange(3))
    save_model(file, {}, FittedModel(predictor, pd.DataFrame(), {}, None, {"folds": np.arange(3)}))
    _, loaded = load_model(file, ())
    np.testing.assert_array_equal(loaded.predictor.predict_proba(X), predictor.predict_proba(X))
    assert loaded.extras["folds"].tolist() == [0, 1, 2]


def test_histogram_boosting_on_categories_loads(tmp_path):
    frame = FRAME.assign(kind=pd.Categorical(truth))
    model = make_classifier(
        estimator=ensemble.HistGradientBoostingClassifier(max_iter=2), n_rounds=1
    )
    model.fit(frame, y).save(tmp_path / "model")
    assert_same_model(load(tmp_path / "model"), model, frame)


def test_third_party_class_loads_only_when_trusted(tmp_path):
    model = make_classifier(estimator=ThirdPartyClassifier()).fit(X, y)
    model.save(tmp_path / "model")
    with pytest.raises(InputError, match=r"trusted=\[.*ThirdPartyClassifier"):
        load(tmp_path / "model")
    assert_same_model(load(tmp_path / "model", trusted=[ThirdPartyClassifier]), model, X)


def test_third_party_function_inside_scikit_learn_class_is_untrusted(tmp_path):
    model = make_classifier().fit(X, y)
    model.estimator = FunctionTransformer(os.getcwd)
    model.save(tmp_path / "model")
    with pytest.raises(InputError, match="getcwd"):
        load(tmp_path / "model")
    assert not objects._is_learner_type("sklearn.ensemble._forest.warn")


def test_failed_save_preserves_existing_file(tmp_path):
    (tmp_path / "model").write_text("old")
    learner = make_pipeline(FunctionTransformer(lambda X: X), LogisticRegression())
    with pytest.raises(InputError, match="lambda"):
        make_classifier(estimator=learner).fit(X, y).save(tmp_path / "model")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_other_files_are_refused(tmp_path):
    (tmp_path / "table.csv").write_text("a,b")
    with pytest.raises(InputError, match="not a dsemiboost model"):
        load(tmp_path / "table.csv")
    with pytest.raises(InputError, match="directory without a current model"):
        load(tmp_path)
    with pytest.raises(InputError, match="Cannot read a model"):
        load(tmp_path / "absent")


def test_default_model_holds_no_scikit_learn_object(tmp_path):
    model = make_classifier(estimator=None, n_rounds=1).fit(FRAME, y)
    model.save(tmp_path / "model")
    assert "content.skops" not in read_entries((tmp_path / "model").read_bytes())
    edit_manifest(tmp_path / "model", **{"scikit-learn": "0.1"})
    assert_same_model(load(tmp_path / "model"), model, FRAME)


def test_file_holds_column_statistics_and_no_training_row(tmp_path):
    make_classifier(n_rounds=1).fit(X, y).save(tmp_path / "model")
    content = b"".join(read_entries((tmp_path / "model").read_bytes()).values())
    is_stored = np.vectorize(
        lambda value: np.float64(value).tobytes() in content or repr(value).encode() in content
    )(X.astype(object))
    percentiles = np.percentile(X, [0, 1, 5, 25, 50, 75, 95, 99, 100], axis=0, method="lower")
    assert set(X[is_stored]) <= set(percentiles.flat)
    assert not is_stored.all(axis=1).any()


def test_function_defined_in_main_module_is_refused_at_save(tmp_path, monkeypatch):
    namespace = {"__name__": "__main__"}
    exec("def double(X): return 2 * X", namespace)
    monkeypatch.setattr(sys.modules["__main__"], "double", namespace["double"], raising=False)
    learner = make_pipeline(FunctionTransformer(namespace["double"]), LogisticRegression())
    model = make_classifier(estimator=learner, n_rounds=1).fit(X, y)
    with pytest.raises(InputError, match=r"__main__\.double, defined in a notebook"):
        model.save(tmp_path / "model")


def test_parameters_keyed_by_booleans_fit_the_same_model_after_loading(tmp_path):
    labels = pd.Series(y > 0, dtype="boolean").mask(y < 0)
    learner = make_pipeline(LogisticRegression(class_weight={False: 3, True: 1}))
    model = make_classifier(estimator=learner, class_prior={False: 0.3, True: 0.7}).fit(X, labels)
    model.save(tmp_path / "model.zip")
    assert_same_model(load(tmp_path / "model.zip").fit(X, labels), model, X)
