import joblib
import numpy as np
import pytest
from scipy import sparse
from sklearn.kernel_ridge import KernelRidge

from dsemiboost.ensemble import defaults, gaussian_kernel
from dsemiboost.ensemble.candidates import fit_linear
from dsemiboost.ensemble.defaults import DefaultLearner
from dsemiboost.ensemble.learner import Learner
from dsemiboost.ensemble.selection import describe_selection, select_default_learner
from dsemiboost.persistence import archive
from dsemiboost.storage import Location

MODELS = ["trees", "linear", "kernel", "boosting"]


def fit_selected(X, y, weights=None, **layout):
    estimator, summary = select_default_learner(X, y, weights, 0, **layout)
    return Learner(estimator, np.unique(y), 0).fit(X, y, weights), summary


@pytest.mark.parametrize(
    ("n_columns", "n_classes", "container"),
    [
        (10, 2, np.array),
        (10, 3, sparse.csr_array),
        (250, 12, np.array),
        (2000, 2, sparse.csr_array),
        (50, 101, np.array),
    ],
)
def test_default_accepts_missing_values_and_weights(n_columns, n_classes, container, tmp_path):
    rng, y = np.random.default_rng(0), np.arange(max(60, 6 * n_classes)) % n_classes
    X = (rng.random((n_classes, n_columns)) < 0.3)[y] * rng.uniform(1, 2, (len(y), n_columns))
    X[rng.random(X.shape) < 0.02] = np.nan
    member, _ = fit_selected(container(X), y, rng.uniform(1, 2, len(y)))
    archive.write_content(Location(tmp_path / "member"), {"member": member})
    loaded = archive.read_content(Location(tmp_path / "member"))["member"]
    assert np.mean(member.predict(container(X)) == y) > 0.97
    np.testing.assert_array_equal(*(each.predict_proba(container(X)) for each in (loaded, member)))


@pytest.mark.parametrize(
    ("compute_class", "expected"),
    [
        (lambda X: X.sum(axis=1) > 0, "linear"),
        (lambda X: X[:, 0] > 0.5, "boosting"),
        (lambda X: (X**2).sum(axis=1) > 19.3, "trees"),
    ],
)
def test_selection_favors_the_model_that_suits_the_labels(compute_class, expected):
    X = np.random.default_rng(0).normal(size=(3_300, 20))
    y = compute_class(X).astype(int)
    if expected == "trees":
        X[y == 1] *= 1.5
    member, summary = fit_selected(X[:300], y[:300])
    assert max(summary["weights"], key=summary["weights"].get) == expected
    assert "300 held-out labels" in describe_selection(summary)
    best = max(DefaultLearner({m: 1}).fit(X[:300], y[:300]).score(X[300:], y[300:]) for m in MODELS)
    assert np.mean(member.predict(X[300:]) == y[300:]) > best - 0.015


@pytest.mark.parametrize("noise", [0, 1e-3])
@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_selection_holds_out_the_copies_of_a_row_together(noise, container):
    rng = np.random.default_rng(0)
    X, y = np.tile(rng.normal(size=(100, 5)), (3, 1)), np.tile(rng.integers(2, size=100), 3)
    X += rng.normal(0, noise, X.shape)
    _, summary = fit_selected(container(X), y)
    assert max(summary["accuracy"].values()) < 0.65


def test_selection_does_not_group_the_repeated_rows_of_discrete_data():
    X = np.random.default_rng(0).integers(2, size=(60, 3))
    assert fit_selected(X, X.sum(axis=1) % 2)[1]["accuracy"]["trees"] == 1


@pytest.mark.parametrize("is_exact", [False, True])
def test_kernel_model_equals_kernel_ridge_regression_if_every_row_is_a_landmark(is_exact):
    rng = np.random.default_rng(0)
    X, X_new = np.split(rng.normal(size=(300, 4)).astype(np.float32).astype(float), [100])
    targets, weights = rng.normal(size=(100, 3)), rng.uniform(0.5, 2, 100)
    means = np.average(targets, axis=0, weights=weights)
    ridge = KernelRidge(alpha=gaussian_kernel.PENALTY, kernel="rbf", gamma=1)
    expected = ridge.fit(X, targets - means, weights / weights.mean()).predict(X_new) + means
    expansion = gaussian_kernel.KernelExpansion.fit(X, targets, weights, None if is_exact else X)
    tolerance = 1e-4 if is_exact else 0.02
    np.testing.assert_allclose(expansion.transform_rows(X_new), expected, atol=tolerance)


