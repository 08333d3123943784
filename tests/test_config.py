import inspect

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import StackingClassifier
from sklearn.svm import SVC

from dsemiboost import SemiBoostClassifier
from dsemiboost.config import ClassifierParameters, validate_parameters
from dsemiboost.errors import InputError


def validate(**parameters):
    given = SemiBoostClassifier(**parameters).get_params(deep=False)
    return validate_parameters(given, has_matrix=False)


def test_declaration_matches_classifier_signature():
    signature = inspect.signature(SemiBoostClassifier).parameters
    declared = {name: field.default for name, field in ClassifierParameters.model_fields.items()}
    assert declared == {name: parameter.default for name, parameter in signature.items()}


def test_numpy_scalars_become_python_scalars():
    parameters = validate(n_rounds=np.int64(3), C=np.float32(0.5), sigma=2)
    assert [type(parameters[name]) for name in ("n_rounds", "C", "sigma")] == [int, float, int]


@pytest.mark.parametrize(
    "parameters",
    [
        {"class_prior": pd.Series({"a": 0.25, "b": 0.75})},
        {"class_prior": np.array([0.25, 0.75], np.float32)},
        {"class_prior": {np.int64(0): 1, np.int64(1): np.int64(3)}},
        {"class_prior": (1, 3)},
        {"similarity_columns": pd.Index(["a", "b"])},
        {"learner_columns": range(3)},
        {"estimator": StackingClassifier([("svc", SVC())])},
    ],
)
def test_valid_value_is_returned_unchanged(parameters):
    [(name, value)] = parameters.items()
    assert validate(**parameters)[name] is value


def test_one_error_names_every_invalid_parameter():
    with pytest.raises(InputError) as raised:
        validate(n_rounds="3", class_prior="a", similarity_columns="a", storage_options="secret")
    lines = str(raised.value).splitlines()[1:]
    names = {line.split("`")[1] for line in lines}
    assert names == {"n_rounds", "class_prior", "similarity_columns", "storage_options"}
    assert len(lines) == len(names)
    assert "secret" not in str(raised.value)
