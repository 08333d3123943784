import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from dsemiboost.ensemble.conversion import convert_classifier
from dsemiboost.errors import InputError
from dsemiboost.persistence import archive
from dsemiboost.storage import Location
from tests.persistence.support import edit_arrays, edit_manifest, read_entries, zip_entries
from tests.problems import make_problem

X, _, y = make_problem(200)

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
ARRAYS = numpy_strategies.arrays(st.sampled_from(["i2", "f4", "?", "U3", "M8[s]"]), (2, 1))
PLAIN_DATA = st.recursive(
    SCALARS | ARRAYS | ARRAYS.map(lambda array: array[0, 0]),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(SCALARS, inner),
    max_leaves=8,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.zip"


def write_learner(path, learner):
    archive.write_content(Location(path), {"learner": learner}, is_standalone=True)


def read_learner(path):
    return archive.read_content(Location(path))["learner"]


@given(PLAIN_DATA)
def test_plain_data_round_trips_with_its_types(value):
    file = Location("memory://plain-data.zip")
    archive.write_content(file, {"value": value})
    assert "content.skops" not in read_entries(file.read_bytes())
    assert repr(archive.read_content(file)["value"]) == repr(value)


def test_object_arrays_and_sparse_arrays_round_trip(path):
    labels = np.array(["a", 1, None, ("b", 2)], object)
    archive.write_content(Location(path), {"labels": labels, "matrix": sparse.csr_array(np.eye(3))})
    content = archive.read_content(Location(path))
    assert content["labels"].tolist() == labels.tolist()
    np.testing.assert_array_equal(content["matrix"].toarray(), np.eye(3))


@pytest.mark.parametrize("learner", [GaussianNB(), LogisticRegression()])
def test_learner_that_reproduces_its_probes_loads_under_another_version(learner, path):
    write_learner(path, learner.fit(X, y))
    edit_manifest(path, **{"scikit-learn": "0.1"})
    loaded = read_learner(path)
    assert type(loaded) is type(learner)
    np.testing.assert_array_equal(loaded.predict_proba(X), learner.predict_proba(X))


def test_learner_whose_predictions_drift_names_the_version_to_install(path, monkeypatch):
    write_learner(path, GaussianNB().fit(X, y))
    edit_manifest(path, **{"scikit-learn": "0.1"})
    original = GaussianNB.predict_proba
    monkeypatch.setattr(GaussianNB, "predict_proba", lambda self, X: original(self, X * 1.001))
    with pytest.raises(InputError, match=r"Install scikit-learn==0\.1"):
        read_learner(path)


def test_linear_model_whose_class_changed_is_migrated(path, monkeypatch):
    learner = LogisticRegression().fit(X, y)
    expected = learner.predict_proba(X)
    write_learner(path, learner)
    edit_manifest(path, **{"scikit-learn": "0.1"})
    monkeypatch.setattr(LogisticRegression, "decision_function", lambda self, X: self.new_field)
    np.testing.assert_allclose(read_learner(path).predict_proba(X), expected)


def test_learner_without_probes_loads_only_under_the_saved_version(path):
    frame = pd.DataFrame({"color": np.array(["red", "green", "blue"])[y]})
    write_learner(path, make_pipeline(OneHotEncoder(), LogisticRegression()).fit(frame, y))
    np.testing.assert_array_equal(read_learner(path).predict(frame), y)
    edit_manifest(path, **{"scikit-learn": "0.1"})
    with pytest.raises(InputError, match=r"OneHotEncoder cannot be verified.*scikit-learn==0\.1"):
        read_learner(path)


@pytest.mark.parametrize(
    ("learner", "field"),
    [
        (RandomForestClassifier(2), "left_child"),
        (RandomForestClassifier(2), "feature"),
        (HistGradientBoostingClassifier(max_iter=1), "right"),
        (HistGradientBoostingClassifier(max_iter=1), "feature_idx"),
    ],
)
def test_out_of_range_index_in_scikit_learn_tree_is_refused(learner, field, path):
    def alter_root(array):
        if array.dtype.names:
            array[field][0] = 10**6

    write_learner(path, learner.fit(X, y))
    edit_arrays(path, alter_root)
    with pytest.raises(InputError, match="a tree"):
        read_learner(path)


@pytest.mark.parametrize("value", [-1, -7, 100])
def test_out_of_range_index_in_any_array_of_portable_tree_is_refused(value, path):
    learner = convert_classifier(RandomForestClassifier(2, random_state=0).fit(X, y))
    forest = learner.operations[0].to_dict()
    for name in ("features", "leaf_sizes", "leaf_columns"):

        def alter_first(array, original=forest[name]):
            if np.array_equal(array, original):
                array[0] = value

        write_learner(path, learner)
        edit_arrays(path, alter_first)
        with pytest.raises(InputError, match="damaged"):
            read_learner(path)


def test_altered_array_fails_its_checksum(path):
    archive.write_content(Location(path), {"weights": np.ones(3)})
    edit_arrays(path, lambda array: array.fill(2), update_checksums=False)
    with pytest.raises(InputError, match="checksum"):
        archive.read_content(Location(path))


@pytest.mark.parametrize("is_nested", [False, True])
def test_file_that_expands_past_the_limit_is_refused(is_nested, path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_EXPANDED_BYTES", 100_000)
    payload = bytes(1_000_000)
    if is_nested:
        payload = zip_entries({"schema.json": payload}, zipfile.ZIP_DEFLATED)
    entries = {"manifest.json": json.dumps({"format": 1}), "content.skops": payload}
    path.write_bytes(zip_entries(entries, zipfile.ZIP_DEFLATED))
    with pytest.raises(InputError, match=r"expands from .* limit .* 100,000 bytes"):
        archive.read_content(Location(path))


def test_highly_compressible_content_is_written_within_the_limit(path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_EXPANDED_BYTES", 100_000)
    archive.write_content(Location(path), {"zeros": np.zeros(100_000)})
    assert archive.read_content(Location(path))["zeros"].shape == (100_000,)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"format": 99, "dsemiboost": "9.0"}, "Install dsemiboost 9.0"),
        ({"format": 1, "scikit-learn": "0.1"}, "Install scikit-learn==0.1"),
        ([], "not a dsemiboost model"),
    ],
)
def test_unreadable_file_names_the_cause(manifest, message, path):
    path.write_bytes(zip_entries({"manifest.json": json.dumps(manifest), "content.skops": b"?"}))
    with pytest.raises(InputError, match=message):
        archive.read_content(Location(path))
