import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from dsemiboost.reliability.duplicates import group_duplicates


def draw_points(n_rows, n_features=10, seed=0):
    return np.random.default_rng(seed).normal(size=(n_rows, n_features)).astype(np.float32)


@pytest.mark.parametrize("n_unlabeled", [0, 2000])
@pytest.mark.parametrize(("n_copies", "noise"), [(3, 0), (60, 0), (2, 0.02), (5, 0.05), (20, 0.01)])
def test_copies_share_a_group(n_copies, noise, n_unlabeled):
    originals = np.repeat(np.arange(40), n_copies)
    labeled = draw_points(40)[originals] + noise * draw_points(len(originals), seed=1)
    groups = group_duplicates(labeled, draw_points(n_unlabeled, seed=2))
    assert adjusted_rand_score(originals, groups) == 1


@pytest.mark.parametrize(("n_features", "min_fraction"), [(1, 0.75), (2, 0.85), (20, 0.99)])
@pytest.mark.parametrize("n_labels", [30, 1500])
def test_independent_rows_stay_apart(n_features, min_fraction, n_labels):
    points = make_blobs(3000, n_features, centers=6, cluster_std=0.2, random_state=0)[0]
    groups = group_duplicates(*np.split(points.astype(np.float32), [n_labels]))
    assert len(set(groups)) >= min_fraction * n_labels


def test_values_that_also_repeat_among_unlabeled_rows_are_not_duplicates():
    points = np.random.default_rng(0).integers(2, size=(1000, 3)).astype(np.float32)
    assert group_duplicates(points[:100], points[100:]).tolist() == list(range(100))


def test_user_groups_are_merged_with_duplicates():
    labeled = draw_points(3)[[0, 1, 1, 2]]
    groups = group_duplicates(labeled, draw_points(100, seed=1), np.array([7, 7, 8, 9]))
    assert groups.tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("n_labels", [1, 2, 3])
def test_very_few_labels(n_labels):
    groups = group_duplicates(draw_points(n_labels), draw_points(50, seed=1))
    assert groups.tolist() == list(range(n_labels))


@pytest.mark.parametrize("container", [np.array, pd.DataFrame, sparse.csr_array])
def test_copies_that_differ_in_one_column_share_a_group(container):
    originals = np.r_[np.repeat(np.arange(40), 3), np.arange(40, 1040)]
    X = np.column_stack([draw_points(1040)[originals], 9 * draw_points(1120, 1, seed=1)])
    points = np.split(X @ draw_points(11, 11, seed=2), [120])  # every coordinate differs
    groups = group_duplicates(*points, rows=(container(X[:120]), container(X[120:])))
    assert not np.ptp(groups.reshape(40, 3), axis=1).any()
    assert len(set(groups)) > 30
