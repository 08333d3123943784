"""A job on separate hosts: network namespaces that share no directory."""

import pytest

from pipelines.hosts import deploy_hosts, find_missing_requirement, measure_run


def test_run_on_separate_hosts_matches_one_machine(tmp_path):
    if reason := find_missing_requirement():
        pytest.skip(reason)
    with deploy_hosts(tmp_path, row_count=500) as deployment:
        traffic = measure_run(deployment)
        deployment.check_predictions("run")
    assert traffic.loc["Rounds", "driver"] > 0
    assert (traffic.sum() > 0).all()
