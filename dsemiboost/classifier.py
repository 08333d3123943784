"""The scikit-learn estimator."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted

from dsemiboost.data.features import is_lazy
from dsemiboost.ensemble.predictor import FittedModel, Predictor
from dsemiboost.errors import InputError, Setting
from dsemiboost.prediction import apply_predictor, attach_index, explain_rows
from dsemiboost.reliability.out_of_fold import OutOfFold

# Lazy, so that loading a model and predicting with it import no Dask.
lazy from dsemiboost.boosting.fit import fit_model
lazy from dsemiboost.boosting.settings import resolve_settings
lazy from dsemiboost.boosting.validation import score_predictor
lazy from dsemiboost.evidence.novelty import NoveltyScorer
lazy from dsemiboost.persistence.model import load_model, save_model
lazy from dsemiboost.progress import Listener
lazy from dsemiboost.storage import Location


class SemiBoostClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """Improve a classifier with unlabeled rows, by SemiBoost on Dask.

    `fit` runs on the active `distributed.Client`, or else on threads of this process.

    Parameters
    ----------
    estimator : classifier, default=None
        The learner. Its copies are fitted on class codes 0, 1, ... in the order of `classes_`.
    method : {"auto", "paper"}, default="auto"
        "paper" is the published algorithm with its constants. Parameters left at None take
        their value from the method.
    similarity : {"auto", "knn", "rbf", "precomputed"}, default="auto"
        Nearest neighbors, all pairs, or the `similarity_matrix` that `fit` is given.
    n_rounds : int, default=None
        The maximum number of rounds.
    n_neighbors : int, default=10
        For "knn".
    sigma : float, default=None
        The width in exp(-d² / σ²).
    sigma_percentile : float, default=None
        Or else, σ² is a tenth of this percentile of the squared distances.
    tiles : {"auto", "stored", "recomputed"}, default="auto"
        Whether the tiles of an all-pairs S are kept. The result is the same.
    C : float, default=None
        The weight of agreement among unlabeled rows.
    draw : {"weighted", "top"}, default="weighted"
        Draw rows in proportion to their confidence, or take the most confident.
    draw_fraction : float, default=None
        The share of the unlabeled rows in each draw.
    learning_rate : float, default=None
        Shrinks each α.
    class_prior : mapping or sequence, default=None
        The classes' shares of the unlabeled rows, if you know them.
    class_weight : mapping or "balanced", default=None
        Multiplies each class's probability, and so moves the predictions, for any learner.
        "balanced" is the inverse of `class_prior`, or else of the label counts.
    similarity_columns, learner_columns : sequence of names or indices, default=None
        The columns that each of the two reads. None is all.
    column_types : mapping, default=None
        Overrides the inferred type of a column with "number", "date", "time", "category", "text"
        or "ignore". "category" under the name of `y` accepts labels that look misspelled.
    text_model : str or path, default=None
        A sentence-transformers model for free text, as a hub name or a directory. It requires the
        `text` extra. None uses TF-IDF, which needs no download.
    unlabeled : scalar, list or None, default="auto"
        The label that marks a row as unlabeled, as a missing value always does. "auto" is -1
        where that is unambiguous. With None, -1 is a class like any other.
    patience : int, default=None
        With `validation`, stop after this many rounds without a better accuracy.
    store : path or fsspec URL, default=None
        Where S and the checkpoints are kept. A later fit reuses whatever still applies.
    storage_options : mapping, default=None
        For the store's file system.
    verbose : bool, default=True
        Show progress bars in a terminal or notebook, and log to "dsemiboost" elsewhere.
    random_state : int, RandomState or None, default=None
        One seed gives one model, on any cluster and for any chunking of the input.

    Attributes
    ----------
    classes_ : ndarray
    estimators_ : list
        The members, or the learner on the labels alone if no round was kept.
    estimator_weights_ : ndarray
        Their α.
    threshold_ : float or None
        If it is set, as by a job, `predict` gives the second of two classes from this probability.
    input_formats_ : InputFormats
        The date and number formats and the missing markers with which a frame's values are read.
    transduction_ : ndarray, dask array or dask series
        The given or predicted label of each training row. For Dask input it is lazy, and is
        left out of pickles and saved models.
    out_of_fold_ : OutOfFold or None
        The probabilities of the labeled rows from the fit's own cross-validation, if it had one.
    history_ : DataFrame
        By round: α, error, the objective as the round began, pseudo-labels and time.
    diagnostics_ : dict
        The plan, how S was built, what was reused, why the fit stopped, and timings.
    n_features_in_ : int
    feature_names_in_ : ndarray
        If X was a data frame whose column names are all strings.

    References
    ----------
    .. [1] P. K. Mallapragada, R. Jin, A. K. Jain and Y. Liu, "SemiBoost: Boosting for
       Semi-Supervised Learning", IEEE TPAMI 31(11), 2009.
    .. [2] Quách Hải Thọ and Phạm Anh Phương, "Một giải pháp nâng cao hiệu suất phân lớp bằng dữ
       liệu không gán nhãn".

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from dsemiboost import SemiBoostClassifier
    >>> X, classes = make_moons(1000, noise=0.07, random_state=0)
    >>> y = classes.copy()
    >>> y[10:] = -1  # all but ten rows are unlabeled
    >>> model = SemiBoostClassifier(random_state=0).fit(X, y)
    >>> model.score(X, classes) > 0.95
    True
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        method: str = "auto",
        similarity: str = "auto",
        n_rounds: int | None = None,
        n_neighbors: int = 10,
        sigma: float | None = None,
        sigma_percentile: float | None = None,
        tiles: str = "auto",
        C: float | None = None,
        draw: str = "weighted",
        draw_fraction: float | None = None,
        learning_rate: float | None = None,
        class_prior: Mapping[Any, float] | Sequence[float] | None = None,
        class_weight: Mapping[Any, float] | str | None = None,
        similarity_columns: Sequence[Any] | None = None,
        learner_columns: Sequence[Any] | None = None,
        column_types: Mapping[Any, str] | None = None,
        text_model: str | os.PathLike[str] | None = None,
        unlabeled: Any = "auto",
        patience: int | None = None,
        store: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        verbose: bool = True,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.estimator = estimator
        self.method = method
        self.similarity = similarity
        self.n_rounds = n_rounds
        self.n_neighbors = n_neighbors
        self.sigma = sigma
        self.sigma_percentile = sigma_percentile
        self.tiles = tiles
        self.C = C
        self.draw = draw
        self.draw_fraction = draw_fraction
        self.learning_rate = learning_rate
        self.class_prior = class_prior
        self.class_weight = class_weight
        self.similarity_columns = similarity_columns
        self.learner_columns = learner_columns
        self.column_types = column_types
        self.text_model = text_model
        self.unlabeled = unlabeled
        self.patience = patience
        self.store = store
        self.storage_options = storage_options
        self.verbose = verbose
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        similarity_matrix: Any = None,
        validation: tuple[Any, Any] | None = None,
        progress: Listener | None = None,
    ) -> Self:
        """Fit on labeled and unlabeled rows together.

        Parameters
        ----------
        X : array, sparse matrix, data frame, Dask array or frame, or zarr array
            The labeled and the unlabeled rows.
        y : array-like of shape (n_rows,)
            One label for each row, missing or -1 where there is none.
        sample_weight : array-like of shape (n_rows,), default=None
            The learner gets the weight of each row that it is fitted on. Rows of zero weight
            are neither labeled nor drawn.
        groups : array-like of shape (n_rows,), default=None
            Rows with the same value are never split across the folds of held-out labels.
        similarity_matrix : dense or sparse matrix of shape (n_rows, n_rows), default=None
            S, for `similarity="precomputed"`.
        validation : tuple (X, y), default=None
            The model keeps the rounds up to the one that is most accurate on these rows. If
            any are also in X, their labels are withheld from the fit.
        progress : callable, default=None
            Takes each `dsemiboost.progress.Step`, in place of the progress bars.

        Returns
        -------
        self : SemiBoostClassifier
        """
        settings = resolve_settings(self.get_params(deep=False), similarity_matrix is not None)
        return self._set_fitted(
            fit_model(
                settings, X, y, sample_weight, groups, similarity_matrix, validation, progress
            )
        )

    def predict(self, X: Any) -> Any:
        """Predict the class of each row.

        Parameters
        ----------
        X : table in any form that `fit` takes

        Returns
        -------
        labels : array or series of shape (n_rows,)
            A series with the index of X for a data frame, and lazy for Dask and zarr input.
        """
        return self._predict_labels(self._make_predictor(), X)

    def predict_proba(self, X: Any) -> Any:
        """Predict the probability of each class in `classes_`.

        Parameters
        ----------
        X : table in any form that `fit` takes

        Returns
        -------
        probabilities : array of shape (n_rows, n_classes)
            Lazy for Dask and zarr input.
        """
        return apply_predictor(self._make_predictor(), Predictor.predict_proba, X)

    def decision_function(self, X: Any) -> Any:
        """Compute the centered log probabilities, which are H for `method="paper"`.

        Parameters
        ----------
        X : table in any form that `fit` takes

        Returns
        -------
        scores : array of shape (n_rows, n_classes)
            With two classes, only the second class's column, of shape (n_rows,).
        """
        return apply_predictor(self._make_predictor(), Predictor.decision_function, X)

    def score_novelty(self, X: Any) -> Any:
        """Score how unlike every labeled class each row is.

        Parameters
        ----------
        X : table in any form that `fit` takes

        Returns
        -------
        novelty : array of shape (n_rows,)
            The negative log of the label density around the row: about 0 where it is average, and
            2.3 where labels are ten times sparser. Lazy for Dask and zarr input.
        """
        check_is_fitted(self)
        if "novelty" not in self._extras:
            raise InputError(
                t"This model has no novelty scores. Fit it with unlabeled rows, "
                t"{Setting('model.method', 'auto')} and a similarity that is not precomputed."
            )
        scorer = NoveltyScorer.from_dict(self._extras["novelty"], self.text_model)
        scorer = replace(scorer, features=replace(scorer.features, formats=self.input_formats_))
        scores = apply_predictor(scorer, NoveltyScorer.score_block, X)
        return scores.rename("novelty") if hasattr(scores, "rename") else scores

    def explain_predictions(self, X: Any, n: int = 3, columns: Sequence[Any] | None = None) -> Any:
        """Find the columns or words that weigh most in each row's prediction.

        Parameters
        ----------
        X : table in any form that `fit` takes
        n : int, default=3
            The number of features to report for each row.
        columns : sequence of names or indices, default=None
            The columns of a dense X to consider. None is all, and each costs a few predictions.

        Returns
        -------
        explanations : data frame of shape (n_rows, 2 * n)
            `feature_k` is a column's name, or "column: word". `contribution_k` is the drop in the
            predicted class's probability if that column takes typical values, or that word is
            removed. They are ordered by magnitude. Lazy for Dask and zarr input.
        """
        return explain_rows(self._make_predictor(), self._extras.get("reference"), X, n, columns)

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """Predict with the members up to each round in turn.

        Parameters
        ----------
        X : table in any form that `fit` takes

        Yields
        ------
        labels : array or series of shape (n_rows,)
            As from `predict`.
        """
        predictor = self._make_predictor()
        for n_members in range(1, len(self.estimators_) + 1):
            ensemble = predictor.ensemble.truncate_members(n_members)
            yield self._predict_labels(replace(predictor, ensemble=ensemble), X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy on the rows that have a label.

        Parameters
        ----------
        X, y, sample_weight
            In any form that `fit` takes.

        Returns
        -------
        accuracy : float
        """
        return score_predictor(self._make_predictor(), self.unlabeled, X, y, sample_weight)

    def save(
        self, path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
    ) -> None:
        """Write the model to one file, atomically. `dsemiboost.load` reads it back.

        Parameters
        ----------
        path : path or fsspec URL
        storage_options : mapping, default=None
            For the file system of `path`.
        """
        transduction = self.__getstate__().get("transduction_")
        extras = {**self._extras, "input_formats": self.input_formats_.to_dict()}
        predictor = self._make_predictor()
        fitted = FittedModel(predictor, self.history_, self.diagnostics_, transduction, extras)
        save_model(Location(path, storage_options), self.get_params(deep=False), fitted)

    def _set_fitted(self, fitted: FittedModel) -> Self:
        predictor = fitted.predictor
        self._features, self._ensemble = predictor.features, predictor.ensemble
        self._extras, self.classes_ = fitted.extras, predictor.classes
        record = fitted.extras.get("out_of_fold")
        self.out_of_fold_ = None if record is None else OutOfFold.from_arrays(record)
        self.estimators_ = list(predictor.ensemble.members)
        self.estimator_weights_ = np.array(predictor.ensemble.weights)
        self.threshold_ = predictor.ensemble.threshold
        self.input_formats_ = fitted.get_input_formats()
        self.history_, self.diagnostics_ = fitted.history, fitted.diagnostics
        if fitted.transduction is not None:
            self.transduction_ = fitted.transduction
        self.n_features_in_, names = predictor.features.n_columns, predictor.features.names
        self.__dict__.pop("feature_names_in_", None)
        if names and all(isinstance(name, str) for name in names):
            self.feature_names_in_ = np.array(names, dtype=object)
        return self

    def _make_predictor(self) -> Predictor:
        check_is_fitted(self)
        weights = self.estimator_weights_.tolist()
        ensemble = replace(
            self._ensemble, members=self.estimators_, weights=weights, threshold=self.threshold_
        )
        features = replace(self._features, formats=self.input_formats_)
        return Predictor(features.relocate_text_model(self.text_model), ensemble, self.classes_)

    def _predict_labels(self, predictor: Predictor, X: Any) -> Any:
        labels = apply_predictor(predictor, Predictor.predict, X)
        if isinstance(X, pd.DataFrame):
            return attach_index(labels, X.index, self.classes_)
        return labels

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: value for name, value in state.items() if not is_lazy(value)}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        learner = None if self.estimator is None else get_tags(self.estimator).input_tags
        tags.input_tags.sparse = learner is None or learner.sparse
        tags.input_tags.allow_nan = learner is None or learner.allow_nan
        return tags


def load(
    path: str | os.PathLike[str],
    trusted: Iterable[Any] = (),
    storage_options: Mapping[str, Any] | None = None,
) -> SemiBoostClassifier:
    """Read a model that `SemiBoostClassifier.save` wrote. It needs no cluster.

    Parameters
    ----------
    path : path or fsspec URL
        A model file, or a job's output directory, for its current model.
    trusted : iterable of classes, functions or their full names, default=()
        No other code from outside scikit-learn runs.
    storage_options : mapping, default=None
        For the file system of `path`.

    Returns
    -------
    model : SemiBoostClassifier
    """
    parameters, fitted = load_model(Location(path, storage_options), trusted)
    return SemiBoostClassifier(**parameters)._set_fitted(fitted)
