"""The declaration of the classifier's parameters and of a table's reading options.

Each is one typed field. Its validation, its key in a job file, its flag and the flag's help all
derive from that field. `dsemiboost.jobs.config` declares the remaining keys of a job the same way.
This module imports no numerical library, so that settings are validated before those load.
"""

import os
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    field_validator,
    model_validator,
)
lazy import numpy as np
lazy from sklearn.base import is_regressor

from dsemiboost.errors import InputError, Setting
from dsemiboost.options import Section, declare_option, parse_settings


def _convert_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _wrap_string(value: Any) -> Any:
    return (value,) if isinstance(value, str | os.PathLike) else value


def _convert_collection(value: Any) -> Any:
    """Convert an array, index or series to the built-in container that pydantic validates."""
    if hasattr(value, "items"):
        return dict(value.items())
    return _convert_sequence(value)


def _convert_sequence(value: Any) -> Any:
    return list(value) if isinstance(value, Collection) and not isinstance(value, str) else value


PathString = Annotated[str, BeforeValidator(_convert_path)]
Strings = Annotated[tuple[PathString, ...], BeforeValidator(_wrap_string)]
Columns = Annotated[list[Any], BeforeValidator(_convert_sequence)]
ClassShares = Annotated[dict[Any, float] | list[float], BeforeValidator(_convert_collection)]
ClassWeights = Annotated[dict[Any, float], BeforeValidator(_convert_collection)]
ColumnType = Literal["number", "date", "time", "category", "text", "ignore"]
FileFormat = Literal["csv", "parquet", "excel", "jsonl", "zarr", "delta"]


class Source(Section):
    """A table in one or more files, with the options to read it.

    Only `path` is required for files that are not ambiguous. docs/files.md lists the options.
    """

    path: Strings = declare_option(
        ...,
        "files, directories, globs or URLs",
        "DATA",
        is_positional=True,
        is_path=True,
        min_length=1,
    )
    label: str | None = declare_option(None, "the labels, empty where a row has none", "COLUMN")
    id: str | None = declare_option(
        None, "the row identifier; copied to the predictions and never a feature", "COLUMN"
    )
    labels: Strings = declare_option(
        (),
        "a file or directory of ids and labels; later ones correct earlier",
        "FILE",
        is_path=True,
    )
    group: str | None = declare_option(
        None, "rows with one value in this column stay in one fold; never a feature", "COLUMN"
    )
    format: FileFormat | None = declare_option(None, "the file format (default: by extension)")
    ignore: Strings = declare_option((), "exclude this column", "COLUMN")
    text: Strings = declare_option((), "read this column as strings, as written", "COLUMN")
    numbers: Strings = declare_option((), "read this column as numbers, without $ or %", "COLUMN")
    missing: Strings = declare_option((), "an additional marker of missing values", "TEXT")
    lowercase: bool = declare_option(False, "convert strings and labels to lower case")
    partition_columns: Strings = declare_option(
        (), "use these name=value directories as a feature, although they are dates", "COLUMN"
    )
    sheet: str | None = declare_option(
        None, "the worksheet of a workbook (default: the only one with data)", "NAME"
    )
    fill_missing_chunks: bool = declare_option(
        False, "read the absent chunks of a zarr array as its fill value"
    )
    separator: str | None = declare_option(
        None, "the CSV separator, or 'tab' or 'space' (default: detected)", "CHARACTER"
    )
    header: bool | None = declare_option(
        None, "whether a CSV file names its columns; if not, they are column1, column2, ..."
    )
    header_rows: int | None = declare_option(
        None, "rows in the header, such as 2 with a row of units", ge=1
    )
    skip_rows: int | None = declare_option(None, "lines above the table (default: detected)", ge=0)
    skip_footer: int | None = declare_option(None, "lines below the table, such as totals", ge=0)
    encoding: str = declare_option("utf-8", "the text encoding, such as cp1252", "NAME")
    decimal: Literal[".", ","] | None = declare_option(
        None, "the decimal mark (default: detected)", "MARK"
    )
    thousands: Literal[",", ".", " ", "'"] | None = declare_option(
        None, "the mark that groups digits", "MARK"
    )
    date_format: str | None = declare_option(
        None, "the strptime format of dates that are not ISO 8601", "FORMAT"
    )
    storage_options: dict[str, Any] = declare_option(
        {}, "fsspec options, such as an S3 endpoint", flag=False, repr=False
    )

    @field_validator("labels", mode="before")
    @classmethod
    def _accept_no_labels(cls, labels: Any) -> Any:
        return () if labels is None else labels

    @field_validator("separator")
    @classmethod
    def _parse_separator(cls, separator: str | None) -> str | None:
        if separator is None:
            return None
        separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(separator, separator)
        if len(separator.encode()) != 1 or separator in '"\r\n':
            raise ValueError("Input should be one ASCII character, 'tab' or 'space'")
        return separator

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError("Input should be an encoding such as utf-8 or cp1252") from None
        return encoding

    @model_validator(mode="after")
    def _check_number_marks(self) -> Self:
        if self.decimal and self.decimal == self.thousands:
            raise InputError(
                t"{Setting('data.decimal')} and {Setting('data.thousands')} must differ"
            )
        return self


