"""The space in which rows are compared: scaled, narrow and float32. It never sees a label."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd
lazy from dask_ml.preprocessing import MinMaxScaler

from dsemiboost.ensemble.defaults import MAX_TABLE_COLUMNS
from dsemiboost.rows import Rows, make_spans, take_rows

MAX_DIMENSIONS = 64  # wider data is projected
COMPONENTS = 50
FIT_VALUES = 4_000_000  # a table is fitted on about this many values
CACHE_VALUES = 250_000  # and transformed in runs of rows that stay in the CPU's cache
SAME_UNITS_RATIO = 6  # columns whose ranges are this close keep their relative scale
HEAVY_TAIL_RATIO = 15  # the largest deviation over the typical one; about 6 for a Gaussian
MIN_NOISE_COLUMNS = 10
MIN_NOISE_FLATNESS = 0.7  # the lowest decile of the eigenvalues over their median
MIN_SIGNAL_RATIO = 3  # the largest eigenvalue over their median
MIN_NOISE_GAIN = 0.1  # of an axis's variance
TRIMMED_FRACTION = 0.001  # of a column's values at each end, and at least one
MIN_TRIMMED_ROWS = 10
OUTLIER_MARGIN = 2  # a value this many trimmed ranges beyond the trimmed range is an outlier


@dataclass(frozen=True)
class TableEmbedding:
    """Center the columns, clip outliers, compress heavy tails, then scale and project.

    Any columns beyond those of `center` are a text embedding, and are appended unchanged.
    """

    center: np.ndarray
    bounds: np.ndarray  # the lowest and the highest deviation from `center`, as two rows
    heavy: np.ndarray  # positions of the heavy-tailed columns
    tail_scales: np.ndarray  # the deviation at which each of those turns from linear to logarithmic
    basis: np.ndarray
    n_text_columns: int = 0

    @property
    def n_dimensions(self) -> int:
        return self.basis.shape[1] + self.n_text_columns

    def transform(self, block: Rows) -> np.ndarray:
        """Map the rows of a dense or CSR block to C-contiguous float32 points."""
        points = np.empty((block.shape[0], self.n_dimensions), np.float32)
        n_columns, n_axes = self.basis.shape
        for span in make_spans(len(points), 1 + CACHE_VALUES // block.shape[1]):
            rows = _to_dense(take_rows(block, span))
            deviations = _subtract_center(rows[:, :n_columns], self.center)
            np.clip(deviations, *self.bounds, out=deviations)
            deviations[:, self.heavy] = np.arcsinh(deviations[:, self.heavy] / self.tail_scales)
            np.matmul(deviations, self.basis, out=points[span, :n_axes])
            points[span, n_axes:] = rows[:, n_columns:]
        return points

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the stored form, which `restore_embedding` reads."""
        return {
            "center": self.center,
            "bounds": self.bounds,
            "heavy": self.heavy,
            "tail_scales": self.tail_scales,
            "basis": self.basis,
            "text_columns": np.array([self.n_text_columns]),
        }


@dataclass(frozen=True)
class DocumentEmbedding:
    """Latent semantic analysis: wide sparse rows are compared by angle in their main topics."""

    columns: np.ndarray  # those that the sample uses
    basis: np.ndarray

    @property
    def n_dimensions(self) -> int:
        return self.basis.shape[1]

    def transform(self, block: Rows) -> np.ndarray:
        """Map the rows of a dense or CSR block to C-contiguous float32 points."""
        points = _damp_counts(block)[:, self.columns] @ self.basis
        return normalize(points) if len(points) else points

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the stored form, which `restore_embedding` reads."""
        return {"columns": self.columns, "basis": self.basis}


type Embedding = TableEmbedding | DocumentEmbedding


def fit_embedding(sample: Rows, seed: int, n_text_columns: int = 0) -> Embedding:
    """Choose the space from a sample of rows, dense or CSR. Missing values are allowed.

    The last `n_text_columns` are a text embedding. The others get the same total variance.
    """
    n_rows, n_columns = sample.shape
    if sparse.issparse(sample) and n_columns > MAX_TABLE_COLUMNS:
        return _fit_documents(sample, seed)
    chosen = np.random.default_rng(seed).permutation(n_rows)[: max(FIT_VALUES // n_columns, 500)]
    rows = _to_dense(take_rows(sample, np.sort(chosen)))
    if not n_text_columns:
        return _fit_table(rows, seed)
    table, text = np.hsplit(rows, [-n_text_columns])
    if not table.size:
        empty = np.empty((2, 0), np.float32)
        return TableEmbedding(empty[0], empty, np.arange(0), empty[0], empty[:0], n_text_columns)
    embedding = _fit_table(table, seed)
    ratio = (text.var(axis=0).sum() or 1) / (embedding.transform(table).var(axis=0).sum() or 1)
    basis = embedding.basis * math.sqrt(ratio)
    return replace(embedding, basis=basis, n_text_columns=n_text_columns)


def restore_embedding(arrays: Mapping[str, np.ndarray]) -> Embedding:
    """Read the result of `to_arrays`."""
    if "columns" in arrays:
        return DocumentEmbedding(arrays["columns"], arrays["basis"])
    center, bounds, heavy = arrays["center"], arrays["bounds"], arrays["heavy"]
    tail_scales, n_text_columns = arrays["tail_scales"], arrays["text_columns"].item()
    return TableEmbedding(center, bounds, heavy, tail_scales, arrays["basis"], n_text_columns)


def _fit_table(table: np.ndarray, seed: int) -> TableEmbedding:
    ordered = np.sort(table.T.astype(np.result_type(table, np.float32), order="C"))
    counts = (~np.isnan(ordered)).sum(axis=1)
    center = np.nan_to_num(_take_median(ordered, 0, counts))
    bounds = _find_outlier_bounds(ordered, counts, center)
    deviations = _subtract_center(table, center)
    deviations[(deviations < bounds[0]) | (deviations > bounds[1])] = 0
    ranges = np.ptp(deviations, axis=0)

    heavy = _find_heavy_tailed(deviations)
    sizes = np.abs(deviations[:, heavy])
    tail_scales = 2 * np.median(sizes, axis=0) + sizes.mean(axis=0) / 2
    deviations[:, heavy] = np.arcsinh(deviations[:, heavy] / tail_scales)

    scale = _fit_unit_range(deviations) * (ranges > 0)
    if _have_same_units(ranges):
        scale *= ranges / ranges.max()
    if len(scale) <= MAX_DIMENSIONS:
        basis = scale[:, None] * _fit_noise_filter(deviations * scale)
        return TableEmbedding(center, bounds, heavy, tail_scales, basis)
    deviations -= deviations.mean(axis=0)
    basis = scale[:, None] * _fit_principal_axes(deviations * scale, seed)
    return TableEmbedding(center, bounds, heavy, tail_scales, basis)


def _find_outlier_bounds(ordered: np.ndarray, counts: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Bound the deviations of each sorted column, which has `counts` values that are not NaN."""
    n_trimmed = np.ceil(TRIMMED_FRACTION * counts).astype(int) * (counts >= MIN_TRIMMED_ROWS)
    ends = ordered[np.arange(len(ordered)), [n_trimmed, counts - 1 - n_trimmed]]
    low, high = _subtract_center(ends, center)
    # A column that is constant once trimmed, such as a rare category, has no range of its own.
    margins = OUTLIER_MARGIN * np.where(high > low, high - low, (high - low).max() or np.inf)
    return np.stack([low - margins, high + margins])


