import numpy as np
import pandas as pd
import pytest

from dsemiboost import load
from dsemiboost.jobs.publishing import OutputDirectory
from pipelines.nights import simulate_nights
from tests.jobs.support import (
    N_LABELS,
    locate_current_run,
    make_moons_table,
    read_index,
    read_predictions,
    read_summary,
    run_cli,
    run_successfully,
)

ONE_ROUND = ("--set", "model.n_rounds=1")


def remove_validation(job):
    job.write_text(job.read_text().replace('validation.path = "validation.csv"', ""))


def test_short_schedule_publishes_only_good_nights(tmp_path):
    events = ["corrections", "shuffled labels", "zero features", "new class", "unit change"]
    events += ["class missing", "rows gone", "new column"]
    flags = ("--set", "model.learner=sklearn.naive_bayes.GaussianNB", *ONE_ROUND)
    nights = list(simulate_nights(tmp_path, 9, dict(enumerate(events, start=2)), flags=flags))
    assert [night for night in nights if not night.is_correct] == []
    assert "score check failed" in nights[2].message
    assert "table check failed: column 'pressure'" in nights[5].message


def test_accepted_change_does_not_stop_next_run(job, out):
    remove_validation(job)
    run_successfully("run", job)
    expected = read_predictions(out)
    rows = make_moons_table()[0].replace({"kind": {"upper": "lower", "lower": "upper"}})
    rows.to_csv(job.with_name("rows.csv"), index=False)
    result = run_cli("run", job)
    assert result.code == 3
    assert "predictions check failed" in result.out
    actual = pd.read_parquet(out / read_index(out)["predictions"])
    assert actual["prediction"].equals(expected["prediction"])

    run_successfully("accept", out)
    assert out / read_index(out)["predictions"] == locate_current_run(out) / "predictions.parquet"
    rows[:-1].to_csv(job.with_name("rows.csv"), index=False)
    assert "Published" in run_successfully("run", job).out
    assert read_index(out)["runs"][1] in run_successfully("rollback", out).out


def test_small_losses_do_not_accumulate(tmp_path, out):
    """The labels' boundary moves each night, which costs 0.04 on the validation rows."""
    x = np.linspace(0, 1, 200)
    pd.DataFrame({"x": x + 1e-3, "y": x > 0.5}).to_csv(tmp_path / "validation.csv", index=False)
    flags = ["--validation", tmp_path / "validation.csv", "--tolerance", 0.05, "--no-report"]
    flags += ["--learner", "sklearn.tree.DecisionTreeClassifier", "--label", "y", *ONE_ROUND]
    results = []
    for boundary in (0.5, 0.54, 0.58):
        pd.DataFrame({"x": x, "y": x > boundary}).to_csv(tmp_path / "rows.csv", index=False)
        results.append(run_cli("fit", tmp_path / "rows.csv", "--out", out, *flags))
    assert [result.code for result in results] == [0, 0, 3]
    assert f"for the best recent run, {read_index(out)['runs'][0]}" in results[2].out


def test_model_that_ignores_rare_class_is_rejected(job, out):
    rows = make_moons_table(400, 400, seed=1)[0]
    rare = rows.index[rows["kind"] == "upper"]
    rows.drop(rare[1:]).to_csv(job.with_name("validation.csv"), index=False)
    run_successfully("run", job)
    dummy = ("--set", "model.learner=sklearn.dummy.DummyClassifier")
    threshold = ("--set", "publish.threshold=0.999", "--set", "publish.positive_class=upper")
    assert run_cli("run", job, *dummy, *threshold).code == 3
    assert read_summary(out)["metrics"]["validation_accuracy"] > 0.99


def test_threshold_applies_to_positive_class(job, out):
    flags = ("--set", "model.learner=sklearn.naive_bayes.GaussianNB", *ONE_ROUND)
    flags += ("--set", "publish.threshold=0.2")
    assert "publish.positive_class" in run_cli("run", job, *flags).err
    run_successfully("run", job, *flags, "--set", "publish.positive_class=lower")
    predictions = read_predictions(out)
    assert predictions["probability_lower"].between(0.2, 0.5).any()
    assert (predictions["prediction"] == "lower").equals(predictions["probability_lower"] >= 0.2)
    rows = make_moons_table()[0]
    assert load(out).predict(rows).tolist() == predictions["prediction"].tolist()
    run_successfully("predict", out, job.with_name("rows.csv"), "--out", out.with_name("p.parquet"))
    assert pd.read_parquet(out.with_name("p.parquet")).equals(predictions)


