import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from dsemiboost import similarity_matrix
from dsemiboost.ensemble.fingerprint import fingerprint_estimator
from dsemiboost.errors import StoreError
from dsemiboost.similarity import search
from tests.problems import assert_same_model, make_classifier, make_problem

pytestmark = pytest.mark.usefixtures("small_blocks")
X, y, _ = make_problem()
ROOT = Path(__file__).parents[2]
ESTIMATOR = make_pipeline(LogisticRegression(tol=1e-5))
LAYOUTS = {"sparse": {}, "tiles": {"method": "paper", "tiles": "stored"}}


def interrupt_at(phase, done):
    def listener(step):
        if (step.phase, step.done) == (phase, done):
            raise KeyboardInterrupt

    return listener


def get_reuse(model):
    facts = model.diagnostics_
    return facts["similarity"]["reused"], facts["evidence_reused"], facts["rounds_resumed"]


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_resumed_fit_equals_uninterrupted_fit(layout, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        make_classifier(store=tmp_path, **layout).fit(X, y, progress=interrupt_at("Rounds", 2))
    resumed = make_classifier(store=tmp_path, **layout).fit(X, y)
    assert get_reuse(resumed) == (True, True, 2)
    assert_same_model(resumed, make_classifier(**layout).fit(X, y), X)


def test_learner_fingerprint_is_stable_across_processes():
    script = "from tests.boosting.test_checkpoint import *; print(fingerprint_estimator(ESTIMATOR))"
    actual = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT)
    import_module("dask_ml")  # it changes how Dask hashes estimators
    assert fingerprint_estimator(ESTIMATOR) == actual.strip()


def test_unseeded_fit_resumes_with_first_seed(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        make_classifier(store=tmp_path, random_state=None).fit(
            X, y, progress=interrupt_at("Rounds", 1)
        )
    resumed = make_classifier(store=tmp_path, random_state=None).fit(X, y)
    assert get_reuse(resumed) == (True, True, 1)
    assert_same_model(
        resumed, make_classifier(random_state=resumed.diagnostics_["seed"]).fit(X, y), X
    )


def test_search_resumes_by_block(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "symmetrize_edges", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            make_classifier(store=tmp_path).fit(X, y)
    next(tmp_path.glob("similarity/*/search/*/2/neighbors/c/0/0")).unlink()
    resumed = make_classifier(store=tmp_path).fit(X, y)
    assert resumed.diagnostics_["similarity"]["blocks_resumed"] == 3
    assert_same_model(resumed, make_classifier().fit(X, y), X)


def test_only_valid_entries_are_reused(tmp_path):
    def fit(X=X, y=y, **parameters):
        return get_reuse(make_classifier(store=tmp_path, **{"n_rounds": 1} | parameters).fit(X, y))

    perturbed, relabeled = X.copy(), y.copy()
    perturbed[77, 2] += 1e-9
    relabeled[np.flatnonzero(y < 0)[0]] = 0
    assert fit() == (False, False, 0)
    assert fit(n_rounds=2) == (True, True, 1)
    assert fit(y=relabeled) == (True, False, 0)
    assert fit(random_state=1) == (True, False, 0)
    assert fit(estimator=LogisticRegression(tol=1e-5)) == (True, False, 0)
    assert fit(learner_columns=[0, 1]) == (True, False, 0)
    assert fit(learner_columns=[0, 2]) == (True, False, 0)
    assert fit(n_neighbors=5) == (False, False, 0)
    assert fit(X=perturbed) == (False, False, 0)


def test_checkpoint_with_precomputed_matrix_depends_on_features(tmp_path):
    def fit(X):
        model = make_classifier(similarity="precomputed", store=tmp_path, n_rounds=1)
        return model.fit(X, y, similarity_matrix=S).diagnostics_["rounds_resumed"]

    S = similarity_matrix(X)
    assert [fit(X), fit(X), fit(3 - X)] == [0, 1, 0]


def delete_file(file):
    file.unlink()


def truncate_file(file):
    file.write_bytes(file.read_bytes()[:-5])


def flip_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("damage", [delete_file, truncate_file, flip_bit])
@pytest.mark.parametrize(
    ("layout", "pattern", "expected"),
    [
        ("sparse", "similarity/*/matrix/1/data/c/0", (False, True, 2)),
        ("sparse", "fits/*/evidence/1/L/c/0/0", (True, False, 2)),
        ("sparse", "fits/*/rounds/0002.zip", (True, True, 1)),
        ("tiles", "similarity/*/tiles/0-1/0-0/c/0/0", (False, True, 2)),
    ],
)
def test_damaged_entry_is_rebuilt(damage, layout, pattern, expected, tmp_path):
    first = make_classifier(store=tmp_path, n_rounds=2, **LAYOUTS[layout]).fit(X, y)
    damage(next(tmp_path.glob(pattern)))
    second = make_classifier(store=tmp_path, n_rounds=2, **LAYOUTS[layout]).fit(X, y)
    assert get_reuse(second) == expected
    assert_same_model(first, second, X)


def test_tile_deleted_during_fit_is_named(tmp_path):
    def delete_tile(step):
        if (step.phase, step.done) == ("Rounds", 1):
            next(tmp_path.glob("similarity/*/tiles/0-1/0-0/c/0/0")).unlink()

    with pytest.raises(StoreError, match="tiles/0-1/0-0 is missing or damaged"):
        make_classifier(store=tmp_path, **LAYOUTS["tiles"]).fit(X, y, progress=delete_tile)


def test_unknown_store_format_is_refused(tmp_path):
    make_classifier(store=tmp_path, n_rounds=1).fit(X, y)
    metadata = tmp_path / "zarr.json"
    metadata.write_text(metadata.read_text().replace('"format": 2', '"format": 99'))
    with pytest.raises(StoreError, match="format 99"):
        make_classifier(store=tmp_path).fit(X, y)


def test_unsavable_learner_fits_without_checkpoints(tmp_path, caplog):
    learner = make_pipeline(FunctionTransformer(lambda X: 2 * X), LogisticRegression())
    assert len(make_classifier(estimator=learner, store=tmp_path).fit(X, y).history_) == 3
    assert "not checkpointed" in caplog.text
