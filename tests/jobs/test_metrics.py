import numpy as np
import pytest
from sklearn import metrics

from dsemiboost.jobs.metrics import (
    ClassProbabilities,
    Metric,
    compare_predictions,
    detect_random_ranking,
    detect_useless_model,
    score_models,
)


def make_output(class_count, row_count=500):
    rng = np.random.default_rng(0)
    codes = rng.choice(class_count, row_count, p=[0.1, 0.9] if class_count == 2 else None)
    values = rng.random((row_count, class_count)) + 0.3 * np.eye(class_count)[codes]
    return codes, ClassProbabilities(
        values / values.sum(1, keepdims=True), list("abc"[:class_count])
    )


def test_scores_equal_scikit_learn():
    codes, output = make_output(3)
    predicted, weights = output.values.argmax(1), np.linspace(0.5, 2, len(codes))
    options = {"sample_weight": weights}
    expected = {
        "accuracy": metrics.accuracy_score(codes, predicted, **options),
        "balanced_accuracy": metrics.balanced_accuracy_score(codes, predicted, **options),
        "f1": metrics.f1_score(codes, predicted, average="macro", **options),
        "average_precision": metrics.average_precision_score(codes, output.values, **options),
        "roc_auc": metrics.roc_auc_score(codes, output.values, multi_class="ovr", **options),
        "log_loss": metrics.log_loss(codes, output.values, **options),
    }
    actual = {name: Metric(name).compute_score(codes, output, weights) for name in expected}
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(("positive_class", "code"), [(None, 0), ("b", 1)])
def test_binary_f1_scores_rarer_or_given_class_at_threshold(positive_class, code):
    codes, output = make_output(2)
    expected = metrics.f1_score(codes, output.values[:, 1] >= 0.3, pos_label=code)
    output = output._replace(threshold=0.3)
    actual = Metric("f1", positive_class).compute_score(codes, output, np.ones(len(codes)))
    assert actual == pytest.approx(expected)


def test_standard_error_of_accuracy_is_binomial():
    codes, output = make_output(3)
    accuracy = np.mean(output.predict_codes() == codes)
    error = Metric("accuracy").estimate_standard_error(codes, [output], np.ones(len(codes)))
    assert error == pytest.approx(np.sqrt(accuracy * (1 - accuracy) / len(codes)), rel=0.3)


def test_new_class_is_left_out_of_comparisons():
    old = ClassProbabilities(np.tile([[0.9, 0.1], [0.1, 0.9]], (10, 1)), ["a", "b"])
    new = ClassProbabilities(np.tile([[0.9, 0.1, 0], [0.1, 0.3, 0.6]], (10, 1)), ["a", "b", "c"])
    labels = np.array(["a", "b"] * 10, object)
    assert score_models(Metric("accuracy"), labels, [new, old], 0.01)[1] == [(1, 1, 0)]
    assert compare_predictions(old, new) == (0, [])


def test_class_that_is_no_longer_predicted_is_named():
    codes = np.repeat([0, 1], [990, 10])
    old, new = (ClassProbabilities(np.eye(2)[c], ["ok", "fraud"]) for c in (codes, 0 * codes))
    assert compare_predictions(old, new) == (0.01, ["fraud"])


def test_exchanged_classes_are_named():
    codes = np.arange(200) % 10
    exchanged = np.array([0, 1, 2, 4, 3, 5, 6, 7, 8, 9])[codes]
    old, new = (ClassProbabilities(np.eye(10)[c], list(range(10))) for c in (codes, exchanged))
    assert compare_predictions(old, new) == (0.2, [3, 4])


def test_constant_prediction_is_useless_unless_the_metric_only_ranks():
    labels = np.repeat(["ok", "fraud"], [390, 10])
    output = ClassProbabilities(np.linspace([1, 0], [0.8, 0.2], 400), ["ok", "fraud"])
    [problem] = detect_useless_model(Metric("balanced_accuracy"), labels, output)
    assert "predicts 'ok' for every row" in problem
    assert detect_useless_model(Metric("roc_auc"), labels, output) == []


@pytest.mark.parametrize("class_count", [2, 3])
def test_ranking_test_has_its_significance_level(class_count):
    codes, output = make_output(class_count)
    labels, rng = np.array(output.classes, object)[codes], np.random.default_rng(1)
    assert detect_random_ranking(labels, output) == []
    passed = [not detect_random_ranking(rng.permutation(labels), output) for _ in range(400)]
    assert 0.005 < np.mean(passed) < 0.05  # two standard deviations give 0.023


@pytest.mark.parametrize(("row_count", "positive_count"), [(40, 20), (500, 3)])
def test_ranking_is_not_tested_on_few_labels(row_count, positive_count):
    values = np.linspace([0, 1], [1, 0], row_count)
    labels = np.where(np.arange(row_count) < positive_count, "a", "b")
    assert detect_random_ranking(labels, ClassProbabilities(values, ["a", "b"])) == []
