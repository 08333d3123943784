"""Random choices keyed by row index, so that they do not depend on how the rows are split."""

from enum import IntEnum

import numpy as np

from dsemiboost.rows import make_row_indices

MIN_LABELS_PER_CLASS = 30  # a subsample of the labels keeps about this many of a small class


class RandomStream(IntEnum):
    """Keys for the choices that must not depend on a fit's seed."""

    TIES = 0
    LABELS = 1
    SAMPLE = 2


def hash_to_uniform(rows: np.ndarray, *key: int) -> np.ndarray:
    """Map each row index and `key` to a number in (0, 1), by SplitMix64."""
    start = np.random.SeedSequence(key).generate_state(1, np.uint64)
    bits = start + rows.astype(np.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return (((bits ^ (bits >> 31)) >> 12) + 0.5) / 2.0**52


def make_sample_mask(span: slice, fraction: float) -> np.ndarray:
    """Select about `fraction` of the rows in `span`."""
    return hash_to_uniform(make_row_indices(span), RandomStream.SAMPLE) < fraction


def subsample_labels(
    rows: np.ndarray, codes: np.ndarray, class_counts: np.ndarray, size: int
) -> np.ndarray:
    """Select about `size` of all labeled rows, at a higher rate for small classes."""
    rates = np.maximum(size / class_counts.sum(), MIN_LABELS_PER_CLASS / class_counts)
    mask = codes >= 0
    mask[mask] = hash_to_uniform(rows[mask], RandomStream.LABELS) < rates[codes[mask]]
    return mask
