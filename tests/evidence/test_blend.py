import numpy as np
import pytest

from dsemiboost.evidence.blend import (
    FLOOR,
    HeldOut,
    blend_views,
    estimate_trust,
    fit_weights,
    to_log_view,
)
from dsemiboost.evidence.class_fractions import estimate_class_fractions

PRIOR = {"learner": 0.3, "graph": 1.0, "tied": 0.2}


def make_view(codes, accuracy, rng):
    """Return calibrated probabilities of two classes."""
    guesses = codes ^ (rng.random(len(codes)) > accuracy)
    return np.where(np.eye(2)[guesses], accuracy, 1 - accuracy)


def fit_blend(views, codes, label_weights=None):
    log_views = dict(zip(PRIOR, map(to_log_view, views), strict=False))
    label_weights = np.ones(len(codes)) if label_weights is None else label_weights
    held_out = HeldOut(log_views, codes, label_weights)
    weights = fit_weights(held_out, PRIOR)
    return weights, estimate_trust(held_out, weights)


def test_independent_calibrated_views_each_weigh_one():
    rng, codes = np.random.default_rng(0), np.arange(5000) % 2
    weights, trust = fit_blend([make_view(codes, p, rng) for p in (0.7, 0.8, 0.75)], codes)
    assert list(weights.values()) == pytest.approx([1.05] * 3, abs=0.12)
    assert trust == pytest.approx(1)


def test_misleading_view_gets_no_weight():
    codes, rng = np.arange(200) % 2, np.random.default_rng(0)
    views = make_view(codes, 0.7, rng), make_view(1 - codes, 0.8, rng), make_view(codes, 0.9, rng)
    assert fit_blend(views, codes)[0]["graph"] == 0


def test_label_weights_decide_between_views():
    codes, is_first = np.arange(200) % 2, np.arange(200) < 100
    views = [np.eye(2)[codes ^ is_wrong] for is_wrong in (is_first, ~is_first)]
    weights, _ = fit_blend(views, codes, np.where(is_first, 1.9, 0.1))
    assert weights["graph"] > weights["learner"] + 0.5


def test_random_views_on_ten_labels_get_little_trust():
    rng, codes = np.random.default_rng(0), np.arange(10) % 2
    trusts = [
        fit_blend([make_view(codes, 0.75, rng), *rng.dirichlet([2, 2], (2, 10))], codes)[1]
        for _ in range(30)
    ]
    assert np.mean(trusts) < 0.4


def test_error_free_graph_is_trusted_beside_error_free_learner():
    codes = np.arange(40) % 2
    assert fit_blend([np.eye(2)[codes]] * 2, codes)[1] > 0.8


def test_blend_is_a_weighted_product():
    views = {"learner": to_log_view(np.array([[0.5, 0.5]])), "graph": to_log_view(np.eye(2)[:1])}
    [blend] = blend_views(views, {"learner": 1, "graph": 2})
    assert blend[1] / blend[0] == pytest.approx((FLOOR / (1 + FLOOR)) ** 2, rel=1e-4)
    assert blend.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("label_counts", "expected"),
    [([700, 300], 0.7), ([7, 3], 0.6), ([500, 500], 0.6)],
    ids=["many random labels", "few labels", "labels chosen by class"],
)
def test_class_fractions_follow_the_more_precise_source(label_counts, expected):
    fractions = estimate_class_fractions(np.array(label_counts), np.array([0.6, 0.4]))
    assert fractions[0] == pytest.approx(expected, abs=0.02)
