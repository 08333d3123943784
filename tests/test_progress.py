import logging
import re

import pytest

from dsemiboost import progress
from dsemiboost.progress import PLAN, Step, log_progress
from tests.processes import wait_until


@pytest.fixture(autouse=True)
def capture_info(caplog):
    caplog.set_level(logging.INFO, "dsemiboost")


def test_each_phase_logs_one_start_and_one_end(caplog):
    with log_progress() as log_step:
        log_step(Step(PLAN, 1, 1, "2 blocks"))
        for done in (0, 1, 2, 0, 2):
            log_step(Step("Evidence", done, 2))
        for done in range(3):
            log_step(Step("Rounds", done, 5, f"round {done}"))
    assert [re.sub(r"[\d.]+ s", "T", message) for message in caplog.messages] == [
        "Plan: 2 blocks",
        "Evidence started",
        "Evidence finished in T",
        "Rounds started",
        "Rounds finished in T: round 2",
    ]


def test_long_phase_logs_heartbeats(caplog, monkeypatch):
    monkeypatch.setattr(progress, "HEARTBEAT_SECONDS", 0.05)
    with log_progress() as log_step:
        log_step(Step("Rounds", 1, 5))
        wait_until(lambda: caplog.text.count("Rounds at 1/5 after") >= 2)


def test_failed_phase_is_not_logged_as_finished(caplog):
    def fail_in_phase():
        with log_progress() as log_step:
            log_step(Step("Rounds", 1, 5))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail_in_phase()
    assert caplog.messages == ["Rounds started"]
