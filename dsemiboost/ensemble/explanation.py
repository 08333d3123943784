"""The columns and words that weigh most in each prediction, for any learner.

A feature's contribution is the drop in the predicted class's probability when the feature is
perturbed: a column takes each of its reference values in turn, a word is removed from its text, and
a stored value of a sparse row becomes zero.
"""

from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from dsemiboost.data.text import WORD_PATTERN
from dsemiboost.ensemble.predictor import Predictor
from dsemiboost.reliability.decision import decide_classes
from dsemiboost.rows import Rows, make_spans, take_rows

QUANTILES = np.array([1, 3, 5, 7]) / 8
REFERENCE_ROWS = 1_000  # the training sample from which the quantiles are estimated
MAX_WORDS = 100  # the first distinct words of each text
MAX_CHUNK_VALUES = 250_000  # of the input, explained at a time
_TEXT_WIDTH = 500  # the values that a row with text is assumed to cost

# Takes perturbed rows and the index of each one's original, and returns the probability drops.
type MeasureDrop = Callable[[Rows, np.ndarray], np.ndarray]


class _Contributions(NamedTuple):
    rows: np.ndarray
    features: Any  # one name, or one for each row
    values: np.ndarray


@dataclass(frozen=True)
class ReferenceValues:
    """Four quantiles of each column that the learner reads. Text and sparse input need none."""

    numbers: np.ndarray | None = None  # (quantiles, columns), for an array
    columns: dict[int, pd.Series] | None = None  # by position, for a frame; text is absent

    @classmethod
    def fit(cls, sample: Rows, text_positions: Collection[int] | None) -> Self:
        """Compute them from rows of the selected columns. Free text is inferred if not given."""
        if sparse.issparse(sample):
            return cls()
        if not isinstance(sample, pd.DataFrame):
            return cls(numbers=pd.DataFrame(sample, dtype=float).quantile(QUANTILES).to_numpy())
        columns = {position: column for position, (_, column) in enumerate(sample.items())}
        if text_positions is None:
            text_positions = [p for p, column in columns.items() if _is_free_text(column)]
        others = (position for position in columns if position not in text_positions)
        return cls(columns={position: _compute_quantiles(columns[position]) for position in others})

    def to_dict(self) -> dict[str, Any]:
        """Serialize. Arrow's stream format keeps the types of a frame's columns."""
        if self.columns is None:
            return {"numbers": self.numbers, "columns": None}
        frame = pd.DataFrame({str(position): each for position, each in self.columns.items()})
        stream = pa.ipc.serialize_pandas(frame, preserve_index=False)
        return {"numbers": None, "columns": np.frombuffer(stream, np.uint8)}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        if data["columns"] is None:
            return cls(numbers=data["numbers"])
        frame = pa.ipc.deserialize_pandas(data["columns"].tobytes())
        return cls(columns={int(name): column for name, column in frame.items()})


def fit_reference(sample: Rows, text_positions: Collection[int] | None) -> dict[str, Any] | None:
    """Return serialized reference values, or None if Arrow cannot represent a column's type."""
    try:
        return ReferenceValues.fit(sample, text_positions).to_dict()
    except pa.ArrowException, TypeError:
        return None


def explain_block(
    block: Rows,
    predictor: Predictor,
    reference: ReferenceValues | None,
    n: int,
    considered: Container[str] | None = None,
) -> pd.DataFrame:
    """Return the `n` largest contributions to each row's prediction.

    Parameters
    ----------
    block : array, CSR matrix or DataFrame
        Raw rows.
    predictor : Predictor
    reference : ReferenceValues or None
        None takes the reference values from `block`.
    n : int
    considered : container of str, optional
        The names of the columns to perturb. By default, all.

    Returns
    -------
    DataFrame
        The columns feature_1, contribution_1, feature_2 and so on, by descending magnitude.
    """
    names = np.full((block.shape[0], n), None, object)
    values = np.full(names.shape, np.nan)
    if block.shape[0]:
        X = predictor.features.select_columns(block)
        encoder = predictor.features.encoder
        reference = reference or ReferenceValues.fit(X, encoder.text_positions if encoder else None)
        for span in make_spans(X.shape[0], _count_chunk_rows(X, reference)):
            chunk = take_rows(X, span)
            if contributions := list(
                _measure_contributions(chunk, predictor, reference, considered)
            ):
                _select_largest(contributions, names[span], values[span])
    index = block.index if isinstance(block, pd.DataFrame) else None
    columns = {}
    for rank in range(n):
        columns[f"feature_{rank + 1}"] = pd.array(names[:, rank], "str")
        columns[f"contribution_{rank + 1}"] = values[:, rank]
    return pd.DataFrame(columns, index)


def _is_free_text(column: pd.Series) -> bool:
    is_string = pd.api.types.infer_dtype(column) == "string"
    return is_string and column.nunique() > column.count() / 2


