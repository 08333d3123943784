import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from dsemiboost.execution.session import Session
from dsemiboost.similarity import cells, search
from dsemiboost.similarity.cells import (
    MAX_PROBES,
    InvertedIndex,
    calibrate_probes,
    find_nearest_points,
    fit_cells,
    fit_kmeans,
    index_points,
)


@given(st.integers(0, 2**31), st.integers(1, 30), st.integers(1, 6))
def test_index_with_complete_lists_is_exact(seed, n_points, k):
    rng = np.random.default_rng(seed)
    points, centroids, queries = (rng.random((n, 3), np.float32) for n in (n_points, 5, 40))
    found = InvertedIndex.from_points(points, centroids, lists_per_point=5).find_points(queries, k)

    distances = cdist(queries, points)
    np.testing.assert_allclose(
        np.take_along_axis(distances, found[:, :n_points], 1), np.sort(distances)[:, :k], atol=1e-4
    )
    assert (found[:, n_points:] == -1).all()


def test_index_with_short_lists_has_high_recall_and_skips_empty_lists():
    points, queries = np.random.default_rng(0).random((2, 2_000, 3), np.float32)
    queries[0] = 9
    index = InvertedIndex.from_points(
        points, np.vstack([fit_kmeans(points, 60), queries[:1]]), lists_per_point=4
    )
    found = index.find_points(queries, 1)[:, 0]
    assert np.mean([len(entries) for entries in index.lists]) < 200
    assert (found == cdist(queries, points).argmin(axis=1)).mean() > 0.99
    assert found.min() >= 0


def test_probes_are_limited_for_large_isotropic_data():
    points = np.random.default_rng(0).standard_normal((4_000, 64), np.float32)
    centers, exact = fit_cells(points, 200_000), find_nearest_points(points, points[:30], 11)
    calibrated, recall = calibrate_probes(centers, points[:30], exact, n_rows=1_000_000)
    assert calibrated.n_probes == MAX_PROBES
    assert recall < 0.95


def test_index_gains_levels_and_keeps_its_recall(monkeypatch):
    monkeypatch.setattr(cells, "MAX_SCANNED_POINTS", 32)
    points, queries = np.random.default_rng(0).random((2, 8_000, 3), np.float32)
    index = index_points(points, lists_per_point=8)
    assert len(index.centroids.centroids.points) == 32
    found = index.find_points(queries[:200], 1)[:, 0]
    assert (found == cdist(queries[:200], points).argmin(axis=1)).mean() > 0.99


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("n_distinct", [8_000, 3])
def test_cells_are_not_limited_by_the_sample_of_one_task(monkeypatch, n_distinct):
    monkeypatch.setattr(cells, "REGION_SAMPLE_ROWS", 100)
    monkeypatch.setattr(cells, "CELL_ROWS", 100)
    distinct = np.random.default_rng(0).random((n_distinct, 3), np.float32)
    points = da.from_array(np.resize(distinct, (8_000, 3)), (2_000, -1))
    facts = search.search_neighbors(Session(), points, 10, None, None).facts
    assert facts["cells"] >= min(n_distinct, 80)  # a sample of 100 rows gives at most 25
    assert facts["estimated_recall"] >= cells.TARGET_RECALL
