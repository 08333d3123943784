"""The declaration of each command's settings."""

import pkgutil
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from dsemiboost.config import DataParameters, MethodParameters, Source
from dsemiboost.errors import InputError, Setting
from dsemiboost.options import Section, declare_option

TrustedTypes = Annotated[
    tuple[str, ...],
    declare_option((), "a type from outside scikit-learn that a saved model may hold", "TYPE"),
]


class LearnerSettings(Section):
    """The keys of `[model]` from which a job derives `estimator` and `random_state`."""

    learner: str | None = declare_option(
        None, "a classifier class, such as sklearn.svm.SVC, or a function that returns one", "CLASS"
    )
    params: dict[str, Any] = declare_option(
        {}, "a parameter of the learner", "NAME=VALUE", flag="param", repr=False
    )
    trusted: TrustedTypes = ()
    seed: int = declare_option(0, "the seed of all random draws", ge=0)

    @model_validator(mode="after")
    def _check_learner(self) -> Self:
        if self.params and not self.learner:
            raise InputError(t"{Setting('model.params')} requires {Setting('model.learner')}")
        return self


class ModelSettings(MethodParameters, LearnerSettings):
    """The learner and the classifier's parameters."""


class ClusterSettings(Section):
    """A scheduler to connect to or a cluster to start. The default depends on the table's size."""

    address: str | None = declare_option(
        None, "connect to this Dask scheduler", "ADDRESS", flag="scheduler"
    )
    scheduler_file: str | None = declare_option(
        None, "connect to the scheduler that wrote this file", "FILE", is_path=True
    )
    class_name: str | None = declare_option(
        None, "a Dask cluster class to start", flag=False, alias="class"
    )
    options: dict[str, Any] = declare_option({}, "its keyword arguments", flag=False, repr=False)
    workers: int | None = declare_option(
        None, "local worker processes; 0 for none (default: by the table's size)", ge=0
    )
    max_workers: int | None = declare_option(
        None, "the upper bound of an adaptive cluster", flag=False, ge=1
    )
    timeout: float = declare_option(
        120, "how long to wait for a scheduler or a worker", "SECONDS", gt=0, allow_inf_nan=True
    )

    @property
    def connects_to_scheduler(self) -> bool:
        return bool(self.address or self.scheduler_file)

    @property
    def starts_cluster(self) -> bool:
        return bool(self.class_name or self.options or self.workers or self.max_workers)

    @model_validator(mode="after")
    def _check_single_cluster(self) -> Self:
        workers = Setting("cluster.workers")
        if sum(map(bool, (self.address, self.scheduler_file, self.starts_cluster))) > 1:
            raise InputError(
                t"Set only one of {Setting('cluster.address')}, "
                t"{Setting('cluster.scheduler_file')}, and {workers} or {Setting('cluster.class')}"
            )
        if self.max_workers and self.max_workers < (self.workers or 0):
            raise InputError(t"{Setting('cluster.max_workers')} is less than {workers}")
        return self


class PublishSettings(Section):
    """When a model is promoted, and which files a run writes and keeps."""

    metric: Literal[
        "balanced_accuracy", "accuracy", "f1", "average_precision", "roc_auc", "log_loss"
    ] = declare_option("balanced_accuracy", "the score that decides on promotion")
    tolerance: float | None = declare_option(
        None, "how much of it a new model may lose (default: 0.01 plus noise)", ge=0, le=1
    )
    threshold: float | None = declare_option(
        None, "of two classes, predict the positive one from this probability", "P", gt=0, lt=1
    )
    positive_class: str | int | bool | None = declare_option(
        None, "the class that the threshold, f1 and average_precision refer to", "LABEL"
    )
    skip_checks: tuple[Literal["table", "score", "predictions"], ...] = declare_option(
        (), "a promotion check whose failure is only reported", flag="skip-check"
    )
    keep_runs: int = declare_option(7, "runs to keep", ge=1)
    keep_stores: int = declare_option(2, "similarity matrices to keep", ge=1)
    predictions: Literal["parquet", "csv"] = declare_option("parquet", "the predictions' format")
    report: bool = declare_option(True, "write report.html")


