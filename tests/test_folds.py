import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from dsemiboost.folds import encode_groups, split_folds

rows_with_groups = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), min_size=1)


@given(st.lists(st.integers(0, 4), min_size=1), st.integers(2, 5))
def test_folds_are_stratified_and_cover_all_but_singleton_classes(codes, n_splits):
    codes = np.array(codes)
    folds = split_folds(codes, n_splits, np.random.default_rng(0))
    expected = [row for row, code in enumerate(codes) if np.sum(codes == code) > 1]
    assert sorted(row for fold in folds for row in fold) == expected
    assert len(folds) == min(n_splits, len(expected))
    if folds:
        counts = [np.bincount(codes[fold], minlength=5) for fold in folds]
        assert np.ptp(counts, axis=0).max() <= 1


@given(rows_with_groups, st.integers(2, 5))
def test_groups_are_not_split_and_training_sets_have_every_class(rows, n_splits):
    codes, groups = np.array(rows).T
    for fold in split_folds(codes, n_splits, np.random.default_rng(0), groups):
        assert not set(groups[fold]) & set(np.delete(groups, fold))
        assert set(np.delete(codes, fold)) == set(codes)


def test_group_ids_agree_between_blocks_and_missing_names_stay_apart():
    first = encode_groups(np.array([7, 8]), np.arange(2))
    second = encode_groups(pd.Series([8, None, None]), np.arange(2, 5))
    assert first[1] == second[0]
    assert len({*first, *second}) == 4
