import numpy as np
import pytest

from dsemiboost import find_influential_labels
from dsemiboost.errors import InputError
from dsemiboost.evaluation.neighborhoods import compute_total_influence, find_unlabeled_regions
from dsemiboost.evaluation.sample import open_sampler
from dsemiboost.reliability.novelty import diffuse_sources


def draw_all_rows(model, X, y):
    with open_sampler(model, X, y) as sampler:
        return sampler.draw_sample(None, len(X))


def test_a_class_without_labels_is_the_largest_region(digits):
    sample = draw_all_rows(digits.model, digits.X, digits.y)
    largest, *_ = find_unlabeled_regions(sample, sample.graph)
    assert (digits.truth[largest] == 6).mean() > 0.95
    assert len(largest) > 0.8 * (digits.truth == 6).sum()


def test_evenly_spread_labels_leave_no_region(digits):
    y = digits.truth.where(digits.truth.index % 7 == 0)
    sample = draw_all_rows(digits.model, digits.X, y)
    assert not find_unlabeled_regions(sample, sample.graph)


def test_influence_equals_that_of_diffusing_each_label(model, moons):
    X, y, truth = moons
    sample = draw_all_rows(model, X, y)
    labeled = np.flatnonzero(y.notna())
    expected = diffuse_sources(sample.graph, np.eye(len(X))[:, labeled])
    expected /= expected.sum(axis=1, keepdims=True)
    total = expected[y.isna()].mean(axis=0)
    assert compute_total_influence(sample) == pytest.approx(total, abs=1e-4)

    found = find_influential_labels(model, X, y, [500, 700], n=2)
    assert found["explained_row"].tolist() == [500, 500, 700, 700]
    assert (
        found["row"].tolist() == labeled[np.argsort(-expected[[500, 700]])[:, :2]].ravel().tolist()
    )
    assert found["label"].tolist() == truth.iloc[found["explained_row"]].tolist()
    assert found["influence"].iloc[0] == pytest.approx(expected[500].max(), abs=1e-4)


@pytest.mark.parametrize("rows", [[900], [-1], [], [0.5]])
def test_find_influential_labels_raises_on_invalid_rows(model, moons, rows):
    with pytest.raises(InputError, match=r"^rows "):
        find_influential_labels(model, *moons[:2], rows)
