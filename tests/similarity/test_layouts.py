import dask
import dask.array as da
import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import pdist
from sklearn.datasets import make_swiss_roll
from sklearn.neighbors import NearestNeighbors

from dsemiboost import similarity_matrix
from dsemiboost.data import sizes
from dsemiboost.errors import InputError
from tests import reference
from tests.problems import make_classifier, make_problem

X = make_problem(900)[0]
V = np.random.default_rng(0).random((900, 3))


def build_paper_matrix(X, **parameters):
    return similarity_matrix(X, method="paper", **parameters)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("kind", "expected"),
    [("rbf", reference.compute_rbf(X, 3.0)), ("knn", reference.compute_knn(X, 10, 3.0))],
)
def test_layout_equals_reference(kind, expected):
    S = build_paper_matrix(da.from_array(X, (77, 2)), similarity=kind, sigma=3.0)
    matrix = S.to_dask().compute()
    assert S.to_dask().numblocks[0] == 8
    assert matrix.dtype == np.float32
    np.testing.assert_allclose(sparse.csr_array(matrix).toarray(), expected, atol=1e-4)
    np.testing.assert_allclose((S @ V).compute(), expected @ V, rtol=1e-4)
    np.testing.assert_allclose((S @ V[:, 0]).compute(), expected @ V[:, 0], rtol=1e-4)


def test_stored_and_recomputed_tiles_are_identical(tmp_path):
    X, V = make_problem(2_500)[0], np.random.default_rng(0).random((2_500, 2))
    variants = [
        {"tiles": "recomputed"},
        {"tiles": "stored"},
        {"tiles": "stored", "store": tmp_path},
    ]
    matrices = [build_paper_matrix(X, sigma=3.0, **variant) for variant in variants]
    first, *others = [(S @ V).compute() for S in matrices]
    assert [S.facts["tiles"] for S in matrices] == ["recomputed", "memory", "store"]
    np.testing.assert_allclose(first, reference.compute_rbf(X, 3.0) @ V, rtol=1e-4)
    np.testing.assert_array_equal(others, [first, first])


def test_search_of_one_block_is_independent_of_the_thread_count(monkeypatch):
    monkeypatch.setattr("dsemiboost.similarity.graph.MAX_QUERIES", 64)
    X, matrices = make_swiss_roll(500, random_state=0)[0], []
    for n_threads in (1, 3):
        with dask.config.set(scheduler="threads", num_workers=n_threads):
            matrices.append(similarity_matrix(X, verbose=False).to_dask().compute().toarray())
    np.testing.assert_array_equal(*matrices)


def test_sigma_follows_percentile():
    expected = np.sqrt(0.1 * np.percentile(pdist(X, "sqeuclidean"), 30))
    assert build_paper_matrix(X, sigma_percentile=30).facts["sigma"] == pytest.approx(
        expected, 1e-3
    )


def test_sparse_features_are_not_scaled():
    features = sparse.random_array((900, 30), density=0.2, rng=0)
    expected = reference.compute_rbf(features.toarray(), 1.0) @ V
    np.testing.assert_allclose(
        (build_paper_matrix(features, sigma=1.0) @ V).compute(), expected, rtol=1e-4
    )


@pytest.mark.parametrize("kind", ["rbf", "knn"])
def test_large_offsets_keep_small_distances(kind):
    seconds = np.cumsum(np.random.default_rng(0).uniform(0.5, 1.5, (300, 1)), axis=0)
    expected = (
        reference.compute_rbf(seconds, 2.0)
        if kind == "rbf"
        else reference.compute_knn(seconds, 10, 2.0)
    )
    found = build_paper_matrix(1e9 + seconds, similarity=kind, sigma=2.0).to_dask().compute()
    np.testing.assert_allclose(sparse.csr_array(found).toarray(), expected, atol=2e-3)


@pytest.mark.parametrize("shape", ["curved", "isotropic", "sorted"])
def test_approximate_search_recall(shape, monkeypatch):
    monkeypatch.setattr(sizes, "MAX_BLOCK_ROWS", 1_600)
    rng = np.random.default_rng(0)
    if shape == "isotropic":
        X = rng.normal(size=(25_000, 12))
    else:
        X = make_swiss_roll(25_000, noise=1, random_state=0)[0] @ rng.normal(size=(3, 12))
    if shape == "sorted":
        X = X[X[:, 0].argsort()]
    S = build_paper_matrix(X, similarity="knn", sigma=100.0)
    rows = rng.choice(len(X), 1_500, replace=False)
    true = NearestNeighbors(n_neighbors=11).fit(X).kneighbors(X[rows])[1][:, 1:]
    matrix = sparse.csr_array(S.to_dask().compute())
    assert (S.facts["search"], len(S.spans)) == ("approximate", 16)
    assert (matrix[rows.repeat(10), true.ravel()] > 0).mean() >= 0.95
    assert abs(matrix - matrix.T).max() == 0


@pytest.mark.usefixtures("small_blocks")
def test_duplicates_keep_neighbors_and_are_no_hubs():
    X = make_problem(8_000)[0]
    X[np.random.default_rng(0).random(8_000) < 0.75] = X[0]
    matrix = sparse.csr_array(similarity_matrix(X).to_dask().compute())
    degrees = np.diff(matrix.indptr)
    assert np.isfinite(matrix.data).all()
    assert degrees.min() >= 10
    assert degrees.max() < 300


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    "container",
    [
        np.asarray,
        sparse.coo_matrix,
        lambda S: da.from_array(S, 130),
        lambda S: da.from_array(S, (130, -1)).map_blocks(sparse.csr_matrix),
    ],
)
def test_precomputed_matrix_is_symmetrized(container):
    X, y, _ = make_problem(n_classes=2)
    asymmetric = reference.compute_rbf(X, 3.0) * np.random.default_rng(0).random((500, 500))
    model = make_classifier(method="paper", similarity="precomputed", draw="top")
    model.fit(X, y, similarity_matrix=container(asymmetric))
    expected = reference.run_semiboost(X, y, (asymmetric + asymmetric.T) / 2, model.estimator, 3)
    np.testing.assert_allclose(model.estimator_weights_, [r[3] for r in expected], rtol=1e-3)


@pytest.mark.parametrize(
    "matrix", [reference.compute_rbf(X, 3.0), sparse.csr_array(reference.compute_knn(X, 10))]
)
def test_default_method_gains_from_precomputed_matrix(matrix):
    _, y, truth = make_problem(900, per_class=1)
    model = make_classifier(similarity="precomputed").fit(X, y, similarity_matrix=matrix)
    labels_alone = model.estimator.fit(X[y >= 0], y[y >= 0])
    assert model.score(X, truth) > labels_alone.score(X, truth)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.ones((500, 499)), r"shape \(500, 499\)"),
        (-np.eye(500), "negative"),
        (-sparse.eye_array(500), "negative"),
        (np.full((500, 500), np.nan), "missing"),
    ],
)
def test_invalid_precomputed_matrix_is_refused(matrix, message):
    with pytest.raises(InputError, match=message):
        make_classifier(similarity="precomputed").fit(*make_problem()[:2], similarity_matrix=matrix)
