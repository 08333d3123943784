import numpy as np
import pytest
from scipy.special import softmax

from dsemiboost.reliability.calibration import Calibration, fit_calibration


def draw_posteriors(n_rows, n_classes=4, offsets=0):
    """Return true class probabilities, and labels drawn from them."""
    rng = np.random.default_rng(0)
    logits = 1.5 * rng.normal(size=(n_rows, n_classes)) + offsets
    return softmax(logits, axis=1), (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.mark.parametrize("distortion", [0.3, 1, 1.5])
def test_calibration_recovers_the_posterior_and_keeps_the_argmax(distortion):
    posterior, codes = draw_posteriors(2000)
    distorted = softmax(distortion * np.log(posterior), axis=1)
    calibrated = fit_calibration(distorted, codes).adjust_probabilities(distorted)
    assert np.abs(calibrated - posterior).mean() < 0.015
    assert (calibrated.argmax(axis=1) == distorted.argmax(axis=1)).all()


def test_few_correct_labels_do_not_justify_certainty():
    probabilities = np.array([[0.8, 0.2], [0.2, 0.8]] * 3)
    assert (
        fit_calibration(probabilities, np.array([0, 1] * 3))
        .adjust_probabilities(probabilities)
        .max()
        < 0.95
    )
    assert fit_calibration(probabilities[:0], np.zeros(0, int)).exponent == pytest.approx(1, 0.02)


def test_mean_probabilities_match_the_class_prior():
    posterior, codes = draw_posteriors(5000, 2, offsets=[5, 0])
    prior = np.bincount(codes) / len(codes)
    balanced = posterior / prior / (posterior / prior).sum(axis=1, keepdims=True)
    rows = np.concatenate([np.flatnonzero(codes == code)[:100] for code in (0, 1)])
    calibration = fit_calibration(
        balanced[rows], codes[rows], class_prior=prior, unlabeled_probabilities=balanced
    )
    calibrated = Calibration.from_arrays(calibration.to_arrays()).adjust_probabilities(balanced)
    assert calibrated.mean(axis=0) == pytest.approx(prior, abs=1e-3)
    assert np.abs(calibrated - posterior).mean() < 0.015
