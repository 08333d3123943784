import os
import signal

import pandas as pd
import pytest

from tests.jobs.support import (
    N_LABELS,
    PAUSE_AT_ROUND,
    locate_current_run,
    make_moons_table,
    read_files,
    read_index,
    read_predictions,
    read_summary,
    run_cli,
    run_successfully,
)
from tests.processes import ModuleProcess, wait_until

RESUME_HINT = "Finished work is kept, and the same command resumes."


def test_unchanged_inputs_write_nothing(job, out, first_run):
    before = read_files(out)
    os.utime(job.with_name("rows.csv"))
    assert "Nothing changed" in run_successfully("run", job).out
    assert read_files(out) == before


def test_fit_flags_equal_job_file(job, out, monkeypatch, first_run):
    monkeypatch.chdir(job.parent)
    flags = "rows.csv --label kind --id key --validation validation.csv --no-report --out out"
    learner = "sklearn.tree.DecisionTreeClassifier"
    result = run_successfully("fit", *flags.split(), "--learner", learner, "--n-rounds", 1)
    assert "Nothing changed" in result.out


def test_learner_factory_has_same_fingerprint_in_another_process(job, tmp_path):
    run = ("run", job, "--set", "model.learner=tests.jobs.support.make_learner")
    run_successfully(*run)
    assert ModuleProcess("dsemiboost", *run, log=tmp_path / "log").wait() == 0
    assert "Nothing changed" in (tmp_path / "log").read_text()


def test_validation_rows_without_labels_are_refused_before_the_fit(job, out):
    make_moons_table(n_labels=0)[0].to_csv(job.with_name("validation.csv"), index=False)
    result = run_cli("run", job)
    assert result.code == 2
    assert "In the validation data: No row has a label in a column 'kind'" in result.err
    assert not out.exists()


def test_report_error_does_not_block_publishing(job, out, monkeypatch):
    monkeypatch.setattr("dsemiboost.jobs.run.report", lambda *_, **__: 1 / 0)
    assert (
        "No report was written" in run_successfully("run", job, "--set", "publish.report=true").err
    )
    assert (locate_current_run(out) / "model.skops").exists()


@pytest.mark.parametrize(
    ("labels", "marker"), [({"upper": 1, "lower": 2}, "0"), ({"upper": "A", "lower": "B"}, "Open")]
)
def test_unlabeled_marker_is_parsed_like_labels(job, out, labels, marker):
    rows = make_moons_table()[0]
    rows["kind"] = [labels.get(kind, marker) for kind in rows.kind]
    for name in ("rows.csv", "validation.csv"):
        rows.to_csv(job.with_name(name), index=False)
    run_successfully(
        "run", job, "--set", f"model.unlabeled='{marker}'", "--set", "data.lowercase=true"
    )
    assert read_summary(out)["fit"]["labeled"] == N_LABELS


def test_new_labels_reuse_the_similarity(job, out, first_run):
    make_moons_table(n_labels=30)[0].to_csv(job.with_name("rows.csv"), index=False)
    run_successfully("run", job, "--set", "publish.tolerance=1")
    fit = read_summary(out)["fit"]
    assert (fit["similarity"]["reused"], fit["evidence_reused"]) == (True, False)
    assert (fit["labeled"], fit["rounds_resumed"]) == (30, 0)


def test_changed_value_is_detected_with_same_size_and_mtime(job, out, tmp_path, first_run):
    file = job.with_name("rows.csv")
    stat, text = file.stat(), file.read_text()
    file.write_text(text.replace(",0.", ",9.", 1))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    run_successfully("run", job, "--set", "publish.tolerance=1")
    fit = read_summary(out)["fit"]
    assert (fit["similarity"]["reused"], fit["rounds_resumed"]) == (False, 0)
    run_successfully("run", job, "--out", tmp_path / "uncached")
    pd.testing.assert_frame_equal(read_predictions(out), read_predictions(tmp_path / "uncached"))


def test_patience_passes_validation_rows_to_fit(job, out):
    run_successfully("run", job, "--set", "model.patience=1")
    assert "validation_accuracy" in read_summary(out)["history"][0]


@pytest.mark.parametrize(
    ("signal_number", "code", "expected_log"),
    [
        (signal.SIGKILL, -9, ""),
        (signal.SIGTERM, 143, f"dsemiboost: Terminated. {RESUME_HINT}\n"),
        (signal.SIGINT, 130, f"dsemiboost: Interrupted. {RESUME_HINT}\n"),
    ],
    ids=["SIGKILL", "SIGTERM", "SIGINT"],
)
def test_killed_driver_resumes(
    pausing_job, pause, out, expected_predictions, signal_number, code, expected_log
):
    log = pause.with_name("driver.log")
    driver = ModuleProcess("dsemiboost", "run", pausing_job, "--quiet", log=log)
    try:
        wait_until(pause.with_name("paused").exists)
        second_run = run_cli("run", pausing_job)
        assert second_run.code == 5
        assert "running" in run_successfully("runs", out).out
        assert f"in use by process {driver.pid}" in second_run.err
        driver.send_signal(signal_number)
        # The learner is still paused, so this shows that the driver does not wait for it.
        assert driver.wait(20) == code
    finally:
        driver.kill()
    assert log.read_text() == expected_log
    assert not (out / "current.json").exists()
    state = "failed" if signal_number == signal.SIGKILL else "cancelled"
    assert run_successfully("runs", out).out.split()[1] == state

    pause.unlink()
    run_successfully("run", pausing_job)
    fit = read_summary(out)["fit"]
    assert (fit["similarity"]["reused"], fit["evidence_reused"]) == (True, True)
    assert fit["rounds_resumed"] == PAUSE_AT_ROUND - 1
    pd.testing.assert_frame_equal(read_predictions(out), expected_predictions, check_exact=True)
    assert [path.name for path in (out / "runs").iterdir()] == read_index(out)["runs"]


def test_predict_requires_trusted_for_custom_learner(pausing_job, pause, out):
    pause.unlink()
    run_successfully("run", pausing_job, "--set", "model.n_rounds=1")
    command = ("predict", out, pause.with_name("rows.csv"), "--out", pause.with_name("actual.csv"))
    refused = run_cli(*command)
    assert refused.code == 2
    assert "--trusted tests.jobs.support.PausingTree" in refused.err
    run_successfully(*command, "--trusted", "tests.jobs.support.PausingTree")


@pytest.mark.parametrize("name", ["models", "."])
def test_output_may_be_inside_data_directory(tmp_path, name):
    make_moons_table()[0].to_parquet(tmp_path / "rows.parquet")
    fit = ("fit", tmp_path, "--label", "kind", "--id", "key", "--out", tmp_path / name)
    fit += ("--learner", "sklearn.tree.DecisionTreeClassifier", "--n-rounds", 1, "--no-report")
    run_successfully(*fit)
    assert "Nothing changed" in run_successfully(*fit).out