def _compute_quantiles(column: pd.Series) -> pd.Series:
    """Return the quantiles of a column of any type, in that type."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind == "f":
        # Several times faster than pandas, which matters with thousands of columns.
        values = column.to_numpy()
        if len(numbers := values[~np.isnan(values)]):
            return pd.Series(np.quantile(numbers, QUANTILES).astype(values.dtype))
    present = column.dropna() if column.notna().any() else column
    if pd.api.types.is_float_dtype(column):
        return present.quantile(QUANTILES).astype(column.dtype).reset_index(drop=True)
    ranks = (QUANTILES * len(present)).astype(int)
    try:
        ordered = present.sort_values()
    except TypeError, ValueError, NotImplementedError:  # vectors, or mixed types
        ordered = present
    quantiles = ordered.iloc[ranks].reset_index(drop=True)
    is_mixed = quantiles.dtype == object and quantiles.map(type).nunique() > 1
    return quantiles.astype("str") if is_mixed else quantiles


def _count_chunk_rows(X: Rows, reference: ReferenceValues) -> int:
    if sparse.issparse(X):  # each stored value takes a copy of its row
        width = int(np.mean(np.diff(X.indptr).astype(float) ** 2)) // 10
    else:
        has_text = reference.columns is not None and len(reference.columns) < X.shape[1]
        width = X.shape[1] + has_text * _TEXT_WIDTH
    return max(MAX_CHUNK_VALUES // max(width, 1), 1)


def _measure_contributions(
    X: Rows, predictor: Predictor, reference: ReferenceValues, considered: Container[str] | None
) -> Iterator[_Contributions]:
    features = predictor.features
    probabilities = predictor.predict_selected_proba(X)
    codes = decide_classes(probabilities, predictor.ensemble.threshold).codes

    def measure_drop(perturbed: Rows, rows: np.ndarray) -> np.ndarray:
        changed = predictor.predict_selected_proba(perturbed)
        return probabilities[rows, codes[rows]] - changed[np.arange(len(rows)), codes[rows]]

    positions = np.arange(X.shape[1]) if features.used is None else np.array(features.used)
    if isinstance(X, pd.DataFrame) and reference.columns is not None:
        for position, name in enumerate(X.columns):
            if considered is not None and str(name) not in considered:
                continue
            if position in reference.columns:
                yield _perturb_frame_column(X, name, reference.columns[position], measure_drop)
            else:
                yield _remove_words(X, name, measure_drop)
    elif reference.numbers is None or sparse.issparse(X):
        yield _remove_stored_values(sparse.csr_array(X), positions, measure_drop)
    else:
        X = X.astype(np.result_type(X, np.float32))
        for column, values in enumerate(reference.numbers.T):
            name = f"x{positions[column]}"
            if considered is None or name in considered:
                drops = _perturb_array_column(X, column, values, measure_drop)
                yield _Contributions(np.arange(len(X)), name, drops)


def _perturb_array_column(
    X: np.ndarray, column: int, values: np.ndarray, measure_drop: MeasureDrop
) -> np.ndarray:
    values, counts = np.unique(values.astype(X.dtype), return_counts=True)
    rows, choices = np.nonzero(X[:, [column]] != values)
    if not len(rows):
        return np.zeros(len(X))
    perturbed = X[rows]
    perturbed[:, column] = values[choices]
    drops = measure_drop(perturbed, rows) * counts[choices] / counts.sum()
    return np.bincount(rows, drops, len(X))


def _perturb_frame_column(
    X: pd.DataFrame, name: Any, values: pd.Series, measure_drop: MeasureDrop
) -> _Contributions:
    choices, rows = np.divmod(np.arange(len(values) * len(X)), len(X))
    perturbed = X.iloc[rows].reset_index(drop=True)
    perturbed[name] = values.iloc[choices].reset_index(drop=True)
    drops = measure_drop(perturbed, rows).reshape(len(values), -1).mean(axis=0)
    return _Contributions(np.arange(len(X)), str(name), drops)


def _remove_words(X: pd.DataFrame, name: Any, measure_drop: MeasureDrop) -> _Contributions:
    variants = [
        (row, f"{name}: {word}", shortened)
        for row, text in enumerate(X[name])
        if isinstance(text, str)
        for word, shortened in _generate_shortened_texts(text)
    ]
    if not variants:
        return _Contributions(np.arange(0), "", np.zeros(0))
    rows, features, texts = zip(*variants, strict=True)
    perturbed = X.iloc[list(rows)].reset_index(drop=True)
    perturbed[name] = pd.array(texts, "str")
    drops = measure_drop(perturbed, np.array(rows))
    return _Contributions(np.array(rows), np.array(features, object), drops)


def _generate_shortened_texts(text: str) -> Iterator[tuple[str, str]]:
    """Yield each distinct word in lower case, and the text without any occurrence of it."""
    spans_by_word: dict[str, list[int]] = {}
    for match in WORD_PATTERN.finditer(text):
        spans_by_word.setdefault(match[0].lower(), []).extend(match.span())
    for word, spans in list(spans_by_word.items())[:MAX_WORDS]:
        bounds = [0, *spans, len(text)]
        yield word, " ".join(text[a:b] for a, b in zip(bounds[::2], bounds[1::2], strict=True))


def _remove_stored_values(
    X: sparse.csr_array, positions: np.ndarray, measure_drop: MeasureDrop
) -> _Contributions:
    rows = np.repeat(np.arange(X.shape[0]), np.diff(X.indptr))
    if not len(rows):
        return _Contributions(rows, "", np.zeros(0))
    perturbed = X[rows]
    is_removed = perturbed.indices == np.repeat(X.indices, np.diff(perturbed.indptr))
    perturbed.data[is_removed] = 0
    features = np.array([f"x{position}" for position in positions[X.indices]], object)
    return _Contributions(rows, features, measure_drop(perturbed, rows))


def _select_largest(
    contributions: list[_Contributions], names: np.ndarray, values: np.ndarray
) -> None:
    """Fill the (rows, n) arrays `names` and `values`. Rounding noise is left out."""
    rows = np.concatenate([each.rows for each in contributions])
    drops = np.concatenate([each.values for each in contributions])
    features = np.concatenate([np.full(len(c.rows), c.features, object) for c in contributions])
    order = np.lexsort((-np.abs(drops), rows))
    ranks = np.arange(len(order)) - np.searchsorted(rows[order], rows[order])
    is_kept = (ranks < names.shape[1]) & (np.abs(drops[order]) > 1e-12)
    kept = order[is_kept]
    names[rows[kept], ranks[is_kept]] = features[kept]
    values[rows[kept], ranks[is_kept]] = drops[kept]
