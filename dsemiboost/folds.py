"""The one splitter of labeled rows, for the fit's own cross-validation and for `LabeledKFold`."""

import numpy as np
import pandas as pd


def encode_groups(values: np.ndarray | pd.Series, rows: np.ndarray) -> np.ndarray:
    """Hash group names to int64 ids that agree between blocks.

    A row without a group name is a group of its own, identified by its position in `rows`.
    """
    names = pd.Series(values)
    # As text, 7 has one id whether or not missing values made its block's dtype float.
    text = names.convert_dtypes().astype("str")
    hashes = pd.util.hash_pandas_object(text, index=False).to_numpy().view(np.int64)
    return np.where(names.isna(), rows, hashes)


def split_folds(
    codes: np.ndarray,
    n_splits: int,
    rng: np.random.Generator | np.random.RandomState,
    groups: np.ndarray | None = None,
) -> list[np.ndarray]:
    """Split labeled rows into stratified test folds, so that every training set has every class.

    Parameters
    ----------
    codes : ndarray of shape (n_labels,)
        The class code of each row. None is negative.
    n_splits : int
        The maximum number of folds. There are fewer if fewer groups can be held out.
    rng : Generator or RandomState
        Shuffles the groups of each class.
    groups : ndarray of shape (n_labels,), optional
        Integer group ids. A group is never split. By default each row is its own group.

    Returns
    -------
    list of ndarray
        Each fold's indices into `codes`. A group that a class cannot do without is in no fold.
    """
    if not len(codes):
        return []
    groups = np.arange(len(codes)) if groups is None else np.unique_inverse(groups).inverse_indices
    group_sizes = np.bincount(groups)

    # A group with several classes is stratified by the rarest of them.
    by_rarity = np.lexsort((codes, np.bincount(codes)[codes]))
    group_codes = codes[by_rarity[np.unique(groups[by_rarity], return_index=True)[1]]]
    order = np.lexsort((rng.random(len(group_sizes)), -group_sizes, group_codes))
    order = order[~np.isin(order, groups[_find_confined_rows(codes, groups)])]
    group_ranks = np.full(len(group_sizes), -1)
    group_ranks[order] = np.arange(len(order))
    group_folds = np.where(group_ranks < 0, -1, group_ranks % n_splits)
    # With mixed groups, the round robin can still put all of a class in one fold.
    group_folds[groups[_find_confined_rows(codes, group_folds[groups])]] = -1

    rows = np.argsort(group_ranks[groups], kind="stable")
    folds = (rows[group_folds[groups[rows]] == fold] for fold in range(min(n_splits, len(order))))
    return [fold for fold in folds if len(fold)]


def _find_confined_rows(codes: np.ndarray, partitions: np.ndarray) -> np.ndarray:
    """Return the first row of each class whose rows all have the same value in `partitions`."""
    _, first_rows, classes = np.unique(codes, return_index=True, return_inverse=True)
    n_elsewhere = np.bincount(classes, partitions != partitions[first_rows][classes])
    return first_rows[n_elsewhere == 0]
