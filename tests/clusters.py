"""Real clusters on loopback."""

import time

from distributed import LocalCluster


def start_local_cluster(n_workers, **options):
    defaults = {"threads_per_worker": 1, "protocol": "tcp://", "silence_logs": False}
    return LocalCluster(
        n_workers=n_workers,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        **defaults | options,
    )


def list_remaining_keys(client):
    """Return the scheduler's task keys, after waiting up to 5 s for pending releases."""
    for _ in range(100):
        keys = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks))
        if not keys:
            break
        time.sleep(0.05)
    return keys