@pytest.mark.parametrize("shared", ["ids", "features"])
def test_labels_of_validation_rows_are_withheld(job, out, shared):
    rows = make_moons_table(n_labels=N_LABELS + 30)[0]
    rows["kind"] = rows["kind"].map({"upper": 0, "lower": 1}).fillna(-1).astype(int)
    rows.to_csv(job.with_name("rows.csv"), index=False)
    validation = rows[N_LABELS : N_LABELS + 30]
    changes = {"a": validation["a"] + 0.01} if shared == "ids" else {"key": "v" + validation["key"]}
    validation.assign(**changes).to_csv(job.with_name("validation.csv"), index=False)
    run_successfully("run", job)
    summary = read_summary(out)
    assert (summary["fit"]["labeled"], summary["input"]["withheld_labels"]) == (N_LABELS, 30)


def test_labels_in_a_group_of_validation_rows_are_withheld(job, out):
    for name, size in (("rows.csv", (400, 40, 0)), ("validation.csv", (20, 20, 1))):
        rows = make_moons_table(*size)[0]
        rows.assign(patient=rows.index // 2).drop(columns="key").to_csv(
            job.with_name(name), index=False
        )
    job.write_text(job.read_text().replace('id = "key"', 'group = "patient"'))
    run_successfully("run", job)
    assert read_summary(out)["input"]["withheld_labels"] == 20


def test_current_model_is_not_scored_on_rows_that_it_was_fitted_on(job, out):
    rows = make_moons_table(n_labels=100)[0]
    rows.to_csv(job.with_name("rows.csv"), index=False)
    rows[:30].to_csv(job.with_name("validation.csv"), index=False)
    original = job.read_text()
    remove_validation(job)
    run_successfully("run", job)
    job.write_text(original)
    run_successfully("run", job)
    previous = [key for key in read_summary(out)["metrics"] if key.startswith("previous")]
    assert previous == ["previous_held_out_balanced_accuracy"]


def test_training_file_given_as_validation_is_scored_on_held_out_labels(job, out):
    run_successfully("run", job, "--set", f"validation.path={job.parent}/rows.csv")
    assert "held_out_balanced_accuracy" in read_summary(out)["metrics"]
    assert "validation_accuracy" not in read_summary(out)["metrics"]


def test_failed_run_is_listed_and_its_rows_are_predicted(job, out, first_run):
    original = job.with_name("rows.csv").read_text()
    make_moons_table(450)[0].assign(kind="upper").to_csv(job.with_name("rows.csv"), index=False)
    assert run_cli("run", job).code == 2
    assert len(pd.read_parquet(out / read_index(out)["predictions"])) == 450
    states = {run.state: run.reason for run in OutputDirectory(str(out)).list_runs()}
    assert states.keys() == {"current", "failed"}
    assert "class" in states["failed"]

    labels = job.with_name("labels.csv")
    make_moons_table(20)[0][["key", "kind"]].assign(key=lambda rows: "x" + rows["key"]).to_csv(
        labels, index=False
    )
    make_moons_table(500)[0].drop(columns="kind").to_csv(job.with_name("rows.csv"), index=False)
    assert run_cli("run", job, "--set", f"data.labels={labels}").code == 2
    assert len(pd.read_parquet(out / read_index(out)["predictions"])) == 500

    job.with_name("rows.csv").write_text(original)
    run_successfully("run", job)
    assert len(pd.read_parquet(out / read_index(out)["predictions"])) == 400
    assert len(list((out / "runs").iterdir())) == 2


def test_rows_without_the_group_column_are_predicted(job, out):
    rows = make_moons_table(450)[0]
    rows[:400].assign(site=np.arange(400) // 2).to_csv(job.with_name("rows.csv"), index=False)
    command = "fit", job.with_name("rows.csv"), "--label", "kind", "--id", "key", "--group", "site"
    run_successfully(*command, "--out", out, "--no-report", *ONE_ROUND)
    rows.to_csv(job.with_name("rows.csv"), index=False)
    assert run_cli(*command, "--out", out, "--no-report", *ONE_ROUND).code == 2
    assert len(pd.read_parquet(out / read_index(out)["predictions"])) == 450


@pytest.mark.parametrize("has_validation", [False, True])
def test_first_model_from_shuffled_labels_is_not_promoted(job, out, has_validation):
    rng, data = np.random.default_rng(0), job.with_name("rows.csv")
    rows = make_moons_table(n_labels=200)[0]
    rows.assign(kind=rng.permutation(rows["kind"])).to_csv(data, index=False)
    if not has_validation:
        remove_validation(job)
    result = run_cli("run", job)
    assert result.code == 3
    assert "no better than guessing" in result.out
    assert read_index(out)["current"] is None
    assert (run_cli("run", job).code, len(read_index(out)["runs"])) == (3, 1)
    assert "no current run" in run_cli("predict", out, data, "--out", out.with_name("p.csv")).err

    if has_validation:
        run_successfully("accept", out)
    else:
        rows.to_csv(data, index=False)
        run_successfully("run", job)
    assert read_index(out)["current"] == read_index(out)["runs"][-1]
