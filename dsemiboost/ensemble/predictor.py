"""A fitted model: the ensemble with its feature encoding and its classes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dsemiboost.data.features import Features, check_finite
from dsemiboost.data.input_formats import InputFormats
from dsemiboost.ensemble.ensemble import Ensemble
from dsemiboost.errors import InputError
from dsemiboost.rows import Rows


@dataclass(frozen=True)
class Predictor:
    """All that a worker needs to predict. Its methods take one block of raw rows."""

    features: Features
    ensemble: Ensemble
    classes: np.ndarray

    def predict(self, block: Rows) -> np.ndarray:
        if not block.shape[0]:
            return self.classes[:0]
        return self.classes[self._apply_ensemble(self.ensemble.predict, block)]

    def predict_proba(self, block: Rows) -> np.ndarray:
        return self._apply_ensemble(self.ensemble.predict_proba, block)

    def predict_selected_proba(self, selected: Rows) -> np.ndarray:
        """As `predict_proba`, for rows that `features.select_columns` has returned."""
        encoder = self.features.encoder
        return self.ensemble.predict_proba(encoder.transform(selected) if encoder else selected)

    def decision_function(self, block: Rows) -> np.ndarray:
        H = self._apply_ensemble(self.ensemble.predict_scores, block)
        H -= H.mean(axis=1, keepdims=True)
        return H[:, 1] if len(self.classes) == 2 else H

    def _apply_ensemble(self, method: Callable[[Rows], np.ndarray], block: Rows) -> np.ndarray:
        if not block.shape[0]:
            return np.empty((0, len(self.classes)))
        X = self.features(block)
        try:
            return method(X)
        except ValueError as error:
            check_finite(self.features.select_columns(block))  # its error names the column
            raise InputError(f"The learner failed: {error}") from error


class FittedModel(NamedTuple):
    """Everything that a fit produces, and that a model file holds."""

    predictor: Predictor
    history: pd.DataFrame
    diagnostics: dict[str, Any]
    transduction: Any
    extras: Mapping[str, Any] = frozendict()  # plain data of other stages, saved as it is

    def get_input_formats(self) -> InputFormats:
        """Return the stored formats, or else those that the fit inferred."""
        features = self.predictor.features
        if "input_formats" in self.extras:
            return InputFormats.from_dict(self.extras["input_formats"])
        if features.encoder and features.used_names:
            return InputFormats.from_encoder(features.encoder, features.used_names)
        return InputFormats()
