import dask

from dsemiboost.execution.placement import make_annotations

KEYS = [*(("map", index, 0) for index in range(4)), ("shuffle_split", 0), "total"]


def test_block_maps_prefer_ranges_of_workers_and_splits_have_priority(client):
    first, second = sorted(client.nthreads())
    annotations = make_annotations(client, KEYS, block_counts={4})
    assert list(map(annotations["workers"], KEYS)) == [[first], [first], [second], [second], [], []]
    assert annotations["allow_other_workers"]
    assert list(map(annotations["priority"], KEYS)) == [0, 0, 0, 0, 1, 0]


def test_annotations_of_the_caller_take_precedence(client):
    with dask.annotate(workers=["127.0.0.1"]):
        assert make_annotations(client, KEYS, block_counts={4}) == {}
