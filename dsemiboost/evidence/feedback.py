"""Feeding each member's class probabilities back into L."""

from dataclasses import dataclass
from typing import Any, Self

import dask.array as da
import numpy as np

from dsemiboost.data.table import sample_rows
from dsemiboost.evidence.blend import FLOOR
from dsemiboost.evidence.class_fractions import fit_class_factors
from dsemiboost.evidence.views import SHARPNESS
from dsemiboost.execution.tasks import create_task, map_blocks
from dsemiboost.rows import normalize_rows

MIN_FEEDBACK = 0.2  # below this, the members' probabilities are not computed
MEMBER_EXPONENT = 2
SAMPLE_SCORES = 200_000  # rows times classes, from which the class factors are fitted
N_LEVELS = 255  # a probability is kept in one byte


@dataclass(frozen=True)
class Feedback:
    """Replaces the fraction `weight` of log L by a member's log probabilities.

    The classes are then rescaled to their earlier fractions, since self-training would otherwise
    let the largest grow.
    """

    weight: float

    @classmethod
    def from_weight(cls, weight: float) -> Self | None:
        """Return None if `weight` is negligible."""
        return cls(weight) if weight >= MIN_FEEDBACK else None

    def update_evidence(self, L: da.Array, levels: da.Array) -> da.Array:
        """Return a lazy L, from the first one and the result of `quantize_probabilities`."""
        samples = [sample_rows(array, SAMPLE_SCORES // L.shape[1]) for array in (L, levels)]
        factors = create_task("class-factors", self.fit_factors, *samples)
        return map_blocks("feedback", self.mix_rows, L, levels, factors=factors, inline=True)

    def fit_factors(self, L: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Fit the class factors of `mix_rows` on a sample of rows."""
        if not L.any():
            return np.ones(L.shape[1], np.float32)
        return fit_class_factors(self.mix_rows(L, levels), L.mean(axis=0), n_steps=30)

    def mix_rows(self, L: np.ndarray, levels: np.ndarray, factors: Any = 1) -> np.ndarray:
        probabilities = np.arange(N_LEVELS + 1, dtype=np.float32) / N_LEVELS + FLOOR
        powers = probabilities ** (SHARPNESS * MEMBER_EXPONENT * self.weight)
        return normalize_rows(L ** (1 - self.weight) * powers[levels] * factors)


def quantize_probabilities(probabilities: np.ndarray) -> np.ndarray:
    return (probabilities * N_LEVELS + 0.5).astype(np.uint8)
