import numpy as np
import pytest
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

from dsemiboost.evidence.mixtures import fit_full_mixture, fit_spherical_mixture, fit_tied_mixture

CODES = np.arange(2000) % 2
ONE_HOT = np.eye(2, dtype=np.float32)[CODES]
SOURCES = ONE_HOT * (np.arange(2000) < 10)[:, None]


def fit_full_on_true_classes(points, sources):
    return fit_full_mixture(points, sources, ONE_HOT)


def score_mixture(fit, points):
    points = points.astype(np.float32)
    return np.mean(fit(points, SOURCES).predict_proba(points).argmax(axis=1) == CODES)


def test_spherical_mixture_finds_one_class_inside_another():
    points = np.random.default_rng(0).normal(size=(2000, 20)) * (1 + CODES[:, None])
    assert score_mixture(fit_spherical_mixture, points) > 0.96
    assert score_mixture(fit_tied_mixture, points) < 0.65


def test_tied_mixture_separates_parallel_ellipses():
    points = np.random.default_rng(0).normal(size=(2000, 2)) * [3, 0.4] + np.outer(CODES, [3, 3])
    assert score_mixture(fit_tied_mixture, points) > 0.95
    assert score_mixture(fit_spherical_mixture, points) < 0.9


@pytest.mark.parametrize("n_dimensions", [2, 100])
def test_full_mixture_matches_quadratic_discriminant_on_crossing_ellipses(n_dimensions):
    points = np.random.default_rng(0).normal(size=(2000, n_dimensions)) * 0.2
    points[np.arange(2000), CODES] *= 15
    expected = QuadraticDiscriminantAnalysis().fit(points[:, :2], CODES).score(points[:, :2], CODES)
    assert score_mixture(fit_full_on_true_classes, points) > expected - 0.03 > 0.9


@pytest.mark.parametrize("fit", [fit_tied_mixture, fit_spherical_mixture, fit_full_on_true_classes])
def test_classes_without_variance_are_separated(fit):
    assert score_mixture(fit, np.outer(CODES, [1, 1, 0])) == 1


@pytest.mark.parametrize("fit", [fit_tied_mixture, fit_spherical_mixture])
def test_identical_points_get_the_label_fractions(fit):
    points, sources = np.zeros((50, 3), np.float32), np.zeros((50, 2), np.float32)
    sources[np.arange(4), [0, 0, 0, 1]] = 1
    assert fit(points, sources).predict_proba(points)[0] == pytest.approx([4 / 6, 2 / 6], abs=1e-4)
