"""Free text: its detection, its TF-IDF features, and their latent semantic analysis (LSA).

A text's terms are its words, its pairs of adjacent words, and the character n-grams of each
whitespace-separated token. Terms are hashed, so workers need no shared vocabulary to count them.
The hash functions are part of the model format.
"""

import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import linalg, sparse
from sklearn.utils import murmurhash3_32

from dsemiboost.rows import make_spans, stack_rows

LSA_COMPONENTS = 128
MAX_TERMS = 2**17  # the most frequent terms are kept
_LARGE_TABLE_ROWS = 100_000
_BUCKETS = 2**20  # for each of the three term families
_BATCH_CHARACTERS = 2**20  # bounds the temporary memory of counting
_LSA_OVERSAMPLES, _LSA_ITERATIONS = 10, 2
_LSA_BATCH_COLUMNS = 72  # their values for all texts stay in the CPU cache
_MIN_LSA_VARIANCE = 1e-6  # relative to the first component; less is rounding noise
_LSA_VALUES = 2_000_000  # the stored values from which the components are estimated
_NGRAM_TOKENS = 100  # a long text has enough words; only its first tokens give n-grams
_CACHED_TOKENS = 2**15  # at most 25 MB in each process
_MAX_CACHED_LENGTH = 32  # characters; longer tokens seldom recur
_FAMILY_WEIGHTS = np.array([1.0, 1.0, 0.5], np.float32)  # words, n-grams, word pairs

# One character of Han, kana or Hangul carries about as much as three letters.
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff"
_UNSPACED_LETTERS = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Burmese, Khmer
_IDEOGRAPH_RUN = re.compile(f"([{_IDEOGRAPHS}]+)")
# Not \W, which would split words at the combining vowel signs of Indic scripts.
_SEPARATORS = r"\s!-/:-@\[-`{-~\u2010-\u205e\u3000-\u303f"
_WORD = re.compile(f"[^{_SEPARATORS}]+")
# Words, and in scripts without spaces, runs of characters of about the length of a word.
WORD_PATTERN = re.compile(
    f"[{_IDEOGRAPHS}]{{1,2}}|[{_UNSPACED_LETTERS}]{{1,4}}"
    f"|[^{_SEPARATORS}{_IDEOGRAPHS}{_UNSPACED_LETTERS}]+"
)


def find_words(text: str) -> tuple[str, ...]:
    """Return the words of `text`, without single letters and codes that contain digits."""
    words = WORD_PATTERN.findall(text)
    return tuple(w for w in words if len(w.encode()) > 1 and not any(map(str.isdigit, w)))


