"""Which training rows are validation rows, given that their features are equal."""

import numpy as np
import pandas as pd

MAX_COPIES = 2  # values that occur more often may be those of distinct rows, as in discrete data


def find_leaked_rows(
    hashes: np.ndarray, is_labeled: np.ndarray, is_mostly_unlabeled: bool
) -> np.ndarray:
    """Mask the labeled rows that their features identify.

    Parameters
    ----------
    hashes : ndarray of shape (n_matches,)
        Of every training row that equals a validation row.
    is_labeled : bool ndarray of shape (n_matches,)
    is_mostly_unlabeled : bool
        Whether most rows of the table are. Frequent values would then occur among those too.
    """
    copies = pd.Series(is_labeled).groupby(hashes)
    is_identified = (copies.transform("size") <= MAX_COPIES) | (
        copies.transform("all") & is_mostly_unlabeled
    )
    return is_labeled & is_identified.to_numpy(bool)
