import numpy as np
from scipy.spatial.distance import cdist

from dsemiboost.similarity.neighbors import find_nearest_in_groups


def test_grouped_search_equals_a_search_in_each_group():
    rng = np.random.default_rng(0)
    queries, candidates = (rng.normal(1_000, 1, (n, 3)).astype(np.float32) for n in (60, 200))
    # Group 3 has two candidates, and group 4 has none.
    query_groups, groups = np.arange(60) % 5, np.r_[rng.integers(3, size=198), 3, 3]
    actual = find_nearest_in_groups(queries, query_groups, candidates, groups, 4)
    distances = cdist(queries, candidates, "sqeuclidean")
    distances[query_groups[:, None] != groups] = np.inf
    expected = np.sort(distances)[:, :4]
    is_found = np.isfinite(expected)
    np.testing.assert_array_equal(
        actual.indices, np.where(is_found, distances.argsort()[:, :4], -1)
    )
    np.testing.assert_allclose(actual.distances[is_found], expected[is_found], atol=1e-4)
