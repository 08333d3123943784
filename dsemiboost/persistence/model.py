"""A fitted model as the content of an archive. The keys here are part of the model format."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from dsemiboost.data.features import Features
from dsemiboost.ensemble.conversion import convert_classifier
from dsemiboost.ensemble.ensemble import Ensemble
from dsemiboost.ensemble.portable import PortableClassifier
from dsemiboost.ensemble.predictor import FittedModel, Predictor
from dsemiboost.errors import InputError
from dsemiboost.persistence import archive
from dsemiboost.reliability.calibration import Calibration
from dsemiboost.storage.location import Location

_UNSAVED_PARAMETERS = ("store", "storage_options")  # they can hold credentials


def save_model(file: Location, parameters: Mapping[str, Any], fitted: FittedModel) -> None:
    """Write the classifier's parameters and the fitted model, in the current format."""
    predictor, transduction = fitted.predictor, fitted.transduction
    if transduction is not None:
        codes = pd.Index(predictor.classes).get_indexer(transduction)
        transduction = codes.astype(np.min_scalar_type(len(predictor.classes)))
    content = {
        "parameters": {
            name: _serialize_parameter(value)
            for name, value in parameters.items()
            if name not in _UNSAVED_PARAMETERS
        },
        "classes": predictor.classes,
        "features": predictor.features.to_dict(),
        "ensemble": _serialize_ensemble(predictor.ensemble),
        "history": {name: column.to_numpy() for name, column in fitted.history.items()},
        "diagnostics": fitted.diagnostics,
        "transduction": transduction,
        "extras": dict(fitted.extras),
    }
    archive.write_content(file, content, is_standalone=True)


def load_model(location: Location, trusted: Iterable[Any]) -> tuple[dict[str, Any], FittedModel]:
    """Return the classifier's parameters and the fitted model.

    `location` is a file of any format, or a job's output directory, for its current model.
    """
    file = _locate_current_model(location) if location.is_directory() else location
    content = archive.read_content(file, trusted)
    with archive.report_damage(file):
        if "committee" in content:  # the key of the ensemble in format 1
            features = Features.from_format_1(content["features"])
            ensemble = _deserialize_format_1_ensemble(content)
        else:
            features = Features.from_dict(content["features"])
            ensemble = _deserialize_ensemble(content["ensemble"])
        classes, codes = content["classes"], content["transduction"]
        history = pd.DataFrame(content["history"])
        history.index = pd.RangeIndex(1, len(history) + 1, name="round")
        return content["parameters"], FittedModel(
            Predictor(features, ensemble, classes),
            history,
            content["diagnostics"],
            None if codes is None else classes[codes],
            content.get("extras", {}),
        )


def _locate_current_model(directory: Location) -> Location:
    try:
        index = (directory / "current.json").read_json()
    except FileNotFoundError:
        index = None
    match index:
        case {"current": str(run_id)}:
            return directory / "runs" / run_id / "model.skops"
    raise InputError(
        f"{directory} is a directory without a current model. Name a model file, or the output "
        "directory of `dsemiboost fit` or `run`."
    )


def _serialize_ensemble(ensemble: Ensemble) -> dict[str, Any]:
    return {
        "members": list(ensemble.members),
        "weights": list(ensemble.weights),
        "n_classes": ensemble.n_classes,
        "soft": ensemble.soft,
        "baseline": ensemble.baseline,
        "baseline_weight": ensemble.baseline_weight,
        "class_factors": ensemble.class_factors,
        "smoothing": ensemble.smoothing,
        "calibration": ensemble.calibration and ensemble.calibration.to_arrays(),
        "threshold": ensemble.threshold,
    }


def _deserialize_ensemble(data: dict[str, Any]) -> Ensemble:
    return Ensemble(
        members=data["members"],
        weights=data["weights"],
        n_classes=data["n_classes"],
        soft=data["soft"],
        baseline=data["baseline"],
        baseline_weight=data["baseline_weight"],
        class_factors=data["class_factors"],
        smoothing=data["smoothing"],
        calibration=data["calibration"] and Calibration.from_arrays(data["calibration"]),
        threshold=data.get("threshold"),
    )


def _deserialize_format_1_ensemble(content: dict[str, Any]) -> Ensemble:
    data = content["committee"] | {"calibration": None}
    renamed = {"baseline_weight": "baseline_share", "class_factors": "lift", "smoothing": "doubt"}
    ensemble = _deserialize_ensemble(data | {new: data[old] for new, old in renamed.items()})
    if content["parameters"]["estimator"] is not None:
        return ensemble
    # Format 1 holds the default learner as a scikit-learn pipeline.
    baseline, *members = (
        each if isinstance(each, PortableClassifier | None) else convert_classifier(each)
        for each in [ensemble.baseline, *ensemble.members]
    )
    return replace(ensemble, members=members, baseline=baseline)


def _serialize_parameter(value: Any) -> Any:
    """Return the parameter in a form that survives a round trip."""
    if isinstance(value, BaseEstimator):
        # skops reads every boolean key back as True. Integer keys match the same classes.
        mappings = {
            name: _replace_boolean_keys(each)
            for name, each in value.get_params().items()
            if isinstance(each, dict) or name.endswith(("param_grid", "param_distributions"))
        }
        return deepcopy(value).set_params(**mappings) if mappings else value
    if isinstance(value, Mapping | pd.Series):
        return dict(value.items())
    return list(value) if isinstance(value, pd.Index | range) else value


def _replace_boolean_keys(value: Any) -> Any:
    if isinstance(value, list):
        return [_replace_boolean_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        int(key) if isinstance(key, bool | np.bool_) else key: _replace_boolean_keys(item)
        for key, item in value.items()
    }
