import errno
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from fsspec.implementations.local import LocalFileSystem

from tests.jobs.support import (
    locate_current_run,
    read_files,
    read_index,
    read_predictions,
    read_summary,
    run_cli,
    run_successfully,
    run_variant,
)

DUMMY_LEARNER = ("--set", "model.learner=sklearn.dummy.DummyClassifier")


def test_worse_model_is_stored_but_not_promoted(job, out, first_run):
    (first_run / "predictions.parquet").unlink()  # The comparison does not need it.
    refused = run_cli("run", job, *DUMMY_LEARNER)
    assert (refused.code, locate_current_run(out)) == (3, first_run)
    metrics, first_metrics = read_summary(out)["metrics"], read_summary(out, 0)["metrics"]
    assert (metrics["rows"], metrics["validation_accuracy"]) == (400, 0.5)
    assert metrics["previous_validation_accuracy"] == first_metrics["validation_accuracy"]
    assert "not promoted" in run_successfully("runs", out).out.splitlines()[1]

    again = run_cli("run", job, *DUMMY_LEARNER)
    assert (again.code, len(read_index(out)["runs"])) == (3, 2)
    run_successfully("rollback", out, "--to", read_summary(out)["run"])
    assert read_predictions(out).prediction.nunique() == 1
    run_successfully("run", job, *DUMMY_LEARNER)


def test_model_is_not_promoted_if_current_model_lacks_a_column(job, out, first_run):
    for file in job.parent.glob("*.csv"):
        file.write_text(file.read_text().replace("key,a,b", "key,a,c"))
    result = run_cli("run", job)
    assert result.code == 3
    assert "current model cannot be scored" in result.out


