import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from dsemiboost import similarity_matrix
from dsemiboost.similarity import build
from tests.problems import assert_same_model, make_classifier, make_problem

pytestmark = pytest.mark.usefixtures("small_blocks")
X, y, truth = make_problem(3_000)
N_OLD = 2_500


def test_patched_matrix_keeps_old_edges_and_links_new_rows_to_their_neighbors(tmp_path):
    old = similarity_matrix(X[:N_OLD], store=tmp_path).to_dask().compute()
    similarity_matrix(X[:2_800], store=tmp_path)
    S = similarity_matrix(X, store=tmp_path)
    matrix = sparse.csr_array(S.to_dask().compute())
    assert (S.facts["patched"], S.facts["appended_rows"]) == (True, 200)
    assert abs(matrix - matrix.T).max() == 0
    assert abs(matrix[:N_OLD, :N_OLD] - old).max() == 0
    np.testing.assert_allclose((S @ X).compute(), matrix @ X, atol=1e-3)

    # A row's strongest edges in a matrix built from scratch are those to its nearest neighbors.
    rebuilt = similarity_matrix(X).to_dask().compute()[2_800:].toarray()
    nearest = np.argsort(-rebuilt, axis=1)[:, :4]
    assert (np.take_along_axis(matrix[2_800:].toarray(), nearest, 1) > 0).mean() >= 0.95


def test_interrupted_patch_loses_nothing(tmp_path, monkeypatch):
    frame = pd.DataFrame(X).add_prefix("x").assign(side=np.where(X[:, 0] > 0, "right", "left"))

    def fit(store, n_rows):
        return make_classifier(store=tmp_path / store, n_rounds=1).fit(frame[:n_rows], y[:n_rows])

    def write_and_fail(group, *args):
        write_block(group, *args)
        raise KeyboardInterrupt

    for store in ("interrupted", "undisturbed"):
        fit(store, N_OLD)
    write_block = build._write_block
    with monkeypatch.context() as patch:
        patch.setattr(build, "_write_block", write_and_fail)
        with pytest.raises(KeyboardInterrupt):
            fit("interrupted", len(X))
    model = fit("interrupted", len(X))
    assert model.diagnostics_["similarity"]["patched"]
    assert_same_model(model, fit("undisturbed", len(X)), frame)


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (np.vstack([X[:N_OLD], X[N_OLD:] * [100, 1, 1, 1]]), "embedding no longer fits"),
        (np.vstack([X, X + 0.1]), "over 2 times"),
        (X[::-1], "earlier rows have changed"),
    ],
    ids=["rescaled column", "doubled table", "changed rows"],
)
def test_matrix_is_rebuilt_with_reason(rows, reason, tmp_path):
    similarity_matrix(X[:N_OLD], store=tmp_path)
    facts = similarity_matrix(rows, store=tmp_path).facts
    assert not facts["patched"]
    assert reason in facts["rebuild_reason"]


def test_matrix_with_fixed_sigma_is_rebuilt_with_reason(tmp_path):
    assert "rebuild_reason" not in similarity_matrix(X[:N_OLD], store=tmp_path, sigma=2.0).facts
    assert "sigma" in similarity_matrix(X, store=tmp_path, sigma=2.0).facts["rebuild_reason"]
