import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

from dsemiboost.reliability.novelty import NoveltyReference, fit_novelty
from dsemiboost.similarity.neighbors import build_neighbor_graph


@pytest.fixture(scope="module")
def digits():
    """The points, their classes, and a reference fitted on 1,200 of them with no label of 8."""
    points, classes = load_digits(return_X_y=True)
    points = points.astype(np.float32)
    is_labeled = (np.arange(1200) % 6 == 0) & (classes[:1200] != 8)
    return (
        points,
        classes,
        fit_novelty(points[:1200], is_labeled, build_neighbor_graph(points[:1200])),
    )


def test_new_rows_of_an_unlabeled_class_score_highest(digits):
    points, classes, reference = digits
    reference = NoveltyReference.from_arrays(reference.to_arrays())
    assert roc_auc_score(classes[1200:] == 8, reference.score_points(points[1200:])) > 0.9


def test_points_far_from_all_training_rows_are_novel(digits):
    points, classes, reference = digits
    known = reference.score_points(points[classes != 8])
    assert reference.score_points(points[:100] + 20).min() > np.quantile(known, 0.99)


def test_reference_holds_no_training_row(digits):
    points, _, reference = digits
    assert cdist(reference.centroids, points).min() > 1


@pytest.mark.parametrize("points", [np.eye(2), np.ones((50, 3)), np.arange(9)[:, None]])
def test_scores_are_finite_on_degenerate_input(points):
    points = points.astype(np.float32)
    reference = fit_novelty(points, np.arange(len(points)) == 0, build_neighbor_graph(points))
    scores = reference.score_points(points)
    assert np.isfinite(scores).all()
