import numpy as np
import pytest
from dask.callbacks import Callback
from scipy import sparse
from scipy.spatial.distance import pdist

from dsemiboost.similarity.embedding import COMPONENTS, fit_embedding, restore_embedding


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def embed_rows(X):
    return fit_embedding(X, 0).transform(X)


def test_columns_in_the_same_units_keep_their_proportions(rng):
    X = rng.uniform(size=(200, 3)) * [1, 2, 4]
    ratios = pdist(embed_rows(X)) / pdist(X)
    assert ratios == pytest.approx(ratios[0], rel=1e-4)


def test_columns_in_different_units_get_the_same_range(rng):
    X = np.column_stack([rng.uniform(size=(200, 2)) * [0.01, 5e4], rng.random(200) < 0.02])
    assert np.ptp(embed_rows(X), axis=0) == pytest.approx(1)


@pytest.mark.parametrize("n_columns", [3, 100])
@pytest.mark.parametrize(("columns", "value"), [(0, 999_999_999), (1, -1e300), (slice(None), 1e6)])
def test_one_outlier_leaves_other_distances_unchanged(rng, n_columns, columns, value):
    X = rng.uniform(size=(500, 3)) @ rng.uniform(1, 2, size=(3, n_columns))
    X[:, 1] = 0
    expected = pdist(embed_rows(X)[1:])
    X[0, columns] = value
    points = embed_rows(X)
    assert pdist(points[1:]) == pytest.approx(expected, rel=0.05)
    assert np.linalg.norm(points[0]) < 5 * expected.max()


@pytest.mark.parametrize("table_width", [0, 3])
def test_text_columns_pass_through_with_equal_variance(rng, table_width):
    text = rng.normal(size=(200, 100)).astype(np.float32) / 10
    X = np.hstack([rng.uniform(0, 1e4, size=(200, table_width)), text])
    points = restore_embedding(fit_embedding(X, 0, 100).to_arrays()).transform(X)
    np.testing.assert_array_equal(points[:, table_width:], text)
    expected = text.var(axis=0).sum() * (2 if table_width else 1)
    assert points.var(axis=0).sum() == pytest.approx(expected, rel=1e-3)


def test_timestamps_that_differ_by_one_stay_apart():
    X = 1_700_000_000 + np.arange(100)[:, None]
    assert np.diff(embed_rows(X)[:, 0]) == pytest.approx(1 / 99, rel=1e-4)


def test_missing_values_and_constant_columns_map_to_zero():
    X = np.array([[0, 7, np.nan], [1, 7, np.nan], [2, 7, np.nan], [np.nan, 7, np.nan]])
    space, before = fit_embedding(X, 0), X.copy()
    assert space.transform(X).tolist() == [[-0.5, 0, 0], [0, 0, 0], [0.5, 0, 0], [0, 0, 0]]
    assert space.transform(np.array([[1, 99, 5.0]])).tolist() == [[0, 0, 0]]
    np.testing.assert_array_equal(X, before)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, np.float32])
def test_the_dtype_makes_no_difference(rng, dtype):
    X = rng.integers(2, size=(50, 6)).astype(float)
    points = embed_rows(np.asfortranarray(X.astype(dtype)))
    assert points.dtype == np.float32
    assert points.flags.c_contiguous
    np.testing.assert_array_equal(points, embed_rows(X))


def test_noise_columns_are_attenuated_only_beside_a_signal(rng):
    noise = rng.normal(size=(2000, 30))
    ratios = pdist(embed_rows(noise)[:50]) / pdist(noise[:50])
    assert ratios == pytest.approx(ratios[0], rel=1e-3)
    signal = rng.uniform(-2, 2, size=(2000, 2)) @ rng.normal(size=(2, 30)) / 3
    plain, filtered = (
        np.corrcoef(pdist(points[:50]), pdist(signal[:50]))[0, 1]
        for points in (signal + noise, embed_rows(signal + noise))
    )
    assert filtered > plain + 0.1


def test_wide_data_is_projected_onto_its_structure(rng):
    X = rng.uniform(size=(300, 8)) @ rng.normal(size=(8, 500))
    points = embed_rows(X)
    assert points.shape == (300, COMPONENTS)
    ratios = pdist(points) / pdist(X)
    assert ratios == pytest.approx(ratios[0], rel=1e-3)


def test_a_narrow_sparse_table_equals_the_dense_one(rng):
    X = sparse.random_array((200, 30), density=0.2, format="csr", rng=rng)
    np.testing.assert_array_equal(embed_rows(X), embed_rows(X.toarray()))


def test_documents_are_compared_by_topic_and_not_by_length(rng):
    topic = np.arange(300) % 2
    words = rng.integers(200, size=(300, 20)) * 500 + topic[:, None] * 100_000
    counts = np.repeat(rng.integers(1, 50, size=300), 20)
    X = sparse.csr_array((counts, (np.arange(6000) // 20, words.ravel())), shape=(300, 200_000))
    points = embed_rows(X)
    np.testing.assert_array_equal(
        restore_embedding(fit_embedding(X, 0).to_arrays()).transform(X), points
    )
    cosines = points @ points.T
    assert cosines.diagonal() == pytest.approx(1, abs=1e-5)
    np.testing.assert_array_equal(topic[cosines.argsort(axis=1)[:, -2]], topic)


@pytest.mark.parametrize("X", [np.ones((1, 100)), np.zeros((5, 2)), sparse.csr_array((4, 5000))])
def test_data_without_variation_maps_to_the_origin(X):
    space = fit_embedding(X, 0)
    assert not space.transform(X).any()
    assert len(space.transform(X[:0])) == 0


def test_fitting_starts_no_dask_computation(rng):
    """It runs inside a task, where waiting on the cluster could deadlock."""
    started = []
    with Callback(start=started.append):
        fit_embedding(rng.normal(size=(100, 80)) * np.arange(80), 0)
    assert not started
