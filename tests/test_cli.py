import errno
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr

from dsemiboost import load
from dsemiboost.cli import COMMAND_SUMMARIES, parse_arguments
from dsemiboost.jobs.commands import COMMANDS
from tests.jobs.support import (
    N_LABELS,
    ROOT,
    locate_current_run,
    make_moons_table,
    read_predictions,
    read_summary,
    run_cli,
    run_successfully,
)
from tests.problems import make_classifier

TREE = ("--learner", "sklearn.tree.DecisionTreeClassifier", "--no-report", "--n-rounds", 1)


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_moons_table()[0].to_csv("rows.csv", index=False)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """The output directory of a fit with nothing but defaults."""
    directory = tmp_path_factory.mktemp("fitted")
    make_moons_table()[0].to_csv(data := directory / "rows.csv", index=False)
    run_successfully("fit", data, "--label", "kind", "--id", "key", "--out", directory / "out")
    return directory / "out"


def get_packages_imported_by_help(*command):
    program = """
import sys
before = set(sys.modules)
from dsemiboost.cli import main
try:
    main()
finally:
    print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    output = subprocess.check_output([sys.executable, "-c", program, *command, "--help"], text=True)
    assert output.startswith("usage: dsemiboost")
    return set(output.splitlines()[-1].split())


def test_help_imports_only_the_standard_library():
    assert get_packages_imported_by_help() == {"dsemiboost"}


def test_command_help_imports_no_numerical_library():
    assert get_packages_imported_by_help("fit").isdisjoint({"numpy", "dask", "pyarrow", "rich"})


READING_FLAGS = """label id labels format ignore text numbers missing lowercase no-lowercase
separator header no-header skip-rows skip-footer encoding decimal thousands date-format"""
FIT_FLAGS = """learner param method similarity similarity-columns n-rounds patience class-prior
unlabeled seed trusted validation metric tolerance keep-runs keep-stores predictions no-report"""
SCHEDULER_FLAGS = "scheduler scheduler-file timeout"
RELEASED_FLAGS = {
    "demo": "",
    "fit": f"out store set workers {READING_FLAGS} {FIT_FLAGS} {SCHEDULER_FLAGS}",
    "predict": f"out run trusted workers {READING_FLAGS} {SCHEDULER_FLAGS}",
    "suggest": f"count out run store trusted workers {READING_FLAGS} {SCHEDULER_FLAGS}",
    "run": f"out store set workers {SCHEDULER_FLAGS}",
    "submit": f"out store set {SCHEDULER_FLAGS}",
    "status": f"wait json {SCHEDULER_FLAGS}",
    "cancel": SCHEDULER_FLAGS,
    "runs": "",
    "rollback": "to",
}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_released_flags(command, capsys):
    with pytest.raises(SystemExit):
        parse_arguments([command, "--help"])
    expected = {"quiet", "debug", *RELEASED_FLAGS.get(command, "").split()}
    assert set(re.findall(r"--([\w-]+)", capsys.readouterr().out)) >= expected
    assert command in COMMAND_SUMMARIES


def test_demo_draws_progress_bars_and_reports_gain():
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-m", "dsemiboost", "demo"],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env={**os.environ, "TERM": "xterm", "PYTHONIOENCODING": "utf-8"},
    ) as demo:
        os.close(terminal)
        drawn = b""
        with suppress(OSError), os.fdopen(screen, "rb") as stream:  # Linux raises EIO at the end
            while chunk := stream.read1():
                drawn += chunk
        alone, boosted, _ = map(float, re.findall(rb"([\d.]+)%", demo.stdout.read()))
    assert demo.returncode == 0
    assert "━" in drawn.decode()
    assert boosted > alone + 5


def test_fit_publishes_model_predictions_report_and_summary(fitted):
    table, truth = make_moons_table()
    predicted = read_predictions(fitted)
    assert list(predicted) == [
        "key",
        "prediction",
        "probability_lower",
        "probability_upper",
        "label",
        "label_source",
    ]
    assert predicted.key.tolist() == table.key.tolist()
    assert (predicted.prediction == truth).mean() > 0.95
    model = load(locate_current_run(fitted) / "model.skops")
    assert model.predict(table[["a", "b"]]).tolist() == predicted.prediction.tolist()
    assert "</html>" in (locate_current_run(fitted) / "report.html").read_text()
    run_summary = read_summary(fitted)
    assert (run_summary["metrics"]["rows"], run_summary["fit"]["labeled"]) == (len(table), N_LABELS)
    assert run_summary["timings"]["Fitting"] > 0
    assert run_summary["versions"]["pandas"] == pd.__version__


def test_predict_matches_columns_by_name_and_logs_plain_lines(fitted):
    table, truth = make_moons_table(100, seed=5)
    table[["b", "key", "a"]].to_parquet("new.parquet")
    result = run_successfully("predict", fitted, "new.parquet", "--out", "new.csv", "--explain")
    predicted = pd.read_csv("new.csv", dtype={"key": str})
    assert predicted.key.tolist() == table.key.tolist()
    assert (predicted.prediction == truth).mean() > 0.9
    assert set(predicted.feature_1.dropna()) == {"a", "b"}
    assert re.fullmatch(r"([\d-]{10} [\d:]{8} [ -~]+\n)+", result.err)
    assert (
        run_successfully("predict", fitted, "new.parquet", "--out", "new.csv", "--quiet").err == ""
    )


def test_min_confidence_empties_uncertain_predictions(fitted):
    probabilities = read_predictions(fitted).filter(like="probability")
    limit = probabilities.max(axis=1).median() - 1e-6
    run_successfully("predict", fitted, "rows.csv", "--out", "p.csv", "--min-confidence", limit)
    expected = probabilities.max(axis=1) < limit
    assert expected.any()
    assert pd.read_csv("p.csv").prediction.isna().tolist() == expected.tolist()


def test_novelty_is_highest_for_distant_row(fitted):
    table = make_moons_table(20, seed=5)[0]
    table.loc[7, ["a", "b"]] = 5.0
    table.to_csv("rows.csv", index=False)
    run_successfully("predict", fitted, "rows.csv", "--out", "p.csv", "--novelty")
    assert pd.read_csv("p.csv").novelty.idxmax() == 7


def test_positive_class_flag_takes_a_label():
    options = "--threshold", 0.25, "--positive-class", "upper"
    run_successfully(
        "fit", "rows.csv", "--label", "kind", "--id", "key", "--out", "out", *TREE, *options
    )
    assert load("out").threshold_ == 0.25


def test_suggest_writes_unlabeled_rows(fitted):
    run_successfully("suggest", fitted, "rows.csv", "--out", "next.csv", "--count", 12)
    keys = pd.read_csv("next.csv").key
    assert keys.nunique() == 12
    assert keys.min() >= N_LABELS


@pytest.mark.parametrize("extension", ["csv", "xlsx", "jsonl", "parquet"])
def test_suggestions_that_are_not_labeled_yet_are_a_valid_labels_file(fitted, extension):
    pending = f"next.{extension}"
    run_successfully("suggest", fitted, "rows.csv", "--out", pending)
    options = "--id", "key", "--label", "kind", "--labels", pending
    assert f"{N_LABELS} labeled" in run_successfully("check", "rows.csv", *options).out
    run_successfully("suggest", fitted, "rows.csv", "--out", pending)


def test_suggest_does_not_replace_a_file_with_labels(fitted):
    run_successfully("suggest", fitted, "rows.csv", "--out", "next.csv")
    rows = pd.read_csv("next.csv", dtype=str)
    rows.loc[49, "kind"] = "upper"
    rows.to_csv("next.csv", index=False)
    assert "may hold labels" in run_cli("suggest", fitted, "rows.csv", "--out", "next.csv").err
    assert pd.read_csv("next.csv")["kind"].count() == 1


def test_suggest_reads_the_similarity_from_the_store(fitted, monkeypatch):
    monkeypatch.setattr("dsemiboost.evaluation.suggestions.POOL_ROWS", 100)
    command = "suggest", fitted, "rows.csv", "--count", 12
    run_successfully(*command, "--out", "built.csv")
    monkeypatch.delattr("dsemiboost.similarity.build.search_neighbors")
    run_successfully(*command, "--out", "read.csv", "--store", fitted / "store")
    assert Path("read.csv").read_text() == Path("built.csv").read_text()
    for path in (fitted, "absent"):
        result = run_cli(*command, "--out", "other.csv", "--store", path)
        assert "must name the store of an earlier fit" in result.err


def test_zarr_in_and_out(tmp_path):
    table, truth = make_moons_table()
    group = zarr.create_group("rows.zarr")
    group["X"] = table[["a", "b"]].to_numpy()
    group["y"] = np.where(table.kind.isna(), -1, truth == "upper")
    run_successfully("fit", "rows.zarr", "--label", "y", "--out", "out", *TREE)
    run_successfully("predict", "out", "rows.zarr", "--out", "predicted.zarr")
    assert (zarr.open("predicted.zarr")["prediction"][:] == (truth == "upper")).mean() > 0.9


def test_flags_reach_the_classifier(tmp_path):
    table = make_moons_table()[0]
    table["kind"] = table.kind.map({"upper": 1, "lower": -1}).astype("Int64")
    table["batch"] = table.index // 2
    table.to_csv("rows.csv", index=False, sep=";", decimal=",")
    flags = "--separator ; --decimal , --ignore key --unlabeled None --n-rounds 2 --seed 7"
    flags += " --class-prior=-1=0.4 --class-prior 1=0.6 --param max_depth=6 --set model.C=0.5"
    flags += " --class-weight=-1=2 --class-weight 1=1 --group batch"
    run_successfully("fit", "rows.csv", "--label", "kind", "--out", "out", *TREE, *flags.split())
    model = load(locate_current_run(tmp_path / "out") / "model.skops")
    assert model.classes_.tolist() == [-1, 1]
    assert model.feature_names_in_.tolist() == ["a", "b"]
    assert model.class_weight == {-1: 2, 1: 1}
    assert (model.n_rounds, model.random_state, model.C) == (2, 7, 0.5)
    assert (model.class_prior, model.estimator.max_depth) == ({-1: 0.4, 1: 0.6}, 6)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("fit absent.csv --label kind", "absent.csv"),
        ("fit rows.csv --label knid", "knid"),
        ("fit rows.csv", "--label"),
        ("fit rows.csv --label kind --id key --missing upper", "class"),
        (
            "fit rows.csv --label kind --learner sklearn.svm.Absent",
            "Cannot import --learner sklearn.svm.Absent",
        ),
        ("fit rows.csv --label kind --learner sklearn.svm.SVR", "not a scikit-learn classifier"),
        ("fit rows.csv --label kind --learner sklearn.svm.SVC --param depth=1", "depth"),
        ("fit rows.csv --label kind --id key --learner sklearn.svm.SVC --param C=-1", "'C'"),
        ("fit rows.csv --label kind --param C", "NAME=VALUE"),
        (
            "fit rows.csv --label kind --n-rounds many",
            "--n-rounds: Input should be a valid integer",
        ),
        ("fit rows.csv --label kind --scheduler nonsense://127.0.0.1:1", "tcp://host:8786"),
        ("run absent.toml", "Cannot read the job file"),
        ("run rows.csv", "not valid TOML"),
        ("predict . rows.csv", "no published model"),
    ],
)
def test_invalid_input_is_named_and_writes_no_file(tmp_path, command, cause):
    result = run_cli(*command.split(), "--out", "out")
    assert result.code == 2
    assert cause in result.err
    assert "Traceback" not in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["rows.csv"]


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("fit signs.csv --label kind --id key", ["--unlabeled None", "--unlabeled -1"]),
        ("run job.toml", ['model.unlabeled = "None"', "model.unlabeled = -1"]),
        ("fit bare.csv", ["--no-header", "--header", "--skip-rows"]),
        ("run job.toml --set data.path=bare.csv", ["data.header = false"]),
        ("fit rows.csv --label kind --validation wide.csv", ["--set validation.encoding"]),
    ],
)
def test_advice_names_the_flag_or_the_key(tmp_path, command, advice):
    table = make_moons_table()[0]
    table.assign(kind=table.kind.map({"upper": 1, "lower": -1})).to_csv("signs.csv", index=False)
    table[["a", "b"]].to_csv("bare.csv", index=False, header=False)
    table.assign(key="é").to_csv("wide.csv", index=False, encoding="cp1252")
    (tmp_path / "job.toml").write_text('data = { path = "signs.csv", label = "kind", id = "key" }')
    result = run_cli(*command.split(), "--out", "out")
    assert result.code == 2
    assert [words for words in advice if words not in result.err] == []


def test_learner_warning_is_logged_once():
    learner = "--learner sklearn.linear_model.LogisticRegression --param max_iter=1 --no-report"
    learner += " --n-rounds 2"
    result = run_successfully(*f"fit rows.csv --label kind --id key --out out {learner}".split())
    assert result.err.count("ConvergenceWarning") == 1


def test_fit_rejects_file_as_output_directory():
    assert "is a file" in run_cli("fit", "rows.csv", "--label", "kind", "--out", "rows.csv").err


@pytest.mark.parametrize(
    ("name", "function", "error_number"),
    [
        ("p.xlsx", "xlsxwriter.Workbook._store_workbook", errno.ENOSPC),
        ("p.csv", "os.makedirs", errno.EROFS),
    ],
    ids=["full temporary directory", "read-only output"],
)
def test_predict_exits_with_5_if_it_cannot_write(fitted, monkeypatch, name, function, error_number):
    def raise_error(*_, **__):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(function, raise_error)
    result = run_cli("predict", fitted, "rows.csv", "--out", name)
    assert result.code == 5
    assert os.strerror(error_number) in result.err


def test_predict_names_a_missing_column(fitted, tmp_path):
    make_moons_table()[0].drop(columns="b").to_csv("rows.csv", index=False)
    result = run_cli("predict", fitted, "rows.csv", "--out", "predicted.csv")
    assert result.code == 2
    assert "'b'" in result.err
    assert not (tmp_path / "predicted.csv").exists()


def test_nightly_job_file_runs(tmp_path):
    overrides = ("publish.report=false", "model.n_rounds=2", "model.params.n_estimators=5")
    flags = (f"--set={override}" for override in overrides)
    run_successfully("run", ROOT / "pipelines/nightly.toml", "--out", "out", *flags)
    assert read_summary(tmp_path / "out")["metrics"]["validation_accuracy"] > 0.95


@pytest.mark.parametrize("name", ["a\nb.csv", "a\x1b[2Jb.csv"])
def test_control_characters_in_file_names_are_escaped(name):
    result = run_cli("fit", name, "--label", "kind", "--out", "out")
    assert repr(name)[1:-1] in result.err.splitlines()[-1]
    assert name not in result.err


def test_suggest_without_model_reads_every_argument_as_data():
    table = make_moons_table()[0].drop(columns="kind")
    table[:200].to_csv("first.csv", index=False)
    table[200:].to_csv("second.csv", index=False)
    run_successfully("suggest", "first.csv", "--id", "key", "second.csv", "--out", "next.csv")
    suggested = pd.read_csv("next.csv")
    assert list(suggested) == ["key", "row", "a", "b"]
    assert suggested.key.nunique() == 50
    assert suggested.key.min() < 200 <= suggested.key.max()


def test_commands_accept_model_saved_from_python():
    table = make_moons_table()[0]
    X = table[["b", "a"]]
    model = make_classifier(n_rounds=1).fit(X, table.kind)
    model.save("model.bin")
    run_successfully("predict", "model.bin", "rows.csv", "--id", "key", "--out", "predicted.csv")
    assert pd.read_csv("predicted.csv").prediction.tolist() == model.predict(X).tolist()
    result = run_cli("suggest", "model.bin", "rows.csv", "--label", "kind", "--out", "next.csv")
    assert "Without --id, this file cannot be passed back" in result.err
    assert pd.read_csv("next.csv").row.min() >= N_LABELS


def test_predict_reads_schema_beside_published_model_file(fitted):
    run_successfully(
        "predict", locate_current_run(fitted) / "model.skops", "rows.csv", "--out", "p.parquet"
    )
    columns = ["key", "prediction"]
    pd.testing.assert_frame_equal(
        pd.read_parquet("p.parquet")[columns], read_predictions(fitted)[columns]
    )


def test_audit_ranks_wrong_label_first_and_keeps_corrections():
    run_successfully("fit", "rows.csv", "--label", "kind", "--id", "key", "--out", "out", *TREE)
    table, truth = make_moons_table()
    table.loc[3, "kind"] = {"upper": "lower", "lower": "upper"}[truth[3]]
    table.to_csv("rows.csv", index=False)
    run_successfully("audit", "out", "rows.csv", "--out", "audit.csv")
    audit = pd.read_csv("audit.csv", dtype={"key": str})
    assert len(audit) == N_LABELS
    assert audit.loc[0, ["key", "kind", "prediction"]].tolist() == [
        "00003",
        table.kind[3],
        truth[3],
    ]

    audit.assign(kind=truth[audit.row]).to_csv("audit.csv", index=False)
    assert run_cli("audit", "out", "rows.csv", "--out", "audit.csv").code == 2
    run_successfully("predict", "out", "rows.csv", "--labels", "audit.csv", "--out", "p.csv")
    assert pd.read_csv("p.csv").label[3] == truth[3]


def test_check_prints_column_types_and_classes(tmp_path):
    make_moons_table()[0].assign(zone=np.arange(400) % 3).to_csv("rows.csv", index=False)
    flags = ("--label", "kind", "--id", "key", "--column-type", "zone=category")
    output = run_successfully("check", "rows.csv", *flags).out
    assert re.search(r"^a +number.*^zone +category", output, re.MULTILINE | re.DOTALL)
    assert f"400 rows: {N_LABELS} labeled" in output
    assert [path.name for path in tmp_path.iterdir()] == ["rows.csv"]


def test_check_rejects_misspelled_label_unless_declared():
    table, truth = make_moons_table(n_labels=300)
    table.loc[0, "kind"] = f"{truth[0]}."
    table.to_csv("rows.csv", index=False)
    check = ("check", "rows.csv", "--label", "kind", "--id", "key")
    result = run_cli(*check)
    assert result.code == 2
    assert "--column-type kind=category" in result.err
    run_successfully(*check, "--column-type", "kind=category")
    run_successfully(*check, "--text", "kind")
