import pytest

from dsemiboost.cli import parse_arguments
from dsemiboost.errors import InputError, Setting
from dsemiboost.jobs.config import Job, ModelRequest
from dsemiboost.jobs.flags import format_as_flag, format_as_key, read_flags
from dsemiboost.jobs.job_file import read_settings
from dsemiboost.jobs.validation import attribute_errors_to_validation
from dsemiboost.options import parse_settings
from tests.jobs.support import ROOT


def read_job(file, flags=None):
    return parse_settings(Job, read_settings(Job, str(file), flags or {}, {}))


def read_command(*arguments):
    flags = parse_arguments([str(argument) for argument in arguments])
    del flags["command"]
    return parse_settings(Job, read_flags(Job, flags))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"stor": "s"}, "stor: unknown key. Did you mean 'store'"),
        ({"model.n_round": 3}, "model.n_round: unknown key. Did you mean 'n_rounds'"),
        ({"validation.lable": "x"}, "validation.lable: unknown key. Did you mean 'label'"),
        ({"cluster.clas": "x"}, "Did you mean 'class'"),
        ({"publish.keep_runs": 0}, "keep_runs`: .* greater than or equal to 1"),
        ({"cluster.address": "x", "cluster.workers": 2}, "only one of"),
        ({"out": "same", "store": "same/"}, "must differ"),
        ({"out.deeper": 1}, "out is not a table"),
    ],
)
def test_invalid_setting_is_named(job, flags, message):
    with pytest.raises(InputError, match=message):
        read_job(job, flags)


def test_paths_resolve_against_job_file_or_working_directory(job, monkeypatch):
    monkeypatch.chdir(ROOT)
    settings = read_job(job, {"store": "kept", "data.labels": "s3://bucket/labels.csv"})
    assert settings.data.path == (str(job.parent / "rows.csv"),)
    assert settings.out == str(job.parent / "out")
    assert settings.store == str(ROOT / "kept")
    assert settings.data.labels == ("s3://bucket/labels.csv",)


def test_scheduler_flag_replaces_cluster_table():
    cluster = read_job(
        ROOT / "deploy/slurm/job.toml", {"cluster.address": "tcp://127.0.0.1:1"}
    ).cluster
    assert (cluster.connects_to_scheduler, cluster.starts_cluster, cluster.timeout) == (
        True,
        False,
        3600,
    )


def test_set_changes_one_key_of_the_cluster():
    job = read_command("run", ROOT / "deploy/slurm/job.toml", "--set", "cluster.workers=1")
    assert (job.cluster.class_name, job.cluster.workers) == ("dask_jobqueue.SLURMCluster", 1)


def test_set_parses_values_by_declared_type(job):
    pairs = "data.path=/rows/year=2024 data.missing=-999 data.label=2024 data.skip_rows=2"
    pairs += " model.unlabeled=None model.class_prior.<=50K=0.7 model.params.max_depth=3"
    settings = read_command("run", job, *(f"--set={pair}" for pair in pairs.split()))
    data, model = settings.data, settings.model
    assert (data.path, data.missing) == (("/rows/year=2024",), ("-999",))
    assert (data.label, data.skip_rows) == ("2024", 2)
    assert (model.unlabeled, model.class_prior) == ("None", {"<=50K": 0.7})
    assert model.params == {"max_depth": 3}


def test_parent_directory_follows_symbolic_link(job, tmp_path_factory):
    link = tmp_path_factory.mktemp("elsewhere") / "link"
    (job.parent / "jobs").mkdir()
    link.symlink_to(job.parent / "jobs")
    (link / "job.toml").write_text('out = "out"\ndata.path = "../rows.csv"')
    assert read_job(link / "job.toml").data.path == (str(job.with_name("rows.csv")),)


def test_tables_inherit_storage_options(job):
    settings = read_job(job, {"storage_options": {"anon": True}, "validation.storage_options": {}})
    assert settings.data.storage_options == {"anon": True}
    assert settings.validation.storage_options == {}


@pytest.mark.parametrize(
    ("setting", "flag", "key"),
    [
        (Setting("data.skip_rows"), "--skip-rows", "data.skip_rows"),
        (Setting("data.header", False), "--no-header", "data.header = false"),
        (Setting("data.separator", ";"), "--separator ';'", 'data.separator = ";"'),
        (Setting("data.path"), "DATA", "data.path"),
        (Setting("model.unlabeled", None), "--unlabeled None", 'model.unlabeled = "None"'),
        (Setting("model.unlabeled", "None"), "--missing None", 'data.missing = ["None"]'),
        (Setting("model.trusted", ["a.B"]), "--trusted a.B", 'model.trusted = ["a.B"]'),
        (Setting("model.random_state", 1), "--seed 1", "model.seed = 1"),
        (Setting("cluster.address"), "--scheduler", "cluster.address"),
        (Setting("validation.path"), "--validation", "validation.path"),
        (
            Setting("validation.skip_rows", 2),
            "--set validation.skip_rows=2",
            "validation.skip_rows = 2",
        ),
    ],
)
def test_setting_is_spelled_as_flag_and_key(setting, flag, key):
    assert (format_as_flag(Job, setting), format_as_key(setting)) == (flag, key)


def test_commands_without_set_flag_do_not_advise_it():
    assert format_as_flag(ModelRequest, Setting("data.storage_options")) == "data.storage_options"


def test_validation_errors_name_validation_keys():
    with pytest.raises(InputError) as raised, attribute_errors_to_validation():
        raise InputError(t"Set {Setting('data.encoding')} or {Setting('model.unlabeled')}.")
    expected = "In the validation data: Set validation.encoding or model.unlabeled."
    assert raised.value.format_message(format_as_key) == expected


def test_kubernetes_job_is_valid():
    assert read_job(ROOT / "deploy/kubernetes/job.toml").cluster.address == "tcp://scheduler:8786"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = " + "[" * 5_000 + "]" * 5_000, "over 32 levels deep"),
        ("a = " + "{a = " * 5_000 + "1" + "}" * 5_000, "over 32 levels deep"),
        ("a" + ".a" * 5_000 + " = 1", "over 32 levels deep"),
        ("[model.params" + ".a" * 900 + "]", "over 32 levels deep"),
        ("#" * 1_000_001, "at most 1,000,000 bytes"),
    ],
    ids=["arrays", "inline tables", "dotted key", "table header", "size"],
)
def test_job_file_over_limit_is_rejected(tmp_path, text, message):
    (job := tmp_path / "job.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_job(job)


def test_text_model_is_a_path_only_if_it_exists(job):
    (job.parent / "encoder").mkdir()
    text = job.read_text()
    for name, expected in (("encoder", str(job.parent / "encoder")), ("org/name", "org/name")):
        job.write_text(f'{text}\ntext_model = "{name}"')
        assert read_job(job).model.text_model == expected


def test_class_weight_flag_takes_a_name_or_assignments():
    fit = ("fit", "rows.csv", "--out", "out", "--class-weight")
    assert read_command(*fit, "balanced").model.class_weight == "balanced"
    assert read_command(*fit, "<=50K=2").model.class_weight == {"<=50K": 2}
