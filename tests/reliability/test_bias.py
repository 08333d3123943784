import numpy as np
import pytest

from dsemiboost.reliability.bias import estimate_label_bias

POINTS = np.random.default_rng(0).normal(size=(3000, 12)).astype(np.float32)


def estimate_bias(rows, groups=None):
    return estimate_label_bias(POINTS[rows], np.delete(POINTS, rows, axis=0), groups)


@pytest.mark.parametrize("n_labels", [4, 30, 1500])
def test_random_labels_are_not_reweighted(n_labels):
    for seed in range(5):
        bias = estimate_bias(np.random.default_rng(seed).permutation(3000)[:n_labels])
        assert (bias.importance == 1).all()
        assert bias.uncovered == 0


def test_grouped_copies_are_not_taken_for_bias():
    rows = np.repeat(np.arange(40), 10)
    assert (estimate_bias(rows, groups=rows).importance == 1).all()


def test_importance_weights_undo_a_preference_for_high_values():
    rows = np.argsort(-POINTS[:, 0] - np.random.default_rng(1).gumbel(size=3000))[:300]
    bias = estimate_bias(rows)
    assert POINTS[rows, 0].mean() > 0.8
    assert abs(np.average(POINTS[rows, 0], weights=bias.importance)) < 0.25
    assert bias.uncovered < 0.2


@pytest.mark.parametrize("priority", [POINTS[:, 0], (POINTS**2).sum(axis=1)])
def test_labels_from_one_extreme_leave_most_rows_uncovered(priority):
    assert estimate_bias(np.argsort(-priority)[:200]).uncovered > 0.8