@pytest.mark.parametrize("spread", [0, 1e-3])
def test_exact_kernel_model_is_stable_for_coincident_rows_and_skewed_weights(spread):
    rng = np.random.default_rng(0)
    X, weights = 5 + spread * rng.normal(size=(1_000, 3)), rng.lognormal(0, 3, 1_000)
    targets = rng.choice([-1.0, 1.0], (1_000, 1))
    expansion = gaussian_kernel.KernelExpansion.fit(X, targets, weights, None)
    expected = np.average(targets[:, 0], weights=weights)
    np.testing.assert_allclose(expansion.transform_rows(X), expected, atol=0.2)


def test_kernel_model_is_independent_of_the_thread_count():
    X = np.random.default_rng(0).normal(size=(5_000, 3))
    outputs = []
    for n_threads in (1, 3):
        with joblib.parallel_config("threading", n_jobs=n_threads):
            expansion = gaussian_kernel.KernelExpansion.fit(X, np.sin(X), np.ones(len(X)), X[:50])
        outputs.append(expansion.coefficients)
    np.testing.assert_array_equal(*outputs)


def test_vote_is_independent_of_the_thread_count():
    X = np.random.default_rng(0).normal(size=(1_200, 3))
    y, estimator = (X[:, 0] > X[:, 1]).astype(int), DefaultLearner(dict.fromkeys(MODELS, 0.25))
    members = [Learner(estimator, np.arange(2), 0, n_threads).fit(X, y) for n_threads in (1, 3)]
    np.testing.assert_array_equal(*(member.predict_proba(X) for member in members))


def test_linear_model_learns_thousands_of_classes():
    X, y = np.random.default_rng(0).choice(np.float32([-1, 1]), (2_000, 32)), np.arange(2_000)
    assert np.mean(fit_selected(X, y)[0].predict(X) == y) > 0.99


def test_too_few_labels_give_the_prior_weights():
    _, summary = fit_selected(np.eye(10), np.arange(10) % 2)
    assert summary == {"weights": {"trees": 1.0}, "held_out": 0, "accuracy": {}}


def test_pseudo_labels_restore_trees_beside_a_linear_selection():
    X = np.random.default_rng(0).normal(size=(1_500, 2))
    y = (X[:, 0] * X[:, 1] > 0).astype(int)
    learner = DefaultLearner({"linear": 1.0}, n_labeled=50, random_state=0).fit(X[:1000], y[:1000])
    assert learner.score(X[1000:], y[1000:]) > 0.95


def test_linear_model_beside_trees_gets_every_label_and_class_of_a_large_draw(monkeypatch):
    def record_rows(X, y, *arguments):
        fitted_rows.extend(X[:, 0])
        return fit_linear(X, y, *arguments)

    fitted_rows, X = [], np.arange(9_000.0)[:, None]
    y = np.where(np.arange(9_000) == 52, 2, np.arange(9_000) % 2)
    monkeypatch.setattr(defaults, "fit_linear", record_rows)
    DefaultLearner({"linear": 1.0}, n_labeled=50, random_state=0).fit(X, y)
    assert set(fitted_rows) >= {*range(50), 52}
    assert len(fitted_rows) == 50 + 3 * 500 + 1


@pytest.mark.parametrize("informative_part", ["table", "text"])
def test_table_beside_text_is_learned_from_either_part(informative_part):
    rng = np.random.default_rng(0)
    table, words = rng.normal(size=(600, 2)), rng.integers(0, 10, 600)
    y = (table[:, 0] * table[:, 1] > 0 if informative_part == "table" else words % 2).astype(int)
    X = sparse.hstack([table / 3, sparse.eye_array(5_000, format="csr")[words]], "csr", np.float32)
    member, _ = fit_selected(X[:200], y[:200], table_width=2, has_text=True)
    assert np.mean(member.predict(X[200:]) == y[200:]) > 0.9


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("fault", ["offset", "outlier", "constant column", "empty column"])
def test_each_model_tolerates_extreme_columns(model, fault):
    y = np.arange(200) % 2
    X = np.random.default_rng(0).normal(size=(200, 2)) + np.outer(y, [10, 0])
    if fault == "offset":
        X += 1e9
    elif fault == "outlier":
        X[1, 0] = 999_999_999
    else:
        X[:, 1] = 7 if fault == "constant column" else np.nan
    with np.errstate(all="raise"):
        learner = DefaultLearner({model: 1.0}, random_state=0)
        assert learner.fit(X[:60], y[:60]).score(X[60:], y[60:]) > 0.98


@pytest.mark.parametrize("model", MODELS)
def test_each_model_predicts_the_class_frequencies_from_constant_input(model):
    learner = DefaultLearner({model: 1.0}).fit(np.ones((40, 2)), np.repeat([3, 5], [30, 10]))
    assert learner.predict_proba(np.ones((1, 2)))[0] == pytest.approx([0.75, 0.25], abs=0.01)
