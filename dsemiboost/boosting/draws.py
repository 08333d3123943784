"""Kernels that draw rows by confidence. The draw does not depend on how the rows are split."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dsemiboost.sampling import RandomStream, hash_to_uniform

GROWTH_FACTOR = 4
MIN_DISAGREEMENT = 0.003  # below this, a larger draw has nothing to gain
MAX_DISAGREEMENT_RATIO = 0.9  # a larger draw is kept if it lowers the disagreement to this fraction


class DrawSchedule(NamedTuple):
    """The number of rows to draw. It grows for as long as the members fit the evidence better."""

    initial_size: int
    max_size: int

    def get_size(self, disagreements: Sequence[float]) -> int:
        """Return the next size, given each earlier member's disagreement with the evidence."""
        size = previous_size = self.initial_size
        previous = math.inf
        for disagreement in disagreements:
            if disagreement > MAX_DISAGREEMENT_RATIO * previous:
                return previous_size
            if disagreement < MIN_DISAGREEMENT or size == self.max_size:
                break
            previous_size, previous = size, disagreement
            size = min(GROWTH_FACTOR * size, self.max_size)
        return size


class Draw(NamedTuple):
    """Ascending row indices, with their pseudo-labels and sampling priorities."""

    rows: np.ndarray
    labels: np.ndarray
    priorities: np.ndarray


def select_candidates(
    rows: np.ndarray,
    labels: np.ndarray,
    confidence: np.ndarray,
    size: int,
    random_key: tuple[int, ...] | None,
) -> Draw:
    """Select one block's candidates for a draw of `size` rows with positive confidence.

    With a `random_key`, rows are drawn without replacement in proportion to their confidence, by
    the method of Efraimidis and Spirakis. With None, the most confident are taken.
    """
    is_eligible = confidence > 0
    rows, priorities = rows[is_eligible], confidence[is_eligible].astype(np.float64)
    if random_key is not None:
        priorities /= -np.log(hash_to_uniform(rows, *random_key))
    return _take_top(Draw(rows, labels[is_eligible], priorities), size)


def merge_candidates(draws: Sequence[Draw], size: int) -> Draw:
    """Select the `size` candidates of highest priority from those of several blocks."""
    return _take_top(Draw(*map(np.concatenate, zip(*draws, strict=True))), size)


def locate_drawn_rows(span: slice, draw: Draw) -> np.ndarray:
    """Return the drawn rows of one block, as indices into it."""
    return draw.rows[slice(*draw.rows.searchsorted([span.start, span.stop]))] - span.start


def _take_top(draw: Draw, size: int) -> Draw:
    kept = np.arange(len(draw.rows))
    if len(kept) > size:
        threshold = np.partition(draw.priorities, -size)[-size]
        above, tied = kept[draw.priorities > threshold], kept[draw.priorities == threshold]
        # Ties are shuffled: in row order, a table sorted by class would yield only its first class.
        shuffled = tied[np.argsort(hash_to_uniform(draw.rows[tied], RandomStream.TIES))]
        kept = np.r_[above, shuffled][:size]
    kept = kept[np.argsort(draw.rows[kept])]
    return Draw(*(column[kept] for column in draw))
