import dask.array as da
import numpy as np
import pytest

from dsemiboost.boosting.plan import ProblemSize, make_plan
from dsemiboost.errors import InputError
from dsemiboost.execution.preflight import ClusterCapacity
from tests.problems import make_classifier, make_problem

GB = 2**30
TEN_MILLION = ProblemSize(10_000_000, 32, 10, "sparse", 10, is_embedded=True)


def test_progress_starts_with_plan_and_ends_with_rounds():
    steps = []
    make_classifier().fit(*make_problem()[:2], progress=steps.append)
    assert steps[0].phase == "plan"
    assert steps[0].note.startswith("500 rows in 1 block; sparse similarity")
    assert steps[-1][:3] == ("Rounds", 3, 3)


def test_oversized_tiles_are_refused_before_reading(tmp_path):
    X = da.zeros((20_000_000, 2), chunks=1_000_000).map_blocks(
        lambda _: 1 / 0, meta=np.empty((0, 2))
    )
    y = da.concatenate([np.array([0, 1], "i1"), da.full(19_999_998, -1, dtype="i1")])
    with pytest.raises(InputError, match=r"TiB in the store.*similarity='knn'"):
        make_classifier(method="paper", tiles="stored", store=tmp_path).fit(X, y)


@pytest.mark.parametrize(
    ("capacity", "remedy"),
    [
        (ClusterCapacity(0, GB, 2 * GB, 0), "Use a distributed.Client"),
        (ClusterCapacity(2, GB // 50, 2 * GB, 99 * GB), "fewer threads"),
        (ClusterCapacity(2, GB, 2 * GB, GB), "Add workers"),
    ],
)
def test_oversized_plan_is_refused_with_remedy(capacity, remedy):
    with pytest.raises(InputError, match=remedy):
        make_plan(TEN_MILLION, "auto", capacity, has_store=False, free_disk=None)


@pytest.mark.parametrize(
    ("n_features", "free_disk", "storage"),
    [(32, 99 * GB, "recomputed"), (784, 99 * GB, "store"), (784, GB, "recomputed")],
)
def test_tiles_are_stored_if_faster_and_they_fit(n_features, free_disk, storage):
    size = ProblemSize(40_000, n_features, 2, "all pairs", 10, is_embedded=False)
    assert (
        make_plan(size, "auto", ClusterCapacity(2, GB, 2 * GB, GB), True, free_disk).tiles
        == storage
    )
