import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import ExtraTreesClassifier

from dsemiboost.boosting.rounds import BoostingState
from dsemiboost.ensemble.learner import MIN_PARALLEL_ROWS
from tests import reference
from tests.clusters import start_local_cluster
from tests.problems import assert_same_model, make_classifier, make_problem

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.fixture
def recorded_p(monkeypatch):
    """P of each round as the workers computed it, in the order of X."""
    recorded, compute_pq = [], BoostingState.compute_pq

    def record_pq(state):
        PQ = compute_pq(state)
        recorded.append(state.S.unsort_rows(PQ).compute()[:, :2])
        return PQ

    monkeypatch.setattr(BoostingState, "compute_pq", record_pq)
    return recorded


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("kind", ["rbf", "knn"])
def test_cluster_matches_reference_implementation(client, recorded_p, kind, stored, tmp_path):
    X, y, _ = make_problem(n_classes=2, spread=4)
    S = reference.compute_rbf(X, 5.0) if kind == "rbf" else reference.compute_knn(X, 10, 5.0)
    keep = {"store": tmp_path, "tiles": "stored"} if stored else {}
    model = make_classifier(
        method="paper", similarity=kind, sigma=5.0, draw="top", n_rounds=4, **keep
    )
    model.fit(da.from_array(X, 70), y)

    p, q, F, alpha, H = zip(*reference.run_semiboost(X, y, S, model.estimator, 4), strict=True)
    assert (len(alpha), model.diagnostics_["plan"]["blocks"]) == (4, 4)
    np.testing.assert_allclose(np.array(recorded_p)[:, y < 0], np.stack([q, p], axis=-1), rtol=1e-3)
    np.testing.assert_allclose(model.history_["objective"], F, rtol=1e-4)
    np.testing.assert_allclose(model.estimator_weights_, alpha, rtol=1e-3)
    np.testing.assert_allclose(model.decision_function(X[y < 0]), H[-1], atol=1e-3)


@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize("kind", ["rbf", "knn"])
@pytest.mark.parametrize("method", ["paper", "auto"])
def test_objective_decreases_each_round(method, kind, n_classes):
    model = make_classifier(method=method, similarity=kind, n_rounds=5).fit(
        *make_problem(n_classes=n_classes)[:2]
    )
    assert len(model.history_) == 5
    assert (np.diff(model.history_["objective"]) < 0).all()


def test_chance_level_learner_yields_baseline():
    X, y, _ = make_problem(n_classes=2)
    y[np.flatnonzero(y == 1)[1:]] = -1
    model = make_classifier(
        estimator=DummyClassifier(strategy="constant", constant=1), method="paper"
    )
    model.fit(X, y)
    assert model.diagnostics_["stop_reason"] == "alpha was not positive"
    assert len(model.history_) == 0
    np.testing.assert_allclose(model.estimators_[0].class_prior_, [0.8, 0.2])


def test_model_is_independent_of_cluster_and_chunks():
    X, y, _ = make_problem(2_400)
    X = X.round()  # many duplicates, so many tied confidences
    forest = ExtraTreesClassifier(3)
    variants = [
        {"estimator": forest, "n_rounds": 2},
        {"method": "paper", "draw": "top", "n_rounds": 2},
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dsemiboost.boosting.plan.DENSE_BLOCK_ROWS", 600)
        patch.setattr("dsemiboost.boosting.plan.SPARSE_BLOCK_ROWS", 600)
        expected = [make_classifier(**variant).fit(X, y) for variant in variants]
        with start_local_cluster(1) as cluster, Client(cluster) as client:
            for n_workers, chunks in [(1, 50), (2, 333), (3, 2_400)]:
                cluster.scale(n_workers)
                client.wait_for_workers(n_workers)
                for variant, model in zip(variants, expected, strict=True):
                    lazy = da.from_array(X, chunks), da.from_array(y, 777)
                    assert_same_model(make_classifier(**variant).fit(*lazy), model, X)
    other = make_classifier(**variants[0], random_state=1).fit(X, y)
    assert other.estimator_weights_.tolist() != expected[0].estimator_weights_.tolist()


def test_default_learner_is_independent_of_the_thread_count():
    X, y, _ = make_problem(4_000, spread=4)
    models = []
    for n_threads in (1, 3):
        with dask.config.set(num_workers=n_threads):
            models.append(make_classifier(estimator=None, n_rounds=1).fit(X, y))
    assert models[0].history_["drawn"].item() >= MIN_PARALLEL_ROWS
    assert_same_model(*models, X)


def test_dask_frame_and_pandas_frame_give_same_model():
    X, y, truth = make_problem()
    frame = pd.DataFrame(X).add_prefix("x").assign(kind=np.array(list("abc"))[truth % 2], y=y)
    lazy = dd.from_pandas(frame, npartitions=7)
    for estimator in (None, make_classifier().estimator):
        local = make_classifier(estimator=estimator).fit(frame.drop(columns="y"), frame["y"])
        spread = make_classifier(estimator=estimator).fit(lazy.drop(columns="y"), lazy["y"])
        assert_same_model(local, spread, frame)


def test_validation_stops_early_and_keeps_best_round():
    X, y, truth = make_problem(spread=5)
    model = make_classifier(method="paper", n_rounds=20, patience=2).fit(
        X, y, validation=(X, truth)
    )
    accuracies = model.history_["validation_accuracy"]
    # Withholding these labels would leave none, so their rows are not scored.
    unseen = X[y < 0], truth[y < 0]
    labels_alone = model.estimator.fit(X[y >= 0], y[y >= 0]).score(*unseen)
    assert model.diagnostics_["stop_reason"] == "validation accuracy stopped improving"
    assert len(accuracies) == accuracies.idxmax() + 2
    assert model.score(*unseen) == max(accuracies.max(), labels_alone)


@pytest.mark.parametrize("n_copies", [1, 3])
def test_labels_of_validation_rows_are_withheld(n_copies):
    X, y, _ = make_problem(per_class=20)
    held = np.flatnonzero(y >= 0)[:20]
    rows = np.r_[np.arange(len(y)), np.repeat(held, n_copies - 1)]
    model = make_classifier().fit(X[rows], y[rows], validation=(X[held].astype("f4"), y[held]))
    hidden = np.where(np.isin(rows, held), -1, y[rows])
    assert_same_model(
        model, make_classifier().fit(X[rows], hidden, validation=(X[held], y[held])), X
    )
    assert model.diagnostics_["labeled"] == 40
