import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsemiboost.boosting import draws
from dsemiboost.rows import make_spans
from dsemiboost.sampling import subsample_labels


@given(st.integers(0, 2**31), st.integers(1, 120), st.sampled_from([None, (3, 1)]))
def test_draw_is_independent_of_blocks_with_ties(seed, block_rows, key):
    rng = np.random.default_rng(seed)
    rows, confidence = rng.permutation(100), rng.integers(3, size=100)

    def draw_rows(size):
        parts = [
            draws.select_candidates(rows[s], rows[s] % 2, confidence[s], 20, key)
            for s in make_spans(100, size)
        ]
        return draws.merge_candidates(parts, 20).rows.tolist()

    assert draw_rows(block_rows) == draw_rows(100)
    assert len(set(draw_rows(100)) & set(rows[confidence > 0])) == 20


def test_draw_is_proportional_to_confidence():
    rows, confidence = np.arange(4), np.array([1.0, 2, 3, 4])
    firsts = [
        draws.select_candidates(rows, rows, confidence, 1, (0, n)).rows[0] for n in range(4000)
    ]
    np.testing.assert_allclose(np.bincount(firsts) / 4000, confidence / 10, atol=0.025)


def test_label_subsample_keeps_rare_class():
    codes = np.r_[np.zeros(9_998, int), 1, -1]
    kept = subsample_labels(np.arange(10_000), codes, np.array([9_998, 1]), 500)
    assert 430 < kept.sum() < 570
    assert kept[-2:].tolist() == [True, False]


@pytest.mark.parametrize(
    ("disagreements", "expected"),
    [
        ([], 100),
        ([0.2], 400),
        ([0.2, 0.1], 1000),
        ([0.2, 0.1, 0.05, 0.06], 1000),
        ([0.2, 0.19, 0.01], 100),
        ([0.2, 0.001, 0.1], 400),
    ],
)
def test_draw_grows_while_disagreement_falls(disagreements, expected):
    assert draws.DrawSchedule(100, 1000).get_size(disagreements) == expected
