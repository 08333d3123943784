from unittest.mock import patch

import numpy as np
import pytest
from sklearn.datasets import load_digits

from dsemiboost.evidence import feedback
from dsemiboost.evidence.feedback import Feedback, quantize_probabilities
from dsemiboost.evidence.views import sharpen_blend
from tests.problems import assert_same_model, keep_labels, make_classifier


def test_feedback_adds_a_members_information_and_keeps_class_fractions():
    rng, truth = np.random.default_rng(0), np.arange(3000) % 3
    scores = np.eye(3)[truth] + rng.normal(size=(2, 3000, 3))
    scores[1, :, 0] += 1  # the member overpredicts class 0
    blend, member = (np.exp(scores) / np.exp(scores).sum(axis=2, keepdims=True)).astype(np.float32)
    L, levels = sharpen_blend(blend), quantize_probabilities(member)
    L[0] = 0

    rule = Feedback(weight=0.4)
    updated = rule.mix_rows(L, levels, rule.fit_factors(L, levels))
    assert np.mean(updated.argmax(axis=1) == truth) > np.mean(L.argmax(axis=1) == truth) + 0.05
    assert updated.mean(axis=0) == pytest.approx(L.mean(axis=0), abs=0.01)
    assert not updated[0].any()


def test_resumed_fit_replays_the_feedback(tmp_path):
    X, truth = load_digits(return_X_y=True)
    X, y = np.tile(X[:500] / 16, 2), keep_labels(truth[:500], 5)  # wider than the embedding
    with patch.object(feedback, "MIN_FEEDBACK", 1):
        without = make_classifier().fit(X, y)
    with patch.object(feedback, "MIN_FEEDBACK", 0):
        cold = make_classifier().fit(X, y)
        make_classifier(n_rounds=2, store=tmp_path).fit(X, y)
        resumed = make_classifier(store=tmp_path).fit(X, y)
    assert cold.diagnostics_["evidence"]["feedback"] > 0
    assert resumed.diagnostics_["rounds_resumed"] == 2
    assert_same_model(cold, resumed, X)
    assert (cold.estimator_weights_ == without.estimator_weights_).tolist() == [True, False, False]
