import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsemiboost.boosting import objective
from tests import reference

seeds = st.integers(0, 2**31)


def make_random_state(rng, n_rows, n_classes):
    S = rng.random((n_rows, n_rows))
    alphas = rng.random(3).tolist()
    votes = np.column_stack([np.ones(n_rows, int), rng.integers(n_classes, size=(n_rows, 3))])
    return (S + S.T) / 2, votes, alphas


@given(seeds)
def test_binary_pq_equals_paper_equations(seed):
    rng = np.random.default_rng(seed)
    S, votes, alphas = make_random_state(rng, 20, 2)
    signs = np.r_[1, -1, 1, np.zeros(17)]
    votes[:3, 0] = 0
    ER = objective.compute_exponentials(votes, alphas, 2)
    L = S @ np.column_stack([signs == -1, signs == 1])
    PQ = objective.compute_pq(L, ER, S @ ER, C=0.3)

    H = (2 * votes[3:, 1:] - 1) @ alphas
    p, q = reference.compute_pq(S, signs, H, 0.3)
    labels, confidence = objective.assign_pseudo_labels(PQ)
    np.testing.assert_allclose(PQ[3:, :2], np.column_stack([q, p]), rtol=1e-5)
    np.testing.assert_allclose(PQ[3:, 2:], np.column_stack([p, q]), rtol=1e-5)
    np.testing.assert_allclose(confidence, np.r_[0, 0, 0, abs(p - q)], atol=1e-3)
    assert (labels[3:] == (p > q)).all()
    assert objective.compute_objective(PQ) == pytest.approx(
        reference.compute_binary_objective(S, signs, H, 0.3), 1e-5
    )


@given(seeds, st.integers(2, 6), st.floats(0, 3))
def test_round_lowers_objective_by_its_bound(seed, n_classes, C):
    rng = np.random.default_rng(seed)
    S, votes, alphas = make_random_state(rng, 15, n_classes)
    L, ER = rng.random((15, n_classes)), objective.compute_exponentials(votes, alphas, n_classes)
    PQ = objective.compute_pq(L, ER, S @ ER, C)
    vote = objective.assign_pseudo_labels(PQ)[0]
    p, q = objective.sum_pq(PQ, vote[:, None])
    alpha = objective.compute_alpha(objective.compute_error(p, q))

    H = objective.compute_scores(votes, alphas, n_classes)
    after = objective.compute_scores(np.column_stack([votes, vote]), [*alphas, alpha], n_classes)
    F = reference.compute_objective(S, L, H, C)
    assert objective.compute_objective(PQ) == pytest.approx(F, 1e-5)
    assert reference.compute_objective(S, L, after, C) <= F - (p**0.5 - q**0.5) ** 2 + 1e-5 * F


def test_extreme_scores_stay_finite():
    votes = np.array([[1, 0, 0], [1, 1, 1]])
    ER = objective.compute_exponentials(votes, [500, 500], 2)
    PQ = objective.compute_pq(np.eye(2, dtype=np.float32), ER, ER[::-1], 1.0)
    assert np.isfinite(PQ).all()
    assert 0 < objective.compute_alpha(objective.compute_error(1, 0)) < 10
    assert objective.compute_alpha(objective.compute_error(0, 0)) == 0