class DataParameters(Section):
    """The classifier's parameters that its validation of the data uses."""

    unlabeled: Any = declare_option(
        "auto", "the label that marks a row as unlabeled, or None; auto is -1", "VALUE"
    )
    column_types: dict[Any, ColumnType] | None = declare_option(
        None,
        "read a column as number, date, time, category or text, or ignore it",
        "NAME=TYPE",
        flag="column-type",
    )


class MethodParameters(DataParameters):
    """The classifier's parameters that a job sets under the same names, in `[model]`."""

    method: Literal["auto", "paper"] = declare_option("auto", "paper is the published algorithm")
    similarity: Literal["auto", "knn", "rbf", "precomputed"] = declare_option(
        "auto", "nearest neighbors or all pairs", "{auto,knn,rbf}"
    )
    similarity_columns: Columns | None = declare_option(
        None, "compare rows by this column", "COLUMN"
    )
    learner_columns: Columns | None = declare_option(
        None, "pass this column to the learner", "COLUMN"
    )
    text_model: PathString | None = declare_option(
        None, "a sentence-transformers model for free text: a hub name or a directory", "NAME"
    )
    n_rounds: int | None = declare_option(None, "the maximum number of boosting rounds", ge=1)
    patience: int | None = declare_option(
        None, "stop after this many rounds with no gain on the validation rows", ge=1
    )
    class_prior: ClassShares | None = declare_option(
        None, "a class's known share of the unlabeled rows", "CLASS=SHARE"
    )
    class_weight: Literal["balanced"] | ClassWeights | None = declare_option(
        None, "multiply a class's probability by this weight, or 'balanced'", "CLASS=WEIGHT"
    )
    n_neighbors: int = declare_option(10, "neighbors of each row, for knn", ge=1)
    sigma: float | None = declare_option(None, "the kernel width in exp(-d^2 / sigma^2)", gt=0)
    sigma_percentile: float | None = declare_option(
        None, "sigma^2 is a tenth of this percentile of the squared distances", gt=0, le=100
    )
    tiles: Literal["auto", "stored", "recomputed"] = declare_option(
        "auto", "whether the tiles of an all-pairs S are stored"
    )
    C: float | None = declare_option(None, "the weight of agreement among unlabeled rows", ge=0)
    draw: Literal["weighted", "top"] = declare_option(
        "weighted", "draw rows in proportion to their confidence, or the most confident"
    )
    draw_fraction: float | None = declare_option(
        None, "the share of the unlabeled rows in each draw", gt=0, le=1
    )
    learning_rate: float | None = declare_option(None, "shrinks each round's weight", gt=0, le=1)

    @model_validator(mode="after")
    def _check_conflicts(self) -> Self:
        if self.sigma is not None and self.sigma_percentile is not None:
            raise InputError(
                t"Set {Setting('model.sigma')} or {Setting('model.sigma_percentile')}, not both"
            )
        is_graph_given = self.similarity == "precomputed"
        if self.class_prior is not None and (self.method == "paper" or is_graph_given):
            raise InputError(
                t"{Setting('model.class_prior')} requires {Setting('model.method', 'auto')} "
                t"and a similarity that is computed from the features"
            )
        return self


class ClassifierParameters(MethodParameters):
    """All parameters of `SemiBoostClassifier`. A job derives these last ones from other keys."""

    estimator: Any = None
    store: Any = None
    storage_options: Mapping[str, Any] | None = None
    verbose: Any = True
    random_state: Any = None

    @field_validator("estimator")
    @classmethod
    def _check_estimator(cls, estimator: Any) -> Any:
        if estimator is not None and not _is_classifier_instance(estimator):
            raise ValueError(
                f"Input should be an instance of a scikit-learn classifier; got {estimator!r}"
            )
        return estimator


def validate_parameters(given: Mapping[str, Any], has_matrix: bool) -> dict[str, Any]:
    """Validate the classifier's parameters.

    Parameters
    ----------
    given : mapping
        The result of `get_params(deep=False)`.
    has_matrix : bool
        Whether `fit` received a `similarity_matrix`.

    Returns
    -------
    dict
        `given`, with NumPy scalars converted to Python's, which a JSON manifest can hold.
    """
    parameters = {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in given.items()
    }
    parse_settings(ClassifierParameters, parameters, table="model", strict=True)
    if has_matrix != (parameters["similarity"] == "precomputed"):
        raise InputError(
            t"{Setting('model.similarity', 'precomputed')} and "
            t"fit(X, y, similarity_matrix=S) require each other. Give both or neither."
        )
    return parameters


def _is_classifier_instance(estimator: Any) -> bool:
    if isinstance(estimator, type):
        return False
    # An unfitted meta-estimator, such as StackingClassifier, may have `predict` only on its class.
    has_methods = all(
        hasattr(estimator, name) or hasattr(type(estimator), name)
        for name in ("fit", "predict", "get_params")
    )
    return has_methods and not (hasattr(estimator, "__sklearn_tags__") and is_regressor(estimator))
