"""The similarity matrix on its own, without a fit."""

from typing import Any

from dsemiboost.boosting.problem import TableLoader, open_session
from dsemiboost.boosting.settings import resolve_settings
from dsemiboost.classifier import SemiBoostClassifier
from dsemiboost.data.features import validate_table
from dsemiboost.data.source import RowSource, read_sources
from dsemiboost.similarity.base import SimilarityMatrix


def similarity_matrix(X: Any, **parameters: Any) -> SimilarityMatrix:
    """Build the S that `SemiBoostClassifier(**parameters)` would build for X.

    Parameters
    ----------
    X : array, sparse matrix, data frame, Dask array or frame, or zarr array
    **parameters
        Parameters of `SemiBoostClassifier`. With `store`, a later fit with up to 16 classes
        reuses the matrix.

    Returns
    -------
    SimilarityMatrix
        It has `S @ V` and `S.to_dask()`, both lazy and in the row order of X, and `S.facts` on
        how it was built.
    """
    parameters = SemiBoostClassifier(**parameters).get_params(deep=False)
    settings, X = resolve_settings(parameters, has_matrix=False), validate_table(X)
    with open_session(settings, X) as session:
        loader = TableLoader(session, settings, X)
        return loader.load_similarity(read_sources(session, {"X": RowSource.from_data(X)})["X"])