def _fit_noise_filter(rows: np.ndarray) -> np.ndarray:
    """Return a square matrix that attenuates isotropic noise, or the identity if there is none.

    Such noise shows as a flat lower half of the covariance's spectrum, below a few large
    eigenvalues. Its variance is then subtracted along every principal axis.
    """
    identity = np.eye(rows.shape[1], dtype=np.float32)
    if min(rows.shape) < MIN_NOISE_COLUMNS:
        return identity
    variances, axes = np.linalg.eigh(np.cov(rows.T))
    lowest, noise, median = np.quantile(variances, [0.1, 0.25, 0.5])
    is_flat = lowest > MIN_NOISE_FLATNESS * median > 1e-6 * variances[-1]
    if not (is_flat and variances[-1] > MIN_SIGNAL_RATIO * median):
        return identity
    gains = np.maximum(1 - noise / np.maximum(variances, noise), MIN_NOISE_GAIN)
    return ((axes * np.sqrt(gains)) @ axes.T).astype(np.float32)


def _fit_documents(sample: Rows, seed: int) -> DocumentEmbedding:
    documents = normalize(_damp_counts(sample))
    columns = np.union1d(documents.indices, [0])  # one column at least, even if all are empty
    return DocumentEmbedding(columns, _fit_principal_axes(documents[:, columns], seed))


def _find_heavy_tailed(deviations: np.ndarray) -> np.ndarray:
    """Columns whose extremes dwarf their typical non-zero deviation, like amounts and counts."""
    sizes = np.sort(np.abs(deviations.T, order="C"))
    typical = _take_median(sizes, (sizes == 0).sum(axis=1), len(deviations))
    return np.flatnonzero(sizes[:, -1] > HEAVY_TAIL_RATIO * typical)


def _have_same_units(ranges: np.ndarray) -> bool:
    """Whether the columns look like pixels or embeddings, where rescaling amplifies noise."""
    varying = ranges[ranges > 0]
    return len(varying) > 0 and bool(
        varying.max() <= SAME_UNITS_RATIO * np.quantile(varying, 0.1, method="lower")
    )


def _fit_unit_range(table: np.ndarray) -> np.ndarray:
    """Scale by range: a standard deviation would blow up rare categories and pixels."""
    return MinMaxScaler().fit(table).scale_.astype(np.float32)


def _fit_principal_axes(rows: Rows, seed: int) -> np.ndarray:
    axes = randomized_svd(rows, min(COMPONENTS, *rows.shape), n_iter=3, random_state=seed)[2]
    return np.ascontiguousarray(axes.T, dtype=np.float32)


def _take_median(
    ordered: np.ndarray, start: np.ndarray | int, stop: np.ndarray | int
) -> np.ndarray:
    """The lower median of `row[start:stop]` for each sorted row."""
    return ordered[np.arange(len(ordered)), (start + stop - 1) // 2]


def _subtract_center(table: np.ndarray, center: np.ndarray) -> np.ndarray:
    """`table - center` in float32, with NaN as zero. Narrowing follows the subtraction."""
    precision = np.result_type(table, np.float32)
    with np.errstate(over="ignore"):  # an outlier beyond float32 is clipped later
        deviations = np.subtract(table, center, dtype=precision).astype(np.float32, copy=False)
    if table.dtype.kind == "f":
        np.copyto(deviations, 0, where=np.isnan(deviations))
    return deviations


def _to_dense(rows: Rows) -> np.ndarray:
    return rows.toarray() if sparse.issparse(rows) else rows


def _damp_counts(rows: Rows) -> sparse.csr_array:
    """A float32 copy in which large counts grow logarithmically and NaN is zero."""
    damped = sparse.csr_array(rows, dtype=np.float32, copy=True)
    damped.data = np.arcsinh(np.nan_to_num(damped.data))
    return damped
