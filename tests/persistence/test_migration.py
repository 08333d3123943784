"""The samples of format 1 were written under scikit-learn 1.9.1, and of format 2 under 1.10."""

import functools
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from dsemiboost import load
from dsemiboost.errors import InputError
from dsemiboost.persistence import archive
from dsemiboost.storage import Location
from tests.persistence.support import FORMATS, edit_arrays

pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")

RELEASED = FORMATS / "1-released"


@functools.cache
def read_learners():
    return archive.read_content(Location(FORMATS / "1-learners.zip"))


@pytest.mark.parametrize("name", ["default", "default-wide", "forest", "linear"])
def test_released_model_predicts_as_saved_at_any_input_size(name, tmp_path):
    rows = pd.read_parquet(RELEASED / "rows.parquet")
    expected = np.load(RELEASED / "probabilities.npz")[name]
    model = load(RELEASED / f"{name}.zip")
    model.save(tmp_path / "model.zip")
    rows = rows[model.feature_names_in_]
    for index in (np.arange(1), np.arange(60_000 // rows.shape[1] + 160) % 160):
        np.testing.assert_allclose(
            model.predict_proba(rows.iloc[index]), expected[index], atol=1e-6
        )
    resaved = load(tmp_path / "model.zip")
    np.testing.assert_array_equal(resaved.predict_proba(rows), model.predict_proba(rows))
    assert repr(clone(resaved)) == repr(model)


@pytest.mark.parametrize("method", ["auto", "paper"])
def test_format_1_model_with_encoded_columns_predicts_as_saved(method):
    rows = pd.read_csv(FORMATS / "1-rows.csv", parse_dates=["day"])
    actual = load(FORMATS / f"1-{method}.zip").predict_proba(rows)
    np.testing.assert_allclose(actual, rows.filter(like=f"{method}_"), atol=1e-6)


@pytest.mark.parametrize("name", ["table", "text", "linear"])
def test_format_2_model_predicts_as_saved(name):
    rows = pd.read_csv(FORMATS / "2-rows.csv", parse_dates=["day"])
    actual = load(FORMATS / f"2-{name}.zip").predict_proba(rows)
    np.testing.assert_allclose(actual, rows.filter(like=f"{name}_"), atol=1e-6)


def test_released_output_directory_loads_as_its_current_model():
    [predictions] = (FORMATS / "1-output").glob("runs/*/predictions.parquet")
    actual = load(FORMATS / "1-output").predict_proba(pd.read_csv(FORMATS / "1-output-rows.csv"))
    np.testing.assert_allclose(actual, pd.read_parquet(predictions).iloc[:, 2:], atol=1e-6)


def test_trees_linear_models_scalers_and_pipelines_predict_as_saved():
    cases = {name: case for name, case in read_learners().items() if name != "parameters"}
    assert len(cases) == 22
    for name, case in cases.items():
        learner, X = case["learner"], case["X"]
        np.testing.assert_allclose(
            learner.predict_proba(X), case["probabilities"], atol=1e-9, err_msg=name
        )
        np.testing.assert_array_equal(learner.predict(X), case["predictions"], err_msg=name)


def test_estimator_parameter_is_rebuilt_with_current_parameter_names():
    pipeline = read_learners()["parameters"]["estimator"]
    assert (pipeline[-1].alpha, pipeline[-1].l1_ratio, pipeline[-1].solver) == (0.25, 1, "saga")
    assert pipeline.fit([[0], [1], [5], [6]], [0, 0, 1, 1]).predict([[7]]) == [1]


def test_format_1_round_checkpoint_is_readable():
    checkpoint = archive.read_content(Location(FORMATS / "1-round.zip"))
    assert checkpoint["alpha"] > 0
    assert checkpoint["member"].predict([[0, 0, 0, 0], [8, 0, 0, 8]]).tolist() == [0, 2]


def test_unverifiable_format_1_learner_names_the_version_to_install():
    with pytest.raises(InputError, match=r"SVC cannot be verified.*scikit-learn==1\.9\.1"):
        load(FORMATS / "1-kernel-svm.zip")


@pytest.mark.parametrize(
    ("field", "value"), [("left_child", 10**6), ("right_child", 0), ("feature", 10**6)]
)
def test_altered_format_1_tree_is_refused(field, value, tmp_path):
    def alter_root(array):
        if array.dtype.names:
            array[field][0] = value

    path = shutil.copy(RELEASED / "forest.zip", tmp_path / "model.zip")
    edit_arrays(path, alter_root)
    with pytest.raises(InputError, match="a tree"):
        load(path)