def test_rollback_skips_rejected_runs_and_persists_if_inputs_are_unchanged(
    job, out, tmp_path, first_run
):
    first_predictions = read_predictions(out)
    assert run_cli("run", job, *DUMMY_LEARNER).code == 3
    assert run_variant(job, 1, *DUMMY_LEARNER).code == 0
    run_successfully("rollback", out)
    assert "Nothing changed" in run_variant(job, 1, *DUMMY_LEARNER).out
    assert locate_current_run(out) == first_run
    run_successfully("predict", out, tmp_path / "rows.csv", "--out", tmp_path / "actual.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "actual.parquet"), first_predictions)
    assert "no promoted run before" in run_cli("rollback", out).err
    assert "has no run" in run_cli("rollback", out, "--to", "yesterday").err


def test_run_with_deleted_model_is_replaced(job, out, first_run):
    assert run_variant(job, 1).code == 0
    run_successfully("rollback", out)
    (first_run / "model.skops").unlink()
    assert "Published" in run_variant(job, 1).out
    assert "was deleted" in run_cli("rollback", out, "--to", first_run.name).err
    assert (locate_current_run(out) / "model.skops").exists()
    assert f"{first_run.name}  incomplete" in run_successfully("runs", out).out

    (locate_current_run(out) / "model.skops").unlink()  # now that of the latest run
    assert "Published" in run_variant(job, 1).out


def test_lost_index_is_restored_from_last_promoted_run(job, out, first_run):
    (out / "current.json").write_text('{"current": "edited", "runs": []}')
    assert "damaged" in run_cli("run", job).err
    (out / "current.json").unlink()
    assert first_run.name in run_cli("rollback", out).err
    run_successfully("rollback", out, "--to", first_run.name)

    (out / "current.json").unlink()
    result = run_cli("run", job, *DUMMY_LEARNER)
    assert (result.code, locate_current_run(out)) == (3, first_run)
    assert "current.json was missing" in result.err


def test_restored_run_is_kept_and_can_become_current(job, out, tmp_path, first_run):
    keep_one = ("--set", "publish.keep_runs=1")
    shutil.copytree(first_run, tmp_path / "backup")
    assert run_variant(job, 1, *keep_one).code == 0
    assert not first_run.exists()

    shutil.copytree(tmp_path / "backup", first_run)
    assert run_variant(job, 2, *keep_one).code == 0
    run_successfully("rollback", out, "--to", first_run.name)
    assert locate_current_run(out) == first_run
    run_successfully("predict", out, tmp_path / "rows.csv", "--out", tmp_path / "actual.csv")


def test_unloadable_current_model_is_compared_by_recorded_score(job, out, first_run):
    (locate_current_run(out) / "model.skops").write_bytes(b"damaged")
    rejected = run_cli("run", job, *DUMMY_LEARNER)
    assert rejected.code == 3
    assert "recorded" in rejected.out
    run_successfully("run", job)
    assert read_summary(out)["run"] == locate_current_run(out).name


def test_transient_storage_fault_changes_no_run(job, out, monkeypatch, first_run):
    before = read_files(out / "runs")

    def inject_fault(call):
        def call_or_raise(fs, path, *arguments, **options):
            if path in failing_paths:
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
            return call(fs, path, *arguments, **options)

        return call_or_raise

    with monkeypatch.context() as patch:
        for method in ("info", "cat_file"):
            patch.setattr(LocalFileSystem, method, inject_fault(getattr(LocalFileSystem, method)))
        for name in ("current.json", "model.skops", "similarity/*/zarr.json"):
            failing_paths = set(map(str, out.rglob(name)))
            assert run_variant(job, 0).code == 5, name
            assert read_files(out / "runs") == before, name
    assert "Published" in run_variant(job, 0).out
    assert read_summary(out)["fit"]["similarity"]["reused"]


def test_refused_first_run_leaves_directory_unchanged(job, out, tmp_path):
    validation = job.with_name("validation.csv")
    validation.write_text(validation.read_text().replace("upper", "U").replace("lower", "L"))
    (out / "store").mkdir(parents=True)
    result = run_cli("run", job, "--store", tmp_path / "store")
    assert result.code == 2
    assert "In the validation data: None of the labels" in result.err
    assert list(out.iterdir()) == [out / "store"]


def test_pruning_keeps_current_run_and_user_files(job, out, first_run):
    user_files = [
        out / "notes.txt",
        locate_current_run(out) / "notes.txt",
        out / "runs/mine",
        out / "store/mine",
    ]
    for file in user_files:
        file.write_text("user data")
    keep = ("--set", "publish.keep_runs=1", "--set", "publish.keep_stores=1")
    assert run_variant(job, 1, *keep).code == 0
    for override in ("model.n_neighbors=7", "publish.metric=accuracy"):
        assert run_cli("run", job, *keep, *DUMMY_LEARNER, "--set", override).code == 3
        current_key = read_summary(out, 0)["fit"]["similarity"]["fingerprint"]
        assert (out / "store/similarity" / current_key).exists()

    assert [read_summary(out, run)["promoted"] for run in (0, 1)] == [True, False]
    assert sorted(file.parent.name for file in out.glob("runs/*/model.skops")) == sorted(
        read_index(out)["runs"]
    )
    for kind in ("similarity", "fits"):
        assert len(list(out.glob(f"store/{kind}/*/zarr.json"))) == 1
    assert [file.read_text() for file in user_files] == ["user data"] * 4


@pytest.mark.parametrize("name", ["current.json", "runs/first/model.skops"])
def test_unmarked_directory_with_reserved_names_is_refused(job, out, name):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("user data")
    result = run_cli("run", job)
    assert result.code == 5
    assert "did not write" in result.err
    assert read_files(out) == {out / name: b"user data"}


def test_unknown_output_format_is_refused(job, out, first_run):
    (out / "dsemiboost-output.json").write_text('{"format": 99}')
    for command in (("run", job), ("runs", out)):
        assert "format 99" in run_cli(*command).err


def test_full_disk_leaves_previous_run_current(job, out, monkeypatch, first_run):
    before = read_files(out / "runs"), read_index(out)

    def inject_fault(move):
        def move_or_raise(source, target, *arguments, **options):
            if Path(target).name.startswith(name):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return move(source, target, *arguments, **options)

        return move_or_raise

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", inject_fault(os.replace))
        for name in ("predictions", "summary.json", "current.json"):
            result = run_variant(job, 1)
            assert result.code == 5, name
            assert "No space left" in result.err, name
            assert (read_files(out / "runs"), read_index(out)) == before, name
    assert run_variant(job, 1).code == 0
