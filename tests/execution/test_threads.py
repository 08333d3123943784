from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_info, threadpool_limits

from dsemiboost.execution.threads import limit_native_threads


def get_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info()}


def test_limit_applies_in_a_task_thread_while_the_caller_holds_another():
    with ThreadPoolExecutor(1) as pool, threadpool_limits(2):
        before = get_thread_counts()
        assert pool.submit(limit_native_threads()(get_thread_counts)).result() == {1}
        assert get_thread_counts() == before