def estimate_term_count(text_length: int) -> int:
    """Estimate the stored TF-IDF values of a text with `text_length` characters."""
    return min(3 * text_length, 10 * _NGRAM_TOKENS + text_length // 4)


@dataclass(frozen=True)
class TermWeights:
    """The hashed terms that a model uses, with their inverse document frequencies."""

    buckets: np.ndarray  # ascending
    idf: np.ndarray

    @classmethod
    def fit(cls, texts: pa.Array) -> Self:
        """Keep the terms that occur in at least two of `texts`."""
        frequencies = np.zeros(len(_FAMILY_WEIGHTS) * _BUCKETS, np.int64)
        for batch in _split_batches(texts):
            frequencies += np.bincount(_count_terms(batch).indices, minlength=len(frequencies))
        buckets = np.flatnonzero(frequencies > 1)
        buckets = np.sort(buckets[np.argsort(-frequencies[buckets], kind="stable")[:MAX_TERMS]])
        idf = 1 + np.log((1 + len(texts)) / (1 + frequencies[buckets]))
        return cls(buckets.astype(np.int32), idf.astype(np.float32))

    @property
    def width(self) -> int:
        return len(self.buckets)

    def transform(self, texts: pa.Array) -> sparse.csr_array:
        """Return the TF-IDF of each text, with unit L2 norm. A null text is a row of zeros."""
        return stack_rows(list(self.transform_batches(texts)))

    def transform_batches(self, texts: pa.Array) -> Iterator[sparse.csr_array]:
        """Yield the rows of `transform` in consecutive batches of bounded size."""
        for batch in _split_batches(texts):
            yield self._weight_counts(_count_terms(batch, self.buckets))

    def to_dict(self) -> dict[str, Any]:
        return {"buckets": self.buckets, "idf": self.idf}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        return cls(data["buckets"], data["idf"])

    @cached_property
    def _families(self) -> np.ndarray:
        return self.buckets // _BUCKETS

    def _weight_counts(self, counts: sparse.csr_array) -> sparse.csr_array:
        """Normalize each term family separately, so that the many n-grams do not outweigh words."""
        rows = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
        families = self._families[counts.indices]
        values = (1 + np.log(counts.data)) * self.idf[counts.indices]
        values = _normalize_groups(values, rows * len(_FAMILY_WEIGHTS) + families)
        counts.data = _normalize_groups(values * _FAMILY_WEIGHTS[families], rows)
        return counts


def choose_component_count(row_count: int) -> int:
    """Halve the components of a large table: its neighbor search then probes a fifth as much."""
    return LSA_COMPONENTS if row_count <= _LARGE_TABLE_ROWS else LSA_COMPONENTS // 2


def fit_lsa(weights: TermWeights, texts: pa.Array, component_count: int) -> np.ndarray:
    """Return the leading right singular vectors of the texts' TF-IDF, as a matrix's columns."""
    batches, value_count = [], 0
    # Any prefix of a random order is a fair sample, also of a sorted table.
    order = np.random.default_rng(0).permutation(len(texts))
    for batch in weights.transform_batches(texts.take(order)):
        batches.append(batch)
        if (value_count := value_count + batch.nnz) >= _LSA_VALUES:
            break
    return _compute_singular_vectors(sparse.vstack(batches).T.tocsr(), component_count)


def _compute_singular_vectors(terms: sparse.csr_array, count: int) -> np.ndarray:
    """Return up to `count` left singular vectors of a terms × texts matrix, by subspace iteration.

    `randomized_svd` takes three times as long, since it factorizes matrices with a row per term.
    """
    shape = terms.shape[1], min(count + _LSA_OVERSAMPLES, *terms.shape)
    basis = np.random.default_rng(0).standard_normal(shape, np.float32)
    for _ in range(_LSA_ITERATIONS):
        for span in make_spans(shape[1], _LSA_BATCH_COLUMNS):
            basis[:, span] = terms.T @ (terms @ basis[:, span])
        basis = linalg.qr(basis, mode="economic", check_finite=False)[0]
    projected = terms @ basis
    variances, axes = np.linalg.eigh((projected.T @ projected).astype(np.float64))
    kept = np.flatnonzero(variances > _MIN_LSA_VARIANCE * variances[-1])[::-1][:count]
    return projected @ (axes[:, kept] / np.sqrt(variances[kept])).astype(np.float32)


def _split_batches(texts: pa.Array) -> Iterator[pa.Array]:
    batch_rows = max(1, len(texts) * _BATCH_CHARACTERS // max(texts.nbytes, 1))
    for span in make_spans(len(texts), batch_rows) or [slice(0, 0)]:
        yield texts[span]


def _tokenize_texts(texts: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Return the distinct tokens, each occurrence's index in them, and each text's offset."""
    texts = pc.utf8_lower(pc.utf8_normalize(texts.fill_null(""), "NFKC"))
    token_lists = pc.utf8_split_whitespace(texts)
    encoded = token_lists.flatten().dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy(), token_lists.offsets.to_numpy()


def _count_terms(texts: pa.Array, kept: np.ndarray | None = None) -> sparse.csr_array:
    """Count each text's terms, with a column for each bucket in `kept`, by default for all.

    Python code runs once for each distinct token, and a sparse product sums the tokens' terms.
    """
    distinct, occurrences, offsets = _tokenize_texts(texts)
    tokens, rows = distinct.to_pylist(), np.repeat(np.arange(len(texts)), np.diff(offsets))
    # Row i of `token_terms` holds the words of token i, and row len(tokens) + i its n-grams.
    term_rows, buckets, pair_hashes = _hash_tokens(tokens)
    token_terms = _count_buckets(term_rows, buckets, 2 * len(tokens), kept)
    is_early = np.arange(len(rows)) - offsets[rows] < _NGRAM_TOKENS
    token_counts = _count_pairs(
        np.concatenate([rows, rows[is_early]]),
        np.concatenate([occurrences, len(tokens) + occurrences[is_early]]),
        (len(texts), 2 * len(tokens)),
    )
    counts = token_counts @ token_terms
    counts.sort_indices()

    hashes, is_pair = pair_hashes[occurrences], rows[:-1] == rows[1:]
    pair_buckets = 2 * _BUCKETS + (hashes[:-1] * 1_000_003 + hashes[1:])[is_pair] % _BUCKETS
    return counts + _count_buckets(rows[1:][is_pair], pair_buckets, len(texts), kept)


def _count_buckets(
    rows: np.ndarray, buckets: np.ndarray, row_count: int, kept: np.ndarray | None
) -> sparse.csr_array:
    if kept is None:
        return _count_pairs(rows, buckets, (row_count, len(_FAMILY_WEIGHTS) * _BUCKETS))
    columns = np.searchsorted(kept, buckets.astype(kept.dtype))
    is_kept = kept.take(columns, mode="clip") == buckets
    return _count_pairs(rows[is_kept], columns[is_kept], (row_count, len(kept)))


def _count_pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    coordinates = rows.astype(np.int32), columns.astype(np.int32)
    return sparse.csr_array((np.ones(len(rows), np.float32), coordinates), shape)


def _hash_tokens(tokens: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a row and a bucket for each word of each token, and in further rows each n-gram.

    The third array has each token's hash as a part of a pair.
    """
    hashed = [
        _hash_token_cached(token) if len(token) <= _MAX_CACHED_LENGTH else _hash_token(token)
        for token in tokens
    ]
    terms = [each.words for each in hashed] + [each.ngrams for each in hashed]
    hashes = np.frombuffer(b"".join(terms), np.intc).astype(np.int64)
    rows = np.repeat(np.arange(len(terms)), np.fromiter(map(len, terms), int))
    buckets = np.abs(hashes) % _BUCKETS + _BUCKETS * (rows >= len(tokens))
    return rows, buckets, np.array([each.pair for each in hashed], np.int64)


class _TokenHashes(NamedTuple):
    words: array[int]
    ngrams: array[int]
    pair: int


def _hash_token(token: str) -> _TokenHashes:
    words = _WORD.findall(token)
    return _TokenHashes(
        array("i", map(murmurhash3_32, words)),
        array("i", map(murmurhash3_32, _split_ngrams(token))),
        murmurhash3_32("".join(words), positive=True),
    )


_hash_token_cached = lru_cache(_CACHED_TOKENS)(_hash_token)


def _split_ngrams(token: str) -> Iterator[str]:
    """Yield n-grams of 3 to 5 characters, or of 1 to 2 within a run of ideographs."""
    for index, run in enumerate(_IDEOGRAPH_RUN.split(token)):
        run, lengths = (run, (1, 2)) if index % 2 else (f" {run} ", (3, 4, 5))
        for length in lengths:
            for start in range(len(run) - length + 1):
                yield run[start : start + length]


def _normalize_groups(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Scale the values of each group to unit L2 norm."""
    norms = np.sqrt(np.bincount(groups, np.square(values))).astype(np.float32)
    return values / norms[groups]