class Job(Section):
    """The settings of `fit`, `run` and `submit`."""

    out: str = declare_option(
        ..., "the output directory or URL for runs", "DIR", is_path=True, min_length=1
    )
    store: str | None = declare_option(
        None, "for S and checkpoints (default: DIR/store)", "URL", is_path=True, min_length=1
    )
    storage_options: dict[str, Any] = declare_option(
        {}, "fsspec options for out, store and the tables", flag=False, repr=False
    )
    data: Source
    validation: Source | None = declare_option(
        None, "labeled rows that decide on promotion", "DATA"
    )
    model: ModelSettings = ModelSettings()
    publish: PublishSettings = PublishSettings()
    cluster: ClusterSettings = ClusterSettings()

    @property
    def store_url(self) -> str:
        return self.store or f"{self.out.rstrip('/')}/store"

    @model_validator(mode="before")
    @classmethod
    def _inherit_storage_options(cls, settings: dict[str, Any]) -> dict[str, Any]:
        settings = dict(settings)
        options = settings.get("storage_options", {})
        for name in ("data", "validation"):
            if isinstance(table := settings.get(name), dict):
                options = table.get("storage_options", options)
                settings[name] = table | {"storage_options": options}
        return settings

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        store, out = Setting("store"), Setting("out")
        if self.store_url.rstrip("/") == self.out.rstrip("/"):
            raise InputError(t"{store} must differ from {out}; it may be a subdirectory of it")
        if self.model.patience and not self.validation:
            raise InputError(t"{Setting('model.patience')} requires {Setting('validation.path')}")
        return self


class CheckRequest(Section):
    """The settings of `check`."""

    data: Source
    model: DataParameters = DataParameters()
    cluster: ClusterSettings = ClusterSettings()


class OutputRequest(Section):
    """The settings of `runs`."""

    directory: str = declare_option(
        ..., "the output directory of fit or run", "DIR", is_positional=True
    )


class AcceptRequest(OutputRequest):
    """The settings of `accept`."""

    run: str | None = declare_option(None, "the run to promote (default: the latest)", "RUN")


class RollbackRequest(OutputRequest):
    """The settings of `rollback`."""

    to: str | None = declare_option(None, "make this run current, promoted or not", "RUN")


class ModelRequest(Section):
    """The settings of the commands that apply a model to a table."""

    model_path: str = declare_option(
        ..., "the output directory of fit or run, or a model file", "MODEL", is_positional=True
    )
    data: Source
    out: str = declare_option(..., "the file to write", "FILE", is_path=True, min_length=1)
    run: str | None = declare_option(None, "use this run's model, not the current one", "RUN")
    trusted: TrustedTypes = ()
    cluster: ClusterSettings = ClusterSettings()


class PredictRequest(ModelRequest):
    """The settings of `predict`."""

    min_confidence: float | None = declare_option(
        None, "leave the prediction empty where its probability is lower", "P", ge=0, le=1
    )
    novelty: bool = declare_option(False, "add a score of how unlike the labeled classes a row is")
    explain: bool = declare_option(False, "add the columns or words that weighed most in each row")


class SuggestRequest(ModelRequest):
    """The settings of `suggest`."""

    model_path: str = declare_option(
        "",
        "an output directory or model file; omit it before any row is labeled",
        "MODEL",
        is_positional=True,
        is_path=True,
    )
    count: int = declare_option(50, "the number of rows", ge=1)
    store: str | None = declare_option(
        None, "the fit's store, such as DIR/store, to reuse S", "URL", is_path=True, min_length=1
    )


class RunRequest(Section):
    """The settings of `cancel`."""

    run: str = declare_option(..., "the id that submit printed", "RUN", is_positional=True)
    cluster: ClusterSettings = ClusterSettings()


class StatusRequest(RunRequest):
    """The settings of `status`."""

    run: str = declare_option(
        "",
        "the id that submit printed; without one, all runs are listed",
        "RUN",
        is_positional=True,
    )
    wait: bool = declare_option(False, "follow the run until it ends")
    as_json: bool = declare_option(False, "print the status as JSON", alias="json")


def import_object(name: str, setting: Setting, example: str) -> Any:
    """Import the class or function with the full `name`, which is the value of `setting`."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            t"Cannot import {replace(setting, value=name)}: {error}. Give a full name, such as "
            t"{example}, and install its package or add its directory to PYTHONPATH."
        ) from error
